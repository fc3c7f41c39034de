#include "graph/backward.h"

#include "core/callee.h"
#include "core/error.h"
#include "graph/slopes.h"

#include <stdlib.h>
#include <string.h>

wick_status backward_begin(backward_walk *walk, program *p) {
    *walk = (backward_walk){.program = p, .value_count = p->values.count, .op_count = p->ops.count};
    walk->of = calloc((size_t)p->values.count, sizeof *walk->of);
    return walk->of ? WICK_OK : NO_MEMORY();
}

void backward_end(backward_walk *walk) {
    free(walk->of);
    free(walk->terms.items);
}

void backward_add(backward_walk *walk, value_id x, value_id gradient) {
    program *p = walk->program;
    if (!x || !gradient) return;
    if (value_of(p, x)->rows != value_of(p, gradient)->rows) gradient = program_column_sums(p, gradient);
    if (value_of(p, x)->space != SPACE_WEIGHTS) {
        walk->of[x].sum = walk->of[x].sum ? program_map(p, FN_ADD, gradient, walk->of[x].sum) : gradient;
        return;
    }
    if (!value_of(p, gradient)->type_is_fixed) gradient = program_keep_exact(p, program_map(p, FN_COPY, gradient, 0));
    p->failed |= !LIST_PUSH(walk->terms, (gradient_term){x, gradient});
}

static bool wants(const backward_walk *walk, value_id x) { return walk->of[x].wanted; }

/* `outer` has its operands, and sums the gradient's columns on the way if `gives_bias`. */
static void back_to_parameters(backward_walk *walk, const op *o, value_id gradient, op outer, bool gives_bias) {
    program *p = walk->program;
    value_id weights = o->in[1], bias = o->in[2];
    if (wants(walk, weights)) {
        outer.out[0] = program_exact_value(p, value_of(p, weights)->rows, value_of(p, weights)->cols);
        if (gives_bias && wants(walk, bias)) outer.out[1] = program_exact_value(p, 1, value_of(p, bias)->cols);
        backward_add(walk, weights, program_emit(p, outer));
    }
    if (wants(walk, bias)) backward_add(walk, bias, outer.out[1] ? outer.out[1] : program_column_sums(p, gradient));
}

static void back_through_product(backward_walk *walk, const op *o, value_id gradient) {
    program *p = walk->program;
    value_id x = o->in[0], weights = o->in[1];
    back_to_parameters(walk, o, gradient,
                       (op){OP_OUTER, .in = {o->transposed ? gradient : x, o->transposed ? x : gradient}},
                       o->transposed);
    if (wants(walk, x)) {
        op product = {OP_PRODUCT, {gradient, weights}, {program_value_like(p, x)}, .transposed = !o->transposed};
        backward_add(walk, x, program_emit(p, product));
    }
}

/* A transposed convolution's input is the small image, so its operands swap. */
static void back_through_conv(backward_walk *walk, const op *o, value_id gradient) {
    program *p = walk->program;
    value_id x = o->in[0], weights = o->in[1];
    if (wants(walk, x))
        backward_add(walk, x,
                     program_emit(p, (op){OP_CONV,
                                          {gradient, weights},
                                          {program_value_like(p, x)},
                                          .transposed = !o->transposed,
                                          .window = o->window}));
    op outer = {OP_CONV_OUTER, {o->transposed ? x : gradient, o->transposed ? gradient : x}, .window = o->window};
    back_to_parameters(walk, o, gradient, outer, !o->transposed);
}

/* The other way through the same window, or the same draws. */
static void back_in_reverse(backward_walk *walk, const op *o, value_id gradient) {
    op reverse = *o;
    reverse.transposed = !o->transposed;
    reverse.in[0] = gradient;
    if (o->out[1]) reverse.in[1] = o->out[1];
    reverse.out[0] = program_value_like(walk->program, o->in[0]);
    reverse.out[1] = 0;
    backward_add(walk, o->in[0], program_emit(walk->program, reverse));
}

/* Covers the ops that made the coefficients too. */
static void back_through_norm(backward_walk *walk, const op *o, value_id gradient) {
    program *p = walk->program;
    value_id x = o->in[0];
    op forward = *program_producer(p, o->in[1]), slope = {OP_COEFFICIENTS, .index = o->index, .window = forward.window};
    slope.variant = forward.variant == NORM_MEASURED ? NORM_MEASURED_SLOPE : NORM_GIVEN_SLOPE;
    slope.in[NORM_MOMENTS] = program_moments(p, x, gradient, o->in[1], o->index);
    slope.in[NORM_FORWARD] = o->in[1];
    slope.out[0] = program_exact_value(p, (int64_t)o->index * COEFFICIENT_ROWS, value_of(p, x)->cols);
    for (int i = 1; i <= 2; i++) {
        value_id parameter = forward.in[i == 1 ? NORM_BIAS : NORM_WEIGHT];
        if (!wants(walk, parameter)) continue;
        slope.out[i] = program_exact_value(p, 1, value_of(p, x)->cols);
        if (slope.out[i]) value_of(p, slope.out[i])->parts = o->index;
        backward_add(walk, parameter, slope.out[i]);
    }
    program_emit(p, slope);
    if (wants(walk, x))
        backward_add(
            walk, x,
            program_emit(
                p, (op){OP_NORMALIZE, {x, slope.out[0], gradient}, {program_value_like(p, x)}, .index = o->index}));
}

/* With a short table, a product with a one-hot matrix joins the other weight gradients on tensor cores. */
static void back_through_gather(backward_walk *walk, const op *o, value_id gradient) {
    enum { SHORT_TABLE = 256 };
    program *p = walk->program;
    value table = *value_of(p, o->in[1]);
    op sums = {OP_ROW_SUMS, {gradient, o->in[0]}, .out = {program_exact_value(p, table.rows, table.cols)}};
    if (table.rows <= SHORT_TABLE) {
        sums.kind = OP_OUTER;
        sums.in[0] =
            program_emit(p, (op){OP_ONE_HOT, {o->in[0]}, .out = {program_value(p, op_rows(p, o), table.rows)}});
        sums.in[1] = gradient;
    }
    backward_add(walk, o->in[1], program_emit(p, sums));
}

static void back_through_row_norm(backward_walk *walk, const op *o, value_id gradient) {
    program *p = walk->program;
    op slope = {OP_ROW_NORM_SLOPE,
                {gradient, o->in[0], o->in[2], o->out[1]},
                {program_value_like(p, o->in[0])},
                .variant = o->variant};
    for (int i = 1; i <= 2; i++) {
        if (!wants(walk, o->in[4 - i])) continue;
        slope.out[i] = program_exact_value(p, 1, value_of(p, gradient)->cols);
        backward_add(walk, o->in[4 - i], slope.out[i]);
    }
    program_emit(p, slope);
    if (wants(walk, o->in[0])) backward_add(walk, o->in[0], slope.out[0]);
}

static void back_through_attention(backward_walk *walk, const op *o, value_id gradient) {
    program *p = walk->program;
    op slope = *o, dots = {OP_HEAD_DOTS,
                           {gradient, o->out[0]},
                           {program_exact_value(p, op_rows(p, o), o->attention.heads)},
                           .index = o->attention.size};
    slope.kind = OP_ATTENTION_SLOPE;
    slope.in[ATTENTION_GRADIENT] = gradient;
    slope.in[ATTENTION_TOTALS] = o->out[1];
    slope.in[ATTENTION_DOTS] = program_emit(p, dots);
    slope.out[0] = program_value_like(p, o->in[ATTENTION_QUERIES]);
    slope.out[1] = o->attention.key_column ? 0 : program_value_like(p, o->in[ATTENTION_KEYS]);
    program_emit(p, slope);
    for (int i = 0; i < 2; i++)
        if (slope.out[i] && wants(walk, o->in[i])) backward_add(walk, o->in[i], slope.out[i]);
}

/* The gradient of the loss's rows is `row_gradient` if there is one, times `scale`. */
static void back_through_loss(backward_walk *walk, const op *o, value_id row_gradient, double scale) {
    program *p = walk->program;
    op slope = {o->kind,
                {o->in[0], o->in[1], row_gradient, row_gradient ? 0 : o->in[3]},
                {program_value_like(p, o->in[0])},
                o->variant,
                o->index,
                .scalar = {scale, o->scalar[1]}};
    if (slope.in[3]) slope.scalar[0] *= (double)op_rows(p, o); /* the mean is over the rows that count */
    value_id gradient = program_emit(p, slope);
    if (wants(walk, o->in[0])) backward_add(walk, o->in[0], gradient);
    if (!wants(walk, o->in[1])) return;
    if (o->variant == LOSS_BINARY) {
        slope.variant = LOSS_BINARY_TARGET;
        slope.out[0] = program_value_like(p, o->in[1]);
    }
    backward_add(walk, o->in[1],
                 o->variant == LOSS_BINARY ? program_emit(p, slope) : program_affine(p, gradient, -1, 0));
}

/* The kernel for column sums shares a long batch out among blocks. */
static value_id sum_over_batch(program *p, value_id gradient, value_id x, int64_t batch) {
    int64_t rows = value_of(p, x)->rows, cols = value_of(p, x)->cols;
    value_id sums = program_column_sums(p, program_reshape(p, gradient, batch, rows * cols));
    /* The planner may put a sum off or split it, which it could not with a view of it. */
    return rows == 1 ? sums : program_reshape(p, program_map(p, FN_COPY, sums, 0), rows, cols);
}

static value_id along_gradient(program *p, const op *o, value_id x, value_id gradient) {
    axis_form back = {o->axis.to, o->axis.from, o->axis.inner, -o->axis.first};
    switch ((along_kind)o->variant) {
    case ALONG_SLICE: return program_along(p, gradient, ALONG_SLICE, back);
    case ALONG_REPEAT: return program_along(p, gradient, ALONG_SUM, back);
    case ALONG_BATCH: return sum_over_batch(p, gradient, x, o->axis.to);
    case ALONG_SUM: return program_along(p, gradient, ALONG_REPEAT, back);
    case ALONG_MAX: break;
    }
    /* Places that tie share the gradient equally. */
    value_id peaks = program_keep_exact(p, program_along(p, o->out[0], ALONG_REPEAT, back));
    value_id ties = program_map(p, FN_STEP, x, peaks);
    value_id share = program_map(p, FN_DIVIDE, gradient, program_along(p, ties, ALONG_SUM, o->axis));
    return program_map(p, FN_MULTIPLY, program_along(p, share, ALONG_REPEAT, back), ties);
}

static void back_through_matmul(backward_walk *walk, const op *o, value_id gradient) {
    program *p = walk->program;
    value_id left = o->in[0], right = o->in[1];
    int64_t inner = value_of(p, left)->cols;
    if (wants(walk, left))
        backward_add(walk, left, program_matmul(p, gradient, program_transpose_each(p, right, inner), o->index));
    if (wants(walk, right))
        backward_add(walk, right, program_matmul(p, program_transpose_each(p, left, o->index), gradient, inner));
}

/* Picks and octaves are linear in one operand. */
static void back_transposed(backward_walk *walk, const op *o, int operand, value_id gradient) {
    op back = {o->kind,
               {o->in[0]},
               {program_value_like(walk->program, o->in[operand])},
               .index = o->index,
               .transposed = !o->transposed};
    back.in[operand] = gradient;
    backward_add(walk, o->in[operand], program_emit(walk->program, back));
}

static void back_through_columns(backward_walk *walk, const op *o, value_id gradient) {
    program *p = walk->program;
    int32_t width = (int32_t)value_of(p, gradient)->cols, first = -o->index;
    for (int i = 0; i < 2; i++) {
        int32_t cols = (int32_t)value_of(p, o->in[i])->cols;
        if (wants(walk, o->in[i]))
            backward_add(walk, o->in[i],
                         first >= 0 && first + cols <= width
                             ? program_columns(p, gradient, 0, first, cols)
                             : program_along(p, gradient, ALONG_SLICE, (axis_form){width, cols, 0, first}));
        first += cols;
    }
}

/* An op has too few outputs for the gradients of all operands, so there may be two calls. */
static void back_through_call(backward_walk *walk, const op *o, value_id gradient) {
    program *p = walk->program;
    for (int operand = 0; operand < CALL_OPERANDS;) {
        op back = {OP_CALL, .index = o->index, .scalar = {o->scalar[0], o->scalar[1]}, .callee = o->callee->backward};
        value_id owners[OP_OUTPUTS];
        int count = 0;
        memcpy(back.in, o->in, sizeof back.in);
        back.in[CALL_RESULT] = o->out[0];
        back.in[CALL_GRADIENT] = gradient;
        for (; operand < CALL_OPERANDS && count < OP_OUTPUTS; operand++) {
            if (!wants(walk, o->in[operand])) continue;
            back.variant |= 1 << operand;
            owners[count] = o->in[operand];
            back.out[count++] = program_keep_exact(p, program_value_like(p, o->in[operand]));
        }
        if (count) program_emit(p, back);
        for (int i = 0; i < count; i++) backward_add(walk, owners[i], back.out[i]);
    }
}

static const callee given_slope = {"given slope"};

enum { GIVEN_X, GIVEN_RESULT, GIVEN_OPERAND };

void backward_give_slope(program *p, value_id result, value_id x, function f, value_id operand, const double *scalars) {
    program_emit(p, (op){OP_CALL,
                         {[GIVEN_X] = x, [GIVEN_RESULT] = result, [GIVEN_OPERAND] = operand},
                         {program_value_like(p, x)},
                         (int)f,
                         .scalar = {scalars[0], scalars[1]},
                         .callee = &given_slope});
}

static bool gives_wanted_slope(const backward_walk *walk, const op *o) {
    return o->callee == &given_slope && wants(walk, o->in[GIVEN_X]);
}

static void back_by_given_slope(backward_walk *walk, const op *o) {
    value_id gradient = walk->of[o->in[GIVEN_RESULT]].sum;
    if (gradient)
        backward_add(walk, o->in[GIVEN_X],
                     program_map_with(walk->program, (function)o->variant, gradient, o->in[GIVEN_OPERAND], o->scalar[0],
                                      o->scalar[1]));
}

static void back_through(backward_walk *walk, const op *o, value_id gradient) {
    program *p = walk->program;
    value_id a = o->in[0], b = o->in[1];
    int64_t rows = value_of(p, a)->rows, cols = value_of(p, a)->cols;
    switch (o->kind) {
    case OP_MAP:
        if (wants(walk, a)) backward_add(walk, a, first_operand_gradient(p, o, gradient));
        if (wants(walk, b)) backward_add(walk, b, second_operand_gradient(p, o, gradient));
        break;
    case OP_GATHER: back_through_gather(walk, o, gradient); break;
    case OP_ROW_NORM: back_through_row_norm(walk, o, gradient); break;
    case OP_ATTENTION: back_through_attention(walk, o, gradient); break;
    case OP_MASK:
    case OP_ROTARY:
    case OP_DROPOUT:
    case OP_POOL:
    case OP_SHIFT: back_in_reverse(walk, o, gradient); break;
    case OP_CONV: back_through_conv(walk, o, gradient); break;
    case OP_NORMALIZE: back_through_norm(walk, o, gradient); break;
    case OP_COLUMNS: back_through_columns(walk, o, gradient); break;
    case OP_ALONG_COLUMNS: backward_add(walk, a, along_gradient(p, o, a, gradient)); break;
    case OP_ALONG_ROWS: backward_add(walk, b, along_gradient(p, o, b, gradient)); break;
    case OP_TRANSPOSE: {
        swap_form back = {o->swap.second, o->swap.between, o->swap.first, o->swap.inner};
        backward_add(walk, b, program_transpose(p, gradient, back, value_of(p, b)->cols));
        break;
    }
    case OP_MATMUL: back_through_matmul(walk, o, gradient); break;
    case OP_PICK: back_transposed(walk, o, 1, gradient); break;
    case OP_OCTAVES: back_transposed(walk, o, 0, gradient); break;
    case OP_SOFTMAX:
        backward_add(walk, a,
                     program_emit(p, (op){OP_SOFTMAX_SLOPE, {gradient, o->out[0]}, .out = {program_value_like(p, a)}}));
        break;
    case OP_PRODUCT: back_through_product(walk, o, gradient); break;
    case OP_CALL: back_through_call(walk, o, gradient); break;
    case OP_RESHAPE: backward_add(walk, a, program_reshape(p, gradient, rows, cols)); break;
    default: break;
    }
}

static bool reads_wanted(const backward_walk *walk, const op *o) {
    if (o->kind == OP_MAP && (o->variant == FN_DETACH || o->variant == FN_STEP)) return false;
    for (int i = 0; i < OP_INPUTS; i++)
        if (wants(walk, o->in[i])) return true;
    return false;
}

void backward_run(backward_walk *walk) {
    program *p = walk->program;
    for (int index = 0; index < walk->op_count; index++) {
        const op *o = &p->ops.items[index];
        for (int i = 0; i < OP_OUTPUTS && reads_wanted(walk, o); i++) backward_want(walk, o->out[i]);
        if (gives_wanted_slope(walk, o)) backward_want(walk, o->in[GIVEN_RESULT]);
    }
    for (int index = walk->op_count - 1; index >= 0 && !p->failed; index--) {
        op o = p->ops.items[index]; /* a copy: the list grows meanwhile */
        if (!reads_wanted(walk, &o)) continue;
        if (op_is_loss(&o)) {
            struct value_gradient rows = walk->of[o.out[1]];
            if (rows.loss_weight != 0) back_through_loss(walk, &o, 0, rows.loss_weight);
            if (rows.sum) back_through_loss(walk, &o, rows.sum, 1);
        } else if (gives_wanted_slope(walk, &o)) {
            back_by_given_slope(walk, &o);
        } else if (walk->of[o.out[0]].sum) {
            back_through(walk, &o, walk->of[o.out[0]].sum);
        }
    }
}

static bool loads_reals(const program *p, const op *o, int buffer) {
    return o->kind == OP_LOAD && o->index == buffer && value_of(p, o->out[0])->type != WICK_INT32;
}

void backward_want_input(backward_walk *walk, int buffer) {
    FOR_EACH (o, walk->program->ops)
        if (loads_reals(walk->program, o, buffer)) backward_want(walk, o->out[0]);
}

value_id backward_input_gradient(backward_walk *walk, int buffer) {
    program *p = walk->program;
    value_id sum = 0;
    for (int index = 0; index < walk->op_count; index++) {
        const op *o = &p->ops.items[index];
        value_id part = loads_reals(p, o, buffer) ? walk->of[o->out[0]].sum : 0;
        if (part && sum)
            sum = program_map(p, FN_ADD, sum, program_reshape(p, part, value_of(p, sum)->rows, value_of(p, sum)->cols));
        else if (part)
            sum = part;
    }
    return sum;
}
