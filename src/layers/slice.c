#include "layers/axes.h"

#include <inttypes.h>

typedef struct {
    int64_t axis, first, count;
} slice_config;

static const field fields[] = {AXIS_FIELD(slice_config, axis, -1),
                               {FIELD(slice_config, first, FIELD_INTEGER), -MAX_DIMENSION, MAX_DIMENSION},
                               {FIELD(slice_config, count, FIELD_INTEGER), 1, MAX_DIMENSION, .required = true},
                               {0}};

static wick_status infer(const layer_query *query, wick_shape *output) {
    const slice_config *config = query->config;
    *output = query->inputs[0];
    TRY(check_axis(output, config->axis));
    int64_t *length = &output->dims[from_start(config->axis, output->rank)], first = from_start(config->first, *length);
    if (*length != WICK_VARIABLE && (first < 0 || first + config->count > *length))
        return REFUSE("%" PRId64 " places from %" PRId64 " on do not fit axis %" PRId64 " of %s", config->count,
                      config->first, config->axis, SHAPE_TEXT(*output));
    *length = config->count;
    return WICK_OK;
}

static value_id lower(const layer_call *call) {
    const slice_config *config = call->query.config;
    axis_form axis = axis_form_of(&call->query.inputs[0], config->axis, config->count);
    axis.first = (int32_t)from_start(config->first, axis.from);
    return program_along(call->program, call->inputs[0], ALONG_SLICE, axis);
}

const layer_type slice_layer = {
    "slice",        ROLE_LAYER,    1, 1, .fields = fields, .config_size = sizeof(slice_config), .has_derivative = true,
    .infer = infer, .lower = lower};

wick_node wick_slice(wick_graph *graph, wick_node x, int axis, int64_t first, int64_t count) {
    return graph_add(graph, &slice_layer, &(slice_config){axis, first, count}, &x, 1, NULL);
}
