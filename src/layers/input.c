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

typedef struct {
    int64_t context;
} tokens_config;

static const field tokens_fields[] = {{FIELD(tokens_config, context, FIELD_INTEGER), 1, MAX_CONTEXT, .required = true},
                                      {0}};

static wick_status infer_tokens(const layer_query *query, wick_shape *output) {
    (void)query;
    *output = WICK_SHAPE(WICK_VARIABLE);
    return WICK_OK;
}

const layer_type tokens_layer = {"tokens", ROLE_LABELS, .fields = tokens_fields, .config_size = sizeof(tokens_config),
                                 .infer = infer_tokens};

int64_t node_context(const node *n) {
    return n->type == &tokens_layer ? ((const tokens_config *)n->config)->context : 0;
}

int64_t graph_context(const wick_graph *graph) {
    int64_t least = 0;
    FOR_EACH (input, graph->inputs) {
        int64_t own = node_context(node_at(graph, *input));
        if (own && (!least || own < least)) least = own;
    }
    return least;
}

wick_node wick_tokens(wick_graph *graph, const char *name, int64_t context) {
    return graph_add(graph, &tokens_layer, &(tokens_config){context}, NULL, 0, name);
}

wick_node wick_input(wick_graph *graph, const char *name, wick_shape shape) {
    return graph_add(graph, &input_layer, &(input_config){shape}, NULL, 0, name);
}

wick_node wick_labels(wick_graph *graph, const char *name) {
    return graph_add(graph, &labels_layer, NULL, NULL, 0, name);
}
