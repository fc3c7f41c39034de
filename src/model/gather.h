/* Picks part of an epoch from a host data set, with many threads. */
#pragma once

#include "device/thread_pool.h"
#include "model/model.h"

typedef struct {
    const wick_data *data; /* in host memory */
    const wick_buffer *to; /* an array without gaps for each of the data's */
    /* Groups of this many neighbours are shuffled; 0: nothing is. With 1, the order is the one in which kernels pick
     * from a whole data set. */
    int64_t group;
    uint64_t seed;
    int64_t epoch, first, count; /* the samples lie within that epoch */
} gathering;

void gather_samples(thread_pool *pool, const gathering *job);
