/* The arguments of the kernels for images. */
#pragma once

#include "kernels/cuda/arguments.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The first two have only narrow values. */
typedef enum {
    EPILOGUE_FORWARDS,  /* [bias], [ReLU], [moments] */
    EPILOGUE_BACKWARDS, /* [addend], ReLU's slope, [the backward moments] */
    EPILOGUE_ANY
} epilogue_form;

typedef struct {
    run_args run;
    conv_geometry geometry;
    int32_t table_bytes, patch_bytes;
    operand_args source, weights;
    /* The normalisation of the source. */
    operand_args in_addend;
    const char *in_coefficients;
    char *in_result;
    int32_t in_function;
    /* The epilogue. */
    int32_t form, function, tiles, pool[2];
    uint32_t pooled_reciprocals[2]; /* of a tile's extents after pooling */
    scalar_pair scalar;
    int32_t marks_dead;
    draw_origin draws;
    scalar_pair drop; /* the rate, and a scale that is 0 without dropout */
    const char *bias, *coefficients;
    place addend, other, normalized, out, bare, pooled_taps;
    char *moments;
} conv_args;

typedef struct {
    conv_geometry geometry;
    int32_t table_bytes, patch_bytes, stage_bytes;
    int32_t tiles, parts, weight_stride;
    operand_args small, large;
    char *weights, *bias; /* the gradients' parts */
} conv_gradient_job;

typedef struct {
    run_args run;
    int32_t block_ends[MAX_CONV_JOBS];
    conv_gradient_job jobs[MAX_CONV_JOBS];
} conv_gradients_args;

/* OP_POOL and OP_SHIFT. */
typedef struct {
    run_args run;
    window window;
    int32_t kind, variant, transposed;
    draw_origin draws;
    int32_t rows, cols; /* of the image whose pixels the threads take */
    int32_t lanes;      /* that share a sum: a power of two */
    int32_t scatters;   /* a thread takes a pixel of the small image, and writes all of its window */
    scalar_pair scalar;
    place in, taps, out;
} window_args;

/* OP_MOMENTS and OP_NORMALIZE. */
typedef struct {
    run_args run;
    int32_t sets, set_rows, cols, parts, function, reads_early;
    scalar_pair scalar;
    const char *coefficients;
    place x, other, out; /* the other is the gradient, or the addend */
} norm_args;

typedef struct {
    run_args run;
    int32_t block_ends[MAX_NORM_JOBS];
    norm_job jobs[MAX_NORM_JOBS];
} coefficients_args;

/* A warp for each group of channels. */
enum { COEFFICIENT_THREADS = 32 };

enum { PIXELS_PER_THREAD = 4 };

typedef struct {
    run_args run;
    sample_order order;
    buffer_args buffer; /* of bytes, bf16 or float32 */
    scalar_pair scaling;
    place out;
    int32_t channels, blocks_per_sample, reads_early;
} load_pixels_args;

#ifdef __cplusplus
}
#endif
