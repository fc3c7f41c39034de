/* What the files of one variant share. */
#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/lanes.h"
#include "kernels/cpu/matrix.h"
#include "kernels/formulas/bookkeeping.h"

#define PASTE(name, variant) name##_##variant
#define EXPAND_AND_PASTE(name, variant) PASTE(name, variant)
#define VARIANT(name) EXPAND_AND_PASTE(name, WICK_VARIANT)

enum { TILE_ROWS = CPU_TILE_ROWS };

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
#define run_gradients VARIANT(run_gradients)
#define run_collect VARIANT(run_collect)
#define run_update VARIANT(run_update)

#define sequence_rows VARIANT(sequence_rows)
#define general_rows VARIANT(general_rows)
#define row_norm_rows VARIANT(row_norm_rows)
#define run_attention VARIANT(run_attention)
#define run_row_sums VARIANT(run_row_sums)
#define run_squares VARIANT(run_squares)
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

/* conv.c */
void run_conv(const cpu_launch *work);
void run_conv_gradients(const cpu_launch *work);
/* window.c: OP_POOL and OP_SHIFT */
void run_window_op(const cpu_launch *work);
/* norm.c: OP_MOMENTS, OP_COEFFICIENTS and OP_NORMALIZE */
void run_norm_op(const cpu_launch *work);
/* transfer.c: OP_LOAD and OP_STORE. Whether each row is a sample of its own from a shuffled data set. */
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
