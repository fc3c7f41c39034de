/* float16's loss scale. The model is y = w * x with a squared error, whose gradient is 2 * x * (w * x - y). */
#include "models.h"

static wick_model *plain_descent(double lr) {
    if (!on_gpu) skip();
    wick_model *model = model_of(ONE_WEIGHT, WICK_F16);
    OK(wick_set_optimizer(model, NULL, wick_sgd(lr, 0)));
    return model;
}

static wick_status step_on(wick_model *model, float x, float y) {
    return wick_step(model, (wick_buffer[]){{NULL, &x, WICK_SHAPE(1, 1)}, {NULL, &y, WICK_SHAPE(1, 1)}}, 2)
               ?: wick_sync(model);
}

static double scale_of(wick_model *model) {
    double scale;
    OK(wick_get_loss_scale(model, &scale));
    return scale;
}

static double weight_of(wick_model *model) {
    numbers all = all_weights(model);
    double weight = all.at[0];
    free(all.at);
    return weight;
}

TEST(other_precisions_have_none) {
    wick_model *model = model_of(ONE_WEIGHT, on_gpu ? WICK_BF16 : WICK_F16);
    NEAR(scale_of(model), 1, 0);
    wick_model_free(model);
}

/* 2^-29 is 0 in float16. */
TEST(a_faint_gradient_survives) {
    wick_model *model = plain_descent(1);
    OK(step_on(model, 1, 0x1p-30f));
    NEAR(weight_of(model), 0x1p-29, 0);
    REFUSED("no power of two", wick_set_loss_scale(model, 3));
    OK(wick_set_loss_scale(model, 1));
    OK(step_on(model, 1, 0x1p-28f));
    NEAR(weight_of(model), 0x1p-29, 0);
    wick_model_free(model);
}

/* The gradient, 512, fits in float16 from a scale of 64 down. */
TEST(an_overflow_halves_it_in_place_of_an_update_and_a_checkpoint_keeps_it) {
    wick_model *model = plain_descent(1), *loaded;
    for (int scale = 1024; scale > 64; scale /= 2) {
        NEAR(scale_of(model), scale, 0);
        OK(step_on(model, 1, 256));
        NEAR(weight_of(model), 0, 0);
    }
    OK(wick_save(model, scratch_path("scaled.h5")));
    OK(wick_load(&loaded, scratch_path("scaled.h5"), &(wick_model_options){test_device, WICK_F16}));
    OK(step_on(loaded, 1, 256));
    NEAR(weight_of(loaded), 512, 0);
    NEAR(scale_of(loaded), 64, 0);
    wick_model_free(model);
    wick_model_free(loaded);
}

TEST(what_no_scale_can_mend_is_reported) {
    wick_model *model = plain_descent(1);
    while (scale_of(model) > 1) OK(step_on(model, 1, NAN));
    FAILS(WICK_NOT_FINITE, "step 11", step_on(model, 1, NAN));
    NEAR(weight_of(model), 0, 0);
    wick_model_free(model);
}

TEST(it_doubles_after_a_thousand_sound_steps_of_a_replay) {
    wick_model *model = plain_descent(1e-3);
    batch b = random_batch(model, 8, 0, 0);
    wick_data *data = data_of(&b);
    OK(fit_steps(model, data, 999, 4));
    NEAR(scale_of(model), 1024, 0);
    OK(fit_steps(model, data, 1, 4));
    NEAR(scale_of(model), 2048, 0);
    wick_data_free(data);
    batch_free(b);
    wick_model_free(model);
}

TEST(the_caller_sees_gradients_without_it) {
    wick_model *model = plain_descent(1);
    float x = 3, y, slope = 0.25f, large = 4096, back;
    wick_buffer to_input = {NULL, &back, WICK_SHAPE(1, 1)};
    set_parameter(model, item_of(model, WICK_PARAMETER, 0).name, (double[]){2}, 1);
    OK(wick_forward(model, WICK_TRAIN, &(wick_buffer){NULL, &x, WICK_SHAPE(1, 1)}, 1,
                    &(wick_buffer){NULL, &y, WICK_SHAPE(1, 1)}, 1));
    OK(wick_backward(model, WICK_INPUT_GRADIENTS_ONLY, &(wick_buffer){NULL, &large, WICK_SHAPE(1, 1)}, 1, &to_input,
                     1));
    NEAR(back, 8192, 0);
    for (int i = 0; i < 2; i++)
        OK(wick_backward(model, WICK_ALL_GRADIENTS, &(wick_buffer){NULL, &slope, WICK_SHAPE(1, 1)}, 1, &to_input, 1));
    NEAR(back, 0.5, 0);
    OK(wick_update(model, NULL));
    NEAR(weight_of(model), 2 - 1.5, 0);
    wick_model_free(model);
}

RUN_TESTS(T(other_precisions_have_none), T(a_faint_gradient_survives),
          T(an_overflow_halves_it_in_place_of_an_update_and_a_checkpoint_keeps_it),
          T(what_no_scale_can_mend_is_reported), T(it_doubles_after_a_thousand_sound_steps_of_a_replay),
          T(the_caller_sees_gradients_without_it))
