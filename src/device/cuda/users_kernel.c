#include "device/cuda/users_kernel.h"

#include "core/basics.h"
#include "core/options.h"

#include <elf.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { WARP = 32, FEWEST_SUGGESTED_THREADS = 128, MAX_BLOCK_DEPTH = 64, MAX_GRID_SIDE = 65535 };

static bool lies_within(uint64_t offset, uint64_t bytes, size_t size) {
    return offset <= size && bytes <= size - offset;
}

/* The driver is told no size, and would read past the end of a CUBIN that is cut off. */
static bool is_whole_cubin(const char *image, size_t size) {
    Elf64_Ehdr head;
    if (size < sizeof head) return false;
    memcpy(&head, image, sizeof head);
    if (!lies_within(head.e_phoff, (uint64_t)head.e_phnum * head.e_phentsize, size) ||
        !lies_within(head.e_shoff, head.e_shnum * sizeof(Elf64_Shdr), size))
        return false;
    for (size_t i = 0; i < head.e_shnum; i++) {
        Elf64_Shdr section;
        memcpy(&section, image + head.e_shoff + i * sizeof section, sizeof section);
        if (section.sh_type == SHT_PROGBITS && !lies_within(section.sh_offset, section.sh_size, size)) return false;
    }
    return true;
}

static wick_status check_image(const char *image, size_t size) {
    if (size >= SELFMAG && !memcmp(image, ELFMAG, SELFMAG))
        return is_whole_cubin(image, size) ? WICK_OK : REFUSE("the CUBIN is cut off or damaged");
    return memmem(image, strnlen(image, size), ".version", strlen(".version"))
               ? WICK_OK
               : REFUSE("the image is neither PTX nor a CUBIN");
}

static wick_status load_module(wick_kernel *kernel, const char *image) {
    char log[MESSAGE_BYTES] = "";
    CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {log, (void *)(sizeof log - 1)};
    CUmodule module = NULL;
    CUresult result = cuda.cuModuleLoadDataEx(&module, image, COUNT_OF(options), options, values);
    wick_status status = driver_status(result, "cuModuleLoadDataEx");
    if (!status) kernel->module = module;
    bool is_at_fault = result == CUDA_ERROR_INVALID_PTX || result == CUDA_ERROR_INVALID_IMAGE ||
                       result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    return is_at_fault ? REFUSE("%s%s%s", wick_error(), *log ? ": " : "", log) : status;
}

static wick_status load_function(wick_kernel *kernel, const char *image, const char *name, CUdevice handle) {
    TRY(load_module(kernel, image));
    CUresult result = cuda.cuModuleGetFunction(&kernel->function, kernel->module, name);
    if (result == CUDA_ERROR_NOT_FOUND) return REFUSE("there is no extern \"C\" kernel named '%.200s'", name);
    TRY(driver_status(result, "cuModuleGetFunction"));
    TRY(CUDA(cuFuncGetAttribute, &kernel->most_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kernel->function));
    TRY(CUDA(cuDeviceGetAttribute, &kernel->processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle));
    return allow_all_shared_memory(kernel->function, handle, &kernel->most_shared_bytes);
}

static wick_status load_on(wick_kernel *kernel, const char *image, const char *name, int ordinal) {
    gpu shared;
    visit v;
    TRY(gpu_acquire(ordinal, &shared));
    kernel->context = shared.context;
    wick_status status = enter_context(shared.context, &v);
    return leave(&v, status ? status : load_function(kernel, image, name, shared.handle));
}

wick_status wick_kernel_load(wick_kernel **kernel, const void *image, size_t image_bytes, const char *name, int gpu) {
    REQUIRE(kernel);
    *kernel = NULL;
    REQUIRE(image);
    REQUIRE(name);
    TRY(check_image(image, image_bytes));
    wick_kernel *made = calloc(1, sizeof *made);
    char *copy = calloc(image_bytes + 1, 1); /* PTX has to end in a zero, and a CUBIN to be aligned */
    wick_status status = made && copy ? load_on(made, memcpy(copy, image, image_bytes), name, gpu) : NO_MEMORY();
    free(copy);
    if (status)
        wick_kernel_free(made);
    else
        *kernel = made;
    return status;
}

wick_status wick_kernel_compile_sized(wick_kernel **kernel, const char *source, const char *name,
                                      const wick_compile_options *options, size_t size) {
    REQUIRE(kernel);
    *kernel = NULL;
    REQUIRE(name);
    wick_compile_options chosen;
    void *image;
    size_t image_bytes;
    TRY(IMPORT(chosen, options, size));
    TRY(wick_compile(&image, &image_bytes, source, &chosen));
    wick_status status = wick_kernel_load(kernel, image, image_bytes, name, chosen.gpu);
    free(image);
    return status;
}

void wick_kernel_free(wick_kernel *kernel) {
    visit v = {0};
    if (kernel && kernel->module && !enter_context(kernel->context, &v)) cuda.cuModuleUnload(kernel->module);
    leave(&v, WICK_OK);
    free(kernel);
}

static bool is_given(const int32_t *sides) { return sides[0] || sides[1] || sides[2]; }

static wick_status complete_sides(int32_t *sides, const int32_t *limits, const char *what) {
    for (int i = 0; i < 3; i++) {
        if (sides[i] < 0 || sides[i] > limits[i])
            return REFUSE("%s[%d] is %d, but must be from 0 to %d", what, i, sides[i], limits[i]);
        sides[i] += !sides[i];
    }
    return WICK_OK;
}

/* The driver's question has no room for a pointer. */
static _Thread_local const wick_launch_options *asking;

static size_t CUDA_CB shared_bytes_for(int threads) {
    return (size_t)(asking->shared_bytes + threads * asking->shared_bytes_per_thread);
}

/* Little work goes in small blocks, which spread over the GPU. */
static wick_status ask_occupancy(const wick_kernel *kernel, const wick_launch_options *o, int *blocks, int *threads) {
    int64_t limit = is_given(o->block) ? (int64_t)o->block[0] * o->block[1] * o->block[2] : kernel->most_threads;
    if (!is_given(o->block) && o->threads)
        limit = smaller(limit, larger(FEWEST_SUGGESTED_THREADS, o->threads / kernel->processors / WARP * WARP));
    if (o->shared_bytes_per_thread)
        limit = smaller(limit, (kernel->most_shared_bytes - o->shared_bytes) / o->shared_bytes_per_thread);
    asking = o;
    return CUDA(cuOccupancyMaxPotentialBlockSize, blocks, threads, kernel->function, shared_bytes_for, 0,
                (int)larger(limit, 1));
}

static wick_status check_sizes(const wick_kernel *kernel, const wick_launch_options *o, int64_t block_threads) {
    if (o->threads < 0 || o->shared_bytes < 0 || o->shared_bytes_per_thread < 0)
        return REFUSE("the threads or the shared memory are negative");
    if (block_threads > kernel->most_threads)
        return REFUSE("a block of this kernel may have up to %d threads, not %" PRId64, kernel->most_threads,
                      block_threads);
    if (o->shared_bytes_per_thread > kernel->most_shared_bytes ||
        o->shared_bytes > kernel->most_shared_bytes - block_threads * o->shared_bytes_per_thread)
        return REFUSE("a block of this kernel may have up to %d bytes of dynamic shared memory",
                      kernel->most_shared_bytes);
    return WICK_OK;
}

static wick_status complete(const wick_kernel *kernel, wick_launch_options *o) {
    const int32_t block_limits[] = {kernel->most_threads, kernel->most_threads, MAX_BLOCK_DEPTH},
                  grid_limits[] = {INT32_MAX, MAX_GRID_SIDE, MAX_GRID_SIDE};
    int filling_blocks = 0, best_threads = 0;
    bool has_block = is_given(o->block), has_grid = is_given(o->grid);
    if (has_block) TRY(complete_sides(o->block, block_limits, "block"));
    TRY(check_sizes(kernel, o, has_block ? (int64_t)o->block[0] * o->block[1] * o->block[2] : 1));
    if (!has_block || (!has_grid && !o->threads)) TRY(ask_occupancy(kernel, o, &filling_blocks, &best_threads));
    if (!has_block) memcpy(o->block, (int32_t[]){(int32_t)larger(best_threads, 1), 1, 1}, sizeof o->block);
    int64_t block_threads = (int64_t)o->block[0] * o->block[1] * o->block[2];
    int64_t blocks = o->threads ? (o->threads - 1) / block_threads + 1 : filling_blocks;
    if (!has_grid && blocks > INT32_MAX) return REFUSE("%" PRId64 " threads are too many for a grid", o->threads);
    if (!has_grid) o->grid[0] = (int32_t)blocks;
    o->shared_bytes += block_threads * o->shared_bytes_per_thread;
    o->shared_bytes_per_thread = 0;
    return complete_sides(o->grid, grid_limits, "grid");
}

wick_status wick_kernel_suggest_sized(const wick_kernel *kernel, wick_launch_options *options, size_t size) {
    REQUIRE(kernel);
    REQUIRE(options);
    wick_launch_options chosen;
    visit v;
    TRY(IMPORT(chosen, options, size));
    wick_status status = enter_context(kernel->context, &v);
    TRY(leave(&v, status ? status : complete(kernel, &chosen)));
    EXPORT(options, size, chosen);
    return WICK_OK;
}

wick_status users_kernel_launch(const wick_kernel *kernel, const wick_launch_options *complete, void **arguments,
                                CUstream stream) {
    const int32_t *grid = complete->grid, *block = complete->block;
    CUlaunchConfig config = {grid[0], grid[1], grid[2], block[0], block[1], block[2], (unsigned)complete->shared_bytes,
                             stream};
    return CUDA(cuLaunchKernelEx, &config, kernel->function, arguments, NULL);
}

wick_status wick_kernel_launch_sized(const wick_kernel *kernel, void **arguments, const wick_launch_options *options,
                                     size_t size) {
    REQUIRE(kernel);
    wick_launch_options chosen;
    visit v;
    TRY(IMPORT(chosen, options, size));
    wick_status status = enter_context(kernel->context, &v);
    if (!status) status = complete(kernel, &chosen);
    return leave(&v, status ? status : users_kernel_launch(kernel, &chosen, arguments, chosen.stream));
}
