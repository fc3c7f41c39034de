#include "graph/backward.h"

#include "core/error.h"

#include <stdlib.h>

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
    if (!x) return;
    if (value_of(p, x)->rows != value_of(p, gradient)->rows) gradient = program_column_sums(p, gradient);
    if (value_of(p, x)->space == SPACE_WEIGHTS)
        p->failed |= !LIST_PUSH(walk->terms, (gradient_term){x, gradient});
    else
        walk->of[x].sum = walk->of[x].sum ? program_map(p, FN_ADD, gradient, walk->of[x].sum) : gradient;
}

static bool wants(const backward_walk *walk, value_id x) { return walk->of[x].wanted; }

static value_id negated(program *p, value_id x) { return program_map_with(p, FN_AFFINE, x, 0, -1, 0); }

static value_id first_operand_gradient(program *p, const op *o, value_id gradient) {
    const value_id INPUT = o->in[0], OUTPUT = o->out[0];
    switch ((function)o->variant) {
#define X(name, source) \
    case FN_##name: return program_map_with(p, FN_##name##_SLOPE, gradient, source, o->scalar[0], o->scalar[1]);
        ACTIVATIONS(X)
#undef X
    case FN_AFFINE: return program_map_with(p, FN_AFFINE, gradient, 0, o->scalar[0], 0);
    case FN_MULTIPLY:
    case FN_DIVIDE: return program_map(p, (function)o->variant, gradient, o->in[1]);
    default: return gradient;
    }
}

static value_id second_operand_gradient(program *p, const op *o, value_id gradient) {
    switch ((function)o->variant) {
    case FN_SUBTRACT: return negated(p, gradient);
    case FN_MULTIPLY: return program_map(p, FN_MULTIPLY, gradient, o->in[0]);
    case FN_DIVIDE:
        return negated(p, program_map(p, FN_DIVIDE, program_map(p, FN_MULTIPLY, gradient, o->out[0]), o->in[1]));
    default: return gradient;
    }
}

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
    back_to_parameters(walk, o, gradient, (op){OP_OUTER, .in = {gradient, x}}, true);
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
    if (wants(walk, o->in[1])) backward_add(walk, o->in[1], negated(p, gradient));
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
    case OP_COLUMNS:
        if (wants(walk, a)) backward_add(walk, a, program_columns(p, gradient, 0, 0, cols));
        if (wants(walk, b)) backward_add(walk, b, program_columns(p, gradient, 0, cols, value_of(p, b)->cols));
        break;
    case OP_SOFTMAX:
        backward_add(walk, a,
                     program_emit(p, (op){OP_SOFTMAX_SLOPE, {gradient, o->out[0]}, .out = {program_value_like(p, a)}}));
        break;
    case OP_PRODUCT: back_through_product(walk, o, gradient); break;
    case OP_RESHAPE: backward_add(walk, a, program_reshape(p, gradient, rows, cols)); break;
    default: break;
    }
}

static bool reads_wanted(const backward_walk *walk, const op *o) {
    for (int i = 0; i < OP_INPUTS; i++)
        if (wants(walk, o->in[i])) return true;
    return false;
}

void backward_run(backward_walk *walk) {
    program *p = walk->program;
    for (int index = 0; index < walk->op_count; index++) {
        const op *o = &p->ops.items[index];
        for (int i = 0; i < OP_OUTPUTS && reads_wanted(walk, o); i++) backward_want(walk, o->out[i]);
    }
    for (int index = walk->op_count - 1; index >= 0 && !p->failed; index--) {
        op o = p->ops.items[index]; /* a copy: the list grows meanwhile */
        if (!reads_wanted(walk, &o)) continue;
        if (op_is_loss(&o)) {
            struct value_gradient rows = walk->of[o.out[1]];
            if (rows.loss_weight != 0) back_through_loss(walk, &o, 0, rows.loss_weight);
            if (rows.sum) back_through_loss(walk, &o, rows.sum, 1);
        } else if (walk->of[o.out[0]].sum) {
            back_through(walk, &o, walk->of[o.out[0]].sum);
        }
    }
}
