/* A derivative is a backward walk within the forward pass, so the ops that it adds have gradients like any other. */
#include "graph/backward.h"
#include "layers/layers.h"

#include <stdlib.h>

/* Each order has about three times the ops of the one before, and each derivative is checked over the whole graph. */
enum { MAX_ORDER = 3, MAX_DERIVATIVES = 64 };

static wick_status check_path(const wick_graph *graph, int y, int input, bool *leads_to_y, int *orders) {
    uint32_t source = node_at(graph, input)->sources;
    int derivatives = 0;
    leads_to_y[y] = true;
    graph_mark_ancestors(graph, leads_to_y);
    if (!leads_to_y[input])
        return REFUSE("'%s' does not depend on '%s'", node_at(graph, y)->name, node_at(graph, input)->name);
    for (int index = 0; index < graph->nodes.count; index++) {
        const node *n = node_at(graph, index);
        derivatives += n->type == &derivative_layer;
        if (!leads_to_y[index] || !(n->sources & source) || index == input) continue;
        if (!n->type->has_derivative)
            return REFUSE("a derivative cannot pass through '%s', a layer of type %s", n->name, n->type->name);
        for (int i = 0; i < n->input_count; i++) orders[index] = (int)larger(orders[index], orders[n->inputs[i]]);
        orders[index] += n->type == &derivative_layer;
    }
    if (derivatives == MAX_DERIVATIVES) return REFUSE("a graph may have up to %d derivatives", MAX_DERIVATIVES);
    return orders[y] < MAX_ORDER ? WICK_OK : REFUSE("derivatives may be nested up to the order %d", MAX_ORDER);
}

static wick_status check_inputs(const wick_graph *graph, const int *inputs) {
    if (node_at(graph, inputs[1])->type != &input_layer)
        return REFUSE("a derivative is with respect to an input, which '%s' is not", node_at(graph, inputs[1])->name);
    bool *leads_to_y = calloc((size_t)graph->nodes.count, sizeof *leads_to_y);
    int *orders = calloc((size_t)graph->nodes.count, sizeof *orders);
    wick_status status =
        leads_to_y && orders ? check_path(graph, inputs[0], inputs[1], leads_to_y, orders) : NO_MEMORY();
    free(leads_to_y);
    free(orders);
    return status;
}

static wick_status infer(const layer_query *query, wick_shape *output) {
    *output = query->inputs[1];
    return WICK_OK;
}

static value_id lower(const layer_call *call) {
    program *p = call->program;
    backward_walk walk;
    if (p->failed || backward_begin(&walk, p)) {
        p->failed = true;
        return 0;
    }
    int buffer = program_producer(p, call->inputs[1])->index;
    backward_want_input(&walk, buffer);
    backward_add(&walk, call->inputs[0], program_filled_like(p, call->inputs[0], 1));
    backward_run(&walk);
    value_id slope = backward_input_gradient(&walk, buffer);
    backward_end(&walk);
    return slope ? as_output(call, slope) : program_filled_like(p, call->inputs[1], 0);
}

const layer_type derivative_layer = {
    "derivative",   ROLE_LAYER,    2, 2, .has_derivative = true, .check_inputs = check_inputs,
    .infer = infer, .lower = lower};

wick_node wick_derivative(wick_graph *graph, wick_node y, wick_node input) {
    return graph_add(graph, &derivative_layer, NULL, (wick_node[]){y, input}, 2, NULL);
}
