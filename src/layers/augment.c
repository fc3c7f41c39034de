/* Random crops and flips. */
#include "layers/window.h"

typedef struct {
    window_config window;
} augment_config;

static const field fields[] = {WINDOW_FIELD(augment_config, "padding", padding, 0, .required = true), {0}};

static wick_status infer(const layer_query *query, wick_shape *output) {
    *output = query->inputs[0];
    return check_image(output, 0);
}

static value_id lower(const layer_call *call) {
    if (!call->query.training) return call->inputs[0];
    const window_config *config = call->query.config;
    op shift = {OP_SHIFT,           {call->inputs[0]},
                {new_output(call)}, call->query.type->variant,
                call->node,         .window = checked_window(&(window_config){.kernel = {1, 1}}, &call->shape, false)};
    for (int i = 3 - (int)call->shape.rank; i < 2; i++) shift.window.axis[i].padding = (int32_t)config->padding[i];
    return program_emit(call->program, shift);
}

const layer_type random_crop_layer = {
    "random_crop",  ROLE_LAYER,    1, 1, .fields = fields, .config_size = sizeof(augment_config),
    .infer = infer, .lower = lower};
const layer_type random_flip_layer = {
    "random_flip",  ROLE_LAYER,    1, 1, .config_size = sizeof(augment_config), .variant = true,
    .infer = infer, .lower = lower};

wick_node wick_random_crop(wick_graph *graph, wick_node x, int64_t padding) {
    return graph_add(graph, &random_crop_layer, &(augment_config){{.padding = {padding, padding}}}, &x, 1, NULL);
}

wick_node wick_random_flip(wick_graph *graph, wick_node x) {
    return graph_add(graph, &random_flip_layer, &(augment_config){0}, &x, 1, NULL);
}
