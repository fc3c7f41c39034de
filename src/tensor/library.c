#include "tensor/library.h"

#ifdef WICK_HAS_CUDA
#include "device/cuda/library.h"

static wick_status multiply(const program *p, const op *o, const run_context *run, void *stream) {
    (void)stream; /* it is the device's */
    return library_multiply_stacks(((const wick_context *)o->callee)->device, p, o, run);
}

callee library_callee(void) { return (callee){"product", multiply}; }

wick_status offer_to_library(builder *b, op o, bool *is_taken) {
    const target *t = &b->device->target;
    *is_taken = false;
    if (b->program->failed || !t->has_library || !t->has_library()) return WICK_OK;
    o.callee = b->library;
    TRY(library_has_kernel(b->device, b->program, &o, is_taken));
    if (*is_taken) program_emit(b->program, o);
    return WICK_OK;
}
#else
callee library_callee(void) { return (callee){0}; }

wick_status offer_to_library(builder *b, op o, bool *is_taken) {
    (void)b, (void)o;
    *is_taken = false;
    return WICK_OK;
}
#endif
