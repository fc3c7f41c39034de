/* Data sets from files. */
#include "core/shape.h"
#include "io/arrays.h"
#include "io/hdf5_arrays.h"
#include "io/text.h"
#include "layers/layers.h"
#include "model/data.h"
#include "model/model.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the readers assume a little-endian machine");

wick_status take_elements(bytes *contents, size_t start, bool big_endian, wick_buffer *array) {
    size_t element = wick_type_size(array->type), present = contents->size - start,
           count = (size_t)shape_size(&array->shape);
    if (!count) return BAD_FILE("its shape, %s, is empty", SHAPE_TEXT(array->shape));
    if (count > present / element)
        return BAD_FILE("it is cut off: %zu bytes are too few for its shape, %s", present, SHAPE_TEXT(array->shape));
    if (count * element != present)
        return BAD_FILE("it has %zu bytes more than its shape, %s, needs", present - count * element,
                        SHAPE_TEXT(array->shape));
    array->data = memmove(contents->data, contents->data + start, present);
    contents->size = present;
    if (big_endian) swap_bytes(contents->data, count, element);
    return WICK_OK;
}

/* What would be a wrong argument in a call is the file's fault here. */
static wick_status blame_file(wick_status status, const char *path) {
    return status ? FAIL_WITHIN(status == WICK_BAD_ARGUMENT ? WICK_BAD_FILE : status, "%s", path) : WICK_OK;
}

static wick_status append_file(wick_data *data, const char *path, const char *name) {
    bytes contents;
    wick_buffer array = {0};
    TRY(file_read(path, &contents));
    wick_status status = is_npy(contents)   ? parse_npy(&contents, &array)
                         : is_idx(contents) ? parse_idx(&contents, &array)
                                            : BAD_FILE("it is neither an NPY nor an IDX file");
    array.name = name;
    if (status)
        free(contents.data);
    else
        status = data_append(data, array);
    return blame_file(status, path);
}

wick_status wick_data_load_array(wick_data **data, const char *path) {
    REQUIRE(data);
    *data = NULL;
    REQUIRE(path);
    wick_data *made = data_new();
    return data_finish(data, made, made ? append_file(made, path, NULL) : NO_MEMORY());
}

static bool is_file(const char *path, int length) {
    struct stat facts;
    return length < PATH_MAX && !stat(path, &facts) && S_ISREG(facts.st_mode);
}

/* Where one split's arrays are looked for. */
typedef struct {
    const char *path;
    wick_split split;
    h5_image *image; /* NULL: the path is a folder */
} source;

typedef struct {
    char text[PATH_MAX];
} location;

/* Unpacking tools turn the dash before "idx" into a dot. */
static bool find_idx(const char *folder, const char *prefix, const char *content, int rank, location *found) {
    for (int spelling = 0; spelling < 4; spelling++)
        if (is_file(found->text, snprintf(found->text, PATH_MAX, "%s/%s-%s%cidx%d-ubyte%s", folder, prefix, content,
                                          spelling & 1 ? '.' : '-', rank, spelling & 2 ? ".gz" : "")))
            return true;
    return false;
}

static const char *idx_prefix(const source *from) { return from->split == WICK_TRAIN_SPLIT ? "train" : "t10k"; }
static const char *group_of(const source *from) { return from->split == WICK_TRAIN_SPLIT ? "" : "test/"; }

static wick_status load_idx(wick_data *data, const source *from, const char *images) {
    location labels;
    if (!find_idx(from->path, idx_prefix(from), "labels", 1, &labels))
        return FAIL(WICK_FILE_ERROR, "the folder %s has no %s-labels-idx1-ubyte, gzipped or not", from->path,
                    idx_prefix(from));
    TRY(append_file(data, images, NULL));
    return append_file(data, labels.text, NULL);
}

static bool find_array(const source *from, const char *name, location *found) {
    if (!name) return false;
    if (!from->image)
        return is_file(found->text, snprintf(found->text, PATH_MAX, "%s/%s%s.npy", from->path, group_of(from), name));
    snprintf(found->text, PATH_MAX, "%s%s", group_of(from), name);
    return h5_has(from->image, found->text);
}

static wick_status append_array(wick_data *data, const source *from, const location *where, const char *name) {
    if (!from->image) return append_file(data, where->text, name);
    wick_buffer array;
    wick_status status = h5_read_array(from->image, where->text, &array);
    array.name = name;
    if (!status) status = data_append(data, array);
    return blame_file(status ? FAIL_WITHIN(status, "'%s'", where->text) : WICK_OK, from->path);
}

/* An array goes by the name of its input. A model's only input may also be "x", and its only target "y". */
typedef struct {
    const char *input, *usual;
} array_names;

static int list_names(const wick_model *model, array_names *names) {
    static const char *const usual[] = {"y", "x"};
    if (!model) {
        names[0] = (array_names){NULL, usual[true]};
        names[1] = (array_names){NULL, usual[false]};
        return 2;
    }
    const wick_graph *graph = model->graph;
    int counts[2] = {0}, count = 0;
    FOR_EACH (input, graph->inputs) counts[model->feeds_output[*input]]++;
    FOR_EACH (input, graph->inputs) {
        bool feeds = model->feeds_output[*input];
        int holder = graph_find(graph, usual[feeds]);
        bool is_free = holder < 0 || node_at(graph, holder)->input_count || !node_at(graph, holder)->sources;
        names[count++] =
            (array_names){node_at(graph, *input)->name, counts[feeds] == 1 && is_free ? usual[feeds] : NULL};
    }
    return count;
}

static wick_status report_missing(const source *from, array_names missing, bool has_others) {
    const char *name = missing.input ? missing.input : missing.usual, *group = group_of(from);
    wick_status status = has_others ? WICK_BAD_FILE : WICK_NO_SPLIT;
    if (from->image) return FAIL(status, "%s has no array '%s%s' (links are not followed)", from->path, group, name);
    if (has_others) return FAIL(status, "the folder %s has no %s%s.npy", from->path, group, name);
    return FAIL(status, "the folder %s has no %s-images-idx3-ubyte, gzipped or not, and no %s%s.npy", from->path,
                idx_prefix(from), group, name);
}

static bool find_either(const source *from, array_names names, location *found) {
    return find_array(from, names.input, found) || find_array(from, names.usual, found);
}

static wick_status load_named(wick_data *data, const source *from, const wick_model *model) {
    array_names names[MAX_INPUTS];
    location where;
    int count = list_names(model, names), present = 0;
    for (int i = 0; i < count; i++) present += find_either(from, names[i], &where);
    for (int i = 0; i < count; i++) {
        if (!find_either(from, names[i], &where)) return report_missing(from, names[i], present);
        TRY(append_array(data, from, &where, names[i].input));
    }
    return WICK_OK;
}

static wick_status load_file(wick_data *data, source from, wick_model *model) {
    bytes contents;
    TRY(file_read(from.path, &contents));
    if (!is_hdf5(contents) && model && graph_context(model->graph)) {
        wick_status status = append_text(data, contents, from.split, model);
        free(contents.data);
        return status ? FAIL_WITHIN(status, "%s", from.path) : WICK_OK;
    }
    if (!is_hdf5(contents)) {
        free(contents.data);
        return BAD_FILE(
            "%s is of no kind that wick reads: a data set is an HDF5 file, a folder of NPY files such as "
            "x.npy and y.npy, a folder of IDX files named as MNIST's are, or text for a model that reads tokens",
            from.path);
    }
    h5_image image;
    from.image = &image;
    wick_status status = blame_file(h5_open(&image, contents), from.path);
    if (!status) status = load_named(data, &from, model);
    h5_close(&image);
    free(contents.data);
    return status;
}

static wick_status load_path(wick_data *data, source from, wick_model *model) {
    struct stat facts;
    location images;
    if (stat(from.path, &facts)) return fail_errno("cannot open %s", from.path);
    if (!S_ISDIR(facts.st_mode)) return load_file(data, from, model);
    if (find_idx(from.path, idx_prefix(&from), "images", 3, &images)) return load_idx(data, &from, images.text);
    return load_named(data, &from, model);
}

wick_status wick_data_load_for(wick_data **data, const char *path, wick_split split, wick_model *model) {
    REQUIRE(data);
    *data = NULL;
    REQUIRE(path);
    if ((unsigned)split > WICK_TEST_SPLIT) return REFUSE("%d is no wick_split", split);
    wick_data *made = data_new();
    return data_finish(data, made, made ? load_path(made, (source){path, split}, model) : NO_MEMORY());
}

wick_status wick_data_load(wick_data **data, const char *path, wick_split split) {
    return wick_data_load_for(data, path, split, NULL);
}
