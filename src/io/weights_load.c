/* Weights by name, from a checkpoint or a safetensors file into a model that exists. */
#include "core/text.h"
#include "io/checkpoint.h"
#include "io/safetensors.h"
#include "io/weight_map.h"
#include "layers/layers.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    tensor_list tensors;
    json_t *places;         /* name -> index among the tensors */
    json_t *header;         /* of safetensors */
    wick_model *checkpoint; /* on the CPU; it holds the data, which its tensors lack */
} weight_file;

static wick_status list_checkpoint(weight_file *file, bytes contents, const wick_model *target) {
    wick_model_options options = {"cpu", target->device->real == WICK_FLOAT64 ? WICK_F64 : WICK_F32, .threads = 1};
    TRY(checkpoint_read_weights(&file->checkpoint, contents, &options));
    const wick_model *model = file->checkpoint;
    for (int i = 0; i < parameter_count(model); i++)
        if (!LIST_PUSH(file->tensors,
                       (tensor){model->parameter_names[i], parameter_at(model, i)->shape, model->device->real}))
            return NO_MEMORY();
    return WICK_OK;
}

static wick_status open_file(weight_file *file, bytes contents, const wick_model *target) {
    TRY(has_seal(contents)         ? list_checkpoint(file, contents, target)
        : is_safetensors(contents) ? safetensors_parse(contents, &file->tensors, &file->header)
                                   : BAD_FILE("it is neither a checkpoint nor a safetensors file"));
    file->places = json_object();
    for (int i = 0; i < file->tensors.count; i++)
        if (json_object_set_new(file->places, file->tensors.items[i].name, json_integer(i))) return NO_MEMORY();
    return WICK_OK;
}

static void close_file(weight_file *file) {
    free(file->tensors.items);
    json_decref(file->places);
    json_decref(file->header);
    wick_model_free(file->checkpoint);
}

static const tensor *find_tensor(const weight_file *file, const mapped_parameter *p) {
    const json_t *place = json_object_get(file->places, p->name);
    return place ? &file->tensors.items[json_integer_value(place)] : NULL;
}

/* Both lists together, since a wrong name is in each. */
static wick_status check_names(const weight_file *file, const weight_map *map) {
    bool *is_known = calloc((size_t)file->tensors.count + 1, sizeof *is_known);
    if (!is_known) return NO_MEMORY();
    name_list missing = {0}, extra = {0};
    bool has_missing = false, has_extra = false; /* a name may be empty */
    for (const mapped_parameter *p = map->parameters; p->name; p++) {
        const tensor *t = find_tensor(file, p);
        if (t) is_known[t - file->tensors.items] = true;
        /* Published weights lack what the description already says, such as the inputs' means. */
        if (t || !p->is_chosen || p->layout.parameter->values) continue;
        name_list_add(&missing, p->name);
        has_missing = true;
    }
    FOR_EACH (t, file->tensors) {
        if (is_known[t - file->tensors.items] || weight_map_allows_extra(map, t->name)) continue;
        name_list_add(&extra, t->name);
        has_extra = true;
    }
    free(is_known);
    if (has_missing && has_extra)
        return REFUSE("it lacks %.400s; and the model has no place for %.400s", missing.text, extra.text);
    if (has_extra) return REFUSE("the model has no place for %s", extra.text);
    return has_missing ? REFUSE("it lacks %s", missing.text) : WICK_OK;
}

static wick_status check_tensors(const weight_file *file, const weight_map *map) {
    for (const mapped_parameter *p = map->parameters; p->name; p++) {
        const tensor *t = find_tensor(file, p);
        if (!t || !p->is_chosen) continue;
        wick_shape needed = layout_shape(&p->layout);
        if (!shapes_agree(&t->shape, &needed))
            return REFUSE("'%s' is %s, but the model needs %s", t->name, SHAPE_TEXT(t->shape), SHAPE_TEXT(needed));
        if (t->foreign_type || !type_is_real(t->type))
            return REFUSE("'%s' has the type %.20s, but weights are f16, bf16, f32 or f64", t->name,
                          t->foreign_type ? t->foreign_type : type_name(t->type));
    }
    return WICK_OK;
}

static wick_status copy_tensor(wick_model *model, int index, const weight_file *file, const mapped_parameter *p) {
    const tensor *t = find_tensor(file, p);
    if (!t || !p->is_chosen) return WICK_OK;
    size_t size = (size_t)shape_size(&t->shape) * wick_type_size(t->type);
    char *ordered = malloc(file->checkpoint ? 2 * size : size);
    if (!ordered) return NO_MEMORY();
    char *stored = file->checkpoint ? ordered + size : t->data.data;
    wick_status status = WICK_OK;
    if (file->checkpoint)
        status = parameter_read(file->checkpoint, (int)(t - file->tensors.items), SPACE_WEIGHTS, t->type, stored);
    if (!status) status = layout_rearrange(&p->layout, t->type, false, stored, ordered);
    if (!status) status = parameter_write(model, index, SPACE_WEIGHTS, t->type, ordered);
    free(ordered);
    return status;
}

/* Memory may run out halfway, so the old weights are kept until the end. Putting them back allocates nothing. */
static wick_status copy_all_or_none(wick_model *model, const weight_file *file, const weight_map *map) {
    const space changed[] = {SPACE_WEIGHTS, SPACE_PACKED};
    char *kept[COUNT_OF(changed)] = {0};
    bool had_forward = model->forward.valid;
    wick_status status = WICK_OK;
    for (int i = 0; !status && i < COUNT_OF(changed); i++)
        if (model->spaces[changed[i]].bytes) status = space_download(model, changed[i], &kept[i]);
    bool has_begun = !status;
    for (int i = 0; !status && i < parameter_count(model); i++)
        status = copy_tensor(model, i, file, &map->parameters[i]);
    for (int i = 0; i < COUNT_OF(changed); i++) {
        binding old = bytes_binding(kept[i], model->spaces[changed[i]].bytes, true);
        if (status && has_begun && kept[i])
            model->device->calls->upload(model->device, model->spaces[changed[i]].memory, &old);
        free(kept[i]);
    }
    if (status) model->forward.valid = had_forward;
    return status;
}

/* An embedding's rows mean nothing without the characters that they were trained for. The caller frees *adopted. */
static wick_status match_vocabulary(const weight_file *file, const weight_map *map, char **adopted) {
    const wick_graph *graph = map->model->graph;
    const char *theirs = file->checkpoint ? file->checkpoint->graph->vocabulary : safetensors_vocabulary(file->header);
    for (const mapped_parameter *p = map->parameters; theirs && p->name; p++) {
        const node *n = node_at(graph, p->layout.parameter->node);
        if (!p->is_chosen || n->type != &embedding_layer || !node_context(node_at(graph, n->inputs[0]))) continue;
        if (!graph->vocabulary) return (*adopted = strdup(theirs)) ? WICK_OK : NO_MEMORY();
        if (strcmp(theirs, graph->vocabulary) != 0)
            return REFUSE("'%s' was trained for another vocabulary than the model's; load it before the model is given "
                          "a text, or leave it out",
                          p->name);
    }
    return WICK_OK;
}

static wick_status load_contents(wick_model *model, bytes contents, const weight_map *map) {
    weight_file file = {0};
    char *vocabulary = NULL;
    wick_status status = open_file(&file, contents, model);
    if (!status) status = weight_map_check_patterns(map, file.places);
    if (!status) status = check_names(&file, map);
    if (!status) status = check_tensors(&file, map);
    if (!status) status = match_vocabulary(&file, map, &vocabulary);
    if (!status) status = copy_all_or_none(model, &file, map);
    if (!status && vocabulary)
        model->graph->vocabulary = vocabulary;
    else
        free(vocabulary);
    close_file(&file);
    return status;
}

wick_status wick_load_weights_sized(wick_model *model, const char *path, const wick_weights_options *options,
                                    size_t size) {
    REQUIRE(model);
    REQUIRE(path);
    bytes contents;
    TRY(file_read(path, &contents));
    weight_map map;
    wick_status status = weight_map_open(&map, model, options, size, is_safetensors(contents));
    if (!status) {
        status = load_contents(model, contents, &map);
        if (status) error_add_context("%s", path);
    }
    weight_map_close(&map);
    free(contents.data);
    return status;
}
