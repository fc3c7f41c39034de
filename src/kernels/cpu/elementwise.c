#include "kernels/formulas/elementwise.h"
#include "kernels/cpu/variant.h"
#include "kernels/formulas/random.h"

#include <string.h>

void map_span(const op *o, const real *a, const real *b, real *out, int64_t count) {
    real scalar0 = R(o->scalar[0]), scalar1 = R(o->scalar[1]);
    if (!b) b = a;
    switch ((function)o->variant) {
#define FUNCTION_CASE(f)                                                                              \
    case f:                                                                                           \
        for (int64_t i = 0; i < count; i++) out[i] = apply_function(f, a[i], b[i], scalar0, scalar1); \
        break;
        ALL_FUNCTION_CASES
#undef FUNCTION_CASE
    }
}

static void drop_row(const run_clock *clock, const op *o, int64_t row, const real *in, real *out, int64_t cols) {
    int64_t groups = divide_up(cols, 8);
    for (int64_t group = 0; group < groups; group++) {
        random_bits bits = draw_from(clock, op_draws(o), (uint32_t)(row * groups + group));
        for (int64_t col = group * 8; col < smaller(group * 8 + 8, cols); col++)
            out[col] = dropout_value(in[col], bits, (int)(col % 8), R(o->scalar[0]), R(o->scalar[1]));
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
    matrix a = matrix_of(work, o->in[0]), b = matrix_of(work, o->in[1]), out = matrix_of(work, o->out[0]);
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        real *result = row_of(out, row);
        switch (o->kind) {
        case OP_MAP: map_span(o, row_of(a, row), row_of(b, row), result, out.cols); break;
        case OP_DROPOUT: drop_row(&work->run->clock, o, row, row_of(a, row), result, out.cols); break;
        case OP_RANDOM: draw_row(&work->run->clock, o, row, result, out.cols); break;
        case OP_RESHAPE: reshape_row(a, row, result, out.cols); break;
        default:
            for (int64_t col = 0, from = o->index; col < out.cols; col++, from++)
                result[col] = from < a.cols ? row_of(a, row)[from] : row_of(b, row)[from - a.cols];
        }
    }
}
