/* Layers for images, (height, width, channels), and for signals, (length, channels). */
#ifndef WICK_IMAGE_LAYERS_H
#define WICK_IMAGE_LAYERS_H

#include <wick/layers.h>

/* As a padding: the result's size is the input's divided by the stride and rounded up, or for a transposed
 * convolution multiplied by it. An odd amount of padding has its extra place at the end. */
#define WICK_SAME (-1)

/* The settings along the width, where they differ from those along the height. Zero means the usual default. */
typedef struct wick_axis {
    int64_t kernel, stride, padding, dilation, output_padding;
} wick_axis;

typedef struct wick_conv_options {
    const char *name;
    bool no_bias;
    bool frozen;
    wick_init init, bias_init;         /* default: uniform within 1 / sqrt(the weights of one filter) */
    int64_t stride, padding, dilation; /* default: 1, 0 and 1 */
    int64_t output_padding; /* transposed only: added to the result's end; below the stride or the dilation */
    int64_t groups;         /* default 1; with as many as input channels, it is depthwise */
    const wick_axis *width;
} wick_conv_options;

typedef enum wick_conv_kind { WICK_CONV1D, WICK_CONV2D, WICK_CONV_TRANSPOSE1D, WICK_CONV_TRANSPOSE2D } wick_conv_kind;

/* "weight" is (filters, kernel height, kernel width, input channels / groups), without the height in one dimension.
 * Transposed, it is (input channels, kernel height, kernel width, filters / groups). "bias" is (filters). */
WICK_API wick_node wick_conv_sized(wick_graph *graph, wick_conv_kind kind, wick_node x, int64_t filters, int64_t kernel,
                                   const wick_conv_options *options, size_t size);
static inline wick_node wick_conv1d(wick_graph *graph, wick_node x, int64_t filters, int64_t kernel,
                                    const wick_conv_options *options) {
    return wick_conv_sized(graph, WICK_CONV1D, x, filters, kernel, options, sizeof *options);
}
static inline wick_node wick_conv2d(wick_graph *graph, wick_node x, int64_t filters, int64_t kernel,
                                    const wick_conv_options *options) {
    return wick_conv_sized(graph, WICK_CONV2D, x, filters, kernel, options, sizeof *options);
}
static inline wick_node wick_conv_transpose1d(wick_graph *graph, wick_node x, int64_t filters, int64_t kernel,
                                              const wick_conv_options *options) {
    return wick_conv_sized(graph, WICK_CONV_TRANSPOSE1D, x, filters, kernel, options, sizeof *options);
}
static inline wick_node wick_conv_transpose2d(wick_graph *graph, wick_node x, int64_t filters, int64_t kernel,
                                              const wick_conv_options *options) {
    return wick_conv_sized(graph, WICK_CONV_TRANSPOSE2D, x, filters, kernel, options, sizeof *options);
}

typedef struct wick_pool_options {
    int64_t stride;  /* default: the window's size */
    int64_t padding; /* up to half of the window; it counts as -Inf in a maximum and as 0 in an average */
    const wick_axis *width;
} wick_pool_options;

WICK_API wick_node wick_maxpool_sized(wick_graph *graph, wick_node x, int64_t window, const wick_pool_options *options,
                                      size_t size);
static inline wick_node wick_maxpool(wick_graph *graph, wick_node x, int64_t window, const wick_pool_options *options) {
    return wick_maxpool_sized(graph, x, window, options, sizeof *options);
}
WICK_API wick_node wick_avgpool_sized(wick_graph *graph, wick_node x, int64_t window, const wick_pool_options *options,
                                      size_t size);
static inline wick_node wick_avgpool(wick_graph *graph, wick_node x, int64_t window, const wick_pool_options *options) {
    return wick_avgpool_sized(graph, x, window, options, sizeof *options);
}

/* Each channel's mean; the result is (channels). */
WICK_API wick_node wick_global_avgpool(wick_graph *graph, wick_node x);

/* Repeats each pixel. A signal takes only `across`. */
WICK_API wick_node wick_upsample(wick_graph *graph, wick_node x, int64_t down, int64_t across);

/* In training, moves each image by up to `padding` pixels along each axis, filling with zeros: a random crop of the
 * padded image. */
WICK_API wick_node wick_random_crop(wick_graph *graph, wick_node x, int64_t padding);
/* In training, mirrors half of the images from left to right. */
WICK_API wick_node wick_random_flip(wick_graph *graph, wick_node x);

typedef struct wick_norm_options {
    const char *name;
    bool no_affine;  /* leaves out "weight" and "bias" */
    bool frozen;     /* nothing changes in training, and batch norm then uses its running statistics too */
    double epsilon;  /* default 1e-5 */
    double momentum; /* batch norm: a batch's share in the running statistics; default 0.1 */
} wick_norm_options;

/* Normalises each place along the last axis over everything else in the batch. Eval mode uses "running_mean" and
 * "running_var", which every forward pass in training updates. Training needs two values or more for each channel. */
WICK_API wick_node wick_batchnorm_sized(wick_graph *graph, wick_node x, const wick_norm_options *options, size_t size);
static inline wick_node wick_batchnorm(wick_graph *graph, wick_node x, const wick_norm_options *options) {
    return wick_batchnorm_sized(graph, x, options, sizeof *options);
}

/* Normalises each group of channels within each sample. */
WICK_API wick_node wick_groupnorm_sized(wick_graph *graph, wick_node x, int64_t groups,
                                        const wick_norm_options *options, size_t size);
static inline wick_node wick_groupnorm(wick_graph *graph, wick_node x, int64_t groups,
                                       const wick_norm_options *options) {
    return wick_groupnorm_sized(graph, x, groups, options, sizeof *options);
}

#endif
