#include "layers/axes.h"

typedef struct {
    int64_t first, second;
} transpose_config;

static const field fields[] = {AXIS_FIELD(transpose_config, first, -2), AXIS_FIELD(transpose_config, second, -1), {0}};

static transpose_config in_order(const layer_query *query) {
    const transpose_config *config = query->config;
    int64_t rank = query->inputs[0].rank, a = from_start(config->first, rank), b = from_start(config->second, rank);
    return (transpose_config){smaller(a, b), larger(a, b)};
}

static wick_status infer(const layer_query *query, wick_shape *output) {
    const transpose_config *config = query->config, axes = in_order(query);
    *output = query->inputs[0];
    TRY(check_axis(output, config->first));
    TRY(check_axis(output, config->second));
    output->dims[axes.first] = query->inputs[0].dims[axes.second];
    output->dims[axes.second] = query->inputs[0].dims[axes.first];
    return WICK_OK;
}

static value_id lower(const layer_call *call) {
    const wick_shape *shape = &call->query.inputs[0];
    transpose_config axes = in_order(&call->query);
    if (axes.first == axes.second) return call->inputs[0];
    swap_form swap = {(int32_t)shape->dims[axes.first],
                      (int32_t)(shape_size_from(shape, axes.first + 1) / shape_size_from(shape, axes.second)),
                      (int32_t)shape->dims[axes.second], (int32_t)shape_size_from(shape, axes.second + 1)};
    return program_transpose(call->program, call->inputs[0], swap, shape_last(&call->shape));
}

const layer_type transpose_layer = {"transpose",
                                    ROLE_LAYER,
                                    1,
                                    1,
                                    .fields = fields,
                                    .config_size = sizeof(transpose_config),
                                    .has_derivative = true,
                                    .infer = infer,
                                    .lower = lower};

wick_node wick_transpose(wick_graph *graph, wick_node x, int first, int second) {
    return graph_add(graph, &transpose_layer, &(transpose_config){first, second}, &x, 1, NULL);
}
