#include "layers/window.h"

#include <inttypes.h>

window_config window_config_from(wick_axis height, const wick_axis *width, int64_t usual_stride) {
    window_config config;
    for (int i = 0; i < 2; i++) {
        wick_axis axis = i && width ? *width : height;
        config.kernel[i] = axis.kernel ? axis.kernel : height.kernel;
        config.stride[i] = axis.stride ? axis.stride : usual_stride;
        config.padding[i] = axis.padding;
        config.dilation[i] = axis.dilation ? axis.dilation : 1;
        config.output_padding[i] = axis.output_padding;
    }
    return config;
}

wick_status check_image(const wick_shape *shape, int axes) {
    const char *const wanted[] = {"[height, width, channels] or [length, channels]", "[length, channels]",
                                  "[height, width, channels]"};
    if (axes ? shape->rank != axes + 1 : shape->rank < 2 || shape->rank > 3)
        return REFUSE("its input is %s, but must be %s", SHAPE_TEXT(*shape), wanted[axes]);
    return shape_last(shape) == WICK_VARIABLE
               ? REFUSE("the channels of its input, %s, must be fixed", SHAPE_TEXT(*shape))
               : WICK_OK;
}

static wick_status lay_out_axis(const window_config *c, int i, int64_t size, bool transposed, window_axis *axis,
                                int64_t *result) {
    int64_t stride = c->stride[i] ? c->stride[i] : c->kernel[i], dilation = larger(c->dilation[i], 1),
            span = (c->kernel[i] - 1) * dilation + 1;
    int64_t padding = c->padding[i], extra = c->output_padding[i];
    if (extra && (padding == WICK_SAME || extra >= larger(stride, dilation)))
        return REFUSE("an output padding of %" PRId64 " needs a larger stride or dilation, and a padding in numbers",
                      extra);
    *result = size;
    if (size == WICK_VARIABLE) return WICK_OK;
    if (padding == WICK_SAME)
        *result = transposed ? size * stride : divide_up(size, stride);
    else if (transposed)
        *result = (size - 1) * stride + span + extra - 2 * padding;
    else
        *result = size + 2 * padding < span ? 0 : (size + 2 * padding - span) / stride + 1;
    if (*result < 1 && transposed) return REFUSE("a padding of %" PRId64 " leaves nothing of its result", padding);
    if (*result < 1)
        return REFUSE("its window spans %" PRId64 ", which is larger than its input's %" PRId64
                      " with a padding of %" PRId64,
                      span, size, padding);
    int64_t large = transposed ? *result : size, small = transposed ? size : *result;
    if (padding == WICK_SAME) padding = larger(0, (small - 1) * stride + span - large) / 2;
    *axis = (window_axis){(int32_t)smaller(large, INT32_MAX),
                          (int32_t)small,
                          (int32_t)c->kernel[i],
                          (int32_t)stride,
                          (int32_t)padding,
                          (int32_t)dilation};
    return WICK_OK;
}

wick_status window_over(const window_config *config, const wick_shape *input, bool transposed, window *w,
                        wick_shape *output) {
    *w = (window){{{1, 1, 1, 1, 0, 1}}, .groups = 1};
    *output = *input;
    for (int i = 3 - (int)input->rank; i < 2; i++)
        TRY(lay_out_axis(config, i, image_extent(input, i), transposed, &w->axis[i],
                         &output->dims[i + input->rank - 3]));
    return WICK_OK;
}

window checked_window(const window_config *config, const wick_shape *input, bool transposed) {
    window w;
    wick_shape output;
    window_over(config, input, transposed, &w, &output);
    return w;
}
