/* The gradients of weights and biases. */
#include "kernels/cpu/blocks.h"
#include "kernels/cpu/multiply.h"

/* The batch passes through a block of the result in slices, so each operand is read once for many tiles. */
enum { BLOCK_SIDE = 384, SLICE_ROWS = 128, SLICE_STRIDE = BLOCK_SIDE + LANES };
_Static_assert(PANEL_REALS + SLICE_ROWS * SLICE_STRIDE <= SCRATCH_REALS, "a slice follows the panel");

static block_grid gradient_grid(const cpu_launch *work, const op *o) {
    const value *result = value_of(&work->plan->program, o->out[0]);
    return grid_over(work, result->rows, result->cols, BLOCK_SIDE, BLOCK_SIDE, result->parts);
}

static int64_t count_gradient_blocks(const cpu_launch *work, const op *o) {
    return value_of(&work->plan->program, o->out[0])->parts * count_blocks(gradient_grid(work, o));
}

/* sums = a^T * b. Where `totals` is given, a's column sums are added to it. */
static void sum_outer_products(const cpu_launch *work, matrix a, matrix b, matrix sums, double *totals) {
    real *panel = scratch_of(work);
    for (int64_t i = 0; i * SLICE_ROWS < a.rows; i++) {
        span rows = span_of(i, SLICE_ROWS, a.rows);
        matrix slice = rows_of(a, rows);
        /* Rows that are far apart crowd into a few of the cache's sets. */
        if (a.stride > BLOCK_SIDE && b.cols > TILE_COLS) {
            slice = (matrix){panel + PANEL_REALS, rows.count, a.cols, SLICE_STRIDE};
            copy_block(rows_of(a, rows), slice);
        }
        multiply(work, slice, rows_of(b, rows), sums, PRODUCT_OF_TRANSPOSE | (i ? PRODUCT_ADDS : 0), panel);
        if (totals) add_column_sums(slice, totals);
    }
    check_block(work, sums);
}

static void gradient_block(const cpu_launch *work, const op *o, int64_t piece) {
    block_grid grid = gradient_grid(work, o);
    int64_t part = piece / count_blocks(grid), block = piece % count_blocks(grid);
    matrix a = operand_of(work, o->in[0]), result = operand_of(work, o->out[0]);
    span batch = share_of(part, value_of(&work->plan->program, o->out[0])->parts, a.rows),
         rows = block_rows(grid, block), cols = block_cols(grid, block);
    double totals[BLOCK_SIDE] = {0};
    result.data = part_of(work, o->out[0], part);
    if (o->kind == OP_COLUMN_SUMS) {
        add_column_sums(block_of(a, batch, cols), totals);
        store_sums(work, totals, result.data + cols.first, cols.count);
        return;
    }
    bool sums_bias = o->out[1] && cols.first == 0;
    sum_outer_products(work, block_of(a, batch, rows), block_of(matrix_of(work, o->in[1]), batch, cols),
                       block_of(result, rows, cols), sums_bias ? totals : NULL);
    if (sums_bias) store_sums(work, totals, part_of(work, o->out[1], part) + rows.first, rows.count);
}

void run_gradients(const cpu_launch *work) {
    int64_t cost = 0;
    FOR_OPS (o, work->plan, work->launch) {
        matrix a = operand_of(work, o->in[0]);
        cost += a.rows * a.cols * larger(ELEMENT_COST, matrix_of(work, o->in[1]).cols);
    }
    for_each_piece(work, count_gradient_blocks, gradient_block, cost);
}
