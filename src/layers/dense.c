#include "core/options.h"
#include "layers/weights.h"

typedef struct {
    int64_t units;
    weights_config weights;
} dense_config;

static const field fields[] = {
    {FIELD(dense_config, units, FIELD_INTEGER), 1, MAX_DIMENSION, .required = true}, WEIGHTS_FIELDS(dense_config), {0}};

static wick_status infer(const layer_query *query, wick_shape *output) {
    *output = query->inputs[0];
    TRY(check_fixed_width(output));
    output->rank = larger(output->rank, 1);
    output->dims[output->rank - 1] = ((const dense_config *)query->config)->units;
    return WICK_OK;
}

static int declare(const layer_query *query, parameter *parameters) {
    const dense_config *config = query->config;
    int64_t inputs = shape_last(&query->inputs[0]), units = config->units;
    return declare_weights(&config->weights, WICK_SHAPE(units, inputs), units, inputs, units, parameters);
}

static value_id lower(const layer_call *call) {
    value_id y = new_output(call);
    return program_emit(
        call->program,
        (op){OP_PRODUCT, {call->inputs[0], call->parameters[0], call->parameters[1]}, {y}, .transposed = true});
}

const layer_type dense_layer = {"dense",
                                ROLE_LAYER,
                                1,
                                1,
                                .fields = fields,
                                .config_size = sizeof(dense_config),
                                .has_derivative = true,
                                .infer = infer,
                                .declare = declare,
                                .lower = lower};

wick_node wick_tied_output(wick_graph *graph, wick_node x, wick_node embedding) {
    if (!graph_has_node(graph, embedding)) return (wick_node){0};
    const node *owner = node_at(graph, embedding.id - 1);
    if (owner->type != &embedding_layer)
        graph_note(graph, REFUSE("wick_tied_output: '%s' is no embedding", owner->name));
    if (graph->status) return (wick_node){0};
    return graph_add_sharing(graph, &dense_layer, &(dense_config){node_label_limit(graph, owner)}, &x, 1, NULL,
                             (sharing){embedding});
}

wick_node wick_dense_sized(wick_graph *graph, wick_node x, int64_t units, const wick_dense_options *options,
                           size_t size) {
    wick_dense_options chosen;
    graph_note(graph, IMPORT(chosen, options, size));
    return graph_add(graph, &dense_layer, &(dense_config){units, WEIGHTS_FROM(chosen)}, &x, 1, chosen.name);
}
