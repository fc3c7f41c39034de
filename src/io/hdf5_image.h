/* HDF5 files that live in memory. HDF5 never touches the disk, where its failures are not safe to recover from. */
#pragma once

#include "io/file.h"

#include <hdf5.h>

/* Holds wick's lock on HDF5, and keeps it quiet, from opening to closing. Close it also when opening failed. */
typedef struct {
    hid_t file;
    H5E_auto2_t printer;
    void *printer_data;
} h5_image;

/* Starts HDF5, so that a handler given to atexit afterwards runs before HDF5's own. */
void h5_start(void);

wick_status h5_create(h5_image *image);
/* Reads the contents in place, so they must last until it is closed. */
wick_status h5_open(h5_image *image, bytes contents);
/* The caller frees the contents. */
wick_status h5_contents(h5_image *image, bytes *contents);
void h5_close(h5_image *image);

/* Paths are like "weights/head.bias"; groups are made on the way. */
wick_status h5_write(h5_image *image, const char *path, wick_type type, const wick_shape *shape, const void *data);
wick_status h5_write_text(h5_image *image, const char *path, const char *text);

bool h5_has(h5_image *image, const char *path);
/* Converts to `type`, and refuses another shape. */
wick_status h5_read(h5_image *image, const char *path, wick_type type, const wick_shape *shape, void *data);
/* The caller frees the text. */
wick_status h5_read_text(h5_image *image, const char *path, size_t limit, bytes *text);
