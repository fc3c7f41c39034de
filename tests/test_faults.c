/* Bad labels and non-finite numbers are reported, and never reach the weights or the optimizer's state. */
#include "models.h"

/* A step on the CPU reports at once, and one on a GPU at the next wait. */
static wick_status and_wait(wick_model *model, wick_status status) { return status ? status : wick_sync(model); }

static wick_status three_calls(wick_model *model, const wick_buffer *inputs, int count) {
    wick_status statuses[4];
    statuses[0] = wick_forward(model, WICK_TRAIN, inputs, count, NULL, 0);
    statuses[1] = wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0);
    statuses[2] = wick_update(model, NULL);
    statuses[3] = wick_sync(model);
    for (int i = 0; i < 4; i++)
        if (statuses[i]) return statuses[i];
    return WICK_OK;
}

/* A model that meets the bad value in its second step must end with the bits of one that never did. */
static void check_skipped(int array, float bad, wick_status status, const char *words) {
    FOR_PRECISIONS (precision) {
        if (precision == WICK_F16 && status == WICK_NOT_FINITE)
            continue; /* its loss scale changes, and so do the bits */
        for (int variant = 0; variant < 3; variant++) {
            wick_model_options options = {.precision = precision, .debug = variant == 1 ? WICK_NO_FUSION : 0};
            wick_model *model = model_with(WIDE_CLASSIFIER, options), *spared = model_with(WIDE_CLASSIFIER, options);
            batch b = random_batch(model, 20, 2, 0);
            float *victim = (float *)b.arrays[array].data + 17, good = *victim;
            OK(wick_step(model, b.arrays, 2));
            *victim = bad;
            if (variant == 2)
                FAILS(status, "step 2: ", three_calls(model, b.arrays, 2));
            else
                FAILS(status, words, and_wait(model, wick_step(model, b.arrays, 2)));
            *victim = good;
            OK(wick_step(model, b.arrays, 2));
            for (int step = 0; step < 2; step++) OK(wick_step(spared, b.arrays, 2));
            assert_true(same_weights(model, spared));
            batch_free(b);
            wick_model_free(model), wick_model_free(spared);
        }
    }
}

TEST(a_label_out_of_range_skips_its_step) {
    check_skipped(1, 2, WICK_BAD_LABEL,
                  "step 2: label 2 in 'y' is outside the 2 classes, 0 to 1; its update was skipped");
    check_skipped(1, -1, WICK_BAD_LABEL, "label -1 in 'y'");
    check_skipped(1, 0.5f, WICK_BAD_LABEL, "no whole number");
}

TEST(a_non_finite_input_skips_its_step) {
    check_skipped(0, NAN, WICK_NOT_FINITE, "step 2: the loss or a gradient is Inf or NaN; its update was skipped");
    check_skipped(0, -INFINITY, WICK_NOT_FINITE, "step 2");
}

/* With a weight of 0 the loss is y^2 whatever x is, and the gradient is -2xy. */
TEST(a_gradient_may_be_huge_but_not_overflow) {
    FOR_PRECISIONS (precision) {
        if (precision == WICK_F64 || precision == WICK_F16) continue; /* they have other ranges */
        wick_model *model = model_of(ONE_WEIGHT, precision);
        OK(wick_set_optimizer(model, NULL, wick_sgd(0x1p-100, 0)));
        float x = 0x1p100f, y = 0x1p40f;
        wick_buffer pair[] = {{.data = &x, .shape = WICK_SHAPE(1)}, {.data = &y, .shape = WICK_SHAPE(1)}};
        FAILS(WICK_NOT_FINITE, "step 1", and_wait(model, wick_step(model, pair, 2)));
        y = 4;
        OK(wick_step(model, pair, 2));
        numbers after = all_weights(model);
        NEAR(after.at[0], 8, 0);
        free(after.at);
        wick_model_free(model);
    }
}

/* The update goes by the alarm of the backward pass just before it, also once all three calls are replayed. */
TEST(an_overflow_that_only_the_backward_pass_sees_skips_the_update) {
    wick_model *model = model_of(ONE_WEIGHT, WICK_F32);
    OK(wick_set_optimizer(model, NULL, wick_sgd(0x1p-100, 0)));
    float x = 0x1p100f, y, nan = NAN;
    wick_buffer pair[] = {{.data = &x, .shape = WICK_SHAPE(1)}, {.data = &y, .shape = WICK_SHAPE(1)}};
    for (int round = 0; round < 12; round++) {
        y = round % 3 == 2 ? 0x1p40f : 0;
        FAILS(y > 0 ? WICK_NOT_FINITE : WICK_OK, y > 0 ? "skipped" : "", three_calls(model, pair, 2));
    }
    y = 0;
    OK(wick_forward(model, WICK_TRAIN, pair, 2, NULL, 0));
    OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    OK(wick_write_gradient(model, &(wick_buffer){"dense_1.weight", &nan, WICK_SHAPE(1, 1)}));
    FAILS(WICK_NOT_FINITE, "step 13", and_wait(model, wick_update(model, NULL)));
    numbers after = all_weights(model);
    NEAR(after.at[0], 0, 0);
    free(after.at);
    wick_model_free(model);
}

/* ReLU turns -Inf into 0, so the loss is finite although the first layer's gradient is not. */
TEST(a_finite_loss_does_not_excuse_a_gradient) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(
            JSON({
            "input" : [1], "loss" : "mse",
            "layers" : [ {"type" : "dense", "units" : 1, "init" : {"type" : "constant", "value" : 1}}, {"type" : "relu"}, {"type" : "dense", "units" : 1} ]
        }),
                                            precision);
        numbers before = all_weights(model);
        wick_buffer pair[] = {{.data = (float[]){-INFINITY, 1}, .shape = WICK_SHAPE(2)},
                              {.data = (float[]){1, 1}, .shape = WICK_SHAPE(2)}};
        SKIPS_UPDATE(precision, "step 1", and_wait(model, wick_step(model, pair, 2)));
        assert_true(same_and_free(before, all_weights(model)));
        wick_model_free(model);
    }
}

TEST(fit_and_evaluate_name_the_first_fault) {
    wick_model *model = model_of(SMALL_CLASSIFIER, WICK_BF16);
    batch b = random_batch(model, 1400, 2, 0);
    ((float *)b.arrays[1].data)[705] = 7;
    ((float *)b.arrays[1].data)[905] = 5;
    wick_data *data = data_of(&b);
    wick_metrics metrics;
    FAILS(WICK_BAD_LABEL, "step 71: label 7 ",
          wick_fit(model, data, &(wick_fit_options){.batch = 10, .no_shuffle = true}));
    OK(wick_sync(model));
    FAILS(WICK_BAD_LABEL, "label 7 in 'y' is outside", wick_evaluate(model, data, &metrics));
    numbers weights = all_weights(model);
    for (int i = 0; i < weights.count; i++) assert_true(isfinite(weights.at[i]));
    free(weights.at);
    wick_data_free(data);
    batch_free(b);
    wick_model_free(model);
}

RUN_TESTS(T(a_label_out_of_range_skips_its_step), T(a_non_finite_input_skips_its_step),
          T(a_gradient_may_be_huge_but_not_overflow), T(a_finite_loss_does_not_excuse_a_gradient),
          T(an_overflow_that_only_the_backward_pass_sees_skips_the_update), T(fit_and_evaluate_name_the_first_fault))
