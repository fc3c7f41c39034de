/* What GPUs there are. */
#include "core/basics.h"
#include "core/options.h"
#include "device/cuda/driver.h"

#include <wick/device.h>

bool wick_has_cuda(void) { return true; }

wick_status wick_count_gpus(int *count) {
    REQUIRE(count);
    *count = 0;
    TRY(driver_load());
    TRY(CUDA(cuDeviceGetCount, count));
    *count = (int)smaller(*count, MAX_GPUS);
    return WICK_OK;
}

/* From the multiply-adds that one multiprocessor makes in a cycle. */
static void find_peaks(wick_gpu_info *gpu, int kilohertz) {
    bool is_for_servers = gpu->minor == 0 && gpu->major <= 10;
    int float32 = gpu->major < 8 || (gpu->major == 8 && is_for_servers) ? 64 : 128;
    int tensor = gpu->major == 10 ? 4096 : gpu->major == 9 ? 2048 : gpu->major == 8 && is_for_servers ? 1024 : 512;
    double rate = 2 * 1e3 * kilohertz * gpu->multiprocessors;
    gpu->float32_flops = rate * float32;
    gpu->float64_flops = is_for_servers ? gpu->float32_flops / 2 : rate * 2;
    gpu->tensor_flops = gpu->has_tensor_cores ? rate * tensor : 0;
}

wick_status wick_get_gpu_sized(int ordinal, wick_gpu_info *info, size_t size) {
    REQUIRE(info);
    TRY(gpu_check(ordinal));
    wick_gpu_info whole = {0};
    CUdevice handle;
    int shared_bytes = 0, kilohertz = 0, bus_bits = 0, core_kilohertz = 0;
    size_t total = 0;
    int64_t free_bytes[MAX_GPUS];
    const struct {
        CUdevice_attribute which;
        int *answer;
    } questions[] = {{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &whole.major},
                     {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &whole.minor},
                     {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &whole.multiprocessors},
                     {CU_DEVICE_ATTRIBUTE_WARP_SIZE, &whole.warp_size},
                     {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, &whole.max_block_threads},
                     {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, &whole.max_grid[0]},
                     {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, &whole.max_grid[1]},
                     {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, &whole.max_grid[2]},
                     {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, &shared_bytes},
                     {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, &core_kilohertz},
                     {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, &kilohertz},
                     {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, &bus_bits}};
    TRY(CUDA(cuDeviceGet, &handle, ordinal));
    TRY(CUDA(cuDeviceGetName, whole.name, sizeof whole.name, handle));
    TRY(CUDA(cuDeviceTotalMem, &total, handle));
    for (int i = 0; i < COUNT_OF(questions); i++)
        TRY(CUDA(cuDeviceGetAttribute, questions[i].answer, questions[i].which, handle));
    ask_nvml(ordinal + 1, free_bytes);
    whole.max_block_shared_bytes = shared_bytes;
    whole.total_bytes = (int64_t)total;
    whole.free_bytes = free_bytes[ordinal];
    whole.bytes_per_second = 2 * 1e3 * kilohertz * bus_bits / 8; /* two transfers a cycle */
    whole.has_tensor_cores = whole.major >= 8;
    find_peaks(&whole, core_kilohertz);
    EXPORT(info, size, whole);
    return WICK_OK;
}
