/* What the losses have in common. Their inputs are a prediction, a target and maybe weights for the samples. */
#pragma once

#include "layers/axes.h"

enum { SAMPLE_WEIGHTS = 2 };

/* The shape rule of scores with one label for each vector. */
wick_status infer_labelled(const layer_query *query, wick_shape *output);
/* The shape rule of a prediction and a target that are compared value by value. */
wick_status infer_compared(const layer_query *query, wick_shape *output);
/* They must be one number for each sample, or for each of its vectors. */
wick_status check_sample_weights(const wick_shape *weights, const wick_shape *loss);

/* A column of losses times the sample weights. */
value_id weigh_samples(const layer_call *call, value_id losses);
/* Makes a loss of a column that other ops have computed. Its sum is divided by [total], or else by its rows. */
value_id as_loss(const layer_call *call, value_id losses, value_id total);
