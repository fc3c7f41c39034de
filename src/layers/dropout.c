#include "layers/layers.h"

typedef struct {
    double rate;
} dropout_config;

static const field fields[] = {{FIELD(dropout_config, rate, FIELD_NUMBER), 0, 1, .fallback = 0.5}, {0}};

static value_id lower(const layer_call *call) {
    double rate = ((const dropout_config *)call->query.config)->rate;
    value_id x = call->inputs[0];
    if (!call->query.training || rate == 0) return x;
    return program_emit(call->program, (op){OP_DROPOUT,
                                            {x},
                                            {program_value_like(call->program, x)},
                                            .index = call->node,
                                            .scalar = {rate, rate < 1 ? 1 / (1 - rate) : 0}});
}

const layer_type dropout_layer = {
    "dropout",     ROLE_LAYER, 1, 1, .fields = fields, .config_size = sizeof(dropout_config), .infer = infer_same_shape,
    .lower = lower};

wick_node wick_dropout(wick_graph *graph, wick_node x, double rate) {
    return graph_add(graph, &dropout_layer, &(dropout_config){rate}, &x, 1, NULL);
}
