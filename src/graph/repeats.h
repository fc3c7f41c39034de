#pragma once

#include "core/program.h"

/* Removes row ops that repeat a recent one, as nested derivatives do all the time, and copies that only stopped a
 * gradient. No backward walk may follow. */
void remove_repeats(program *p);
