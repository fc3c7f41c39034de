/* The part of CUDA's driver that wick calls, for a GPU whose memory is the host's and whose work is done at once. */
#include "emulator.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

/* Few multiprocessors, so that small tests reach the paths for large problems. */
enum { PROCESSORS = 8, MAX_ALLOCATIONS = 4096 };
#define MEMORY_BYTES ((size_t)4 << 30)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    char *start;
    size_t size;
} allocations[MAX_ALLOCATIONS];
static char handle; /* stands for every context, stream and pool */
static _Thread_local int pushed_contexts;

struct CUevent_st {
    struct timespec time;
};

#define POINTER(address) ((char *)(uintptr_t)(address))
#define SUCCEEDS(declaration, ...) \
    CUresult declaration {         \
        __VA_ARGS__;               \
        return CUDA_SUCCESS;       \
    }

SUCCEEDS(cuInit(unsigned flags))
SUCCEEDS(cuDriverGetVersion(int *version), *version = CUDA_VERSION)
SUCCEEDS(cuGetErrorString(CUresult error, const char **text), *text = "an emulated error")
SUCCEEDS(cuDeviceGetCount(int *count), *count = 1)
SUCCEEDS(cuDeviceGet(CUdevice *device, int ordinal), *device = 0)
SUCCEEDS(cuDeviceGetName(char *name, int length, CUdevice device), snprintf(name, (size_t)length, "emulator"))
SUCCEEDS(cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device),
         *value = which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT       ? PROCESSORS
                  : which == CU_DEVICE_ATTRIBUTE_WARP_SIZE                ? 32
                  : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
                  : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 0
                                                                          : EMULATED_SHARED_BYTES)
SUCCEEDS(cuDeviceTotalMem(size_t *bytes, CUdevice device), *bytes = MEMORY_BYTES)
SUCCEEDS(cuDeviceGetPCIBusId(char *bus, int length, CUdevice device), *bus = 0)
SUCCEEDS(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device), *context = (CUcontext)&handle)
SUCCEEDS(cuCtxGetCurrent(CUcontext *context), *context = pushed_contexts ? (CUcontext)&handle : NULL)
SUCCEEDS(cuCtxGetDevice(CUdevice *device), *device = 0)
SUCCEEDS(cuCtxPushCurrent(CUcontext context), pushed_contexts++)
SUCCEEDS(cuCtxPopCurrent(CUcontext *context), emulate_check(pushed_contexts-- > 0, "a pop without a context"))
SUCCEEDS(cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode))
SUCCEEDS(cuStreamCreate(CUstream *stream, unsigned flags), *stream = (CUstream)&handle)
SUCCEEDS(cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority), *stream = (CUstream)&handle)
SUCCEEDS(cuStreamDestroy(CUstream stream))
SUCCEEDS(cuStreamSynchronize(CUstream stream))
SUCCEEDS(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status), *status = CU_STREAM_CAPTURE_STATUS_NONE)
SUCCEEDS(cuStreamGetCtx(CUstream stream, CUcontext *context), *context = (CUcontext)&handle)
SUCCEEDS(cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags))
SUCCEEDS(cuEventCreate(CUevent *event, unsigned flags), *event = calloc(1, sizeof **event))
SUCCEEDS(cuEventDestroy(CUevent event), free(event))
SUCCEEDS(cuEventRecord(CUevent event, CUstream stream), clock_gettime(CLOCK_MONOTONIC, &event->time))
SUCCEEDS(cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end),
         *milliseconds = 1e3f * (float)(end->time.tv_sec - start->time.tv_sec) +
                         1e-6f * (float)(end->time.tv_nsec - start->time.tv_nsec))
SUCCEEDS(cuEventSynchronize(CUevent event))
SUCCEEDS(cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties), *pool = (CUmemoryPool)&handle)
SUCCEEDS(cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value))
SUCCEEDS(cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void *value), *(cuuint64_t *)value = 0)
SUCCEEDS(cuMemPoolTrimTo(CUmemoryPool pool, size_t kept))
SUCCEEDS(cuMemHostAlloc(void **memory, size_t bytes, unsigned flags),
         *memory = aligned_alloc(256, (bytes + 255) / 256 * 256))
SUCCEEDS(cuMemFreeHost(void *memory), free(memory))
SUCCEEDS(cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream),
         memset(POINTER(to), byte, bytes))
SUCCEEDS(cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream),
         memcpy(POINTER(to), from, bytes))
SUCCEEDS(cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream), memcpy(to, POINTER(from), bytes))
SUCCEEDS(cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream),
         memcpy(POINTER(to), POINTER(from), bytes))
SUCCEEDS(cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value))
SUCCEEDS(cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function),
         *value = which == CU_FUNC_ATTRIBUTE_PTX_VERSION             ? 90
                  : which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 128
                                                                     : 0)

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    int element = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 8;
    emulated_map made = {data, {1, 1, 1, 1}, {0}, {1, 1, 1, 1}, element, 16 << swizzle};
    int is_possible = (uintptr_t)map % 64 == 0 && (uintptr_t)data % 16 == 0;
    for (cuuint32_t i = 0; i < rank; i++) {
        made.sizes[i] = (int64_t)sizes[i] * (i ? 1 : element);
        made.box[i] = (int)box[i] * (i ? 1 : element);
        if (i) made.strides[i - 1] = (int64_t)strides[i - 1];
        is_possible &= sizes[i] && box[i] && box[i] <= 256 && (!i || strides[i - 1] % 16 == 0);
    }
    emulate_check(is_possible && (swizzle ? made.box[0] == made.swizzle : made.box[0] % 16 == 0),
                  "a tensor map is impossible");
    memcpy(map, &made, sizeof made);
    return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream) {
    char *to = copy->dstHost ? copy->dstHost : POINTER(copy->dstDevice);
    for (size_t row = 0; row < copy->Height; row++)
        memcpy(to + row * copy->dstPitch, POINTER(copy->srcDevice) + row * copy->srcPitch, copy->WidthInBytes);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    if (!pushed_contexts) return CUDA_ERROR_INVALID_CONTEXT;
    char *memory = bytes <= MEMORY_BYTES ? aligned_alloc(256, (bytes + 255) / 256 * 256) : NULL;
    if (!memory) return CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    int i = 0;
    while (allocations[i].start) emulate_check(++i < MAX_ALLOCATIONS, "too many allocations are live");
    allocations[i].start = memset(memory, 0xff, bytes);
    allocations[i].size = bytes;
    pthread_mutex_unlock(&lock);
    *address = (uintptr_t)memory;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *unused, size_t *total) {
    *unused = *total = MEMORY_BYTES;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < MAX_ALLOCATIONS; i++)
        if (allocations[i].start) *unused -= allocations[i].size < *unused ? allocations[i].size : *unused;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

static int allocation_at(CUdeviceptr address) {
    for (int i = 0; i < MAX_ALLOCATIONS; i++)
        if (allocations[i].start && address - (uintptr_t)allocations[i].start < allocations[i].size) return i;
    return -1;
}

CUresult cuMemFree(CUdeviceptr address) {
    int i = allocation_at(address);
    emulate_check(i >= 0, "a free of unknown memory");
    allocations[i].start = NULL;
    free(POINTER(address));
    return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream) {
    return cuMemAlloc(address, bytes);
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return cuMemFree(address); }

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *asked, void **answers, CUdeviceptr address) {
    int found = allocation_at(address);
    for (unsigned i = 0; i < count && found >= 0; i++) {
        if (asked[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned *)answers[i] = CU_MEMORYTYPE_DEVICE;
        if (asked[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *(CUdeviceptr *)answers[i] = (uintptr_t)allocations[found].start;
        if (asked[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE) *(size_t *)answers[i] = allocations[found].size;
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    if (!pushed_contexts) return CUDA_ERROR_INVALID_CONTEXT;
    pthread_mutex_lock(&lock);
    emulate_launch(function, config->gridDimX, config->blockDimX, config->sharedMemBytes, arguments[0]);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

/* A graph is a list of launches in the order in which they were added. */
struct CUgraphNode_st {
    struct CUgraphNode_st *next;
    CUfunction function;
    CUlaunchConfig config;
    char arguments[EMULATED_ARGUMENT_BYTES];
};
struct CUgraph_st {
    CUgraphNode first, last;
};

SUCCEEDS(cuGraphCreate(CUgraph *graph, unsigned flags), *graph = calloc(1, sizeof **graph))
SUCCEEDS(cuGraphDestroy(CUgraph graph), free(graph))
SUCCEEDS(cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edges, size_t count))
SUCCEEDS(cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags),
         *executable = (CUgraphExec)graph->first)

CUresult cuGraphAddKernelNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *node) {
    *added = calloc(1, sizeof **added);
    (*added)->function = node->func;
    (*added)->config = (CUlaunchConfig){
        .gridDimX = node->gridDimX, .blockDimX = node->blockDimX, .sharedMemBytes = node->sharedMemBytes};
    memcpy((*added)->arguments, node->kernelParams[0], EMULATED_ARGUMENT_BYTES);
    *(graph->last ? &graph->last->next : &graph->first) = *added;
    graph->last = *added;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    for (CUgraphNode node = (CUgraphNode)executable; node; node = node->next)
        cuLaunchKernelEx(&node->config, node->function, (void *[]){node->arguments}, NULL);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    for (CUgraphNode node = (CUgraphNode)executable, next; node; node = next) {
        next = node->next;
        free(node);
    }
    return CUDA_SUCCESS;
}

/* Code that was compiled for a GPU cannot run here. */
#define UNSUPPORTED(declaration) \
    CUresult declaration { return CUDA_ERROR_NOT_SUPPORTED; }

UNSUPPORTED(cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options,
                               void **values))
UNSUPPORTED(cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name))
UNSUPPORTED(cuModuleUnload(CUmodule module))
UNSUPPORTED(cuOccupancyMaxPotentialBlockSize(int *blocks, int *threads, CUfunction function,
                                             CUoccupancyB2DSize shared_for, size_t shared_bytes, int most_threads))

cudaError_t cudaGetFuncBySymbol(cudaFunction_t *function, const void *symbol) {
    *function = (cudaFunction_t)symbol;
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) { return "an emulated error"; }
