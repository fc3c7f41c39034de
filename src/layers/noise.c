#include "layers/layers.h"

static value_id lower(const layer_call *call) {
    return program_emit(call->program, (op){OP_RANDOM, .out = {new_output(call)}, call->query.type->variant, call->node,
                                            .scalar = {0, 1}});
}

const layer_type normal_layer = {
    "normal",      ROLE_LAYER, 1, 1, .variant = RANDOM_NORMAL, .has_derivative = true, .infer = infer_same_shape,
    .lower = lower};
const layer_type uniform_layer = {
    "uniform",     ROLE_LAYER, 1, 1, .variant = RANDOM_UNIFORM, .has_derivative = true, .infer = infer_same_shape,
    .lower = lower};

wick_node wick_normal(wick_graph *graph, wick_node like) {
    return graph_add(graph, &normal_layer, NULL, &like, 1, NULL);
}

wick_node wick_uniform(wick_graph *graph, wick_node like) {
    return graph_add(graph, &uniform_layer, NULL, &like, 1, NULL);
}
