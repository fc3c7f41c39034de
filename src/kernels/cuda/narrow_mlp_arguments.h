/* The arguments of the kernel for narrow networks on large batches. */
#pragma once

#include "kernels/cuda/arguments.h"
#include "plan/narrow_mlp.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The warpgroups that go forwards and backwards. One more sums the gradients. */
enum { NARROW_WORKERS = 3 };

typedef struct {
    const char *weights;
    const float *bias;
    float *weight_parts, *bias_parts; /* of the gradients */
    int32_t inputs, outputs;
} narrow_layer;

typedef struct {
    run_args run;
    int32_t rows, inputs_are_whole;
    float scale; /* of the loss's gradient */
    row_source inputs, targets;
    float *loss_parts;
    narrow_layer layers[MAX_NARROW_LAYERS];
} narrow_mlp_args;

#ifdef __cplusplus
}
#endif
