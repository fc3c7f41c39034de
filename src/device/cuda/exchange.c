/* A team's sums on a GPU. They run on a stream of their own, beside the backward pass, or else through pinned memory.
 */
#include "device/cuda/backend.h"

#include <stdlib.h>

enum { PINNED_BYTES = 8 << 20 };

struct gpu_exchange {
    cuda_device *device;
    const wick_team *transport;
    bool is_direct;
    CUstream stream;
    CUevent reached;
    void *pinned;
};

/* The body of an entry point. */
#define IN_CONTEXT(work)                                            \
    visit v;                                                        \
    wick_status status = enter_context(e->device->gpu.context, &v); \
    return leave(&v, status ? status : (work))

/* At the highest priority, a sum takes the first multiprocessors that the model's kernels leave. */
static wick_status set_up(gpu_exchange *e) {
    TRY(CUDA(cuStreamCreateWithPriority, &e->stream, CU_STREAM_NON_BLOCKING, INT16_MIN));
    TRY(CUDA(cuEventCreate, &e->reached, CU_EVENT_DISABLE_TIMING));
    return CUDA(cuMemHostAlloc, &e->pinned, PINNED_BYTES, 0);
}

wick_status gpu_exchange_open(device *d, const wick_team *transport, gpu_exchange **result) {
    gpu_exchange *e = *result = calloc(1, sizeof *e);
    if (!e) return NO_MEMORY();
    *e = (gpu_exchange){(cuda_device *)d, transport};
    IN_CONTEXT(set_up(e));
}

static wick_status ask_transport(gpu_exchange *e) {
    char address[32];
    if (!e->transport->open_gpu) return WICK_OK;
    TRY(CUDA(cuDeviceGetPCIBusId, address, sizeof address, e->device->gpu.handle));
    return transport_status(e->transport->open_gpu(address, &e->is_direct, e->transport->user));
}

wick_status gpu_exchange_connect(gpu_exchange *e) { IN_CONTEXT(ask_transport(e)); }

static wick_status follow(const gpu_exchange *e, CUstream follower, CUstream leader) {
    TRY(CUDA(cuEventRecord, e->reached, leader));
    return CUDA(cuStreamWaitEvent, follower, e->reached, 0);
}

static wick_status combine_beside(const gpu_exchange *e, char *values, int64_t count, wick_type type,
                                  wick_combination how, bool waits) {
    TRY(follow(e, e->stream, e->device->stream));
    TRY(transport_status(e->transport->combine_on_gpu(values, count, type, how, e->stream, e->transport->user)));
    return waits ? follow(e, e->device->stream, e->stream) : WICK_OK;
}

static wick_status combine_on_host(const gpu_exchange *e, char *values, int64_t count, wick_type type,
                                   wick_combination how) {
    CUstream stream = e->device->stream;
    int64_t element = (int64_t)wick_type_size(type);
    for (int64_t done = 0, bytes; done < count * element; done += bytes) {
        bytes = smaller(PINNED_BYTES, count * element - done);
        TRY(CUDA(cuMemcpyDtoHAsync, e->pinned, device_address(values + done), (size_t)bytes, stream));
        TRY(CUDA(cuStreamSynchronize, stream));
        TRY(transport_status(e->transport->combine(e->pinned, bytes / element, type, how, e->transport->user)));
        TRY(CUDA(cuMemcpyHtoDAsync, device_address(values + done), e->pinned, (size_t)bytes, stream));
    }
    return WICK_OK;
}

wick_status gpu_exchange_combine(gpu_exchange *e, char *values, int64_t count, wick_type type, wick_combination how,
                                 bool waits) {
    IN_CONTEXT(e->is_direct ? combine_beside(e, values, count, type, how, waits)
                            : combine_on_host(e, values, count, type, how));
}

void gpu_exchange_close(gpu_exchange *e) {
    visit v = {0};
    bool has_context = !enter_context(e->device->gpu.context, &v);
    if (has_context) cuda.cuStreamSynchronize(e->device->stream);
    if (e->transport->close) e->transport->close(e->transport->user);
    if (has_context && e->stream) cuda.cuStreamDestroy(e->stream);
    if (has_context && e->reached) cuda.cuEventDestroy(e->reached);
    if (has_context && e->pinned) cuda.cuMemFreeHost(e->pinned);
    leave(&v, WICK_OK);
    free(e);
}
