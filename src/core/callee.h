/* Code other than wick's own kernels, as a launch in a plan. */
#pragma once

#include "core/program.h"

#include <wick/kernel.h>

struct run_context;

/* A call that has a gradient reads up to CALL_OPERANDS values, and writes one. Its backward call reads the same and the
 * two below. That writes, in their order, the gradients of the operands that have a bit in its `variant`. */
enum { CALL_OPERANDS = OP_INPUTS - 2, CALL_RESULT = CALL_OPERANDS, CALL_GRADIENT };

/* A kernel with one argument, ready to be launched. */
typedef struct {
    const wick_kernel *kernel;
    wick_launch_options launch; /* as wick_kernel_suggest leaves it */
    int64_t argument[64];
} callee_kernel;

/* An op's operands are in memory when it is called, and it is never dropped if it has no outputs. On a GPU the device's
 * context is current, and the work goes on `stream`, which is NULL on the CPU. */
typedef struct callee {
    const char *name;
    wick_status (*call)(const program *p, const op *o, const struct run_context *run, void *stream);
    /* If it is set, a GPU launches this kernel in place of `call`, and can replay it. The kernel starts after all
     * earlier ones have ended, and may let the next one start early. */
    wick_status (*prepare)(const program *p, const op *o, const struct run_context *run, int gpu, callee_kernel *ready);
    const struct callee *backward;
} callee;
