/* The time of each way to use a model, besides wick_fit. */
#pragma once

#include "workload.h"

/* `data` is the workload's, on the model's device. Both return an object of microseconds. */
json_t *time_predictions(const workload *w, wick_model *model, const wick_data *data, double limit);
json_t *time_calls(const workload *w, const wick_model_options *options, wick_model *model, const wick_data *data,
                   double limit);
