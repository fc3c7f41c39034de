/* Planning for a model without running it. */
#pragma once

#include "model/model.h"

/* model.c. As model_create, but with no memory on the device: enough to make plans. */
wick_status model_outline(wick_model **model, const wick_graph *graph, const wick_model_options *options);
/* What a variable dimension counts as where no buffer says. */
int32_t typical_length(const wick_model *model);

/* needs.c. Refuses a batch out of range, and turns 0 into wick_fit's default. */
wick_status choose_batch(const wick_model *model, int64_t *batch);
/* Predicts all of the model's outputs, from the inputs that they need. */
request usual_prediction(const wick_model *model, int64_t batch);
