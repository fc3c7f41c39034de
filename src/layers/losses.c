#include "layers/losses.h"

static wick_shape leading_axes(wick_shape shape) {
    shape.rank--;
    return shape;
}

wick_status infer_labelled(const layer_query *query, wick_shape *output) {
    wick_shape leading = leading_axes(query->inputs[0]);
    *output = loss_shape(&query->inputs[0]);
    if (shapes_agree(&leading, &query->inputs[1])) return WICK_OK;
    return REFUSE("scores of %s need one label for each vector along the last axis, but the labels are %s",
                  SHAPE_TEXT(query->inputs[0]), SHAPE_TEXT(query->inputs[1]));
}

wick_status check_sample_weights(const wick_shape *weights, const wick_shape *loss) {
    wick_shape leading = leading_axes(*loss);
    if (shape_size(weights) == 1 || shapes_agree(weights, loss) || shapes_agree(weights, &leading)) return WICK_OK;
    return REFUSE("its sample weights are %s, but must be [1] or %s", SHAPE_TEXT(*weights), SHAPE_TEXT(*loss));
}

wick_status infer_compared(const layer_query *query, wick_shape *output) {
    TRY(infer_same_shape(&(layer_query){.inputs = query->inputs, .input_count = 2}, output));
    *output = loss_shape(output);
    return query->input_count > SAMPLE_WEIGHTS ? check_sample_weights(&query->inputs[SAMPLE_WEIGHTS], output) : WICK_OK;
}

value_id weigh_samples(const layer_call *call, value_id losses) {
    program *p = call->program;
    int64_t given = shape_size(&call->query.inputs[SAMPLE_WEIGHTS]), wanted = shape_size(&call->shape);
    value_id weights = program_reshape(p, call->inputs[SAMPLE_WEIGHTS], call->query.batch * given, 1);
    return program_map(p, FN_MULTIPLY, losses, broadcast(p, weights, &WICK_SHAPE(given, 1), &WICK_SHAPE(wanted, 1)));
}

value_id as_loss(const layer_call *call, value_id losses, value_id total) {
    value_id rows = program_keep_exact(call->program, new_output(call));
    program_emit(call->program, (op){OP_POINT_LOSS, {losses, 0, 0, total}, {0, rows}, LOSS_IDENTITY, call->node});
    return rows;
}
