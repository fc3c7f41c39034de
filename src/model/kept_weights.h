/* A copy of all of a model's weights and running statistics, on its device. */
#pragma once

#include "model/model.h"

typedef struct {
    char *memory;
} kept_weights;

wick_status kept_weights_open(wick_model *model, kept_weights *s);
wick_status kept_weights_take(wick_model *model, const kept_weights *s);
wick_status kept_weights_restore(wick_model *model, const kept_weights *s);
/* Accepts one that is all zero. */
void kept_weights_close(wick_model *model, kept_weights *s);
