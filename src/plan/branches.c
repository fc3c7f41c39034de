/* Puts independent branches of row ops in step. A chain takes neighbouring maps, or neighbouring products that do not
 * need each other, in little more than the time of one. */
#include "plan/passes.h"

/* A plain network has few maps of its own, and other passes count on its order. */
enum { FEWEST_MAPS = 16, LOOKAHEAD = 2 * MAX_CHAIN_OPS };

int first_of_step(const program *p, int first, const op *o) {
    const op *leader = &p->ops.items[first];
    bool joins = o->kind == OP_PRODUCT && leader->kind == OP_PRODUCT;
    for (int i = 0; i < OP_INPUTS; i++) joins &= value_of(p, value_root(p, o->in[i]))->producer < first;
    return joins || (o->kind == OP_MAP && leader->kind == OP_MAP &&
                     value_of(p, o->out[0])->cols == value_of(p, leader->out[0])->cols)
               ? first
               : (int)(o - p->ops.items);
}

/* Its results are written once, so only its operands hold it in place. */
static bool can_move(const program *p, const op *o) {
    bool is_free = op_is_row_wise(o) && !uses_library(o);
    for (int i = 0; i < OP_OUTPUTS; i++) is_free &= value_of(p, o->out[i])->space <= SPACE_TAPE;
    return is_free;
}

static bool is_ready(const program *p, const op *o, int place) {
    for (int i = 0; i < OP_INPUTS; i++)
        if (value_of(p, value_root(p, o->in[i]))->producer >= place) return false;
    return true;
}

/* The best op for a place: one that joins the step before, or else one that joins its chain. */
static int choose_next(const program *p, int first, int place, int end) {
    const op *ops = p->ops.items;
    int same_rows = -1;
    for (int index = place; index < smaller(end, place + LOOKAHEAD); index++) {
        if (!is_ready(p, &ops[index], place) || op_rows(p, &ops[index]) != op_rows(p, &ops[first])) continue;
        if (first_of_step(p, first, &ops[index]) == first) return index;
        if (same_rows < 0) same_rows = index;
    }
    return same_rows < 0 ? place : same_rows;
}

static void move_up(program *p, int from, int to) {
    op moved = p->ops.items[from];
    for (int index = from; index >= to; index--) {
        op *o = &p->ops.items[index];
        *o = index > to ? o[-1] : moved;
        for (int i = 0; i < OP_OUTPUTS && from > to; i++)
            if (o->out[i]) value_of(p, o->out[i])->producer = index;
    }
}

void align_branches(program *p) {
    for (int start = 0, end; start < p->ops.count; start = end + 1) {
        int maps = 0, products = 0;
        for (end = start; end < p->ops.count && can_move(p, &p->ops.items[end]); end++) {
            maps += p->ops.items[end].kind == OP_MAP;
            products += p->ops.items[end].kind == OP_PRODUCT;
        }
        for (int place = start + 1, first = start; maps >= FEWEST_MAPS && products && place < end; place++) {
            move_up(p, choose_next(p, first, place, end), place);
            first = first_of_step(p, first, &p->ops.items[place]);
        }
    }
    program_index(p);
}
