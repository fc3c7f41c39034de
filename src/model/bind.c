/* Checks callers' buffers and matches them with a model's inputs and outputs. */
#include "model/model.h"

#include <inttypes.h>
#include <string.h>

#define MAX_BUFFER_BYTES ((int64_t)1 << 48)

wick_status buffer_check(const wick_buffer *buffer) {
    const wick_shape *shape = &buffer->shape;
    int64_t element = (int64_t)wick_type_size(buffer->type);
    if (!element) return REFUSE("%d is no element type", buffer->type);
    if ((unsigned)buffer->memory > WICK_DEVICE) return REFUSE("its memory is neither WICK_HOST nor WICK_DEVICE");
    if (shape->rank < 1 || shape->rank > WICK_MAX_RANK)
        return REFUSE("its shape must have 1 to %d dimensions, the batch first", WICK_MAX_RANK);
    if (shape->dims[0] == 0) return REFUSE("the batch is empty");
    for (int i = 0; i < shape->rank; i++)
        if (shape->dims[i] < 1 || shape->dims[i] > INT32_MAX)
            return REFUSE("its shape %s has a dimension outside 1 to %d", SHAPE_TEXT(*shape), INT32_MAX);
    int64_t size = shape_size_from(shape, 1), stride = buffer->row_stride ? buffer->row_stride : size;
    if (stride < 1) return REFUSE("its row stride, %" PRId64 ", is negative", stride);
    if (larger(stride, size) > MAX_BUFFER_BYTES / element / shape->dims[0])
        return REFUSE("its shape %s is larger than any memory", SHAPE_TEXT(*shape));
    if (!buffer->data) return REFUSE("its data is NULL");
    if ((uintptr_t)buffer->data % (uintptr_t)element)
        return REFUSE("its address is no multiple of an element's %" PRId64 " bytes", element);
    return WICK_OK;
}

binding buffer_binding(const wick_buffer *buffer, bool has_batch) {
    int64_t size = shape_size_from(&buffer->shape, has_batch ? 1 : 0);
    int64_t stride = has_batch && buffer->row_stride ? buffer->row_stride : size;
    return (binding){(char *)buffer->data,
                     has_batch ? buffer->shape.dims[0] : 1,
                     size,
                     stride * (int64_t)wick_type_size(buffer->type),
                     buffer->type,
                     buffer->memory == WICK_HOST,
                     false};
}

wick_status check_no_overlap(const binding *b) {
    if (b->stride >= binding_sample_bytes(b)) return WICK_OK;
    return REFUSE("its row stride, %" PRId64 ", is below a sample's %" PRId64 " values",
                  b->stride / (int64_t)wick_type_size(b->type), b->sample_size);
}

void call_begin(const wick_model *model, call *c, run_kind kind) {
    c->request = (request){.kind = (int32_t)kind, .training = kind == RUN_STEP};
    c->skipped = 0;
    c->order = (sample_order){0};
    c->clock = NULL;
    memset(c->bindings, 0, (size_t)(model->graph->inputs.count + MAX_OUTPUTS) * sizeof *c->bindings);
}

wick_status find_input(const wick_model *model, const char *name, int position, int *found) {
    const index_list *inputs = &model->graph->inputs;
    for (*found = 0; *found < inputs->count; ++*found)
        if (name ? !strcmp(name, node_at(model->graph, inputs->items[*found])->name) : *found == position)
            return WICK_OK;
    name_list known = {0};
    FOR_EACH (input, *inputs) name_list_add(&known, node_at(model->graph, *input)->name);
    if (name) return REFUSE("the model has no input '%.300s'; it has %s", name, known.text);
    return REFUSE("there are more arrays than the model's inputs, which are %s", known.text);
}

/* The node that an output buffer stands for. */
static wick_status find_output(const wick_model *model, const char *name, int position, int *node_index) {
    const wick_graph *graph = model->graph;
    if (!name && position >= graph->outputs.count)
        return REFUSE("there are more buffers than the model's %d outputs", graph->outputs.count);
    *node_index = name ? graph_find(graph, name) : graph->outputs.items[position];
    return *node_index >= 0 ? WICK_OK : REFUSE("the model has no node named '%.300s'", name);
}

static wick_status bind_buffer(wick_model *model, call *c, int slot, const wick_buffer *buffer, const wick_shape *shape,
                               int64_t batch, bool is_output) {
    TRY(buffer_check(buffer));
    wick_shape sample = shape_without_batch(&buffer->shape);
    if (!batch) batch = buffer->shape.dims[0];
    if (!shape_fits(&sample, shape)) {
        wick_shape wanted = shape_with_batch(shape, batch);
        return REFUSE("its shape is %s, but the model needs %s, the batch first", SHAPE_TEXT(buffer->shape),
                      SHAPE_TEXT(wanted));
    }
    if (buffer->shape.dims[0] != batch)
        return REFUSE("it has %" PRId64 " samples, but the batch has %" PRId64, buffer->shape.dims[0], batch);
    if (c->bindings[slot].data) return REFUSE("it is given twice");
    c->bindings[slot] = buffer_binding(buffer, true);
    c->bindings[slot].is_output = is_output;
    if (is_output) TRY(check_no_overlap(&c->bindings[slot]));
    return model->device->calls->check_buffer(model->device, &c->bindings[slot]);
}

static wick_status name_buffer(const wick_model *model, int node_index, wick_status status) {
    return status ? FAIL_WITHIN(status, "the buffer for '%s'", node_at(model->graph, node_index)->name) : WICK_OK;
}

wick_status bind_shaped(wick_model *model, call *c, int slot, const wick_buffer *buffer, const wick_shape *shape,
                        int node_index, bool is_output) {
    int64_t batch = node_batch(model, &c->request, node_index);
    return name_buffer(model, node_index, bind_buffer(model, c, slot, buffer, shape, batch, is_output));
}

/* In a step or a forward pass, the first input of each branch sets its batch. Other calls go in pieces of one size. */
static wick_status bind_input(wick_model *model, call *c, int position, const wick_buffer *buffer) {
    request *r = &c->request;
    const wick_graph *graph = model->graph;
    uint32_t peers =
        r->inputs & (r->kind == RUN_STEP || r->kind == RUN_FORWARD ? graph->branches[position] : UINT32_MAX);
    int64_t batch = peers ? node_batch(model, r, graph->inputs.items[__builtin_ctz(peers)]) : 0;
    int index = graph->inputs.items[position];
    TRY(name_buffer(model, index,
                    bind_buffer(model, c, position, buffer, &node_at(graph, index)->shape, batch, false)));
    if (!r->inputs) r->batch = buffer->shape.dims[0];
    r->inputs |= 1u << position;
    if (buffer->shape.dims[0] == r->batch) return WICK_OK;
    r->batches[position] = (int32_t)buffer->shape.dims[0];
    return check_batch_limit(model, buffer->shape.dims[0]);
}

static void note_lengths(const wick_graph *graph, request *r, int position, const wick_shape *given) {
    for (int input = 0, variable = 0; input <= position; input++) {
        const wick_shape *shape = &node_at(graph, graph->inputs.items[input])->shape;
        for (int i = 0; i < shape->rank; i++) {
            if (shape->dims[i] != WICK_VARIABLE) continue;
            if (input == position) r->lengths[variable] = (int32_t)given->dims[i + 1];
            variable++;
        }
    }
}

wick_status check_list(const wick_buffer *buffers, int count) {
    if (count < 0 || count > MAX_OUTPUTS)
        return REFUSE("a call takes up to %d buffers in a list, not %d", MAX_OUTPUTS, count);
    return count && !buffers ? REFUSE("a list of buffers is NULL") : WICK_OK;
}

wick_status bind_inputs(wick_model *model, call *c, const wick_buffer *inputs, int count) {
    TRY(check_list(inputs, count));
    if (!count) return REFUSE("no input is given");
    for (int i = 0; i < count; i++) {
        int position;
        TRY(find_input(model, inputs[i].name, i, &position));
        TRY(bind_input(model, c, position, &inputs[i]));
        note_lengths(model->graph, &c->request, position, &inputs[i].shape);
    }
    return WICK_OK;
}

wick_status request_outputs(const wick_model *model, call *c, const wick_buffer *outputs, int count) {
    TRY(check_list(outputs, count));
    c->request.output_count = count;
    for (int i = 0; i < count; i++) TRY(find_output(model, outputs[i].name, i, &c->request.outputs[i]));
    return WICK_OK;
}

wick_status bind_outputs(wick_model *model, call *c, const compiled *plan_for_call, const wick_buffer *outputs) {
    for (int i = 0; i < c->request.output_count; i++)
        TRY(bind_shaped(model, c, model->graph->inputs.count + i, &outputs[i], &plan_for_call->output_shapes[i],
                        c->request.outputs[i], true));
    return WICK_OK;
}

bool call_waits(const wick_model *model, const call *c) {
    for (int i = 0; i < model->graph->inputs.count + c->request.output_count; i++)
        if (c->bindings[i].is_output && c->bindings[i].on_host) return true;
    return false;
}

wick_status check_batch_limit(const wick_model *model, int64_t batch) {
    if (!model->options.max_batch || batch <= model->options.max_batch) return WICK_OK;
    return REFUSE("a batch of %" PRId64 " is above the model's max_batch, %" PRId64, batch, model->options.max_batch);
}
