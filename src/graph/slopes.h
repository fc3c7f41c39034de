/* The gradients of OP_MAP's operands. Slopes have gradients too, so that a derivative can be trained through. */
#pragma once

#include "core/program.h"

/* Each returns 0 where the gradient is 0 throughout. */
value_id first_operand_gradient(program *p, const op *o, value_id gradient);
value_id second_operand_gradient(program *p, const op *o, value_id gradient);
