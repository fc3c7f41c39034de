/* Data sets. */
#pragma once

#include "core/basics.h"

#include <wick/data.h>

struct wick_data {
    LIST(wick_buffer) arrays; /* with names of its own */
    bool owns_memory;
    int ordinal; /* of the GPU that holds the memory it owns; -1: the host */
    /* With a callback it has no arrays. Those of `layout` say what a batch is like, and point at nothing of use. */
    wick_fill_batch fill;
    void *user;
    wick_data *layout;
};

/* An empty data set that will own its arrays' host memory; NULL without memory. */
wick_data *data_new(void);
/* Checks and appends an array. A data set that owns its memory takes the array's over, also on failure. */
wick_status data_append(wick_data *data, wick_buffer array);
/* Hands a finished data set to the caller, or frees it if there was a failure. */
wick_status data_finish(wick_data **result, wick_data *data, wick_status status);

/* Refuses NULL, and a data set with a callback. */
wick_status data_require_arrays(const wick_data *data);
static inline int64_t data_samples(const wick_data *data) {
    return (data->fill ? data->layout : data)->arrays.items[0].shape.dims[0];
}
/* Fills in the arrays of some of the samples. */
void data_slice(const wick_data *data, int64_t first, int64_t count, wick_buffer *arrays);
/* Of one sample in all arrays. */
int64_t data_sample_bytes(const wick_data *data);
/* What wick_data_upload would take. */
int64_t data_upload_bytes(const wick_data *data);
