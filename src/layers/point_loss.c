/* Losses that compare a prediction with a target value by value. */
#include "core/options.h"
#include "layers/losses.h"

#include <float.h>

typedef struct {
    double delta;
} point_config;

static const field huber_fields[] = {{FIELD(point_config, delta, FIELD_NUMBER), FLT_MIN, FLT_MAX, .fallback = 1}, {0}};

static value_id lower(const layer_call *call) {
    value_id losses = program_keep_exact(call->program, new_output(call));
    program_emit(call->program, (op){OP_POINT_LOSS,
                                     {call->inputs[0], call->inputs[1]},
                                     {0, losses},
                                     call->query.type->variant,
                                     call->node,
                                     .scalar = {0, ((const point_config *)call->query.config)->delta}});
    return call->query.input_count > SAMPLE_WEIGHTS ? as_loss(call, weigh_samples(call, losses), 0) : losses;
}

static wick_node add(wick_graph *graph, const layer_type *type, wick_node prediction, wick_node target,
                     const wick_loss_options *options, size_t size) {
    wick_loss_options chosen;
    graph_note(graph, IMPORT(chosen, options, size));
    if (chosen.ignores) graph_note(graph, REFUSE("only cross-entropy has a label to ignore"));
    if (chosen.smoothing != 0 || chosen.class_weights.id)
        graph_note(graph, REFUSE("only cross-entropy has smoothing and class weights"));
    if (chosen.delta != 0 && type != &huber_layer) graph_note(graph, REFUSE("only the Huber loss has a delta"));
    return graph_add(graph, type, &(point_config){chosen.delta != 0 ? chosen.delta : 1},
                     (wick_node[]){prediction, target, chosen.sample_weights}, chosen.sample_weights.id ? 3 : 2,
                     chosen.name);
}

#define POINT_LOSS_LAYER(name, kind, table)                                                  \
    const layer_type name##_layer = {#name,                                                  \
                                     ROLE_LOSS,                                              \
                                     2,                                                      \
                                     3,                                                      \
                                     .fields = (table),                                      \
                                     .config_size = sizeof(point_config),                    \
                                     .variant = (kind),                                      \
                                     .has_a_kink = (kind) == LOSS_ABSOLUTE_ERROR,            \
                                     .infer = infer_compared,                                \
                                     .lower = lower};                                        \
    wick_node wick_##name##_sized(wick_graph *graph, wick_node prediction, wick_node target, \
                                  const wick_loss_options *options, size_t size) {           \
        return add(graph, &name##_layer, prediction, target, options, size);                 \
    }

POINT_LOSS_LAYER(mse, LOSS_SQUARED_ERROR, NULL)
POINT_LOSS_LAYER(l1, LOSS_ABSOLUTE_ERROR, NULL)
POINT_LOSS_LAYER(huber, LOSS_HUBER, huber_fields)
POINT_LOSS_LAYER(binary_cross_entropy, LOSS_BINARY, NULL)
