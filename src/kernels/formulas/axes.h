/* Where the general ops find their operands' values. */
#pragma once

#include "core/axes.h"
#include "kernels/formulas/formula.h"

/* The place along the axis that the result's place `at` starts from. It may lie outside the operand. */
PLAIN_FORMULA int32_t source_place(along_kind kind, axis_form axis, int32_t at) {
    return kind == ALONG_SLICE ? axis.first + at : 0;
}

/* The operand's first row for a row of the result, or -1 for zeros. A sum goes on in steps of axis.inner. */
PLAIN_FORMULA int32_t source_row_along(along_kind kind, axis_form axis, int32_t row) {
    int32_t place = source_place(kind, axis, row / axis.inner % axis.to);
    if (place < 0 || place >= axis.from) return -1;
    return (row / axis.inner / axis.to * axis.from + place) * axis.inner + row % axis.inner;
}

/* A maximum keeps NaN. */
FORMULA real combine_along(along_kind kind, real a, real b) {
    return kind != ALONG_MAX ? a + b : a > b || a != a ? a : b;
}

/* Both count elements without padding. */
PLAIN_FORMULA uint32_t swapped_element(swap_form swap, uint32_t element) {
    uint32_t inner = element % swap.inner, rest = element / swap.inner, first = rest % swap.first;
    rest /= swap.first;
    uint32_t between = rest % swap.between;
    rest /= swap.between;
    uint32_t second = rest % swap.second, outer = rest / swap.second;
    return (((outer * swap.first + first) * swap.between + between) * swap.second + second) * swap.inner + inner;
}

/* An input has two columns for each octave: a sine's angle, then a cosine's. */
FORMULA real octave_term(real x, int place) { return x * R(1u << place / 2); }

/* In half turns. Whole turns are taken off first, which is exact, so that the cosine's phase costs no digits. */
FORMULA real octave_angle(real x, int place, real phase) {
    real angle = octave_term(x, place);
    return phase == 0 ? angle : angle - R(2) * rint(R(0.5) * angle) + (place % 2 ? phase : R(0));
}
