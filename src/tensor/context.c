/* A context's device and scratch. */
#include "tensor/context.h"

#include "core/options.h"
#include "tensor/call.h"
#include "tensor/library.h"

#include <stdlib.h>

static wick_status set_up(wick_context *context, const wick_context_options *options) {
    /* A graph would freeze the operands' addresses. A device without tensor cores turns bf16 down. */
    context->options = (wick_model_options){.device = options->device,
                                            .precision = WICK_BF16,
                                            .threads = (int32_t)larger(-1, smaller(options->threads, INT32_MAX)),
                                            .stream = options->stream,
                                            .debug = options->debug | WICK_NO_REPLAY,
                                            .allocator = options->allocator};
    TRY(device_open(&context->device, &context->options));
    device *d = context->device;
    context->options.device = d->label;
    context->has_tensor_cores = d->precision == WICK_BF16;
    TRY(d->calls->allocate(d, sizeof(device_state), &context->state));
    return d->calls->fill(d, context->state, 0, sizeof(device_state));
}

wick_status wick_context_new_sized(wick_context **context, const wick_context_options *options, size_t size) {
    REQUIRE(context);
    *context = NULL;
    wick_context_options chosen;
    TRY(IMPORT(chosen, options, size));
    wick_context *made = calloc(1, sizeof *made);
    if (!made) return NO_MEMORY();
    made->library = library_callee();
    made->users = 1;
    wick_status status = set_up(made, &chosen);
    if (status)
        context_release(made);
    else
        *context = made;
    return status;
}

void context_release(wick_context *context) {
    if (--context->users) return;
    device *d = context->device;
    forget_calls(context);
    if (context->wide_cpu) context->wide_cpu->calls->close(context->wide_cpu);
    if (d) {
        d->calls->release(d, context->scratch);
        d->calls->release(d, context->state);
        d->calls->close(d);
    }
    free(context);
}

void wick_context_free(wick_context *context) {
    if (context) context_release(context);
}

wick_status wick_context_sync(wick_context *context) {
    REQUIRE(context);
    return context->device->calls->wait(context->device);
}

const char *wick_context_device(const wick_context *context) { return context ? context->device->label : NULL; }

wick_status wick_context_allow_tf32(wick_context *context, bool allow) {
    REQUIRE(context);
    context->allows_tf32 = allow;
    return WICK_OK;
}

static wick_precision precision_for(const wick_context *context, wick_type narrow) {
    switch (narrow) {
    case WICK_FLOAT64: return WICK_F64;
    case WICK_FLOAT16: return WICK_F16;
    case WICK_BFLOAT16: return WICK_BF16;
    default: return context->allows_tf32 && context->has_tensor_cores ? WICK_TF32 : WICK_F32;
    }
}

wick_status context_device_for(wick_context *context, arithmetic types, device **d) {
    *d = context->device;
    if (target_is_gpu(&(*d)->target)) { /* It picks its kernels anew for each launch. */
        (*d)->real = types.real;
        (*d)->precision = precision_for(context, types.narrow);
        (*d)->target.narrow = types.narrow;
        (*d)->target.rounds_to_tf32 = (*d)->precision == WICK_TF32;
    } else if (types.real == WICK_FLOAT64) {
        context->options.precision = WICK_F64;
        if (!context->wide_cpu) TRY(device_open(&context->wide_cpu, &context->options));
        *d = context->wide_cpu;
    }
    return WICK_OK;
}

wick_status context_reserve(wick_context *context, int64_t bytes) {
    if (bytes <= context->scratch_bytes) return WICK_OK;
    device *d = context->device;
    d->calls->release(d, context->scratch);
    context->scratch = NULL;
    context->scratch_bytes = 0;
    TRY(d->calls->allocate(d, bytes, &context->scratch));
    context->scratch_bytes = bytes;
    return WICK_OK;
}

wick_status context_copy(wick_context *context, char *to, const char *from, int64_t bytes) {
    binding source = bytes_binding(from, bytes, false);
    return context->device->calls->upload(context->device, to, &source);
}
