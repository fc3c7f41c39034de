#include "layers/axes.h"

typedef struct {
    int64_t axis;
} reduce_config;

static const field fields[] = {AXIS_FIELD(reduce_config, axis, -1), {0}};

static wick_status infer(const layer_query *query, wick_shape *output) {
    int64_t axis = ((const reduce_config *)query->config)->axis;
    *output = query->inputs[0];
    TRY(check_axis(output, axis));
    output->dims[from_start(axis, output->rank)] = 1;
    return WICK_OK;
}

/* A maximum has to stay exact, since its gradient finds its place by comparing. */
static value_id lower(const layer_call *call) {
    program *p = call->program;
    axis_form axis = axis_form_of(&call->query.inputs[0], ((const reduce_config *)call->query.config)->axis, 1);
    value_id result = program_along(p, call->inputs[0], (along_kind)call->query.type->variant, axis);
    if (call->query.type == &max_layer) return program_keep_exact(p, result);
    return call->query.type == &mean_layer ? program_affine(p, result, 1.0 / axis.from, 0) : result;
}

#define REDUCE_LAYER(name, kind)                                                     \
    const layer_type name##_layer = {#name,                                          \
                                     ROLE_LAYER,                                     \
                                     1,                                              \
                                     1,                                              \
                                     .fields = fields,                               \
                                     .config_size = sizeof(reduce_config),           \
                                     .variant = (kind),                              \
                                     .has_a_kink = (kind) == ALONG_MAX,              \
                                     .has_derivative = true,                         \
                                     .infer = infer,                                 \
                                     .lower = lower};                                \
    wick_node wick_##name(wick_graph *graph, wick_node x, int axis) {                \
        return graph_add(graph, &name##_layer, &(reduce_config){axis}, &x, 1, NULL); \
    }

REDUCE_LAYER(sum, ALONG_SUM)
REDUCE_LAYER(mean, ALONG_SUM)
REDUCE_LAYER(max, ALONG_MAX)
