#include "layers/weights.h"

#include <math.h>

int declare_weights(const weights_config *config, wick_shape shape, int64_t outputs, int64_t fan_in, int64_t fan_out,
                    parameter *parameters) {
    double bound = 1 / sqrt((double)fan_in);
    wick_init usual = wick_init_uniform(-bound, bound);
    parameter common = {.fan_in = fan_in, .fan_out = fan_out, .trainable = !config->frozen};
    parameters[0] = parameters[1] = common;
    parameters[0].role = "weight";
    parameters[0].shape = shape;
    parameters[0].init = config->init.kind ? config->init : usual;
    parameters[0].packed = true;
    parameters[1].role = "bias";
    parameters[1].shape = WICK_SHAPE(outputs);
    parameters[1].init = config->bias_init.kind ? config->bias_init : usual;
    return config->bias ? 2 : 1;
}
