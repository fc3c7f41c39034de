/* Matrices in memory, and parts of them. */
#pragma once

#include "core/program.h"
#include "kernels/formulas/formula.h"

/* A value in memory. The stride of a single row is 0, so that it repeats. */
typedef struct {
    real *data;
    int64_t rows, cols, stride;
} matrix;

static inline real *row_of(matrix m, int64_t row) { return m.data ? m.data + row * m.stride : NULL; }

typedef struct {
    int64_t first, count;
} span;

static inline span span_of(int64_t index, int64_t size, int64_t total) {
    return (span){index * size, smaller(size, total - index * size)};
}

static inline int64_t end_of(span s) { return s.first + s.count; }

/* One of `count` nearly equal shares. */
static inline span share_of(int64_t index, int64_t count, int64_t total) {
    return (span){total * index / count, total * (index + 1) / count - total * index / count};
}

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
