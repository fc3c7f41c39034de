#include "plan/row_pass.h"

/* For each multiprocessor. Below that, a launch takes as long as its first load. */
enum { LARGE_VALUES = 4096 };

static bool is_plain(const program *p, value_id x, const target *t) {
    const value *v = value_of(p, x);
    return !x || (v->type == t->narrow && v->cols % ROW_ALIGNMENT == 0 && !v->watched);
}

static bool reduces(const op *o) {
    return (o->kind == OP_ALONG_ROWS || o->kind == OP_ALONG_COLUMNS) && o->variant >= ALONG_SUM;
}

bool can_be_row_pass(const program *p, const op *o, const target *t) {
    value_id x = o->in[o->kind == OP_ALONG_ROWS];
    const value *in = value_of(p, x);
    if (!t->fuse || !target_is_gpu(t) || !is_plain(p, x, t)) return false;
    if (o->kind == OP_MAP) return is_plain(p, o->in[1], t) && is_plain(p, o->out[0], t);
    if (o->kind == OP_HEAD_DOTS) /* a warp holds a head */
        return is_plain(p, o->in[1], t) && o->index % 8 == 0 && o->index * wick_type_size(t->narrow) <= 32 * 16;
    if (in->rows * in->cols < (int64_t)LARGE_VALUES * t->processors) return false;
    if (o->kind == OP_ALONG_ROWS) return reduces(o);
    if (value_row_bytes(in) > MAX_PASS_ROW_BYTES) return false;
    return reduces(o) || ((o->kind == OP_SOFTMAX || o->kind == OP_ROW_NORM) && is_plain(p, o->out[0], t));
}

bool prefers_own_launch(const program *p, const op *o, const target *t) {
    return reduces(o) && can_be_row_pass(p, o, t);
}
