/* What layers that slide a window over an image or a signal have in common. A signal is an image of height 1. */
#pragma once

#include "layers/layers.h"

/* Keeps every coordinate within 32 bits. */
enum { MAX_WINDOW_NUMBER = 1 << 14 };

/* Each is (height, width). A stride of 0 is the kernel's size. */
typedef struct {
    int64_t kernel[2], stride[2], padding[2], dilation[2], output_padding[2];
} window_config;

/* For a config whose member `window` is a window_config. */
#define WINDOW_FIELD(config, name, member, least, ...) \
    { name, FIELD_PAIR, offsetof(config, window.member), least, MAX_WINDOW_NUMBER, __VA_ARGS__ }

/* From the public form. `usual_stride` and a dilation of 1 stand in for zeros. */
window_config window_config_from(wick_axis height, const wick_axis *width, int64_t usual_stride);

/* Refuses anything but an image or a signal, or but one of them if `axes` is 1 or 2. */
wick_status check_image(const wick_shape *shape, int axes);
/* Axis 0 is the height. */
static inline int64_t image_extent(const wick_shape *shape, int axis) {
    return axis + shape->rank < 3 ? 1 : shape->dims[axis + shape->rank - 3];
}

/* The window over an input, and the output's shape with the input's channels. The input is the large image unless the
 * window is `transposed`. */
wick_status window_over(const window_config *config, const wick_shape *input, bool transposed, window *w,
                        wick_shape *output);
/* The same for an input that has passed. */
window checked_window(const window_config *config, const wick_shape *input, bool transposed);
