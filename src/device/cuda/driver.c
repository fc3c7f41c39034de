#include "device/cuda/driver.h"

#include "core/basics.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { MAX_GPUS = 64, OLDEST_DRIVER = 12030 };

driver_functions cuda;
static char load_failure[256];

const char *load_functions(void *library, const char *const *names, int count, void *table) {
    for (int i = 0; i < count; i++) {
        void *function = dlsym(library, names[i]);
        if (!function) return names[i];
        memcpy((char *)table + (size_t)i * sizeof function, &function, sizeof function);
    }
    return NULL;
}

static void load_once(void) {
#define NAME(name) QUOTE_EXPANDED(name),
    static const char *const names[] = {DRIVER_FUNCTIONS(NAME)};
#undef NAME
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    const char *cause = library ? NULL : "no NVIDIA driver is installed";
    int version = 0;
    if (!cause && (load_functions(library, names, COUNT_OF(names), &cuda) || cuda.cuDriverGetVersion(&version) ||
                   version < larger(OLDEST_DRIVER, CUDA_VERSION / 1000 * 1000L)))
        cause = "the NVIDIA driver is too old for the CUDA that wick was built with";
    CUresult result = cause ? CUDA_SUCCESS : cuda.cuInit(0);
    if (result && cuda.cuGetErrorString(result, &cause)) cause = "the NVIDIA driver did not start";
    if (cause) snprintf(load_failure, sizeof load_failure, "%s", cause);
}

wick_status driver_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return *load_failure ? FAIL(WICK_DEVICE_ERROR, "there is no usable GPU: %s", load_failure) : WICK_OK;
}

wick_status driver_status(CUresult result, const char *call) {
    if (result == CUDA_SUCCESS) return WICK_OK;
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return FAIL(WICK_OUT_OF_MEMORY, "out of GPU memory");
    const char *text = NULL;
    cuda.cuGetErrorString(result, &text);
    return FAIL(WICK_DEVICE_ERROR, "CUDA's %s failed: %s", call, text ? text : "unknown error");
}

/* NVML knows the free memory without making a context on every GPU. Its header is not part of every toolkit. */
static int emptiest_gpu(int count) {
    static const char *const names[] = {"nvmlInit_v2", "nvmlShutdown", "nvmlDeviceGetHandleByPciBusId_v2",
                                        "nvmlDeviceGetMemoryInfo"};
    typedef struct {
        unsigned long long total, free, used;
    } memory_info;
    struct {
        int (*start)(void), (*stop)(void), (*find)(const char *bus, void **handle),
            (*memory)(void *handle, memory_info *info);
    } nvml;
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library || load_functions(library, names, COUNT_OF(names), &nvml) || nvml.start()) return 0;
    int best = 0;
    unsigned long long most = 0;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        char bus[32];
        CUdevice handle;
        void *same;
        memory_info info;
        if (cuda.cuDeviceGet(&handle, ordinal) || cuda.cuDeviceGetPCIBusId(bus, sizeof bus, handle) ||
            nvml.find(bus, &same) || nvml.memory(same, &info) || info.free <= most)
            continue;
        best = ordinal;
        most = info.free;
    }
    nvml.stop();
    return best;
}

wick_status choose_gpu(int *ordinal) {
    CUcontext current = NULL;
    int count = 0;
    TRY(CUDA(cuCtxGetCurrent, &current));
    if (current) return CUDA(cuCtxGetDevice, ordinal);
    TRY(CUDA(cuDeviceGetCount, &count));
    *ordinal = count > 1 ? emptiest_gpu(count) : 0;
    return WICK_OK;
}

/* A pool of our own leaves the settings of the host's default pool alone. */
static wick_status make_pool(int ordinal, CUmemoryPool *pool) {
    cuuint64_t kept_bytes = 64 << 20;
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal}};
    TRY(CUDA(cuMemPoolCreate, pool, &properties));
    return CUDA(cuMemPoolSetAttribute, *pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept_bytes);
}

wick_status gpu_acquire(int ordinal, gpu *result) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUmemoryPool pools[MAX_GPUS];
    int count = 0;
    TRY(CUDA(cuDeviceGetCount, &count));
    if (ordinal >= smaller(count, MAX_GPUS))
        return FAIL(WICK_DEVICE_ERROR, "there is no cuda:%d; this machine has %d GPUs", ordinal, count);
    TRY(CUDA(cuDeviceGet, &result->handle, ordinal));
    TRY(CUDA(cuDevicePrimaryCtxRetain, &result->context, result->handle));
    pthread_mutex_lock(&lock);
    wick_status status = pools[ordinal] ? WICK_OK : make_pool(ordinal, &pools[ordinal]);
    result->pool = pools[ordinal];
    pthread_mutex_unlock(&lock);
    return status;
}
