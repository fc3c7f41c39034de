/* A model's parameters as a safetensors file that a PyTorch module can load. */
#include "io/checkpoint.h"
#include "io/safetensors.h"
#include "io/weight_map.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The list owns its names and data. This leaves the data to be filled in. */
static wick_status add_tensor(tensor_list *tensors, const char *stem, size_t stem_length, const char *ending,
                              wick_shape shape, wick_type type, char **data) {
    size_t size = (size_t)shape_size(&shape) * wick_type_size(type);
    char *name;
    if (asprintf(&name, "%.*s%s", (int)stem_length, stem, ending) < 0) return NO_MEMORY();
    *data = malloc(size);
    if (*data && LIST_PUSH(*tensors, (tensor){name, shape, type, .data = {*data, size}})) return WICK_OK;
    free(*data);
    free(name);
    return NO_MEMORY();
}

static wick_status add_counter(tensor_list *tensors, const wick_model *model, const mapped_parameter *p) {
    const char *dot = strrchr(p->name, '.');
    if (!dot || strcmp(dot, ".running_var") != 0) return WICK_OK;
    char *data;
    TRY(add_tensor(tensors, p->name, (size_t)(dot - p->name), "." BATCH_COUNTER, (wick_shape){0}, WICK_INT64, &data));
    memcpy(data, &model->clock.draws, sizeof model->clock.draws);
    return WICK_OK;
}

static wick_status add_parameter(tensor_list *tensors, wick_model *model, const weight_map *map, int index) {
    const mapped_parameter *p = &map->parameters[index];
    wick_type type = map->options.type;
    char *data;
    TRY(add_tensor(tensors, p->name, strlen(p->name), "", layout_shape(&p->layout), type, &data));
    char *own = malloc(tensors->items[tensors->count - 1].data.size);
    wick_status status = own ? parameter_read(model, index, SPACE_WEIGHTS, type, own) : NO_MEMORY();
    if (!status) status = layout_rearrange(&p->layout, type, true, own, data);
    free(own);
    return status;
}

static wick_status list_tensors(tensor_list *tensors, wick_model *model, const weight_map *map) {
    if ((unsigned)map->options.type > WICK_BFLOAT16) return REFUSE("weights are saved as f16, bf16, f32 or f64");
    TRY(weight_map_check_patterns(map, NULL));
    for (int i = 0; i < parameter_count(model); i++) /* first, since they are the widest */
        if (map->parameters[i].is_chosen) TRY(add_counter(tensors, model, &map->parameters[i]));
    for (int i = 0; i < parameter_count(model); i++)
        if (map->parameters[i].is_chosen) TRY(add_parameter(tensors, model, map, i));
    return WICK_OK;
}

wick_status wick_save_safetensors_sized(wick_model *model, const char *path, const wick_weights_options *options,
                                        size_t size) {
    REQUIRE(model);
    REQUIRE(path);
    weight_map map;
    tensor_list tensors = {0};
    wick_status status = weight_map_open(&map, model, options, size, true);
    if (!status) status = list_tensors(&tensors, model, &map);
    if (!status) status = safetensors_write(path, &tensors, model->graph->vocabulary);
    FOR_EACH (t, tensors) {
        free((void *)t->name);
        free(t->data.data);
    }
    free(tensors.items);
    weight_map_close(&map);
    TRY(status);
    return report_earlier(wick_sync(model), path, "saved");
}
