/* Inputs have no ops of their own: lowering loads each where it is first read. */
#include "layers/layers.h"

typedef struct {
    wick_shape shape;
} input_config;

static const field fields[] = {{FIELD(input_config, shape, FIELD_SHAPE), .required = true}, {0}};

static wick_status infer(const layer_query *query, wick_shape *output) {
    *output = query->type->fields ? ((const input_config *)query->config)->shape : (wick_shape){0};
    return WICK_OK;
}

const layer_type input_layer = {"input", ROLE_INPUT, .fields = fields, .config_size = sizeof(input_config),
                                .infer = infer};
const layer_type labels_layer = {"labels", ROLE_LABELS, .infer = infer};

wick_node wick_input(wick_graph *graph, const char *name, wick_shape shape) {
    return graph_add(graph, &input_layer, &(input_config){shape}, NULL, 0, name);
}

wick_node wick_labels(wick_graph *graph, const char *name) {
    return graph_add(graph, &labels_layer, NULL, NULL, 0, name);
}
