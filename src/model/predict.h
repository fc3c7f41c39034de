/* Running a model over any number of samples. */
#pragma once

#include "model/model.h"

/* Runs a call's request on all of its samples. The bindings are used up. */
wick_status run_in_pieces(wick_model *model, call *c);

/* Gets `size` values of each node, one node after another. They are those of whole samples. */
typedef void (*value_visitor)(const double *values, int64_t size, void *user);

/* Shows the host, piece by piece, what nodes of one shape hold in eval mode for a data set with arrays. */
wick_status visit_values(wick_model *model, const wick_data *data, const int *nodes, int count, value_visitor visit,
                         void *user);
