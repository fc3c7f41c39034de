/* The arguments of the kernels that take a single row op from memory to memory. */
#pragma once

#include "kernels/cuda/arguments.h"
#include "plan/row_pass.h"

typedef struct {
    run_args run;
    place in, other, out;
    place weight, bias, statistics; /* of a norm; for OP_QUANTIZE, the last has the scales */
    int32_t rows, cols;             /* of the operand, but for OP_MAP and OP_ALONG_ROWS of the result */
    int32_t variant, shift;         /* 2 to the power of the second is the threads that share a row */
    scalar_pair scalar;
    axis_form axis;
} row_pass_args;
