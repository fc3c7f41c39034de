/* Losses that compare a prediction with a target value by value. */
#include "core/options.h"
#include "layers/layers.h"

static wick_status infer(const layer_query *query, wick_shape *output) {
    TRY(infer_same_shape(query, output));
    *output = loss_shape(output);
    return WICK_OK;
}

static value_id lower(const layer_call *call) {
    value_id losses = program_exact_value(call->program, matrix_rows(&call->shape, call->query.batch), 1);
    program_emit(
        call->program,
        (op){OP_POINT_LOSS, {call->inputs[0], call->inputs[1]}, {0, losses}, .variant = call->query.type->variant});
    return losses;
}

const layer_type mse_layer = {"mse", ROLE_LOSS, 2, 2, .variant = LOSS_SQUARED_ERROR, .infer = infer, .lower = lower};

wick_node wick_mse_sized(wick_graph *graph, wick_node prediction, wick_node target, const wick_loss_options *options,
                         size_t size) {
    wick_loss_options chosen;
    graph_note(graph, IMPORT(chosen, options, size));
    if (chosen.ignores) graph_note(graph, REFUSE("only cross-entropy has a label to ignore"));
    return graph_add(graph, &mse_layer, NULL, (wick_node[]){prediction, target}, 2, chosen.name);
}
