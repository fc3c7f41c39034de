/* Batch norm and group norm. */
#include "core/options.h"
#include "layers/layers.h"

#include <float.h>
#include <inttypes.h>

typedef struct {
    int64_t groups; /* 0: batch norm */
    bool affine, frozen;
    double epsilon, momentum;
} norm_config;

#define EPSILON 1e-5
#define MOMENTUM 0.1
#define NORM_FIELDS                                                                                         \
    {FIELD(norm_config, affine, FIELD_FLAG), .fallback = true}, {FIELD(norm_config, frozen, FIELD_FLAG)}, { \
        FIELD(norm_config, epsilon, FIELD_NUMBER), FLT_MIN, FLT_MAX, .fallback = EPSILON                    \
    }

static const field batch_fields[] = {
    NORM_FIELDS, {FIELD(norm_config, momentum, FIELD_NUMBER), 0, 1, .fallback = MOMENTUM}, {0}};
static const field group_fields[] = {
    {FIELD(norm_config, groups, FIELD_INTEGER), 1, MAX_DIMENSION, .required = true}, NORM_FIELDS, {0}};

static bool measures(const layer_query *query) {
    const norm_config *config = query->config;
    return config->groups || (query->training && !config->frozen);
}

static wick_status infer(const layer_query *query, wick_shape *output) {
    const norm_config *config = query->config;
    int64_t channels = shape_last(query->inputs);
    *output = query->inputs[0];
    TRY(check_fixed_width(output));
    if (config->groups && channels % config->groups)
        return REFUSE("its %" PRId64 " groups must divide its %" PRId64 " channels", config->groups, channels);
    if (!config->groups && measures(query) && matrix_rows(output, query->batch) == 1)
        return REFUSE("batch norm cannot train on one value for each channel, as a batch of 1 with the shape %s has",
                      SHAPE_TEXT(*output));
    return WICK_OK;
}

static int declare(const layer_query *query, parameter *parameters) {
    const norm_config *config = query->config;
    wick_shape shape = WICK_SHAPE(shape_last(query->inputs));
    int count = 0;
    if (config->affine) {
        parameters[count++] = (parameter){"weight", shape, wick_init_constant(1), .trainable = !config->frozen};
        parameters[count++] = (parameter){"bias", shape, wick_init_constant(0), .trainable = !config->frozen};
    }
    if (!config->groups) {
        parameters[count++] = (parameter){"running_mean", shape, wick_init_constant(0)};
        parameters[count++] = (parameter){"running_var", shape, wick_init_constant(1)};
    }
    return count;
}

/* A layer that is applied twice blends twice, one after the other. */
static void emit_blend(program *p, value_id running, value_id latest, double momentum) {
    value place = *value_of(p, running);
    op blend = {OP_BLEND, {latest}, {program_copy_value(p, place)}, .scalar = {momentum}};
    FOR_EACH (o, p->ops)
        if (o->kind == OP_BLEND && value_of(p, o->out[0])->offset == place.offset) blend.in[1] = o->out[0];
    program_emit(p, blend);
}

static value_id lower(const layer_call *call) {
    const norm_config *config = call->query.config;
    program *p = call->program;
    const value_id x = call->inputs[0], *running = call->parameters + (config->affine ? 2 : 0);
    int64_t channels = shape_last(&call->shape), sets = config->groups ? call->query.batch : 1;
    op o = {OP_COEFFICIENTS,
            .out = {program_exact_value(p, sets * COEFFICIENT_ROWS, channels)},
            .index = (int)sets,
            .scalar = {config->epsilon},
            .variant = measures(&call->query) ? NORM_MEASURED : NORM_GIVEN,
            .window.groups = (int32_t)(config->groups ? config->groups : channels)};
    for (int i = 0; i < 2; i++) {
        if (config->affine) o.in[NORM_WEIGHT + i] = call->parameters[i];
        if (o.variant == NORM_GIVEN)
            o.in[NORM_MEAN + i] = running[i];
        else if (!config->groups)
            o.out[1 + i] = program_exact_value(p, 1, channels);
    }
    if (o.variant == NORM_MEASURED) o.in[NORM_MOMENTS] = program_moments(p, x, 0, 0, sets);
    program_emit(p, o);
    for (int i = 0; i < 2 && o.out[1]; i++) emit_blend(p, running[i], o.out[1 + i], config->momentum);
    return program_emit(p, (op){OP_NORMALIZE, {x, o.out[0]}, {new_output(call)}, .index = (int)sets});
}

#define NORM_LAYER(name, table)                                          \
    const layer_type name##_layer = {#name,                              \
                                     ROLE_LAYER,                         \
                                     1,                                  \
                                     1,                                  \
                                     .fields = (table),                  \
                                     .config_size = sizeof(norm_config), \
                                     .infer = infer,                     \
                                     .declare = declare,                 \
                                     .lower = lower}

NORM_LAYER(batchnorm, batch_fields);
NORM_LAYER(groupnorm, group_fields);

static wick_node add_norm(wick_graph *graph, const layer_type *type, wick_node x, int64_t groups,
                          const wick_norm_options *options, size_t size) {
    wick_norm_options o;
    graph_note(graph, IMPORT(o, options, size));
    norm_config config = {groups, !o.no_affine, o.frozen, o.epsilon != 0 ? o.epsilon : EPSILON,
                          o.momentum != 0 ? o.momentum : MOMENTUM};
    return graph_add(graph, type, &config, &x, 1, o.name);
}

wick_node wick_batchnorm_sized(wick_graph *graph, wick_node x, const wick_norm_options *options, size_t size) {
    return add_norm(graph, &batchnorm_layer, x, 0, options, size);
}

wick_node wick_groupnorm_sized(wick_graph *graph, wick_node x, int64_t groups, const wick_norm_options *options,
                               size_t size) {
    return add_norm(graph, &groupnorm_layer, x, groups, options, size);
}
