/* Turns a formula's terms into ops. */
#pragma once

#include "core/program.h"
#include "custom/terms.h"

typedef struct {
    term_table terms;
    term_id value, slope; /* the second is TERM_NONE if it is to follow from the ops */
} formula;

/* y is 0 for a formula of x alone. Without `uses_slope`, gradients follow from the ops in any case. */
value_id formula_emit(program *p, const formula *f, value_id x, value_id y, bool uses_slope);
