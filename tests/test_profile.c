/* Reports of time, and of the memory that a model will need. */
#include "models.h"

static wick_profile_report *profile_of(wick_model *model, int64_t samples, bool predict) {
    wick_profile_report *report;
    OK(wick_profile(&report, model, &(wick_profile_options){samples, predict, .no_advice = true, .seconds = 0.002}));
    return report;
}

/* Each of these is nearly all products, whose multiply-adds for one sample are worked out here. */
TEST(the_work_is_that_of_the_layers) {
    const struct {
        const char *json;
        int forward, training;
    } cases[] = {
        {JSON({"input" : [200], "layers" : [ {"type" : "dense", "units" : 150} ], "loss" : "mse"}), 200 * 150, 2},
              {JSON({"input" : [7, 7, 30], "layers" : [ {"type" : "conv2d", "filters" : 44, "kernel" : 3, "stride" : 2} ], "loss" : "mse"}),
                                3 * 3 * 9 * 30 * 44, 2},
                    {JSON({"input" : [3, 3, 64], "layers" : [ {"type" : "conv_transpose2d", "filters" : 48, "kernel" : 3, "groups" : 2} ], "loss" : "mse"}),
                                      3 * 3 * 9 * 32 * 48, 2},
                          {JSON({"input" : [128, 48], "layers" : [ {"type" : "attention", "heads" : 2} ]}),
                                 2 * 128 * 128 * 16}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        wick_model *model = model_of(cases[i].json, WICK_BF16);
        for (int trains = 0; trains <= (cases[i].training > 0); trains++) {
            wick_profile_report *report = profile_of(model, 8, !trains);
            double products = 2.0 * 8 * cases[i].forward * (trains ? cases[i].training : 1);
            assert_true(report->is_training == trains && report->step->flops >= products);
            NEAR(report->step->flops / products, 1, 0.1);
            wick_profile_free(report);
        }
        wick_model_free(model);
    }
}

TEST(the_bytes_are_those_of_the_weights_and_the_buffers) {
    FOR_PRECISIONS (precision) {
        wick_model *model =
            model_of(JSON({"input" : [400], "layers" : [ {"type" : "dense", "units" : 200} ]}), precision);
        wick_profile_report *report = profile_of(model, 1, true);
        int size = precision == WICK_F64 ? 8 : precision == WICK_F32 || precision == WICK_TF32 ? 4 : 2;
        NEAR(report->step->bytes / (400 * 200 * size + 600 * 4), 1.02, 0.02);
        wick_profile_free(report);
        wick_model_free(model);
    }
}

TEST(a_report_has_each_launch_and_leaves_the_model_alone) {
    wick_model *model = model_of(WIDE_CLASSIFIER, WICK_BF16), *untouched = model_of(WIDE_CLASSIFIER, WICK_BF16);
    wick_profile_report *report = profile_of(model, 16, false);
    const char *plan;
    char launches[32];
    double sum = 0;
    OK(wick_describe_plan(model, 16, &plan));
    snprintf(launches, sizeof launches, "takes %d launches", (int)report->launch_count);
    assert_non_null(strstr(plan, launches));
    for (int i = 0; i < report->launch_count; i++) {
        const wick_timing *t = report->launches[i];
        bool multiplies = strstr(t->name, "product") || strstr(t->name, "outer");
        assert_true(t->seconds > 0 && t->bytes > 0 && t->on_tensor_cores == (on_gpu && multiplies));
        assert_true(on_gpu ? t->share_of_peak > 0 && t->share_of_peak < 1 : isnan(t->share_of_peak));
        sum += t->flops;
    }
    assert_true(report->step->flops == sum && report->step->seconds > 0 && report->batch == 16 && !*report->advice);
    assert_true(same_weights(model, untouched) && info_of(model).steps == 0);
    wick_profile_free(report);
    REFUSED("the batch must be", wick_profile(&report, model, &(wick_profile_options){-1}));
    REFUSED("seconds must be", wick_profile(&report, model, &(wick_profile_options){.seconds = NAN}));
    assert_null(report);
    wick_model_free(model), wick_model_free(untouched);
}

/* With one sample, nearly all of a step is the update, which a larger batch shares. */
TEST(a_tiny_batch_gets_advice) {
    if (on_emulator || SANITIZED) skip();
    wick_model *model = model_with(WIDE_CLASSIFIER, (wick_model_options){.threads = 1});
    bool advised = false;
    for (int attempt = 0; attempt < 20 && !advised; attempt++) { /* other work on the machine may spoil one */
        wick_profile_report *report;
        OK(wick_profile(&report, model, &(wick_profile_options){1, .seconds = 0.01}));
        advised = strstr(report->advice, "With a batch of 4 it takes");
        wick_profile_free(report);
    }
    assert_true(advised);
    wick_model_free(model);
}

static int64_t gpu_bytes(void) {
    wick_memory_use use;
    OK(wick_get_memory_use(0, &use));
    return use.bytes;
}

TEST(the_needs_are_what_a_model_then_takes) {
    enum { SAMPLES = 20 };
    wick_model_options options = {on_gpu ? "cuda:0" : "cpu", WICK_BF16};
    wick_graph *graph;
    wick_memory_needs needs, larger;
    OK(wick_graph_from_json(&graph, WIDE_CLASSIFIER));
    OK(wick_get_memory_needs(graph, &options, SAMPLES, &needs));
    OK(wick_get_memory_needs(graph, &options, 100000, &larger));
    REFUSED("the batch must be", wick_get_memory_needs(graph, &options, -1, &larger));
    wick_graph_free(graph);
    assert_true(needs.weight_bytes > 300 * 150 * 4 && larger.weight_bytes == needs.weight_bytes);
    assert_true(needs.predict_bytes < needs.step_bytes && needs.step_bytes < needs.reserved_bytes);
    assert_true(larger.step_bytes > needs.step_bytes + 100000 * 150 * 2);

    wick_model *model = model_with(WIDE_CLASSIFIER, options);
    const char *plan;
    char total[40];
    OK(wick_describe_plan(model, SAMPLES, &plan));
    snprintf(total, sizeof total, " %ld  in all", needs.step_bytes);
    assert_non_null(strstr(plan, total));
    if (on_gpu) {
        batch b = random_batch(model, SAMPLES, 2, 0);
        wick_data *data = data_of(&b);
        assert_int_equal(gpu_bytes(), needs.weight_bytes);
        OK(fit_steps(model, data, 1, SAMPLES));
        assert_int_equal(gpu_bytes(), needs.step_bytes);
        wick_model_free(model);
        options.max_batch = SAMPLES;
        model = model_with(WIDE_CLASSIFIER, options);
        assert_int_equal(gpu_bytes(), needs.reserved_bytes);
        wick_data_free(data);
        batch_free(b);
    }
    wick_model_free(model);
}

TEST(a_model_that_fits_nowhere_can_be_asked_about) {
    wick_graph *graph = wick_graph_new();
    wick_memory_needs needs;
    wick_node x = wick_input(graph, "x", WICK_SHAPE(40000));
    for (int layer = 0; layer < 200; layer++) x = wick_dense(graph, x, 40000, NULL);
    OK(wick_get_memory_needs(graph, &(wick_model_options){test_device}, 1, &needs));
    assert_true(needs.weight_bytes > (int64_t)200 * 40000 * 40000 * 4 && needs.step_bytes == 0);
    wick_graph_free(graph);
}

RUN_TESTS(T(the_work_is_that_of_the_layers), T(the_bytes_are_those_of_the_weights_and_the_buffers),
          T(a_report_has_each_launch_and_leaves_the_model_alone), T(a_tiny_batch_gets_advice),
          T(the_needs_are_what_a_model_then_takes), T(a_model_that_fits_nowhere_can_be_asked_about))
