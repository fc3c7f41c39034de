/* Your own CUDA kernels, from source, PTX or CUBIN (docs/custom-kernels.md). Any thread may call these at any time, and
 * several may launch one kernel. In a build without CUDA they return WICK_DEVICE_ERROR.
 *
 * Source goes through NVRTC, which is opened on first use. Results are kept in memory, and on disk in the folder that
 * WICK_KERNEL_CACHE names (empty: none), else in wick/kernels under XDG_CACHE_HOME or ~/.cache. */
#ifndef WICK_KERNEL_H
#define WICK_KERNEL_H

#include <wick/base.h>

typedef struct wick_kernel wick_kernel;

typedef struct wick_compile_options {
    int32_t gpu;                /* the N of "cuda:N" */
    const char *architecture;   /* "sm_90a" for a CUBIN, or "compute_80" for PTX; default: that GPU's CUBIN */
    const char *const *options; /* NVRTC's, such as "-DWIDTH=64"; the list ends with NULL */
} wick_compile_options;

/* Compiles source into an image for wick_kernel_load, which you own and release with free(). With an architecture it
 * needs no GPU. Errors in the source are WICK_BAD_ARGUMENT, with the compiler's words in the message. */
WICK_API wick_status wick_compile_sized(void **image, size_t *image_bytes, const char *source,
                                        const wick_compile_options *options, size_t size);
static inline wick_status wick_compile(void **image, size_t *image_bytes, const char *source,
                                       const wick_compile_options *options) {
    return wick_compile_sized(image, image_bytes, source, options, sizeof *options);
}

/* Loads the kernel `name`, which is declared extern "C", from PTX or a CUBIN into a GPU's primary context. The image is
 * read during the call. You own *kernel. */
WICK_API wick_status wick_kernel_load(wick_kernel **kernel, const void *image, size_t image_bytes, const char *name,
                                      int gpu);

/* wick_compile, then wick_kernel_load. */
WICK_API wick_status wick_kernel_compile_sized(wick_kernel **kernel, const char *source, const char *name,
                                               const wick_compile_options *options, size_t size);
static inline wick_status wick_kernel_compile(wick_kernel **kernel, const char *source, const char *name,
                                              const wick_compile_options *options) {
    return wick_kernel_compile_sized(kernel, source, name, options, sizeof *options);
}

/* Wait for the kernel's launches first. Accepts NULL. */
WICK_API void wick_kernel_free(wick_kernel *kernel);

/* In a grid or a block that is given, a dimension of 0 counts as 1. */
typedef struct wick_launch_options {
    int64_t threads;  /* that the work has a use for; it guides the two defaults below */
    int32_t grid[3];  /* default: enough blocks for `threads`; without that, enough to fill the GPU */
    int32_t block[3]; /* default: the size that keeps the most threads running */
    int64_t shared_bytes, shared_bytes_per_thread; /* a block's dynamic shared memory is the sum of the two */
    void *stream;                                  /* a cudaStream_t; default: CUDA's legacy default stream */
} wick_launch_options;

/* Fills in the grid and the block that wick_kernel_launch would use, and moves all shared memory to shared_bytes. */
WICK_API wick_status wick_kernel_suggest_sized(const wick_kernel *kernel, wick_launch_options *options, size_t size);
static inline wick_status wick_kernel_suggest(const wick_kernel *kernel, wick_launch_options *options) {
    return wick_kernel_suggest_sized(kernel, options, sizeof *options);
}

/* Queues the kernel and does not wait. `arguments` has a pointer to each of its arguments, which are read during the
 * call. wick cannot check their number or their types. */
WICK_API wick_status wick_kernel_launch_sized(const wick_kernel *kernel, void **arguments,
                                              const wick_launch_options *options, size_t size);
static inline wick_status wick_kernel_launch(const wick_kernel *kernel, void **arguments,
                                             const wick_launch_options *options) {
    return wick_kernel_launch_sized(kernel, arguments, options, sizeof *options);
}

/* Where this process's images came from so far, those of layers included. */
typedef struct wick_compiler_use {
    int64_t compilations, memory_hits, disk_hits;
} wick_compiler_use;

WICK_API wick_status wick_get_compiler_use_sized(wick_compiler_use *use, size_t size);
static inline wick_status wick_get_compiler_use(wick_compiler_use *use) {
    return wick_get_compiler_use_sized(use, sizeof *use);
}

#endif
