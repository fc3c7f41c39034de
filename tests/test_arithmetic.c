/* Small inputs whose right results are known. */
#include "support.h"

static void predict_one(wick_model *model, const float *x, int64_t inputs, float *y, int64_t outputs) {
    OK(wick_predict(model, &(wick_buffer){.data = x, .shape = WICK_SHAPE(1, inputs)}, 1,
                    &(wick_buffer){.data = y, .shape = WICK_SHAPE(1, outputs)}, 1, WICK_RAW));
}

TEST(the_default_precision_is_true_float32) {
    static float x[64][64], y[64][64];
    static double identity[64][64];
    for (int i = 0; i < 64 * 64; i++) {
        x[i / 64][i % 64] = 1 + 0x1p-12f;
        identity[i / 64][i % 64] = i / 64 == i % 64;
    }
    for (uint64_t debug = 0; debug <= WICK_NO_FUSION; debug++) {
        wick_model *model =
            model_with(JSON({"input" : [64], "layers" : [ {"type" : "dense", "units" : 64, "bias" : false} ]}),
                             (wick_model_options){.debug = debug});
        set_parameter(model, "dense_1.weight", *identity, 64L * 64);
        OK(wick_predict(model, &(wick_buffer){.data = x, .shape = WICK_SHAPE(64, 64)}, 1,
                        &(wick_buffer){.data = y, .shape = WICK_SHAPE(64, 64)}, 1, WICK_RAW));
        assert_memory_equal(x, y, sizeof x);
        wick_model_free(model);
    }
}

/* On a GPU the sizes reach both ways of splitting a float32. The yardstick is a chain of fused multiply-adds. */
TEST(a_float32_product_is_about_as_exact_as_a_plain_sum) {
    enum { INNER = 768, CHECKED = 4000 };
    const int64_t sides[] = {64, on_gpu && !on_emulator ? 1280 : 384};
    seed_random(5);
    for (int i = 0; i < COUNT_OF(sides); i++) {
        int64_t side = sides[i], count = side * INNER;
        float *x = malloc((size_t)(count + side * side) * sizeof *x), *y = x + count;
        double *weights = malloc((size_t)count * sizeof *weights), squares = 0, plain_squares = 0;
        for (int64_t at = 0; at < count; at++) {
            x[at] = (float)random_below(1 << 24) * 0x1p-23f - 1;
            weights[at] = (double)random_below(1 << 24) * 0x1p-23 - 1;
        }
        char json[200];
        snprintf(json, sizeof json,
                 "{\"input\": [%d], \"layers\": [{\"type\": \"dense\", \"units\": %d, \"bias\": false}]}", INNER,
                 (int)side);
        wick_model *model = model_of(json, WICK_F32);
        set_parameter(model, "dense_1.weight", weights, count);
        OK(wick_predict(model, &(wick_buffer){.data = x, .shape = WICK_SHAPE(side, INNER)}, 1,
                        &(wick_buffer){.data = y, .shape = WICK_SHAPE(side, side)}, 1, WICK_RAW));
        for (int check = 0; check < CHECKED; check++) {
            int64_t row = random_below(side), col = random_below(side);
            double exact = 0;
            float plain = 0;
            for (int k = 0; k < INNER; k++) {
                exact += x[row * INNER + k] * weights[col * INNER + k];
                plain = fmaf(x[row * INNER + k], (float)weights[col * INNER + k], plain);
            }
            squares += pow(y[row * side + col] - exact, 2);
            plain_squares += pow(plain - exact, 2);
        }
        print_message("%d by %d: %.2f times the error\n", (int)side, (int)side, sqrt(squares / plain_squares));
        assert_true(sqrt(squares / plain_squares) <= 2);
        wick_model_free(model);
        free(weights);
        free(x);
    }
}

TEST(relu_keeps_nan) {
    FOR_PRECISIONS (precision) {
        float y[3];
        wick_model *model = model_of(JSON({"input" : [3], "layers" : [ {"type" : "relu"} ]}), precision);
        predict_one(model, (float[]){NAN, -1, 1}, 3, y, 3);
        assert_true(isnan(y[0]) && y[1] == 0 && y[2] == 1);
        wick_model_free(model);
        model = model_of(JSON({"input" : [1], "layers" : [ {"type" : "dense", "units" : 1}, {"type" : "relu"} ]}),
                                          precision);
        predict_one(model, (float[]){NAN}, 1, y, 1);
        assert_true(isnan(y[0]));
        wick_model_free(model);
    }
}

TEST(activations_are_right_far_from_zero) {
    static const struct {
        const char *layer;
        float low, high;
    } rows[] = {{JSON({"type" : "sigmoid"}), 0, 1}, {JSON({"type" : "tanh"}), -1, 1},
                                                     {JSON({"type" : "swish"}), 0, 1e4f},
                                                      {JSON({"type" : "gelu"}), 0, 1e4f},
                                                       {JSON({"type" : "gelu", "approximate" : "tanh"}), 0, 1e4f},
                                                        {JSON({"type" : "softmax"}), 0, 1}};
    FOR_PRECISIONS (precision) {
        for (int i = 0; i < COUNT_OF(rows); i++) {
            char json[200];
            float y[2], slope[2];
            snprintf(json, sizeof json, "{\"input\": [2], \"layers\": [%s]}", rows[i].layer);
            wick_model *model = model_of(json, precision);
            wick_buffer x = {.data = (float[]){-1e4f, 1e4f}, .shape = WICK_SHAPE(1, 2)}, out = x, ones = x,
                        gradient = x;
            out.data = y, ones.data = (float[]){1, 1}, gradient.data = slope;
            OK(wick_forward(model, WICK_TRAIN, &x, 1, &out, 1));
            OK(wick_backward(model, WICK_INPUT_GRADIENTS_ONLY, &ones, 1, &gradient, 1));
            assert_true(y[0] == rows[i].low && y[1] == rows[i].high);
            assert_true(slope[0] == 0 && slope[1] == (rows[i].high > 1));
            wick_model_free(model);
        }
    }
}

TEST(cross_entropy_is_right_on_large_scores) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(JSON({"input" : [2], "layers" : [], "loss" : "cross_entropy"}), precision);
        wick_metrics metrics;
        wick_buffer inputs[] = {{.data = (float[]){1000, -1000, 1000, -1000}, .shape = WICK_SHAPE(2, 2)},
                                {.data = (int64_t[]){0, 1}, .shape = WICK_SHAPE(2), .type = WICK_INT64}};
        OK(wick_forward(model, WICK_EVAL, inputs, 2, NULL, 0));
        OK(wick_last_metrics(model, &metrics));
        assert_true(metrics.loss == 1000 && metrics.accuracy == 0.5 && metrics.samples == 2);
        wick_model_free(model);
    }
}

TEST(raw_inputs_are_scaled_before_any_rounding) {
    FOR_PRECISIONS (precision) {
        float y[1];
        wick_model *model =
            model_of(JSON({
            "input" : [2],
            "layers" : [ {"type" : "standardize", "mean" : [ 30000, -50000 ], "std" : [ 2, 4 ]},
                         {"type" : "dense", "units" : 1, "bias" : false, "init" : {"type" : "constant", "value" : 1}},
                         {"type" : "scale", "shift" : 70000} ]
        }),
                                                                    precision);
        predict_one(model, (float[]){30003, -49999}, 2, y, 1);
        NEAR(y[0], 70001.75, 0);
        wick_model_free(model);
    }
}

TEST(every_element_type_goes_in_and_out) {
    enum { SIZE = 19 };
    float exact[SIZE], back[SIZE];
    for (int i = 0; i < SIZE; i++) exact[i] = (float)(i * 7);
    wick_model *model = model_of(JSON({"input" : [19], "layers" : []}), WICK_F32);
    for (wick_type type = WICK_FLOAT32; wick_type_size(type); type++) {
        uint64_t middle[SIZE];
        wick_buffer plain = {.data = exact, .shape = WICK_SHAPE(1, SIZE)},
                    typed = {NULL, middle, plain.shape, .type = type};
        OK(wick_predict(model, &plain, 1, &typed, 1, WICK_RAW));
        if (type == WICK_FLOAT16 || type == WICK_BFLOAT16)
            assert_int_equal(((uint16_t *)middle)[1], type == WICK_FLOAT16 ? 0x4700 : 0x40e0);
        plain.data = back;
        OK(wick_predict(model, &typed, 1, &plain, 1, WICK_RAW));
        assert_memory_equal(exact, back, sizeof exact);
    }
    uint8_t bytes[SIZE];
    uint16_t halves[SIZE];
    memcpy(exact, (float[]){-5, 300, NAN, 2.5f, 1e5f, 0x1p-24f, 65504}, 7 * sizeof(float));
    wick_buffer outputs[] = {{"x", bytes, WICK_SHAPE(1, SIZE), .type = WICK_UINT8},
                             {"x", halves, WICK_SHAPE(1, SIZE), .type = WICK_FLOAT16}};
    OK(wick_predict(model, &(wick_buffer){.data = exact, .shape = WICK_SHAPE(1, SIZE)}, 1, outputs, 2, WICK_RAW));
    assert_memory_equal(bytes, ((uint8_t[]){0, 255, 0, 2}), 4);
    assert_memory_equal(halves + 4, ((uint16_t[]){0x7c00, 1, 0x7bff}), 6);
    wick_model_free(model);
}

TEST(predictions_come_as_probabilities_and_classes) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(JSON({"input" : [3], "layers" : []}), precision);
        wick_buffer x = {.data = (float[]){0, logf(3), 0, 5, 1, 5}, .shape = WICK_SHAPE(2, 3)};
        float shares[6];
        int32_t classes[2];
        OK(wick_predict(model, &x, 1, &(wick_buffer){.data = shares, .shape = x.shape}, 1, WICK_PROBABILITIES));
        OK(wick_predict(model, &x, 1, &(wick_buffer){NULL, classes, WICK_SHAPE(2), .type = WICK_INT32}, 1,
                        WICK_CLASSES));
        NEAR(shares[0], 0.2, 1e-6);
        NEAR(shares[1], 0.6, 1e-6);
        assert_true(classes[0] == 1 && classes[1] == 0);
        wick_model_free(model);
    }
}

static numbers initial_weights(const char *init, int inputs, int units) {
    char json[300];
    snprintf(json, sizeof json,
             "{\"input\": [%d], \"layers\": [{\"type\": \"dense\", \"units\": %d, \"bias\": false, \"init\": %s}]}",
             inputs, units, init);
    wick_model *model = model_with(json, (wick_model_options){.debug = WICK_GUARD_MEMORY});
    numbers weights = all_weights(model);
    wick_model_free(model);
    return weights;
}

TEST(initialisers_have_pytorchs_moments) {
    const struct {
        const char *init;
        double mean, deviation;
        bool uniform;
    } rows[] = {{"\"default\"", 0, sqrt(1.0 / 600), true},
                {JSON({"type" : "uniform", "low" : 1, "high" : 3}), 2, sqrt(1.0 / 3), true},
                 {JSON({"type" : "normal", "mean" : -1, "std" : 0.5}), -1, 0.5, false},
                  {"\"xavier_uniform\"", 0, sqrt(2.0 / 300), true},
                  {JSON({"type" : "xavier_normal", "gain" : 2}), 0, 2 * sqrt(2.0 / 300), false},
                   {JSON({"type" : "kaiming_uniform", "slope" : 1}), 0, sqrt(1.0 / 200), true},
                    {"\"kaiming_normal\"", 0, sqrt(2.0 / 200), false}};
    for (int i = 0; i < COUNT_OF(rows); i++) {
        numbers w = initial_weights(rows[i].init, 200, 100);
        double moments[5] = {0};
        for (int64_t j = 0; j < w.count; j++)
            for (int power = 1; power <= 4; power++)
                moments[power] += pow((w.at[j] - rows[i].mean) / rows[i].deviation, power) / (double)w.count;
        NEAR(moments[1], 0, 0.03);
        NEAR(moments[2], 1, 0.04);
        NEAR(moments[4], rows[i].uniform ? 1.8 : 3, 0.25);
        free(w.at);
        for (int size = 1; size <= 3; size += 2) {
            w = initial_weights(rows[i].init, size, size);
            for (int j = 0; j < w.count; j++)
                assert_true(isfinite(w.at[j]) && w.at[j] != 0 && (!j || w.at[j] != w.at[j - 1]));
            free(w.at);
        }
    }
}

TEST(orthogonal_weights_are_orthogonal) {
    for (int tall = 0; tall < 2; tall++) {
        numbers w = initial_weights(JSON({"type" : "orthogonal", "gain" : 2}), tall ? 5 : 21, tall ? 21 : 5);
        for (int pair = 0; pair < 25; pair++) {
            double dot = 0;
            for (int k = 0, a = pair / 5, b = pair % 5; k < 21; k++)
                dot += tall ? w.at[k * 5 + a] * w.at[k * 5 + b] : w.at[a * 21 + k] * w.at[b * 21 + k];
            NEAR(dot, pair / 5 == pair % 5 ? 4 : 0, 1e-5);
        }
        free(w.at);
    }
}

TEST(one_seed_gives_the_same_start_on_every_device) {
    const char *json = JSON({"input" : [7], "layers" : [ {"type" : "dense", "units" : 9}, {"type" : "dense", "units" : 9, "init" : "normal"} ]});
    wick_model *models[] = {model_with(json, (wick_model_options){.seed = 5}),
                            model_with(json, (wick_model_options){"cpu", WICK_F64, .seed = 5}),
                            model_with(json, (wick_model_options){.seed = 5 + (1ull << 32)})};
    numbers w[3];
    for (int i = 0; i < 3; i++) w[i] = all_weights(models[i]);
    assert_true(relative_error(w[0].at, w[1].at, w[0].count, 0) < 2e-6);
    assert_true(relative_error(w[0].at, w[2].at, w[0].count, 0) > 1);
    for (int i = 0; i < 3; i++) {
        free(w[i].at);
        wick_model_free(models[i]);
    }
}

TEST(dropout_drops_its_share_and_only_in_training) {
    enum { SIZE = 20000 };
    static float ones[SIZE], first[SIZE], second[SIZE];
    for (int i = 0; i < SIZE; i++) ones[i] = 1;
    wick_model *model = model_of(JSON({"input" : [100], "layers" : [ {"type" : "dropout", "rate" : 0.75} ]}), WICK_F32);
    wick_buffer x = {.data = ones, .shape = WICK_SHAPE(SIZE / 100, 100)};
    OK(wick_forward(model, WICK_TRAIN, &x, 1, &(wick_buffer){.data = first, .shape = x.shape}, 1));
    OK(wick_forward(model, WICK_TRAIN, &x, 1, &(wick_buffer){.data = second, .shape = x.shape}, 1));
    double kept = 0, kept_twice = 0;
    for (int i = 0; i < SIZE; i++) {
        assert_true(first[i] == 0 || first[i] == 4);
        kept += first[i] / 4.0;
        kept_twice += first[i] * second[i] / 16.0;
    }
    NEAR(kept / SIZE, 0.25, 0.01);
    NEAR(kept_twice / SIZE, 0.0625, 0.006);
    OK(wick_forward(model, WICK_EVAL, &x, 1, &(wick_buffer){.data = first, .shape = x.shape}, 1));
    assert_memory_equal(first, ones, sizeof ones);
    wick_model_free(model);
}

RUN_TESTS(T(the_default_precision_is_true_float32), T(a_float32_product_is_about_as_exact_as_a_plain_sum),
          T(relu_keeps_nan), T(activations_are_right_far_from_zero), T(cross_entropy_is_right_on_large_scores),
          T(raw_inputs_are_scaled_before_any_rounding), T(every_element_type_goes_in_and_out),
          T(predictions_come_as_probabilities_and_classes), T(initialisers_have_pytorchs_moments),
          T(orthogonal_weights_are_orthogonal), T(one_seed_gives_the_same_start_on_every_device),
          T(dropout_drops_its_share_and_only_in_training))
