/* A data set is a list of arrays with the same number of samples. Arrays bind to a model's inputs by name, or by
 * position if they have none. Several threads may read one data set. */
#ifndef WICK_DATA_H
#define WICK_DATA_H

#include <wick/base.h>

/* Wraps your arrays without a copy. Their memory must last as long as the data set is used; you may change its
 * contents between calls. You own *data. */
WICK_API wick_status wick_data_wrap(wick_data **data, const wick_buffer *arrays, int count);

typedef enum wick_split { WICK_TRAIN_SPLIT, WICK_TEST_SPLIT } wick_split;

/* Reads one split of a folder of IDX files named as MNIST's are, gzipped or not. You own *data. */
WICK_API wick_status wick_data_load(wick_data **data, const char *path, wick_split split);

/* Reads one NPY or IDX file as a data set of one unnamed array. You own *data. */
WICK_API wick_status wick_data_load_array(wick_data **data, const char *path);

/* Copies a data set to a model's device. Any model on that device can use the copy. You own *copy. */
WICK_API wick_status wick_data_upload(wick_data **copy, const wick_data *data, wick_model *model);

/* The arrays, which belong to the data set, and their number. */
WICK_API const wick_buffer *wick_data_arrays(const wick_data *data, int *count);

/* Accepts NULL. */
WICK_API void wick_data_free(wick_data *data);

/* Writes a host array as an NPY file. The path holds all of the old file or all of the new. */
WICK_API wick_status wick_save_npy(const wick_buffer *array, const char *path);

#endif
