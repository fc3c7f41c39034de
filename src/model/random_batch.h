/* Inputs for a model where there is no data. */
#pragma once

#include "model/data.h"
#include "model/model.h"

/* Uniform in [0, 1). */
double next_random(uint64_t *state);

/* Appends a host array of float32 or float64 for each input: labels within their classes, and reals from -2 to 2. */
wick_status draw_batch(const wick_model *model, const request *r, wick_type type, uint64_t *random, wick_data *batch);
