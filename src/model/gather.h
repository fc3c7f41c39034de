/* Picks samples on the host in the order in which kernels would pick them from a whole data set. */
#pragma once

#include "device/thread_pool.h"
#include "model/model.h"

typedef struct {
    const wick_data *data; /* in host memory */
    const wick_buffer *to; /* an array without gaps for each of the data's */
    bool shuffles;
    uint64_t seed;
    int64_t epoch, first, count; /* the samples lie within that epoch */
} gathering;

void gather_samples(thread_pool *pool, const gathering *job);
