#include "io/hdf5_image.h"

#include "core/shape.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Many builds of HDF5 are not thread-safe. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

/* A fork waits for the lock, since the child would not have the thread that holds it. */
static void start_once(void) {
    pthread_atfork(take_lock, release_lock, release_lock);
    H5open();
}

void h5_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
}

static wick_status write_failure(const char *what) {
    return FAIL(WICK_OUT_OF_MEMORY, "HDF5 could not write %s in memory", what);
}

static hid_t begin(h5_image *image) {
    enum { GROWTH_BYTES = 1 << 20 };
    h5_start();
    take_lock();
    *image = (h5_image){.file = H5I_INVALID_HID};
    H5Eget_auto2(H5E_DEFAULT, &image->printer, &image->printer_data);
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL);
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    if (H5Pset_fapl_core(access, GROWTH_BYTES, false) >= 0 && H5Pset_fclose_degree(access, H5F_CLOSE_STRONG) >= 0)
        return access;
    H5Pclose(access);
    return H5I_INVALID_HID;
}

/* The driver looks for a file of its name on the disk, and no such file can exist. */
static const char memory_name[] = "/dev/null/wick";

wick_status h5_create(h5_image *image) {
    hid_t access = begin(image);
    if (access >= 0) image->file = H5Fcreate(memory_name, H5F_ACC_TRUNC, H5P_DEFAULT, access);
    H5Pclose(access);
    return image->file >= 0 ? WICK_OK : write_failure("a file");
}

/* HDF5 would copy an image twice. With these, each of its copies is the caller's memory, which it only reads. */
static void *lend(size_t size, H5FD_file_image_op_t purpose, void *contents) {
    (void)size, (void)purpose;
    return contents;
}

static void *skip_copy(void *to, const void *from, size_t size, H5FD_file_image_op_t purpose, void *contents) {
    (void)size, (void)purpose, (void)contents;
    return to == from ? to : NULL;
}

static herr_t skip_free(void *memory, H5FD_file_image_op_t purpose, void *contents) {
    (void)memory, (void)purpose, (void)contents;
    return 0;
}

static void *share(void *contents) { return contents; }

static herr_t unshare_contents(void *contents) {
    (void)contents;
    return 0;
}

wick_status h5_open(h5_image *image, bytes contents) {
    H5FD_file_image_callbacks_t in_place = {lend, skip_copy, NULL, skip_free, share, unshare_contents, contents.data};
    hid_t access = begin(image);
    bool is_ready = access >= 0 && H5Pset_file_image_callbacks(access, &in_place) >= 0 &&
                    H5Pset_file_image(access, contents.data, contents.size) >= 0;
    if (is_ready) image->file = H5Fopen(memory_name, H5F_ACC_RDONLY, access);
    H5Pclose(access);
    if (!is_ready) return NO_MEMORY();
    return image->file >= 0 ? WICK_OK : BAD_FILE("HDF5 cannot read it");
}

wick_status h5_contents(h5_image *image, bytes *contents) {
    ssize_t size = H5Fflush(image->file, H5F_SCOPE_GLOBAL) < 0 ? -1 : H5Fget_file_image(image->file, NULL, 0);
    if (size <= 0) return write_failure("a file");
    *contents = (bytes){malloc((size_t)size), (size_t)size};
    if (!contents->data) return NO_MEMORY();
    return H5Fget_file_image(image->file, contents->data, contents->size) == size ? WICK_OK : write_failure("a file");
}

void h5_close(h5_image *image) {
    if (image->file >= 0) H5Fclose(image->file);
    H5Eclear2(H5E_DEFAULT);
    H5Eset_auto2(H5E_DEFAULT, image->printer, image->printer_data);
    release_lock();
}

static hid_t native_type(wick_type type) {
    return type == WICK_FLOAT32 ? H5T_NATIVE_FLOAT : type == WICK_FLOAT64 ? H5T_NATIVE_DOUBLE : H5T_NATIVE_UINT64;
}

static wick_status write_dataset(h5_image *image, const char *path, hid_t type, const wick_shape *shape,
                                 const void *data) {
    hsize_t dims[WICK_MAX_RANK];
    for (int i = 0; i < shape->rank; i++) dims[i] = (hsize_t)shape->dims[i];
    hid_t extent = H5Screate_simple((int)shape->rank, dims, NULL), links = H5Pcreate(H5P_LINK_CREATE),
          layout = H5Pcreate(H5P_DATASET_CREATE);
    /* Without times, equal models give equal files. */
    bool done = H5Pset_create_intermediate_group(links, 1) >= 0 && H5Pset_char_encoding(links, H5T_CSET_UTF8) >= 0 &&
                H5Pset_obj_track_times(layout, false) >= 0;
    hid_t dataset = done ? H5Dcreate2(image->file, path, type, extent, links, layout, H5P_DEFAULT) : H5I_INVALID_HID;
    done = dataset >= 0 && H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, data) >= 0;
    done &= H5Dclose(dataset) >= 0;
    H5Pclose(layout);
    H5Pclose(links);
    H5Sclose(extent);
    return done ? WICK_OK : write_failure(path);
}

wick_status h5_write(h5_image *image, const char *path, wick_type type, const wick_shape *shape, const void *data) {
    return write_dataset(image, path, native_type(type), shape, data);
}

wick_status h5_write_text(h5_image *image, const char *path, const char *text) {
    hid_t type = H5Tcopy(H5T_C_S1);
    bool typed = H5Tset_size(type, strlen(text) + 1) >= 0 && H5Tset_cset(type, H5T_CSET_UTF8) >= 0;
    wick_status status = typed ? write_dataset(image, path, type, &(wick_shape){0}, text) : write_failure(path);
    H5Tclose(type);
    return status;
}

/* Only hard links count, so that a file cannot lead to another. */
bool h5_has(h5_image *image, const char *path) {
    char prefix[1024];
    for (size_t length = 1; length < sizeof prefix; length++) {
        if (path[length] && path[length] != '/') continue;
        H5L_info_t link;
        memcpy(prefix, path, length);
        prefix[length] = 0;
        if (H5Lget_info(image->file, prefix, &link, H5P_DEFAULT) < 0 || link.type != H5L_TYPE_HARD) return false;
        if (!path[length]) return true;
    }
    return false;
}

typedef struct {
    hid_t dataset, type;
    wick_shape shape;
} stored_array;

static bool is_stored_plainly(hid_t dataset) {
    hid_t layout = H5Dget_create_plist(dataset);
    bool plain = H5Pget_layout(layout) != H5D_VIRTUAL && !H5Pget_external_count(layout) && !H5Pget_nfilters(layout);
    H5Pclose(layout);
    return plain;
}

/* Close it also on failure. */
static wick_status open_array(h5_image *image, const char *path, stored_array *array) {
    *array = (stored_array){h5_has(image, path) ? H5Dopen2(image->file, path, H5P_DEFAULT) : H5I_INVALID_HID,
                            .type = H5I_INVALID_HID};
    if (array->dataset < 0) return BAD_FILE("'%s' is missing", path);
    if (!is_stored_plainly(array->dataset))
        return BAD_FILE("'%s' is compressed, filtered or stored outside the file", path);
    array->type = H5Dget_type(array->dataset);
    hsize_t dims[H5S_MAX_RANK];
    hid_t extent = H5Dget_space(array->dataset);
    array->shape.rank = H5Sget_simple_extent_npoints(extent) > 0 ? H5Sget_simple_extent_dims(extent, dims, NULL) : -1;
    H5Sclose(extent);
    if (array->shape.rank < 0 || array->shape.rank > WICK_MAX_RANK)
        return BAD_FILE("'%s' is empty or has too many dimensions", path);
    for (int i = 0; i < array->shape.rank; i++)
        array->shape.dims[i] = dims[i] > INT64_MAX ? INT64_MAX : (int64_t)dims[i];
    return WICK_OK;
}

static void close_array(const stored_array *array) {
    H5Tclose(array->type);
    H5Dclose(array->dataset);
}

wick_status h5_read(h5_image *image, const char *path, wick_type type, const wick_shape *shape, void *data) {
    stored_array array;
    wick_status status = open_array(image, path, &array);
    if (!status && !shapes_agree(&array.shape, shape))
        status = BAD_FILE("'%s' is %s, but the model needs %s", path, SHAPE_TEXT(array.shape), SHAPE_TEXT(*shape));
    if (!status && H5Dread(array.dataset, native_type(type), H5S_ALL, H5S_ALL, H5P_DEFAULT, data) < 0)
        status = BAD_FILE("'%s' cannot be read as numbers", path);
    close_array(&array);
    return status;
}

/* As h5py stores a Python string. */
static wick_status read_variable_text(const stored_array *array, const char *path, size_t limit, bytes *text) {
    char *stored = NULL;
    if (H5Dread(array->dataset, array->type, H5S_ALL, H5S_ALL, H5P_DEFAULT, (void *)&stored) < 0 || !stored)
        return BAD_FILE("'%s' cannot be read", path);
    text->size = strlen(stored);
    text->data = text->size > limit ? NULL : strdup(stored);
    H5free_memory(stored);
    if (text->size > limit) return BAD_FILE("'%s' is longer than %zu bytes", path, limit);
    return text->data ? WICK_OK : NO_MEMORY();
}

static wick_status read_text(const stored_array *array, const char *path, size_t limit, bytes *text) {
    size_t size = H5Tget_size(array->type);
    if (array->shape.rank || H5Tget_class(array->type) != H5T_STRING || size > limit)
        return BAD_FILE("'%s' is not one string of up to %zu bytes", path, limit);
    if (H5Tis_variable_str(array->type)) return read_variable_text(array, path, limit, text);
    text->data = calloc(size + 1, 1);
    if (!text->data) return NO_MEMORY();
    if (H5Dread(array->dataset, array->type, H5S_ALL, H5S_ALL, H5P_DEFAULT, text->data) < 0)
        return BAD_FILE("'%s' cannot be read", path);
    text->size = strlen(text->data);
    return WICK_OK;
}

wick_status h5_read_text(h5_image *image, const char *path, size_t limit, bytes *text) {
    stored_array array;
    *text = (bytes){0};
    wick_status status = open_array(image, path, &array);
    if (!status) status = read_text(&array, path, limit, text);
    close_array(&array);
    return status;
}
