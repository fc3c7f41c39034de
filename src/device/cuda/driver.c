#include "device/cuda/driver.h"

#include "core/basics.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <wick/device.h>

enum { OLDEST_DRIVER = 12030 };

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
void ask_nvml(int count, int64_t *free_bytes) {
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
    for (int ordinal = 0; ordinal < count; ordinal++) free_bytes[ordinal] = -1;
    if (!library || load_functions(library, names, COUNT_OF(names), &nvml) || nvml.start()) return;
    for (int ordinal = 0; ordinal < count; ordinal++) {
        char bus[32];
        CUdevice handle;
        void *same;
        memory_info info;
        if (!cuda.cuDeviceGet(&handle, ordinal) && !cuda.cuDeviceGetPCIBusId(bus, sizeof bus, handle) &&
            !nvml.find(bus, &same) && !nvml.memory(same, &info))
            free_bytes[ordinal] = (int64_t)info.free;
    }
    nvml.stop();
}

wick_status choose_gpu(int *ordinal) {
    CUcontext current = NULL;
    int count;
    int64_t free_bytes[MAX_GPUS];
    TRY(wick_count_gpus(&count));
    TRY(CUDA(cuCtxGetCurrent, &current));
    if (current) return CUDA(cuCtxGetDevice, ordinal);
    if (count > 1) ask_nvml(count, free_bytes);
    *ordinal = 0;
    for (int other = 1; other < count; other++)
        if (free_bytes[other] > free_bytes[*ordinal]) *ordinal = other;
    return WICK_OK;
}

wick_status gpu_check(int ordinal) {
    int count;
    TRY(wick_count_gpus(&count));
    if (ordinal >= 0 && ordinal < count) return WICK_OK;
    return FAIL(WICK_DEVICE_ERROR, "there is no cuda:%d; this machine has %d GPUs", ordinal, count);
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
    TRY(gpu_check(ordinal));
    TRY(CUDA(cuDeviceGet, &result->handle, ordinal));
    TRY(CUDA(cuDevicePrimaryCtxRetain, &result->context, result->handle));
    pthread_mutex_lock(&lock);
    wick_status status = pools[ordinal] ? WICK_OK : make_pool(ordinal, &pools[ordinal]);
    result->pool = pools[ordinal];
    pthread_mutex_unlock(&lock);
    return status;
}

/* In the relaxed mode, our allocations and waits do not break a capture in another of the host's threads. */
wick_status enter_context(CUcontext context, visit *v) {
    CUcontext current = NULL;
    *v = (visit){CU_STREAM_CAPTURE_MODE_RELAXED};
    TRY(CUDA(cuCtxGetCurrent, &current));
    if (current != context) TRY(CUDA(cuCtxPushCurrent, context));
    v->has_entered = true;
    v->has_pushed = current != context;
    cuda.cuThreadExchangeStreamCaptureMode(&v->capture_mode);
    return WICK_OK;
}

wick_status leave(visit *v, wick_status status) {
    CUcontext ours;
    if (v->has_entered) cuda.cuThreadExchangeStreamCaptureMode(&v->capture_mode);
    if (v->has_pushed) cuda.cuCtxPopCurrent(&ours);
    return status;
}

wick_status check_not_capturing(CUstream stream) {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    TRY(CUDA(cuStreamIsCapturing, stream, &capture));
    return capture == CU_STREAM_CAPTURE_STATUS_NONE
               ? WICK_OK
               : REFUSE("the stream is being captured, and wick cannot join a capture");
}
