/* Pooling, and upsampling, which is a sum over windows run the other way. */
#include "core/options.h"
#include "layers/window.h"

#include <inttypes.h>

typedef struct {
    window_config window;
} pool_config;

static const field fields[] = {WINDOW_FIELD(pool_config, "size", kernel, 1, .required = true),
                               WINDOW_FIELD(pool_config, "stride", stride, 0, .fallback = 0),
                               WINDOW_FIELD(pool_config, "padding", padding, WICK_SAME, .fallback = 0),
                               {0}};
static const field upsample_fields[] = {WINDOW_FIELD(pool_config, "scale", kernel, 1, .fallback = 2), {0}};

enum { AVERAGE, MAXIMUM, UPSAMPLE };
/* A place in a window is kept as a real number, which must hold it exactly. */
enum { MAX_NARROW_PLACES = 256, MAX_PLACES = 1 << 24 };

static wick_status infer(const layer_query *query, wick_shape *output) {
    const window_config *config = query->config;
    window w;
    TRY(check_image(query->inputs, 0));
    for (int i = 0; i < 2; i++)
        if (config->padding[i] > config->kernel[i] / 2)
            return REFUSE("its padding, %" PRId64 ", is more than half of its window, %" PRId64, config->padding[i],
                          config->kernel[i]);
    if (config->kernel[0] * config->kernel[1] > MAX_PLACES)
        return REFUSE("its window has more than %d places", MAX_PLACES);
    return window_over(config, query->inputs, query->type->variant == UPSAMPLE, &w, output);
}

static value_id emit_max(const layer_call *call, value_id x, window w) {
    program *p = call->program;
    value_id y = new_output(call), places = new_output(call);
    if (places) value_of(p, places)->type_is_fixed = window_taps(&w) > MAX_NARROW_PLACES;
    return program_emit(p, (op){OP_POOL, {x}, {y, places}, POOL_MAX, .scalar = {1}, .window = w});
}

static value_id lower(const layer_call *call) {
    program *p = call->program;
    int variant = call->query.type->variant;
    window w = checked_window(call->query.config, call->query.inputs, variant == UPSAMPLE);
    if (variant != MAXIMUM)
        return program_emit(p, (op){OP_POOL,
                                    {call->inputs[0]},
                                    {new_output(call)},
                                    POOL_SUM,
                                    .transposed = variant == UPSAMPLE,
                                    .scalar = {variant == UPSAMPLE ? 1 : 1 / (double)window_taps(&w)},
                                    .window = w});
    /* A ReLU gives the same after the maximum as before it, where it has more values to go through and to keep. */
    const op *source = program_producer(p, call->inputs[0]);
    if (source && source->kind == OP_MAP && source->variant == FN_RELU)
        return program_map(p, FN_RELU, emit_max(call, source->in[0], w), 0);
    return emit_max(call, call->inputs[0], w);
}

static wick_status infer_global(const layer_query *query, wick_shape *output) {
    *output = WICK_SHAPE(shape_last(query->inputs));
    if (query->input_count > 1 && query->inputs[1].rank)
        return REFUSE("its second input must be labels: one length for each sample");
    return check_image(query->inputs, query->input_count > 1);
}

static value_id lower_global(const layer_call *call) {
    window_config whole = {.kernel = {image_extent(call->query.inputs, 0), image_extent(call->query.inputs, 1)}};
    window w = checked_window(&whole, call->query.inputs, false);
    op sum = {OP_POOL,    {call->inputs[0]}, {new_output(call)}, POOL_SUM, .scalar = {1 / (double)window_taps(&w)},
              .window = w};
    if (call->query.input_count > 1) {
        op mask = {OP_MASK,
                   {sum.in[0], call->inputs[1]},
                   {program_value_like(call->program, sum.in[0])},
                   .index = call->node,
                   .scalar = {(double)window_taps(&w)}};
        sum.in[0] = program_emit(call->program, mask);
        sum.scalar[0] = 1;
    }
    return program_emit(call->program, sum);
}

#define POOL_LAYER(name, kind, table)                                    \
    const layer_type name##_layer = {#name,                              \
                                     ROLE_LAYER,                         \
                                     1,                                  \
                                     1,                                  \
                                     .fields = (table),                  \
                                     .config_size = sizeof(pool_config), \
                                     .variant = (kind),                  \
                                     .has_a_kink = (kind) == MAXIMUM,    \
                                     .infer = infer,                     \
                                     .lower = lower}

POOL_LAYER(maxpool, MAXIMUM, fields);
POOL_LAYER(avgpool, AVERAGE, fields);
POOL_LAYER(upsample, UPSAMPLE, upsample_fields);
const layer_type global_avgpool_layer = {"global_avgpool",      ROLE_LAYER,           1, 2, .takes_lengths = true,
                                         .infer = infer_global, .lower = lower_global};

static wick_node add_pool(wick_graph *graph, const layer_type *type, wick_node x, int64_t window_size,
                          const wick_pool_options *options, size_t size) {
    wick_pool_options o;
    graph_note(graph, IMPORT(o, options, size));
    if (o.width && (o.width->dilation > 1 || o.width->output_padding))
        graph_note(graph, REFUSE("pooling has no dilation or output padding"));
    return graph_add(graph, type,
                     &(pool_config){window_config_from((wick_axis){window_size, o.stride, o.padding}, o.width, 0)}, &x,
                     1, NULL);
}

wick_node wick_maxpool_sized(wick_graph *graph, wick_node x, int64_t window_size, const wick_pool_options *options,
                             size_t size) {
    return add_pool(graph, &maxpool_layer, x, window_size, options, size);
}

wick_node wick_avgpool_sized(wick_graph *graph, wick_node x, int64_t window_size, const wick_pool_options *options,
                             size_t size) {
    return add_pool(graph, &avgpool_layer, x, window_size, options, size);
}

wick_node wick_global_avgpool(wick_graph *graph, wick_node x) {
    return graph_add(graph, &global_avgpool_layer, NULL, &x, 1, NULL);
}

wick_node wick_mean_pool(wick_graph *graph, wick_node x, wick_node lengths) {
    return graph_add(graph, &global_avgpool_layer, NULL, (wick_node[]){x, lengths}, 2, NULL);
}

wick_node wick_upsample(wick_graph *graph, wick_node x, int64_t down, int64_t across) {
    return graph_add(graph, &upsample_layer, &(pool_config){{.kernel = {down, across}}}, &x, 1, NULL);
}
