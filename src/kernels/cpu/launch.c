/* Splits a launch into tasks. Tiles depend on shapes alone, so the number of threads changes no bit. */
#include "kernels/cpu/variant.h"

enum { TILE_ROWS = CPU_TILE_ROWS, TILE_COLS = 64 };
/* An element-wise op on one value takes about as long as this many multiplications in a product. */
enum { ELEMENT_COST = 16 };

static void run_rows(const cpu_launch *work, const op *o, span rows) {
    switch (o->kind) {
    case OP_LOAD:
    case OP_STORE: transfer_rows(work, o, rows); break;
    case OP_MAP:
    case OP_DROPOUT:
    case OP_RANDOM:
    case OP_COLUMNS:
    case OP_RESHAPE: map_rows(work, o, rows); break;
    case OP_PRODUCT: {
        int64_t cols = matrix_of(work, o->out[0]).cols;
        for (int64_t i = 0; i * TILE_COLS < cols; i++) product_tile(work, o, rows, span_of(i, TILE_COLS, cols));
        break;
    }
    case OP_ROW_NORM:
    case OP_ROW_NORM_SLOPE: row_norm_rows(work, o, rows); break;
    default:
        (o->kind <= OP_HEAD_DOTS ? sequence_rows : o->kind < OP_SOFTMAX ? general_rows : score_rows)(work, o, rows);
    }
}

static int64_t launch_rows(const cpu_launch *work) {
    const op *first = launch_op(work->plan, work->launch);
    return first->kind == OP_RESHAPE ? matrix_of(work, first->out[0]).rows : op_rows(&work->plan->program, first);
}

static void chain_task(const void *context, int64_t tile) {
    const cpu_launch *work = context;
    FOR_OPS (o, work->plan, work->launch) run_rows(work, o, span_of(tile, TILE_ROWS, launch_rows(work)));
}

static void product_task(const void *context, int64_t tile) {
    const cpu_launch *work = context;
    const op *o = launch_op(work->plan, work->launch);
    matrix out = matrix_of(work, o->out[0]);
    int64_t row_tiles = divide_up(out.rows, TILE_ROWS);
    product_tile(work, o, span_of(tile % row_tiles, TILE_ROWS, out.rows),
                 span_of(tile / row_tiles, TILE_COLS, out.cols));
}

static int64_t row_cost(const cpu_launch *work) {
    int64_t cost = 0;
    FOR_OPS (o, work->plan, work->launch) {
        int64_t in = matrix_of(work, o->in[0]).cols, out = matrix_of(work, o->out[0]).cols;
        cost += o->kind == OP_PRODUCT ? in * out : larger(in, out) * ELEMENT_COST;
    }
    return cost * launch_rows(work);
}

typedef struct {
    const cpu_launch *work;
    void (*run_piece)(const cpu_launch *, const op *, int64_t);
    int64_t ends[MAX_TENSOR_JOBS + MAX_LOSSES + 1];
} piece_table;

static void piece_task(const void *context, int64_t piece) {
    const piece_table *table = context;
    int index = 0;
    while (piece >= table->ends[index]) index++;
    table->run_piece(table->work, launch_op(table->work->plan, table->work->launch) + index,
                     piece - (index ? table->ends[index - 1] : 0));
}

void for_each_piece(const cpu_launch *work, int64_t (*count_pieces)(const cpu_launch *, const op *),
                    void (*run_piece)(const cpu_launch *, const op *, int64_t), int64_t cost) {
    piece_table table = {work, run_piece, {0}};
    int64_t total = 0, *end = table.ends;
    FOR_OPS (o, work->plan, work->launch) *end++ = total += count_pieces(work, o);
    pool_run(work->pool, piece_task, &table, total, cost);
}

void VARIANT(cpu_run_launch)(const cpu_launch *work) {
    switch (work->launch->kind) {
    case LAUNCH_CHAIN:
    case LAUNCH_RESHAPE:
        pool_run(work->pool, chain_task, work, divide_up(launch_rows(work), TILE_ROWS), row_cost(work));
        break;
    case LAUNCH_PRODUCT:
    case LAUNCH_LIBRARY: {
        matrix out = matrix_of(work, launch_op(work->plan, work->launch)->out[0]);
        pool_run(work->pool, product_task, work, divide_up(out.rows, TILE_ROWS) * divide_up(out.cols, TILE_COLS),
                 row_cost(work));
        break;
    }
    case LAUNCH_GRADIENTS: run_gradients(work); break;
    case LAUNCH_CONV: run_conv(work); break;
    case LAUNCH_CONV_GRADIENTS: run_conv_gradients(work); break;
    case LAUNCH_IMAGE:
    case LAUNCH_COEFFICIENTS:
        (launch_op(work->plan, work->launch)->kind < OP_MOMENTS ? run_window_op : run_norm_op)(work);
        break;
    case LAUNCH_ATTENTION: run_attention(work); break;
    case LAUNCH_ROW_SUMS: run_row_sums(work); break;
    case LAUNCH_SQUARES: run_squares(work); break;
    case LAUNCH_COLLECT: run_collect(work); break;
    case LAUNCH_UPDATE: run_update(work); break;
    case LAUNCH_CALL:              /* the device makes it */
    case LAUNCH_NARROW_MLP: break; /* only a GPU has it */
    }
}
