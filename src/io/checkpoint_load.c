#include "core/options.h"
#include "graph/description.h"
#include "graph/json_text.h"
#include "io/checkpoint.h"
#include "optim/optimizer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static wick_status read_optimizer(wick_model *model, int index, json_t *entry) {
    static const char *const keys[] = {"name", "updates", "parameters", NULL};
    const char *name;
    json_int_t updates;
    json_t *parameters, *parameter_name;
    wick_optimizer settings;
    if (json_unpack(entry, "{ss sI so}", keys[0], &name, keys[1], &updates, keys[2], &parameters) || updates < 0 ||
        (uint64_t)updates > model->clock.step)
        return BAD_FILE("an optimizer's entry is damaged");
    TRY(name_check(name));
    TRY(optimizer_from_json(entry, keys, &settings));
    TRY(optimizer_install(model, index, &settings, updates));
    snprintf(model->optimizers[index].name, sizeof model->optimizers[index].name, "%s", name);
    size_t i;
    json_array_foreach (parameters, i, parameter_name) {
        int found = json_is_string(parameter_name) ? find_parameter(model, json_string_value(parameter_name)) : -1;
        if (found < 0) return BAD_FILE("the optimizer '%s' lists a parameter that the model lacks", name);
        model->places[found].optimizer = index;
    }
    return WICK_OK;
}

static wick_status read_training(wick_model *model, h5_image *image) {
    counter counters[COUNTERS];
    list_counters(model, counters);
    for (int i = 0; i < COUNTERS; i++)
        TRY(h5_read(image, counters[i].path, WICK_UINT64, &(wick_shape){0}, counters[i].value));
    if (model->clock.step >> 53 || (uint64_t)model->epoch >> 32 || (uint64_t)model->position >> 31)
        return BAD_FILE("a counter is out of range");
    bytes text;
    json_t *list = NULL;
    wick_status status = h5_read_text(image, "training/optimizers", MAX_JSON_BYTES, &text);
    if (!status) status = json_parse(text.data, text.size, &list);
    size_t count = json_array_size(list);
    if (!status && (count < 1 || count > MAX_OPTIMIZERS)) status = BAD_FILE("the list of optimizers is damaged");
    for (size_t i = 0; !status && i < count; i++) status = read_optimizer(model, (int)i, json_array_get(list, i));
    model->optimizer_count = (int)count;
    json_decref(list);
    free(text.data);
    return status;
}

static wick_status read_arrays(wick_model *model, h5_image *image, void *scratch) {
    for (const array_group *group = array_groups; group < array_groups + COUNT_OF(array_groups); group++)
        for (int i = 0; i < parameter_count(model); i++) {
            array_path path = path_of(model, group, i);
            if (group->space != SPACE_WEIGHTS && !(parameter_at(model, i)->trainable && h5_has(image, path.text)))
                continue;
            TRY(h5_read(image, path.text, model->device->real, &parameter_at(model, i)->shape, scratch));
            TRY(parameter_write(model, i, group->space, model->device->real, scratch));
        }
    return WICK_OK;
}

static wick_status read_graph(h5_image *image, size_t file_bytes, wick_graph **graph) {
    bytes text;
    wick_status status = h5_read_text(image, "graph", MAX_JSON_BYTES, &text);
    if (!status) status = graph_from_text(graph, text.data, text.size);
    free(text.data);
    TRY(status);
    int64_t weights = 0;
    FOR_EACH (p, (*graph)->parameters) weights += shape_size(&p->shape);
    return (size_t)weights <= file_bytes ? WICK_OK : BAD_FILE("its graph has more weights than the file can hold");
}

static wick_status load_checkpoint(wick_model **model, bytes contents, const wick_model_options *options) {
    bytes body;
    TRY(seal_check(contents, &body));
    h5_image image;
    wick_graph *graph = NULL;
    wick_status status = h5_open(&image, body);
    if (!status) status = read_graph(&image, body.size, &graph);
    if (!status) status = model_create(model, graph, options);
    void *scratch = status ? NULL : parameter_scratch(*model);
    if (!status) status = scratch ? read_arrays(*model, &image, scratch) : NO_MEMORY();
    if (!status) status = read_training(*model, &image);
    h5_close(&image);
    wick_graph_free(graph);
    free(scratch);
    return status ? status : model_reserve(*model);
}

static wick_status load_description(wick_model **model, bytes contents, const wick_model_options *options) {
    if (!contents.size) return BAD_FILE("the file is empty");
    if (!strncmp(contents.data, "\x89HDF", 4)) return BAD_FILE("it is an HDF5 file, but no wick checkpoint");
    wick_graph *graph = NULL;
    wick_status status = graph_from_text(&graph, contents.data, contents.size);
    if (status == WICK_BAD_FILE) return FAIL_WITHIN(status, "neither a checkpoint nor a model description");
    if (!status) status = wick_model_new(model, graph, options);
    wick_graph_free(graph);
    return status;
}

wick_status wick_load_sized(wick_model **model, const char *path, const wick_model_options *options, size_t size) {
    REQUIRE(model);
    *model = NULL;
    REQUIRE(path);
    wick_model_options chosen;
    bytes contents;
    TRY(IMPORT(chosen, options, size));
    TRY(file_read(path, &contents));
    wick_model *made = NULL;
    wick_status status = (has_seal(contents) ? load_checkpoint : load_description)(&made, contents, &chosen);
    free(contents.data);
    if (!status)
        *model = made;
    else
        wick_model_free(made);
    return status ? FAIL_WITHIN(status, "%s", path) : WICK_OK;
}
