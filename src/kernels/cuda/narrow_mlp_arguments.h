/* The arguments of the kernel for narrow networks on large batches. */
#pragma once

#include "kernels/cuda/arguments.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    const char *weights;
    const float *bias;
    float *weight_parts, *bias_parts; /* of the gradients */
    int32_t inputs, outputs;
} narrow_layer;

/* A caller's buffer, or an earlier launch's value. */
typedef struct {
    buffer_args buffer;
    sample_order order;
} row_source;

typedef struct {
    run_args run;
    int32_t rows;
    float scale; /* of the loss's gradient */
    row_source inputs, targets;
    float *loss_parts;
    narrow_layer layers[MAX_NARROW_LAYERS];
} narrow_mlp_args;

#ifdef __cplusplus
}
#endif
