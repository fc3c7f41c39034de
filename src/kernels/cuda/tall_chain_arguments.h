/* The arguments of the kernel for runs of narrow products on many rows. */
#pragma once

#include "kernels/cuda/arguments.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "plan/tall_chain.h"

/* As many as have registers enough. */
#define tall_warpgroups(width, element_bytes) ((width) < MAX_TALL_WIDTH ? 4 : (element_bytes) == 2 ? 3 : 2)

typedef enum {
    TALL_ANY,
    TALL_RELU,   /* forwards or backwards, with nothing unusual about its operands and results */
    TALL_RESULTS /* the sums only go to the results */
} tall_ending;

typedef struct {
    operand_args weights;
    const float *bias;
    int32_t inputs, outputs, function;
    int32_t weights_offset, bias_panels, bias_k; /* in shared memory */
    int32_t ending;
    scalar_pair scalar;
    place other, out, bare;
} tall_layer;

typedef struct {
    run_args run;
    int32_t rows, layer_count;
    int32_t weights_are_early, inputs_are_whole;
    row_source inputs;
    place loaded;        /* where later launches find the inputs */
    buffer_args results; /* if it has data: the caller's buffer, or a last value in float32 */
    tall_layer layers[MAX_TALL_LAYERS];
} tall_chain_args;

#ifdef __cplusplus
}
#endif
