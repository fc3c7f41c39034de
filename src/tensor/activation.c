#include "tensor/activation.h"

#include "graph/backward.h"

#include <inttypes.h>

static const struct {
    const layer_type *layer;
    const char *key; /* of the field that takes the parameter, or that chooses the second form */
} functions[] = {[WICK_RELU] = {&relu_layer},
                 [WICK_LEAKY_RELU] = {&leaky_relu_layer, "slope"},
                 [WICK_SIGMOID] = {&sigmoid_layer},
                 [WICK_TANH] = {&tanh_layer},
                 [WICK_SWISH] = {&swish_layer},
                 [WICK_GELU] = {&gelu_layer},
                 [WICK_GELU_TANH] = {&gelu_layer, "approximate"},
                 [WICK_SOFTPLUS] = {&softplus_layer},
                 [WICK_ELU] = {&elu_layer, "alpha"},
                 [WICK_SINE] = {&sine_layer, "frequency"}};

wick_status emit_activation(builder *b, value_id x, value_id *result) {
    const call_settings *given = &b->call->settings;
    int64_t function = given->whole[0];
    if (function < 0 || function >= COUNT_OF(functions)) return REFUSE("%" PRId64 " is no wick_function", function);
    *result = x;
    if (function == WICK_IDENTITY) return WICK_OK;
    lone_layer l;
    wick_shape shape = WICK_SHAPE(value_of(b->program, x)->rows, value_of(b->program, x)->cols);
    TRY(layer_begin(&l, functions[function].layer, SETTINGS({functions[function].key, {1}, given->real[0]}), &shape, 1,
                    1));
    *result = layer_emit(b, &l, &x, NULL);
    return WICK_OK;
}

wick_status emit_activation_gradient(builder *b, value_id x, value_id gradient, value_id *result) {
    value_id y;
    backward_walk walk;
    TRY(emit_activation(b, x, &y));
    TRY(backward_begin(&walk, b->program));
    backward_want(&walk, x);
    backward_add(&walk, y, gradient);
    backward_run(&walk);
    *result = walk.of[x].sum;
    backward_end(&walk);
    return WICK_OK;
}
