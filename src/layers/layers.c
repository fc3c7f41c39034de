#include "layers/layers.h"

#define X(name) &name##_layer,
const layer_type *const layer_types[] = {LAYERS(X)};
#undef X

#define X(name) #name,
const char *const layer_names[] = {LAYERS(X) NULL};
#undef X

wick_status check_sequence(const wick_shape *shape) {
    if (shape->rank == 2 && shape->dims[1] != WICK_VARIABLE) return WICK_OK;
    return REFUSE("its input is %s, but must be [length, width] with a fixed width", SHAPE_TEXT(*shape));
}

wick_status check_fixed_width(const wick_shape *shape) {
    if (shape_last(shape) != WICK_VARIABLE) return WICK_OK;
    return REFUSE("the last dimension of its input, %s, must be fixed", SHAPE_TEXT(*shape));
}
