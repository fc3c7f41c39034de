/* Ops along an axis, transposes, picks, octaves and products of two nodes. */
#include "kernels/cpu/variant.h"
#include "kernels/formulas/axes.h"

#include <string.h>

static real reduce(along_kind kind, const real *in, int64_t count, int64_t step) {
    double sum = 0;
    real peak = *in;
    for (int64_t i = 0; kind == ALONG_SUM && i < count; i++) sum += in[i * step];
    for (int64_t i = 1; kind == ALONG_MAX && i < count; i++) peak = combine_along(kind, peak, in[i * step]);
    return kind == ALONG_SUM ? R(sum) : peak;
}

static void along_columns(const op *o, const real *in, real *out) {
    along_kind kind = (along_kind)o->variant;
    for (int32_t col = 0; col < o->axis.to; col++) {
        int32_t place = source_place(kind, o->axis, col);
        out[col] = kind >= ALONG_SUM                    ? reduce(kind, in, o->axis.from, 1)
                   : place >= 0 && place < o->axis.from ? in[place]
                                                        : 0;
    }
}

static void along_rows(const op *o, matrix in, int64_t row, real *out) {
    along_kind kind = (along_kind)o->variant;
    int32_t first = source_row_along(kind, o->axis, (int32_t)row);
    for (int64_t col = 0; col < in.cols; col++)
        out[col] = first < 0 ? 0
                             : reduce(kind == ALONG_SUM ? kind : ALONG_MAX, row_of(in, first) + col,
                                      kind >= ALONG_SUM ? o->axis.from : 1, o->axis.inner * in.stride);
}

static void transpose_row(const op *o, matrix in, int64_t row, real *out, int64_t cols) {
    for (int64_t col = 0; col < cols; col++) {
        uint32_t element = swapped_element(o->swap, (uint32_t)(row * cols + col));
        out[col] = row_of(in, element / in.cols)[element % in.cols];
    }
}

static void matmul_row(const op *o, const real *left, int64_t inner, matrix right, int64_t row, real *out) {
    memset(out, 0, (size_t)right.cols * sizeof(real));
    for (int64_t k = 0; k < inner; k++) {
        const real *terms = row_of(right, row / o->index * inner + k);
        for (int64_t col = 0; col < right.cols; col++) out[col] += left[k] * terms[col];
    }
}

static void pick_row(const cpu_launch *work, const op *o, matrix in, int64_t row, real *out, int64_t cols) {
    int32_t label = *integer_at(work, o->in[0], row);
    if (o->transposed) {
        for (int64_t col = 0; col < cols; col++) out[col] = col == label ? *row_of(in, row) : 0;
        return;
    }
    bool valid = label >= 0 && label < in.cols;
    if (!valid && o->variant) report_label(work, o->index, label);
    *out = valid ? row_of(in, row)[label] : o->variant ? R(NAN) : 0;
}

static void octaves_row(const op *o, const real *in, real *out, int64_t cols) {
    for (int64_t col = 0; col < cols; col++) {
        out[col] = o->transposed ? 0 : octave_angle(in[col / o->index], (int)(col % o->index), R(o->scalar[0]));
        for (int i = 0; o->transposed && i < o->index; i++) out[col] += octave_term(in[col * o->index + i], i);
    }
}

void general_rows(const cpu_launch *work, const op *o, span rows) {
    matrix a = matrix_of(work, o->in[0]), b = matrix_of(work, o->in[1]), results = matrix_of(work, o->out[0]);
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        real *out = (real *)data_of(work, o->out[0]) + row * results.stride;
        const real *in = (real *)data_of(work, o->in[0]) + row * a.stride;
        switch (o->kind) {
        case OP_ALONG_COLUMNS: along_columns(o, in, out); break;
        case OP_ALONG_ROWS: along_rows(o, b, row, out); break;
        case OP_TRANSPOSE: transpose_row(o, operand_of(work, o->in[1]), row, out, results.cols); break;
        case OP_MATMUL: matmul_row(o, in, a.cols, b, row, out); break;
        case OP_PICK: pick_row(work, o, b, row, out, results.cols); break;
        default: octaves_row(o, in, out, results.cols);
        }
    }
}
