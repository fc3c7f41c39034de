#include "layers/layers.h"

#include <float.h>
#include <inttypes.h>

typedef struct {
    number_list mean, std;
} standardize_config;

static const field fields[] = {{FIELD(standardize_config, mean, FIELD_NUMBERS), -FLT_MAX, FLT_MAX, .required = true},
                               {FIELD(standardize_config, std, FIELD_NUMBERS), FLT_MIN, FLT_MAX, .required = true},
                               {0}};

static wick_status infer(const layer_query *query, wick_shape *output) {
    const standardize_config *config = query->config;
    *output = query->inputs[0];
    if (config->mean.count == shape_last(output) && config->std.count == shape_last(output)) return WICK_OK;
    return REFUSE("it has %" PRId64 " means and %" PRId64 " deviations for the last axis of %s", config->mean.count,
                  config->std.count, SHAPE_TEXT(*output));
}

static int declare(const layer_query *query, parameter *parameters) {
    const standardize_config *config = query->config;
    parameters[0] = (parameter){"mean", WICK_SHAPE(config->mean.count), .values = config->mean.items};
    parameters[1] = (parameter){"std", WICK_SHAPE(config->std.count), .values = config->std.items};
    return 2;
}

static value_id lower(const layer_call *call) {
    value_id centred = program_map(call->program, FN_SUBTRACT, call->inputs[0], call->parameters[0]);
    return program_map(call->program, FN_DIVIDE, centred, call->parameters[1]);
}

const layer_type standardize_layer = {"standardize",
                                      ROLE_LAYER,
                                      1,
                                      1,
                                      .fields = fields,
                                      .config_size = sizeof(standardize_config),
                                      .has_derivative = true,
                                      .infer = infer,
                                      .declare = declare,
                                      .lower = lower};

wick_node wick_standardize(wick_graph *graph, wick_node x, const double *mean, const double *std, int64_t count) {
    return graph_add(graph, &standardize_layer, &(standardize_config){{count, mean}, {count, std}}, &x, 1, NULL);
}
