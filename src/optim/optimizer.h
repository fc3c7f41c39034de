/* Optimizers' settings: defaults, checks and JSON. Their rules are in kernels/formulas/updates.h. */
#pragma once

#include "core/controls.h"

#include <jansson.h>

wick_status optimizer_check(const wick_optimizer *settings);
optimizer_controls optimizer_controls_for(const wick_optimizer *settings);

/* Reads "optimizer" and its numbers from an object that may also have `other_keys` (up to 7, then NULL). */
wick_status optimizer_from_json(json_t *object, const char *const *other_keys, wick_optimizer *settings);
/* Adds them to an object; false without memory. */
bool optimizer_to_json(const wick_optimizer *settings, json_t *object);
