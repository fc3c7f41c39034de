/* Checkpoints: one HDF5 file with the graph, the weights and all that training needs to go on
 * (docs/checkpoints.md). */
#ifndef WICK_CHECKPOINT_H
#define WICK_CHECKPOINT_H

#include <wick/model.h>

/* Waits, then saves. Whatever happens, the path holds all of the old file or all of the new. */
WICK_API wick_status wick_save(wick_model *model, const char *path);

/* Makes a model from a checkpoint, or with fresh weights from a JSON description; the contents say which. A checkpoint
 * loads on any device and in any precision, and keeps its own seed. You own *model. */
WICK_API wick_status wick_load_sized(wick_model **model, const char *path, const wick_model_options *options,
                                     size_t size);
static inline wick_status wick_load(wick_model **model, const char *path, const wick_model_options *options) {
    return wick_load_sized(model, path, options, sizeof *options);
}

#endif
