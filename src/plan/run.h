/* What a back end is given, beside a plan, to run it. */
#pragma once

#include "core/callee.h"
#include "plan/plan.h"

enum { MAX_INPUTS = 32, MAX_OUTPUTS = 32, MAX_BINDINGS = MAX_INPUTS + MAX_OUTPUTS };

/* A caller's buffer, as OP_LOAD and OP_STORE see it. */
typedef struct {
    char *data; /* NULL: not bound */
    int64_t samples, sample_size;
    int64_t stride; /* bytes from one sample to the next */
    wick_type type;
    bool on_host, is_output;
} binding;

typedef struct run_context {
    char *spaces[SPACE_COUNT];
    binding *bindings;
    int binding_count;
    sample_order order;
    run_clock clock;
} run_context;

static inline int64_t binding_sample_bytes(const binding *b) {
    return b->sample_size * (int64_t)wick_type_size(b->type);
}

/* NULL for value 0. */
static inline void *value_address(const program *p, const run_context *run, value_id x) {
    return x ? run->spaces[value_of(p, x)->space] + value_of(p, x)->offset : NULL;
}

static inline device_state *run_state(const run_context *run) { return (device_state *)run->spaces[SPACE_STATE]; }

static inline norm_job norm_job_for(const program *p, const run_context *run, const op *o) {
    norm_job job = {.epsilon = o->scalar[0],
                    .form = o->variant,
                    .sets = o->index,
                    .parts = (int32_t)value_of(p, o->in[NORM_MOMENTS])->parts,
                    .groups = o->window.groups,
                    .channels = (int32_t)value_of(p, o->out[0])->cols};
    for (int i = 0; i < NORM_OPERANDS; i++) job.in[i] = value_address(p, run, o->in[i]);
    for (int i = 0; i < COUNT_OF(job.out); i++) job.out[i] = value_address(p, run, o->out[i]);
    return job;
}

/* The clock `steps` steps later. */
static inline run_clock clock_after(run_clock clock, sample_order order, uint64_t steps) {
    clock.run += steps;
    clock.step += steps;
    clock.draws += steps;
    clock.position += steps * order.batch;
    return clock;
}
