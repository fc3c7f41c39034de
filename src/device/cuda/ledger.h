/* Counts the GPU memory that all of wick takes, and keeps it within the caller's limit. */
#pragma once

#include "device/cuda/driver.h"

/* From the pool in a stream's order, or with no stream straight from the driver. The context must be current. */
wick_status ledger_allocate(int ordinal, CUmemoryPool pool, CUstream stream, int64_t bytes, char **memory);
void ledger_release(int ordinal, CUstream stream, char *memory);
/* What the limit leaves; INT64_MAX without one. */
int64_t ledger_room(int ordinal);
