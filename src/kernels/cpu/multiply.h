/* Products of blocks. */
#pragma once

#include "kernels/cpu/variant.h"

#define multiply_at VARIANT(multiply_at)
#define grid_over VARIANT(grid_over)

/* A product goes in tiles, so where a larger one is cut along their borders changes no bit. */
enum { TILE_COLS = 64, MAX_INNER = 384, PANEL_REALS = MAX_INNER * TILE_COLS };
typedef enum { PRODUCT_SETS = 0, PRODUCT_ADDS = 1, PRODUCT_OF_TRANSPOSE = 2 } product_flags;
/* c = a * b, or by the flags c += and a^T. With a `panel` of PANEL_REALS, it copies b there where that pays. */
void multiply_at(const cpu_launch *work, const matrix *a, const matrix *b, const matrix *c, int flags, real *panel);
FORMULA void multiply(const cpu_launch *work, matrix a, matrix b, matrix c, int flags, real *panel) {
    multiply_at(work, BY_ADDRESS(a), BY_ADDRESS(b), BY_ADDRESS(c), flags, panel);
}

/* A product's result, in blocks of whole tiles. */
typedef struct {
    int64_t rows, cols, block_rows, block_cols;
} block_grid;

/* The blocks depend on the number of threads, which have `copies` such results to share. */
block_grid grid_over(const cpu_launch *work, int64_t rows, int64_t cols, int64_t most_rows, int64_t most_cols,
                     int64_t copies);
static inline int64_t blocks_across(block_grid g) { return divide_up(g.cols, g.block_cols); }
static inline int64_t count_blocks(block_grid g) { return divide_up(g.rows, g.block_rows) * blocks_across(g); }
static inline span block_rows(block_grid g, int64_t i) { return span_of(i / blocks_across(g), g.block_rows, g.rows); }
static inline span block_cols(block_grid g, int64_t i) { return span_of(i % blocks_across(g), g.block_cols, g.cols); }
