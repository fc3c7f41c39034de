#include "layers/blocks.h"

#include "core/options.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>

struct block {
    wick_graph *graph;
    const block_config *config;
    const char *name;
    int64_t width;
    wick_node lengths;
};

typedef struct {
    char text[2 * MAX_NAME_BYTES];
} part_name;

static part_name name_of(const block *b, const char *part) {
    part_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", b->name, part);
    return name;
}

static wick_node project(const block *b, const char *part, wick_node x, int64_t units, bool is_residual) {
    const weights_config *w = &b->config->weights;
    wick_init init = is_residual && b->config->residual_init.kind ? b->config->residual_init : w->init;
    return wick_dense(b->graph, x, units,
                      &(wick_dense_options){name_of(b, part).text, !w->bias, w->frozen, init, w->bias_init});
}

static wick_node normalize(const block *b, const char *part, wick_node x) {
    part_name name = name_of(b, part);
    wick_row_norm_options options = {name.text, .no_bias = !b->config->weights.bias,
                                     .frozen = b->config->weights.frozen};
    return (b->config->rms_norm ? wick_rmsnorm : wick_layernorm)(b->graph, x, &options);
}

static wick_node build_swiglu(const block *b, wick_node x) {
    int64_t hidden = b->config->hidden ? b->config->hidden : 4 * b->width;
    wick_node gate = wick_swish(b->graph, project(b, "gate", x, hidden, false));
    return project(b, "down", wick_multiply(b->graph, project(b, "up", x, hidden, false), gate), b->width, true);
}

static wick_node feed_forward(const block *b, wick_node x) {
    static wick_node (*const activations[])(wick_graph *, wick_node) = {wick_gelu, wick_gelu_tanh, wick_relu};
    if (b->config->feed_forward == WICK_FEED_SWIGLU) return build_swiglu(b, x);
    x = project(b, "up", x, b->config->hidden ? b->config->hidden : 4 * b->width, false);
    return project(b, "down", activations[b->config->feed_forward](b->graph, x), b->width, true);
}

static wick_node attend(const block *b, wick_node x) {
    const block_config *c = b->config;
    x = project(b, "qkv", x, b->width + 2 * (c->key_heads ? c->key_heads : c->heads) * (b->width / c->heads), false);
    x = wick_attention(b->graph, x, c->heads,
                       &(wick_attention_options){name_of(b, "attention").text, c->causal, c->key_heads, c->dropout,
                                                 c->rotary, .lengths = b->lengths});
    return project(b, "out", x, b->width, true);
}

static wick_node add_branch(const block *b, wick_node x, wick_node branch) {
    return wick_add(b->graph, b->config->dropout > 0 ? wick_dropout(b->graph, branch, b->config->dropout) : branch, x);
}

static wick_node build_transformer(const block *b, wick_node x) {
    if (b->width % b->config->heads)
        graph_note(b->graph, REFUSE("layer '%s': its %" PRId64 " heads must divide its width of %" PRId64, b->name,
                                    b->config->heads, b->width));
    x = add_branch(b, x, attend(b, normalize(b, "norm1", x)));
    return wick_name(b->graph, add_branch(b, x, feed_forward(b, normalize(b, "norm2", x))), b->name);
}

static const char *const feed_forwards[] = {"gelu", "gelu_tanh", "relu", "swiglu", NULL};

#define FEED_FORWARD_FIELDS {FIELD(block_config, hidden, FIELD_INTEGER), 0, MAX_DIMENSION}, WEIGHTS_FIELDS(block_config)

static const field swiglu_fields[] = {FEED_FORWARD_FIELDS, {0}};
static const field transformer_fields[] = {{FIELD(block_config, heads, FIELD_INTEGER), 1, MAX_HEADS, .required = true},
                                           {FIELD(block_config, key_heads, FIELD_INTEGER), 0, MAX_HEADS},
                                           {FIELD(block_config, causal, FIELD_FLAG)},
                                           {FIELD(block_config, rms_norm, FIELD_FLAG)},
                                           {FIELD(block_config, feed_forward, FIELD_CHOICE), .choices = feed_forwards},
                                           {FIELD(block_config, dropout, FIELD_NUMBER), 0, 1},
                                           {FIELD(block_config, rotary, FIELD_NUMBER), 0, FLT_MAX},
                                           {FIELD(block_config, residual_init, FIELD_INIT)},
                                           FEED_FORWARD_FIELDS,
                                           {0}};

enum { SWIGLU, TRANSFORMER };

const block_type block_types[] = {[SWIGLU] = {"swiglu", swiglu_fields, 1, build_swiglu},
                                  [TRANSFORMER] = {"transformer", transformer_fields, 2, build_transformer},
                                  {0}};

wick_node block_add(wick_graph *graph, const block_type *type, const block_config *config, wick_node x,
                    wick_node lengths, const char *name) {
    default_name usual;
    if (!graph_has_node(graph, x) ||
        !graph_note(graph, name ? name_check(name) : graph_default_name(graph, type->name, &usual)))
        return (wick_node){0};
    const wick_shape *shape = &node_at(graph, x.id - 1)->shape;
    block b = {graph, config, name ? name : usual.text, shape_last(shape), lengths};
    wick_status status = fields_check(type->fields, config);
    if (!status) status = check_fixed_width(shape);
    return graph_note(graph, status ? FAIL_WITHIN(status, "layer '%s'", b.name) : WICK_OK) ? type->build(&b, x)
                                                                                           : (wick_node){0};
}

wick_node wick_swiglu_sized(wick_graph *graph, wick_node x, int64_t hidden, const wick_dense_options *options,
                            size_t size) {
    wick_dense_options o;
    graph_note(graph, IMPORT(o, options, size));
    return block_add(graph, &block_types[SWIGLU], &(block_config){.hidden = hidden, .weights = WEIGHTS_FROM(o)}, x,
                     (wick_node){0}, o.name);
}

wick_node wick_transformer_sized(wick_graph *graph, wick_node x, int64_t heads, const wick_transformer_options *options,
                                 size_t size) {
    wick_transformer_options o;
    graph_note(graph, IMPORT(o, options, size));
    if ((unsigned)o.feed_forward > WICK_FEED_SWIGLU)
        graph_note(graph, REFUSE("%d is no wick_feed_forward", o.feed_forward));
    block_config config = {heads,          o.key_heads, o.hidden,
                           o.causal,       o.rms_norm,  (int)o.feed_forward,
                           o.dropout,      o.rotary,    {!o.no_bias, false, o.init, o.bias_init},
                           o.residual_init};
    return block_add(graph, &block_types[TRANSFORMER], &config, x, o.lengths, o.name);
}
