#include "layers/losses.h"

static value_id lower(const layer_call *call) {
    return program_emit(call->program,
                        (op){OP_PICK, {call->inputs[1], call->inputs[0]}, {new_output(call)}, true, call->node});
}

const layer_type pick_layer = {
    "pick", ROLE_LAYER, 2, 2, .label_inputs = 2, .has_derivative = true, .infer = infer_labelled, .lower = lower};

wick_node wick_pick(wick_graph *graph, wick_node x, wick_node labels) {
    return graph_add(graph, &pick_layer, NULL, (wick_node[]){x, labels}, 2, NULL);
}
