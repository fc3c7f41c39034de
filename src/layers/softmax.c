#include "layers/axes.h"

static value_id lower(const layer_call *call) {
    value_id x = call->inputs[0];
    return program_emit(call->program, (op){OP_SOFTMAX, {x}, .out = {program_value_like(call->program, x)}});
}

static value_id lower_logarithm(const layer_call *call) { return log_softmax_rows(call->program, call->inputs[0]); }

const layer_type softmax_layer = {"softmax", ROLE_LAYER, 1, 1, .infer = infer_same_shape, .lower = lower};
const layer_type log_softmax_layer = {
    "log_softmax", ROLE_LAYER, 1, 1, .has_derivative = true, .infer = infer_same_shape, .lower = lower_logarithm};

wick_node wick_softmax(wick_graph *graph, wick_node x) { return graph_add(graph, &softmax_layer, NULL, &x, 1, NULL); }

wick_node wick_log_softmax(wick_graph *graph, wick_node x) {
    return graph_add(graph, &log_softmax_layer, NULL, &x, 1, NULL);
}
