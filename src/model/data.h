/* Data sets. */
#pragma once

#include "core/basics.h"

#include <wick/data.h>

struct wick_data {
    LIST(wick_buffer) arrays; /* with names of its own */
    bool owns_memory;
    int ordinal; /* of the GPU that holds the memory it owns; -1: the host */
};

/* An empty data set that will own its arrays' host memory; NULL without memory. */
wick_data *data_new(void);
/* Checks and appends an array. A data set that owns its memory takes the array's over, also on failure. */
wick_status data_append(wick_data *data, wick_buffer array);
/* Hands a finished data set to the caller, or frees it if there was a failure. */
wick_status data_finish(wick_data **result, wick_data *data, wick_status status);
