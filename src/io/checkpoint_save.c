#include "graph/description.h"
#include "graph/json_text.h"
#include "io/checkpoint.h"
#include "optim/optimizer.h"

#include <stdlib.h>

static wick_status describe_optimizer(wick_model *model, int index, json_t *list) {
    int64_t updates;
    TRY(optimizer_updates(model, index, &updates));
    json_t *entry =
        json_pack("{ss sI s[]}", "name", model->optimizers[index].name, "updates", (json_int_t)updates, "parameters");
    bool whole = !json_array_append_new(list, entry) && optimizer_to_json(&model->optimizers[index].settings, entry);
    for (int i = 0; whole && i < parameter_count(model); i++)
        if (model->places[i].optimizer == index)
            whole =
                !json_array_append_new(json_object_get(entry, "parameters"), json_string(model->parameter_names[i]));
    return whole ? WICK_OK : NO_MEMORY();
}

static wick_status write_descriptions(wick_model *model, h5_image *image) {
    char *graph = NULL, *optimizers = NULL;
    json_t *list = json_array();
    wick_status status = graph_to_text(model->graph, &graph);
    for (int i = 0; !status && i < model->optimizer_count; i++) status = describe_optimizer(model, i, list);
    if (!status) status = json_print(list, &optimizers);
    if (!status) status = h5_write_text(image, "graph", graph);
    if (!status) status = h5_write_text(image, "training/optimizers", optimizers);
    json_decref(list);
    free(graph);
    free(optimizers);
    return status;
}

static bool is_saved(const wick_model *model, space s, int index) {
    if (s == SPACE_WEIGHTS) return true;
    if (s == SPACE_GRADIENTS) return model->has_gradient[index];
    bool is_used = s == SPACE_MOMENT1 || model->optimizers[model->places[index].optimizer].settings.kind != WICK_SGD;
    return is_used && model->clock.step && model->spaces[s].memory && parameter_at(model, index)->trainable;
}

static wick_status write_model(wick_model *model, h5_image *image, void *scratch) {
    TRY(write_descriptions(model, image));
    counter counters[COUNTERS];
    list_counters(model, counters);
    for (int i = 0; i < COUNTERS; i++)
        TRY(h5_write(image, counters[i].path, WICK_UINT64, &(wick_shape){0}, counters[i].value));
    for (const array_group *group = array_groups; group < array_groups + COUNT_OF(array_groups); group++)
        for (int i = 0; i < parameter_count(model); i++) {
            if (!is_saved(model, group->space, i)) continue;
            TRY(parameter_read(model, i, group->space, model->device->real, scratch));
            TRY(h5_write(image, path_of(model, group, i).text, model->device->real, &parameter_at(model, i)->shape,
                         scratch));
        }
    return WICK_OK;
}

wick_status wick_save(wick_model *model, const char *path) {
    REQUIRE(model);
    REQUIRE(path);
    void *scratch = parameter_scratch(model);
    char seal[SEAL_BYTES];
    bytes pieces[2] = {{seal, SEAL_BYTES}};
    h5_image image;
    wick_status status = h5_create(&image);
    if (!status) status = scratch ? write_model(model, &image, scratch) : NO_MEMORY();
    if (!status) status = h5_contents(&image, &pieces[1]);
    h5_close(&image);
    free(scratch);
    if (!status) seal_write(seal, pieces[1]);
    if (!status) status = file_replace(path, pieces, 2);
    free(pieces[1].data);
    TRY(status);
    status = wick_sync(model); /* a fault in an earlier step is no reason to lose the work */
    return status ? FAIL_WITHIN(status, "%s is saved, but before that", path) : WICK_OK;
}
