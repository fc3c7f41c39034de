/* A data set is a list of arrays with the same number of samples. Arrays bind to a model's inputs by name, or by
 * position if they have none. Several threads may read one data set. */
#ifndef WICK_DATA_H
#define WICK_DATA_H

#include <wick/base.h>

/* Wraps your arrays without a copy. Their memory must last as long as the data set is used; you may change its
 * contents between calls. You own *data. */
WICK_API wick_status wick_data_wrap(wick_data **data, const wick_buffer *arrays, int count);

/* Writes one batch, the samples from `first` on of an epoch, into host arrays without gaps. Both count from 0.
 * Returning nonzero ends wick_fit before this batch, with success. */
typedef int (*wick_fill_batch)(const wick_buffer *arrays, int64_t epoch, int64_t first, void *user);

/* A data set for wick_fit whose batches come from a function. `arrays` give only names, types and shapes, whose first
 * dimension is the samples in an epoch. wick_fit calls `fill` on its own caller's thread, in order, while the GPU
 * works on earlier batches. You own *data. */
WICK_API wick_status wick_data_from_callback(wick_data **data, const wick_buffer *arrays, int count,
                                             wick_fill_batch fill, void *user);

/* Makes two views without a copy: *held_out has the last `share` of the samples, and *rest the others. `data` must
 * last as long as they are used. You own both. */
WICK_API wick_status wick_data_split(wick_data **rest, wick_data **held_out, const wick_data *data, double share);

typedef enum wick_split { WICK_TRAIN_SPLIT, WICK_TEST_SPLIT } wick_split;

/* Reads one split of an HDF5 file or a folder of NPY files, with the arrays x and y (test/x and test/y), or of a folder
 * of IDX files named as MNIST's are. The arrays bind by position. You own *data.
 * The HDF5 library can crash or hang on a damaged file, so read one that you do not trust in a process of its own. */
WICK_API wick_status wick_data_load(wick_data **data, const char *path, wick_split split);

/* The same, with an array for each of a model's inputs and targets, found by its name (docs/data.md). */
WICK_API wick_status wick_data_load_for(wick_data **data, const char *path, wick_split split, wick_model *model);

/* Reads one NPY or IDX file as a data set of one unnamed array. You own *data. */
WICK_API wick_status wick_data_load_array(wick_data **data, const char *path);

/* Copies a data set to a model's device. Any model on that device can use the copy. You own *copy. */
WICK_API wick_status wick_data_upload(wick_data **copy, const wick_data *data, wick_model *model);

/* Makes a model like `model`, with its options and weights and its description's optimizer, that also scales its
 * inputs and regression targets by their mean and deviation in `data`, and scales its predictions back. So it takes
 * and gives raw values, and its checkpoints hold the scaling (docs/data.md). You own *scaled. */
WICK_API wick_status wick_model_standardized(wick_model **scaled, wick_model *model, const wick_data *data);

/* The arrays, which belong to the data set, and their number. One that has a callback has none. */
WICK_API const wick_buffer *wick_data_arrays(const wick_data *data, int *count);

/* Accepts NULL. */
WICK_API void wick_data_free(wick_data *data);

/* Writes a host array as an NPY file. The path holds all of the old file or all of the new. */
WICK_API wick_status wick_save_npy(const wick_buffer *array, const char *path);

#endif
