/* The element-wise functions that OP_MAP applies. Their formulas are in kernels/formulas/elementwise.h. */
#pragma once

/* X(name, what its slope is computed from). Each also gives NAME_SLOPE, of (incoming gradient, that value). */
#define ACTIVATIONS(X)    \
    X(RELU, OUTPUT)       \
    X(LEAKY_RELU, OUTPUT) \
    X(SIGMOID, OUTPUT)    \
    X(TANH, OUTPUT)       \
    X(SWISH, INPUT)       \
    X(GELU, INPUT)        \
    X(GELU_TANH, INPUT)   \
    X(SINE, INPUT)        \
    X(SOFTPLUS, INPUT)    \
    X(ELU, OUTPUT)        \
    X(ABS, INPUT)         \
    X(CLAMP, INPUT)

/* clang-format off */
#define ARITHMETIC(X) \
    X(COPY) X(AFFINE) X(ADD) X(SUBTRACT) X(MULTIPLY) X(DIVIDE) X(MIN) X(MAX) X(STEP) X(SQRT) X(EXP) X(LOG) X(DETACH)
/* clang-format on */

typedef enum {
#define X(name) FN_##name,
    ARITHMETIC(X)
#undef X
#define X(name, source) FN_##name, FN_##name##_SLOPE,
        ACTIVATIONS(X)
#undef X
} function;

/* What OP_POINT_LOSS averages along a row. */
typedef enum {
    LOSS_IDENTITY,
    LOSS_SQUARED_ERROR,
    LOSS_ABSOLUTE_ERROR,
    LOSS_HUBER,
    LOSS_BINARY,       /* cross-entropy of a logit */
    LOSS_BINARY_TARGET /* the same, with the slope for the target */
} point_loss;

typedef enum { RANDOM_UNIFORM, RANDOM_NORMAL } distribution;
