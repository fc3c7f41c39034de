/* What saving and loading a checkpoint share. docs/checkpoints.md describes the format. */
#pragma once

#include "io/hdf5_image.h"
#include "model/model.h"

enum { FORMAT_VERSION = 1 };
/* HDF5's user block, which holds the seal. */
enum { SEAL_BYTES = 512 };

/* Fills the seal for an HDF5 image: a line of text with the format version, the image's size and its CRC-32. */
void seal_write(char *seal, bytes image);
bool has_seal(bytes contents);
/* Verifies a file's seal, before HDF5 sees a byte, and points to the image behind it. */
wick_status seal_check(bytes contents, bytes *image);
/* Verifies only that this wick knows the format. */
wick_status seal_check_format(bytes contents);

/* Where each of a parameter's arrays is, under its name. */
typedef struct {
    space space;
    const char *group;
} array_group;
extern const array_group array_groups[5];

typedef struct {
    char text[3 * MAX_NAME_BYTES];
} array_path;
array_path path_of(const wick_model *model, const array_group *group, int index);

typedef struct {
    const char *path;
    uint64_t *value;
} counter;
enum { COUNTERS = 5 };
void list_counters(wick_model *model, counter *counters);

/* A file has each of these only where it matters. */
#define LOSS_SCALE_PATH "training/loss_scale"
#define SOUND_STEPS_PATH "training/loss_scale_steps"
#define ACCUMULATED_PATH "training/accumulated"

/* Host memory for any one of the model's parameters; NULL without memory. */
void *parameter_scratch(const wick_model *model);
/* Copies a whole space to *copy, which it allocates if that is NULL. The caller frees it, also on failure. */
wick_status space_download(wick_model *model, space s, char **copy);
/* Ends a save. A fault in an earlier step is no reason to lose the work, so it is reported only now. */
wick_status report_earlier(wick_status earlier, const char *path, const char *outcome);

/* checkpoint_load.c. Makes a model of a sealed checkpoint's graph and weights. Free it also on failure. */
wick_status checkpoint_read_weights(wick_model **model, bytes contents, const wick_model_options *options);
