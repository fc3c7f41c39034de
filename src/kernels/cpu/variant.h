/* What the files of one variant share. */
#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/lanes.h"
#include "kernels/formulas/bookkeeping.h"

#define PASTE(name, variant) name##_##variant
#define EXPAND_AND_PASTE(name, variant) PASTE(name, variant)
#define VARIANT(name) EXPAND_AND_PASTE(name, WICK_VARIANT)

/* A value in memory. The stride of a single row is 0, so that it repeats. */
typedef struct {
    real *data;
    int64_t rows, cols, stride;
} matrix;

/* The elements of an operand that the op always has. */
static inline void *data_of(const cpu_launch *work, value_id x) {
    const value *v = value_of(&work->plan->program, x);
    return work->run->spaces[v->space] + v->offset;
}

static inline matrix operand_of(const cpu_launch *work, value_id x) {
    const value *v = value_of(&work->plan->program, x);
    return (matrix){data_of(work, x), v->rows, v->cols, v->rows > 1 ? v->stride : 0};
}

/* All zeros where the op lacks the operand. */
static inline matrix matrix_of(const cpu_launch *work, value_id x) { return x ? operand_of(work, x) : (matrix){0}; }

static inline int32_t *integer_at(const cpu_launch *work, value_id x, int64_t row) {
    return (int32_t *)data_of(work, x) + row * ROW_ALIGNMENT;
}

static inline real *row_of(matrix m, int64_t row) { return m.data ? m.data + row * m.stride : NULL; }

typedef struct {
    int64_t first, count;
} span;

static inline span span_of(int64_t index, int64_t size, int64_t total) {
    return (span){index * size, smaller(size, total - index * size)};
}

static inline int64_t end_of(span s) { return s.first + s.count; }

/* The size of the fewest nearly equal spans of at most `limit` that cover `total`, as a multiple of `unit`. */
static inline int64_t even_size(int64_t total, int64_t limit, int64_t unit) {
    return total <= limit ? round_up(total, unit) : round_up(divide_up(total, divide_up(total, limit)), unit);
}

static inline matrix block_of(matrix m, span rows, span cols) {
    return m.rows ? (matrix){m.data + rows.first * m.stride + cols.first, rows.count, cols.count, m.stride} : m;
}

/* For the calls that a small network spends its time on. A struct passed by value is copied with wide loads, which
 * wait until all stores before them are done. */
#define BY_ADDRESS(m) (&(const matrix){(m).data, (m).rows, (m).cols, (m).stride})

static inline matrix rows_of(matrix m, span rows) { return block_of(m, rows, (span){0, m.cols}); }

/* Inlined at once, since GCC drops a call that does nothing but prefetch. */
FORMULA void prefetch_bytes(const void *start, int64_t bytes) {
    enum { CACHE_LINE = 64 };
    for (int64_t i = -(int64_t)((uintptr_t)start % CACHE_LINE); i < bytes; i += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)start + i), 0, 2);
}

/* Asks for a block that is needed after the next product, so that the wait for memory passes meanwhile. */
FORMULA void prefetch_block(matrix m) {
    if (m.stride < m.cols + ROW_ALIGNMENT) m = (matrix){m.data, m.rows > 0, m.rows * m.stride};
    for (int64_t row = 0; m.data && row < m.rows; row++)
        prefetch_bytes(m.data + row * m.stride, m.cols * (int64_t)sizeof(real));
}

/* The calling thread's. */
static inline real *scratch_of(const cpu_launch *work) {
    return (real *)work->scratch + (int64_t)pool_thread(work->pool) * SCRATCH_REALS;
}

static inline void raise_to(uint64_t *word, uint64_t wanted) {
    uint64_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    while (seen < wanted &&
           !__atomic_compare_exchange_n(word, &seen, wanted, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

static inline void raise_alarm(const cpu_launch *work, alarm_level level) {
    raise_to(&run_state(work->run)->alarm, alarm_tag(work->run->clock.run, level));
}

static inline void report_label(const cpu_launch *work, int node, int32_t label) {
    raise_to(&run_state(work->run)->bad_label, label_report(node, label));
    raise_alarm(work, ALARM_BAD_LABEL);
}

#define transfer_rows VARIANT(transfer_rows)
#define is_shuffled_by_row VARIANT(is_shuffled_by_row)
#define find_places VARIANT(find_places)
#define prefetch_samples VARIANT(prefetch_samples)
#define map_rows VARIANT(map_rows)
#define map_block_at VARIANT(map_block_at)
#define score_rows VARIANT(score_rows)
#define product_block VARIANT(product_block)
#define finish_product VARIANT(finish_product)
#define run_product VARIANT(run_product)
#define copy_block VARIANT(copy_block)
#define add_block_at VARIANT(add_block_at)
#define check_block VARIANT(check_block)
#define clear_block VARIANT(clear_block)
#define transpose_block VARIANT(transpose_block)
#define run_gradients VARIANT(run_gradients)
#define run_collect VARIANT(run_collect)
#define run_update VARIANT(run_update)

#define multiply_at VARIANT(multiply_at)
#define sequence_rows VARIANT(sequence_rows)
#define general_rows VARIANT(general_rows)
#define row_norm_rows VARIANT(row_norm_rows)
#define run_attention VARIANT(run_attention)
#define run_row_sums VARIANT(run_row_sums)
#define run_squares VARIANT(run_squares)
#define add_column_sums VARIANT(add_column_sums)
#define store_sums VARIANT(store_sums)
#define grid_over VARIANT(grid_over)
#define run_conv VARIANT(run_conv)
#define run_conv_gradients VARIANT(run_conv_gradients)
#define run_window_op VARIANT(run_window_op)
#define run_norm_op VARIANT(run_norm_op)

static inline int64_t stride_of(const cpu_launch *work, value_id x) {
    return value_of(&work->plan->program, x)->stride;
}

static inline real *part_of(const cpu_launch *work, value_id x, int64_t part) {
    return (real *)data_of(work, x) + part * matrix_of(work, x).rows * stride_of(work, x);
}

/* One of `count` nearly equal shares. */
static inline span share_of(int64_t index, int64_t count, int64_t total) {
    return (span){total * index / count, total * (index + 1) / count - total * index / count};
}

/* conv.c */
void run_conv(const cpu_launch *work);
void run_conv_gradients(const cpu_launch *work);
/* window.c: OP_POOL and OP_SHIFT */
void run_window_op(const cpu_launch *work);
/* norm.c: OP_MOMENTS, OP_COEFFICIENTS and OP_NORMALIZE */
void run_norm_op(const cpu_launch *work);
/* transfer.c: OP_LOAD and OP_STORE */
/* Whether each row is a sample of its own from a shuffled data set. */
bool is_shuffled_by_row(const cpu_launch *work, const op *o);
void find_places(const cpu_launch *work, span samples, uint32_t *places);
/* For such an op, the rows' `places` may be given. */
void transfer_rows(const cpu_launch *work, const op *o, span rows, const uint32_t *places);
void prefetch_samples(const cpu_launch *work, const op *o, const uint32_t *places, int64_t count);
/* elementwise.c: OP_MAP, OP_DROPOUT, OP_RANDOM, OP_COLUMNS and OP_RESHAPE */
void map_rows(const cpu_launch *work, const op *o, span rows);
/* out = the op's function of a and b, which have its size or repeat a row. */
void map_block_at(const op *o, const matrix *a, const matrix *b, const matrix *out);
FORMULA void map_block(const op *o, matrix a, matrix b, matrix out) {
    map_block_at(o, BY_ADDRESS(a), BY_ADDRESS(b), BY_ADDRESS(out));
}
/* scores.c: softmax, argmax and the losses */
void score_rows(const cpu_launch *work, const op *o, span rows);
/* sequence.c: from OP_POSITIONS to OP_HEAD_DOTS, and OP_ROW_SUMS */
void sequence_rows(const cpu_launch *work, const op *o, span rows);
void run_row_sums(const cpu_launch *work);

/* general.c: from OP_ALONG_COLUMNS to OP_OCTAVES */
void general_rows(const cpu_launch *work, const op *o, span rows);

/* row_norm.c */
void row_norm_rows(const cpu_launch *work, const op *o, span rows);

/* attention.c */
void run_attention(const cpu_launch *work);

/* blocks.c. The result gives the size. */
void copy_block(matrix from, matrix to);
void add_block_at(const matrix *from, const matrix *to);
FORMULA void add_block(matrix from, matrix to) { add_block_at(BY_ADDRESS(from), BY_ADDRESS(to)); }
void clear_block(matrix to);
void transpose_block(matrix from, matrix to);
/* Raises the alarm at Inf or NaN. */
void check_block(const cpu_launch *work, matrix m);
void add_column_sums(matrix in, double *totals);
/* Checks them too. */
void store_sums(const cpu_launch *work, const double *totals, real *sums, int64_t count);

/* multiply.c. A product goes in tiles, so where a larger one is cut along their borders changes no bit. */
enum { TILE_ROWS = CPU_TILE_ROWS, TILE_COLS = 64, MAX_INNER = 384, PANEL_REALS = MAX_INNER * TILE_COLS };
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

/* product.c */
static inline matrix sums_of(const cpu_launch *work, const op *o) { return operand_of(work, o->out[o->out[1] != 0]); }
void product_block(const cpu_launch *work, const op *o, span rows, span cols);
/* Adds the bias and applies the function of a product or a convolution. */
void finish_product(const cpu_launch *work, const op *o, span rows, span cols);
void run_product(const cpu_launch *work);
/* gradients.c */
void run_gradients(const cpu_launch *work);
/* update.c */
void run_collect(const cpu_launch *work);
void run_squares(const cpu_launch *work);
void run_update(const cpu_launch *work);

/* An element-wise op on one value takes about as long as this many multiplications in a product. */
enum { ELEMENT_COST = 16 };

/* Shares out the pieces of all of a launch's ops among the threads. `cost` is roughly the multiplications in all. */
#define for_each_piece VARIANT(for_each_piece)
void for_each_piece(const cpu_launch *work, int64_t (*count_pieces)(const cpu_launch *, const op *),
                    void (*run_piece)(const cpu_launch *, const op *, int64_t), int64_t cost);
