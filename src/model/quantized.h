/* Inference in int8. Each row of a dense layer's input, and each of its units' weights, has a scale of its own. */
#pragma once

#include "model/model.h"

/* Turns the dense layers' products in a program into ones of int8. */
void quantize_products(const wick_model *model, program *p);
int64_t quantized_bytes(const wick_model *model);
/* Makes the weights' int8 form, unless it is up to date. */
wick_status quantized_refresh(wick_model *model);
