#include "layers/layers.h"

static value_id lower(const layer_call *call) {
    value_id result = call->inputs[0];
    for (int i = 1; i < call->query.input_count; i++)
        result = program_map(call->program, (function)call->query.type->variant, result, call->inputs[i]);
    return result;
}

const layer_type add_layer = {
    "add", ROLE_LAYER, 2, MAX_NODE_INPUTS, .variant = FN_ADD, .infer = infer_same_shape, .lower = lower};
const layer_type multiply_layer = {
    "multiply", ROLE_LAYER, 2, MAX_NODE_INPUTS, .variant = FN_MULTIPLY, .infer = infer_same_shape, .lower = lower};

wick_node wick_add(wick_graph *graph, wick_node a, wick_node b) {
    return graph_add(graph, &add_layer, NULL, (wick_node[]){a, b}, 2, NULL);
}

wick_node wick_multiply(wick_graph *graph, wick_node a, wick_node b) {
    return graph_add(graph, &multiply_layer, NULL, (wick_node[]){a, b}, 2, NULL);
}
