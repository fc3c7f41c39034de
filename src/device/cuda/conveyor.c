/* Copies from pinned memory on a stream of their own, so that they run beside the model's kernels. */
#include "device/cuda/backend.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    conveyor base;
    char *pinned, *on_gpu; /* all slots */
    CUstream stream;
    CUevent copied[CONVEYOR_SLOTS], used[CONVEYOR_SLOTS];
    int slot;
} cuda_conveyor;

void conveyor_close(cuda_device *d, conveyor *base) {
    cuda_conveyor *c = (cuda_conveyor *)base;
    if (c->stream) {
        cuda.cuStreamSynchronize(c->stream);
        cuda.cuStreamDestroy(c->stream);
    }
    for (int i = 0; i < CONVEYOR_SLOTS; i++) {
        if (c->copied[i]) cuda.cuEventDestroy(c->copied[i]);
        if (c->used[i]) cuda.cuEventDestroy(c->used[i]);
    }
    gpu_release(d, c->on_gpu);
    if (c->pinned) cuda.cuMemFreeHost(c->pinned);
    free(c);
}

static wick_status set_up(cuda_device *d, cuda_conveyor *c) {
    int64_t bytes = CONVEYOR_SLOTS * c->base.slot_bytes;
    void *pinned;
    wick_status status = CUDA(cuMemHostAlloc, &pinned, (size_t)bytes, 0);
    if (status == WICK_OUT_OF_MEMORY) return FAIL(status, "cannot pin %" PRId64 " bytes of host memory", bytes);
    TRY(status);
    c->pinned = pinned;
    TRY(gpu_allocate(d, bytes, &c->on_gpu));
    TRY(CUDA(cuStreamCreate, &c->stream, CU_STREAM_NON_BLOCKING));
    for (int i = 0; i < CONVEYOR_SLOTS; i++) {
        TRY(CUDA(cuEventCreate, &c->copied[i], CU_EVENT_DISABLE_TIMING));
        TRY(CUDA(cuEventCreate, &c->used[i], CU_EVENT_DISABLE_TIMING));
        TRY(CUDA(cuEventRecord, c->used[i], d->stream)); /* the memory is ours only from here on in that stream */
    }
    return WICK_OK;
}

wick_status conveyor_open(cuda_device *d, int64_t slot_bytes, conveyor **result) {
    cuda_conveyor *c = calloc(1, sizeof *c);
    if (!c) return NO_MEMORY();
    c->base.slot_bytes = slot_bytes;
    wick_status status = set_up(d, c);
    if (status)
        conveyor_close(d, &c->base);
    else
        *result = &c->base;
    return status;
}

wick_status conveyor_claim(cuda_device *d, conveyor *base) {
    cuda_conveyor *c = (cuda_conveyor *)base;
    int next = (c->slot + 1) % CONVEYOR_SLOTS;
    TRY(CUDA(cuEventRecord, c->used[c->slot], d->stream));
    TRY(CUDA(cuEventSynchronize, c->copied[next]));
    c->slot = next;
    base->host = c->pinned + next * base->slot_bytes;
    base->device = c->on_gpu + next * base->slot_bytes;
    return WICK_OK;
}

wick_status conveyor_send(cuda_device *d, conveyor *base, const parcel *parts, int count) {
    cuda_conveyor *c = (cuda_conveyor *)base;
    TRY(CUDA(cuStreamWaitEvent, c->stream, c->used[c->slot], 0));
    for (const parcel *part = parts; part < parts + count; part++)
        TRY(CUDA(cuMemcpyHtoDAsync, device_address(base->device + part->offset), base->host + part->offset,
                 (size_t)part->bytes, c->stream));
    TRY(CUDA(cuEventRecord, c->copied[c->slot], c->stream));
    return CUDA(cuStreamWaitEvent, d->stream, c->copied[c->slot], 0);
}
