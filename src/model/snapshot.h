/* A copy of all of a model's weights and running statistics, on its device. */
#pragma once

#include "model/model.h"

typedef struct {
    char *memory;
} snapshot;

wick_status snapshot_open(wick_model *model, snapshot *s);
wick_status snapshot_take(wick_model *model, const snapshot *s);
wick_status snapshot_restore(wick_model *model, const snapshot *s);
/* Accepts one that is all zero. */
void snapshot_close(wick_model *model, snapshot *s);
