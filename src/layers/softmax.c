#include "layers/layers.h"

static value_id lower(const layer_call *call) {
    value_id x = call->inputs[0];
    return program_emit(call->program, (op){OP_SOFTMAX, {x}, .out = {program_value_like(call->program, x)}});
}

const layer_type softmax_layer = {"softmax", ROLE_LAYER, 1, 1, .infer = infer_same_shape, .lower = lower};

wick_node wick_softmax(wick_graph *graph, wick_node x) { return graph_add(graph, &softmax_layer, NULL, &x, 1, NULL); }
