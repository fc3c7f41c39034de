#include "kernels/cpu/blocks.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

typedef enum { MOVE_COPY, MOVE_ADD, MOVE_ZEROS } move_kind;

FORMULA void move_columns(move_kind kind, matrix from, matrix to, int64_t first, int count) {
    for (int64_t row = 0; row < to.rows; row++) {
        const real *in = from.data + row * from.stride + first;
        real *out = to.data + row * to.stride + first;
        VECTORIZED for (int i = 0; i < count; i++) out[i] = kind == MOVE_COPY  ? in[i]
                                                            : kind == MOVE_ADD ? out[i] + in[i]
                                                                               : 0;
    }
}

void copy_block(matrix from, matrix to) { FOR_PIECES(to.cols, move_columns, MOVE_COPY, from, to); }
void add_block_at(const matrix *from, const matrix *to) { FOR_PIECES(to->cols, move_columns, MOVE_ADD, *from, *to); }
void clear_block(matrix to) { FOR_PIECES(to.cols, move_columns, MOVE_ZEROS, to, to); }

FORMULA void transpose_plainly(const real *from, int64_t from_stride, matrix to) {
    for (int64_t row = 0; row < to.rows; row++)
        for (int64_t col = 0; col < to.cols; col++) to.data[row * to.stride + col] = from[col * from_stride + row];
}

/* Eight rows of four become four rows of eight. */
FORMULA void transpose_piece(const real *from, int64_t from_stride, real *to, int64_t to_stride) {
#ifdef __AVX2__
    if (sizeof(real) == sizeof(float)) {
        const float *in = (const float *)from;
        __m256 rows[4];
        for (int i = 0; i < 4; i++) rows[i] = _mm256_loadu2_m128(in + (i + 4) * from_stride, in + i * from_stride);
        __m256 low[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])},
               high[] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
        _mm256_storeu_ps((float *)to, _mm256_shuffle_ps(low[0], low[1], 0x44));
        _mm256_storeu_ps((float *)to + to_stride, _mm256_shuffle_ps(low[0], low[1], 0xee));
        _mm256_storeu_ps((float *)to + 2 * to_stride, _mm256_shuffle_ps(high[0], high[1], 0x44));
        _mm256_storeu_ps((float *)to + 3 * to_stride, _mm256_shuffle_ps(high[0], high[1], 0xee));
        return;
    }
#endif
    transpose_plainly(from, from_stride, (matrix){to, 4, 8, to_stride});
}

void transpose_block(matrix from, matrix to) {
    int64_t rows = to.rows / 4 * 4, cols = to.cols / 8 * 8;
    for (int64_t row = 0; row < rows; row += 4)
        for (int64_t col = 0; col < cols; col += 8)
            transpose_piece(from.data + col * from.stride + row, from.stride, to.data + row * to.stride + col,
                            to.stride);
    if (cols < to.cols)
        transpose_plainly(from.data + cols * from.stride, from.stride,
                          (matrix){to.data + cols, rows, to.cols - cols, to.stride});
    if (rows < to.rows)
        transpose_plainly(from.data + rows, from.stride,
                          (matrix){to.data + rows * to.stride, to.rows - rows, to.cols, to.stride});
}

/* Inf or NaN times 0 is NaN, which stays in the sum. */
FORMULA void check_columns(matrix m, real *sums, int64_t first, int count) {
    for (int64_t row = 0; row < m.rows; row++) {
        VECTORIZED for (int i = 0; i < count; i++) sums[i] += m.data[row * m.stride + first + i] * 0;
    }
}

void check_block(const cpu_launch *work, matrix m) {
    real sums[LONG_PIECE] = {0};
    if (m.stride == m.cols) m = (matrix){m.data, 1, m.rows * m.cols};
    FOR_PIECES(m.cols, check_columns, m, sums);
    int bad = 0;
    for (int i = 0; i < COUNT_OF(sums); i++) bad |= sums[i] != 0;
    if (bad) raise_alarm(work, ALARM_NOT_FINITE);
}

FORMULA void add_columns(matrix in, double *totals, int64_t first, int count) {
    real sums[LONG_PIECE];
    VECTORIZED for (int i = 0; i < count; i++) sums[i] = 0;
    for (int64_t row = 0; row < in.rows; row++) {
        VECTORIZED for (int i = 0; i < count; i++) sums[i] += in.data[row * in.stride + first + i];
    }
    VECTORIZED for (int i = 0; i < count; i++) totals[first + i] += sums[i];
}

void add_column_sums(matrix in, double *totals) {
    for (int64_t i = 0; i * SHORT_SUM < in.rows; i++)
        FOR_PIECES(in.cols, add_columns, rows_of(in, span_of(i, SHORT_SUM, in.rows)), totals);
}

void store_sums(const cpu_launch *work, const double *totals, real *sums, int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] = R(totals[i]);
    check_block(work, (matrix){sums, 1, count});
}
