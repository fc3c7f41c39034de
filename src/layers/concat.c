#include "layers/axes.h"

#include <inttypes.h>

typedef struct {
    int64_t axis;
} concat_config;

static const field fields[] = {AXIS_FIELD(concat_config, axis, -1), {0}};

static int64_t axis_of(const layer_query *query) {
    return from_start(((const concat_config *)query->config)->axis, query->inputs[0].rank);
}

static wick_status infer(const layer_query *query, wick_shape *output) {
    int64_t axis = axis_of(query), length = 0;
    *output = query->inputs[0];
    TRY(check_axis(output, ((const concat_config *)query->config)->axis));
    output->dims[axis] = WICK_VARIABLE;
    for (int i = 0; i < query->input_count; i++) {
        const wick_shape *input = &query->inputs[i];
        if (!shapes_agree(output, input))
            return REFUSE("the shapes %s and %s differ outside axis %" PRId64, SHAPE_TEXT(query->inputs[0]),
                          SHAPE_TEXT(*input), axis);
        length =
            length == WICK_VARIABLE || input->dims[axis] == WICK_VARIABLE ? WICK_VARIABLE : length + input->dims[axis];
    }
    output->dims[axis] = length;
    return WICK_OK;
}

/* With the axis and all after it as columns, any concatenation is one of columns. */
static value_id lower(const layer_call *call) {
    int64_t axis = axis_of(&call->query), width = 0;
    int64_t rows = call->query.batch * (shape_size(&call->shape) / shape_size_from(&call->shape, axis));
    value_id joined = 0;
    for (int i = 0; i < call->query.input_count; i++) {
        int64_t cols = shape_size_from(&call->query.inputs[i], axis);
        value_id part = program_reshape(call->program, call->inputs[i], rows, cols);
        width += cols;
        joined = i ? program_columns(call->program, joined, part, 0, width) : part;
    }
    return as_output(call, joined);
}

const layer_type concat_layer = {"concat",
                                 ROLE_LAYER,
                                 1,
                                 MAX_NODE_INPUTS,
                                 .fields = fields,
                                 .config_size = sizeof(concat_config),
                                 .has_derivative = true,
                                 .infer = infer,
                                 .lower = lower};

wick_node wick_concat(wick_graph *graph, const wick_node *nodes, int count, int axis) {
    return graph_add(graph, &concat_layer, &(concat_config){axis}, nodes, count, NULL);
}
