/* Functions of one operand, element by element. */
#include "layers/layers.h"

#include <float.h>
#include <math.h>

typedef struct {
    double scalar[2];
    int approximate;
} activation_config;

#define SCALAR_FIELD(key, index, least, otherwise) \
    { key, FIELD_NUMBER, offsetof(activation_config, scalar[index]), least, FLT_MAX, otherwise }

static const field leaky_fields[] = {SCALAR_FIELD("slope", 0, 0, 0.01), {0}};
static const field elu_fields[] = {SCALAR_FIELD("alpha", 0, 0, 1), {0}};
static const field sine_fields[] = {SCALAR_FIELD("frequency", 0, -FLT_MAX, 1), {0}};
static const field clamp_fields[] = {
    SCALAR_FIELD("low", 0, -FLT_MAX, -FLT_MAX), SCALAR_FIELD("high", 1, -FLT_MAX, FLT_MAX), {0}};
static const char *const approximations[] = {"none", "tanh", NULL};
static const field gelu_fields[] = {{FIELD(activation_config, approximate, FIELD_CHOICE), .choices = approximations},
                                    {0}};

static wick_status infer(const layer_query *query, wick_shape *output) {
    const double *scalar = ((const activation_config *)query->config)->scalar;
    if (query->type == &clamp_layer && scalar[0] > scalar[1])
        return REFUSE("low, %g, is above high, %g", scalar[0], scalar[1]);
    return infer_same_shape(query, output);
}

/* JSON has no Inf, so the largest float stands for a clamp's open end. */
static double open_ended(double bound) { return fabs(bound) == FLT_MAX ? bound * INFINITY : bound; }

static value_id lower(const layer_call *call) {
    activation_config config = *(const activation_config *)call->query.config;
    function f = config.approximate ? FN_GELU_TANH : (function)call->query.type->variant;
    value_id x = call->inputs[0];
    if (f == FN_SINE) config.scalar[0] /= M_PI;
    for (int i = 0; f == FN_CLAMP && i < 2; i++) config.scalar[i] = open_ended(config.scalar[i]);
    /* A high frequency would magnify the rounding of an angle. */
    if (f == FN_SINE) program_keep_exact(call->program, x);
    return program_map_with(call->program, f, x, f == FN_MULTIPLY ? x : 0, config.scalar[0], config.scalar[1]);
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
                                     .has_derivative = true,                   \
                                     .infer = infer,                           \
                                     .lower = lower}

static wick_node add(wick_graph *graph, const layer_type *type, wick_node x, activation_config config) {
    return graph_add(graph, type, &config, &x, 1, NULL);
}

/* One without settings, with its call. */
#define PLAIN_LAYER(name, function, kink)                            \
    ACTIVATION_LAYER(name, function, NULL, kink);                    \
    wick_node wick_##name(wick_graph *graph, wick_node x) {          \
        return add(graph, &name##_layer, x, (activation_config){0}); \
    }

PLAIN_LAYER(relu, FN_RELU, true)
PLAIN_LAYER(sigmoid, FN_SIGMOID, false)
PLAIN_LAYER(tanh, FN_TANH, false)
PLAIN_LAYER(swish, FN_SWISH, false)
PLAIN_LAYER(softplus, FN_SOFTPLUS, false)
PLAIN_LAYER(square, FN_MULTIPLY, false)
PLAIN_LAYER(sqrt, FN_SQRT, false)
PLAIN_LAYER(exp, FN_EXP, false)
PLAIN_LAYER(log, FN_LOG, false)
PLAIN_LAYER(abs, FN_ABS, true)
PLAIN_LAYER(stop_gradient, FN_DETACH, false)

ACTIVATION_LAYER(leaky_relu, FN_LEAKY_RELU, leaky_fields, true);
ACTIVATION_LAYER(gelu, FN_GELU, gelu_fields, false);
ACTIVATION_LAYER(elu, FN_ELU, elu_fields, true);
ACTIVATION_LAYER(sine, FN_SINE, sine_fields, false);
ACTIVATION_LAYER(clamp, FN_CLAMP, clamp_fields, true);

wick_node wick_leaky_relu(wick_graph *graph, wick_node x, double slope) {
    return add(graph, &leaky_relu_layer, x, (activation_config){{slope}});
}

wick_node wick_gelu(wick_graph *graph, wick_node x) { return add(graph, &gelu_layer, x, (activation_config){0}); }

wick_node wick_gelu_tanh(wick_graph *graph, wick_node x) {
    return add(graph, &gelu_layer, x, (activation_config){.approximate = 1});
}

wick_node wick_elu(wick_graph *graph, wick_node x, double alpha) {
    return add(graph, &elu_layer, x, (activation_config){{alpha}});
}

wick_node wick_sine(wick_graph *graph, wick_node x, double frequency) {
    return add(graph, &sine_layer, x, (activation_config){{frequency}});
}

wick_node wick_clamp(wick_graph *graph, wick_node x, double low, double high) {
    return add(graph, &clamp_layer, x,
               (activation_config){{low == -INFINITY ? -FLT_MAX : low, high == INFINITY ? FLT_MAX : high}});
}
