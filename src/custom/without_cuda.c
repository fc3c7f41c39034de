/* What a build without CUDA answers about users' kernels. */
#include "core/error.h"

#include <wick/device.h>
#include <wick/kernel.h>

#ifndef WICK_HAS_CUDA
#pragma GCC diagnostic ignored "-Wunused-parameter"

static wick_status no_cuda(void) { return wick_count_gpus(&(int){0}); }

wick_status wick_compile_sized(void **image, size_t *image_bytes, const char *source,
                               const wick_compile_options *options, size_t size) {
    REQUIRE(image);
    *image = NULL;
    return no_cuda();
}

wick_status wick_kernel_load(wick_kernel **kernel, const void *image, size_t image_bytes, const char *name, int gpu) {
    REQUIRE(kernel);
    *kernel = NULL;
    return no_cuda();
}

wick_status wick_kernel_compile_sized(wick_kernel **kernel, const char *source, const char *name,
                                      const wick_compile_options *options, size_t size) {
    return wick_kernel_load(kernel, NULL, 0, name, 0);
}

void wick_kernel_free(wick_kernel *kernel) {}

wick_status wick_kernel_suggest_sized(const wick_kernel *kernel, wick_launch_options *options, size_t size) {
    return no_cuda();
}

wick_status wick_kernel_launch_sized(const wick_kernel *kernel, void **arguments, const wick_launch_options *options,
                                     size_t size) {
    return no_cuda();
}

wick_status wick_get_compiler_use_sized(wick_compiler_use *use, size_t size) { return no_cuda(); }
#endif
