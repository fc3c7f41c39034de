#include "io/safetensors.h"

#include "core/shape.h"
#include "graph/json_text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8 };
static const char metadata_key[] = "__metadata__", vocabulary_key[] = "wick_vocabulary";
/* In the order of wick_type. */
static const char *const type_codes[] = {"F32", "F64", "F16", "BF16", "U8",  "I8",
                                         "U16", "I16", "U32", "I32",  "U64", "I64"};

/* No text has the zero that the length's highest byte is. */
bool is_safetensors(bytes contents) {
    return contents.size > LENGTH_BYTES && !contents.data[LENGTH_BYTES - 1] && contents.data[LENGTH_BYTES] == '{';
}

static wick_status parse_shape(const json_t *dims, wick_shape *shape) {
    if (!json_is_array(dims) || json_array_size(dims) > WICK_MAX_RANK)
        return BAD_FILE("its shape is no list of up to %d numbers", WICK_MAX_RANK);
    for (; (size_t)shape->rank < json_array_size(dims); shape->rank++) {
        const json_t *size = json_array_get(dims, (size_t)shape->rank);
        if (!json_is_integer(size) || json_integer_value(size) < 0) return BAD_FILE("its shape is damaged");
        shape->dims[shape->rank] = json_integer_value(size);
    }
    return WICK_OK;
}

static wick_status parse_entry(json_t *entry, bytes body, tensor *t) {
    const char *code;
    json_t *dims;
    json_int_t start, end;
    if (json_unpack(entry, "{ss so s[II!]}", "dtype", &code, "shape", &dims, "data_offsets", &start, &end) ||
        start < 0 || end < start)
        return BAD_FILE("its entry in the header is damaged");
    if ((size_t)end > body.size) return BAD_FILE("the file is cut off before its end");
    TRY(parse_shape(dims, &t->shape));
    t->data = (bytes){body.data + start, (size_t)(end - start)};
    int type = 0;
    while (type < COUNT_OF(type_codes) && strcmp(code, type_codes[type]) != 0) type++;
    if (type == COUNT_OF(type_codes)) {
        t->foreign_type = code;
        return WICK_OK;
    }
    t->type = (wick_type)type;
    size_t element = wick_type_size(t->type);
    if (t->data.size % element == 0 && t->data.size / element == (size_t)shape_size(&t->shape)) return WICK_OK;
    return BAD_FILE("%zu bytes are not %s of %s", t->data.size, SHAPE_TEXT(t->shape), code);
}

static int by_place(const void *first, const void *second) {
    const bytes *a = &((const tensor *)first)->data, *b = &((const tensor *)second)->data;
    if (a->data != b->data) return a->data < b->data ? -1 : 1;
    return (a->size > b->size) - (a->size < b->size);
}

/* The format has no checksum, but allows neither gaps nor overlaps, so a damaged offset shows. */
static wick_status check_places(tensor_list *tensors, bytes body) {
    if (tensors->count) qsort(tensors->items, (size_t)tensors->count, sizeof *tensors->items, by_place);
    const char *next = body.data;
    FOR_EACH (t, *tensors) {
        if (t->data.data != next) return BAD_FILE("'%.300s' does not start where the tensor before it ends", t->name);
        next += t->data.size;
    }
    return next == body.data + body.size ? WICK_OK : BAD_FILE("it has bytes after its last tensor");
}

wick_status safetensors_parse(bytes contents, tensor_list *tensors, json_t **header) {
    uint64_t length;
    memcpy(&length, contents.data, LENGTH_BYTES);
    if (length > contents.size - LENGTH_BYTES) return BAD_FILE("it is cut off within its header");
    TRY(check_room_for_json(length));
    wick_status status = json_parse(contents.data + LENGTH_BYTES, length, header);
    if (status) return FAIL_WITHIN(status, "its header");
    bytes body = {contents.data + LENGTH_BYTES + length, contents.size - LENGTH_BYTES - length};
    const char *name;
    json_t *entry;
    json_object_foreach (*header, name, entry) {
        if (!strcmp(name, metadata_key)) continue;
        tensor t = {name};
        status = parse_entry(entry, body, &t);
        if (status) return FAIL_WITHIN(status, "the tensor '%.300s'", name);
        if (!LIST_PUSH(*tensors, t)) return NO_MEMORY();
    }
    return check_places(tensors, body);
}

const char *safetensors_vocabulary(const json_t *header) {
    return json_string_value(json_object_get(json_object_get(header, metadata_key), vocabulary_key));
}

static wick_status describe_tensor(json_t *header, const tensor *t, size_t start) {
    if (json_object_get(header, t->name)) return REFUSE("the file would have '%.300s' twice", t->name);
    json_t *entry = json_pack("{ss s[] s[II]}", "dtype", type_codes[t->type], "shape", "data_offsets",
                              (json_int_t)start, (json_int_t)start + (json_int_t)t->data.size);
    bool whole = !json_object_set_new(header, t->name, entry);
    for (int i = 0; whole && i < t->shape.rank; i++)
        whole = !json_array_append_new(json_object_get(entry, "shape"), json_integer(t->shape.dims[i]));
    return whole ? WICK_OK : NO_MEMORY();
}

static wick_status print_header(const tensor_list *tensors, const char *vocabulary, char **text) {
    json_t *header = vocabulary ? json_pack("{s{ss ss}}", metadata_key, "format", "pt", vocabulary_key, vocabulary)
                                : json_pack("{s{ss}}", metadata_key, "format", "pt");
    wick_status status = header ? WICK_OK : NO_MEMORY();
    size_t start = 0;
    FOR_EACH (t, *tensors) {
        if (!status) status = describe_tensor(header, t, start);
        start += t->data.size;
    }
    if (!status) status = json_print(header, text);
    json_decref(header);
    return status;
}

wick_status safetensors_write(const char *path, const tensor_list *tensors, const char *vocabulary) {
    enum { HEADER_PIECES = 3 };
    char *text, spaces[] = "       ";
    TRY(print_header(tensors, vocabulary, &text));
    uint64_t length = (uint64_t)round_up((int64_t)strlen(text), LENGTH_BYTES);
    bytes *pieces = calloc(HEADER_PIECES + (size_t)tensors->count, sizeof *pieces);
    if (pieces) {
        pieces[0] = (bytes){(char *)&length, LENGTH_BYTES};
        pieces[1] = (bytes){text, strlen(text)};
        pieces[2] = (bytes){spaces, length - strlen(text)};
        for (int i = 0; i < tensors->count; i++) pieces[HEADER_PIECES + i] = tensors->items[i].data;
    }
    wick_status status = pieces ? file_replace(path, pieces, HEADER_PIECES + tensors->count) : NO_MEMORY();
    free(pieces);
    free(text);
    return status;
}
