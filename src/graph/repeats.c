#include "graph/repeats.h"

#include <stdlib.h>
#include <string.h>

/* Keeps the search linear, and a result from being kept for long. */
enum { RECENT_OPS = 256 };

static bool may_be_dropped(const program *p, const op *o) {
    return (o->kind == OP_MAP || o->kind == OP_RANDOM || o->kind == OP_ALONG_COLUMNS || o->kind == OP_ALONG_ROWS) &&
           value_of(p, o->out[0])->space == SPACE_ARENA;
}

static bool can_stand_for(const program *p, value_id earlier, value_id later) {
    const value *a = value_of(p, earlier), *b = value_of(p, later);
    return a->space == SPACE_ARENA && a->rows == b->rows && a->cols == b->cols && a->type_is_fixed == b->type_is_fixed;
}

static bool does_the_same(const op *a, const op *b) {
    return a->kind == b->kind && a->variant == b->variant && a->index == b->index && a->in[0] == b->in[0] &&
           a->in[1] == b->in[1] && a->scalar[0] == b->scalar[0] && a->scalar[1] == b->scalar[1] &&
           !memcmp(&a->axis, &b->axis, sizeof a->axis);
}

static value_id earlier_result(const program *p, const op *o) {
    if (o->kind == OP_MAP && o->variant == FN_DETACH && can_stand_for(p, o->in[0], o->out[0])) return o->in[0];
    for (int64_t back = 1; back <= smaller(RECENT_OPS, o - p->ops.items); back++)
        if (does_the_same(o - back, o) && can_stand_for(p, o[-back].out[0], o->out[0])) return o[-back].out[0];
    return 0;
}

void remove_repeats(program *p) {
    value_id *stand_ins = calloc((size_t)p->values.count, sizeof *stand_ins);
    p->failed |= !stand_ins;
    if (!stand_ins) return;
    FOR_EACH (o, p->ops) {
        for (int i = 0; i < OP_INPUTS; i++)
            if (stand_ins[o->in[i]]) o->in[i] = stand_ins[o->in[i]];
        value_id earlier = !p->failed && may_be_dropped(p, o) ? earlier_result(p, o) : 0;
        if (!earlier) continue;
        stand_ins[o->out[0]] = earlier;
        o->kind = OP_NONE;
    }
    free(stand_ins);
}
