/* What the files of one variant share. */
#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/formulas/bookkeeping.h"

#define PASTE(name, variant) name##_##variant
#define EXPAND_AND_PASTE(name, variant) PASTE(name, variant)
#define VARIANT(name) EXPAND_AND_PASTE(name, WICK_VARIANT)

/* A value in memory. The stride of a single row is 0, so that it repeats. */
typedef struct {
    real *data;
    int64_t rows, cols, stride;
} matrix;

static inline matrix matrix_of(const cpu_launch *work, value_id x) {
    const value *v = value_of(&work->plan->program, x);
    return (matrix){value_address(&work->plan->program, work->run, x), v->rows, v->cols, v->rows > 1 ? v->stride : 0};
}

/* The elements of an operand that the op always has. */
static inline void *data_of(const cpu_launch *work, value_id x) {
    const value *v = value_of(&work->plan->program, x);
    return work->run->spaces[v->space] + v->offset;
}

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

static inline void check_finite(const cpu_launch *work, const real *values, int64_t count) {
    int bad = 0;
    for (int64_t i = 0; i < count; i++) bad |= !(fabs(values[i]) < R(INFINITY));
    if (bad) raise_alarm(work, ALARM_NOT_FINITE);
}

#define transfer_rows VARIANT(transfer_rows)
#define map_rows VARIANT(map_rows)
#define map_span VARIANT(map_span)
#define score_rows VARIANT(score_rows)
#define product_tile VARIANT(product_tile)
#define run_gradients VARIANT(run_gradients)
#define run_collect VARIANT(run_collect)
#define run_update VARIANT(run_update)

#define multiply VARIANT(multiply)
#define sequence_rows VARIANT(sequence_rows)
#define general_rows VARIANT(general_rows)
#define row_norm_rows VARIANT(row_norm_rows)
#define run_attention VARIANT(run_attention)
#define run_row_sums VARIANT(run_row_sums)
#define run_squares VARIANT(run_squares)
#define sum_columns VARIANT(sum_columns)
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
void transfer_rows(const cpu_launch *work, const op *o, span rows);
/* elementwise.c: OP_MAP, OP_DROPOUT, OP_RANDOM, OP_COLUMNS and OP_RESHAPE */
void map_rows(const cpu_launch *work, const op *o, span rows);
/* out = the op's function of a and b, over part of a row. */
void map_span(const op *o, const real *a, const real *b, real *out, int64_t count);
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
enum { GRADIENT_TILE = 64 };
void multiply(const cpu_launch *work, gemm_shape shape, const real *a, const real *b, real *c);
/* Of up to GRADIENT_TILE columns. */
void sum_columns(const cpu_launch *work, matrix in, span rows, span cols, real *sums);
void product_tile(const cpu_launch *work, const op *o, span rows, span cols);
void run_gradients(const cpu_launch *work);
/* update.c */
void run_collect(const cpu_launch *work);
void run_squares(const cpu_launch *work);
void run_update(const cpu_launch *work);

/* Shares out the pieces of all of a launch's ops among the threads. `cost` is roughly the multiplications in all. */
#define for_each_piece VARIANT(for_each_piece)
void for_each_piece(const cpu_launch *work, int64_t (*count_pieces)(const cpu_launch *, const op *),
                    void (*run_piece)(const cpu_launch *, const op *, int64_t), int64_t cost);
