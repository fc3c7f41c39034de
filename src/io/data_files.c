/* Data sets from files. */
#include "core/shape.h"
#include "io/arrays.h"
#include "model/data.h"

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

static wick_status append_file(wick_data *data, const char *path) {
    bytes contents;
    wick_buffer array;
    TRY(file_read(path, &contents));
    wick_status status = is_npy(contents)   ? parse_npy(&contents, &array)
                         : is_idx(contents) ? parse_idx(&contents, &array)
                                            : BAD_FILE("it is neither an NPY nor an IDX file");
    if (status)
        free(contents.data);
    else
        status = data_append(data, array);
    return status ? FAIL_WITHIN(status == WICK_BAD_ARGUMENT ? WICK_BAD_FILE : status, "%s", path) : WICK_OK;
}

wick_status wick_data_load_array(wick_data **data, const char *path) {
    REQUIRE(data);
    *data = NULL;
    REQUIRE(path);
    wick_data *made = data_new();
    return data_finish(data, made, made ? append_file(made, path) : NO_MEMORY());
}

static bool is_kind(const char *path, mode_t kind) {
    struct stat facts;
    return !stat(path, &facts) && (facts.st_mode & S_IFMT) == kind;
}

/* Unpacking tools turn the dash before "idx" into a dot. */
static wick_status append_idx(wick_data *data, const char *folder, wick_split split, const char *content, int rank) {
    const char *prefix = split == WICK_TRAIN_SPLIT ? "train" : "t10k";
    for (int spelling = 0; spelling < 4; spelling++) {
        char path[PATH_MAX];
        int length = snprintf(path, sizeof path, "%s/%s-%s%cidx%d-ubyte%s", folder, prefix, content,
                              spelling & 1 ? '.' : '-', rank, spelling & 2 ? ".gz" : "");
        if (length < PATH_MAX && is_kind(path, S_IFREG)) return append_file(data, path);
    }
    return FAIL(data->arrays.count ? WICK_FILE_ERROR : WICK_NO_SPLIT,
                "the folder %s has no %s-%s-idx%d-ubyte, gzipped or not", folder, prefix, content, rank);
}

static wick_status load_folder(wick_data *data, const char *folder, wick_split split) {
    struct stat facts;
    if (stat(folder, &facts)) return fail_errno("cannot open %s", folder);
    if (!S_ISDIR(facts.st_mode)) return BAD_FILE("%s is no folder; a data set is a folder of IDX files", folder);
    TRY(append_idx(data, folder, split, "images", 3));
    return append_idx(data, folder, split, "labels", 1);
}

wick_status wick_data_load(wick_data **data, const char *path, wick_split split) {
    REQUIRE(data);
    *data = NULL;
    REQUIRE(path);
    if ((unsigned)split > WICK_TEST_SPLIT) return REFUSE("%d is no wick_split", split);
    wick_data *made = data_new();
    return data_finish(data, made, made ? load_folder(made, path, split) : NO_MEMORY());
}
