/* The memory that a model needs for a batch: as figures, as text, and allocated up front. */
#include "model/needs.h"

#include "core/options.h"
#include "model/quantized.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int64_t bytes[SPACE_COUNT];
} space_sizes;

static space_sizes sizes_at_rest(const wick_model *model) {
    return (space_sizes){{[SPACE_WEIGHTS] = model->weight_bytes,
                          [SPACE_PACKED] = model->packed_bytes,
                          [SPACE_STATE] = sizeof(device_state)}};
}

static int64_t total_of(space_sizes sizes) {
    int64_t total = 0;
    for (int s = 0; s < SPACE_COUNT; s++) total += sizes.bytes[s];
    return total;
}

static wick_status grow_for(wick_model *model, request r, space_sizes *sizes) {
    compiled *c;
    TRY(model_plan(model, &r, &c));
    for (space s = SPACE_GRADIENTS; s <= SPACE_AVERAGE; s++)
        if (c->plan.used_spaces >> s & 1) sizes->bytes[s] = model->weight_bytes;
    if (c->plan.used_spaces >> SPACE_QUANTIZED & 1) sizes->bytes[SPACE_QUANTIZED] = quantized_bytes(model);
    sizes->bytes[SPACE_ARENA] = larger(sizes->bytes[SPACE_ARENA], c->plan.arena_bytes);
    sizes->bytes[SPACE_TAPE] = larger(sizes->bytes[SPACE_TAPE], c->tape_bytes);
    return WICK_OK;
}

wick_status choose_batch(const wick_model *model, int64_t *batch) {
    if (*batch < 0 || *batch > INT32_MAX) return REFUSE("the batch must be from 0 to %d", INT32_MAX);
    if (!*batch) *batch = default_batch(model);
    return WICK_OK;
}

/* A request of any kind but a step, with all inputs and outputs. */
static request request_with_outputs(const wick_model *model, int64_t batch, run_kind kind) {
    const index_list *outputs = &model->graph->outputs;
    request r = usual_request(model, batch, typical_length(model));
    r.kind = (int32_t)kind;
    r.training = kind != RUN_PREDICT;
    r.parameter_gradients = kind == RUN_BACKWARD;
    r.output_count = outputs->count;
    memcpy(r.outputs, outputs->items, (size_t)outputs->count * sizeof *r.outputs);
    r.seeded_outputs = kind == RUN_BACKWARD ? (uint32_t)(((uint64_t)1 << outputs->count) - 1) : 0;
    return r;
}

request usual_prediction(const wick_model *model, int64_t batch) {
    request r = request_with_outputs(model, batch, RUN_PREDICT);
    for (int i = 0; i < model->graph->inputs.count; i++)
        if (!model->feeds_output[model->graph->inputs.items[i]]) r.inputs &= ~(1u << i);
    return r;
}

static wick_status grow_for_every_call(wick_model *model, int64_t batch, space_sizes *sizes) {
    const run_kind kinds[] = {RUN_PREDICT, RUN_FORWARD, RUN_BACKWARD};
    TRY(grow_for(model, usual_request(model, batch, typical_length(model)), sizes));
    TRY(grow_for(model, usual_prediction(model, batch), sizes));
    for (int i = 0; i < COUNT_OF(kinds); i++) TRY(grow_for(model, request_with_outputs(model, batch, kinds[i]), sizes));
    sizes->bytes[SPACE_MOMENT1] = sizes->bytes[SPACE_MOMENT2] = model->weight_bytes;
    return WICK_OK;
}

wick_status model_reserve(wick_model *model) {
    space_sizes sizes = {0};
    int64_t batch = model->options.max_batch;
    if (batch)
        TRY(model->lender ? grow_for(model, usual_prediction(model, batch), &sizes)
                          : grow_for_every_call(model, batch, &sizes));
    for (space s = 0; s < SPACE_COUNT; s++) TRY(space_reserve(model, s, sizes.bytes[s]));
    return WICK_OK;
}

static wick_status find_needs(wick_model *model, int64_t batch, wick_memory_needs *needs) {
    space_sizes weights = sizes_at_rest(model), predict = weights, step = weights, reserved = weights;
    bool trains = model->graph->losses.count;
    TRY(choose_batch(model, &batch));
    TRY(grow_for(model, usual_prediction(model, smaller(batch, model->inference_batch)), &predict));
    if (trains) TRY(grow_for(model, usual_request(model, batch, typical_length(model)), &step));
    TRY(grow_for_every_call(model, batch, &reserved));
    *needs = (wick_memory_needs){total_of(weights), total_of(predict), trains ? total_of(step) : 0, total_of(reserved)};
    return WICK_OK;
}

wick_status wick_get_memory_needs_sized(const wick_graph *graph, const wick_model_options *options, size_t options_size,
                                        int64_t batch, wick_memory_needs *needs, size_t size) {
    REQUIRE(needs);
    wick_model_options chosen;
    TRY(IMPORT(chosen, options, options_size));
    wick_model *outline;
    wick_memory_needs whole;
    wick_status status = model_outline(&outline, graph, &chosen);
    if (!status) status = find_needs(outline, batch, &whole);
    if (!status) EXPORT(needs, size, whole);
    wick_model_free(outline);
    return status;
}

wick_status wick_describe_plan(wick_model *model, int64_t batch, const char **text) {
    static const char *const names[SPACE_COUNT] = {[SPACE_ARENA] = "arena",
                                                   [SPACE_WEIGHTS] = "weights",
                                                   [SPACE_PACKED] = "packed weights",
                                                   [SPACE_GRADIENTS] = "gradients",
                                                   [SPACE_MOMENT1] = "first moments",
                                                   [SPACE_MOMENT2] = "second moments",
                                                   [SPACE_AVERAGE] = "averaged weights",
                                                   [SPACE_QUANTIZED] = "weights in int8",
                                                   [SPACE_STATE] = "settings and counters"};
    REQUIRE(model);
    REQUIRE(text);
    TRY(choose_batch(model, &batch));
    request r = usual_request(model, batch, typical_length(model));
    space_sizes sizes = sizes_at_rest(model);
    compiled *c;
    TRY(grow_for(model, r, &sizes));
    TRY(model_plan(model, &r, &c));
    text_builder built = {0};
    text_append(&built, "One %s of %" PRId64 " samples on %s takes ",
                r.kind == RUN_STEP ? "training step" : "prediction", r.batch, model->device->label);
    plan_describe(&c->plan, &built);
    text_append(&built, "Memory, in bytes:\n");
    for (int s = 0; s < SPACE_COUNT; s++)
        if (names[s] && sizes.bytes[s]) text_append(&built, "%14" PRId64 "  %s\n", sizes.bytes[s], names[s]);
    text_append(&built, "%14" PRId64 "  in all\n", total_of(sizes));
    free(model->plan_text);
    *text = model->plan_text = built.text;
    return built.failed ? NO_MEMORY() : WICK_OK;
}
