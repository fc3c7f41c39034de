#include "model/data.h"

#include "model/model.h"

#include <inttypes.h>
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

static wick_status upload_array(wick_data *copy, wick_buffer array, device *d) {
    binding source = buffer_binding(&array, true);
    char *memory;
    TRY(d->calls->check_buffer(d, &source));
    /* Windows that overlap go on doing so, or a text would grow by their length. */
    if (source.stride < binding_sample_bytes(&source))
        source = bytes_binding(source.data, (source.samples - 1) * source.stride + binding_sample_bytes(&source),
                               source.on_host);
    else
        array.row_stride = 0;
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
    REQUIRE(data);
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
