#include "core/program.h"

#include "core/callee.h"
#include "core/error.h"

#include <stdlib.h>

wick_status program_init(program *p, wick_type real) {
    *p = (program){.real = real};
    /* Value 0 is a harmless stand-in, so that building can go on after a failed allocation. */
    value none = {.rows = 1, .cols = 1, .stride = 1, .parts = 1, .type_is_fixed = true, .producer = -1};
    return LIST_PUSH(p->values, none) ? WICK_OK : NO_MEMORY();
}

void program_free(program *p) {
    free(p->values.items);
    free(p->ops.items);
    *p = (program){0};
}

int64_t op_rows(const program *p, const op *o) { return value_of(p, o->in[0] ? o->in[0] : o->out[0])->rows; }

const char *op_name(const op *o) {
    static const char *const kinds[] = {[OP_NONE] = "none",
                                        [OP_LOAD] = "load",
                                        [OP_STORE] = "store",
                                        [OP_RANDOM] = "random",
                                        [OP_MAP] = "map",
                                        [OP_DROPOUT] = "dropout",
                                        [OP_COLUMNS] = "columns",
                                        [OP_POSITIONS] = "positions",
                                        [OP_GATHER] = "gather",
                                        [OP_PLACE] = "place",
                                        [OP_ONE_HOT] = "one_hot",
                                        [OP_COUNTED] = "counted",
                                        [OP_MASK] = "mask",
                                        [OP_ROTARY] = "rotary",
                                        [OP_HEAD_DOTS] = "head_dots",
                                        [OP_ALONG_COLUMNS] = "along_columns",
                                        [OP_ALONG_ROWS] = "along_rows",
                                        [OP_TRANSPOSE] = "transpose",
                                        [OP_MATMUL] = "matmul",
                                        [OP_PICK] = "pick",
                                        [OP_OCTAVES] = "octaves",
                                        [OP_ROW_NORM] = "row_norm",
                                        [OP_ROW_NORM_SLOPE] = "row_norm_slope",
                                        [OP_SAMPLE] = "sample",
                                        [OP_ATTENTION] = "attention",
                                        [OP_ATTENTION_SLOPE] = "attention_slope",
                                        [OP_ROW_SUMS] = "row_sums",
                                        [OP_QUANTIZE] = "quantize",
                                        [OP_SQUARES] = "squares",
                                        [OP_SOFTMAX] = "softmax",
                                        [OP_SOFTMAX_SLOPE] = "softmax_slope",
                                        [OP_ARGMAX] = "argmax",
                                        [OP_CROSS_ENTROPY] = "cross_entropy",
                                        [OP_POINT_LOSS] = "point_loss",
                                        [OP_PRODUCT] = "product",
                                        [OP_RESHAPE] = "reshape",
                                        [OP_CONV] = "conv",
                                        [OP_POOL] = "pool",
                                        [OP_SHIFT] = "shift",
                                        [OP_MOMENTS] = "moments",
                                        [OP_COEFFICIENTS] = "coefficients",
                                        [OP_NORMALIZE] = "normalize",
                                        [OP_CONV_OUTER] = "conv_outer",
                                        [OP_BLEND] = "blend",
                                        [OP_OUTER] = "outer",
                                        [OP_COLUMN_SUMS] = "column_sums",
                                        [OP_COLLECT] = "collect",
                                        [OP_UPDATE] = "update",
                                        [OP_PACK] = "pack",
                                        [OP_TALLY] = "tally",
                                        [OP_FINISH] = "finish"};
    return o->kind == OP_CALL ? o->callee->name : kinds[o->kind];
}

value_id program_copy_value(program *p, value v) {
    v.producer = -1;
    if (LIST_PUSH(p->values, v)) return p->values.count - 1;
    p->failed = true;
    return 0;
}

static value_id new_value(program *p, int64_t rows, int64_t cols, wick_type type, bool type_is_fixed) {
    return program_copy_value(p, (value){.rows = rows,
                                         .cols = cols,
                                         .stride = round_up(cols, ROW_ALIGNMENT),
                                         .parts = 1,
                                         .type = type,
                                         .type_is_fixed = type_is_fixed,
                                         .packed_offset = -1});
}

value_id program_value(program *p, int64_t rows, int64_t cols) { return new_value(p, rows, cols, p->real, false); }

value_id program_exact_value(program *p, int64_t rows, int64_t cols) { return new_value(p, rows, cols, p->real, true); }

value_id program_value_at(program *p, space s, int64_t offset, int64_t cols) {
    value_id row = program_exact_value(p, 1, cols);
    if (!row) return 0;
    value_of(p, row)->space = s;
    value_of(p, row)->offset = offset;
    return row;
}

value_id program_value_like(program *p, value_id other) {
    return program_value(p, value_of(p, other)->rows, value_of(p, other)->cols);
}

value_id program_integers(program *p, int64_t rows) { return new_value(p, rows, 1, WICK_INT32, true); }

static void note_producer(program *p, int index) {
    for (int i = 0; i < OP_OUTPUTS; i++)
        if (p->ops.items[index].out[i]) value_of(p, p->ops.items[index].out[i])->producer = index;
}

value_id program_emit(program *p, op o) {
    if (p->failed || !LIST_PUSH(p->ops, o)) {
        p->failed = true;
        return 0;
    }
    note_producer(p, p->ops.count - 1);
    return o.out[0];
}

value_id program_map_with(program *p, function f, value_id a, value_id b, double scalar0, double scalar1) {
    return program_emit(
        p, (op){OP_MAP, {a, b}, {program_value_like(p, a)}, .variant = (int)f, .scalar = {scalar0, scalar1}});
}

value_id program_map(program *p, function f, value_id a, value_id b) { return program_map_with(p, f, a, b, 0, 0); }

/* Whether a value is a buffer that has passed through at most `depth` functions of one operand. */
static bool comes_from_load(const program *p, value_id x, int depth) {
    const op *source = program_producer(p, x);
    if (!source) return false;
    return source->kind == OP_LOAD ||
           (depth && source->kind == OP_MAP && !source->in[1] && comes_from_load(p, source->in[0], depth - 1));
}

value_id program_reshape(program *p, value_id x, int64_t rows, int64_t cols) {
    if (value_of(p, x)->rows == rows && value_of(p, x)->cols == cols) return x;
    const op *source = program_producer(p, x);
    if (source && source->kind == OP_RESHAPE) return program_reshape(p, source->in[0], rows, cols);
    op reshaped = {OP_RESHAPE, .in = {x}};
    /* A buffer can be read in any shape for nothing, which spares a flattened image its padded channels. */
    if (source && comes_from_load(p, x, 2)) {
        reshaped = *source;
        if (reshaped.kind == OP_MAP) reshaped.in[0] = program_reshape(p, reshaped.in[0], rows, cols);
    }
    reshaped.out[0] = program_value(p, rows, cols);
    return program_emit(p, reshaped);
}

value_id program_columns(program *p, value_id a, value_id b, int64_t first, int64_t count) {
    return program_emit(p,
                        (op){OP_COLUMNS, {a, b}, {program_value(p, value_of(p, a)->rows, count)}, .index = (int)first});
}

value_id program_positions(program *p, int64_t rows, int64_t length, int64_t offset, bool follows_clock) {
    return program_emit(p, (op){OP_POSITIONS, .out = {program_integers(p, rows)}, follows_clock, (int)length,
                                .scalar = {(double)offset}});
}

value_id program_gather(program *p, value_id table, value_id indices, int node) {
    value_id found = program_value(p, value_of(p, indices)->rows, value_of(p, table)->cols);
    return program_emit(p, (op){OP_GATHER, {indices, table}, {found}, .index = node});
}

value_id program_affine(program *p, value_id x, double scale, double shift) {
    return program_map_with(p, FN_AFFINE, x, 0, scale, shift);
}

value_id program_filled_like(program *p, value_id x, double number) {
    return program_emit(p, (op){OP_RANDOM, .out = {program_value_like(p, x)}, .scalar = {number}});
}

value_id program_along(program *p, value_id x, along_kind kind, axis_form axis) {
    int64_t rows = value_of(p, x)->rows, cols = value_of(p, x)->cols;
    op o = axis.inner ? (op){OP_ALONG_ROWS, {0, x}, .out = {program_value(p, rows / axis.from * axis.to, cols)}}
                      : (op){OP_ALONG_COLUMNS, {x}, .out = {program_value(p, rows, axis.to)}};
    o.variant = (int)kind;
    o.axis = axis;
    return program_emit(p, o);
}

value_id program_transpose(program *p, value_id x, swap_form swap, int64_t cols) {
    value_id result = program_value(p, value_of(p, x)->rows * value_of(p, x)->cols / cols, cols);
    return program_emit(p, (op){OP_TRANSPOSE, {0, x}, {result}, .swap = swap});
}

value_id program_transpose_each(program *p, value_id x, int64_t rows) {
    return program_transpose(p, x, (swap_form){(int32_t)rows, 1, (int32_t)value_of(p, x)->cols, 1}, rows);
}

value_id program_matmul(program *p, value_id left, value_id right, int64_t rows) {
    value_id result = program_value(p, value_of(p, left)->rows, value_of(p, right)->cols);
    return program_emit(p, (op){OP_MATMUL, {left, right}, {result}, .index = (int)rows});
}

value_id program_keep_exact(program *p, value_id x) {
    value_of(p, x)->type_is_fixed = true;
    return x;
}

value_id program_exact_map(program *p, function f, value_id a, value_id b, double scalar0, double scalar1) {
    return program_keep_exact(p, program_map_with(p, f, a, b, scalar0, scalar1));
}

value_id program_column_sums(program *p, value_id x) {
    return program_emit(p, (op){OP_COLUMN_SUMS, {x}, .out = {program_exact_value(p, 1, value_of(p, x)->cols)}});
}

value_id program_moments(program *p, value_id x, value_id gradient, value_id coefficients, int64_t sets) {
    value_id moments = program_exact_value(p, sets * MOMENT_SIZE, value_of(p, x)->cols);
    return program_emit(p, (op){OP_MOMENTS, {x, gradient, coefficients}, {moments}, .index = (int)sets});
}

void program_index(program *p) {
    FOR_EACH (v, p->values) {
        v->producer = v->last_reader = -1;
        v->readers = 0;
    }
    int kept = 0;
    FOR_EACH (o, p->ops) {
        if (o->kind == OP_NONE) continue;
        p->ops.items[kept] = *o;
        for (int i = 0; i < OP_INPUTS; i++)
            for (value_id read = o->in[i]; read; read = value_of(p, read)->base) {
                value_of(p, read)->readers++;
                value_of(p, read)->last_reader = kept;
            }
        note_producer(p, kept++);
    }
    p->ops.count = kept;
}

op *program_producer(const program *p, value_id id) {
    int index = value_of(p, id)->producer;
    return index < 0 ? NULL : &p->ops.items[index];
}
