/* What a build without CUDA answers. */
#include "device/device.h"

#include <wick/device.h>

#ifndef WICK_HAS_CUDA
#pragma GCC diagnostic ignored "-Wunused-parameter"

static wick_status no_cuda(void) { return FAIL(WICK_DEVICE_ERROR, "this build of wick has no CUDA"); }

wick_status cuda_open(device **d, int ordinal, const wick_model_options *options) { return no_cuda(); }
wick_status cuda_allocate_shared(int ordinal, int64_t bytes, char **memory) { return no_cuda(); }
void cuda_release_shared(int ordinal, char *memory) {}
wick_status gpu_exchange_open(device *d, const wick_team *transport, gpu_exchange **e) { return no_cuda(); }
wick_status gpu_exchange_connect(gpu_exchange *e) { return no_cuda(); }
wick_status gpu_exchange_combine(gpu_exchange *e, char *values, int64_t count, wick_type type, wick_combination how,
                                 bool waits) {
    return no_cuda();
}
void gpu_exchange_close(gpu_exchange *e) {}

bool wick_has_cuda(void) { return false; }

wick_status wick_count_gpus(int *count) {
    REQUIRE(count);
    *count = 0;
    return no_cuda();
}

wick_status wick_get_gpu_sized(int gpu, wick_gpu_info *info, size_t size) { return no_cuda(); }
wick_status wick_get_memory_use_sized(int gpu, wick_memory_use *use, size_t size) { return no_cuda(); }
wick_status wick_limit_memory(int gpu, int64_t bytes) { return no_cuda(); }
wick_status wick_trim_memory(int gpu) { return no_cuda(); }

wick_status wick_stream_new(void **stream, int gpu, int priority) {
    REQUIRE(stream);
    *stream = NULL;
    return no_cuda();
}

wick_status wick_stream_wait(void *stream) { return no_cuda(); }
void wick_stream_free(void *stream) {}
#endif
