/* Shapes and element types. */
#pragma once

#include <wick/base.h>

/* Kernels count rows and columns in 32 bits. */
#define MAX_TENSOR_VALUES ((int64_t)INT32_MAX)
#define MAX_DIMENSION ((int64_t)1 << 27)

typedef struct {
    char text[22 * WICK_MAX_RANK + 3];
} shape_string;

shape_string shape_format(const wick_shape *shape);
/* As "[28, 28, 1]", until the end of the full expression. */
#define SHAPE_TEXT(shape) (shape_format(&(shape)).text)

/* The product of the dimensions from `first` on: WICK_VARIABLE if one is, and INT64_MAX on overflow. */
int64_t shape_size_from(const wick_shape *shape, int64_t first);
static inline int64_t shape_size(const wick_shape *shape) { return shape_size_from(shape, 0); }
static inline int64_t shape_last(const wick_shape *shape) { return shape->rank ? shape->dims[shape->rank - 1] : 1; }

/* A variable dimension agrees with any other. */
bool shapes_agree(const wick_shape *a, const wick_shape *b);
/* Whether values laid out as one shape can be read as the other without doubt about the order of the axes. */
bool shape_fits(const wick_shape *given, const wick_shape *wanted);
/* Refuses a node's shape that is empty or beyond the limits. */
wick_status shape_check(const wick_shape *shape);

/* With dimensions of 1 in front, up to at least this rank. */
wick_shape shape_of_rank(const wick_shape *shape, int64_t rank);
wick_shape shape_without_batch(const wick_shape *shape);
wick_shape shape_with_batch(const wick_shape *shape, int64_t batch);

const char *type_name(wick_type type);
static inline bool type_is_real(wick_type type) { return type <= WICK_BFLOAT16; }
