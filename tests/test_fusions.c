/* Fusions that only a training step with a ReLU has, or a large batch. Against float64 a kink allows a wide limit, so
 * these compare with the unfused step in the same precision, which rounds alike. */
#include "models.h"

static numbers change_in(const char *description, wick_model_options options, int64_t samples, const char *launch) {
    wick_model *model = model_with(description, options);
    const char *plan;
    OK(wick_describe_plan(model, samples, &plan));
    if (launch && !strstr(plan, launch)) {
        wick_model_free(model);
        skip(); /* this device has no such kernel */
    }
    seed_random(3);
    batch b = random_batch(model, 2 * samples, 3, 2);
    wick_data *data = data_of(&b);
    numbers before = all_weights(model);
    OK(wick_set_optimizer(model, NULL, wick_sgd(0.05, 0)));
    OK(fit_steps(model, data, 1, samples));
    numbers change = change_since(model, before);
    change.at[change.count++] = last_loss(model);
    wick_data_free(data);
    batch_free(b);
    wick_model_free(model);
    return change;
}

static void check_fusion_in(wick_precision precision, const char *description, int64_t samples, const char *launch) {
    numbers got = change_in(description, (wick_model_options){.precision = precision, .debug = WICK_GUARD_MEMORY},
                            samples, launch);
    numbers wanted =
        change_in(description, (wick_model_options){.precision = precision, .debug = WICK_NO_FUSION}, samples, NULL);
    wick_model *model = model_of(description, precision);
    int64_t first = 0;
    for (int i = 0; i < info_of(model).parameters; first += item_of(model, WICK_PARAMETER, i++).weights)
        NEAR(relative_error(got.at + first, wanted.at + first, item_of(model, WICK_PARAMETER, i).weights, 0), 0,
             is_rounded(precision) ? 4e-2 : 2e-3);
    NEAR(got.at[first], wanted.at[first], 1e-3 * wanted.at[first]);
    free(got.at), free(wanted.at);
    wick_model_free(model);
}

static void check_fusion(const char *description, int64_t samples, const char *launch) {
    check_fusion_in(WICK_BF16, description, samples, launch);
}

#define LAYER(units, function) "{\"type\": \"dense\", \"units\": " #units "}, {\"type\": \"" #function "\"},"
#define RELU_LAYER(units) LAYER(units, relu)
#define REGRESSION(input, layers, last) \
    "{\"input\": " input ", \"layers\": [" layers "{\"type\": \"dense\", " last "}], \"loss\": \"mse\"}"

static const char *const narrow_networks[] = {
    REGRESSION("[32]", RELU_LAYER(64) RELU_LAYER(64) RELU_LAYER(64) RELU_LAYER(64), "\"units\": 4"),
    REGRESSION("[2, 3]", RELU_LAYER(17), "\"units\": 61, \"bias\": false"),
    REGRESSION("[40]", RELU_LAYER(8) RELU_LAYER(24) RELU_LAYER(64), "\"units\": 20"),
    REGRESSION("[59]", "{\"type\": \"scale\", \"shift\": 1}," RELU_LAYER(40) RELU_LAYER(9), "\"units\": 1")};

TEST(a_narrow_network_on_a_large_batch) {
    for (int i = 0; i < COUNT_OF(narrow_networks); i++)
        check_fusion(narrow_networks[i], on_emulator ? 2100 : 70001, "narrow network");
}

TEST(a_narrow_network_skips_a_step_that_is_not_finite) {
    wick_model *model = model_of(narrow_networks[0], WICK_BF16);
    batch b = random_batch(model, on_emulator ? 300 : 5000, 0, 0);
    numbers before = all_weights(model);
    ((float *)b.arrays[0].data)[7777] = NAN;
    wick_status status = wick_step(model, b.arrays, 2);
    FAILS(WICK_NOT_FINITE, "skipped", status ? status : wick_sync(model));
    assert_true(same_and_free(before, all_weights(model)));
    batch_free(b);
    wick_model_free(model);
}

static const char *const tall_networks[] = {
    REGRESSION("[32]", RELU_LAYER(128) RELU_LAYER(96) RELU_LAYER(80) RELU_LAYER(70), "\"units\": 4"),
    REGRESSION("[24]", RELU_LAYER(64) LAYER(12, sine), "\"units\": 75}, {\"type\": \"relu\""),
    REGRESSION("[2, 5]", LAYER(64, tanh) LAYER(17, gelu) RELU_LAYER(40), "\"units\": 13, \"bias\": false"),
    REGRESSION("[67]",
               "{\"type\": \"scale\", \"shift\": 1}," LAYER(33, sigmoid) "{\"type\": \"residual\", \"layers\": [" LAYER(
                   100, swish) "{\"type\": \"dense\", \"units\": 33}]},",
               "\"units\": 1")};

TEST(tall_chains_train) {
    for (int i = 0; i < COUNT_OF(tall_networks); i++)
        for (const wick_precision *p = (wick_precision[]){WICK_BF16, WICK_F16, WICK_TF32, WICK_F32, WICK_F64};
             *p != WICK_F64; p++)
            if (has_precision(*p)) check_fusion_in(*p, tall_networks[i], on_emulator ? 531 : 35001, "tall chain");
}

static numbers predicted_by(const char *description, wick_model_options options) {
    wick_model *model = model_with(description, options);
    wick_shape shape;
    seed_random(3);
    batch b = random_batch(model, on_emulator ? 2124 : 70001, 0, 0);
    OK(wick_output_shape(model, b.arrays, 1, NULL, &shape));
    numbers results = {.count = size_of(shape)};
    float *raw = malloc((size_t)results.count * sizeof *raw);
    results.at = malloc((size_t)results.count * sizeof *results.at);
    OK(wick_predict(model, b.arrays, 1, &(wick_buffer){NULL, raw, shape}, 1, WICK_RAW));
    for (int64_t i = 0; i < results.count; i++) results.at[i] = raw[i];
    free(raw);
    batch_free(b);
    wick_model_free(model);
    return results;
}

TEST(tall_chains_predict) {
    if (!on_gpu) skip();
    for (int i = 0; i < 2 * COUNT_OF(tall_networks); i++) {
        wick_precision precision = i % 2 ? WICK_BF16 : WICK_F32;
        if (!has_precision(precision)) continue;
        numbers got = predicted_by(tall_networks[i / 2],
                                   (wick_model_options){.precision = precision, .debug = WICK_GUARD_MEMORY}),
                wanted = predicted_by(tall_networks[i / 2],
                                      (wick_model_options){.precision = precision, .debug = WICK_NO_FUSION});
        NEAR(relative_error(got.at, wanted.at, got.count, 0), 0, is_rounded(precision) ? 1e-2 : 2e-6);
        free(got.at), free(wanted.at);
    }
}

TEST(a_pooled_relu_with_dropout) {
    check_fusion(JSON({"input" : [ 11, 10, 3 ], "layers" : [ {"type" : "conv2d", "filters" : 20, "kernel" : 1, "init" : {"type" : "normal"}}, {"type" : "relu"}, {"type" : "maxpool", "size" : [ 1, 2 ]},
        {"type" : "dropout", "rate" : 0.3}, {"type" : "dense", "units" : 3} ], "loss" : "cross_entropy"}),
                                                       90, "pool + dropout");
}

TEST(row_norms_on_many_rows) {
    check_fusion(JSON({"input" : [ 2, 264 ], "layers" : [ {"type" : "repeat", "times" : 2, "layers" : [ {"type" : "residual", "layers" : [ {"type" : "layernorm"}, {"type" : "dense", "units" : 264}, {"type" : "dropout"} ]} ]},
       {"type" : "rmsnorm"}, {"type" : "dense", "units" : 200} ], "loss" : "mse"}),
                                                               on_emulator ? 133 : 9001, NULL);
}

RUN_TESTS(T(tall_chains_train), T(tall_chains_predict), T(row_norms_on_many_rows), T(a_narrow_network_on_a_large_batch),
          T(a_narrow_network_skips_a_step_that_is_not_finite), T(a_pooled_relu_with_dropout))
