/* Dense layers that predict in int8. */
#include "models.h"

static wick_model *dense_of(int64_t inputs, int64_t units, wick_precision precision, uint64_t debug) {
    char json[256];
    snprintf(json, sizeof json,
             "{\"input\": [%d], \"loss\": \"mse\", \"layers\": [{\"type\": \"dense\", \"units\": %d}, {\"type\": "
             "\"relu\"}]}",
             (int)inputs, (int)units);
    return model_with(json, (wick_model_options){.precision = precision, .debug = debug});
}

static numbers predictions(wick_model *model, const wick_buffer *inputs) {
    wick_shape shape;
    OK(wick_output_shape(model, inputs, 1, NULL, &shape));
    numbers all = {calloc((size_t)size_of(shape), sizeof(double)), size_of(shape)};
    OK(wick_predict(model, inputs, 1, &(wick_buffer){NULL, all.at, shape, WICK_FLOAT64}, 1, WICK_RAW));
    return all;
}

/* Whole numbers of up to 127, which the first is, times a power of two for each row. int8 holds them exactly. */
static double *exact_rows(int64_t rows, int64_t cols) {
    double *values = calloc((size_t)(rows * cols), sizeof *values);
    for (int64_t i = 0; i < rows * cols; i++)
        values[i] = ldexp(i % cols ? (double)random_below(255) - 127 : -127, (int)(i / cols % 5) - 9);
    return values;
}

static void check_exact(int64_t samples, int64_t inputs, int64_t units, uint64_t debug) {
    wick_model *model = dense_of(inputs, units, WICK_I8, debug);
    double *x = exact_rows(samples, inputs), *weights = exact_rows(units, inputs), *biases = exact_rows(1, units);
    set_parameter(model, "dense_1.weight", weights, units * inputs);
    set_parameter(model, "dense_1.bias", biases, units);
    numbers got = predictions(model, &(wick_buffer){NULL, x, WICK_SHAPE(samples, inputs), WICK_FLOAT64});
    for (int64_t i = 0; i<got.count; i += got.count> 100000 ? 37 : 1) {
        double sum = biases[i % units], size = 1;
        for (int64_t k = 0; k < inputs; k++) {
            double term = x[i / units * inputs + k] * weights[i % units * inputs + k];
            sum += term;
            size += fabs(term);
        }
        NEAR(got.at[i], fmax(sum, 0), 1e-6 * size);
    }
    free(x), free(weights), free(biases), free(got.at);
    wick_model_free(model);
}

/* The sizes reach each kind of tile. */
TEST(what_int8_holds_exactly_comes_out_exactly) {
    const int64_t sizes[][3] = {{1, 1, 1},      {3, 17, 5},      {33, 2500, 40},  {129, 100, 70},
                                {130, 40, 200}, {300, 400, 250}, {700, 300, 600}, {2050, 1100, 2100}};
    for (int i = 0; i < COUNT_OF(sizes) - 2 * (!on_gpu || on_emulator); i++)
        check_exact(sizes[i][0], sizes[i][1], sizes[i][2], i % 2 ? WICK_GUARD_MEMORY : i == 2 ? WICK_NO_FUSION : 0);
}

TEST(it_trains_as_bf16_and_predicts_with_the_latest_weights) {
    wick_model *model = model_of(WIDE_CLASSIFIER, WICK_I8), *plain = model_of(WIDE_CLASSIFIER, WICK_BF16);
    batch b = random_batch(model, 40, 2, 0);
    assert_int_equal(info_of(model).precision, on_gpu ? WICK_I8 : WICK_F32);
    for (int round = 0; round < 3; round++) {
        numbers got = predictions(model, b.arrays), wanted = predictions(plain, b.arrays);
        NEAR(relative_error(got.at, wanted.at, got.count, 0), 0, 0.04);
        assert_true(same_and_free(got, wanted) != on_gpu);
        for (int step = 0; step < 3; step++) OK(wick_step(model, b.arrays, 2) ?: wick_step(plain, b.arrays, 2));
        assert_true(same_weights(model, plain));
    }
    batch_free(b);
    wick_model_free(model);
    wick_model_free(plain);
}

TEST(zeros_stay_zeros_and_nan_stays_in_its_sample) {
    wick_model *model = dense_of(2, 1, WICK_I8, 0);
    set_parameter(model, "dense_1.weight", (double[]){1, 1}, 2);
    set_parameter(model, "dense_1.bias", (double[]){0}, 1);
    numbers got =
        predictions(model, &(wick_buffer){NULL, (float[]){0, 0, 1, NAN, INFINITY, 1, 0x1p100f, 0}, WICK_SHAPE(4, 2)});
    assert_true(got.at[0] == 0 && isnan(got.at[1]) && !isfinite(got.at[2]));
    NEAR(got.at[3] / 0x1p100, 1, 1e-6);
    free(got.at);
    wick_model_free(model);
}

RUN_TESTS(T(what_int8_holds_exactly_comes_out_exactly), T(it_trains_as_bf16_and_predicts_with_the_latest_weights),
          T(zeros_stay_zeros_and_nan_stays_in_its_sample))
