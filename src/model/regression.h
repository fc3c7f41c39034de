/* Losses whose two inputs are a prediction and a target in the same units. */
#pragma once

#include "graph/graph.h"

bool is_regression_loss(const node *n);
