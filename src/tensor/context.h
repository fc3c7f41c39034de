/* Contexts and tensors. */
#pragma once

#include "core/callee.h"
#include "core/error.h"
#include "core/shape.h"
#include "device/device.h"

#include <wick/tensor.h>

/* A call's hash picks one set of the cache. */
enum { CACHE_SETS = 64, CACHE_WAYS = 4 };

/* What a call computes in. */
typedef struct {
    wick_type real, narrow;
} arithmetic;

struct wick_context {
    callee library; /* for OP_CALL; first, so that the op leads back to its context */
    device *device;
    device *wide_cpu; /* the CPU's kernels are chosen when it is opened, so float64 has its own, from first use */
    wick_model_options options;
    bool has_tensor_cores, allows_tf32;
    int64_t users; /* the caller and the tensors */
    char *state, *scratch;
    int64_t scratch_bytes;
    uint64_t calls;
    struct planned_call *cache[CACHE_SETS][CACHE_WAYS];
};

struct wick_tensor {
    wick_context *context;
    char *data;
    wick_shape shape; /* zero beyond its rank */
    wick_type type;
    int64_t bytes;
    wick_tensor *base; /* of a view: the tensor that it keeps alive */
    int64_t users;     /* the caller and the views */
    bool owns_data;
};

void context_release(wick_context *context);
/* The device, set up for one call's arithmetic. */
wick_status context_device_for(wick_context *context, arithmetic types, device **d);
/* Scratch holds nothing between calls. */
wick_status context_reserve(wick_context *context, int64_t bytes);
/* Within the device, between ranges that do not overlap. */
wick_status context_copy(wick_context *context, char *to, const char *from, int64_t bytes);

static inline bool tensors_overlap(const wick_tensor *a, const wick_tensor *b) {
    return (uintptr_t)a->data < (uintptr_t)b->data + (uintptr_t)b->bytes &&
           (uintptr_t)b->data < (uintptr_t)a->data + (uintptr_t)a->bytes;
}
