/* Arrays of numbers in HDF5 files that other programs wrote. */
#pragma once

#include "io/hdf5_image.h"

bool is_hdf5(bytes contents);
/* Reads an array in its own shape and type. The caller frees the array's data, unless this fails. */
wick_status h5_read_array(h5_image *image, const char *path, wick_buffer *array);
