/* NumPy's NPY format: a magic string, a version, and a Python dictionary as a header. */
#include "core/shape.h"
#include "io/arrays.h"
#include "model/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char magic[] = "\x93NUMPY";
enum { MAGIC_BYTES = sizeof magic - 1, MAX_HEADER_BYTES = 4096 };

/* In the order of wick_type; NumPy has no bfloat16. */
static const char *const type_codes[] = {"f4", "f8", "f2", "", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"};

bool is_npy(bytes contents) { return contents.size >= MAGIC_BYTES && !memcmp(contents.data, magic, MAGIC_BYTES); }

/* The text after "'key':", or "". */
static const char *value_after(const char *header, const char *key) {
    const char *found = strstr(header, key);
    if (found) found = strchr(found, ':');
    return found ? found + 1 + strspn(found + 1, " ") : "";
}

static wick_status parse_type(const char *text, wick_type *type, bool *big_endian) {
    char order, code[8];
    if (sscanf(text, "%*1['\"]%c%7[^'\"]", &order, code) != 2) return BAD_FILE("it holds records, not plain numbers");
    *big_endian = order == '>';
    for (int i = 0; i < COUNT_OF(type_codes); i++) {
        *type = (wick_type)i;
        if (!strcmp(strcmp(code, "b1") ? code : "u1", type_codes[i])) return WICK_OK;
    }
    return BAD_FILE("its type, '%s', is no integer or real number of up to 64 bits", code);
}

static wick_status parse_shape(const char *text, wick_shape *shape) {
    if (*text != '(') return BAD_FILE("its header has no shape");
    for (text += 1 + strspn(text + 1, " "); *text != ')'; text += strspn(text, "L, ")) {
        char *end;
        if (*text < '0' || *text > '9') return BAD_FILE("the shape in its header is damaged");
        if (shape->rank == WICK_MAX_RANK) return BAD_FILE("it has more than %d dimensions", WICK_MAX_RANK);
        shape->dims[shape->rank++] = strtoll(text, &end, 10);
        text = end;
    }
    return shape->rank ? WICK_OK : BAD_FILE("it holds a single number, not samples");
}

static wick_status reorder_from_fortran(bytes *contents, wick_buffer *array) {
    const wick_shape *shape = &array->shape;
    size_t element = wick_type_size(array->type);
    char *ordered = malloc(contents->size);
    if (!ordered) return NO_MEMORY();
    for (int64_t i = 0, count = shape_size(shape); i < count; i++) {
        int64_t rest = i, source = 0;
        for (int64_t axis = shape->rank - 1; axis >= 0; rest /= shape->dims[axis--])
            source = source * shape->dims[axis] + rest % shape->dims[axis];
        memcpy(ordered + (size_t)i * element, contents->data + (size_t)source * element, element);
    }
    free(contents->data);
    array->data = contents->data = ordered;
    return WICK_OK;
}

wick_status parse_npy(bytes *contents, wick_buffer *array) {
    const unsigned char *head = (unsigned char *)contents->data + MAGIC_BYTES;
    if (contents->size < MAGIC_BYTES + 6) return BAD_FILE("it is cut off within its header");
    if (head[0] < 1 || head[0] > 3) return BAD_FILE("it has NPY version %d, not 1 to 3", head[0]);
    size_t length = 0, length_bytes = head[0] == 1 ? 2 : 4, start = MAGIC_BYTES + 2 + length_bytes;
    for (size_t i = 0; i < length_bytes; i++) length |= (size_t)head[2 + i] << 8 * i;
    if (length > contents->size - start) return BAD_FILE("it is cut off within its header");
    char header[MAX_HEADER_BYTES + 1] = {0};
    memcpy(header, contents->data + start, length < MAX_HEADER_BYTES ? length : MAX_HEADER_BYTES);
    bool big_endian = false;
    *array = (wick_buffer){0};
    TRY(parse_type(value_after(header, "descr"), &array->type, &big_endian));
    TRY(parse_shape(value_after(header, "shape"), &array->shape));
    TRY(take_elements(contents, start + length, big_endian, array));
    return *value_after(header, "fortran_order") == 'T' ? reorder_from_fortran(contents, array) : WICK_OK;
}

wick_status wick_save_npy(const wick_buffer *array, const char *path) {
    REQUIRE(array);
    REQUIRE(path);
    TRY(buffer_check(array));
    if (array->memory != WICK_HOST || array->type == WICK_BFLOAT16)
        return REFUSE("an NPY file is written from host memory, and not in bfloat16");
    enum { START = MAGIC_BYTES + 4, HEADER_BYTES = 256 };
    char header[HEADER_BYTES + 1] = "\x93NUMPY\x01", dictionary[HEADER_BYTES];
    shape_string shape = shape_format(&array->shape);
    snprintf(dictionary, sizeof dictionary, "{'descr': '<%s', 'fortran_order': False, 'shape': (%.*s,), }",
             type_codes[array->type], (int)strlen(shape.text) - 2, shape.text + 1);
    header[MAGIC_BYTES + 2] = (char)(HEADER_BYTES - START);
    snprintf(header + START, sizeof header - START, "%-*.*s\n", HEADER_BYTES - START - 1, HEADER_BYTES - START - 1,
             dictionary);
    binding source = buffer_binding(array, true);
    int64_t size = source.samples * binding_sample_bytes(&source);
    char *packed = array->row_stride ? malloc((size_t)size) : NULL;
    if (array->row_stride && !packed) return NO_MEMORY();
    if (packed) binding_gather(&source, 0, size, packed);
    wick_status status =
        file_replace(path, (bytes[]){{header, HEADER_BYTES}, {packed ? packed : source.data, (size_t)size}}, 2);
    free(packed);
    return status;
}
