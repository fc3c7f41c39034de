/* The element types of callers' buffers. */
#pragma once

#include "kernels/formulas/formula.h"

#include <wick/base.h>

/* X(wick_type, C type, least, most) */
#define INTEGER_TYPES(X)                         \
    X(WICK_UINT8, uint8_t, 0, UINT8_MAX)         \
    X(WICK_INT8, int8_t, INT8_MIN, INT8_MAX)     \
    X(WICK_UINT16, uint16_t, 0, UINT16_MAX)      \
    X(WICK_INT16, int16_t, INT16_MIN, INT16_MAX) \
    X(WICK_UINT32, uint32_t, 0, UINT32_MAX)      \
    X(WICK_INT32, int32_t, INT32_MIN, INT32_MAX) \
    X(WICK_UINT64, uint64_t, 0, UINT64_MAX)      \
    X(WICK_INT64, int64_t, INT64_MIN, INT64_MAX)

/* Rounds to the nearest, saturates, and turns NaN into 0. */
#define TO_INTEGER(type, least, most, x)      \
    ((x) >= (double)(most)    ? (type)(most)  \
     : (x) <= (double)(least) ? (type)(least) \
     : (x) == (x)             ? (type)rint(x) \
                              : (type)0)
