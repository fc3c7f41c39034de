/* Products and weight gradients, a tile at a time. */
#include "kernels/cpu/variant.h"

#include <string.h>

enum { INNER_BLOCK = 256 };

static void plain_gemm(const gemm_shape *s, const real *a, const real *b, real *c) {
    for (int64_t row = 0; row < s->rows; row++) {
        real *out = c + row * s->c_stride;
        if (!s->adds) memset(out, 0, (size_t)s->cols * sizeof(real));
        for (int64_t k = 0; k < s->inner; k++) {
            real factor = s->a_transposed ? a[k * s->a_stride + row] : a[row * s->a_stride + k];
            for (int64_t col = 0; col < s->cols; col++) out[col] += factor * b[k * s->b_stride + col];
        }
    }
}

void multiply(const cpu_launch *work, gemm_shape shape, const real *a, const real *b, real *c) {
    int64_t inner = shape.inner;
    shape.is_double = sizeof(real) == sizeof(double);
    for (int64_t k = 0; k < inner; k += INNER_BLOCK, shape.adds = true) {
        shape.inner = (int32_t)smaller(INNER_BLOCK, inner - k);
        const real *a_block = a + k * (shape.a_transposed ? shape.a_stride : 1), *b_block = b + k * shape.b_stride;
        gemm_kernel kernel = gemm_find(work->gemms, &shape);
        if (!kernel) {
            plain_gemm(&shape, a_block, b_block, c);
            continue;
        }
        kernel(b_block, a_block, c);
#ifdef __x86_64__
        /* The generated code leaves the vector registers' upper halves set, which slows every SSE call after it. */
        __asm__ volatile("vzeroupper" ::
                             : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
                               "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
#endif
    }
}

void product_tile(const cpu_launch *work, const op *o, span rows, span cols) {
    value_id bare_id = o->out[1] ? o->out[1] : o->out[0];
    matrix a = matrix_of(work, o->in[0]), bias = matrix_of(work, o->in[2]), other = matrix_of(work, o->in[3]);
    matrix bare = matrix_of(work, bare_id), out = matrix_of(work, o->out[0]);
    for (int64_t row = rows.first; bias.data && row < rows.first + rows.count; row++)
        memcpy(row_of(bare, row) + cols.first, bias.data + cols.first, (size_t)cols.count * sizeof(real));
    gemm_shape shape = {(int32_t)rows.count,
                        (int32_t)cols.count,
                        (int32_t)a.cols,
                        (int32_t)stride_of(work, o->in[0]),
                        (int32_t)stride_of(work, o->in[1]),
                        (int32_t)stride_of(work, bare_id),
                        .adds = bias.data != NULL};
    multiply(work, shape, row_of(a, rows.first), matrix_of(work, o->in[1]).data + cols.first,
             row_of(bare, rows.first) + cols.first);
    for (int64_t row = rows.first; o->variant != FN_COPY && row < rows.first + rows.count; row++)
        map_span(o, row_of(bare, row) + cols.first, other.data ? row_of(other, row) + cols.first : NULL,
                 row_of(out, row) + cols.first, cols.count);
}

void sum_columns(const cpu_launch *work, matrix in, span rows, span cols, real *sums) {
    double totals[GRADIENT_TILE] = {0};
    for (int64_t row = rows.first; row < rows.first + rows.count; row++)
        for (int64_t col = 0; col < cols.count; col++) totals[col] += row_of(in, row)[cols.first + col];
    for (int64_t col = 0; col < cols.count; col++) sums[cols.first + col] = R(totals[col]);
    check_finite(work, sums + cols.first, cols.count);
}

static int64_t count_gradient_tiles(const cpu_launch *work, const op *o) {
    const value *result = value_of(&work->plan->program, o->out[0]);
    return result->parts * divide_up(result->rows, GRADIENT_TILE) * divide_up(result->cols, GRADIENT_TILE);
}

static void gradient_tile(const cpu_launch *work, const op *o, int64_t tile) {
    const value *result = value_of(&work->plan->program, o->out[0]);
    matrix a = matrix_of(work, o->in[0]);
    int64_t across = divide_up(result->cols, GRADIENT_TILE), down = divide_up(result->rows, GRADIENT_TILE);
    int64_t part = tile / across / down;
    span batch = share_of(part, result->parts, a.rows);
    span rows = span_of(tile / across % down, GRADIENT_TILE, result->rows),
         cols = span_of(tile % across, GRADIENT_TILE, result->cols);
    if (o->kind == OP_COLUMN_SUMS) {
        sum_columns(work, a, batch, cols, part_of(work, o->out[0], part));
        return;
    }
    real *out = part_of(work, o->out[0], part) + rows.first * result->stride + cols.first;
    gemm_shape shape = {(int32_t)rows.count,
                        (int32_t)cols.count,
                        (int32_t)batch.count,
                        (int32_t)stride_of(work, o->in[0]),
                        (int32_t)stride_of(work, o->in[1]),
                        (int32_t)result->stride,
                        .a_transposed = true};
    multiply(work, shape, row_of(a, batch.first) + rows.first,
             row_of(matrix_of(work, o->in[1]), batch.first) + cols.first, out);
    for (int64_t row = 0; row < rows.count; row++) check_finite(work, out + row * result->stride, cols.count);
    if (o->out[1] && cols.first == 0) sum_columns(work, a, batch, rows, part_of(work, o->out[1], part));
}

void run_gradients(const cpu_launch *work) {
    int64_t cost = 0;
    FOR_OPS (o, work->plan, work->launch) {
        matrix a = matrix_of(work, o->in[0]);
        cost += a.rows * a.cols * larger(16, matrix_of(work, o->in[1]).cols);
    }
    for_each_piece(work, count_gradient_tiles, gradient_tile, cost);
}
