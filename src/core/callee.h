/* Code other than wick's own kernels, as a launch in a plan. */
#pragma once

#include "core/program.h"

struct run_context;

/* An op's operands are in memory when it is called, and it is never dropped if it has no outputs. On a GPU the device's
 * context is current, and the work goes on `stream`, which is NULL on the CPU. */
typedef struct callee {
    const char *name;
    wick_status (*call)(const program *p, const op *o, const struct run_context *run, void *stream);
} callee;
