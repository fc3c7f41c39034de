/* Timing launches by events between them, which keep each from starting early. */
#include "device/cuda/backend.h"

#include <stdlib.h>

static wick_status time_between(cuda_device *d, const plan *pl, const run_context *run, CUevent *events) {
    int count = pl->launches.count;
    for (int i = 0; i <= count; i++) TRY(CUDA(cuEventCreate, &events[i], CU_EVENT_DEFAULT));
    for (int i = 0; i <= count; i++) {
        TRY(CUDA(cuEventRecord, events[i], d->stream));
        if (i < count) TRY(launch_one(d, pl, &pl->launches.items[i], run, false));
    }
    TRY(CUDA(cuEventSynchronize, events[count]));
    for (int i = 0; i < count; i++) {
        float milliseconds = 0;
        TRY(CUDA(cuEventElapsedTime, &milliseconds, events[i], events[i + 1]));
        d->base.launch_seconds[i] += 1e-3 * milliseconds;
    }
    return WICK_OK;
}

wick_status time_step(cuda_device *d, const plan *pl, const run_context *run) {
    CUevent *events = calloc((size_t)pl->launches.count + 1, sizeof(CUevent));
    if (!events) return NO_MEMORY();
    wick_status status = time_between(d, pl, run, events);
    for (int i = 0; i <= pl->launches.count && events[i]; i++) cuda.cuEventDestroy(events[i]);
    free(events);
    return status;
}
