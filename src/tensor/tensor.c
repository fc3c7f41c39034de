/* Making and freeing tensors, and their way to and from the host. */
#include "core/options.h"
#include "tensor/context.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static wick_status check_rank(const wick_shape *shape) {
    if (shape->rank >= 0 && shape->rank <= WICK_MAX_RANK) return WICK_OK;
    return REFUSE("a tensor may have up to %d dimensions, not %" PRId64, WICK_MAX_RANK, shape->rank);
}

/* All but its data. */
static wick_status outline(wick_tensor *t, wick_context *context, const wick_shape *shape, wick_type type) {
    REQUIRE(context);
    if (!wick_type_size(type)) return REFUSE("%d is no element type", type);
    TRY(check_rank(shape));
    for (int i = 0; i < shape->rank; i++)
        if (shape->dims[i] < 1) return REFUSE("the shape %s has a dimension below 1", SHAPE_TEXT(*shape));
    if (shape_size(shape) > MAX_TENSOR_VALUES)
        return REFUSE("the shape %s has more than %" PRId64 " values", SHAPE_TEXT(*shape), MAX_TENSOR_VALUES);
    *t = (wick_tensor){context, .shape = {shape->rank}, type, shape_size(shape) * (int64_t)wick_type_size(type),
                       .users = 1};
    memcpy(t->shape.dims, shape->dims, (size_t)shape->rank * sizeof *shape->dims);
    return WICK_OK;
}

static wick_status hand_out(wick_tensor **tensor, const wick_tensor *t) {
    *tensor = malloc(sizeof **tensor);
    if (!*tensor) return NO_MEMORY();
    **tensor = *t;
    t->context->users++;
    if (t->base) t->base->users++;
    return WICK_OK;
}

wick_status wick_tensor_new(wick_tensor **tensor, wick_context *context, wick_shape shape, wick_type type) {
    REQUIRE(tensor);
    *tensor = NULL;
    wick_tensor t;
    TRY(outline(&t, context, &shape, type));
    device *d = context->device;
    t.owns_data = true;
    TRY(d->calls->allocate(d, t.bytes, &t.data));
    wick_status status = d->calls->fill(d, t.data, 0, t.bytes);
    if (!status) status = hand_out(tensor, &t);
    if (status) d->calls->release(d, t.data);
    return status;
}

static wick_status check_memory(const wick_tensor *t, const void *data, bool on_host) {
    device *d = t->context->device;
    binding given = bytes_binding(data, t->bytes, on_host);
    wick_status status = d->calls->check_buffer(d, &given);
    return status ? FAIL_WITHIN(status, "the %s memory for a tensor", on_host ? "host" : "GPU") : WICK_OK;
}

wick_status wick_tensor_wrap(wick_tensor **tensor, wick_context *context, void *data, wick_shape shape,
                             wick_type type) {
    REQUIRE(tensor);
    *tensor = NULL;
    REQUIRE(data);
    wick_tensor t;
    TRY(outline(&t, context, &shape, type));
    if ((uintptr_t)data % wick_type_size(type))
        return REFUSE("the address is no multiple of an element's %zu bytes", wick_type_size(type));
    TRY(check_memory(&t, data, context->device->ordinal < 0));
    t.data = data;
    return hand_out(tensor, &t);
}

wick_status wick_tensor_reshape(wick_tensor **view, wick_tensor *tensor, wick_shape shape) {
    REQUIRE(view);
    *view = NULL;
    REQUIRE(tensor);
    TRY(check_rank(&shape));
    wick_shape settled = shape;
    int open = 0;
    while (open < shape.rank && shape.dims[open] != WICK_VARIABLE) open++;
    if (open < shape.rank) settled.dims[open] = 1;
    int64_t size = shape_size(&tensor->shape), known = shape_size(&settled);
    if (open < shape.rank && known > 0) settled.dims[open] = size / known;
    if (shape_size(&settled) != size)
        return REFUSE("%s cannot be reshaped to %s", SHAPE_TEXT(tensor->shape), SHAPE_TEXT(shape));
    wick_tensor t;
    TRY(outline(&t, tensor->context, &settled, tensor->type));
    t.data = tensor->data;
    t.base = tensor->base ? tensor->base : tensor;
    return hand_out(view, &t);
}

void wick_tensor_free(wick_tensor *tensor) {
    if (!tensor || --tensor->users) return;
    wick_context *context = tensor->context;
    if (tensor->owns_data) context->device->calls->release(context->device, tensor->data);
    wick_tensor_free(tensor->base);
    free(tensor);
    context_release(context);
}

wick_status wick_get_tensor_info_sized(const wick_tensor *tensor, wick_tensor_info *info, size_t size) {
    REQUIRE(tensor);
    REQUIRE(info);
    wick_tensor_info whole = {tensor->data, tensor->shape, tensor->type, tensor->bytes};
    EXPORT(info, size, whole);
    return WICK_OK;
}

static wick_status check_host_array(const wick_tensor *tensor, const void *data, size_t bytes) {
    REQUIRE(tensor);
    REQUIRE(data);
    if (bytes != (size_t)tensor->bytes)
        return REFUSE("a tensor of %s in %s has %" PRId64 " bytes, not %zu", SHAPE_TEXT(tensor->shape),
                      type_name(tensor->type), tensor->bytes, bytes);
    return check_memory(tensor, data, true);
}

wick_status wick_tensor_write(wick_tensor *tensor, const void *from, size_t bytes) {
    TRY(check_host_array(tensor, from, bytes));
    device *d = tensor->context->device;
    binding source = bytes_binding(from, tensor->bytes, true);
    return from == tensor->data ? wick_context_sync(tensor->context) : d->calls->upload(d, tensor->data, &source);
}

wick_status wick_tensor_read(const wick_tensor *tensor, void *to, size_t bytes) {
    TRY(check_host_array(tensor, to, bytes));
    device *d = tensor->context->device;
    return to == tensor->data ? wick_context_sync(tensor->context)
                              : d->calls->download(d, to, tensor->data, tensor->bytes);
}
