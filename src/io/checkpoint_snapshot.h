/* A model's state at one moment, in host memory, and the checkpoint that is made of it. */
#pragma once

#include "io/checkpoint.h"

typedef struct {
    const char *path;
    uint64_t value;
} saved_counter;

typedef struct {
    const array_group *group;
    int parameter;
    value place;
} saved_array;

typedef struct {
    const wick_model *model; /* only for its graph and names, which never change, so that it may train on */
    char *optimizers;        /* as JSON; NULL: weights only */
    saved_counter counters[COUNTERS];
    training_numbers numbers;
    bool has_loss_scale;
    char *spaces[SPACE_COUNT];
    LIST(saved_array) arrays;
    bool is_reused; /* keeps its memory for the next time, since fresh pages cost more than the copy into them */
} snapshot;

/* Waits for the model's work. The snapshot starts zeroed or as an earlier one; free it also on failure. */
wick_status snapshot_take(wick_model *model, bool with_training, snapshot *s);
/* Runs on any thread, once for each snapshot taken. */
wick_status snapshot_write(snapshot *s, const char *path);
void snapshot_free(snapshot *s);
