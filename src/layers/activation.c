#include "layers/layers.h"

#include <float.h>

typedef struct {
    double slope;
    int approximate;
} activation_config;

static const field leaky_fields[] = {{FIELD(activation_config, slope, FIELD_NUMBER), 0, FLT_MAX, .fallback = 0.01},
                                     {0}};
static const char *const approximations[] = {"none", "tanh", NULL};
static const field gelu_fields[] = {{FIELD(activation_config, approximate, FIELD_CHOICE), .choices = approximations},
                                    {0}};

static value_id lower(const layer_call *call) {
    const activation_config *config = call->query.config;
    function f = config->approximate ? FN_GELU_TANH : (function)call->query.type->variant;
    return program_map_with(call->program, f, call->inputs[0], 0, config->slope, 0);
}

#define ACTIVATION_LAYER(name, function, table, kink)                          \
    const layer_type name##_layer = {#name,                                    \
                                     ROLE_LAYER,                               \
                                     1,                                        \
                                     1,                                        \
                                     .fields = (table),                        \
                                     .config_size = sizeof(activation_config), \
                                     .variant = (function),                    \
                                     .has_a_kink = (kink),                     \
                                     .infer = infer_same_shape,                \
                                     .lower = lower}

ACTIVATION_LAYER(relu, FN_RELU, NULL, true);
ACTIVATION_LAYER(leaky_relu, FN_LEAKY_RELU, leaky_fields, true);
ACTIVATION_LAYER(sigmoid, FN_SIGMOID, NULL, false);
ACTIVATION_LAYER(tanh, FN_TANH, NULL, false);
ACTIVATION_LAYER(swish, FN_SWISH, NULL, false);
ACTIVATION_LAYER(gelu, FN_GELU, gelu_fields, false);

static wick_node add(wick_graph *graph, const layer_type *type, wick_node x, double slope, int approximate) {
    return graph_add(graph, type, &(activation_config){slope, approximate}, &x, 1, NULL);
}

wick_node wick_relu(wick_graph *graph, wick_node x) { return add(graph, &relu_layer, x, 0, 0); }
wick_node wick_leaky_relu(wick_graph *graph, wick_node x, double slope) {
    return add(graph, &leaky_relu_layer, x, slope, 0);
}
wick_node wick_sigmoid(wick_graph *graph, wick_node x) { return add(graph, &sigmoid_layer, x, 0, 0); }
wick_node wick_tanh(wick_graph *graph, wick_node x) { return add(graph, &tanh_layer, x, 0, 0); }
wick_node wick_swish(wick_graph *graph, wick_node x) { return add(graph, &swish_layer, x, 0, 0); }
wick_node wick_gelu(wick_graph *graph, wick_node x) { return add(graph, &gelu_layer, x, 0, 0); }
wick_node wick_gelu_tanh(wick_graph *graph, wick_node x) { return add(graph, &gelu_layer, x, 0, 1); }
