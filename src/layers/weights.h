/* What layers with a weight and an optional bias have in common. */
#pragma once

#include "layers/layers.h"

typedef struct {
    bool bias, frozen;
    wick_init init, bias_init;
} weights_config;

/* For a config whose member `weights` is a weights_config. */
#define WEIGHTS_FIELDS(config)                                                 \
    {"bias", FIELD_FLAG, offsetof(config, weights.bias), .fallback = 1},       \
        {"frozen", FIELD_FLAG, .offset = offsetof(config, weights.frozen)},    \
        {"init", FIELD_INIT, .offset = offsetof(config, weights.init)}, {      \
        "bias_init", FIELD_INIT, .offset = offsetof(config, weights.bias_init) \
    }

/* From public options with the usual members. */
#define WEIGHTS_FROM(options) \
    { !(options).no_bias, (options).frozen, (options).init, (options).bias_init }

/* Declares "weight" and, if the layer has one, a "bias" of `outputs` values. Returns their number. */
int declare_weights(const weights_config *config, wick_shape shape, int64_t outputs, int64_t fan_in, int64_t fan_out,
                    parameter *parameters);
