#include "layers/layers.h"

#include <float.h>

typedef struct {
    double scale, shift;
} scale_config;

static const field fields[] = {{FIELD(scale_config, scale, FIELD_NUMBER), -FLT_MAX, FLT_MAX, .fallback = 1},
                               {FIELD(scale_config, shift, FIELD_NUMBER), -FLT_MAX, FLT_MAX},
                               {0}};

static value_id lower(const layer_call *call) {
    const scale_config *config = call->query.config;
    return program_affine(call->program, call->inputs[0], config->scale, config->shift);
}

const layer_type scale_layer = {"scale",
                                ROLE_LAYER,
                                1,
                                1,
                                .fields = fields,
                                .config_size = sizeof(scale_config),
                                .has_derivative = true,
                                .infer = infer_same_shape,
                                .lower = lower};

wick_node wick_scale(wick_graph *graph, wick_node x, double scale, double shift) {
    return graph_add(graph, &scale_layer, &(scale_config){scale, shift}, &x, 1, NULL);
}
