/* Each element-wise function, and each activation's slope. */
#pragma once

#include "core/functions.h"
#include "kernels/formulas/formula.h"

FORMULA real logistic(real x) { return R(1) / (R(1) + exp(-x)); }

FORMULA real swish_slope(real x) {
    real s = logistic(x);
    return s * (R(1) + x * (R(1) - s));
}

FORMULA real normal_cdf(real x) { return R(0.5) * (R(1) + erf(x * R(0.70710678118654752440))); }

FORMULA real gelu_slope(real x) { return normal_cdf(x) + x * exp(R(-0.5) * x * x) * R(0.39894228040143267794); }

/* (1 + tanh(u)) / 2 is logistic(2u), which takes one exponential. */
FORMULA real gelu_tanh_gate(real x) { return logistic(R(1.5957691216057307118) * x * (R(1) + R(0.044715) * x * x)); }

FORMULA real gelu_tanh_slope(real x) {
    real gate = gelu_tanh_gate(x);
    return gate + x * gate * (R(1) - gate) * R(1.5957691216057307118) * (R(1) + R(3 * 0.044715) * x * x);
}

/* A slope takes the incoming gradient as `a` and the activation's input or output as `b`.
 * Comparisons are written so that NaN passes through. */
FORMULA real apply_function(function f, real a, real b, real scalar0, real scalar1) {
    switch (f) {
    case FN_COPY: return a;
    case FN_AFFINE: return a * scalar0 + scalar1;
    case FN_ADD: return a + b;
    case FN_SUBTRACT: return a - b;
    case FN_MULTIPLY: return a * b;
    case FN_DIVIDE: return a / b;
    case FN_RELU: return a < 0 ? R(0) : a;
    case FN_RELU_SLOPE: return b <= 0 ? R(0) : a;
    case FN_LEAKY_RELU: return a < 0 ? a * scalar0 : a;
    case FN_LEAKY_RELU_SLOPE: return b <= 0 ? a * scalar0 : a;
    case FN_SIGMOID: return logistic(a);
    case FN_SIGMOID_SLOPE: return a * b * (R(1) - b);
    case FN_TANH: return tanh(a);
    case FN_TANH_SLOPE: return a * (R(1) - b * b);
    case FN_SWISH: return a * logistic(a);
    case FN_SWISH_SLOPE: return a * swish_slope(b);
    case FN_GELU: return a * normal_cdf(a);
    case FN_GELU_SLOPE: return a * gelu_slope(b);
    case FN_GELU_TANH: return a * gelu_tanh_gate(a);
    case FN_GELU_TANH_SLOPE: return a * gelu_tanh_slope(b);
    }
    return a;
}

/* Expands FUNCTION_CASE(FN_...) for every function, so that a switch can stand outside a loop. */
#define ARITHMETIC_CASE(name) FUNCTION_CASE(FN_##name)
#define ACTIVATION_CASES(name, source) \
    FUNCTION_CASE(FN_##name)           \
    FUNCTION_CASE(FN_##name##_SLOPE)
#define ALL_FUNCTION_CASES ARITHMETIC(ARITHMETIC_CASE) ACTIVATIONS(ACTIVATION_CASES)
