/* Finds a chain that is one row norm with its usual neighbours. Such a chain is bound by its instructions, and a kernel
 * that keeps a row in registers by memory. */
#include "plan/passes.h"

/* Takes the next op if it is of this kind and reads the flow, which then is its result. */
static const op *take(const op **next, const op *end, value_id *flow, op_kind kind) {
    const op *o = *next;
    if (o == end || o->kind != kind || (kind == OP_MAP && o->variant != FN_ADD) || (*flow && o->in[0] != *flow))
        return NULL;
    *flow = o->out[0];
    return (*next)++;
}

static bool is_plain(const program *p, value_id x, int64_t rows, const target *t) {
    return !x || (value_of(p, x)->type == t->narrow && value_of(p, x)->rows == rows && !value_of(p, x)->watched);
}

bool find_norm_pass(const plan *pl, const launch *l, const target *t, norm_pass *pass) {
    const program *p = &pl->program;
    const op *next = launch_op(pl, l), *end = next + l->op_count;
    int64_t rows = op_rows(p, next), cols = value_of(p, next->in[0])->cols;
    value_id flow = 0;
    *pass = (norm_pass){0};
    if (l->kind != LAUNCH_CHAIN || !t->fuse || !target_is_gpu(t) || t->narrow == WICK_FLOAT64 || cols % 8 ||
        cols > NORM_PASS_COLS)
        return false;
    pass->norm = take(&next, end, &flow, OP_ROW_NORM_SLOPE);
    if (!pass->norm && value_of(p, next->in[1])->space == SPACE_WEIGHTS) pass->bias = take(&next, end, &flow, OP_MAP);
    pass->dropout = take(&next, end, &flow, OP_DROPOUT);
    if (!pass->norm) pass->sum = take(&next, end, &flow, OP_MAP);
    if (!pass->norm) pass->norm = take(&next, end, &flow, OP_ROW_NORM);
    if (!pass->norm || next != end || (pass->bias && value_of(p, pass->bias->in[1])->rows > 1)) return false;
    FOR_OPS (o, pl, l) {
        if (o + 1 < pass->norm && !is_read_only_by(p, o->out[0], o + 1)) return false;
        if (!is_plain(p, o->in[0], rows, t) || !is_plain(p, o->out[0], rows, t) ||
            !is_plain(p, o->in[SLOPE_ADDEND], rows, t))
            return false;
        if (o != pass->bias &&
            (!is_plain(p, o->in[1], rows, t) || (o->in[1] && value_of(p, o->in[1])->producer >= l->first_op)))
            return false;
    }
    return true;
}
