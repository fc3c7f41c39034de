#include "layers/axes.h"

#include <inttypes.h>

wick_status check_axis(const wick_shape *shape, int64_t axis) {
    if (axis >= -shape->rank && axis < shape->rank) return WICK_OK;
    return REFUSE("%s has no axis %" PRId64, SHAPE_TEXT(*shape), axis);
}

axis_form axis_form_of(const wick_shape *shape, int64_t axis, int64_t to) {
    axis = from_start(axis, shape->rank);
    int64_t inner = axis == shape->rank - 1 ? 0 : shape_size_from(shape, axis + 1) / shape_last(shape);
    return (axis_form){(int32_t)shape->dims[axis], (int32_t)to, (int32_t)inner};
}

value_id broadcast(program *p, value_id x, const wick_shape *shape, const wick_shape *to) {
    wick_shape grown = shape_of_rank(shape, to->rank);
    for (int axis = 0; axis < to->rank; axis++) {
        if (grown.dims[axis] == to->dims[axis]) continue;
        x = program_along(p, x, ALONG_REPEAT, axis_form_of(&grown, axis, to->dims[axis]));
        grown.dims[axis] = to->dims[axis];
    }
    return x;
}

value_id reduce_rows(program *p, value_id x, along_kind kind) {
    return program_keep_exact(p, program_along(p, x, kind, (axis_form){(int32_t)value_of(p, x)->cols, 1}));
}

static value_id less_column(program *p, value_id x, value_id column) {
    value_id repeated = program_along(p, column, ALONG_REPEAT, (axis_form){1, (int32_t)value_of(p, x)->cols});
    return program_map(p, FN_SUBTRACT, x, program_keep_exact(p, repeated));
}

/* The peak cancels, so it needs no gradient. */
value_id log_softmax_rows(program *p, value_id x) {
    value_id peak = program_keep_exact(p, program_map(p, FN_DETACH, reduce_rows(p, x, ALONG_MAX), 0));
    value_id lowered = less_column(p, x, peak), total = reduce_rows(p, program_map(p, FN_EXP, lowered, 0), ALONG_SUM);
    return less_column(p, lowered, program_map(p, FN_LOG, total, 0));
}
