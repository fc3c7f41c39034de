#include "core/options.h"
#include "layers/weights.h"
#include "layers/window.h"

#include <inttypes.h>

typedef struct {
    int64_t filters, groups;
    window_config window;
    weights_config weights;
} conv_config;

#define CONV_FIELDS                                                                   \
    {FIELD(conv_config, filters, FIELD_INTEGER), 1, MAX_DIMENSION, .required = true}, \
        WINDOW_FIELD(conv_config, "kernel", kernel, 1, .required = true),             \
        WINDOW_FIELD(conv_config, "stride", stride, 1, .fallback = 1),                \
        WINDOW_FIELD(conv_config, "padding", padding, WICK_SAME, .fallback = 0),      \
        WINDOW_FIELD(conv_config, "dilation", dilation, 1, .fallback = 1),            \
        {FIELD(conv_config, groups, FIELD_INTEGER), 1, MAX_DIMENSION, .fallback = 1}, WEIGHTS_FIELDS(conv_config)

static const field fields[] = {CONV_FIELDS, {0}};
static const field transposed_fields[] = {
    CONV_FIELDS, WINDOW_FIELD(conv_config, "output_padding", output_padding, 0, .fallback = 0), {0}};

static bool is_transposed(const layer_query *query) { return query->type->variant >= WICK_CONV_TRANSPOSE1D; }
static int axes_of(const layer_query *query) { return 1 + query->type->variant % 2; }

static wick_status infer(const layer_query *query, wick_shape *output) {
    const conv_config *config = query->config;
    int64_t channels = shape_last(query->inputs);
    window w;
    TRY(check_image(query->inputs, axes_of(query)));
    if (channels % config->groups || config->filters % config->groups)
        return REFUSE("its %" PRId64 " groups must divide both its %" PRId64 " input channels and its %" PRId64
                      " filters",
                      config->groups, channels, config->filters);
    if (!is_transposed(query) && (config->window.output_padding[0] || config->window.output_padding[1]))
        return REFUSE("only a transposed convolution has an output padding");
    TRY(window_over(&config->window, query->inputs, is_transposed(query), &w, output));
    output->dims[output->rank - 1] = config->filters;
    return WICK_OK;
}

/* The first axis has the small image's channels, in either direction. PyTorch takes the fans from the same axes. */
static int declare(const layer_query *query, parameter *parameters) {
    const conv_config *config = query->config;
    const int64_t *kernel = config->window.kernel, channels = shape_last(query->inputs);
    int64_t first = is_transposed(query) ? channels : config->filters,
            last = (is_transposed(query) ? config->filters : channels) / config->groups;
    wick_shape shape =
        axes_of(query) == 2 ? WICK_SHAPE(first, kernel[0], kernel[1], last) : WICK_SHAPE(first, kernel[1], last);
    int64_t taps = axes_of(query) == 2 ? kernel[0] * kernel[1] : kernel[1];
    int count = declare_weights(&config->weights, shape, config->filters, taps * last, taps * first, parameters);
    parameters[0].taps = taps;
    return count;
}

static value_id lower(const layer_call *call) {
    const conv_config *config = call->query.config;
    bool transposed = is_transposed(&call->query);
    op conv = {OP_CONV,
               {call->inputs[0], call->parameters[0], call->parameters[1]},
               {new_output(call)},
               .transposed = transposed,
               .window = checked_window(&config->window, call->query.inputs, transposed)};
    conv.window.groups = (int32_t)config->groups;
    return program_emit(call->program, conv);
}

#define CONV_LAYER(name, kind, table)                                    \
    const layer_type name##_layer = {#name,                              \
                                     ROLE_LAYER,                         \
                                     1,                                  \
                                     1,                                  \
                                     .fields = (table),                  \
                                     .config_size = sizeof(conv_config), \
                                     .variant = (kind),                  \
                                     .infer = infer,                     \
                                     .declare = declare,                 \
                                     .lower = lower}

CONV_LAYER(conv1d, WICK_CONV1D, fields);
CONV_LAYER(conv2d, WICK_CONV2D, fields);
CONV_LAYER(conv_transpose1d, WICK_CONV_TRANSPOSE1D, transposed_fields);
CONV_LAYER(conv_transpose2d, WICK_CONV_TRANSPOSE2D, transposed_fields);

wick_node wick_conv_sized(wick_graph *graph, wick_conv_kind kind, wick_node x, int64_t filters, int64_t kernel,
                          const wick_conv_options *options, size_t size) {
    const layer_type *const types[] = {&conv1d_layer, &conv2d_layer, &conv_transpose1d_layer, &conv_transpose2d_layer};
    wick_conv_options o = {0};
    if (!graph_note(graph, (unsigned)kind > WICK_CONV_TRANSPOSE2D ? REFUSE("%d is no wick_conv_kind", kind)
                                                                  : IMPORT(o, options, size)))
        return (wick_node){0};
    wick_axis height = {kernel, o.stride, o.padding, o.dilation, o.output_padding};
    conv_config config = {filters, o.groups ? o.groups : 1, window_config_from(height, o.width, 1), WEIGHTS_FROM(o)};
    return graph_add(graph, types[kind], &config, &x, 1, o.name);
}
