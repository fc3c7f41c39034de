/* Embeddings of tokens and of positions. */
#include "core/options.h"
#include "layers/layers.h"

#include <inttypes.h>

typedef struct {
    int64_t entries, width;
    bool frozen;
    wick_init init;
} embedding_config;

#define TABLE_FIELDS(key, most)                                                           \
    {key, FIELD_INTEGER, offsetof(embedding_config, entries), 1, most, .required = true}, \
        {FIELD(embedding_config, frozen, FIELD_FLAG)}, {                                  \
        FIELD(embedding_config, init, FIELD_INIT)                                         \
    }

static const field token_fields[] = {
    TABLE_FIELDS("vocabulary", MAX_DIMENSION),
    {FIELD(embedding_config, width, FIELD_INTEGER), 1, MAX_DIMENSION, .required = true},
    {0}};
static const field position_fields[] = {TABLE_FIELDS("context", MAX_CONTEXT), {0}};

static wick_status infer_tokens(const layer_query *query, wick_shape *output) {
    *output = query->inputs[0];
    output->dims[output->rank++] = ((const embedding_config *)query->config)->width;
    return WICK_OK;
}

static wick_status infer_positions(const layer_query *query, wick_shape *output) {
    int64_t context = ((const embedding_config *)query->config)->entries;
    *output = query->inputs[0];
    TRY(check_sequence(output));
    if (output->dims[0] <= context) return WICK_OK;
    return REFUSE("a sequence of %" PRId64 " is longer than its context of %" PRId64, output->dims[0], context);
}

static int declare(const layer_query *query, parameter *parameters) {
    const embedding_config *config = query->config;
    int64_t width = config->width ? config->width : shape_last(query->inputs);
    parameters[0] = (parameter){
        "weight",        WICK_SHAPE(config->entries, width), config->init.kind ? config->init : wick_init_normal(0, 1),
        .fan_in = width, .fan_out = config->entries,         .trainable = !config->frozen};
    return 1;
}

static value_id lower_tokens(const layer_call *call) {
    return program_gather(call->program, call->parameters[0], call->inputs[0], call->node);
}

static value_id lower_positions(const layer_call *call) {
    value_id vectors =
        program_gather(call->program, call->parameters[0], positions_of(call, &call->shape, 0), call->node);
    return program_map(call->program, FN_ADD, call->inputs[0], vectors);
}

const layer_type embedding_layer = {"embedding",
                                    ROLE_LAYER,
                                    1,
                                    1,
                                    .label_inputs = 1,
                                    .fields = token_fields,
                                    .config_size = sizeof(embedding_config),
                                    .infer = infer_tokens,
                                    .declare = declare,
                                    .lower = lower_tokens};
const layer_type positions_layer = {"positions",
                                    ROLE_LAYER,
                                    1,
                                    1,
                                    .fields = position_fields,
                                    .config_size = sizeof(embedding_config),
                                    .infer = infer_positions,
                                    .declare = declare,
                                    .lower = lower_positions};

static wick_node add_table(wick_graph *graph, const layer_type *type, wick_node x, int64_t entries, int64_t width,
                           const wick_embedding_options *options, size_t size) {
    wick_embedding_options o;
    graph_note(graph, IMPORT(o, options, size));
    return graph_add(graph, type, &(embedding_config){entries, width, o.frozen, o.init}, &x, 1, o.name);
}

wick_node wick_embedding_sized(wick_graph *graph, wick_node tokens, int64_t vocabulary, int64_t width,
                               const wick_embedding_options *options, size_t size) {
    return add_table(graph, &embedding_layer, tokens, vocabulary, width, options, size);
}

wick_node wick_positions_sized(wick_graph *graph, wick_node x, int64_t context, const wick_embedding_options *options,
                               size_t size) {
    return add_table(graph, &positions_layer, x, context, 0, options, size);
}
