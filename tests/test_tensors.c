/* Calls on tensors against plain loops, with guard bytes around every tensor. python/test_tensor_formulas.py has
 * PyTorch's view of the formulas. */
#include "support.h"

#include <pthread.h>

enum { GUARD = 256, NAN_BYTE = 0xff, MAX_MADE = 64 };
static const wick_type reals[] = {WICK_FLOAT32, WICK_FLOAT64, WICK_FLOAT16, WICK_BFLOAT16};
#define FOR_REALS(type) for (const wick_type *type = reals; type < reals + COUNT_OF(reals); type++)

static wick_context *context;
static int64_t misalignment; /* of the tensors made from now on, in elements */
static struct {
    wick_tensor *block, *tensor;
    double *values;
} made[MAX_MADE];
static int made_count;

static wick_tensor_info about(const wick_tensor *t) {
    wick_tensor_info info;
    OK(wick_get_tensor_info(t, &info));
    return info;
}

/* A tensor in the middle of a block, which is NaN throughout. It lasts until `tidy`. */
static wick_tensor *blank(wick_shape shape, wick_type type) {
    int64_t element = (int64_t)wick_type_size(type), bytes = (size_of(shape) + misalignment) * element + 2L * GUARD;
    char *pattern = memset(malloc((size_t)bytes), NAN_BYTE, (size_t)bytes);
    assert_true(made_count < MAX_MADE);
    OK(wick_tensor_new(&made[made_count].block, context, WICK_SHAPE(bytes), WICK_UINT8));
    OK(wick_tensor_write(made[made_count].block, pattern, (size_t)bytes));
    free(pattern);
    char *inside = (char *)about(made[made_count].block).data + GUARD + misalignment * element;
    OK(wick_tensor_wrap(&made[made_count].tensor, context, inside, shape, type));
    made[made_count].values = calloc((size_t)size_of(shape), sizeof(double));
    return made[made_count++].tensor;
}

static void tidy(void) {
    while (made_count--) {
        wick_tensor_info block = about(made[made_count].block), inside = about(made[made_count].tensor);
        unsigned char *bytes = malloc((size_t)block.bytes);
        int64_t start = (char *)inside.data - (char *)block.data;
        OK(wick_tensor_read(made[made_count].block, bytes, (size_t)block.bytes));
        for (int64_t i = 0; i < block.bytes; i = i + 1 == start ? start + inside.bytes : i + 1)
            assert_int_equal(bytes[i], NAN_BYTE);
        free(bytes);
        free(made[made_count].values);
        wick_tensor_free(made[made_count].tensor);
        wick_tensor_free(made[made_count].block);
    }
    made_count = 0;
}

/* What the tensor was last given, or was last found to hold. */
static double *known(const wick_tensor *t) {
    int index = 0;
    while (made[index].tensor != t) index++;
    return made[index].values;
}

static void exchange(wick_tensor *t, bool reads) {
    wick_tensor *wide;
    size_t bytes = (size_t)size_of(about(t).shape) * sizeof(double);
    OK(wick_tensor_new(&wide, context, about(t).shape, WICK_FLOAT64));
    OK(reads ? wick_tensor_convert(wide, t) : wick_tensor_write(wide, known(t), bytes));
    OK(reads ? wick_tensor_read(wide, known(t), bytes) : wick_tensor_convert(t, wide));
    wick_tensor_free(wide);
}

static const double *values_of(wick_tensor *t) {
    exchange(t, true);
    return known(t);
}

static wick_tensor *holding(wick_shape shape, wick_type type, const double *values) {
    wick_tensor *t = blank(shape, type);
    memcpy(known(t), values, (size_t)size_of(shape) * sizeof *values);
    exchange(t, false);
    return t;
}

/* Eighths from -2 to 2 without 0, whose sums and products are exact in float32; or any int8. */
static wick_tensor *drawn(wick_shape shape, wick_type type) {
    wick_tensor *t = blank(shape, type);
    double *values = known(t);
    for (int64_t i = 0, count = size_of(shape); i < count; i++) {
        int64_t draw = random_below(256);
        values[i] = type == WICK_INT8 ? (double)(draw - 128) : (double)(draw % 16 + 1) / (draw & 16 ? 8 : -8);
    }
    exchange(t, false);
    return t;
}

static double unit_roundoff(wick_type type) {
    return type == WICK_BFLOAT16 ? 0x1p-8 : type == WICK_FLOAT16 ? 0x1p-11 : type == WICK_FLOAT32 ? 0x1p-24 : 0x1p-53;
}

/* One rounding to the result's type; a GPU's division and a mean's factor may add four more in float32. */
#define ROUNDED(got, wanted, type) \
    NEAR(got, wanted, fabs(wanted) * (unit_roundoff(type) + 4 * unit_roundoff((type) == WICK_FLOAT64 ? (type) : 0)))

static int open_context(void **state) {
    (void)state;
    seed_random(7);
    misalignment = 0;
    return (int)wick_context_new(&context, &(wick_context_options){test_device, .debug = WICK_GUARD_MEMORY});
}

static int close_context(void **state) {
    (void)state;
    tidy();
    wick_context_free(context);
    return 0;
}

/* Where an element of `whole` lies in a shape that broadcasts to it. */
static int64_t broadcast_place(int64_t element, wick_shape whole, wick_shape part) {
    int64_t place = 0, step = 1;
    for (int64_t back = 1; back <= part.rank; back++) {
        int64_t length = part.dims[part.rank - back];
        place += element % whole.dims[whole.rank - back] % length * step;
        element /= whole.dims[whole.rank - back];
        step *= length;
    }
    return place;
}

static void check_arithmetic(const wick_shape *shapes, const wick_type *types, int which) {
    wick_status (*const calls[])(wick_tensor *, const wick_tensor *, const wick_tensor *) = {
        wick_tensor_add, wick_tensor_subtract, wick_tensor_multiply, wick_tensor_divide};
    wick_tensor *result = blank(shapes[0], types[0]), *a = drawn(shapes[1], types[1]), *b = drawn(shapes[2], types[2]);
    OK(calls[which](result, a, b));
    const double *got = values_of(result), *left = known(a), *right = known(b);
    for (int64_t i = 0, count = size_of(shapes[0]); i < count; i++) {
        double x = left[broadcast_place(i, shapes[0], shapes[1])], y = right[broadcast_place(i, shapes[0], shapes[2])];
        double wanted[] = {x + y, x - y, x * y, x / y};
        ROUNDED(got[i], wanted[which], types[0]);
    }
    tidy();
}

TEST(arithmetic_broadcasts_as_numpy_does) {
    const wick_shape scalar = {0}, cases[][3] = {{scalar, scalar, scalar},
                                                 {WICK_SHAPE(17), WICK_SHAPE(17), WICK_SHAPE(17)},
                                                 {WICK_SHAPE(3, 512), WICK_SHAPE(3, 512), WICK_SHAPE(3, 512)},
                                                 {WICK_SHAPE(4099), WICK_SHAPE(4099), WICK_SHAPE(4099)},
                                                 {WICK_SHAPE(4616), WICK_SHAPE(4616), scalar},
                                                 {WICK_SHAPE(3, 1367), WICK_SHAPE(1), WICK_SHAPE(3, 1367)},
                                                 {WICK_SHAPE(33, 24), WICK_SHAPE(33, 24), WICK_SHAPE(24)},
                                                 {WICK_SHAPE(33, 24), WICK_SHAPE(1, 24), WICK_SHAPE(33, 24)},
                                                 {WICK_SHAPE(300, 3), WICK_SHAPE(300, 3), WICK_SHAPE(3)},
                                                 {WICK_SHAPE(5, 16), WICK_SHAPE(5, 1), WICK_SHAPE(16)},
                                                 {WICK_SHAPE(2, 4160), WICK_SHAPE(2, 4160), WICK_SHAPE(2, 1)},
                                                 {WICK_SHAPE(3, 4608), WICK_SHAPE(3, 4608), WICK_SHAPE(4608)},
                                                 {WICK_SHAPE(2, 4099), WICK_SHAPE(4099), WICK_SHAPE(2, 4099)},
                                                 {WICK_SHAPE(2, 3, 2, 3, 2, 8), WICK_SHAPE(2, 1, 2, 1, 2, 1),
                                                  WICK_SHAPE(3, 1, 3, 1, 8)}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        FOR_REALS(type) check_arithmetic(cases[i], (wick_type[]){*type, *type, *type}, (int)(i + type - reals) % 4);
        check_arithmetic(cases[i], (wick_type[]){WICK_FLOAT32, WICK_BFLOAT16, WICK_FLOAT32}, 3);
        check_arithmetic(cases[i], (wick_type[]){WICK_BFLOAT16, WICK_INT8, WICK_FLOAT16}, 2);
    }
}

TEST(a_huge_tensor_is_right_to_its_end) {
    if (on_emulator) skip();
    wick_shape shape = WICK_SHAPE((1 << 23) + 8191);
    check_arithmetic((wick_shape[]){shape, shape, shape}, (wick_type[]){WICK_BFLOAT16, WICK_BFLOAT16, WICK_BFLOAT16},
                     0);
}

TEST(conversion_rounds_and_saturates) {
    const double given[] = {-1e10, -2.5, 0.5, 1.5, 1 + 0x1p-8, 1 + 3 * 0x1p-8, 300, 16777217, NAN};
    const struct {
        wick_type type;
        double wanted[COUNT_OF(given) - 1];
    } cases[] = {{WICK_INT8, {-128, -2, 0, 2, 1, 1, 127, 127}},
                 {WICK_UINT8, {0, 0, 0, 2, 1, 1, 255, 255}},
                 {WICK_INT32, {INT32_MIN, -2, 0, 2, 1, 1, 300, 16777217}},
                 {WICK_FLOAT16, {-INFINITY, -2.5, 0.5, 1.5, 1 + 0x1p-8, 1 + 3 * 0x1p-8, 300, INFINITY}},
                 {WICK_BFLOAT16, {-0x1.2ap33, -2.5, 0.5, 1.5, 1, 1 + 0x1p-6, 300, 16777216}}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const double *got = values_of(holding(WICK_SHAPE(COUNT_OF(given)), cases[i].type, given));
        for (int j = 0; j < COUNT_OF(cases[i].wanted); j++) assert_true(got[j] == cases[i].wanted[j]);
        assert_true(cases[i].type >= WICK_UINT8 ? got[8] == 0 : isnan(got[8]));
    }
    int64_t large[] = {INT64_MAX - 1, INT64_MIN + 1}, copy[2];
    wick_tensor *from = blank(WICK_SHAPE(2), WICK_INT64), *to = blank(WICK_SHAPE(2), WICK_INT64);
    OK(wick_tensor_write(from, large, sizeof large));
    OK(wick_tensor_convert(to, from));
    OK(wick_tensor_read(to, copy, sizeof copy));
    assert_memory_equal(copy, large, sizeof large);
}

static void check_reductions(wick_shape shape, int axis, wick_type type) {
    int64_t length = axis == WICK_ALL_AXES ? size_of(shape) : shape.dims[axis], inner = 1;
    for (int64_t i = axis + 1L; i < shape.rank; i++) inner *= shape.dims[i];
    wick_tensor *x = drawn(shape, type), *results[3];
    double *values = known(x);
    values[size_of(shape) - 1] = 3; /* a maximum that only the last stage of the last part can find */
    exchange(x, false);
    for (int i = 0; i < 3; i++) results[i] = blank(WICK_SHAPE(size_of(shape) / length), type);
    OK(wick_tensor_sum(results[0], x, axis));
    OK(wick_tensor_mean(results[1], x, axis == WICK_ALL_AXES ? axis : axis - (int)shape.rank));
    OK(wick_tensor_max(results[2], x, axis));
    const double *sums = values_of(results[0]), *means = values_of(results[1]), *peaks = values_of(results[2]);
    for (int64_t i = 0; i < size_of(shape) / length; i++) {
        double sum = 0, peak = -INFINITY;
        for (int64_t place = 0; place < length; place++) {
            sum += values[(i / inner * length + place) * inner + i % inner];
            peak = fmax(peak, values[(i / inner * length + place) * inner + i % inner]);
        }
        ROUNDED(sums[i], sum, type);
        NEAR(means[i], sum / (double)length, fabs(sum) / (double)length * 2.01 * unit_roundoff(type) + 0x1p-25);
        NEAR(peaks[i], peak, 0);
    }
    tidy();
}

TEST(reductions_take_any_axis) {
    const wick_shape shapes[] = {WICK_SHAPE(1),      WICK_SHAPE(5, 1, 3), WICK_SHAPE(3, 1024),  WICK_SHAPE(2, 1031),
                                 WICK_SHAPE(96, 40), WICK_SHAPE(4507, 3), WICK_SHAPE(2, 68, 6), WICK_SHAPE(18, 2056)};
    for (int i = 0; i < COUNT_OF(shapes); i++)
        for (int axis = 0; axis <= shapes[i].rank; axis++) {
            check_reductions(shapes[i], axis < shapes[i].rank ? axis : WICK_ALL_AXES, WICK_FLOAT32);
            check_reductions(shapes[i], axis < shapes[i].rank ? axis : WICK_ALL_AXES, reals[1 + (i + axis) % 3]);
        }
    for (int axis = 0; !on_emulator && axis <= 2; axis++)
        check_reductions(WICK_SHAPE(1031, 4104), axis < 2 ? axis : WICK_ALL_AXES, WICK_FLOAT32);
}

TEST(a_maximum_keeps_nan_and_a_sum_of_16_bits_does_not_stall) {
    wick_tensor *x = drawn(WICK_SHAPE(5000), WICK_BFLOAT16), *result = blank((wick_shape){0}, WICK_FLOAT32);
    OK(wick_tensor_scale(x, x, 0, 1));
    OK(wick_tensor_sum(result, x, 0));
    NEAR(*values_of(result), 5000, 0);
    for (int place = 17; place < 5000; place += 4980) {
        known(x)[place] = NAN;
        exchange(x, false);
        OK(wick_tensor_max(result, x, WICK_ALL_AXES));
        assert_true(isnan(*values_of(result)));
        known(x)[place] = 0;
    }
}

/* `stacks` are those of a and b, each 1 or the result's. */
typedef struct {
    int64_t rows, cols, inner, stacks[2];
} product_sizes;

static void check_product(product_sizes s, wick_type type, wick_type result_type, int transposes) {
    wick_matmul_options o = {transposes & 1, transposes & 2};
    int64_t count = s.stacks[s.stacks[1] > 1], results = count * s.rows * s.cols;
    wick_tensor *a = drawn(
        o.transpose_a ? WICK_SHAPE(s.stacks[0], s.inner, s.rows) : WICK_SHAPE(s.stacks[0], s.rows, s.inner), type);
    wick_tensor *b = drawn(
        o.transpose_b ? WICK_SHAPE(s.stacks[1], s.cols, s.inner) : WICK_SHAPE(s.stacks[1], s.inner, s.cols), type);
    wick_tensor *result = blank(WICK_SHAPE(count, s.rows, s.cols), result_type);
    OK(wick_tensor_matmul(result, a, b, &o));
    const double *got = values_of(result);
    for (int64_t i = results - 1; i >= 0; i -= 1 + random_below(1 + results / 2000)) {
        int64_t matrix = i / s.cols / s.rows, row = i / s.cols % s.rows, col = i % s.cols;
        const double *left = known(a) + matrix % s.stacks[0] * s.rows * s.inner,
                     *right = known(b) + matrix % s.stacks[1] * s.inner * s.cols;
        double sum = 0;
        for (int64_t k = 0; k < s.inner; k++)
            sum += left[o.transpose_a ? k * s.rows + row : row * s.inner + k] *
                   right[o.transpose_b ? col * s.inner + k : k * s.cols + col];
        NEAR(got[i], sum, wick_type_size(result_type) == 2 ? fabs(sum) * unit_roundoff(result_type) : 0);
    }
    tidy();
}

static void check_products(const product_sizes *sizes, int count) {
    const wick_type types[][2] = {{WICK_FLOAT32, WICK_FLOAT32},   {WICK_FLOAT64, WICK_FLOAT64},
                                  {WICK_FLOAT16, WICK_FLOAT16},   {WICK_FLOAT16, WICK_FLOAT32},
                                  {WICK_BFLOAT16, WICK_BFLOAT16}, {WICK_BFLOAT16, WICK_FLOAT32},
                                  {WICK_INT8, WICK_INT32},        {WICK_FLOAT32, WICK_FLOAT32}};
    for (int t = 0; t < COUNT_OF(types); t++) {
        OK(wick_context_allow_tf32(context, t == COUNT_OF(types) - 1));
        for (int i = 0; i < count; i++)
            for (int transposes = 0; transposes < 4; transposes++)
                if (!on_emulator || transposes == (i + t) % 4)
                    check_product(sizes[i], types[t][0], types[t][1], transposes);
    }
}

TEST(small_products_are_exact) {
    const product_sizes sizes[] = {{1, 1, 1, {1, 1}},   {17, 3, 5, {1, 1}}, {24, 40, 16, {1, 1}}, {5, 8, 4104, {1, 1}},
                                   {8, 16, 24, {3, 3}}, {3, 5, 7, {2, 1}},  {4, 8, 3, {1, 3}}};
    check_products(sizes, COUNT_OF(sizes));
}

/* On a GPU these go to the library. */
TEST(large_products_are_exact) {
    if (!on_gpu || on_emulator) skip();
    const product_sizes sizes[] = {{528, 512, 544, {1, 1}}, {515, 517, 521, {1, 1}}, {144, 128, 160, {7, 7}},
                                   {131, 129, 133, {8, 8}}, {144, 128, 160, {1, 7}}, {272, 256, 288, {7, 1}}};
    check_products(sizes, COUNT_OF(sizes));
}

TEST(int8_sums_reach_the_end_of_int32) {
    enum { INNER = 131071 };
    if (on_emulator) skip();
    wick_tensor *a = drawn(WICK_SHAPE(INNER), WICK_INT8), *b, *result = blank(WICK_SHAPE(1), WICK_INT32);
    OK(wick_tensor_scale(a, a, 0, -128));
    OK(wick_tensor_reshape(&b, a, WICK_SHAPE(INNER, 1)));
    OK(wick_tensor_matmul(result, a, b, NULL));
    NEAR(*values_of(result), 128.0 * 128 * INNER, 0);
    wick_tensor_free(b);
    REFUSED("the limit is 131071", wick_tensor_matmul(result, blank(WICK_SHAPE(INNER + 1), WICK_INT8),
                                                      blank(WICK_SHAPE(INNER + 1, 1), WICK_INT8), NULL));
}

TEST(float32_is_true_float32_unless_tf32_is_allowed) {
    for (int64_t side = 64; side <= (on_gpu && !on_emulator ? 512 : 64); side *= 8) {
        wick_shape square = WICK_SHAPE(side, side);
        wick_tensor *a = drawn(square, WICK_FLOAT32), *identity = blank(square, WICK_FLOAT32);
        wick_tensor *result = blank(square, WICK_FLOAT32);
        for (int64_t i = 0; i < side; i++) known(identity)[i * (side + 1)] = 1;
        exchange(identity, false);
        OK(wick_tensor_scale(a, a, 0, 1 + 0x1p-12));
        for (int round = 0; round < 3; round++) {
            OK(wick_context_allow_tf32(context, round == 1));
            OK(wick_tensor_matmul(result, a, identity, NULL));
            NEAR(values_of(result)[side + 2], round == 1 && on_gpu ? 1 : 1 + 0x1p-12, 0);
        }
    }
}

/* With ReLU and these values every step is exact, so any sum that is left out or taken twice shows. */
static void check_dense(int64_t rows, int64_t inputs, int64_t units, wick_type type) {
    wick_tensor *x = drawn(WICK_SHAPE(rows, inputs), type), *weight = drawn(WICK_SHAPE(units, inputs), type);
    wick_tensor *bias = drawn(WICK_SHAPE(units), type), *gradient = drawn(WICK_SHAPE(rows, units), type);
    wick_tensor *y = blank(WICK_SHAPE(rows, units), type), *sums = blank(WICK_SHAPE(rows, units), WICK_FLOAT32);
    wick_tensor *dx = blank(WICK_SHAPE(rows, inputs), type), *dw = blank(WICK_SHAPE(units, inputs), type);
    wick_tensor *db = blank(WICK_SHAPE(units), WICK_FLOAT32);
    OK(wick_tensor_dense(y, sums, x, weight, bias, WICK_RELU, 0));
    OK(wick_tensor_dense_backward(dx, dw, db, gradient, sums, x, weight, WICK_RELU, 0));
    const double *got_y = values_of(y), *z = values_of(sums), *got_dx = values_of(dx), *got_dw = values_of(dw),
                 *got_db = values_of(db), *xs = known(x), *ws = known(weight), *gs = known(gradient);
    for (int trial = 0; trial < 300; trial++) {
        int64_t row = random_below(rows), input = random_below(inputs), unit = random_below(units);
        double sum = known(bias)[unit], for_x = 0, for_weight = 0, for_bias = 0;
        for (int64_t i = 0; i < inputs; i++) sum += xs[row * inputs + i] * ws[unit * inputs + i];
        for (int64_t u = 0; u < units; u++)
            for_x += (z[row * units + u] > 0) * gs[row * units + u] * ws[u * inputs + input];
        for (int64_t r = 0; r < rows; r++) {
            for_bias += (z[r * units + unit] > 0) * gs[r * units + unit];
            for_weight += (z[r * units + unit] > 0) * gs[r * units + unit] * xs[r * inputs + input];
        }
        NEAR(z[row * units + unit], sum, 0);
        ROUNDED(got_y[row * units + unit], fmax(sum, 0), type);
        ROUNDED(got_dx[row * inputs + input], for_x, type);
        ROUNDED(got_dw[unit * inputs + input], for_weight, type);
        NEAR(got_db[unit], for_bias, 0);
    }
    tidy();
}

TEST(a_dense_layer_goes_both_ways) {
    FOR_REALS(type) {
        check_dense(1, 8, 8, *type);
        check_dense(19, 5, 3, *type);
        check_dense(33, 24, 40, *type);
        check_dense(1100, 8, 5, *type);
        if (on_gpu && !on_emulator) check_dense(1024, 1032, 1040, *type);
        if (on_gpu && !on_emulator) check_dense(4099, 512, 515, *type);
    }
}

TEST(layer_norm_keeps_its_digits_and_rows_may_be_long) {
    wick_tensor *x = holding(WICK_SHAPE(4), WICK_FLOAT32, (double[]){30000, 30002, 30004, 30006});
    OK(wick_tensor_layernorm(x, x, NULL, NULL, 0));
    const double wanted[] = {-1.3416, -0.4472, 0.4472, 1.3416}, *got = values_of(x);
    for (int i = 0; i < 4; i++) NEAR(got[i], wanted[i], 1e-4);

    enum { LENGTH = 40000 }; /* beyond any shared memory */
    wick_tensor *row = drawn(WICK_SHAPE(2, LENGTH), WICK_FLOAT32), *result = blank(WICK_SHAPE(2, LENGTH), WICK_FLOAT32);
    double total = 0, mean = 0, variance = 0, *last = known(row) + LENGTH;
    for (int i = 0; i < LENGTH; i++) total += exp(last[i]), mean += last[i] / LENGTH;
    for (int i = 0; i < LENGTH; i++) variance += (last[i] - mean) * (last[i] - mean) / LENGTH;
    OK(wick_tensor_softmax(result, row));
    NEAR(values_of(result)[2 * LENGTH - 1] * total / exp(last[LENGTH - 1]), 1, 1e-5);
    OK(wick_tensor_layernorm(result, row, NULL, NULL, 0.5));
    NEAR(values_of(result)[2 * LENGTH - 1], (last[LENGTH - 1] - mean) / sqrt(variance + 0.5), 1e-5);
}

static void check_rows(int64_t rows, int64_t cols, wick_type type) {
    wick_tensor *x = drawn(WICK_SHAPE(rows, cols), type), *weight = drawn(WICK_SHAPE(cols), WICK_FLOAT32),
                *bias = drawn(WICK_SHAPE(cols), WICK_FLOAT32);
    wick_tensor *soft = blank(WICK_SHAPE(rows, cols), type), *normal = blank(WICK_SHAPE(rows, cols), type);
    OK(wick_tensor_softmax(soft, x));
    OK(wick_tensor_layernorm(normal, x, weight, bias, 0.25));
    const double *shares = values_of(soft), *normals = values_of(normal),
                 limit = unit_roundoff(type) + 32 * unit_roundoff(type == WICK_FLOAT64 ? type : WICK_FLOAT32);
    for (int64_t first = (rows - 1) * cols; first >= 0; first -= cols * (1 + rows / 100)) {
        const double *row = known(x) + first;
        long double total = 0, mean = 0, variance = 0;
        for (int64_t i = 0; i < cols; i++) total += expl(row[i]), mean += (long double)row[i] / cols;
        for (int64_t i = 0; i < cols; i++) variance += (row[i] - mean) * (row[i] - mean) / cols;
        for (int64_t i = 0; i < cols; i++) {
            double share = (double)(expl(row[i]) / total),
                   scaled = (double)((row[i] - mean) / sqrtl(variance + 0.25)) * known(weight)[i];
            NEAR(shares[first + i], share, share * limit + (type == WICK_FLOAT16 ? 0x1p-25 : 0));
            NEAR(normals[first + i], scaled + known(bias)[i], (fabs(scaled) + 2) * limit);
        }
    }
    tidy();
}

/* On a GPU these are enough values for the kernels that hold a row in registers, by 1 to 256 threads. */
TEST(large_tensors_have_the_right_rows_at_every_width) {
    const int64_t widths[] = {8, 40, 136, 512, 1000, 2040, 4096}, values = on_gpu && !on_emulator ? 600000 : 34000;
    for (int i = 0; i < COUNT_OF(widths); i++)
        for (int t = 0; t < COUNT_OF(reals); t++) {
            int64_t rows = values / widths[i] + 1;
            check_rows(rows, widths[i], reals[t]);
            for (int axis = 0; axis < 2 && t == i % COUNT_OF(reals); axis++)
                check_reductions(WICK_SHAPE((rows + 7) / 8 * 8, widths[i]), axis, reals[t]);
        }
}

/* One of each call, on values that round, each reading the one before. The caller frees the last result's values. */
static numbers run_pipeline(wick_type type, int64_t width) {
    enum { SIDE = 4, PLACES = SIDE * SIDE };
    seed_random(11);
    int64_t batch = width > 64 ? 32 : 2;
    wick_shape images = WICK_SHAPE(batch, SIDE, SIDE, width), rows = WICK_SHAPE(batch, PLACES, width);
    wick_tensor *x = drawn(images, type), *y = blank(images, type), *z = blank(rows, type), *flat;
    wick_tensor *matrix = drawn(WICK_SHAPE(width, width), type), *vector = drawn(WICK_SHAPE(width), type);
    wick_tensor *result = blank(WICK_SHAPE(batch, width), type);
    OK(wick_tensor_reshape(&flat, y, rows));
    OK(wick_tensor_activate(x, x, WICK_GELU, 0));
    OK(wick_tensor_conv2d(y, x, drawn(WICK_SHAPE(width, 3, 3, width), type), vector,
                          &(wick_tensor_conv_options){.padding = {1, 1}}));
    OK(wick_tensor_layernorm(z, flat, vector, vector, 0));
    OK(wick_tensor_attention(flat, z, z, z, width / 8, NULL));
    OK(wick_tensor_matmul(z, flat, matrix, NULL));
    OK(wick_tensor_softmax(z, z));
    OK(wick_tensor_dense(z, NULL, z, matrix, vector, WICK_TANH, 0));
    OK(wick_tensor_divide(z, z, vector));
    OK(wick_tensor_mean(result, z, 1));
    numbers found = {malloc((size_t)(batch * width) * sizeof(double)), batch * width};
    memcpy(found.at, values_of(result), (size_t)found.count * sizeof(double));
    for (int64_t i = 0; i < found.count; i++) assert_true(isfinite(found.at[i]));
    wick_tensor_free(flat);
    tidy();
    return found;
}

TEST(any_alignment_gives_the_same_bits) {
    FOR_REALS(type)
    for (int64_t width = 16; width <= (on_gpu && !on_emulator ? 512 : 16); width *= 32)
        for (int64_t elements = 1; elements <= (on_emulator ? 1 : 8); elements *= 8) {
            misalignment = 0;
            numbers aligned = run_pipeline(*type, width);
            misalignment = elements;
            assert_true(same_and_free(aligned, run_pipeline(*type, width)));
        }
}

static int gpu_of(const wick_context *c) { return (int)strtol(wick_context_device(c) + strlen("cuda:"), NULL, 10); }

static numbers pipeline_with(wick_context_options options) {
    wick_context_free(context);
    options.device = test_device;
    OK(wick_context_new(&context, &options));
    return run_pipeline(WICK_FLOAT32, 16);
}

TEST(threads_streams_and_switches_change_nothing) {
    void *stream = NULL;
    if (on_gpu) OK(wick_stream_new(&stream, gpu_of(context), 0));
    numbers plain = pipeline_with((wick_context_options){.stream = stream, .threads = 1});
    numbers unfused = pipeline_with((wick_context_options){.debug = WICK_NO_FUSION});
    assert_true(relative_error(unfused.at, plain.at, plain.count, 0) < 1e-5);
    free(unfused.at);
    assert_true(
        same_and_free(plain, pipeline_with((wick_context_options){.threads = 3, .debug = WICK_NO_EARLY_LAUNCH})));
    wick_stream_free(stream);
}

TEST(a_result_may_lie_over_its_operands) {
    enum { COUNT = 5000, SHIFT = 8 };
    wick_tensor *x = drawn(WICK_SHAPE(COUNT + SHIFT), WICK_FLOAT32), *head, *tail, *first;
    float *data = about(x).data;
    double before[COUNT + SHIFT];
    memcpy(before, known(x), sizeof before);
    OK(wick_tensor_wrap(&head, context, data, WICK_SHAPE(COUNT), WICK_FLOAT32));
    OK(wick_tensor_wrap(&tail, context, data + SHIFT, WICK_SHAPE(COUNT), WICK_FLOAT32));
    OK(wick_tensor_wrap(&first, context, data, WICK_SHAPE(1), WICK_FLOAT32));
    OK(wick_tensor_add(tail, head, tail));
    OK(wick_tensor_convert(head, tail));
    OK(wick_tensor_multiply(head, head, first));
    const double *got = values_of(x);
    for (int i = 0; i < COUNT; i++) NEAR(got[i], (before[i] + before[i + SHIFT]) * (before[0] + before[SHIFT]), 0);
    wick_tensor_free(head);
    wick_tensor_free(tail);
    wick_tensor_free(first);
}

TEST(a_view_keeps_its_tensor_and_a_tensor_its_context) {
    wick_context *own;
    wick_tensor *t, *view, *flat;
    float values[6] = {1, 2, 3, 4, 5, 6}, got[6];
    OK(wick_context_new(&own, &(wick_context_options){test_device}));
    OK(wick_tensor_new(&t, own, WICK_SHAPE(2, 3), WICK_FLOAT32));
    OK(wick_tensor_read(t, got, sizeof got));
    assert_memory_equal(got, (float[6]){0}, sizeof got);
    OK(wick_tensor_reshape(&view, t, WICK_SHAPE(WICK_VARIABLE, 2)));
    OK(wick_tensor_reshape(&flat, view, WICK_SHAPE(6)));
    assert_int_equal(about(view).shape.dims[0], 3);
    OK(wick_tensor_write(t, values, sizeof values));
    OK(wick_context_sync(own));
    wick_context_free(own);
    wick_tensor_free(t);
    wick_tensor_free(view);
    OK(wick_tensor_scale(flat, flat, 2, 1));
    OK(wick_tensor_read(flat, got, sizeof got));
    for (int i = 0; i < 6; i++) NEAR(got[i], 2 * values[i] + 1, 0);
    wick_tensor_free(flat);
}

TEST(more_calls_than_the_cache_holds_stay_right) {
    wick_tensor *x = holding(WICK_SHAPE(1), WICK_FLOAT32, (double[]){0});
    for (int i = 0; i < 600; i++) OK(wick_tensor_scale(x, x, 1, i % 300));
    NEAR(*values_of(x), 299 * 300, 0);
}

static void *count_to_a_hundred(void *total) {
    wick_context *own;
    wick_tensor *t = NULL;
    wick_status status = wick_context_new(&own, &(wick_context_options){test_device});
    if (!status) status = wick_tensor_new(&t, own, WICK_SHAPE(1), WICK_FLOAT32);
    for (int i = 0; i < 100 && !status; i++) status = wick_tensor_scale(t, t, 1, 1);
    if (!status) wick_tensor_read(t, total, sizeof(float));
    wick_tensor_free(t);
    wick_context_free(own);
    return NULL;
}

TEST(contexts_run_side_by_side) {
    pthread_t threads[4];
    float totals[4] = {0};
    for (int i = 0; i < 4; i++) assert_int_equal(pthread_create(&threads[i], NULL, count_to_a_hundred, &totals[i]), 0);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < 4; i++) NEAR(totals[i], 100, 0);
}

TEST(bad_tensors_are_refused) {
    wick_tensor *t, *x = blank(WICK_SHAPE(2, 3), WICK_FLOAT32);
    wick_context *other;
    float host[6];
    REFUSED("none of auto, cpu", wick_context_new(&other, &(wick_context_options){"tpu"}));
    REFUSED("threads must be", wick_context_new(&other, &(wick_context_options){test_device, .threads = -1}));
    REFUSED("'context' is NULL", wick_tensor_new(&t, NULL, WICK_SHAPE(1), WICK_FLOAT32));
    REFUSED("[2, 0] has a dimension below 1", wick_tensor_new(&t, context, WICK_SHAPE(2, 0), WICK_FLOAT32));
    REFUSED("more than 2147483647 values", wick_tensor_new(&t, context, WICK_SHAPE(1 << 16, 1 << 15), WICK_INT8));
    REFUSED("more than 2147483647 values", wick_tensor_new(&t, context, WICK_SHAPE(INT64_MAX, 4), WICK_INT8));
    REFUSED("up to 6 dimensions", wick_tensor_new(&t, context, (wick_shape){7}, WICK_FLOAT32));
    REFUSED("no element type", wick_tensor_new(&t, context, WICK_SHAPE(1), (wick_type)12));
    REFUSED("no multiple", wick_tensor_wrap(&t, context, (char *)about(x).data + 1, WICK_SHAPE(1), WICK_FLOAT32));
    REFUSED("[2, 3] cannot be reshaped to [4, -1]", wick_tensor_reshape(&t, x, WICK_SHAPE(4, WICK_VARIABLE)));
    REFUSED("cannot be reshaped", wick_tensor_reshape(&t, x, WICK_SHAPE(WICK_VARIABLE, WICK_VARIABLE)));
    REFUSED("below 1", wick_tensor_reshape(&t, x, WICK_SHAPE(-2, -3)));
    assert_null(t);
    REFUSED("has 24 bytes, not 20", wick_tensor_write(x, host, 20));
    REFUSED("has 24 bytes, not 28", wick_tensor_read(x, host, 28));
    if (on_gpu) {
        REFUSED("CUDA does not know", wick_tensor_wrap(&t, context, host, WICK_SHAPE(6), WICK_FLOAT32));
        REFUSED("it is in GPU memory", wick_tensor_read(x, about(x).data, sizeof host));
    }
    OK(wick_context_new(&other, &(wick_context_options){"cpu"}));
    OK(wick_tensor_wrap(&t, other, host, WICK_SHAPE(2, 3), WICK_FLOAT32));
    REFUSED("'x' belongs to another context", wick_tensor_convert(x, t));
    wick_tensor_free(t);
    wick_context_free(other);
}

#define F32(...) blank(WICK_SHAPE(__VA_ARGS__), WICK_FLOAT32)

TEST(bad_calls_are_refused_and_change_nothing) {
    const double before[] = {1, 2, 3, 4, 5, 6};
    wick_tensor *r = holding(WICK_SHAPE(2, 3), WICK_FLOAT32, before), *x = F32(2, 3), *tall = F32(3, 2), *two = F32(2);
    wick_tensor *square = F32(3, 3), *bytes = blank(WICK_SHAPE(3, 3), WICK_INT8), *image = F32(1, 4, 4, 2);
    wick_tensor *sequence = F32(1, 2, 6);
    REFUSED("wick_tensor_add: the argument 'b' is NULL", wick_tensor_add(r, x, NULL));
    REFUSED("[2, 3] and [2] differ and do not broadcast", wick_tensor_add(r, x, two));
    REFUSED("'result' is [2, 3], but must be [3, 2]", wick_tensor_multiply(r, tall, two));
    REFUSED("'result' is [2, 3], but must be [3, 2]", wick_tensor_convert(r, tall));
    REFUSED("scale", wick_tensor_scale(r, x, NAN, 0));
    REFUSED("[2, 3] has no axis 2", wick_tensor_sum(r, x, 2));
    REFUSED("must be [2, 1]", wick_tensor_max(r, x, -1));
    REFUSED("[2, 3] cannot be multiplied by [2, 3]", wick_tensor_matmul(r, x, x, NULL));
    REFUSED("'a' is [2], which cannot be transposed", wick_tensor_matmul(r, two, x, &(wick_matmul_options){true}));
    REFUSED("need a result of i32, not f32", wick_tensor_matmul(square, bytes, bytes, NULL));
    REFUSED("11 is no wick_function", wick_tensor_activate(r, x, (wick_function)11, 0));
    REFUSED("slope", wick_tensor_activate(r, x, WICK_LEAKY_RELU, -1));
    REFUSED("[2, 3] and [3, 2] differ", wick_tensor_derivative(r, x, tall, WICK_TANH, 0));
    REFUSED("'weight' is [3, 2], but must be [3, 3]", wick_tensor_dense(r, NULL, x, tall, NULL, WICK_RELU, 0));
    REFUSED("'bias' is [2], but must be [3]", wick_tensor_dense(r, NULL, x, square, two, WICK_RELU, 0));
    REFUSED("'result' and 'sums' share memory", wick_tensor_dense(r, r, x, square, NULL, WICK_RELU, 0));
    REFUSED("needs 'sums'", wick_tensor_dense_backward(r, NULL, NULL, x, NULL, x, square, WICK_RELU, 0));
    REFUSED("'weight_gradient' is [2, 3]", wick_tensor_dense_backward(NULL, r, NULL, x, x, x, square, WICK_RELU, 0));
    REFUSED("must be [3, 2]", wick_tensor_softmax(r, tall));
    REFUSED("'weight' is [2], but must be [3]", wick_tensor_layernorm(r, x, two, NULL, 0));
    REFUSED("epsilon", wick_tensor_layernorm(r, x, NULL, NULL, -1));
    REFUSED("must be [batch, height, width, channels]", wick_tensor_conv2d(r, x, image, NULL, NULL));
    REFUSED("'weight' is [2, 3, 3, 3], but must be [2, 3, 3, 2]",
            wick_tensor_conv2d(r, image, F32(2, 3, 3, 3), NULL, NULL));
    REFUSED("stride", wick_tensor_conv2d(r, image, image, NULL, &(wick_tensor_conv_options){.stride = {-1, 1}}));
    REFUSED("both 'keys' and 'values'", wick_tensor_attention(r, sequence, sequence, NULL, 1, NULL));
    REFUSED("cannot be divided among 4 heads", wick_tensor_attention(r, sequence, sequence, sequence, 4, NULL));
    REFUSED("differ in their batch", wick_tensor_attention(r, F32(2, 1, 6), sequence, sequence, 1, NULL));
    REFUSED("heads", wick_tensor_attention(r, sequence, NULL, NULL, 0, NULL));
    assert_memory_equal(values_of(r), before, sizeof before);
}

static int64_t gpu_bytes(int gpu) {
    wick_memory_use use;
    OK(wick_get_memory_use(gpu, &use));
    return use.bytes;
}

TEST(usual_tensors_are_used_where_they_lie) {
    if (!on_gpu) skip();
    FOR_REALS(type) {
        wick_context *own;
        wick_tensor *x, *y;
        OK(wick_context_new(&own, &(wick_context_options){test_device}));
        OK(wick_tensor_new(&x, own, WICK_SHAPE(64, 64), *type));
        OK(wick_tensor_new(&y, own, WICK_SHAPE(64, 64), *type));
        int64_t before = gpu_bytes(gpu_of(own));
        OK(wick_tensor_add(x, x, y));
        OK(wick_tensor_derivative(y, x, y, WICK_SIGMOID, 0));
        OK(wick_tensor_softmax(y, x));
        OK(wick_tensor_layernorm(y, x, NULL, NULL, 0));
        OK(wick_tensor_matmul(y, x, x, NULL));
        OK(wick_tensor_dense(y, NULL, x, x, NULL, WICK_GELU, 0));
        assert_true(gpu_bytes(gpu_of(own)) - before <= 256); /* no scratch to speak of */
        wick_tensor_free(x);
        wick_tensor_free(y);
        wick_context_free(own);
    }
}

TEST(a_full_gpu_gives_a_status_and_leaks_nothing) {
    if (!on_gpu) skip();
    int gpu = gpu_of(context);
    int64_t before = gpu_bytes(gpu);
    wick_context *own, *refused;
    wick_tensor *x, *total, *more;
    float got = 0;
    OK(wick_context_new(&own, &(wick_context_options){test_device}));
    OK(wick_tensor_new(&x, own, WICK_SHAPE(20000), WICK_FLOAT32));
    OK(wick_tensor_new(&total, own, WICK_SHAPE(1), WICK_FLOAT32));
    OK(wick_tensor_scale(x, x, 0, 1));
    OK(wick_limit_memory(gpu, gpu_bytes(gpu)));
    wick_status statuses[] = {wick_context_new(&refused, &(wick_context_options){test_device}),
                              wick_tensor_new(&more, own, WICK_SHAPE(1), WICK_FLOAT32), wick_tensor_sum(total, x, 0)};
    OK(wick_limit_memory(gpu, 0));
    for (int i = 0; i < COUNT_OF(statuses); i++) assert_int_equal(statuses[i], WICK_OUT_OF_MEMORY);
    OK(wick_tensor_sum(total, x, 0));
    OK(wick_tensor_read(total, &got, sizeof got));
    NEAR(got, 20000, 0);
    wick_tensor_free(x);
    wick_tensor_free(total);
    wick_context_free(own);
    assert_int_equal(gpu_bytes(gpu), before);
}

#define IN_CONTEXT(name) cmocka_unit_test_setup_teardown(name, open_context, close_context)

RUN_TESTS(IN_CONTEXT(arithmetic_broadcasts_as_numpy_does), IN_CONTEXT(a_huge_tensor_is_right_to_its_end),
          IN_CONTEXT(conversion_rounds_and_saturates), IN_CONTEXT(reductions_take_any_axis),
          IN_CONTEXT(a_maximum_keeps_nan_and_a_sum_of_16_bits_does_not_stall), IN_CONTEXT(small_products_are_exact),
          IN_CONTEXT(large_products_are_exact), IN_CONTEXT(int8_sums_reach_the_end_of_int32),
          IN_CONTEXT(float32_is_true_float32_unless_tf32_is_allowed), IN_CONTEXT(a_dense_layer_goes_both_ways),
          IN_CONTEXT(layer_norm_keeps_its_digits_and_rows_may_be_long),
          IN_CONTEXT(large_tensors_have_the_right_rows_at_every_width), IN_CONTEXT(any_alignment_gives_the_same_bits),
          IN_CONTEXT(threads_streams_and_switches_change_nothing), IN_CONTEXT(a_result_may_lie_over_its_operands),
          IN_CONTEXT(a_view_keeps_its_tensor_and_a_tensor_its_context),
          IN_CONTEXT(more_calls_than_the_cache_holds_stay_right), IN_CONTEXT(contexts_run_side_by_side),
          IN_CONTEXT(bad_tensors_are_refused), IN_CONTEXT(bad_calls_are_refused_and_change_nothing),
          IN_CONTEXT(usual_tensors_are_used_where_they_lie), IN_CONTEXT(a_full_gpu_gives_a_status_and_leaks_nothing))
