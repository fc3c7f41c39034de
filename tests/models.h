/* Descriptions that several tests use. */
#pragma once

#include "support.h"

/* One chain and one fused update on a GPU. */
#define SMALL_CLASSIFIER \
    JSON({"input" : [5], "layers" : [ {"type" : "dense", "units" : 20, "name" : "body"}, {"type" : "relu"},     \
          {"type" : "dropout", "rate" : 0.25}, {"type" : "dense", "units" : 2, "name" : "head"} ], "loss" : "cross_entropy"})

/* Its first layer has a launch of its own. */
#define WIDE_CLASSIFIER \
    JSON({"input" : [300], "layers" : [ {"type" : "dense", "units" : 150}, {"type" : "relu"},                   \
          {"type" : "dense", "units" : 40}, {"type" : "gelu"}, {"type" : "dense", "units" : 2} ], "loss" : "cross_entropy"})

/* It has three classes, and leaves out the last. */
#define IGNORING_CLASSIFIER \
    JSON({"input" : [5], "layers" : [ {"type" : "dense", "units" : 12}, {"type" : "tanh"}, {"type" : "dense", "units" : 3, "name" : "scores"}, \
          {"type" : "labels", "name" : "y"}, {"type" : "cross_entropy", "ignore" : 2, "from" : [ "scores", "y" ]} ]})

/* With a layer that passes its input on, and whose backward pass fails on demand. It has code for the CPU only. */
#define FRAGILE_CLASSIFIER \
    JSON({"input" : [5], "layers" : [ {"type" : "dense", "units" : 4}, {"type" : "fragile"}, {"type" : "dense", "units" : 3} ], "loss" : "cross_entropy"})

/* y = w * x, from w = 0. */
#define ONE_WEIGHT \
    JSON({"input" : [1], "layers" : [ {"type" : "dense", "units" : 1, "bias" : false, "init" : "constant"} ], "loss" : "mse"})

static inline wick_buffer rows_of(wick_buffer array, int64_t first, int64_t count) {
    array.data = (const char *)array.data +
                 first * (size_of(array.shape) / array.shape.dims[0]) * (int64_t)wick_type_size(array.type);
    array.shape.dims[0] = count;
    return array;
}

static inline wick_status fit_steps(wick_model *model, const wick_data *data, int64_t steps, int64_t samples) {
    wick_fit_options options = {0};
    options.steps = steps;
    options.batch = samples;
    return wick_fit(model, data, &options);
}

static inline bool same_weights(wick_model *a, wick_model *b) { return same_and_free(all_weights(a), all_weights(b)); }

static inline double weight_distance(wick_model *got, wick_model *wanted) {
    numbers a = all_weights(got), b = all_weights(wanted);
    double distance = relative_error(a.at, b.at, a.count, 0);
    free(a.at);
    free(b.at);
    return distance;
}
