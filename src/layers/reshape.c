#include "layers/layers.h"

typedef struct {
    wick_shape shape;
} reshape_config;

static const field fields[] = {{FIELD(reshape_config, shape, FIELD_SHAPE), .required = true}, {0}};

static wick_status infer_flatten(const layer_query *query, wick_shape *output) {
    *output = WICK_SHAPE(shape_size(&query->inputs[0]));
    return WICK_OK;
}

static wick_status infer_reshape(const layer_query *query, wick_shape *output) {
    const wick_shape *wanted = &((const reshape_config *)query->config)->shape;
    wick_shape fixed = *output = *wanted;
    int open = -1;
    for (int i = 0; i < wanted->rank; i++) {
        if (wanted->dims[i] != WICK_VARIABLE) continue;
        if (open >= 0) return REFUSE("only one dimension of %s can be left open", SHAPE_TEXT(*wanted));
        fixed.dims[open = i] = 1;
    }
    int64_t size = shape_size(&query->inputs[0]);
    if (size == WICK_VARIABLE) return WICK_OK;
    if (open >= 0) output->dims[open] = size / shape_size(&fixed);
    if (shape_size(output) == size) return WICK_OK;
    return REFUSE("%s cannot be reshaped to %s", SHAPE_TEXT(query->inputs[0]), SHAPE_TEXT(*wanted));
}

static value_id lower(const layer_call *call) { return as_output(call, call->inputs[0]); }

const layer_type flatten_layer = {"flatten",     ROLE_LAYER, 1, 1, .has_derivative = true, .infer = infer_flatten,
                                  .lower = lower};
const layer_type reshape_layer = {"reshape",
                                  ROLE_LAYER,
                                  1,
                                  1,
                                  .fields = fields,
                                  .config_size = sizeof(reshape_config),
                                  .has_derivative = true,
                                  .infer = infer_reshape,
                                  .lower = lower};

wick_node wick_flatten(wick_graph *graph, wick_node x) { return graph_add(graph, &flatten_layer, NULL, &x, 1, NULL); }

wick_node wick_reshape(wick_graph *graph, wick_node x, wick_shape shape) {
    return graph_add(graph, &reshape_layer, &(reshape_config){shape}, &x, 1, NULL);
}
