/* Calls that work element by element. Their tensors are cut anew into rows that suit the kernels. */
#include "layers/axes.h"
#include "tensor/activation.h"

enum { RESULT, FIRST, SECOND };

/* A block takes eight usual rows of a large tensor. In 16 bits it takes one long row, to have as many bytes on their
 * way. Up to LONGEST_ROW, a tensor may be one row. */
enum { USUAL_ROW = 512, SHORTEST_ROW = 64, LONGEST_ROW = 4096, LONG_NARROW_ROW = 8192, HUGE_TENSOR = 1 << 23 };

/* The shapes of the result and the operands, all of one rank. */
typedef struct {
    wick_shape of[3];
    int count;
} cut;

/* Makes one matrix of the result from matrices of the operands, in the cut's order. */
typedef wick_status (*formula)(builder *b, const cut *shapes, const value_id *operands, value_id *result);

/* Joins neighbouring axes along which the same operands are repeated. */
static cut join_axes(const builder *b, const wick_shape *result, int count) {
    cut joined = {.count = count};
    for (int axis = 0, before = -1; axis < result->rank; axis++) {
        if (result->dims[axis] == 1) continue;
        int64_t lengths[3] = {result->dims[axis]};
        int repeated = 0;
        for (int i = FIRST; i < count; i++) {
            lengths[i] = shape_of_rank(shape_of(b, i), result->rank).dims[axis];
            repeated |= (lengths[i] == 1) << i;
        }
        for (int i = 0; i < count; i++) {
            wick_shape *shape = &joined.of[i];
            if (repeated != before) shape->dims[shape->rank++] = 1;
            shape->dims[shape->rank - 1] *= lengths[i];
        }
        before = repeated;
    }
    for (int i = 0; i < count; i++) joined.of[i] = shape_of_rank(&joined.of[i], 1);
    return joined;
}

/* Replaces the last axis with rows and columns, wherever it is not repeated. */
static cut with_rows(cut shapes, int64_t rows, int64_t cols) {
    for (wick_shape *shape = shapes.of; shape < shapes.of + shapes.count; shape++) {
        int64_t *last = &shape->dims[shape->rank - 1];
        bool is_repeated = *last == 1;
        *last = is_repeated ? 1 : rows;
        shape->dims[shape->rank++] = is_repeated ? 1 : cols;
    }
    return shapes;
}

/* A good width that divides a length, or 0. */
static int64_t width_within(int64_t length) {
    for (int64_t width = USUAL_ROW; width >= SHORTEST_ROW; width -= ROW_ALIGNMENT)
        if (length % width == 0) return width;
    return 0;
}

/* The smaller operand is read first, so that the load of the larger can share a launch with the formula. */
static wick_status emit_part(builder *b, cut shapes, int64_t first, formula compute) {
    value_id operands[3] = {0}, result;
    int64_t size = shape_size(&shapes.of[RESULT]);
    for (int is_whole = 0; is_whole < 2; is_whole++)
        for (int i = FIRST; i < shapes.count; i++) {
            wick_shape *shape = &shapes.of[i], row = WICK_SHAPE(shape_last(&shapes.of[RESULT]));
            if (operands[i] || (shape_size(shape) == size) != is_whole) continue;
            bool is_scalar = shape_size(shape_of(b, i)) == 1;
            operands[i] = read_part(b, i, is_scalar ? 0 : first, shape);
            if (!is_scalar) continue;
            /* Rows are repeated faster than columns. */
            operands[i] = broadcast(b->program, operands[i], &WICK_SHAPE(1), &row);
            *shape = row;
        }
    TRY(compute(b, &shapes, operands, &result));
    write_part(b, RESULT, first, result);
    return WICK_OK;
}

static wick_status emit_in_rows(builder *b, const wick_shape *result, formula compute) {
    TRY(check_operand(b, RESULT, result));
    cut shapes = join_axes(b, result, is_given(b, SECOND) ? 3 : 2);
    int64_t length = shape_last(&shapes.of[RESULT]), rank = shapes.of[RESULT].rank, width = width_within(length);
    if (rank == 1 && length >= HUGE_TENSOR)
        width = wick_type_size(b->device->target.narrow) == 2 ? LONG_NARROW_ROW : USUAL_ROW;
    if (rank == 1 && length > LONGEST_ROW && !width) width = USUAL_ROW;
    /* OP_MAP repeats one row by itself, however long. */
    if (rank == 2 && shapes.count > SECOND && length % ROW_ALIGNMENT == 0 && shape_size(&shapes.of[SECOND]) == length &&
        shape_last(&shapes.of[SECOND]) == length)
        width = 0;
    if (!width || rank == WICK_MAX_RANK || (rank > 1 && length <= LONGEST_ROW)) return emit_part(b, shapes, 0, compute);
    int64_t rest = length % width;
    TRY(emit_part(b, with_rows(shapes, length / width, width), 0, compute));
    return rest ? emit_part(b, with_rows(shapes, 1, rest), length - rest, compute) : WICK_OK;
}

static wick_status combine(builder *b, const cut *shapes, const value_id *operands, value_id *result) {
    wick_shape inputs[] = {shapes->of[FIRST], shapes->of[SECOND]};
    const value *second = value_of(b->program, operands[SECOND]);
    /* OP_MAP repeats one row by itself. */
    if (second->rows == 1 && second->cols == shape_last(&shapes->of[RESULT])) inputs[1] = shapes->of[RESULT];
    lone_layer l;
    TRY(layer_begin(&l, b->call->operation->layer, NULL, inputs, 2, 1));
    *result = layer_emit(b, &l, operands + FIRST, NULL);
    return WICK_OK;
}

static wick_status build_arithmetic(builder *b) {
    lone_layer l;
    TRY(layer_begin(&l, b->call->operation->layer, NULL, (wick_shape[]){*shape_of(b, FIRST), *shape_of(b, SECOND)}, 2,
                    1));
    return emit_in_rows(b, &l.output, combine);
}

#define ARITHMETIC_CALL(name)                                                                            \
    wick_status wick_tensor_##name(wick_tensor *result, const wick_tensor *a, const wick_tensor *b) {    \
        static const operation o = {"wick_tensor_" #name,    {"result", "a", "b"},  build_arithmetic, 1, \
                                    .is_element_wise = true, .layer = &name##_layer};                    \
        return run_call(&o, OPERANDS(result, a, b), (call_settings){0});                                 \
    }

ARITHMETIC_CALL(add)
ARITHMETIC_CALL(subtract)
ARITHMETIC_CALL(multiply)
ARITHMETIC_CALL(divide)

static wick_status scale_and_shift(builder *b, const cut *shapes, const value_id *operands, value_id *result) {
    const double *given = b->call->settings.real;
    lone_layer l;
    TRY(layer_begin(&l, &scale_layer, SETTINGS({"scale", .number = given[0]}, {"shift", .number = given[1]}),
                    &shapes->of[FIRST], 1, 1));
    *result = layer_emit(b, &l, operands + FIRST, NULL);
    return WICK_OK;
}

static wick_status build_scale(builder *b) { return emit_in_rows(b, shape_of(b, FIRST), scale_and_shift); }

wick_status wick_tensor_scale(wick_tensor *result, const wick_tensor *x, double scale, double shift) {
    static const operation o = {"wick_tensor_scale", {"result", "x"}, build_scale, 1, .is_element_wise = true};
    return run_call(&o, OPERANDS(result, x), (call_settings){.real = {scale, shift}});
}

static wick_status activate(builder *b, const cut *shapes, const value_id *operands, value_id *result) {
    (void)shapes;
    return emit_activation(b, operands[FIRST], result);
}

static wick_status build_activation(builder *b) { return emit_in_rows(b, shape_of(b, FIRST), activate); }

wick_status wick_tensor_activate(wick_tensor *result, const wick_tensor *x, wick_function function, double parameter) {
    static const operation o = {"wick_tensor_activate", {"result", "x"}, build_activation, 1, .is_element_wise = true};
    return run_call(&o, OPERANDS(result, x), function_settings(function, parameter));
}

static wick_status differentiate(builder *b, const cut *shapes, const value_id *operands, value_id *result) {
    value_id gradient = shapes->count > SECOND ? operands[SECOND] : program_filled_like(b->program, operands[FIRST], 1);
    return emit_activation_gradient(b, operands[FIRST], gradient, result);
}

static wick_status build_derivative(builder *b) {
    wick_shape shape, inputs[] = {*shape_of(b, FIRST), *shape_of(b, SECOND)};
    TRY(infer_same_shape(&(layer_query){.inputs = inputs, .input_count = 1 + is_given(b, SECOND)}, &shape));
    return emit_in_rows(b, &shape, differentiate);
}

wick_status wick_tensor_derivative(wick_tensor *result, const wick_tensor *x, const wick_tensor *gradient,
                                   wick_function function, double parameter) {
    static const operation o = {"wick_tensor_derivative", {"result", "x", "gradient"}, build_derivative, 1,
                                .optional = 1 << SECOND,  .is_element_wise = true};
    return run_call(&o, OPERANDS(result, x, gradient), function_settings(function, parameter));
}

/* Arithmetic would lose denormals, and integers beyond 2^53. */
static wick_status copy_bits(wick_tensor *result, const wick_tensor *x) {
    wick_context *context = x->context;
    if (!tensors_overlap(result, x)) return context_copy(context, result->data, x->data, x->bytes);
    TRY(context_reserve(context, x->bytes));
    TRY(context_copy(context, context->scratch, x->data, x->bytes));
    return context_copy(context, result->data, context->scratch, x->bytes);
}

wick_status wick_tensor_convert(wick_tensor *result, const wick_tensor *x) {
    static const operation o = {"wick_tensor_convert", {"result", "x"}, build_activation, 1, .is_element_wise = true};
    if (result && x && result->context == x->context && result->type == x->type &&
        shape_fits(&result->shape, &x->shape))
        return copy_bits(result, x);
    return run_call(&o, OPERANDS(result, x), function_settings(WICK_IDENTITY, 0));
}
