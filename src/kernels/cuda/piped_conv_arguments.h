/* The arguments of the convolutions whose patches come through a pipe. */
#pragma once

#include "kernels/cuda/image_arguments.h"
#include "kernels/cuda/pipe_arguments.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "plan/piped_conv_tiling.h"

typedef struct {
    conv_args conv;
    piped_conv_layout layout;
    box_source source, addend, weights;
} piped_conv_args;

typedef struct {
    conv_geometry geometry;
    patch_ring ring;
    int32_t tiles_down, shares, weight_stride, reads_early;
    float *weights, *bias; /* the gradients' parts */
} piped_conv_gradient_job;

typedef struct {
    run_args run;
    int32_t block_ends[MAX_CONV_JOBS];
    piped_conv_gradient_job jobs[MAX_CONV_JOBS];
    box_source large[MAX_CONV_JOBS], small[MAX_CONV_JOBS];
} piped_conv_gradients_args;

#ifdef __cplusplus
}
#endif
