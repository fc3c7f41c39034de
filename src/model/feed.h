/* Brings wick_fit's data sets to the device: as they are, as a copy, or streamed through a conveyor. */
#pragma once

#include "model/model.h"

typedef struct {
    const wick_data *data; /* NULL: there is none */
    wick_data *copy;       /* on the device; `data` is then the same */
    bool is_streamed;
} feed;

typedef struct {
    int64_t epoch, first, count; /* the last two in samples */
} epoch_part;

typedef struct {
    wick_model *model;
    feed training, validation;
    int64_t batch;
    call call; /* for the training steps */
    struct streamer *streamer;
    epoch_part window; /* the training samples in the current slot */
} feeds;

/* Checks the data sets against the model, and places them within a budget (0: the default). `validation` may be NULL.
 * The model takes `piece` samples of a batch at once. Close it also on failure. */
wick_status feeds_open(feeds *f, wick_model *model, const wick_data *training, const wick_data *validation,
                       int64_t batch, int64_t piece, int64_t budget);
void feeds_close(feeds *f);

/* Readies the call and the model's clock for some steps from the model's position, and may lower their number. Streamed
 * steps must lie within one epoch. `ends` says that a callback has no batch after those. */
wick_status feed_steps(feeds *f, int64_t batch, bool shuffles, int64_t *steps, bool *ends);

/* Evaluates the validation set, of which each rank takes a part. */
wick_status feed_validation(feeds *f, wick_metrics *metrics);
