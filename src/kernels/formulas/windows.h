/* Coordinates in windows, and the rule of a maximum. */
#pragma once

#include "core/program.h"
#include "kernels/formulas/formula.h"

typedef struct {
    int first, end;
} index_range;

PLAIN_FORMULA int floor_divide(int a, int b) { return (a - (a < 0 ? b - 1 : 0)) / b; }

/* The places from `first` to `end` that are within 0 to `count`. */
PLAIN_FORMULA index_range clipped(int first, int end, int count) {
    index_range range = {first > 0 ? first : 0, end < count ? end : count};
    return range;
}

/* For pooling, which has no dilation: the large image's places in a window, and the windows that hold a place. */
PLAIN_FORMULA index_range window_places(window_axis a, int small) {
    return clipped(small * a.stride - a.padding, small * a.stride - a.padding + a.kernel, a.large);
}

PLAIN_FORMULA index_range windows_holding(window_axis a, int large) {
    return clipped(floor_divide(large + a.padding - a.kernel, a.stride) + 1, (large + a.padding) / a.stride + 1,
                   a.small);
}

PLAIN_FORMULA int tap_of(const window *w, int small_y, int small_x, int large_y, int large_x) {
    const window_axis *down = &w->axis[0], *across = &w->axis[1];
    return (large_y + down->padding - small_y * down->stride) * across->kernel + large_x + across->padding -
           small_x * across->stride;
}

/* The first of equal values stays, and NaN wins. Start from -Inf at the window's first place inside the image. */
FORMULA void keep_larger(real *best, real *best_tap, real value, real tap) {
    bool wins = value > *best || value != value;
    *best = wins ? value : *best;
    *best_tap = wins ? tap : *best_tap;
}
