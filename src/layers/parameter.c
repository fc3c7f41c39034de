/* Nodes that have no batch: free parameters and constants. */
#include "layers/layers.h"

#include <float.h>
#include <inttypes.h>

typedef struct {
    wick_shape shape;
    wick_init init;
    bool frozen;
    number_list values;
} tensor_config;

static const field parameter_fields[] = {{FIELD(tensor_config, shape, FIELD_SHAPE), .required = true},
                                         {FIELD(tensor_config, init, FIELD_INIT)},
                                         {FIELD(tensor_config, frozen, FIELD_FLAG)},
                                         {0}};
static const field constant_fields[] = {
    {FIELD(tensor_config, shape, FIELD_SHAPE), .required = true},
    {FIELD(tensor_config, values, FIELD_NUMBERS), -FLT_MAX, FLT_MAX, .required = true},
    {0}};

static wick_status infer(const layer_query *query, wick_shape *output) {
    const tensor_config *config = query->config;
    *output = config->shape;
    if (!output->rank || shape_size(output) == WICK_VARIABLE)
        return REFUSE("its shape, %s, must be fixed and have a dimension", SHAPE_TEXT(*output));
    if (query->type == &parameter_layer || config->values.count == shape_size(output)) return WICK_OK;
    return REFUSE("it has %" PRId64 " values for the shape %s", config->values.count, SHAPE_TEXT(*output));
}

/* Any of them may become a side of a product, and so is packed. */
static int declare(const layer_query *query, parameter *parameters) {
    const tensor_config *config = query->config;
    bool is_constant = query->type == &constant_layer;
    parameters[0] = (parameter){is_constant ? "value" : "weight",
                                config->shape,
                                config->init.kind ? config->init : wick_init_constant(0),
                                config->values.items,
                                shape_last(&config->shape),
                                matrix_rows(&config->shape, 1),
                                .trainable = !is_constant && !config->frozen,
                                .packed = true};
    return 1;
}

/* Other layers expect their inputs in the arena. */
static value_id lower(const layer_call *call) { return program_map(call->program, FN_COPY, call->parameters[0], 0); }

const layer_type parameter_layer = {
    "parameter",        ROLE_LAYER,    .fields = parameter_fields, .config_size = sizeof(tensor_config), .infer = infer,
    .declare = declare, .lower = lower};
const layer_type constant_layer = {
    "constant",         ROLE_LAYER,    .fields = constant_fields, .config_size = sizeof(tensor_config), .infer = infer,
    .declare = declare, .lower = lower};

wick_node wick_parameter(wick_graph *graph, const char *name, wick_shape shape, wick_init init) {
    return graph_add(graph, &parameter_layer, &(tensor_config){shape, init}, NULL, 0, name);
}

wick_node wick_constant(wick_graph *graph, wick_shape shape, const double *values) {
    int64_t count = shape_check(&shape) ? 0 : shape_size(&shape);
    return graph_add(graph, &constant_layer, &(tensor_config){shape, .values = {count, values}}, NULL, 0, NULL);
}
