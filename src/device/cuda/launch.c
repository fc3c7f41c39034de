/* Running a plan straight from its list of launches. */
#include "device/cuda/backend.h"
#include "device/cuda/users_kernel.h"

#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

wick_status find_kernel(cuda_device *d, const void *symbol, CUfunction *function) {
    FOR_EACH (known, d->kernels)
        if (known->symbol == symbol) {
            *function = known->function;
            return WICK_OK;
        }
    cudaError_t error = cudaGetFuncBySymbol(function, symbol);
    if (error)
        return FAIL(error == cudaErrorMemoryAllocation ? WICK_OUT_OF_MEMORY : WICK_DEVICE_ERROR,
                    "cannot load wick's kernels on %s: %s", d->base.name, cudaGetErrorString(error));
    TRY(allow_all_shared_memory(*function, d->gpu.handle, &(int){0}));
    /* Kernels can share a multiprocessor, as early launch needs, only if they split its memory alike. */
    TRY(CUDA(cuFuncSetAttribute, *function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
             CU_SHAREDMEM_CARVEOUT_MAX_SHARED));
    return LIST_PUSH(d->kernels, (loaded_kernel){symbol, *function}) ? WICK_OK : NO_MEMORY();
}

wick_status launch_kernel(cuda_device *d, kernel_call *call, bool early) {
    CUfunction function;
    TRY(find_kernel(d, call->kernel.symbol, &function));
    CUlaunchAttribute overlap = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                 .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {(unsigned)call->blocks,
                             1,
                             1,
                             (unsigned)call->threads,
                             1,
                             1,
                             (unsigned)call->kernel.shared_bytes,
                             d->stream,
                             &overlap,
                             early && d->launches_early};
    return CUDA(cuLaunchKernelEx, &config, function, (void *[]){&call->args}, NULL);
}

/* The planner's values meet all of the driver's conditions. */
static void encode_boxes(const box_shape *shape, box_source *source) {
    cuuint64_t sizes[4], strides[3];
    cuuint32_t box[4];
    for (int i = 0; i < shape->axes; i++) {
        sizes[i] = (cuuint64_t)shape->sizes[i];
        box[i] = (cuuint32_t)shape->box[i];
        if (i) strides[i - 1] = (cuuint64_t)shape->strides[i - 1];
    }
    int64_t row_bytes = shape->box[0] * shape->element;
    cuda.cuTensorMapEncodeTiled((CUtensorMap *)source,
                                shape->element == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                : shape->element == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                      : CU_TENSOR_MAP_DATA_TYPE_UINT64,
                                (cuuint32_t)shape->axes, (void *)shape->data, sizes, strides, box,
                                (cuuint32_t[]){1, 1, 1, 1}, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                !shape->swizzles  ? CU_TENSOR_MAP_SWIZZLE_NONE
                                : row_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                  : CU_TENSOR_MAP_SWIZZLE_128B,
                                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

void prepare_call(const cuda_device *d, const plan *pl, const launch *l, const run_context *run, kernel_call *call) {
    describe_call(&(call_source){pl, l, run, &d->base.target, encode_boxes}, call);
    call->args.run = (run_args){.state = run_state(run),
                                .doorbell = d->doorbell,
                                .clock = run->clock,
                                .releases_at_once = plan_can_release_at_once(pl, l)};
}

bool is_one_kernel(const plan *pl, const launch *l) {
    return launch_is_own_kernel(l) || (l->kind == LAUNCH_CALL && launch_op(pl, l)->callee->prepare);
}

static wick_status launch_callee(cuda_device *d, const plan *pl, const op *o, const run_context *run) {
    if (!o->callee->prepare) return o->callee->call(&pl->program, o, run, d->stream);
    callee_kernel ready;
    TRY(o->callee->prepare(&pl->program, o, run, d->base.ordinal, &ready));
    wick_status status = users_kernel_launch(ready.kernel, &ready.launch, (void *[]){ready.argument}, d->stream);
    return status ? FAIL_WITHIN(status, "layer '%s'", o->callee->name) : WICK_OK;
}

static wick_status queue_launch(cuda_device *d, const plan *pl, const launch *l, const run_context *run, bool early) {
    if (l->kind == LAUNCH_LIBRARY) return library_multiply(d, pl, launch_op(pl, l), run);
    if (l->kind == LAUNCH_CALL) return launch_callee(d, pl, launch_op(pl, l), run);
    kernel_call call;
    prepare_call(d, pl, l, run, &call);
    return launch_kernel(d, &call, early);
}

/* A product may come after the ops that load its input. A call's name is that of its layer. */
static const char *launch_name(const plan *pl, const launch *l) {
    return l->kind == LAUNCH_CHAIN ? "chain" : l->kind == LAUNCH_PRODUCT ? "product" : op_name(launch_op(pl, l));
}

/* NVTX is all in its header, and does nothing unless a profiler is attached. */
wick_status launch_one(cuda_device *d, const plan *pl, const launch *l, const run_context *run, bool early) {
    nvtxRangePushA(launch_name(pl, l));
    wick_status status = queue_launch(d, pl, l, run, early);
    nvtxRangePop();
    return status;
}

/* Only a kernel that follows one of ours starts early: we do not know what others write. */
static wick_status launch_step(cuda_device *d, const plan *pl, const run_context *run, bool *follows_ours) {
    FOR_EACH (l, pl->launches) {
        TRY(launch_one(d, pl, l, run, *follows_ours));
        *follows_ours = is_one_kernel(pl, l);
    }
    return WICK_OK;
}

static wick_status queue_steps(cuda_device *d, const plan *pl, const run_context *context, int64_t steps) {
    binding staged[MAX_BINDINGS];
    /* The blocks of a product that loads its input each read all of it. A graph needs addresses that repeat, which
     * those in pinned memory do only in a call that waits. */
    bool rereads = pl->launches.count && pl->launches.items->kind == LAUNCH_PRODUCT &&
                   op_rows(&pl->program, pl->program.ops.items) > 2;
    TRY(stage_bindings(d, context, rereads || (!has_host_output(context) && is_worth_an_upload(d, pl)), staged));
    run_context run = *context;
    run.bindings = staged;
    int64_t done = 0;
    if (!d->base.launch_seconds) TRY(replay_steps(d, pl, &run, steps, &done));
    for (bool follows_ours = false; done < steps; done++) {
        run.clock = clock_after(context->clock, context->order, (uint64_t)done);
        TRY(d->base.launch_seconds ? time_step(d, pl, &run) : launch_step(d, pl, &run, &follows_ours));
    }
    return unstage_bindings(d, context, staged);
}

wick_status run_plan(cuda_device *d, const plan *pl, const run_context *context, int64_t steps) {
    nvtxRangePushA(pl->program.summary.is_step ? "wick: training steps" : "wick: a pass without an update");
    wick_status status = queue_steps(d, pl, context, steps);
    nvtxRangePop();
    return status;
}
