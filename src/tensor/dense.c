/* A dense layer with its function, forwards and backwards. */
#include "graph/backward.h"
#include "tensor/activation.h"

enum { RESULT, KEPT_SUMS, X, WEIGHT, BIAS };
enum { X_GRADIENT, WEIGHT_GRADIENT, BIAS_GRADIENT, GRADIENT, GIVEN_SUMS, GIVEN_X, GIVEN_WEIGHT };

static wick_status begin_dense(const builder *b, lone_layer *l, int x, int weight) {
    const wick_shape *given = shape_of(b, weight);
    if (given->rank != 2) return REFUSE("'weight' is %s, but must be [units, inputs]", SHAPE_TEXT(*given));
    TRY(layer_begin(l, &dense_layer, SETTINGS({"units", {given->dims[0]}}), shape_of(b, x), 1, 1));
    return check_operand(b, weight, &l->parameters[0].shape);
}

static wick_status build_forward(builder *b) {
    lone_layer l;
    TRY(begin_dense(b, &l, X, WEIGHT));
    TRY(check_operand(b, BIAS, &l.parameters[1].shape));
    TRY(check_operand(b, KEPT_SUMS, &l.output));
    TRY(check_operand(b, RESULT, &l.output));
    value_id parameters[MAX_LAYER_PARAMETERS] = {as_weights(b, read_operand(b, WEIGHT), 0)}, result;
    parameters[1] = read_vector(b, BIAS);
    value_id x = read_operand(b, X), sums = layer_emit(b, &l, &x, parameters);
    TRY(emit_activation(b, sums, &result));
    /* The result must not inherit the rounding of sums that are kept in 16 bits. */
    if (is_given(b, KEPT_SUMS) && type_of(b, KEPT_SUMS) != type_of(b, RESULT)) program_keep_exact(b->program, sums);
    write_result(b, RESULT, result);
    write_result(b, KEPT_SUMS, sums);
    return WICK_OK;
}

wick_status wick_tensor_dense(wick_tensor *result, wick_tensor *sums, const wick_tensor *x, const wick_tensor *weight,
                              const wick_tensor *bias, wick_function function, double parameter) {
    static const operation o = {
        "wick_tensor_dense",
        {"result", "sums", "x", "weight", "bias"},
        build_forward,
        2,
        .optional = 1 << KEPT_SUMS | 1 << BIAS,
        .factors = 1 << X | 1 << WEIGHT
    };
    return run_call(&o, OPERANDS(result, sums, x, weight, bias), function_settings(function, parameter));
}

/* Only a sum over the batch that is collected may be shared out among blocks. */
static value_id collected(program *p, value_id parts) {
    if (!parts) return 0;
    value_id total = program_keep_exact(p, program_value_like(p, parts));
    return program_emit(p, (op){OP_COLLECT, {parts}, {total}, COLLECT_UNCHECKED});
}

/* The forward product is only there to be walked over, and the planner drops it. */
static wick_status emit_gradients(builder *b, const lone_layer *l, const value_id *operands, value_id gradient) {
    value_id sums = layer_emit(b, l, operands, operands + 1), gradients[3];
    backward_walk walk;
    TRY(backward_begin(&walk, b->program));
    for (int i = X_GRADIENT; i <= BIAS_GRADIENT; i++)
        if (is_given(b, i)) backward_want(&walk, operands[i]);
    backward_add(&walk, sums, gradient);
    backward_run(&walk);
    for (int i = X_GRADIENT; i <= BIAS_GRADIENT; i++) gradients[i] = walk.of[operands[i]].sum;
    backward_end(&walk);
    for (int i = WEIGHT_GRADIENT; i <= BIAS_GRADIENT; i++) gradients[i] = collected(b->program, gradients[i]);
    for (int i = X_GRADIENT; i <= BIAS_GRADIENT; i++) write_result(b, i, gradients[i]);
    return WICK_OK;
}

static wick_status build_backward(builder *b) {
    lone_layer l;
    TRY(begin_dense(b, &l, GIVEN_X, GIVEN_WEIGHT));
    const wick_shape *shapes[] = {l.inputs, &l.parameters[0].shape, &l.parameters[1].shape, &l.output, &l.output};
    for (int i = X_GRADIENT; i <= GIVEN_SUMS; i++) TRY(check_operand(b, i, shapes[i]));
    bool has_function = b->call->settings.whole[0] != WICK_IDENTITY;
    if (has_function && !is_given(b, GIVEN_SUMS)) return REFUSE("the derivative of its function needs 'sums'");
    value_id operands[1 + MAX_LAYER_PARAMETERS] = {0};
    operands[WEIGHT_GRADIENT] = read_operand(b, GIVEN_WEIGHT);
    operands[X_GRADIENT] = read_operand(b, GIVEN_X);
    operands[BIAS_GRADIENT] = program_exact_value(b->program, 1, shape_last(&l.output));
    value_id gradient = read_part(b, GRADIENT, 0, &l.output);
    if (has_function) TRY(emit_activation_gradient(b, read_part(b, GIVEN_SUMS, 0, &l.output), gradient, &gradient));
    return emit_gradients(b, &l, operands, gradient);
}

wick_status wick_tensor_dense_backward(wick_tensor *x_gradient, wick_tensor *weight_gradient,
                                       wick_tensor *bias_gradient, const wick_tensor *gradient, const wick_tensor *sums,
                                       const wick_tensor *x, const wick_tensor *weight, wick_function function,
                                       double parameter) {
    static const operation o = {"wick_tensor_dense_backward",
                                {"x_gradient", "weight_gradient", "bias_gradient", "gradient", "sums", "x", "weight"},
                                build_backward,
                                3,
                                .optional =
                                    1 << X_GRADIENT | 1 << WEIGHT_GRADIENT | 1 << BIAS_GRADIENT | 1 << GIVEN_SUMS,
                                .factors = 1 << GRADIENT | 1 << GIVEN_X | 1 << GIVEN_WEIGHT};
    return run_call(&o, OPERANDS(x_gradient, weight_gradient, bias_gradient, gradient, sums, x, weight),
                    function_settings(function, parameter));
}
