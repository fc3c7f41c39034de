/* Each element-wise function, and each activation's slope. */
#pragma once

#include "core/functions.h"
#include "kernels/formulas/formula.h"

FORMULA real logistic(real x) {
#ifdef __CUDACC__
    /* Four instructions, whose error is about that of rounding x once more. */
    if (sizeof(real) == sizeof(float)) return __fdividef(1, 1 + __expf(float(-x)));
#endif
    return R(1) / (R(1) + QUICK(exp, -x));
}

FORMULA real swish_slope(real x) {
    real s = logistic(x);
    return s * (R(1) + x * (R(1) - s));
}

/* The gate of a GELU. Results in bfloat16 lose more than the GPU's own tanh does, which is one instruction. */
#if defined(__CUDACC__) && defined(WICK_NARROW_IS_bf16)
FORMULA real gate_at(real half_odds) {
    float turned;
    asm("tanh.approx.f32 %0, %1;" : "=f"(turned) : "f"(float(half_odds)));
    return R(0.5) + R(0.5) * turned;
}

/* A fit within 1e-4. */
FORMULA real normal_cdf(real x) {
    real square = fmin(x * x, R(50));
    return gate_at(x * (R(0.7975078) + square * (R(0.0370056) - R(0.0003515) * square)));
}
#else
/* (1 + tanh(u)) / 2 is logistic(2u), which takes one exponential. */
FORMULA real gate_at(real half_odds) { return logistic(R(2) * half_odds); }
FORMULA real normal_cdf(real x) { return R(0.5) * (R(1) + QUICK(erf, x * R(0.70710678118654752440))); }
#endif

FORMULA real gelu_slope(real x) { return normal_cdf(x) + x * QUICK(exp, R(-0.5) * x * x) * R(0.39894228040143267794); }

#define GELU_FACTOR 0.79788456080286535588

FORMULA real gelu_tanh_gate(real x) { return gate_at(x * (R(GELU_FACTOR) + R(GELU_FACTOR * 0.044715) * (x * x))); }

FORMULA real gelu_tanh_slope(real x) {
    real gate = gelu_tanh_gate(x);
    return gate + x * (gate - gate * gate) * (R(2 * GELU_FACTOR) + R(6 * GELU_FACTOR * 0.044715) * (x * x));
}

/* A sine's angle is in half turns, which need no long division to be brought into range. */
LONG_FORMULA real sine_of(real half_turns) { return QUICK(sinpi, half_turns); }
LONG_FORMULA real cosine_of(real half_turns) { return QUICK(cospi, half_turns); }
LONG_FORMULA real logarithm(real x) { return log(x); }
LONG_FORMULA real softplus(real x) {
    real fading = QUICK(exp, -fabs(x));
    return (x < 0 ? R(0) : x) + QUICK(log1p, fading);
}
LONG_FORMULA real elu(real x, real alpha) { return x > 0 ? x : alpha * QUICK(expm1, x); }

FORMULA real sign_of(real x) { return x > 0 ? R(1) : x < 0 ? R(-1) : x; }
FORMULA real clamped(real x, real low, real high) { return x < low ? low : x > high ? high : x; }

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
    case FN_MIN: return a < b || a != a ? a : b;
    case FN_MAX: return a > b || a != a ? a : b;
    case FN_STEP: return a > b ? R(1) : a == b ? R(0.5) : R(0);
    case FN_SQRT: return sqrt(a);
    case FN_EXP: return QUICK(exp, a);
    case FN_LOG: return logarithm(a);
    case FN_DETACH: return a;
    case FN_RELU: return a < 0 ? R(0) : a;
    case FN_RELU_SLOPE: return b <= 0 ? R(0) : a;
    case FN_LEAKY_RELU: return a < 0 ? a * scalar0 : a;
    case FN_LEAKY_RELU_SLOPE: return b <= 0 ? a * scalar0 : a;
    case FN_SIGMOID: return logistic(a);
    case FN_SIGMOID_SLOPE: return a * b * (R(1) - b);
    case FN_TANH: return QUICK(tanh, a);
    case FN_TANH_SLOPE: return a * (R(1) - b * b);
    case FN_SWISH: return a * logistic(a);
    case FN_SWISH_SLOPE: return a * swish_slope(b);
    case FN_GELU: return a * normal_cdf(a);
    case FN_GELU_SLOPE: return a * gelu_slope(b);
    case FN_GELU_TANH: return a * gelu_tanh_gate(a);
    case FN_GELU_TANH_SLOPE: return a * gelu_tanh_slope(b);
    case FN_SINE: return sine_of(a * scalar0);
    case FN_SINE_SLOPE: return a * (R(3.14159265358979323846) * scalar0) * cosine_of(b * scalar0);
    case FN_SOFTPLUS: return softplus(a);
    case FN_SOFTPLUS_SLOPE: return a * logistic(b);
    case FN_ELU: return elu(a, scalar0);
    case FN_ELU_SLOPE: return b > 0 ? a : a * (b + scalar0);
    case FN_ABS: return fabs(a);
    case FN_ABS_SLOPE: return a * sign_of(b);
    case FN_CLAMP: return clamped(a, scalar0, scalar1);
    case FN_CLAMP_SLOPE: return b < scalar0 || b > scalar1 ? R(0) : a;
    }
    return a;
}

/* Expands FUNCTION_CASE(FN_...) for every function, so that a switch can stand outside a loop. */
#define ARITHMETIC_CASE(name) FUNCTION_CASE(FN_##name)
#define ACTIVATION_CASES(name, source) \
    FUNCTION_CASE(FN_##name)           \
    FUNCTION_CASE(FN_##name##_SLOPE)
#define ALL_FUNCTION_CASES ARITHMETIC(ARITHMETIC_CASE) ACTIVATIONS(ACTIVATION_CASES)
