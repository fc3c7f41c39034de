#include "core/options.h"
#include "graph/description.h"
#include "graph/json_text.h"
#include "io/checkpoint.h"
#include "io/safetensors.h"
#include "optim/optimizer.h"

#include <float.h>
#include <math.h>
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

/* Leaves the number as it is if the file has none. */
static wick_status read_number(h5_image *image, const char *path, double least, double most, double *number) {
    if (!h5_has(image, path)) return WICK_OK;
    TRY(h5_read(image, path, WICK_FLOAT64, &(wick_shape){0}, number));
    return isgreaterequal(*number, least) && *number <= most ? WICK_OK : BAD_FILE("%s is out of range", path);
}

static wick_status read_numbers(wick_model *model, h5_image *image) {
    training_numbers numbers = FIRST_TRAINING_NUMBERS;
    TRY(read_number(image, LOSS_SCALE_PATH, 1, MAX_LOSS_SCALE, &numbers.loss_scale));
    TRY(read_number(image, SOUND_STEPS_PATH, 0, LOSS_SCALE_PATIENCE, &numbers.sound_steps));
    TRY(read_number(image, ACCUMULATED_PATH, 0, FLT_MAX, &numbers.accumulated));
    return training_numbers_write(model, numbers);
}

static wick_status read_training(wick_model *model, h5_image *image) {
    counter counters[COUNTERS];
    list_counters(model, counters);
    for (int i = 0; i < COUNTERS; i++)
        TRY(h5_read(image, counters[i].path, WICK_UINT64, &(wick_shape){0}, counters[i].value));
    if (model->clock.step >> 53 || (uint64_t)model->epoch >> 32 || (uint64_t)model->position >> 31)
        return BAD_FILE("a counter is out of range");
    TRY(read_numbers(model, image));
    bytes text;
    json_t *list = NULL;
    wick_status status = h5_read_text(image, "training/optimizers", MAX_JSON_BYTES, &text);
    if (!status) status = check_room_for_json(text.size);
    if (!status) status = json_parse(text.data, text.size, &list);
    size_t count = json_array_size(list);
    if (!status && (count < 1 || count > MAX_OPTIMIZERS)) status = BAD_FILE("the list of optimizers is damaged");
    for (size_t i = 0; !status && i < count; i++) status = read_optimizer(model, (int)i, json_array_get(list, i));
    model->optimizer_count = (int)count;
    json_decref(list);
    free(text.data);
    return status;
}

static wick_status read_arrays(wick_model *model, h5_image *image, bool with_training, void *scratch) {
    for (const array_group *group = array_groups; group < array_groups + COUNT_OF(array_groups); group++)
        for (int i = 0; i < parameter_count(model); i++) {
            array_path path = path_of(model, group, i);
            bool is_optional = group->space != SPACE_WEIGHTS;
            if (is_optional && !(with_training && parameter_at(model, i)->trainable && h5_has(image, path.text)))
                continue;
            TRY(h5_read(image, path.text, model->device->real, &parameter_at(model, i)->shape, scratch));
            TRY(parameter_write(model, i, group->space, model->device->real, scratch));
        }
    return WICK_OK;
}

/* The weights and their packed form; in training also a gradient, two moments and an average. */
enum { COPIES_TO_PREDICT = 2, COPIES_TO_TRAIN = 6 };

/* A few bytes of JSON can ask for terabytes, which the system may grant and then end the process for. */
static wick_status check_memory(const wick_graph *graph, const wick_model_options *options, int copies) {
    int64_t values = 0;
    FOR_EACH (p, graph->parameters) {
        int64_t cols = shape_last(&p->shape), rows = shape_size(&p->shape) / cols;
        values += rows * round_up(cols, ROW_ALIGNMENT);
    }
    size_t needed = (size_t)(values * copies) * (options->precision == WICK_F64 ? sizeof(double) : sizeof(float));
    if (needed <= memory_limit()) return WICK_OK;
    return FAIL(WICK_OUT_OF_MEMORY, "its weights need %zu MiB, but a file may ask for half of the memory, %zu MiB",
                needed >> 20, memory_limit() >> 20);
}

/* Clears *with_training if the file has weights only. */
static wick_status read_graph(bytes body, wick_graph **graph, bool *with_training) {
    h5_image image;
    bytes text = {0};
    wick_status status = h5_open(&image, body);
    if (!status) status = h5_read_text(&image, "graph", MAX_JSON_BYTES, &text);
    *with_training = *with_training && !status && h5_has(&image, "training");
    h5_close(&image);
    if (!status) status = check_room_for_json(text.size);
    if (!status) status = graph_from_text(graph, text.data, text.size);
    free(text.data);
    if (status) return status == WICK_BAD_ARGUMENT ? FAIL_WITHIN(WICK_BAD_FILE, "graph") : status;
    int64_t weights = 0;
    FOR_EACH (p, (*graph)->parameters) weights += shape_size(&p->shape);
    return (size_t)weights <= body.size ? WICK_OK : BAD_FILE("its graph has more weights than the file can hold");
}

static wick_status read_state(wick_model *model, bytes body, bool with_training) {
    void *scratch = parameter_scratch(model);
    if (!scratch) return NO_MEMORY();
    h5_image image;
    wick_status status = h5_open(&image, body);
    if (!status && with_training) status = read_training(model, &image);
    if (!status) status = read_arrays(model, &image, with_training, scratch);
    h5_close(&image);
    free(scratch);
    return status == WICK_BAD_ARGUMENT ? WICK_BAD_FILE : status;
}

/* The device is opened without the lock on HDF5: a driver may fork, and a fork waits for that lock. */
static wick_status read_image(wick_model **model, bytes body, const wick_model_options *options, bool with_training) {
    wick_graph *graph = NULL;
    wick_status status = read_graph(body, &graph, &with_training);
    if (!status) status = check_memory(graph, options, with_training ? COPIES_TO_TRAIN : COPIES_TO_PREDICT);
    if (!status) status = model_create(model, graph, options);
    wick_graph_free(graph);
    TRY(status);
    TRY(read_state(*model, body, with_training));
    return model_reserve(*model);
}

wick_status checkpoint_read_weights(wick_model **model, bytes contents, const wick_model_options *options) {
    bytes body;
    TRY(seal_check(contents, &body));
    return read_image(model, body, options, false);
}

static bool is_hdf5(bytes contents) { return contents.size >= 4 && !memcmp(contents.data, "\x89HDF", 4); }

static wick_status read_description(wick_model **model, bytes contents, const wick_model_options *options) {
    if (!contents.size) return BAD_FILE("the file is empty");
    if (is_hdf5(contents)) return BAD_FILE("it is an HDF5 file, but no wick checkpoint");
    if (is_safetensors(contents)) return BAD_FILE("a safetensors file has no graph; load its weights into a model");
    if (contents.size <= MAX_JSON_BYTES) TRY(check_room_for_json(contents.size)); /* else it is no description */
    wick_graph *graph = NULL;
    wick_status status = graph_from_text(&graph, contents.data, contents.size);
    if (status == WICK_BAD_FILE) return FAIL_WITHIN(status, "neither a checkpoint nor a model description");
    if (!status) status = check_memory(graph, options, COPIES_TO_PREDICT);
    if (!status) status = wick_model_new(model, graph, options);
    wick_graph_free(graph);
    return status;
}

typedef wick_status (*model_reader)(wick_model **model, bytes contents, const wick_model_options *options);

static wick_status read_any(wick_model **model, bytes contents, const wick_model_options *options) {
    if (!has_seal(contents)) return read_description(model, contents, options);
    bytes body;
    TRY(seal_check(contents, &body));
    return read_image(model, body, options, true);
}

static wick_status read_edited(wick_model **model, bytes contents, const wick_model_options *options) {
    if (has_seal(contents))
        TRY(seal_check_format(contents));
    else if (!is_hdf5(contents))
        return BAD_FILE("it is no HDF5 file");
    return read_image(model, contents, options, true);
}

static wick_status load(wick_model **model, model_reader reader, bytes contents, const wick_model_options *options,
                        size_t size) {
    wick_model_options chosen;
    TRY(IMPORT(chosen, options, size));
    wick_model *made = NULL;
    wick_status status = reader(&made, contents, &chosen);
    if (!status)
        *model = made;
    else
        wick_model_free(made);
    return status;
}

static wick_status load_file(wick_model **model, model_reader reader, const char *path,
                             const wick_model_options *options, size_t size) {
    REQUIRE(model);
    *model = NULL;
    REQUIRE(path);
    bytes contents;
    TRY(file_read(path, &contents));
    wick_status status = load(model, reader, contents, options, size);
    free(contents.data);
    return status ? FAIL_WITHIN(status, "%s", path) : WICK_OK;
}

wick_status wick_load_sized(wick_model **model, const char *path, const wick_model_options *options, size_t size) {
    return load_file(model, read_any, path, options, size);
}

wick_status wick_load_edited_sized(wick_model **model, const char *path, const wick_model_options *options,
                                   size_t size) {
    return load_file(model, read_edited, path, options, size);
}

wick_status wick_load_from_memory_sized(wick_model **model, const void *data, size_t length,
                                        const wick_model_options *options, size_t size) {
    REQUIRE(model);
    *model = NULL;
    REQUIRE(data);
    return load(model, read_any, (bytes){(char *)data, length}, options, size);
}
