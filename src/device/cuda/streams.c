/* Streams for callers that do not use CUDA themselves. */
#include "device/cuda/driver.h"

#include <wick/device.h>

wick_status wick_stream_new(void **stream, int ordinal, int priority) {
    REQUIRE(stream);
    *stream = NULL;
    if (priority < 0) return REFUSE("the priority is negative");
    gpu shared;
    visit v;
    CUstream made = NULL;
    TRY(gpu_acquire(ordinal, &shared));
    wick_status status = enter_context(shared.context, &v);
    /* For CUDA, lower is sooner. */
    TRY(leave(&v, status ? status : CUDA(cuStreamCreateWithPriority, &made, CU_STREAM_NON_BLOCKING, -priority)));
    *stream = made;
    return WICK_OK;
}

static wick_status enter_context_of(CUstream stream, visit *v) {
    CUcontext context;
    TRY(driver_load());
    TRY(CUDA(cuStreamGetCtx, stream, &context));
    return enter_context(context, v);
}

wick_status wick_stream_wait(void *stream) {
    REQUIRE(stream);
    visit v = {0};
    wick_status status = enter_context_of(stream, &v);
    if (!status) status = check_not_capturing(stream);
    return leave(&v, status ? status : CUDA(cuStreamSynchronize, stream));
}

void wick_stream_free(void *stream) {
    visit v = {0};
    if (stream && !enter_context_of(stream, &v)) cuda.cuStreamDestroy(stream);
    leave(&v, WICK_OK);
}
