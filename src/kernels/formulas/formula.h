/* Formulas are written once, in the C that CUDA also compiles, over a type named `real`.
 * In C the build defines WICK_REAL; in CUDA `real` is a template parameter. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
#define FORMULA template <class real> __device__ __forceinline__
#define LONG_FORMULA template <class real> __device__ __noinline__
#define PLAIN_FORMULA __device__ __forceinline__
#define LEADING_ZEROS __clz
#define COS_PI cospi
#define SIN_PI sinpi
#define QUICK(name, x) name(x)
#else
#include "kernels/formulas/float_math.h"

#include <tgmath.h>
typedef WICK_REAL real;
#define FORMULA static inline __attribute__((always_inline))
#define LONG_FORMULA FORMULA
#define PLAIN_FORMULA static inline
#define LEADING_ZEROS __builtin_clz
#define COS_PI(x) R(cos(M_PI *(double)(x)))
#define SIN_PI(x) R(sin(M_PI *(double)(x)))
/* A function of float_math.h in float32, and the C library's in float64. */
#define QUICK(name, x) (sizeof(real) == sizeof(float) ? (real)float_##name((float)(x)) : (real)DOUBLE_##name(x))
#define DOUBLE_exp exp
#define DOUBLE_expm1 expm1
#define DOUBLE_tanh tanh
#define DOUBLE_erf erf
#define DOUBLE_log1p log1p
#define DOUBLE_sinpi SIN_PI
#define DOUBLE_cospi COS_PI
#endif

/* A constant that does not drag float arithmetic into double. */
#define R(constant) ((real)(constant))
