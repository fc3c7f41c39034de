/* Small matrix products, by kernels that LIBXSMM generates for each shape. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* c = a * b, or c += a * b, all row-major. */
typedef struct {
    int32_t rows, cols, inner;
    int32_t a_stride, b_stride, c_stride;
    int32_t a_transposed, adds, is_double;
} gemm_shape;

/* Takes b before a: LIBXSMM is column-major. */
typedef void (*gemm_kernel)(const void *b, const void *a, void *c);

typedef enum { VECTORS_PLAIN, VECTORS_AVX2, VECTORS_AVX512 } vector_set;

/* The widest that this processor has. */
vector_set host_vectors(void);

enum { GEMM_BUCKETS = 256 };

/* Starts zeroed. */
typedef struct {
    struct gemm_entry *buckets[GEMM_BUCKETS];
    int count;
} gemm_cache;

/* NULL for the smallest results, where there is no generator for the processor, or where the system refuses new code.
 * Threads may call it together. */
gemm_kernel gemm_find(gemm_cache *cache, const gemm_shape *shape);
/* Empties the cache if it holds more than `limit` kernels. No other thread may be using it. */
void gemm_trim(gemm_cache *cache, int limit);
