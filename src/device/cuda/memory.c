/* GPU memory, and the ways between it and the host's. */
#include "device/cuda/backend.h"
#include "device/cuda/ledger.h"

#include <inttypes.h>

/* Up to this size, kernels reach host buffers in pinned memory, which is sooner than a copy. */
enum { MAPPED_LIMIT = 128 << 10, STAGING_ALIGNMENT = 256 };

static wick_status ask_allocator(cuda_device *d, int64_t bytes, char **memory) {
    *memory = d->allocator.allocate((size_t)bytes, d->base.ordinal, d->allocator.user);
    if (!*memory)
        return FAIL(WICK_OUT_OF_MEMORY, "out of GPU memory, asking the allocator for %" PRId64 " bytes", bytes);
    binding given = bytes_binding(*memory, bytes, false);
    wick_status status = (uintptr_t)*memory % ARENA_ALIGNMENT ? REFUSE("it is not aligned to %d bytes", ARENA_ALIGNMENT)
                                                              : gpu_check_buffer(d, &given);
    if (!status) return WICK_OK;
    gpu_release(d, *memory);
    *memory = NULL;
    return FAIL_WITHIN(status, "the allocator's block");
}

wick_status gpu_allocate(cuda_device *d, int64_t bytes, char **memory) {
    if (d->allocator.allocate) return ask_allocator(d, bytes, memory);
    return ledger_allocate(d->base.ordinal, d->gpu.pool, d->stream, bytes, memory);
}

void gpu_release(cuda_device *d, char *memory) {
    if (!d->allocator.release) {
        ledger_release(d->base.ordinal, d->stream, memory);
    } else if (memory) {
        cuda.cuStreamSynchronize(d->stream);
        d->allocator.release(memory, d->base.ordinal, d->allocator.user);
    }
}

wick_status ring_open(cuda_device *d) {
    void *memory;
    TRY(CUDA(cuMemHostAlloc, &memory, RING_SEGMENTS * SEGMENT_BYTES + 2 * STAGING_ALIGNMENT,
             CU_MEMHOSTALLOC_DEVICEMAP));
    d->ring.memory = memory;
    d->doorbell = (uint32_t *)(d->ring.memory + (size_t)RING_SEGMENTS * SEGMENT_BYTES);
    *d->doorbell = 0;
    d->end_bell = d->doorbell + STAGING_ALIGNMENT / sizeof *d->doorbell; /* in a cache line of its own */
    for (int i = 0; i < RING_SEGMENTS; i++) TRY(CUDA(cuEventCreate, &d->ring.drained[i], CU_EVENT_DISABLE_TIMING));
    return WICK_OK;
}

void ring_close(cuda_device *d) {
    for (int i = 0; i < RING_SEGMENTS && d->ring.drained[i]; i++) cuda.cuEventDestroy(d->ring.drained[i]);
    if (d->ring.memory) cuda.cuMemFreeHost(d->ring.memory);
}

/* All work that uses the room must be queued before the next call. */
static wick_status ring_take(cuda_device *d, int64_t bytes, char **room) {
    staging_ring *ring = &d->ring;
    if (ring->used + bytes > SEGMENT_BYTES) {
        int next = (ring->segment + 1) % RING_SEGMENTS;
        TRY(CUDA(cuEventRecord, ring->drained[ring->segment], d->stream));
        TRY(CUDA(cuEventSynchronize, ring->drained[next]));
        ring->segment = next;
        ring->used = 0;
    }
    *room = ring->memory + (int64_t)ring->segment * SEGMENT_BYTES + ring->used;
    ring->used += round_up(bytes, STAGING_ALIGNMENT);
    return WICK_OK;
}

/* The bell is heard over a microsecond before the driver knows. The driver takes over a long wait, as the host has set
 * it up to, and reports a failure, after which the bell never rings. */
static bool hears_end_bell(cuda_device *d) {
    enum { POLLS_AT_ONCE = 1 << 15 }; /* reading the time can be slow */
    const double patience = 200e-6;
    if (!d->awaits_end_bell) return false;
    d->awaits_end_bell = false;
    double start = host_seconds();
    do {
        for (int i = 0; i < POLLS_AT_ONCE; i++)
            if (__atomic_load_n(d->end_bell, __ATOMIC_ACQUIRE)) return true;
    } while (host_seconds() - start < patience);
    return false;
}

wick_status gpu_wait(cuda_device *d) {
    if (!hears_end_bell(d)) TRY(CUDA(cuStreamSynchronize, d->stream));
    d->ring.segment = 0;
    d->ring.used = 0;
    return WICK_OK;
}

static int64_t packed_bytes(const binding *b) { return b->samples * binding_sample_bytes(b); }

static bool is_dense(const binding *b) { return b->samples == 1 || b->stride == binding_sample_bytes(b); }

wick_status gpu_upload(cuda_device *d, char *to, const binding *from) {
    int64_t bytes = packed_bytes(from);
    size_t width = (size_t)binding_sample_bytes(from);
    if (!from->on_host && is_dense(from))
        return CUDA(cuMemcpyDtoDAsync, device_address(to), device_address(from->data), (size_t)bytes, d->stream);
    if (!from->on_host)
        return CUDA(cuMemcpy2DAsync,
                    &(CUDA_MEMCPY2D){.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                                     .srcDevice = device_address(from->data),
                                     .srcPitch = (size_t)from->stride,
                                     .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                     .dstDevice = device_address(to),
                                     .dstPitch = width,
                                     .WidthInBytes = width,
                                     .Height = (size_t)from->samples},
                    d->stream);
    for (int64_t done = 0, piece; done < bytes; done += piece) {
        char *room;
        piece = smaller(bytes - done, SEGMENT_BYTES);
        TRY(ring_take(d, piece, &room));
        binding_gather(from, done, piece, room);
        TRY(CUDA(cuMemcpyHtoDAsync, device_address(to + done), room, (size_t)piece, d->stream));
    }
    return WICK_OK;
}

wick_status gpu_download(cuda_device *d, const binding *to, const char *from) {
    size_t width = (size_t)binding_sample_bytes(to);
    if (is_dense(to))
        TRY(CUDA(cuMemcpyDtoHAsync, to->data, device_address(from), (size_t)packed_bytes(to), d->stream));
    else
        TRY(CUDA(cuMemcpy2DAsync,
                 &(CUDA_MEMCPY2D){.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                  .srcDevice = device_address(from),
                                  .srcPitch = width,
                                  .dstMemoryType = CU_MEMORYTYPE_HOST,
                                  .dstHost = to->data,
                                  .dstPitch = (size_t)to->stride,
                                  .WidthInBytes = width,
                                  .Height = (size_t)to->samples},
                 d->stream));
    return gpu_wait(d);
}

/* A wrong claim would crash the host, or end all of its work on the GPU. */
wick_status gpu_check_buffer(const cuda_device *d, const binding *buffer) {
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                   CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    unsigned type = 0, managed = 0;
    int ordinal = 0;
    CUdeviceptr start = 0, first = device_address(buffer->data);
    size_t size = 0;
    TRY(CUDA(cuPointerGetAttributes, COUNT_OF(asked), asked, (void *[]){&type, &managed, &ordinal, &start, &size},
             first));
    bool only_on_gpu = type == CU_MEMORYTYPE_DEVICE && !managed;
    if (buffer->on_host)
        return only_on_gpu ? REFUSE("it is in GPU memory, but its memory is not WICK_DEVICE") : WICK_OK;
    if (!type) return REFUSE("its memory is WICK_DEVICE, but CUDA does not know its address");
    if (only_on_gpu && ordinal != d->base.ordinal)
        return REFUSE("it is on cuda:%d, but the model is on %s", ordinal, d->base.label);
    CUdeviceptr end = first + (CUdeviceptr)((buffer->samples - 1) * buffer->stride + binding_sample_bytes(buffer));
    return size && end > start + size ? REFUSE("its shape reaches %llu bytes past its allocation", end - start - size)
                                      : WICK_OK;
}

static wick_status reserve_staged(cuda_device *d, int64_t bytes) {
    if (bytes <= d->staged_bytes) return WICK_OK;
    gpu_release(d, d->staged);
    d->staged_bytes = 0;
    TRY(gpu_allocate(d, bytes, &d->staged));
    d->staged_bytes = bytes;
    return WICK_OK;
}

static int64_t host_bytes(const run_context *run, bool of_outputs) {
    int64_t bytes = 0;
    for (const binding *b = run->bindings; b < run->bindings + run->binding_count; b++)
        if (b->on_host && b->is_output == of_outputs) bytes += round_up(packed_bytes(b), STAGING_ALIGNMENT);
    return bytes;
}

bool has_host_output(const run_context *run) { return host_bytes(run, true); }

/* The inputs lie side by side, so that small ones take one copy between them. */
wick_status stage_bindings(cuda_device *d, const run_context *run, bool uploads, binding *staged) {
    for (int i = 0; i < run->binding_count; i++) staged[i] = run->bindings[i];
    int64_t input_bytes = host_bytes(run, false), bytes = input_bytes + host_bytes(run, true);
    if (!bytes) return WICK_OK;
    bool is_small = bytes <= MAPPED_LIMIT;
    uploads = input_bytes && (uploads || !is_small);
    char *pinned = NULL;
    if (uploads || !is_small) TRY(reserve_staged(d, bytes));
    if (is_small) TRY(ring_take(d, bytes, &pinned));
    int64_t offsets[] = {0, input_bytes};
    for (binding *b = staged; b < staged + run->binding_count; b++) {
        if (!b->on_host) continue;
        int64_t offset = offsets[b->is_output];
        offsets[b->is_output] += round_up(packed_bytes(b), STAGING_ALIGNMENT);
        if (!b->is_output && is_small) binding_gather(b, 0, packed_bytes(b), pinned + offset);
        if (!b->is_output && !is_small) TRY(gpu_upload(d, d->staged + offset, b));
        b->on_host = is_small && (b->is_output || !uploads);
        b->data = (b->on_host ? pinned : d->staged) + offset;
        b->stride = binding_sample_bytes(b);
    }
    if (!is_small || !uploads) return WICK_OK;
    return CUDA(cuMemcpyHtoDAsync, device_address(d->staged), pinned, (size_t)input_bytes, d->stream);
}

wick_status unstage_bindings(cuda_device *d, const run_context *run, const binding *staged) {
    bool has_waited = false;
    for (int i = 0; i < run->binding_count; i++) {
        const binding *callers = &run->bindings[i];
        if (!callers->is_output || !callers->on_host) continue;
        if (!staged[i].on_host)
            TRY(gpu_download(d, callers, staged[i].data));
        else if (!has_waited)
            TRY(gpu_wait(d));
        has_waited = true;
        if (staged[i].on_host) binding_scatter(callers, staged[i].data);
    }
    return WICK_OK;
}
