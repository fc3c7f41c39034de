#include "layers/layers.h"

typedef struct {
    double rate;
} dropout_config;

static const field fields[] = {{FIELD(dropout_config, rate, FIELD_NUMBER), 0, 1, .fallback = 0.5}, {0}};

static value_id lower(const layer_call *call) {
    op drop = {OP_DROPOUT, .in = {call->inputs[0]}};
    set_dropout(call, &drop, ((const dropout_config *)call->query.config)->rate);
    if (drop.scalar[0] == 0) return drop.in[0];
    drop.out[0] = new_output(call);
    return program_emit(call->program, drop);
}

const layer_type dropout_layer = {"dropout",
                                  ROLE_LAYER,
                                  1,
                                  1,
                                  .fields = fields,
                                  .config_size = sizeof(dropout_config),
                                  .has_derivative = true,
                                  .infer = infer_same_shape,
                                  .lower = lower};

wick_node wick_dropout(wick_graph *graph, wick_node x, double rate) {
    return graph_add(graph, &dropout_layer, &(dropout_config){rate}, &x, 1, NULL);
}
