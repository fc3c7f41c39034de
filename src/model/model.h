/* The model, and what its files share. */
#pragma once

#include "device/device.h"
#include "graph/graph.h"

#include <stdatomic.h>
#include <string.h>
#include <wick/wick.h>

enum { MAX_VARIABLE_DIMENSIONS = 16, PLAN_CACHE_SIZE = 64, DEFAULT_BATCH = 32 };

typedef enum { RUN_STEP, RUN_EVALUATE, RUN_PREDICT, RUN_FORWARD, RUN_BACKWARD, RUN_UPDATE, RUN_GENERATE } run_kind;

/* All that a plan depends on, besides the model and which parameters have a gradient. Compared as bytes. */
typedef struct {
    int64_t batch;
    int32_t kind; /* a run_kind */
    int32_t training;
    int32_t form;                /* a wick_prediction */
    uint32_t inputs;             /* a bit for each of the graph's inputs that is given */
    uint32_t seeded_outputs;     /* backward: a bit for each output whose gradient is given */
    uint32_t input_gradients;    /* backward: a bit for each input whose gradient is wanted */
    int32_t parameter_gradients; /* backward */
    uint32_t optimizers;         /* update: a bit for each */
    int32_t without_update;      /* step */
    int32_t in_team;             /* its ranks all make this call */
    int32_t first_sample;        /* of this rank's, in the team's batch */
    int32_t team_batch;
    int32_t repeats;         /* the ranks that all take this same batch; 0: they have their own */
    int32_t is_accumulating; /* the model's */
    int32_t output_count;
    int16_t ends_backward; /* update: the run just before made all gradients, and its alarm is this one's too */
    int16_t cached;        /* generate: the input is one token, after those in the cache */
    int32_t top_k;         /* generate: 0 draws nothing. The outputs are the token and, if there are two, its scores */
    float inverse_temperature;                /* the struct has no gap for stray bytes */
    int32_t outputs[MAX_OUTPUTS];             /* nodes */
    int32_t lengths[MAX_VARIABLE_DIMENSIONS]; /* the inputs' variable dimensions, in order */
    int32_t batches[MAX_INPUTS];              /* of each input; 0: `batch`, which is the first buffer's */
} request;

/* Inputs bind at their position among the graph's inputs, and outputs after all of those. */
typedef struct {
    request request;
    plan plan;
    int64_t tape_bytes, cache_bytes, totals_bytes;
    wick_shape output_shapes[MAX_OUTPUTS];
    uint64_t last_used;
    bool *had_gradient;       /* for each parameter, when it was compiled */
    bool *will_have_gradient; /* after it has run */
} compiled;

typedef struct {
    int64_t offset, packed_offset; /* the first also in the spaces of gradients and moments */
    int optimizer;
    bool has_average;
} parameter_place;

typedef struct {
    char name[MAX_NAME_BYTES + 1];
    wick_optimizer settings;
} named_optimizer;

/* See team.h. */
struct team {
    callee callee;
    wick_team transport;         /* with a size of 0, the model trains alone */
    struct gpu_exchange *on_gpu; /* NULL on the CPU */
    int exchanges_made;          /* in the current run */
    bool is_broken;              /* the transport has failed */
    bool has_shared_failure;     /* all ranks know of the failure that this call is returning */
};

struct wick_model {
    wick_graph *graph;
    device *device;
    wick_model_options options; /* without `device` */
    struct {
        char *memory;
        int64_t bytes;
    } spaces[SPACE_COUNT];
    int64_t weight_bytes, packed_bytes;
    parameter_place *places;
    bool *has_gradient;   /* for each parameter */
    bool is_accumulating; /* the gradients are all wick_accumulate's, and the state has their count */
    bool has_fresh_int8;
    char **parameter_names;
    bool *feeds_output;      /* for each node */
    int64_t inference_batch; /* predictions go through in pieces of this many samples */
    named_optimizer optimizers[MAX_OPTIMIZERS];
    int optimizer_count;
    run_clock clock;
    int64_t epoch, position; /* of wick_fit; the position counts samples */
    struct {
        bool valid;
        request request;
        uint64_t draws;
    } forward;
    uint64_t run_after_backward; /* the clock's run after the latest backward pass that found no gradients */
    compiled *plans[PLAN_CACHE_SIZE];
    uint64_t plan_uses;
    char *plan_text;
    struct team team;
    wick_model *lender;   /* whose weights these are; NULL: its own */
    atomic_int borrowers; /* less one once it has been freed, so whoever takes it below 0 frees it for good */
    /* Parts that outlive a call. wick_model_free closes them first. */
    struct attachment {
        void *state;
        void (*close)(void *state);
    } saving, streaming;
};

/* A call's buffers, in the order of a plan's bindings. */
typedef struct {
    request request;
    binding bindings[MAX_BINDINGS];
    sample_order order;
    const run_clock *clock; /* NULL: the model's own */
    int64_t skipped;        /* samples from the clock's position to the first that this run reads */
} call;

static inline int parameter_count(const wick_model *model) { return model->graph->parameters.count; }
static inline const parameter *parameter_at(const wick_model *model, int index) {
    return &model->graph->parameters.items[index];
}
static inline device_state *model_state(const wick_model *model) {
    return (device_state *)model->spaces[SPACE_STATE].memory;
}

static inline void note_weights_changed(wick_model *model) { model->forward.valid = model->has_fresh_int8 = false; }

static inline bool has_any_gradient(const wick_model *model) {
    return memchr(model->has_gradient, true, (size_t)parameter_count(model)) != NULL;
}

/* `optimizers` has a bit for each. */
static inline bool belongs_to(const wick_model *model, int index, uint32_t optimizers) {
    return optimizers >> model->places[index].optimizer & 1;
}

static inline bool is_averaged(const wick_model *model, int index) {
    return parameter_at(model, index)->trainable &&
           model->optimizers[model->places[index].optimizer].settings.average_decay > 0;
}

/* model.c. Makes a model whose weights are all zero. */
wick_status model_create(wick_model **model, const wick_graph *graph, const wick_model_options *options);
/* Allocates what options.max_batch needs. */
wick_status model_reserve(wick_model *model);
/* A request for one training step, or a prediction without a loss, with variable dimensions of `length`. */
request usual_request(const wick_model *model, int64_t batch, int32_t length);
int64_t default_batch(const wick_model *model);

/* memory.c. Makes sure that a space has at least this size; only the arena and the tape ever grow. */
wick_status space_reserve(wick_model *model, space s, int64_t bytes);
wick_status spaces_reserve_for(wick_model *model, const plan *pl, int64_t tape_bytes);
void parameters_lay_out(wick_model *model);
/* A parameter's weights, gradient or moment. */
value parameter_value(const wick_model *model, int index, space s);
/* For WICK_GUARD_MEMORY. */
wick_status guards_arm(wick_model *model, const plan *pl);
wick_status guards_check(wick_model *model, const plan *pl);

/* lower.c. An input's shape with its variable dimensions filled in. */
wick_shape input_shape(const wick_model *model, const request *r, int position);
/* The samples in a node's branch. One without a batch is given the request's. */
int64_t node_batch(const wick_model *model, const request *r, int index);

/* compile.c. On failure, the caller still frees what is in `result`. */
wick_status compile_request(wick_model *model, compiled *result);

/* run.c. The plan stays valid until the next call of model_plan. */
wick_status model_plan(wick_model *model, const request *r, compiled **result);
void model_drop_plans(wick_model *model);
/* Queues `steps` runs and advances the model. */
wick_status model_run(wick_model *model, const compiled *c, call *arguments, int64_t steps);
/* Drops the gradients of the optimizers that have a bit. */
void model_clear_gradients(wick_model *model, uint32_t optimizers);
/* Plans and runs a program once, and frees it. */
wick_status model_run_program(wick_model *model, program *p, binding *bindings, int count);
/* Reports a fault at once if no work is left: on the CPU, or if the caller has waited since it last queued any. */
wick_status model_settle(wick_model *model, bool has_waited);
wick_metrics metrics_of(tally sums);
wick_status model_read_tally(wick_model *model, tally_slot slot, tally *sums);
wick_status model_clear_tally(wick_model *model, tally_slot slot);

/* sharing.c. Shared weights stay as they are. */
wick_status check_weights_may_change(const wick_model *model);
wick_status check_plan_may_run(const wick_model *model, const plan *pl);

/* step.c */
wick_status check_can_accumulate(const wick_model *model);

/* bind.c */
wick_status buffer_check(const wick_buffer *buffer);
wick_status check_list(const wick_buffer *buffers, int count);
/* The buffer's samples; with `has_batch` false it is one sample. */
binding buffer_binding(const wick_buffer *buffer, bool has_batch);
/* Samples that are only read may overlap. */
wick_status check_no_overlap(const binding *b);
void call_begin(const wick_model *model, call *c, run_kind kind);
/* Also sets the request's batch and lengths. */
wick_status bind_inputs(wick_model *model, call *c, const wick_buffer *inputs, int count);
wick_status find_input(const wick_model *model, const char *name, int position, int *found);
wick_status request_outputs(const wick_model *model, call *c, const wick_buffer *outputs, int count);
/* Binds a buffer that must hold a node's batch of `shape`. */
wick_status bind_shaped(wick_model *model, call *c, int slot, const wick_buffer *buffer, const wick_shape *shape,
                        int node_index, bool is_output);
wick_status bind_outputs(wick_model *model, call *c, const compiled *plan_for_call, const wick_buffer *outputs);
bool call_waits(const wick_model *model, const call *c);
wick_status check_batch_limit(const wick_model *model, int64_t batch);

/* parameters.c. A parameter's index, or -1. */
int find_parameter(const wick_model *model, const char *name);
/* Read or write a parameter's weights, gradient or moment, in dense host memory. */
wick_status parameter_read(wick_model *model, int index, space s, wick_type type, void *to);
wick_status parameter_write(wick_model *model, int index, space s, wick_type type, const void *from);

/* initialize.c */
wick_status initialize_weights(wick_model *model);

/* tracking.c. Starts each average that a step is about to need from its weights. */
wick_status averages_begin(wick_model *model);

/* optimizers.c. A bit for the named optimizer, or for all with NULL. */
wick_status optimizer_mask(const wick_model *model, const char *name, uint32_t *mask);
/* Sets an optimizer's settings and its count of updates; a negative count leaves that as it is. */
wick_status optimizer_install(wick_model *model, int index, const wick_optimizer *settings, int64_t updates);
/* What steers training and lives only on the device. */
typedef struct {
    double loss_scale, sound_steps;
    double accumulated; /* negative if the model is not accumulating */
} training_numbers;
#define FIRST_TRAINING_NUMBERS ((training_numbers){FIRST_LOSS_SCALE, .accumulated = -1})
wick_status training_numbers_read(wick_model *model, training_numbers *numbers);
wick_status training_numbers_write(wick_model *model, training_numbers numbers);
wick_status optimizer_updates(wick_model *model, int index, int64_t *updates);
