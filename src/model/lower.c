#include "model/lower.h"

#include "layers/layers.h"

#include <inttypes.h>
#include <stdlib.h>

/* Each derivative multiplies the ops before it. */
enum { MAX_FORWARD_OPS = 1 << 19 };
_Static_assert((int)MAX_INPUTS <= (int)MAX_SOURCES, "a node has a bit for each input");

wick_shape input_shape(const wick_model *model, const request *r, int position) {
    wick_shape shape = {0};
    for (int input = 0, variable = 0; input <= position; input++) {
        shape = node_at(model->graph, model->graph->inputs.items[input])->shape;
        for (int i = 0; i < shape.rank; i++)
            if (shape.dims[i] == WICK_VARIABLE) shape.dims[i] = r->lengths[variable++];
    }
    return shape;
}

int64_t node_batch(const wick_model *model, const request *r, int index) {
    uint32_t sources = node_at(model->graph, index)->sources;
    int32_t own = sources ? r->batches[__builtin_ctz(sources)] : 0;
    return own ? own : r->batch;
}

/* A node without a batch is computed once. */
static layer_query query_for(const wick_model *model, const request *r, int index, const wick_shape *inputs) {
    const node *n = node_at(model->graph, index);
    return (layer_query){n->type,    n->config, inputs, n->input_count, n->sources ? node_batch(model, r, index) : 1,
                         r->training};
}

static bool is_input(const node *n) { return n->type->role == ROLE_INPUT || n->type->role == ROLE_LABELS; }

static int input_position(const wick_graph *graph, int index) {
    int position = 0;
    while (graph->inputs.items[position] != index) position++;
    return position;
}

static void gather_shapes(const node *n, const wick_shape *shapes, wick_shape *inputs) {
    for (int i = 0; i < n->input_count; i++) inputs[i] = shapes[n->inputs[i]];
}

static wick_status infer_shapes(const wick_model *model, const request *r, const bool *needed, wick_shape *shapes) {
    const wick_graph *graph = model->graph;
    for (int index = 0; index < graph->nodes.count; index++) {
        const node *n = node_at(graph, index);
        if (!needed[index]) continue;
        if (!is_input(n)) {
            wick_shape inputs[MAX_NODE_INPUTS];
            gather_shapes(n, shapes, inputs);
            layer_query query = query_for(model, r, index, inputs);
            TRY(node_infer(n, &query, &shapes[index]));
            continue;
        }
        int position = input_position(graph, index);
        if (!(r->inputs >> position & 1)) return REFUSE("the input '%s' is missing", n->name);
        shapes[index] = input_shape(model, r, position);
        TRY(shape_check(&shapes[index]));
        if (node_context(n) && shapes[index].dims[0] > node_context(n))
            return REFUSE("a sequence of %" PRId64 " tokens in '%s' is longer than the context of %" PRId64,
                          shapes[index].dims[0], n->name, node_context(n));
    }
    return WICK_OK;
}

/* A step and an evaluation need every loss; wick_forward takes those whose inputs are all there. */
static void mark_losses(lowering *l) {
    const wick_graph *graph = l->model->graph;
    const request *r = l->request;
    FOR_EACH (loss, graph->losses) {
        bool lacks_input = node_at(graph, *loss)->sources & ~r->inputs;
        l->needed[*loss] = r->kind == RUN_STEP || r->kind == RUN_EVALUATE ||
                           (r->kind != RUN_PREDICT && r->kind != RUN_GENERATE && !lacks_input);
    }
}

/* An input is loaded on first use. */
static value_id lowered_node(lowering *l, int index) {
    if (l->nodes[index] || !is_input(node_at(l->model->graph, index))) return l->nodes[index];
    const wick_shape *shape = &l->shapes[index];
    int64_t batch = node_batch(l->model, l->request, index);
    value_id loaded = node_at(l->model->graph, index)->type->role == ROLE_LABELS
                          ? program_integers(l->program, batch * shape_size(shape))
                          : program_value(l->program, matrix_rows(shape, batch), shape_last(shape));
    return l->nodes[index] = program_emit(
               l->program, (op){OP_LOAD, .out = {loaded}, .index = input_position(l->model->graph, index)});
}

/* A node's value for a batch. One that has no batch is repeated, straight from the weights if it is a parameter. */
static value_id lowered_for(lowering *l, int index, int64_t batch) {
    program *p = l->program;
    value_id x = lowered_node(l, index);
    if (node_at(l->model->graph, index)->sources) return x;
    const op *source = program_producer(p, x);
    if (source && source->kind == OP_MAP && source->variant == FN_COPY) x = source->in[0];
    return program_along(p, x, ALONG_BATCH, (axis_form){1, (int32_t)batch, (int32_t)value_of(p, x)->rows});
}

/* One token at a time gives the same as a whole sequence only if no op but causal attention looks at other positions.
 */
static wick_status check_token_by_token(const lowering *l, int index, int first_op) {
    const program *p = l->program;
    bool is_alone = l->shapes[index].rank > 1 && l->shapes[index].dims[0] == 1;
    for (const op *o = p->ops.items + first_op; o < p->ops.items + p->ops.count; o++)
        is_alone &= (op_is_row_wise(o) && !op_mixes_rows(o)) ||
                    (o->kind == OP_ATTENTION && value_of(p, o->in[ATTENTION_KEYS])->space == SPACE_CACHE);
    if (is_alone) return WICK_OK;
    return REFUSE("layer '%s' mixes positions, which in generation only causal attention may do",
                  node_at(l->model->graph, index)->name);
}

/* How many draws a random op makes; 0 for another op. */
static int64_t count_draws(const program *p, const op *o, int64_t batch) {
    const value *out = value_of(p, o->out[0]);
    switch (o->kind) {
    case OP_DROPOUT: return out->rows * divide_up(out->cols, 8);
    case OP_RANDOM: return out->rows * divide_up(out->cols, 4);
    case OP_SHIFT: return batch;
    case OP_ATTENTION:
        return batch * o->attention.heads * divide_up(o->attention.queries, 16) * divide_up(o->attention.keys, 16) * 32;
    default: return 0;
    }
}

/* A rank draws the numbers that its samples would get in the whole team's batch. */
static void skip_others_draws(lowering *l, int first_op, int64_t batch) {
    program *p = l->program;
    int64_t first_sample = l->request->first_sample * batch / l->request->batch;
    for (op *o = p->ops.items + first_op; o < p->ops.items + p->ops.count; o++)
        o->first_draw = (uint32_t)(count_draws(p, o, batch) / batch * first_sample);
}

static wick_status lower_node(lowering *l, int index) {
    const node *n = node_at(l->model->graph, index);
    wick_shape shapes[MAX_NODE_INPUTS];
    value_id inputs[MAX_NODE_INPUTS], parameters[MAX_LAYER_PARAMETERS] = {0};
    gather_shapes(n, l->shapes, shapes);
    layer_query query = query_for(l->model, l->request, index, shapes);
    for (int i = 0; i < n->input_count; i++)
        inputs[i] = n->sources ? lowered_for(l, n->inputs[i], query.batch) : lowered_node(l, n->inputs[i]);
    int first_op = l->program->ops.count;
    for (int i = 0; i < n->parameter_count; i++) {
        /* A backward walk wants only the values that the table holds. */
        value_id *own = n->shares.detach ? &parameters[i] : &l->parameters[n->first_parameter + i];
        if (!*own)
            *own = program_copy_value(l->program, parameter_value(l->model, n->first_parameter + i, SPACE_WEIGHTS));
        parameters[i] = *own;
    }
    l->nodes[index] = n->type->lower(&(layer_call){query, l->program, inputs, parameters, l->shapes[index], index,
                                                   l->request->cached ? &l->cache : NULL, l->model->graph});
    if (l->request->first_sample && n->sources) skip_others_draws(l, first_op, query.batch);
    if (l->program->ops.count > MAX_FORWARD_OPS)
        return REFUSE("layer '%s': a forward pass may have up to %d ops", n->name, MAX_FORWARD_OPS);
    return l->request->cached && n->sources ? check_token_by_token(l, index, first_op) : WICK_OK;
}

static wick_status add_term(lowering *l, loss_term term) {
    if (l->loss_count == MAX_LOSSES)
        return REFUSE("a graph may have up to %d losses; a cross-entropy with weights or smoothing counts twice",
                      MAX_LOSSES);
    term.seed = term.weight;
    term.row_count = (double)value_of(l->program, term.rows)->rows;
    l->losses[l->loss_count++] = term;
    return WICK_OK;
}

/* Any node can be a loss: an op then takes the mean of its rows. */
static wick_status add_loss_term(lowering *l, int index) {
    program *p = l->program;
    value_id rows = lowered_node(l, index);
    const op *source = program_producer(p, rows);
    bool is_loss = source && op_is_loss(source);
    value_id hits = is_loss ? source->out[2] : 0, counted = is_loss ? source->in[3] : 0;
    if (!is_loss) {
        op mean = {
            OP_POINT_LOSS, {rows}, {0, program_exact_value(p, value_of(p, rows)->rows, 1)}, .variant = LOSS_IDENTITY};
        program_emit(p, mean);
        rows = mean.out[1];
    }
    double weight = node_at(l->model->graph, index)->loss_weight / (double)value_of(p, rows)->rows;
    TRY(add_term(l, (loss_term){rows, hits, counted, weight}));
    /* Weights change a loss's divisor, but not its accuracy's, which so needs a term of its own. */
    FOR_EACH (o, p->ops)
        if (o->kind == OP_CROSS_ENTROPY && o->index == index && o->out[2] != hits)
            return add_term(l, (loss_term){o->out[1], o->out[2], o->in[3], 0});
    return WICK_OK;
}

wick_status lower_forward(lowering *l, const wick_model *model, const request *r, program *p) {
    const wick_graph *graph = model->graph;
    size_t count = (size_t)graph->nodes.count;
    *l = (lowering){model,
                    r,
                    p,
                    calloc(count, sizeof *l->shapes),
                    calloc(count, sizeof *l->nodes),
                    calloc((size_t)graph->parameters.count + 1, sizeof *l->parameters),
                    .needed = calloc(count, sizeof *l->needed)};
    if (!l->shapes || !l->nodes || !l->parameters || !l->needed) return NO_MEMORY();
    if (r->kind == RUN_UPDATE) return WICK_OK;
    TRY(graph_check_device(graph, model->device->ordinal >= 0));
    l->cache = (token_cache){graph_context(graph), 0, model->device->target.narrow};
    mark_losses(l);
    bool is_loss[MAX_LOSSES];
    for (int i = 0; i < graph->losses.count; i++) is_loss[i] = l->needed[graph->losses.items[i]];
    for (int i = 0; i < r->output_count; i++) l->needed[r->outputs[i]] = true;
    graph_mark_ancestors(graph, l->needed);
    TRY(infer_shapes(model, r, l->needed, l->shapes));
    for (int index = 0; index < graph->nodes.count; index++)
        if (l->needed[index] && !is_input(node_at(graph, index))) TRY(lower_node(l, index));
    for (int i = 0; i < graph->losses.count; i++)
        if (is_loss[i]) TRY(add_loss_term(l, graph->losses.items[i]));
    for (int i = 0; i < r->output_count; i++) l->outputs[i] = lowered_for(l, r->outputs[i], r->batch);
    return p->failed ? NO_MEMORY() : WICK_OK;
}

void lowering_end(lowering *l) {
    free(l->shapes);
    free(l->nodes);
    free(l->parameters);
    free(l->needed);
}
