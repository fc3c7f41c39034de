/* GPUs, wick's memory on them, and streams. `gpu` is the N of "cuda:N". Any thread may call these at any time. */
#ifndef WICK_DEVICE_H
#define WICK_DEVICE_H

#include <wick/base.h>

/* Whether this build has the CUDA back end. */
WICK_API bool wick_has_cuda(void);

/* Without CUDA or a usable driver, it sets the count to 0 and fails with the reason. */
WICK_API wick_status wick_count_gpus(int *count);

typedef struct wick_gpu_info {
    char name[256];
    int32_t major, minor; /* the compute capability */
    int32_t multiprocessors, warp_size, max_block_threads, max_grid[3];
    int64_t max_block_shared_bytes;
    int64_t total_bytes, free_bytes; /* the second is -1 without NVML */
    double bytes_per_second;         /* of its memory, in theory */
    bool has_tensor_cores;           /* of the kind that wick uses, from compute capability 8.0 */
    /* Operations a second in theory, from the clock and the architecture. The last is for dense products of 16-bit
     * numbers with float32 sums, which GeForce cards take at half of that. */
    double float32_flops, float64_flops, tensor_flops;
} wick_gpu_info;

/* Makes no context on the GPU. */
WICK_API wick_status wick_get_gpu_sized(int gpu, wick_gpu_info *info, size_t size);
static inline wick_status wick_get_gpu(int gpu, wick_gpu_info *info) {
    return wick_get_gpu_sized(gpu, info, sizeof *info);
}

/* All models and uploaded data sets of this process on one GPU, but for models with a wick_allocator. */
typedef struct wick_memory_use {
    int64_t bytes, peak_bytes;
    int64_t limit_bytes;  /* 0: none */
    int64_t pooled_bytes; /* that the models' pool has taken from the driver, whether in use or not */
    int64_t hits, misses; /* allocations that the pool had room for, and those that went to the driver */
} wick_memory_use;

WICK_API wick_status wick_get_memory_use_sized(int gpu, wick_memory_use *use, size_t size);
static inline wick_status wick_get_memory_use(int gpu, wick_memory_use *use) {
    return wick_get_memory_use_sized(gpu, use, sizeof *use);
}

/* From now on, a call that would take the bytes in use past this (0: no limit) returns WICK_OUT_OF_MEMORY. */
WICK_API wick_status wick_limit_memory(int gpu, int64_t bytes);

/* Gives the pool's unused memory back to the driver, and starts the peak afresh. */
WICK_API wick_status wick_trim_memory(int gpu);

/* Times copies from pinned host memory to a model's device, which bound how fast wick_fit can stream. The rate is in
 * bytes a second, and infinite on the CPU. Waits. */
WICK_API wick_status wick_measure_copy_rate(wick_model *model, double *rate);

/* Makes a cudaStream_t for wick_model_options.stream. It is not ordered with the default stream. Work of a higher
 * priority, from 0, goes first, as far as the GPU tells them apart. Free it after the models that use it. */
WICK_API wick_status wick_stream_new(void **stream, int gpu, int priority);
WICK_API wick_status wick_stream_wait(void *stream);
/* Accepts NULL. */
WICK_API void wick_stream_free(void *stream);

#endif
