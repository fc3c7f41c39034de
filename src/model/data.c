#include "model/data.h"

#include "model/model.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

wick_data *data_new(void) {
    wick_data *data = malloc(sizeof *data);
    if (data) *data = (wick_data){.owns_memory = true, .ordinal = -1};
    return data;
}

static void release_memory(const wick_data *data, const wick_buffer *array) {
    if (!data->owns_memory) return;
    if (data->ordinal < 0)
        free((void *)array->data);
    else
        cuda_release_shared(data->ordinal, (char *)array->data);
}

void wick_data_free(wick_data *data) {
    if (!data) return;
    FOR_EACH (array, data->arrays) {
        release_memory(data, array);
        free((void *)array->name);
    }
    free(data->arrays.items);
    wick_data_free(data->layout);
    free(data);
}

static wick_status append_checked(wick_data *data, wick_buffer array) {
    wick_status status = buffer_check(&array);
    if (status) return FAIL_WITHIN(status, "array %d", data->arrays.count + 1);
    if (data->arrays.count && array.shape.dims[0] != data->arrays.items[0].shape.dims[0])
        return REFUSE("array %d has %" PRId64 " samples, but the first has %" PRId64, data->arrays.count + 1,
                      array.shape.dims[0], data->arrays.items[0].shape.dims[0]);
    char *name = array.name ? strdup(array.name) : NULL;
    if (array.name && !name) return NO_MEMORY();
    array.name = name;
    if (LIST_PUSH(data->arrays, array)) return WICK_OK;
    free(name);
    return NO_MEMORY();
}

wick_status data_append(wick_data *data, wick_buffer array) {
    wick_status status = append_checked(data, array);
    if (status) release_memory(data, &array);
    return status;
}

wick_status data_finish(wick_data **result, wick_data *data, wick_status status) {
    if (status) wick_data_free(data);
    *result = status ? NULL : data;
    return status;
}

wick_status wick_data_wrap(wick_data **data, const wick_buffer *arrays, int count) {
    REQUIRE(data);
    *data = NULL;
    TRY(check_list(arrays, count));
    if (!count) return REFUSE("a data set needs an array");
    wick_data *made = data_new();
    if (!made) return NO_MEMORY();
    made->owns_memory = false;
    wick_status status = WICK_OK;
    for (int i = 0; i < count && !status; i++) status = data_append(made, arrays[i]);
    return data_finish(data, made, status);
}

wick_status wick_data_from_callback(wick_data **data, const wick_buffer *arrays, int count, wick_fill_batch fill,
                                    void *user) {
    static const double stand_in;
    REQUIRE(data);
    *data = NULL;
    REQUIRE(fill);
    TRY(check_list(arrays, count));
    wick_buffer layout[MAX_INPUTS];
    for (int i = 0; i < count; i++)
        layout[i] = (wick_buffer){arrays[i].name, &stand_in, arrays[i].shape, arrays[i].type};
    wick_data *made = data_new();
    if (!made) return NO_MEMORY();
    made->fill = fill;
    made->user = user;
    return data_finish(data, made, wick_data_wrap(&made->layout, layout, count));
}

wick_status data_require_arrays(const wick_data *data) {
    REQUIRE(data);
    return data->fill ? REFUSE("a data set with a callback can only be trained on") : WICK_OK;
}

void data_slice(const wick_data *data, int64_t first, int64_t count, wick_buffer *arrays) {
    for (int i = 0; i < data->arrays.count; i++) {
        binding whole = buffer_binding(&data->arrays.items[i], true);
        arrays[i] = data->arrays.items[i];
        arrays[i].data = whole.data + first * whole.stride;
        arrays[i].shape.dims[0] = count;
    }
}

static wick_status view_of(wick_data **view, const wick_data *data, int64_t first, int64_t count) {
    wick_buffer arrays[MAX_INPUTS];
    data_slice(data, first, count, arrays);
    return wick_data_wrap(view, arrays, data->arrays.count);
}

wick_status wick_data_split(wick_data **rest, wick_data **held_out, const wick_data *data, double share) {
    REQUIRE(rest);
    REQUIRE(held_out);
    *rest = *held_out = NULL;
    TRY(data_require_arrays(data));
    if (!isgreater(share, 0) || share >= 1) return REFUSE("the share to hold out, %g, is not between 0 and 1", share);
    int64_t samples = data_samples(data), held = larger(1, llround(share * (double)samples));
    if (held == samples) return REFUSE("holding out %g of %" PRId64 " samples leaves none", share, samples);
    TRY(view_of(rest, data, 0, samples - held));
    return data_finish(rest, *rest, view_of(held_out, data, samples - held, held));
}

int64_t data_sample_bytes(const wick_data *data) {
    int64_t bytes = 0;
    FOR_EACH (array, data->arrays) bytes += shape_size_from(&array->shape, 1) * (int64_t)wick_type_size(array->type);
    return bytes;
}

static bool overlaps(const binding *b) { return b->stride < binding_sample_bytes(b); }

/* Windows that overlap go on doing so, or a text would grow by their length. */
static binding uploaded_part(binding whole) {
    if (!overlaps(&whole)) return whole;
    return bytes_binding(whole.data, (whole.samples - 1) * whole.stride + binding_sample_bytes(&whole), whole.on_host);
}

int64_t data_upload_bytes(const wick_data *data) {
    int64_t bytes = 0;
    FOR_EACH (array, data->arrays) {
        binding part = uploaded_part(buffer_binding(array, true));
        bytes += part.samples * binding_sample_bytes(&part);
    }
    return bytes;
}

static wick_status upload_array(wick_data *copy, wick_buffer array, device *d) {
    binding whole = buffer_binding(&array, true), source = uploaded_part(whole);
    char *memory;
    TRY(d->calls->check_buffer(d, &whole));
    if (!overlaps(&whole)) array.row_stride = 0;
    int64_t bytes = source.samples * binding_sample_bytes(&source);
    TRY(d->ordinal < 0 ? d->calls->allocate(d, bytes, &memory) : cuda_allocate_shared(d->ordinal, bytes, &memory));
    array.data = memory;
    array.memory = d->ordinal < 0 ? WICK_HOST : WICK_DEVICE;
    TRY(data_append(copy, array));
    return d->calls->upload(d, memory, &source);
}

wick_status wick_data_upload(wick_data **copy, const wick_data *data, wick_model *model) {
    REQUIRE(copy);
    *copy = NULL;
    TRY(data_require_arrays(data));
    REQUIRE(model);
    wick_data *made = data_new();
    if (!made) return NO_MEMORY();
    made->ordinal = model->device->ordinal;
    wick_status status = WICK_OK;
    for (int i = 0; i < data->arrays.count && !status; i++)
        status = upload_array(made, data->arrays.items[i], model->device);
    return data_finish(copy, made, status ? status : wick_sync(model)); /* other models' streams may use it next */
}

const wick_buffer *wick_data_arrays(const wick_data *data, int *count) {
    if (count) *count = data ? data->arrays.count : 0;
    return data ? data->arrays.items : NULL;
}
