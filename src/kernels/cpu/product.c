/* Products with their bias and function. */
#include "kernels/cpu/blocks.h"
#include "kernels/cpu/multiply.h"

enum { BLOCK_ROWS = 256, BLOCK_COLS = 512 };

void finish_product(const cpu_launch *work, const op *o, span rows, span cols) {
    matrix sums = block_of(sums_of(work, o), rows, cols);
    if (o->in[2]) add_block(block_of(matrix_of(work, o->in[2]), rows, cols), sums);
    if (o->variant != FN_COPY)
        map_block(o, sums, block_of(matrix_of(work, o->in[3]), rows, cols),
                  block_of(operand_of(work, o->out[0]), rows, cols));
}

void product_block(const cpu_launch *work, const op *o, span rows, span cols) {
    matrix a = rows_of(operand_of(work, o->in[0]), rows), b = operand_of(work, o->in[1]), sums = sums_of(work, o);
    real *panel = rows.count > TILE_ROWS ? scratch_of(work) : NULL;
    for (span own = {cols.first}; own.first < end_of(cols); own.first += own.count) {
        own.count = smaller(TILE_COLS, end_of(cols) - own.first);
        multiply(work, a, block_of(b, (span){0, a.cols}, own), block_of(sums, rows, own), PRODUCT_SETS, panel);
        finish_product(work, o, rows, own);
    }
}

static block_grid product_grid(const cpu_launch *work, const op *o) {
    matrix out = operand_of(work, o->out[0]);
    return grid_over(work, out.rows, out.cols, BLOCK_ROWS, BLOCK_COLS, 1);
}

static int64_t count_product_blocks(const cpu_launch *work, const op *o) { return count_blocks(product_grid(work, o)); }

static void product_piece(const cpu_launch *work, const op *o, int64_t piece) {
    block_grid grid = product_grid(work, o);
    product_block(work, o, block_rows(grid, piece), block_cols(grid, piece));
}

void run_product(const cpu_launch *work) {
    const op *o = launch_op(work->plan, work->launch);
    matrix a = operand_of(work, o->in[0]);
    for_each_piece(work, count_product_blocks, product_piece, a.rows * a.cols * operand_of(work, o->out[0]).cols);
}
