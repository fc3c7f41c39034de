#include "io/checkpoint_snapshot.h"

#include "graph/description.h"
#include "graph/json_text.h"
#include "optim/optimizer.h"

#include <stdlib.h>
#include <string.h>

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

static wick_status copy_training(wick_model *model, snapshot *s) {
    counter counters[COUNTERS];
    list_counters(model, counters);
    for (int i = 0; i < COUNTERS; i++) s->counters[i] = (saved_counter){counters[i].path, *counters[i].value};
    TRY(training_numbers_read(model, &s->numbers));
    s->has_loss_scale = model->device->precision == WICK_F16;
    json_t *list = json_array();
    wick_status status = WICK_OK;
    for (int i = 0; !status && i < model->optimizer_count; i++) status = describe_optimizer(model, i, list);
    if (!status) status = json_print(list, &s->optimizers);
    json_decref(list);
    return status;
}

static bool is_saved(const wick_model *model, space s, int index) {
    if (s == SPACE_WEIGHTS) return true;
    if (s == SPACE_GRADIENTS) return model->has_gradient[index];
    if (s == SPACE_AVERAGE) return model->places[index].has_average;
    bool is_used = s == SPACE_MOMENT1 || model->optimizers[model->places[index].optimizer].settings.kind != WICK_SGD;
    return is_used && model->clock.step && model->spaces[s].memory && parameter_at(model, index)->trainable;
}

/* A space comes in one piece, padding and all, since training stands still meanwhile. */
static wick_status copy_group(wick_model *model, const array_group *group, snapshot *s) {
    int before = s->arrays.count;
    for (int i = 0; i < parameter_count(model); i++) {
        if (!is_saved(model, group->space, i)) continue;
        if (!LIST_PUSH(s->arrays, (saved_array){group, i, parameter_value(model, i, group->space)})) return NO_MEMORY();
    }
    return s->arrays.count > before ? space_download(model, group->space, &s->spaces[group->space]) : WICK_OK;
}

wick_status snapshot_take(wick_model *model, bool with_training, snapshot *s) {
    if (with_training && model->team.transport.size > 1 && has_any_gradient(model))
        return FAIL(WICK_WRONG_ORDER, "a rank has only its share of the gradients, so save after the update");
    s->model = model;
    s->arrays.count = 0;
    free(s->optimizers);
    s->optimizers = NULL;
    if (with_training) TRY(copy_training(model, s));
    for (const array_group *group = array_groups; group < array_groups + COUNT_OF(array_groups); group++)
        if (with_training || group->space == SPACE_WEIGHTS) TRY(copy_group(model, group, s));
    return WICK_OK;
}

void snapshot_free(snapshot *s) {
    for (int i = 0; i < SPACE_COUNT; i++) free(s->spaces[i]);
    free(s->arrays.items);
    free(s->optimizers);
    *s = (snapshot){0};
}

static const char *without_padding(char *data, const value *v) {
    size_t element = wick_type_size(v->type);
    for (int64_t row = 1; v->stride != v->cols && row < v->rows; row++)
        memmove(data + row * v->cols * element, data + row * v->stride * element, v->cols * element);
    return data;
}

static wick_status write_number(h5_image *image, const char *path, double number) {
    return h5_write(image, path, WICK_FLOAT64, &(wick_shape){0}, &number);
}

static wick_status write_training(const snapshot *s, h5_image *image) {
    TRY(h5_write_text(image, "training/optimizers", s->optimizers));
    for (int i = 0; i < COUNTERS; i++)
        TRY(h5_write(image, s->counters[i].path, WICK_UINT64, &(wick_shape){0}, &s->counters[i].value));
    if (s->numbers.accumulated >= 0) TRY(write_number(image, ACCUMULATED_PATH, s->numbers.accumulated));
    if (!s->has_loss_scale) return WICK_OK;
    TRY(write_number(image, LOSS_SCALE_PATH, s->numbers.loss_scale));
    return write_number(image, SOUND_STEPS_PATH, s->numbers.sound_steps);
}

static wick_status fill_image(snapshot *s, h5_image *image) {
    char *graph;
    TRY(graph_to_text(s->model->graph, &graph));
    wick_status status = h5_write_text(image, "graph", graph);
    free(graph);
    TRY(status);
    if (s->optimizers) TRY(write_training(s, image));
    FOR_EACH (a, s->arrays)
        TRY(h5_write(image, path_of(s->model, a->group, a->parameter).text, a->place.type,
                     &parameter_at(s->model, a->parameter)->shape,
                     without_padding(s->spaces[a->group->space] + a->place.offset, &a->place)));
    return WICK_OK;
}

wick_status snapshot_write(snapshot *s, const char *path) {
    char seal[SEAL_BYTES];
    bytes pieces[2] = {{seal, SEAL_BYTES}};
    h5_image image;
    wick_status status = h5_create(&image);
    if (!status) status = fill_image(s, &image);
    if (!s->is_reused) snapshot_free(s); /* before the next copy is made */
    if (!status) status = h5_contents(&image, &pieces[1]);
    h5_close(&image);
    if (status) error_add_context("cannot write %s", path);
    if (!status) seal_write(seal, pieces[1]);
    if (!status) status = file_replace(path, pieces, 2);
    free(pieces[1].data);
    return status;
}
