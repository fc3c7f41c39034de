#include "core/options.h"
#include "layers/layers.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

typedef struct {
    int64_t heads, key_heads;
    bool causal;
    double dropout, rotary;
} attention_config;

static const field fields[] = {{FIELD(attention_config, heads, FIELD_INTEGER), 1, MAX_HEADS, .required = true},
                               {FIELD(attention_config, key_heads, FIELD_INTEGER), 0, MAX_HEADS},
                               {FIELD(attention_config, causal, FIELD_FLAG)},
                               {FIELD(attention_config, dropout, FIELD_NUMBER), 0, 1},
                               {FIELD(attention_config, rotary, FIELD_NUMBER), 0, FLT_MAX},
                               {0}};

static bool has_lengths(const layer_query *query) {
    return query->input_count > 1 && !query->inputs[query->input_count - 1].rank;
}
static bool has_memory(const layer_query *query) { return query->input_count - has_lengths(query) > 1; }

static attention_form form_of(const layer_query *query) {
    const attention_config *config = query->config;
    attention_form form = {(int32_t)query->batch,
                           (int32_t)query->inputs[0].dims[0],
                           (int32_t)query->inputs[has_memory(query)].dims[0],
                           (int32_t)config->heads,
                           (int32_t)(config->key_heads ? config->key_heads : config->heads),
                           .is_causal = config->causal};
    form.size = (int32_t)query->inputs[0].dims[1] / (form.heads + (has_memory(query) ? 0 : 2 * form.key_heads));
    form.key_column = has_memory(query) ? 0 : form.heads * form.size;
    return form;
}

static wick_status infer(const layer_query *query, wick_shape *output) {
    double rotary = ((const attention_config *)query->config)->rotary;
    bool crosses = has_memory(query);
    if (query->input_count > 1 + crosses + has_lengths(query))
        return REFUSE("its third input must be labels: one length for each sample");
    for (int i = 0; i <= crosses; i++) TRY(check_sequence(&query->inputs[i]));
    attention_form f = form_of(query);
    int64_t width = query->inputs[0].dims[1], keys = 2 * (int64_t)f.key_heads * f.size;
    *output = WICK_SHAPE(f.queries, (int64_t)f.heads * f.size);
    if (f.heads % f.key_heads) return REFUSE("its %d key heads must divide its %d heads", f.key_heads, f.heads);
    if (output->dims[1] + (crosses ? 0 : keys) != width)
        return REFUSE("a width of %" PRId64 " cannot be divided among %d heads of queries, %d of keys and %d of values",
                      width, f.heads, crosses ? 0 : f.key_heads, crosses ? 0 : f.key_heads);
    if (crosses && query->inputs[1].dims[1] != keys)
        return REFUSE("its memory is %" PRId64 " wide, but keys and values in %d heads of %d take %" PRId64,
                      query->inputs[1].dims[1], f.key_heads, f.size, keys);
    if (f.size > MAX_HEAD_SIZE) return REFUSE("a head may have up to %d values, not %d", MAX_HEAD_SIZE, f.size);
    if (rotary != 0 && (rotary < 1 || f.size % 2))
        return REFUSE("rotary positions need a base of 1 or more and an even head size, not %g and %d", rotary, f.size);
    return WICK_OK;
}

static value_id rotate(const layer_call *call, int input, int32_t heads, int32_t size) {
    double base = ((const attention_config *)call->query.config)->rotary;
    value_id x = call->inputs[input];
    if (base == 0) return x;
    value_id positions = positions_of(call, &call->query.inputs[input], 0);
    return program_emit(call->program, (op){OP_ROTARY,
                                            {x, positions},
                                            {program_value_like(call->program, x)},
                                            heads * size,
                                            size,
                                            .scalar = {log(base)}});
}

/* The one new token joins those before it, and sees them all. */
static void read_from_cache(const layer_call *call, op *o) {
    program *p = call->program;
    token_cache *cache = call->cache;
    value kept = *value_of(p, o->in[ATTENTION_KEYS]);
    kept = (value){cache->context,       kept.cols,
                   kept.stride,          1,
                   .type = cache->type,  .type_is_fixed = true,
                   .space = SPACE_CACHE, .offset = cache->bytes,
                   .packed_offset = -1};
    cache->bytes += value_bytes(&kept);
    op place = {
        OP_PLACE, {o->in[ATTENTION_KEYS], positions_of(call, &call->shape, 0)}, .out = {program_copy_value(p, kept)}};
    o->in[ATTENTION_KEYS] = program_emit(p, place);
    o->in[ATTENTION_LENGTHS] = positions_of(call, &call->shape, 1);
    o->attention.keys = (int32_t)cache->context;
    o->attention.is_causal = false;
}

static value_id lower(const layer_call *call) {
    const layer_query *query = &call->query;
    attention_form f = form_of(query);
    op o = {OP_ATTENTION,
            .out = {new_output(call), program_exact_value(call->program, query->batch * f.queries, f.heads)},
            .attention = f};
    o.in[ATTENTION_QUERIES] = rotate(call, 0, f.heads + (has_memory(query) ? 0 : f.key_heads), f.size);
    o.in[ATTENTION_KEYS] = has_memory(query) ? rotate(call, 1, f.key_heads, f.size) : o.in[ATTENTION_QUERIES];
    if (has_lengths(query)) o.in[ATTENTION_LENGTHS] = call->inputs[query->input_count - 1];
    set_dropout(call, &o, ((const attention_config *)query->config)->dropout);
    if (call->cache && f.is_causal) read_from_cache(call, &o);
    return program_emit(call->program, o);
}

const layer_type attention_layer = {"attention",
                                    ROLE_LAYER,
                                    1,
                                    3,
                                    .takes_lengths = true,
                                    .fields = fields,
                                    .config_size = sizeof(attention_config),
                                    .infer = infer,
                                    .lower = lower};

wick_node wick_attention_sized(wick_graph *graph, wick_node x, int64_t heads, const wick_attention_options *options,
                               size_t size) {
    wick_attention_options o;
    graph_note(graph, IMPORT(o, options, size));
    wick_node inputs[3] = {x};
    int count = 1;
    if (o.memory.id) inputs[count++] = o.memory;
    if (o.lengths.id) inputs[count++] = o.lengths;
    return graph_add(graph, &attention_layer, &(attention_config){heads, o.key_heads, o.causal, o.dropout, o.rotary},
                     inputs, count, o.name);
}
