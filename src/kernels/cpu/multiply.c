#include "kernels/cpu/multiply.h"
#include "kernels/cpu/blocks.h"

/* Rows that are a page apart crowd into a few of the cache's sets. A copy of them pays once several tiles use it. */
enum { CROWDING_STRIDE = 1024, ROWS_WORTH_A_PANEL = 3 * TILE_ROWS };

/* The plain product keeps sums for this many rows of LANES in registers. */
#ifdef __AVX512F__
enum { BAND_ROWS = 8 };
#elif defined(__SSE2__) && !defined(__AVX2__)
enum { BAND_ROWS = 2 };
#else
enum { BAND_ROWS = 4 };
#endif

/* Rounds as the generated code does, so that it changes no bit if there is no memory for that. */
FORMULA real multiply_add(real a, real b, real c) {
#ifdef __FMA__
    return fma(a, b, c);
#else
    return a * b + c;
#endif
}

FORMULA void plain_band(const gemm_shape *s, const real *a, const real *b, real *c, int rows, int cols) {
    real sums[BAND_ROWS][LANES];
    int64_t a_down = s->a_transposed ? 1 : s->a_stride, a_along = s->a_transposed ? s->a_stride : 1;
    for (int row = 0; row < rows; row++) {
        VECTORIZED for (int col = 0; col < cols; col++) sums[row][col] = s->adds ? c[row * s->c_stride + col] : 0;
    }
    for (int64_t k = 0; k < s->inner; k++, a += a_along, b += s->b_stride) {
        UNROLLED for (int row = 0; row < rows; row++) {
            real factor = a[row * a_down];
            VECTORIZED for (int col = 0; col < cols; col++) sums[row][col] =
                multiply_add(factor, b[col], sums[row][col]);
        }
    }
    for (int row = 0; row < rows; row++) {
        VECTORIZED for (int col = 0; col < cols; col++) c[row * s->c_stride + col] = sums[row][col];
    }
}

FORMULA void plain_columns(const gemm_shape *s, const real *a, const real *b, real *c, int64_t first, int count) {
    int64_t row = 0, a_down = s->a_transposed ? 1 : s->a_stride;
    for (; row + BAND_ROWS <= s->rows; row += BAND_ROWS)
        plain_band(s, a + row * a_down, b + first, c + row * s->c_stride + first, BAND_ROWS, count);
    for (; row + 2 <= s->rows; row += 2)
        plain_band(s, a + row * a_down, b + first, c + row * s->c_stride + first, 2, count);
    if (row < s->rows) plain_band(s, a + row * a_down, b + first, c + row * s->c_stride + first, 1, count);
}

static void plain_gemm(const gemm_shape *s, const real *a, const real *b, real *c) {
    FOR_SHORT_PIECES(0, s->cols, plain_columns, s, a, b, c);
}

static void multiply_tile(gemm_kernel kernel, const gemm_shape *shape, const real *a, const real *b, real *c) {
    if (!kernel) {
        plain_gemm(shape, a, b, c);
        return;
    }
    kernel(b, a, c);
#ifdef __x86_64__
    /* The generated code leaves the vector registers' upper halves set, which slows every SSE call after it. */
    __asm__ volatile("vzeroupper" ::
                         : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
                           "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
#endif
}

/* The generator refuses a stride below a row's length, even for a single row. */
static int32_t gemm_stride(matrix m) { return (int32_t)larger(m.stride, m.cols); }

void multiply_at(const cpu_launch *work, const matrix *left, const matrix *whole, const matrix *result, int flags,
                 real *panel) {
    matrix a = *left, b = *whole, c = *result;
    gemm_shape shape = {0};
    gemm_kernel kernel = NULL;
    bool transposes = flags & PRODUCT_OF_TRANSPOSE;
    int64_t inner = transposes ? a.rows : a.cols, step = even_size(inner, MAX_INNER, 8);
    int64_t a_down = transposes ? 1 : a.stride, a_along = transposes ? a.stride : 1;
    bool copies = panel && c.rows >= ROWS_WORTH_A_PANEL && b.stride >= CROWDING_STRIDE;
    for (int64_t k = 0; k < inner; k += step)
        for (int64_t col = 0; col < c.cols; col += TILE_COLS) {
            matrix right = {b.data + k * b.stride + col, smaller(step, inner - k), smaller(TILE_COLS, c.cols - col),
                            b.stride};
            if (copies) {
                matrix compact = {panel, right.rows, right.cols, TILE_COLS};
                copy_block(right, compact);
                right = compact;
            }
            for (int64_t row = 0; row < c.rows; row += TILE_ROWS) {
                int32_t rows = (int32_t)smaller(TILE_ROWS, c.rows - row), adds = flags & PRODUCT_ADDS || k;
                if (rows != shape.rows || right.cols != shape.cols || right.rows != shape.inner || adds != shape.adds) {
                    shape = (gemm_shape){rows,
                                         (int32_t)right.cols,
                                         (int32_t)right.rows,
                                         gemm_stride(a),
                                         gemm_stride(right),
                                         gemm_stride(c),
                                         transposes,
                                         adds,
                                         sizeof(real) == sizeof(double)};
                    kernel = gemm_find(work->gemms, &shape);
                }
                multiply_tile(kernel, &shape, a.data + row * a_down + k * a_along, right.data,
                              c.data + row * c.stride + col);
            }
        }
}

block_grid grid_over(const cpu_launch *work, int64_t rows, int64_t cols, int64_t most_rows, int64_t most_cols,
                     int64_t copies) {
    block_grid grid = {rows, cols, even_size(rows, most_rows, TILE_ROWS), even_size(cols, most_cols, TILE_COLS)};
    /* Large blocks reuse more, so they are cut only until each thread has two. */
    int64_t threads = pool_threads(work->pool);
    while (threads > 1 && copies * count_blocks(grid) < 2 * threads) {
        if (grid.block_cols > TILE_COLS && grid.block_cols >= grid.block_rows)
            grid.block_cols = round_up(grid.block_cols / 2, TILE_COLS);
        else if (grid.block_rows > TILE_ROWS)
            grid.block_rows = round_up(grid.block_rows / 2, TILE_ROWS);
        else
            break;
    }
    return grid;
}
