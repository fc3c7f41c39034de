#include "model/lower.h"

#include "layers/layers.h"

#include <inttypes.h>

#include <inttypes.h>
#include <stdlib.h>

wick_shape input_shape(const wick_model *model, const request *r, int position) {
    wick_shape shape = {0};
    for (int input = 0, variable = 0; input <= position; input++) {
        shape = node_at(model->graph, model->graph->inputs.items[input])->shape;
        for (int i = 0; i < shape.rank; i++)
            if (shape.dims[i] == WICK_VARIABLE) shape.dims[i] = r->lengths[variable++];
    }
    return shape;
}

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
        if (n->input_count) {
            wick_shape inputs[MAX_NODE_INPUTS];
            gather_shapes(n, shapes, inputs);
            TRY(node_infer(n, &(layer_query){n->type, n->config, inputs, n->input_count, r->batch, r->training},
                           &shapes[index]));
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
    bool *lacks_input = l->needed, takes[MAX_LOSSES];
    for (int index = 0; index < graph->nodes.count; index++) {
        const node *n = node_at(graph, index);
        lacks_input[index] = !n->input_count && !(r->inputs >> input_position(graph, index) & 1);
        for (int i = 0; i < n->input_count; i++) lacks_input[index] |= lacks_input[n->inputs[i]];
    }
    for (int i = 0; i < graph->losses.count; i++)
        takes[i] = r->kind == RUN_STEP || r->kind == RUN_EVALUATE ||
                   (r->kind != RUN_PREDICT && r->kind != RUN_GENERATE && !lacks_input[graph->losses.items[i]]);
    for (int index = 0; index < graph->nodes.count; index++) l->needed[index] = false;
    for (int i = 0; i < graph->losses.count; i++) l->needed[graph->losses.items[i]] = takes[i];
}

value_id lowered_node(lowering *l, int index) {
    if (l->nodes[index] || node_at(l->model->graph, index)->input_count) return l->nodes[index];
    const wick_shape *shape = &l->shapes[index];
    int64_t batch = l->request->batch;
    value_id loaded = node_at(l->model->graph, index)->type->role == ROLE_LABELS
                          ? program_integers(l->program, batch * shape_size(shape))
                          : program_value(l->program, matrix_rows(shape, batch), shape_last(shape));
    return l->nodes[index] = program_emit(
               l->program, (op){OP_LOAD, .out = {loaded}, .index = input_position(l->model->graph, index)});
}

/* One token at a time gives the same as a whole sequence only if no op but causal attention looks at other positions.
 */
static wick_status check_token_by_token(const lowering *l, int index, int first_op) {
    const program *p = l->program;
    bool is_alone = l->shapes[index].rank > 1 && l->shapes[index].dims[0] == 1;
    for (const op *o = p->ops.items + first_op; o < p->ops.items + p->ops.count; o++)
        is_alone &=
            op_is_row_wise(o) || (o->kind == OP_ATTENTION && value_of(p, o->in[ATTENTION_KEYS])->space == SPACE_CACHE);
    if (is_alone) return WICK_OK;
    return REFUSE("layer '%s' mixes positions, which in generation only causal attention may do",
                  node_at(l->model->graph, index)->name);
}

static wick_status lower_node(lowering *l, int index) {
    int first_op = l->program->ops.count;
    const node *n = node_at(l->model->graph, index);
    wick_shape shapes[MAX_NODE_INPUTS];
    value_id inputs[MAX_NODE_INPUTS], parameters[MAX_LAYER_PARAMETERS] = {0};
    gather_shapes(n, l->shapes, shapes);
    for (int i = 0; i < n->input_count; i++) inputs[i] = lowered_node(l, n->inputs[i]);
    for (int i = 0; i < n->parameter_count; i++) {
        value_id *own = &l->parameters[n->first_parameter + i];
        if (!*own)
            *own = program_copy_value(l->program, parameter_value(l->model, n->first_parameter + i, SPACE_WEIGHTS));
        parameters[i] = *own;
    }
    l->nodes[index] = n->type->lower(
        &(layer_call){{n->type, n->config, shapes, n->input_count, l->request->batch, l->request->training},
                      l->program,
                      inputs,
                      parameters,
                      l->shapes[index],
                      index,
                      l->request->cached ? &l->cache : NULL});
    return l->request->cached ? check_token_by_token(l, index, first_op) : WICK_OK;
}

/* Any node can be a loss: an op then takes the mean of its rows. */
static void add_loss_term(lowering *l, int index) {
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
    l->losses[l->loss_count++] = (loss_term){rows, hits, counted, weight};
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
    l->cache = (token_cache){graph_context(graph), 0, model->device->target.narrow};
    mark_losses(l);
    bool is_loss[MAX_LOSSES];
    for (int i = 0; i < graph->losses.count; i++) is_loss[i] = l->needed[graph->losses.items[i]];
    for (int i = 0; i < r->output_count; i++) l->needed[r->outputs[i]] = true;
    graph_mark_ancestors(graph, l->needed);
    TRY(infer_shapes(model, r, l->needed, l->shapes));
    for (int index = 0; index < graph->nodes.count; index++)
        if (l->needed[index] && node_at(graph, index)->input_count) TRY(lower_node(l, index));
    for (int i = 0; i < graph->losses.count; i++)
        if (is_loss[i]) add_loss_term(l, graph->losses.items[i]);
    for (int i = 0; i < r->output_count; i++) lowered_node(l, r->outputs[i]);
    return p->failed ? NO_MEMORY() : WICK_OK;
}

void lowering_end(lowering *l) {
    free(l->shapes);
    free(l->nodes);
    free(l->parameters);
    free(l->needed);
}
