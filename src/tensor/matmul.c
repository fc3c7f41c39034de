/* Matrix products. A large one is a bare call of the vendor's library, which reads transposes and stacks as they lie.
 */
#include "core/options.h"
#include "layers/axes.h"
#include "tensor/library.h"

#include <inttypes.h>

enum { RESULT, A, B };

/* From these on, a product takes long enough for the library to win: multiplications, for one product and for a stack,
 * which has no tensor cores otherwise; and values that it reads and writes. */
enum { LIBRARY_WORK = 1 << 27, LIBRARY_STACK_WORK = 1 << 24, LIBRARY_VALUES = 1 << 22 };
/* A grid has no more blocks along its third axis. */
enum { MAX_LIBRARY_STACK = 65535 };
/* The library's tensor cores want rows of int8 in multiples of the first. No sum of that many terms overflows. */
enum { INT8_ROW_ALIGNMENT = 16, MAX_INT8_INNER = INT32_MAX / (128 * 128) };

/* `count` products of (rows, inner) and (inner, cols). */
typedef struct {
    int64_t count, rows, inner, cols;
    bool transposed[2];
    wick_shape stacks[2]; /* the factors as they are stored, once they have been repeated for every product */
    wick_shape result;
} product_form;

static int64_t stack_size(const wick_shape *shape) {
    return shape->rank < 2 ? 1 : shape_size(shape) / shape_size_from(shape, shape->rank - 2);
}

static wick_shape with_matrix_of(wick_shape stack, const wick_shape *matrix, bool transposed) {
    stack.dims[stack.rank - 2] = matrix->dims[matrix->rank - 2 + transposed];
    stack.dims[stack.rank - 1] = matrix->dims[matrix->rank - 1 - transposed];
    return stack;
}

static wick_status find_form(const builder *b, product_form *f) {
    wick_shape factors[2];
    for (int i = 0; i < 2; i++) {
        const wick_shape *stored = shape_of(b, A + i);
        f->transposed[i] = b->call->settings.whole[i];
        if (f->transposed[i] && stored->rank < 2)
            return REFUSE("'%s' is %s, which cannot be transposed", name_of(b, A + i), SHAPE_TEXT(*stored));
        factors[i] = f->transposed[i] ? with_matrix_of(*stored, stored, true) : *stored;
    }
    lone_layer l;
    TRY(layer_begin(&l, &matmul_layer, NULL, factors, 2, 1));
    TRY(check_operand(b, RESULT, &l.output));
    f->result = l.output;
    /* With one right factor, the left ones are one tall matrix. */
    bool is_one = stack_size(&factors[1]) == 1 && (!f->transposed[0] || stack_size(&factors[0]) == 1);
    f->count = is_one ? 1 : stack_size(&l.output);
    f->rows = matrix_rows(&l.output, 1) / f->count;
    f->inner = shape_last(&factors[0]);
    f->cols = shape_last(&l.output);
    for (int i = 0; i < 2; i++)
        f->stacks[i] = is_one ? *shape_of(b, A + i) : with_matrix_of(l.output, shape_of(b, A + i), false);
    return WICK_OK;
}

static bool suits_library(const builder *b, const product_form *f) {
    double work = (double)(f->count * f->rows * f->cols) * (double)f->inner;
    int64_t values = shape_size(&f->stacks[0]) + shape_size(&f->stacks[1]) + shape_size(&f->result);
    return b->device->target.has_library && f->count <= MAX_LIBRARY_STACK &&
           (work >= (f->count > 1 ? LIBRARY_STACK_WORK : LIBRARY_WORK) || values >= LIBRARY_VALUES);
}

static op library_op(const product_form *f, const value_id *factors, value_id result) {
    return (op){OP_CALL, {factors[0], factors[1]}, {result}, f->transposed[0], (int)f->count, f->transposed[1]};
}

static wick_status offer_int8(builder *b, const product_form *f, bool *is_taken) {
    bool lies_well = suits_library(b, f) && f->inner % INT8_ROW_ALIGNMENT == 0 && f->cols % INT8_ROW_ALIGNMENT == 0;
    for (int i = 0; i < 2; i++)
        lies_well &= shape_size(&f->stacks[i]) == shape_size(shape_of(b, A + i)) &&
                     shape_last(&f->stacks[i]) % INT8_ROW_ALIGNMENT == 0;
    if (!lies_well) return WICK_OK;
    value_id factors[] = {operand_as_it_is(b, A, &f->stacks[0]), operand_as_it_is(b, B, &f->stacks[1])};
    return offer_to_library(b, library_op(f, factors, operand_as_it_is(b, RESULT, &f->result)), is_taken);
}

static value_id emit_own_product(builder *b, const product_form *f, value_id left, value_id right) {
    program *p = b->program;
    if (f->transposed[0]) left = as_factor(b, program_transpose_each(p, left, f->inner));
    if (f->count > 1)
        return program_matmul(p, left, f->transposed[1] ? program_transpose_each(p, right, f->cols) : right, f->rows);
    if (f->transposed[1]) right = as_weights(b, right, 0);
    return program_emit(
        p, (op){OP_PRODUCT, {left, right}, {program_value(p, f->rows, f->cols)}, .transposed = f->transposed[1]});
}

/* The result's int32 has made the program one of float64, which holds every sum of int8 exactly. */
static wick_status check_int8(const builder *b, const product_form *f) {
    if (type_of(b, RESULT) != WICK_INT32)
        return REFUSE("factors of i8 need a result of i32, not %s", type_name(type_of(b, RESULT)));
    if (f->inner <= MAX_INT8_INNER) return WICK_OK;
    return REFUSE("sums of %" PRId64 " products of i8 could overflow; the limit is %d", f->inner, MAX_INT8_INNER);
}

static wick_status build_matmul(builder *b) {
    product_form f;
    bool is_taken = false;
    TRY(find_form(b, &f));
    if (type_of(b, A) == WICK_INT8 && type_of(b, B) == WICK_INT8) {
        TRY(check_int8(b, &f));
        TRY(offer_int8(b, &f, &is_taken));
        if (is_taken) return WICK_OK;
    }
    value_id factors[2];
    for (int i = 1; i >= 0; i--)
        factors[i] = as_factor(b, broadcast(b->program, read_operand(b, A + i), shape_of(b, A + i), &f.stacks[i]));
    value_id result = program_value(b->program, f.count * f.rows, f.cols);
    if (suits_library(b, &f)) TRY(offer_to_library(b, library_op(&f, factors, result), &is_taken));
    write_result(b, RESULT, is_taken ? result : emit_own_product(b, &f, factors[0], factors[1]));
    return WICK_OK;
}

wick_status wick_tensor_matmul_sized(wick_tensor *result, const wick_tensor *a, const wick_tensor *b,
                                     const wick_matmul_options *options, size_t size) {
    static const operation o = {
        "wick_tensor_matmul", {"result", "a", "b"}, build_matmul, 1, .factors = 1 << A | 1 << B};
    wick_matmul_options chosen;
    TRY(IMPORT(chosen, options, size));
    return run_call(&o, OPERANDS(result, a, b), (call_settings){{chosen.transpose_a, chosen.transpose_b}});
}
