/* Splits a launch into tasks. Tiles depend on shapes alone, so the number of threads changes no bit. */
#include "kernels/cpu/multiply.h"

enum { CHAIN_TASK_ROWS = 8 * TILE_ROWS };

static void run_rows(const cpu_launch *work, const op *o, span rows, const uint32_t *places) {
    switch (o->kind) {
    case OP_LOAD:
    case OP_STORE: transfer_rows(work, o, rows, places); break;
    case OP_MAP:
    case OP_DROPOUT:
    case OP_RANDOM:
    case OP_COLUMNS:
    case OP_RESHAPE: map_rows(work, o, rows); break;
    case OP_PRODUCT: product_block(work, o, rows, (span){0, matrix_of(work, o->out[0]).cols}); break;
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

static block_grid chain_grid(const cpu_launch *work) {
    return grid_over(work, launch_rows(work), 1, CHAIN_TASK_ROWS, 1, 1);
}

static void prefetch_tile(const cpu_launch *work, const uint32_t *places, span rows) {
    FOR_OPS (o, work->plan, work->launch)
        if (is_shuffled_by_row(work, o)) prefetch_samples(work, o, places + rows.first, rows.count);
}

/* Shuffled samples are far apart in memory, so each tile's are asked for while the one before is at work. */
static void chain_task(const void *context, int64_t task) {
    const cpu_launch *work = context;
    span own = block_rows(chain_grid(work), task);
    uint32_t places[CHAIN_TASK_ROWS];
    bool shuffles = false;
    FOR_OPS (o, work->plan, work->launch) shuffles |= is_shuffled_by_row(work, o);
    if (shuffles) {
        find_places(work, own, places);
        prefetch_tile(work, places, span_of(0, TILE_ROWS, own.count));
    }
    for (int64_t tile = 0; tile * TILE_ROWS < own.count; tile++) {
        span rows = span_of(tile, TILE_ROWS, own.count);
        if (shuffles && end_of(rows) < own.count) prefetch_tile(work, places, span_of(tile + 1, TILE_ROWS, own.count));
        FOR_OPS (o, work->plan, work->launch)
            run_rows(work, o, (span){own.first + rows.first, rows.count}, shuffles ? places + rows.first : NULL);
    }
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
    case LAUNCH_RESHAPE: pool_run(work->pool, chain_task, work, count_blocks(chain_grid(work)), row_cost(work)); break;
    case LAUNCH_PRODUCT:
    case LAUNCH_LIBRARY: run_product(work); break;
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
    case LAUNCH_CALL: /* the device makes it */
    case LAUNCH_QUANTIZE:
    case LAUNCH_TALL_CHAIN:
    case LAUNCH_NARROW_MLP: break; /* only a GPU has these */
    }
}
