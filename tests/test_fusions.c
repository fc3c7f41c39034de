/* Fusions that only a training step with a ReLU has. Against float64 a kink allows a wide limit, so these compare with
 * the unfused step in the same precision, which rounds alike. */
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
    numbers change = all_weights(model);
    for (int64_t i = 0; i < change.count; i++) change.at[i] -= before.at[i];
    change.at[change.count++] = last_loss(model);
    free(before.at);
    wick_data_free(data);
    batch_free(b);
    wick_model_free(model);
    return change;
}

static void check_fusion(const char *description, int64_t samples, const char *launch) {
    numbers got = change_in(description, (wick_model_options){.precision = WICK_BF16, .debug = WICK_GUARD_MEMORY},
                            samples, launch);
    numbers wanted =
        change_in(description, (wick_model_options){.precision = WICK_BF16, .debug = WICK_NO_FUSION}, samples, NULL);
    wick_model *model = model_of(description, WICK_BF16);
    int64_t first = 0;
    for (int i = 0; i < info_of(model).parameters; first += item_of(model, WICK_PARAMETER, i++).weights)
        NEAR(relative_error(got.at + first, wanted.at + first, item_of(model, WICK_PARAMETER, i).weights, 0), 0, 4e-2);
    NEAR(got.at[first], wanted.at[first], 1e-3 * wanted.at[first]);
    free(got.at), free(wanted.at);
    wick_model_free(model);
}

#define RELU_LAYER(units) "{\"type\": \"dense\", \"units\": " #units "}, {\"type\": \"relu\"},"
#define REGRESSION(input, layers, last) \
    "{\"input\": " input ", \"layers\": [" layers "{\"type\": \"dense\", " last "}], \"loss\": \"mse\"}"

static const char *const narrow_networks[] = {
    REGRESSION("[32]", RELU_LAYER(64) RELU_LAYER(64) RELU_LAYER(64) RELU_LAYER(64), "\"units\": 4"),
    REGRESSION("[2, 3]", RELU_LAYER(17), "\"units\": 61, \"bias\": false"),
    REGRESSION("[59]", "{\"type\": \"scale\", \"shift\": 1}," RELU_LAYER(40) RELU_LAYER(9), "\"units\": 1")};

TEST(a_narrow_network_on_a_large_batch) {
    for (int i = 0; i < COUNT_OF(narrow_networks); i++)
        check_fusion(narrow_networks[i], on_emulator ? 1100 : 40001, "narrow network");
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

RUN_TESTS(T(row_norms_on_many_rows), T(a_narrow_network_on_a_large_batch),
          T(a_narrow_network_skips_a_step_that_is_not_finite), T(a_pooled_relu_with_dropout))
