/* Reads a formula such as "x > 0 ? x : exp(x) - 1". */
#pragma once

#include "custom/terms.h"

/* Adds its terms to a table, which starts zeroed. It may use y only if it `has_target`. */
wick_status formula_parse(const char *text, bool has_target, term_table *table, term_id *result);
