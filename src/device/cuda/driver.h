/* CUDA's driver, opened on first use so that a program starts without one.
 *
 * wick calls the driver rather than the runtime, which would overwrite the last error that the host has yet to read. */
#pragma once

#include "core/error.h"

#include <cuda.h>

/* clang-format off */
#define DRIVER_FUNCTIONS(X) \
    X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) \
    X(cuDeviceGetAttribute) X(cuDeviceGetPCIBusId) X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent) X(cuCtxGetDevice) \
    X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuThreadExchangeStreamCaptureMode) X(cuStreamCreate) X(cuStreamDestroy) \
    X(cuStreamSynchronize) X(cuStreamIsCapturing) X(cuStreamGetCtx) X(cuEventCreate) X(cuEventDestroy) \
    X(cuEventRecord) X(cuEventSynchronize) X(cuMemPoolCreate) X(cuMemPoolSetAttribute) X(cuMemAllocFromPoolAsync) \
    X(cuMemFreeAsync) X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemsetD8Async) \
    X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyDtoDAsync) X(cuMemcpy2DAsync) X(cuPointerGetAttributes) \
    X(cuFuncSetAttribute) X(cuFuncGetAttribute) X(cuLaunchKernelEx) X(cuGraphCreate) X(cuGraphDestroy) \
    X(cuGraphAddKernelNode) X(cuGraphAddDependencies_v2) X(cuGraphInstantiate) X(cuGraphLaunch) \
    X(cuGraphExecDestroy) X(cuStreamWaitEvent) X(cuMemGetInfo) X(cuDeviceTotalMem) X(cuMemPoolGetAttribute) \
    X(cuMemPoolTrimTo) X(cuStreamCreateWithPriority) X(cuEventElapsedTime) X(cuModuleLoadDataEx) \
    X(cuModuleGetFunction) X(cuModuleUnload) X(cuOccupancyMaxPotentialBlockSize) X(cuTensorMapEncodeTiled)
/* clang-format on */

/* A member for a function of a library that is opened at run time. The name is expanded first, as the header maps
 * many to a versioned one. */
#define FUNCTION_MEMBER(name) __typeof__(name) *name;
#define QUOTE(name) #name
#define QUOTE_EXPANDED(name) QUOTE(name)

typedef struct {
    DRIVER_FUNCTIONS(FUNCTION_MEMBER)
} driver_functions;

extern driver_functions cuda;

/* Fills a struct of function pointers; returns the first name that the library lacks, or NULL. */
const char *load_functions(void *library, const char *const *names, int count, void *table);

wick_status driver_load(void);
wick_status driver_status(CUresult result, const char *call);

#define CUDA(function, ...) driver_status(cuda.function(__VA_ARGS__), #function)

enum { MAX_GPUS = 64 };

/* Loads the driver, and refuses a GPU that is not there. */
wick_status gpu_check(int ordinal);
/* The free memory of the first GPUs; -1 where it is not known. */
void ask_nvml(int count, int64_t *free_bytes);

/* The GPU that this thread is using, else the one with the most free memory. */
wick_status choose_gpu(int *ordinal);

/* What all models on one GPU share. It lasts as long as the process, as the context would with CUDA's runtime. */
typedef struct {
    CUdevice handle;
    CUcontext context;
    CUmemoryPool pool;
} gpu;

wick_status gpu_acquire(int ordinal, gpu *result);

/* A stay in a context, after which the thread is as it was. */
typedef struct {
    CUstreamCaptureMode capture_mode;
    bool has_entered, has_pushed;
} visit;

wick_status enter_context(CUcontext context, visit *v);
/* Also after a failure to enter. Returns the status that it is given. */
wick_status leave(visit *v, wick_status status);
wick_status check_not_capturing(CUstream stream);

/* Lets a kernel have as much dynamic shared memory as a block can, and says how much that is. */
static inline wick_status allow_all_shared_memory(CUfunction function, CUdevice handle, int *bytes) {
    int fixed = 0;
    TRY(CUDA(cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function));
    TRY(CUDA(cuDeviceGetAttribute, bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, handle));
    *bytes -= fixed;
    return CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, *bytes);
}

static inline CUdeviceptr device_address(const void *pointer) { return (CUdeviceptr)(uintptr_t)pointer; }
