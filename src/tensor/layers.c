/* Calls that are one layer as it is: softmax, layer norm, convolution and attention. */
#include "core/options.h"
#include "tensor/builder.h"

enum { RESULT, X, WEIGHT, BIAS, QUERIES = X, KEYS, VALUES };

static wick_status build_softmax(builder *b) {
    lone_layer l;
    TRY(layer_begin(&l, &softmax_layer, NULL, shape_of(b, X), 1, 1));
    TRY(check_operand(b, RESULT, &l.output));
    value_id x = read_operand(b, X);
    write_result(b, RESULT, layer_emit(b, &l, &x, NULL));
    return WICK_OK;
}

wick_status wick_tensor_softmax(wick_tensor *result, const wick_tensor *x) {
    static const operation o = {"wick_tensor_softmax", {"result", "x"}, build_softmax, 1};
    return run_call(&o, OPERANDS(result, x), (call_settings){0});
}

static wick_status build_layernorm(builder *b) {
    double epsilon = b->call->settings.real[0];
    lone_layer l;
    TRY(layer_begin(&l, &layernorm_layer, epsilon != 0 ? SETTINGS({"epsilon", .number = epsilon}) : NULL,
                    shape_of(b, X), 1, 1));
    TRY(check_operand(b, RESULT, &l.output));
    value_id parameters[MAX_LAYER_PARAMETERS] = {0};
    for (int i = 0; i < 2; i++) {
        TRY(check_operand(b, WEIGHT + i, &l.parameters[i].shape));
        parameters[i] = read_vector(b, WEIGHT + i);
    }
    value_id x = read_operand(b, X);
    write_result(b, RESULT, layer_emit(b, &l, &x, parameters));
    return WICK_OK;
}

wick_status wick_tensor_layernorm(wick_tensor *result, const wick_tensor *x, const wick_tensor *weight,
                                  const wick_tensor *bias, double epsilon) {
    static const operation o = {"wick_tensor_layernorm",
                                {"result", "x", "weight", "bias"},
                                build_layernorm,
                                1,
                                .optional = 1 << WEIGHT | 1 << BIAS};
    return run_call(&o, OPERANDS(result, x, weight, bias), (call_settings){.real = {epsilon}});
}

static wick_status check_rank(const builder *b, int operand, int rank, const char *axes) {
    if (!is_given(b, operand) || shape_of(b, operand)->rank == rank) return WICK_OK;
    return REFUSE("'%s' is %s, but must be [%s]", name_of(b, operand), SHAPE_TEXT(*shape_of(b, operand)), axes);
}

static wick_status check_batch_of_results(const builder *b, const lone_layer *l) {
    wick_shape whole = shape_with_batch(&l->output, l->batch);
    return check_operand(b, RESULT, &whole);
}

static wick_status build_conv(builder *b) {
    TRY(check_rank(b, X, 4, "batch, height, width, channels"));
    TRY(check_rank(b, WEIGHT, 4, "filters, height, width, channels"));
    const int64_t *given = b->call->settings.whole, *weight = shape_of(b, WEIGHT)->dims;
    wick_shape image = shape_without_batch(shape_of(b, X));
    lone_layer l;
    TRY(layer_begin(&l, &conv2d_layer,
                    SETTINGS({"filters", {weight[0]}}, {"kernel", {weight[1], weight[2]}},
                             {"stride", {given[0], given[1]}}, {"padding", {given[2], given[3]}},
                             {"dilation", {given[4], given[5]}}, {"groups", {given[6]}}),
                    &image, 1, shape_of(b, X)->dims[0]));
    TRY(check_operand(b, WEIGHT, &l.parameters[0].shape));
    TRY(check_operand(b, BIAS, &l.parameters[1].shape));
    TRY(check_batch_of_results(b, &l));
    value_id parameters[MAX_LAYER_PARAMETERS] = {as_weights(b, read_operand(b, WEIGHT), l.parameters[0].taps)};
    parameters[1] = read_vector(b, BIAS);
    value_id x = read_operand(b, X);
    write_result(b, RESULT, layer_emit(b, &l, &x, parameters));
    return WICK_OK;
}

static int64_t or_one(int64_t given) { return given ? given : 1; }

wick_status wick_tensor_conv2d_sized(wick_tensor *result, const wick_tensor *x, const wick_tensor *weight,
                                     const wick_tensor *bias, const wick_tensor_conv_options *options, size_t size) {
    static const operation o = {
        "wick_tensor_conv2d",
        {"result", "x", "weight", "bias"},
        build_conv,
        1,
        .optional = 1 << BIAS,
        .factors = 1 << X | 1 << WEIGHT
    };
    wick_tensor_conv_options c;
    TRY(IMPORT(c, options, size));
    return run_call(&o, OPERANDS(result, x, weight, bias),
                    (call_settings){{or_one(c.stride[0]), or_one(c.stride[1]), c.padding[0], c.padding[1],
                                     or_one(c.dilation[0]), or_one(c.dilation[1]), or_one(c.groups)}});
}

/* The layer reads keys and values side by side. Sets their joint shape, without the batch. */
static wick_status join_keys_and_values(builder *b, wick_shape *shape, value_id *joined) {
    wick_shape same, shapes[] = {*shape_of(b, KEYS), *shape_of(b, VALUES)};
    if (!is_given(b, KEYS) || !is_given(b, VALUES)) return REFUSE("it needs both 'keys' and 'values', or neither");
    TRY(infer_same_shape(&(layer_query){.inputs = shapes, .input_count = 2}, &same));
    if (same.dims[0] != shape_of(b, QUERIES)->dims[0])
        return REFUSE("the queries %s and the keys %s differ in their batch", SHAPE_TEXT(*shape_of(b, QUERIES)),
                      SHAPE_TEXT(same));
    lone_layer l;
    TRY(layer_begin(&l, &concat_layer, NULL, shapes, 2, 1));
    value_id halves[] = {read_operand(b, KEYS), 0};
    halves[1] = read_operand(b, VALUES);
    *joined = as_factor(b, layer_emit(b, &l, halves, NULL));
    *shape = shape_without_batch(&l.output);
    return shape_check(shape);
}

static wick_status build_attention(builder *b) {
    for (int i = QUERIES; i <= VALUES; i++) TRY(check_rank(b, i, 3, "batch, length, width"));
    const int64_t *given = b->call->settings.whole;
    bool is_apart = is_given(b, KEYS) || is_given(b, VALUES);
    wick_shape shapes[2] = {shape_without_batch(shape_of(b, QUERIES))};
    value_id inputs[2] = {read_operand(b, QUERIES)};
    if (is_apart) TRY(join_keys_and_values(b, &shapes[1], &inputs[1]));
    lone_layer l;
    TRY(layer_begin(&l, &attention_layer,
                    SETTINGS({"heads", {given[0]}}, {"key_heads", {given[1]}}, {"causal", {given[2]}}), shapes,
                    1 + is_apart, shape_of(b, QUERIES)->dims[0]));
    TRY(check_batch_of_results(b, &l));
    write_result(b, RESULT, layer_emit(b, &l, inputs, NULL));
    return WICK_OK;
}

wick_status wick_tensor_attention_sized(wick_tensor *result, const wick_tensor *queries, const wick_tensor *keys,
                                        const wick_tensor *values, int64_t heads,
                                        const wick_tensor_attention_options *options, size_t size) {
    static const operation o = {"wick_tensor_attention",
                                {"result", "queries", "keys", "values"},
                                build_attention,
                                1,
                                .optional = 1 << KEYS | 1 << VALUES,
                                .factors = 1 << QUERIES | 1 << KEYS | 1 << VALUES};
    wick_tensor_attention_options chosen;
    TRY(IMPORT(chosen, options, size));
    return run_call(&o, OPERANDS(result, queries, keys, values),
                    (call_settings){{heads, chosen.key_heads, chosen.causal}});
}
