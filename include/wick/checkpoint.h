/* Models and weights in files: wick's own checkpoints (docs/checkpoints.md), and safetensors for exchange with PyTorch
 * (docs/weights.md). Whatever happens during a save, the path holds all of the old file or all of the new. */
#ifndef WICK_CHECKPOINT_H
#define WICK_CHECKPOINT_H

#include <wick/model.h>

/* Waits, then saves the graph, the weights and all that training needs to go on. */
WICK_API wick_status wick_save(wick_model *model, const char *path);

/* The same without the state of training, for deployment. wick_load reads it as a model at step 0. */
WICK_API wick_status wick_save_weights(wick_model *model, const char *path);

/* As wick_save, but returns once the model's state is copied. A thread builds and writes the file while you go on.
 *
 * A model has one such save at a time: the two calls above, and this one, first wait for it. If it failed, they still
 * do their own work, and then return its status. wick_model_free and exit() wait for it too, but cannot report. */
WICK_API wick_status wick_save_in_background(wick_model *model, const char *path);

/* Waits until the latest background save is on the disk, and returns its failure if no call has reported it yet. */
WICK_API wick_status wick_wait_for_save(wick_model *model);

/* Makes a model from a checkpoint, or with fresh weights from a JSON description; the contents say which. A checkpoint
 * loads on any device and in any precision, and keeps its own seed. You own *model. */
WICK_API wick_status wick_load_sized(wick_model **model, const char *path, const wick_model_options *options,
                                     size_t size);
static inline wick_status wick_load(wick_model **model, const char *path, const wick_model_options *options) {
    return wick_load_sized(model, path, options, sizeof *options);
}

/* The same from a file's contents, not gzipped. They are only read, and only during the call. */
WICK_API wick_status wick_load_from_memory_sized(wick_model **model, const void *data, size_t bytes,
                                                 const wick_model_options *options, size_t size);
static inline wick_status wick_load_from_memory(wick_model **model, const void *data, size_t bytes,
                                                const wick_model_options *options) {
    return wick_load_from_memory_sized(model, data, bytes, options, sizeof *options);
}

/* As wick_load, for a checkpoint that you edited or wrote with another program, such as h5py. Its checksum is not
 * verified, so damage may go unnoticed or crash HDF5. */
WICK_API wick_status wick_load_edited_sized(wick_model **model, const char *path, const wick_model_options *options,
                                            size_t size);
static inline wick_status wick_load_edited(wick_model **model, const char *path, const wick_model_options *options) {
    return wick_load_edited_sized(model, path, options, sizeof *options);
}

/* Which parameters go to or come from a file, and under which names. `only` and `except` are lists that end with NULL.
 * Each entry names a parameter or a layer, with '*' for any text, and must match something. */
typedef struct wick_weights_options {
    const char *const *only;   /* default: all. With it, a file may hold other tensors too */
    const char *const *except; /* left out, in the model and in the file */
    const char *map;           /* JSON that renames, transposes and ignores tensors (docs/weights.md) */
    wick_type type;            /* for saving: one of the four real types; default: float32 */
} wick_weights_options;

/* Replaces parameters with those of the same names in a checkpoint or a safetensors file. A missing, extra or misshapen
 * tensor is named, and nothing changes. Optimizers and counters stay as they are. */
WICK_API wick_status wick_load_weights_sized(wick_model *model, const char *path, const wick_weights_options *options,
                                             size_t size);
static inline wick_status wick_load_weights(wick_model *model, const char *path, const wick_weights_options *options) {
    return wick_load_weights_sized(model, path, options, sizeof *options);
}

/* Waits, then saves parameters as safetensors, in PyTorch's layouts. */
WICK_API wick_status wick_save_safetensors_sized(wick_model *model, const char *path,
                                                 const wick_weights_options *options, size_t size);
static inline wick_status wick_save_safetensors(wick_model *model, const char *path,
                                                const wick_weights_options *options) {
    return wick_save_safetensors_sized(model, path, options, sizeof *options);
}

#endif
