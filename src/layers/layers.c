#include "layers/layers.h"

#define X(name) &name##_layer,
const layer_type *const layer_types[] = {LAYERS(X)};
#undef X

#define X(name) #name,
const char *const layer_names[] = {LAYERS(X) NULL};
#undef X
