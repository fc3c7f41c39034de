/* Opening a GPU, and the back end's entry points. Each makes the context current and leaves the thread as it was. */
#include "device/cuda/backend.h"

#include "device/cuda/ledger.h"

#include <stdio.h>
#include <stdlib.h>

static wick_status enter(const cuda_device *d, visit *v) {
    TRY(enter_context(d->gpu.context, v));
    return d->stream && !d->owns_stream ? check_not_capturing(d->stream) : WICK_OK;
}

/* The body of an entry point. */
#define ON_GPU(work)                      \
    cuda_device *d = (cuda_device *)base; \
    visit v;                              \
    wick_status status = enter(d, &v);    \
    return leave(&v, status ? status : (work))

static wick_status cuda_allocate(device *base, int64_t bytes, char **memory) { ON_GPU(gpu_allocate(d, bytes, memory)); }

static wick_status cuda_fill(device *base, char *memory, int byte, int64_t bytes) {
    ON_GPU(CUDA(cuMemsetD8Async, device_address(memory), (unsigned char)byte, (size_t)bytes, d->stream));
}

static wick_status cuda_upload(device *base, char *to, const binding *from) { ON_GPU(gpu_upload(d, to, from)); }

static wick_status cuda_download(device *base, void *to, const char *from, int64_t bytes) {
    binding whole = bytes_binding(to, bytes, true);
    ON_GPU(gpu_download(d, &whole, from));
}

static wick_status cuda_check_buffer(device *base, const binding *buffer) {
    return gpu_check_buffer((cuda_device *)base, buffer);
}

static wick_status cuda_run(device *base, const plan *pl, const run_context *context, int64_t steps) {
    ON_GPU(run_plan(d, pl, context, steps));
}

static wick_status cuda_wait(device *base) { ON_GPU(gpu_wait(d)); }

static bool cuda_may_have_fault(device *base) {
    volatile uint32_t *doorbell = ((cuda_device *)base)->doorbell;
    bool rang = *doorbell;
    *doorbell = 0;
    return rang;
}

static wick_status record_milestone(cuda_device *d) {
    if (!d->milestone) TRY(CUDA(cuEventCreate, &d->milestone, CU_EVENT_DISABLE_TIMING));
    return CUDA(cuEventRecord, d->milestone, d->stream);
}

static wick_status cuda_lead(device *base) { ON_GPU(record_milestone(d)); }

static wick_status cuda_follow(device *base, device *leader) {
    TRY(cuda_lead(leader));
    ON_GPU(CUDA(cuStreamWaitEvent, d->stream, ((cuda_device *)leader)->milestone, 0));
}

static wick_status ask_free_memory(const cuda_device *d, int64_t *bytes) {
    size_t unused = 0, total = 0;
    TRY(CUDA(cuMemGetInfo, &unused, &total));
    *bytes = d->allocator.allocate ? (int64_t)total : smaller((int64_t)unused, ledger_room(d->base.ordinal));
    return WICK_OK;
}

static wick_status cuda_free_memory(device *base, int64_t *bytes) { ON_GPU(ask_free_memory(d, bytes)); }

static wick_status cuda_open_conveyor(device *base, int64_t slot_bytes, conveyor **c) {
    ON_GPU(conveyor_open(d, slot_bytes, c));
}

static void cuda_close_conveyor(device *base, conveyor *c) {
    visit v = {0};
    if (!enter((cuda_device *)base, &v)) conveyor_close((cuda_device *)base, c);
    leave(&v, WICK_OK);
}

static wick_status cuda_claim(device *base, conveyor *c) { ON_GPU(conveyor_claim(d, c)); }

static wick_status cuda_send(device *base, conveyor *c, const parcel *parts, int count) {
    ON_GPU(conveyor_send(d, c, parts, count));
}

static void cuda_release(device *base, char *memory) {
    visit v = {0};
    if (memory && !enter((cuda_device *)base, &v)) gpu_release((cuda_device *)base, memory);
    leave(&v, WICK_OK);
}

static void cuda_forget(device *base, const plan *pl) { forget_replays((cuda_device *)base, pl); }

static void cuda_close(device *base) {
    cuda_device *d = (cuda_device *)base;
    visit v = {0};
    if (d->stream && !enter(d, &v)) {
        library_close(d);
        gpu_release(d, d->staged);
        cuda.cuStreamSynchronize(d->stream);
        timeline_close(d);
        forget_replays(d, NULL);
        ring_close(d);
        if (d->milestone) cuda.cuEventDestroy(d->milestone);
        if (d->owns_stream) cuda.cuStreamDestroy(d->stream);
    }
    leave(&v, WICK_OK);
    free(d->kernels.items);
    free(d);
}

static int attribute(const cuda_device *d, CUdevice_attribute which) {
    int found = 0;
    cuda.cuDeviceGetAttribute(&found, which, d->gpu.handle);
    return found;
}

static wick_status open_stream(cuda_device *d, CUstream callers) {
    CUcontext owner = d->gpu.context;
    if (callers) TRY(CUDA(cuStreamGetCtx, callers, &owner));
    if (owner != d->gpu.context)
        return REFUSE("the stream does not belong to the primary context of %s", d->base.label);
    d->owns_stream = !callers;
    d->stream = callers;
    return callers ? WICK_OK : CUDA(cuStreamCreate, &d->stream, CU_STREAM_DEFAULT);
}

static void set_precision(device *d, wick_precision precision) {
    static const wick_type narrow_types[] = {
        [WICK_F32] = WICK_FLOAT32,  [WICK_BF16] = WICK_BFLOAT16, [WICK_F64] = WICK_FLOAT64,
        [WICK_TF32] = WICK_FLOAT32, [WICK_F16] = WICK_FLOAT16,   [WICK_I8] = WICK_BFLOAT16};
    d->precision = precision;
    d->target.narrow = narrow_types[precision];
    d->target.rounds_to_tf32 = precision == WICK_TF32;
    d->real = precision == WICK_F64 ? WICK_FLOAT64 : WICK_FLOAT32;
}

/* The code that the driver picked may be older than the GPU, and then has no early launch. */
static wick_status describe_gpu(cuda_device *d, const wick_model_options *options) {
    device *base = &d->base;
    CUfunction any;
    int architecture = 0, threads = 0;
    TRY(CUDA(cuDeviceGetName, base->name, sizeof base->name, d->gpu.handle));
    base->target = (target){.shared_bytes = attribute(d, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                            .processors = attribute(d, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                            .has_library = library_is_present};
    set_precision(base, options->precision);
    TRY(find_kernel(d, kernels_for(&base->target)->clock().symbol, &any));
    TRY(CUDA(cuFuncGetAttribute, &architecture, CU_FUNC_ATTRIBUTE_PTX_VERSION, any));
    TRY(CUDA(cuFuncGetAttribute, &threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, any));
    if (architecture < 90)
        base->target.shared_bytes = smaller(base->target.shared_bytes, (architecture < 80 ? 64 : 99) << 10);
    if (architecture < 80 && options->precision != WICK_F64) set_precision(base, WICK_F32);
    base->target.has_warpgroups = threads == WARPGROUP_THREADS;
    d->launches_early = architecture >= 90 && !(options->debug & WICK_NO_EARLY_LAUNCH);
    d->replays = !(options->debug & WICK_NO_REPLAY);
    return WICK_OK;
}

static wick_status set_up(cuda_device *d, const wick_model_options *options) {
    TRY(describe_gpu(d, options));
    TRY(open_stream(d, options->stream));
    return ring_open(d);
}

wick_status cuda_open(device **result, int ordinal, const wick_model_options *options) {
    static const device_calls calls = {
        cuda_close,          cuda_allocate,
        cuda_release,        cuda_fill,
        cuda_upload,         cuda_download,
        cuda_check_buffer,   cuda_run,
        cuda_forget,         cuda_wait,
        cuda_may_have_fault, cuda_follow,
        cuda_free_memory,    {cuda_open_conveyor, cuda_close_conveyor, cuda_claim, cuda_send}};
    gpu shared;
    if (ordinal < 0) TRY(choose_gpu(&ordinal));
    TRY(gpu_acquire(ordinal, &shared));
    cuda_device *d = calloc(1, sizeof *d);
    if (!d) return NO_MEMORY();
    d->gpu = shared;
    d->allocator = options->allocator;
    d->base.calls = &calls;
    d->base.ordinal = ordinal;
    snprintf(d->base.label, sizeof d->base.label, "cuda:%d", ordinal);
    visit v;
    wick_status status = enter(d, &v);
    status = leave(&v, status ? status : set_up(d, options));
    if (status)
        cuda_close(&d->base);
    else
        *result = &d->base;
    return status;
}

wick_status cuda_allocate_shared(int ordinal, int64_t bytes, char **memory) {
    gpu shared;
    visit v;
    TRY(gpu_acquire(ordinal, &shared));
    wick_status status = enter_context(shared.context, &v);
    status = leave(&v, status ? status : ledger_allocate(ordinal, shared.pool, NULL, bytes, memory));
    return status ? FAIL_WITHIN(status, "a data set") : WICK_OK;
}

void cuda_release_shared(int ordinal, char *memory) {
    gpu shared;
    visit v = {0};
    if (!gpu_acquire(ordinal, &shared) && !enter_context(shared.context, &v)) ledger_release(ordinal, NULL, memory);
    leave(&v, WICK_OK);
}
