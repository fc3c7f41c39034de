/* Layer norm and RMS norm. A row's sums are kept in double. */
#include "kernels/formulas/row_norm.h"

#include "kernels/cpu/variant.h"

#include <string.h>

static void normalize_rows(const cpu_launch *work, const op *o, span rows) {
    matrix in = operand_of(work, o->in[0]), results = operand_of(work, o->out[0]), all = operand_of(work, o->out[1]);
    const real *weight = matrix_of(work, o->in[2]).data, *bias = matrix_of(work, o->in[3]).data;
    int64_t cols = in.cols;
    real pivots[TILE_ROWS] = {0};
    /* A pass at a time, so that one row need not wait for the end of the sum before. */
    for (int64_t i = 0; o->variant && i < rows.count; i++) {
        const real *x = in.data + (rows.first + i) * in.stride;
        double sum = 0;
        ADD_UP(sum, col, cols, x[col]);
        pivots[i] = R(sum / (double)cols);
    }
    for (int64_t i = 0; i < rows.count; i++) {
        const real *x = in.data + (rows.first + i) * in.stride;
        real *statistics = all.data + (rows.first + i) * all.stride;
        double pivot = pivots[i], sum = 0, squares = 0;
        ADD_UP(sum, col, cols, x[col] - pivot);
        ADD_UP(squares, col, cols, (x[col] - pivot) * (x[col] - pivot));
        row_statistics(o->variant, R(cols), R(pivot), R(sum), R(squares), R(o->scalar[0]), statistics, statistics + 1);
    }
    for (int64_t row = rows.first; row < end_of(rows); row++) {
        const real *x = in.data + row * in.stride, mean = all.data[row * all.stride],
                   inverse = all.data[row * all.stride + 1];
        real *out = results.data + row * results.stride;
        for (int64_t col = 0; col < cols; col++)
            out[col] = standardized(x[col], mean, inverse) * (weight ? weight[col] : 1) + (bias ? bias[col] : 0);
    }
}

static void slope_rows(const cpu_launch *work, const op *o, span rows) {
    matrix gradients = operand_of(work, o->in[0]), in = operand_of(work, o->in[1]), all = operand_of(work, o->in[3]),
           addends = matrix_of(work, o->in[SLOPE_ADDEND]), results = operand_of(work, o->out[0]);
    const real *weight = matrix_of(work, o->in[2]).data;
    int64_t cols = in.cols;
    real *sums[2] = {0};
    for (int i = 0; i < 2; i++)
        if (o->out[1 + i])
            sums[i] = memset(part_of(work, o->out[1 + i], rows.first / TILE_ROWS), 0, (size_t)cols * sizeof(real));
    for (int64_t row = rows.first; row < end_of(rows); row++) {
        const real *gradient = gradients.data + row * gradients.stride, *x = in.data + row * in.stride,
                   *addend = row_of(addends, row), mean = all.data[row * all.stride],
                   inverse = all.data[row * all.stride + 1];
        real *out = results.data + row * results.stride;
        for (int64_t col = 0; col < cols; col++) out[col] = gradient[col] * (weight ? weight[col] : 1);
        for (int64_t col = 0; sums[0] && col < cols; col++) sums[0][col] += gradient[col];
        for (int64_t col = 0; sums[1] && col < cols; col++)
            sums[1][col] += gradient[col] * standardized(x[col], mean, inverse);
        double plain = 0, products = 0;
        if (o->variant) ADD_UP(plain, col, cols, out[col]);
        ADD_UP(products, col, cols, out[col] * standardized(x[col], mean, inverse));
        real plain_mean = R(plain / (double)cols), product_mean = R(products / (double)cols);
        for (int64_t col = 0; col < cols; col++)
            out[col] =
                row_norm_slope(out[col], standardized(x[col], mean, inverse), inverse, plain_mean, product_mean) +
                (addend ? addend[col] : 0);
    }
}

void row_norm_rows(const cpu_launch *work, const op *o, span rows) {
    (o->kind == OP_ROW_NORM ? normalize_rows : slope_rows)(work, o, rows);
}
