#include "core/shape.h"

#include "core/basics.h"
#include "core/error.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

shape_string shape_format(const wick_shape *shape) {
    shape_string result = {"["};
    char *end = result.text + 1;
    for (int i = 0; i < shape->rank && i < WICK_MAX_RANK; i++)
        end += snprintf(end, 23, "%s%" PRId64, i ? ", " : "", shape->dims[i]);
    memcpy(end, "]", 2);
    return result;
}

int64_t shape_size_from(const wick_shape *shape, int64_t first) {
    int64_t size = 1;
    for (int64_t i = first; i < shape->rank; i++) {
        if (shape->dims[i] == WICK_VARIABLE) return WICK_VARIABLE;
        if (__builtin_mul_overflow(size, shape->dims[i], &size)) return INT64_MAX;
    }
    return size;
}

bool shapes_agree(const wick_shape *a, const wick_shape *b) {
    if (a->rank != b->rank) return false;
    for (int i = 0; i < a->rank; i++)
        if (a->dims[i] != b->dims[i] && a->dims[i] != WICK_VARIABLE && b->dims[i] != WICK_VARIABLE) return false;
    return true;
}

static wick_shape without_ones(const wick_shape *shape) {
    wick_shape result = {0};
    for (int i = 0; i < shape->rank; i++)
        if (shape->dims[i] != 1) result.dims[result.rank++] = shape->dims[i];
    return result;
}

bool shape_fits(const wick_shape *given, const wick_shape *wanted) {
    if (shapes_agree(given, wanted)) return true;
    if (shape_size(given) != shape_size(wanted)) return false;
    wick_shape a = without_ones(given), b = without_ones(wanted);
    return a.rank <= 1 || b.rank <= 1 || shapes_agree(&a, &b);
}

wick_status shape_check(const wick_shape *shape) {
    if (shape->rank < 0 || shape->rank >= WICK_MAX_RANK)
        return REFUSE("a sample may have up to %d dimensions, not %" PRId64, WICK_MAX_RANK - 1, shape->rank);
    for (int i = 0; i < shape->rank; i++)
        if (shape->dims[i] != WICK_VARIABLE && (shape->dims[i] < 1 || shape->dims[i] > MAX_DIMENSION))
            return REFUSE("the shape %s has a dimension outside 1 to %" PRId64, SHAPE_TEXT(*shape), MAX_DIMENSION);
    if (shape_size(shape) > MAX_TENSOR_VALUES)
        return REFUSE("the shape %s has more than %" PRId64 " values", SHAPE_TEXT(*shape), MAX_TENSOR_VALUES);
    return WICK_OK;
}

wick_shape shape_of_rank(const wick_shape *shape, int64_t rank) {
    wick_shape result = *shape;
    while (result.rank < rank) result = shape_with_batch(&result, 1);
    return result;
}

wick_shape shape_without_batch(const wick_shape *shape) {
    wick_shape sample = {.rank = shape->rank - 1};
    memcpy(sample.dims, shape->dims + 1, (size_t)sample.rank * sizeof *sample.dims);
    return sample;
}

wick_shape shape_with_batch(const wick_shape *shape, int64_t batch) {
    wick_shape whole = {.rank = shape->rank + 1, .dims = {batch}};
    memcpy(whole.dims + 1, shape->dims, (size_t)shape->rank * sizeof *whole.dims);
    return whole;
}

static const struct {
    const char *name;
    size_t size;
} types[] = {[WICK_FLOAT32] = {"f32", 4},   [WICK_FLOAT64] = {"f64", 8}, [WICK_FLOAT16] = {"f16", 2},
             [WICK_BFLOAT16] = {"bf16", 2}, [WICK_UINT8] = {"u8", 1},    [WICK_INT8] = {"i8", 1},
             [WICK_UINT16] = {"u16", 2},    [WICK_INT16] = {"i16", 2},   [WICK_UINT32] = {"u32", 4},
             [WICK_INT32] = {"i32", 4},     [WICK_UINT64] = {"u64", 8},  [WICK_INT64] = {"i64", 8}};

size_t wick_type_size(wick_type type) { return (unsigned)type < (unsigned)COUNT_OF(types) ? types[type].size : 0; }

const char *type_name(wick_type type) { return types[type].name; }
