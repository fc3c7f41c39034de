/* What layers that work along an axis of the sample have in common. */
#pragma once

#include "layers/layers.h"

#define AXIS_FIELD(config, member, otherwise) \
    { FIELD(config, member, FIELD_INTEGER), -WICK_MAX_RANK, WICK_MAX_RANK, .fallback = (otherwise) }

/* A negative place counts from the end. */
static inline int64_t from_start(int64_t place, int64_t length) { return place < 0 ? place + length : place; }
wick_status check_axis(const wick_shape *shape, int64_t axis);

/* For an op that gives an axis the length `to`. */
axis_form axis_form_of(const wick_shape *shape, int64_t axis, int64_t to);
/* Repeats x along each axis in which its shape has a length of 1, or none at all, and `to` another. */
value_id broadcast(program *p, value_id x, const wick_shape *shape, const wick_shape *to);

/* The sum or the maximum of each row. */
value_id reduce_rows(program *p, value_id x, along_kind kind);
value_id log_softmax_rows(program *p, value_id x);
