#include "io/hdf5_arrays.h"

#include "core/basics.h"
#include "core/shape.h"

#include <stdlib.h>
#include <string.h>

/* The signature may follow a user block, whose size is a power of two from 512. */
bool is_hdf5(bytes contents) {
    static const char signature[] = "\x89HDF\r\n\x1a\n";
    for (size_t at = 0; at + sizeof signature <= contents.size; at = at ? 2 * at : 512)
        if (!memcmp(contents.data + at, signature, sizeof signature - 1)) return true;
    return false;
}

/* For any other filter, HDF5 would search the disk for a plug-in and run it. */
static wick_status check_filter(hid_t layout, unsigned index) {
    char name[32] = "";
    unsigned abilities = 0;
    H5Z_filter_t id = H5Pget_filter2(layout, index, NULL, NULL, NULL, sizeof name - 1, name, NULL);
    if (id > 0 && id < H5Z_FILTER_RESERVED && H5Zget_filter_info(id, &abilities) >= 0 &&
        abilities & H5Z_FILTER_CONFIG_DECODE_ENABLED)
        return WICK_OK;
    return BAD_FILE("it needs the plug-in filter %d ('%s'), and wick loads no plug-ins; compress it with gzip", id,
                    name);
}

static wick_status check_storage(hid_t dataset) {
    hid_t layout = H5Dget_create_plist(dataset);
    wick_status status = layout < 0 ? BAD_FILE("it is damaged")
                         : H5Pget_layout(layout) == H5D_VIRTUAL || H5Pget_external_count(layout)
                             ? BAD_FILE("it is virtual or stored in another file, and wick reads only this one")
                             : WICK_OK;
    for (int i = 0; !status && i < H5Pget_nfilters(layout); i++) status = check_filter(layout, (unsigned)i);
    H5Pclose(layout);
    return status;
}

static wick_status read_shape(hid_t dataset, wick_shape *shape) {
    hsize_t dims[H5S_MAX_RANK], most[H5S_MAX_RANK];
    hid_t extent = H5Dget_space(dataset);
    int rank = H5Sget_simple_extent_dims(extent, dims, most);
    H5Sclose(extent);
    if (rank < 1) return BAD_FILE("it holds a single value or none, not samples");
    if (rank > WICK_MAX_RANK) return BAD_FILE("it has more than %d dimensions", WICK_MAX_RANK);
    shape->rank = rank;
    /* HDF5 would fill in all that a damaged size claims. */
    for (int i = 0; i < rank; i++)
        if (dims[i] > most[i]) return BAD_FILE("it is damaged: its shape is larger than the limit stored with it");
    for (int i = 0; i < rank; i++) shape->dims[i] = dims[i] > INT64_MAX ? INT64_MAX : (int64_t)dims[i];
    return shape_size(shape) ? WICK_OK : BAD_FILE("its shape, %s, is empty", SHAPE_TEXT(*shape));
}

/* h5py keeps booleans as an enumeration. */
static wick_status choose_type(hid_t stored, hid_t *native, wick_type *type) {
    static const wick_type reals[] = {WICK_FLOAT16, WICK_FLOAT32, WICK_FLOAT64, WICK_FLOAT64},
                           naturals[] = {WICK_UINT8, WICK_UINT16, WICK_UINT32, WICK_UINT64},
                           integers[] = {WICK_INT8, WICK_INT16, WICK_INT32, WICK_INT64};
    H5T_class_t kind = H5Tget_class(stored);
    if ((kind == H5T_INTEGER || kind == H5T_FLOAT || kind == H5T_ENUM) && H5Tget_size(stored) <= sizeof(double))
        *native = H5Tget_native_type(stored, H5T_DIR_ASCEND);
    for (int i = 0; *native >= 0 && i < COUNT_OF(integers); i++) {
        *type = (kind == H5T_FLOAT ? reals : H5Tget_sign(*native) == H5T_SGN_NONE ? naturals : integers)[i];
        if (wick_type_size(*type) == H5Tget_size(*native)) return WICK_OK;
    }
    return BAD_FILE("it holds no integers or real numbers of up to 64 bits");
}

/* A small file can claim any size for a compressed array. */
static wick_status read_elements(hid_t dataset, hid_t native, wick_buffer *array) {
    int64_t count = shape_size(&array->shape), element = (int64_t)wick_type_size(array->type);
    if (count > (int64_t)memory_limit() / element)
        return FAIL(WICK_OUT_OF_MEMORY, "its shape, %s, is larger than half of this machine's memory",
                    SHAPE_TEXT(array->shape));
    void *elements = calloc((size_t)count, (size_t)element);
    if (!elements) return NO_MEMORY();
    array->data = elements;
    if (H5Dread(dataset, native, H5S_ALL, H5S_ALL, H5P_DEFAULT, elements) >= 0) return WICK_OK;
    free(elements);
    return BAD_FILE("it is damaged: HDF5 cannot read it");
}

wick_status h5_read_array(h5_image *image, const char *path, wick_buffer *array) {
    *array = (wick_buffer){0};
    if (!h5_has(image, path)) return BAD_FILE("it is no array");
    hid_t dataset = H5Oopen(image->file, path, H5P_DEFAULT);
    if (dataset < 0) return BAD_FILE("it is damaged: HDF5 cannot open it");
    if (H5Iget_type(dataset) != H5I_DATASET) {
        H5Oclose(dataset);
        return BAD_FILE("it is no array");
    }
    hid_t stored = H5Dget_type(dataset), native = H5I_INVALID_HID;
    wick_status status = check_storage(dataset);
    if (!status) status = read_shape(dataset, &array->shape);
    if (!status) status = choose_type(stored, &native, &array->type);
    if (!status) status = read_elements(dataset, native, array);
    H5Tclose(native);
    H5Tclose(stored);
    H5Dclose(dataset);
    return status;
}
