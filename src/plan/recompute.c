/* For a model that saves memory: cheap results of the forward pass are not kept, but computed again on the way back,
 * from values that the backward pass needs anyway. */
#include "plan/passes.h"

#include <stdlib.h>

/* A norm, a product and its function may all be repeated in a row. A product is worth it if it widens this much. */
enum { MAX_DEPTH = 3, WIDENING = 4 };

typedef struct {
    int depth;      /* the ops in a row that give it again; 0: it is kept, or is lost */
    value_id again; /* once they are emitted */
} repetition;

typedef struct {
    program *program;
    const op *old;
    repetition *of;
    int turn; /* the last op of the forward pass */
} recomputer;

static bool is_cheap(const program *p, const op *o) {
    if (o->kind == OP_PRODUCT) return value_of(p, o->out[0])->cols >= WIDENING * value_of(p, o->in[0])->cols;
    return o->kind == OP_MAP || o->kind == OP_DROPOUT || o->kind == OP_ROW_NORM || o->kind == OP_NORMALIZE;
}

/* An op that joins two branches only takes kept ones, or else a residual stream would come back all at once. */
static int depth_of(const recomputer *r, const op *o) {
    const program *p = r->program;
    int depth = 0, branches = 0;
    if (!is_cheap(p, o)) return 0;
    for (int i = 0; i < OP_OUTPUTS; i++)
        if (value_of(p, o->out[i])->space != SPACE_ARENA) return 0;
    for (int i = 0; i < OP_INPUTS; i++) {
        value_id x = value_root(p, o->in[i]);
        const value *v = value_of(p, x);
        if (!x || v->space == SPACE_WEIGHTS || v->space == SPACE_PACKED) continue;
        if (v->space != SPACE_ARENA || (!r->of[x].depth && v->last_reader <= r->turn)) return 0;
        depth = (int)larger(depth, r->of[x].depth);
        branches += value_of(p, o->in[i])->rows == value_of(p, o->out[0])->rows;
    }
    return depth >= MAX_DEPTH || (depth && branches > 1) ? 0 : depth + 1;
}

/* NOLINTNEXTLINE(misc-no-recursion): it ends at MAX_DEPTH. */
static value_id once_more(recomputer *r, value_id x) {
    program *p = r->program;
    value_id base = value_of(p, x)->base;
    if (!r->of[base ? base : x].depth) return x;
    if (r->of[x].again) return r->of[x].again;
    if (base) {
        value view = *value_of(p, x);
        view.base = once_more(r, base);
        return r->of[x].again = program_copy_value(p, view);
    }
    op repeated = r->old[value_of(p, x)->producer];
    for (int i = 0; i < OP_INPUTS; i++) repeated.in[i] = once_more(r, repeated.in[i]);
    for (value_id *out = repeated.out; out < repeated.out + OP_OUTPUTS; out++) {
        value_id first = *out;
        if (first) *out = r->of[first].again = program_copy_value(p, *value_of(p, first));
    }
    program_emit(p, repeated);
    return r->of[x].again;
}

void recompute_cheap_values(program *p) {
    recomputer r = {p, .of = calloc((size_t)p->values.count, sizeof *r.of)};
    p->failed |= !r.of;
    if (!r.of) return;
    FOR_EACH (o, p->ops)
        if (op_is_loss(o) && o->out[1]) r.turn = (int)(o - p->ops.items);
    for (const op *o = p->ops.items; o < p->ops.items + r.turn; o++)
        for (int i = 0, depth = depth_of(&r, o); i < OP_OUTPUTS; i++)
            if (o->out[i]) r.of[o->out[i]].depth = depth;
    op_list old = rewrite_begin(p);
    r.old = old.items;
    for (int index = 0; index < old.count; index++) {
        op o = old.items[index];
        for (int i = 0; index > r.turn && o.kind != OP_TALLY && i < OP_INPUTS; i++) o.in[i] = once_more(&r, o.in[i]);
        program_emit(p, o);
    }
    rewrite_end(p, &old);
    free(r.of);
    remove_dead_ops(p);
    FOR_EACH (o, p->ops)
        if (o->kind == OP_PRODUCT && !value_of(p, o->out[1])->readers && value_of(p, o->out[1])->space == SPACE_ARENA)
            o->out[1] = 0;
    program_index(p);
}
