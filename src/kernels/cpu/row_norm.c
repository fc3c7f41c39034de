/* Layer norm and RMS norm. A row's sums are kept in double. */
#include "kernels/formulas/row_norm.h"

#include "kernels/cpu/variant.h"

#include <string.h>

static const real *row_in(const cpu_launch *work, value_id x, int64_t row) {
    return (real *)data_of(work, x) + row * stride_of(work, x);
}

static void normalize_row(const cpu_launch *work, const op *o, int64_t row, int64_t cols) {
    const real *x = row_in(work, o->in[0], row), *weight = matrix_of(work, o->in[2]).data,
               *bias = matrix_of(work, o->in[3]).data;
    real *out = (real *)row_in(work, o->out[0], row), *statistics = (real *)row_in(work, o->out[1], row);
    double pivot = 0, sum = 0, squares = 0;
    for (int64_t col = 0; o->variant && col < cols; col++) pivot += x[col];
    pivot = R(pivot / (double)cols);
    for (int64_t col = 0; col < cols; col++) {
        sum += x[col] - pivot;
        squares += (x[col] - pivot) * (x[col] - pivot);
    }
    row_statistics(o->variant, R(cols), R(pivot), R(sum), R(squares), R(o->scalar[0]), &statistics[0], &statistics[1]);
    for (int64_t col = 0; col < cols; col++)
        out[col] =
            standardized(x[col], statistics[0], statistics[1]) * (weight ? weight[col] : 1) + (bias ? bias[col] : 0);
}

static void slope_row(const cpu_launch *work, const op *o, int64_t row, int64_t cols, real *const *sums) {
    const real *gradient = row_in(work, o->in[0], row), *x = row_in(work, o->in[1], row),
               *weight = matrix_of(work, o->in[2]).data, *addend = row_of(matrix_of(work, o->in[SLOPE_ADDEND]), row),
               mean = row_in(work, o->in[3], row)[0], inverse = row_in(work, o->in[3], row)[1];
    real *out = (real *)row_in(work, o->out[0], row);
    double plain = 0, products = 0;
    for (int64_t col = 0; col < cols; col++) {
        real standard = standardized(x[col], mean, inverse);
        out[col] = gradient[col] * (weight ? weight[col] : 1);
        plain += out[col];
        products += out[col] * standard;
        if (sums[0]) sums[0][col] += gradient[col];
        if (sums[1]) sums[1][col] += gradient[col] * standard;
    }
    real plain_mean = o->variant ? R(plain / (double)cols) : 0, product_mean = R(products / (double)cols);
    for (int64_t col = 0; col < cols; col++)
        out[col] = row_norm_slope(out[col], standardized(x[col], mean, inverse), inverse, plain_mean, product_mean) +
                   (addend ? addend[col] : 0);
}

void row_norm_rows(const cpu_launch *work, const op *o, span rows) {
    int64_t cols = matrix_of(work, o->in[0]).cols;
    real *sums[2] = {0};
    for (int i = 0; i < 2 && o->kind == OP_ROW_NORM_SLOPE; i++)
        if (o->out[1 + i])
            sums[i] = memset(part_of(work, o->out[1 + i], rows.first / CPU_TILE_ROWS), 0, (size_t)cols * sizeof(real));
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        if (o->kind == OP_ROW_NORM)
            normalize_row(work, o, row, cols);
        else
            slope_row(work, o, row, cols, sums);
    }
}
