#include "kernels/formulas/elementwise.h"
#include "kernels/cpu/draws.h"
#include "kernels/cpu/variant.h"

#include <string.h>

FORMULA void map_with(function f, const op *o, matrix a, matrix b, matrix out) {
    real scalar0 = R(o->scalar[0]), scalar1 = R(o->scalar[1]);
    for (int64_t row = 0; row < out.rows; row++, a.data += a.stride, b.data += b.stride, out.data += out.stride) {
        VECTORIZED for (int64_t i = 0; i < out.cols; i++) out.data[i] =
            apply_function(f, a.data[i], b.data[i], scalar0, scalar1);
    }
}

void map_block_at(const op *o, const matrix *first, const matrix *second, const matrix *result) {
    matrix a = *first, b = *(second->rows ? second : first), out = *result;
    if (a.stride == out.cols && b.stride == out.cols && out.stride == out.cols)
        out = (matrix){out.data, 1, out.rows * out.cols};
    switch ((function)o->variant) {
#define FUNCTION_CASE(f) \
    case f: map_with(f, o, a, b, out); break;
        ALL_FUNCTION_CASES
#undef FUNCTION_CASE
    }
}

/* A draw is for eight neighbours, and rows are padded to eight, so it goes through the padding too. */
static void drop_rows(const run_clock *clock, const op *o, span rows, matrix in, matrix out) {
    int64_t groups = divide_up(out.cols, 8), total = rows.count * groups;
    const real *from = row_of(in, rows.first), rate = R(o->scalar[0]), scale = R(o->scalar[1]);
    real *to = row_of(out, rows.first);
    for (int64_t first = 0; first < total; first += DRAWS, from += 8 * DRAWS, to += 8 * DRAWS) {
        uint32_t elements[DRAWS], words[DRAWS][4];
        for (int i = 0; i < DRAWS; i++) elements[i] = (uint32_t)(rows.first * groups + first) + i;
        draw_table drawn = draw_many(clock, op_draws(o), elements);
        for (int i = 0; i < DRAWS; i++)
            for (int word = 0; word < 4; word++) words[i][word] = drawn.words[word][i];
        int64_t pairs = 4 * smaller(DRAWS, total - first);
        VECTORIZED for (int64_t i = 0; i < pairs; i++) {
            to[2 * i] = dropped_by_word(from[2 * i], ((uint32_t *)words)[i], 0, rate, scale);
            to[2 * i + 1] = dropped_by_word(from[2 * i + 1], ((uint32_t *)words)[i], 1, rate, scale);
        }
    }
}

static void draw_row(const run_clock *clock, const op *o, int64_t row, real *out, int64_t cols) {
    int64_t groups = divide_up(cols, 4);
    for (int64_t group = 0; group < groups; group++) {
        real drawn[4];
        random_bits bits = draw_from(clock, op_draws(o), (uint32_t)(row * groups + group));
        draw_values((distribution)o->variant, bits, R(o->scalar[0]), R(o->scalar[1]), drawn);
        memcpy(out + group * 4, drawn, (size_t)span_of(group, 4, cols).count * sizeof(real));
    }
}

static void reshape_row(matrix in, int64_t row, real *out, int64_t cols) {
    for (int64_t done = 0, count; done < cols; done += count) {
        int64_t place = row * cols + done;
        count = smaller(cols - done, in.cols - place % in.cols);
        memcpy(out + done, row_of(in, place / in.cols) + place % in.cols, (size_t)count * sizeof(real));
    }
}

void map_rows(const cpu_launch *work, const op *o, span rows) {
    matrix a = matrix_of(work, o->in[0]), b = matrix_of(work, o->in[1]), out = operand_of(work, o->out[0]);
    if (o->kind == OP_MAP)
        map_block(o, rows_of(operand_of(work, o->in[0]), rows), rows_of(b, rows), rows_of(out, rows));
    if (o->kind == OP_DROPOUT) drop_rows(&work->run->clock, o, rows, a, out);
    if (o->kind == OP_MAP || o->kind == OP_DROPOUT) return;
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        real *result = row_of(out, row);
        switch (o->kind) {
        case OP_RANDOM: draw_row(&work->run->clock, o, row, result, out.cols); break;
        case OP_RESHAPE: reshape_row(operand_of(work, o->in[0]), row, result, out.cols); break;
        default:
            for (int64_t col = 0, from = o->index; col < out.cols; col++, from++)
                result[col] = from < a.cols ? row_of(a, row)[from] : row_of(b, row)[from - a.cols];
        }
    }
}
