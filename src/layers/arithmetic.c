#include "layers/axes.h"

static value_id lower(const layer_call *call) {
    program *p = call->program;
    value_id result = 0;
    for (int i = 0; i < call->query.input_count; i++) {
        value_id operand = broadcast(p, call->inputs[i], &call->query.inputs[i], &call->shape);
        result = i ? program_map(p, (function)call->query.type->variant, result, operand) : operand;
    }
    return result;
}

#define ARITHMETIC_LAYER(name, function, most_inputs, kink)                         \
    const layer_type name##_layer = {#name,                                         \
                                     ROLE_LAYER,                                    \
                                     2,                                             \
                                     most_inputs,                                   \
                                     .variant = (function),                         \
                                     .has_a_kink = (kink),                          \
                                     .has_derivative = true,                        \
                                     .infer = infer_broadcast,                      \
                                     .lower = lower};                               \
    wick_node wick_##name(wick_graph *graph, wick_node a, wick_node b) {            \
        return graph_add(graph, &name##_layer, NULL, (wick_node[]){a, b}, 2, NULL); \
    }

ARITHMETIC_LAYER(add, FN_ADD, MAX_NODE_INPUTS, false)
ARITHMETIC_LAYER(multiply, FN_MULTIPLY, MAX_NODE_INPUTS, false)
ARITHMETIC_LAYER(subtract, FN_SUBTRACT, 2, false)
ARITHMETIC_LAYER(divide, FN_DIVIDE, 2, false)
ARITHMETIC_LAYER(minimum, FN_MIN, 2, true)
ARITHMETIC_LAYER(maximum, FN_MAX, 2, true)
