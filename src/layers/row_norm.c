/* Layer norm and RMS norm. */
#include "core/options.h"
#include "layers/layers.h"

#include <float.h>

typedef struct {
    bool affine, bias, frozen;
    double epsilon;
} row_norm_config;

#define EPSILON 1e-5

/* RMS norm has all but the first. */
static const field fields[] = {{FIELD(row_norm_config, bias, FIELD_FLAG), .fallback = true},
                               {FIELD(row_norm_config, affine, FIELD_FLAG), .fallback = true},
                               {FIELD(row_norm_config, frozen, FIELD_FLAG)},
                               {FIELD(row_norm_config, epsilon, FIELD_NUMBER), FLT_MIN, FLT_MAX, .fallback = EPSILON},
                               {0}};

static wick_status infer(const layer_query *query, wick_shape *output) {
    *output = query->inputs[0];
    return check_fixed_width(output);
}

static int declare(const layer_query *query, parameter *parameters) {
    const row_norm_config *config = query->config;
    wick_shape shape = WICK_SHAPE(shape_last(query->inputs));
    parameters[0] = (parameter){"weight", shape, wick_init_constant(1), .trainable = !config->frozen};
    parameters[1] = (parameter){"bias", shape, wick_init_constant(0), .trainable = !config->frozen};
    return config->affine ? 1 + config->bias : 0;
}

static value_id lower(const layer_call *call) {
    program *p = call->program;
    value_id y = new_output(call), statistics = program_exact_value(p, value_of(p, y)->rows, 2);
    return program_emit(p, (op){OP_ROW_NORM,
                                {call->inputs[0], 0, call->parameters[0], call->parameters[1]},
                                {y, statistics},
                                call->query.type->variant,
                                .scalar = {((const row_norm_config *)call->query.config)->epsilon}});
}

const layer_type layernorm_layer = {"layernorm",
                                    ROLE_LAYER,
                                    1,
                                    1,
                                    .fields = fields,
                                    .config_size = sizeof(row_norm_config),
                                    .variant = true,
                                    .infer = infer,
                                    .declare = declare,
                                    .lower = lower};
const layer_type rmsnorm_layer = {"rmsnorm",
                                  ROLE_LAYER,
                                  1,
                                  1,
                                  .fields = fields + 1,
                                  .config_size = sizeof(row_norm_config),
                                  .infer = infer,
                                  .declare = declare,
                                  .lower = lower};

static wick_node add_row_norm(wick_graph *graph, const layer_type *type, wick_node x,
                              const wick_row_norm_options *options, size_t size) {
    wick_row_norm_options o;
    graph_note(graph, IMPORT(o, options, size));
    row_norm_config config = {!o.no_affine, type == &layernorm_layer && !o.no_bias, o.frozen,
                              o.epsilon != 0 ? o.epsilon : EPSILON};
    return graph_add(graph, type, &config, &x, 1, o.name);
}

wick_node wick_layernorm_sized(wick_graph *graph, wick_node x, const wick_row_norm_options *options, size_t size) {
    return add_row_norm(graph, &layernorm_layer, x, options, size);
}

wick_node wick_rmsnorm_sized(wick_graph *graph, wick_node x, const wick_row_norm_options *options, size_t size) {
    return add_row_norm(graph, &rmsnorm_layer, x, options, size);
}
