/* A wick_function as ops, forwards and backwards. A call has it in its first whole and first real setting. */
#pragma once

#include "tensor/builder.h"

static inline call_settings function_settings(wick_function function, double parameter) {
    return (call_settings){{function}, {parameter}};
}

wick_status emit_activation(builder *b, value_id x, value_id *result);
/* The gradient of x from that of the function's result. */
wick_status emit_activation_gradient(builder *b, value_id x, value_id gradient, value_id *result);
