#include "custom/formula_ops.h"

#include "graph/backward.h"

typedef struct {
    program *program;
    const term_table *terms;
    value_id values[MAX_TERMS];
} emitter;

/* The term that multiplies some `a` by a factor. Activations' slopes do the usual factors' own work on the way. */
static term times(const term_table *t, term_id a, term_id factor) {
    const term *own = &t->items[factor];
    term_id from_one = term_under_affine(t, factor, -1, 1);
    const term *subtracted = &t->items[from_one];
    if (term_is_constant(t, factor)) return (term){FN_AFFINE, a, .scalar = {own->scalar[0]}};
    if (term_is_comparison(t, factor)) return (term){own->f, a, own->b, {own->scalar[0], own->scalar[1]}};
    if (own->f == FN_SIGMOID) return own->a == a ? (term){FN_SWISH, a} : (term){FN_SOFTPLUS_SLOPE, a, own->a};
    if (subtracted->f == FN_MULTIPLY && subtracted->a == subtracted->b) /* a * (1 - u^2) */
        return (term){FN_TANH_SLOPE, a, subtracted->a};
    if (own->f == FN_MULTIPLY && term_under_affine(t, own->b, -1, 1) == own->a) /* a * (u * (1 - u)) */
        return (term){FN_SIGMOID_SLOPE, a, own->a};
    const term *left = &t->items[a];
    if (left->f == FN_MULTIPLY && (left->a == from_one || left->b == from_one)) /* (b * u) * (1 - u) */
        return (term){FN_SIGMOID_SLOPE, left->a == from_one ? left->b : left->a, from_one};
    return (term){FN_MULTIPLY, a, factor};
}

static term shortest_form(const term_table *t, term own) {
    if (own.f != FN_MULTIPLY) return own;
    term fused = times(t, own.a, own.b);
    return fused.f != FN_MULTIPLY ? fused : times(t, own.b, own.a);
}

/* With a second operand, program_reshape does not copy the op and so lead the value past its given slope. */
static value_id detached(program *p, value_id x) {
    value_id same = program_map(p, FN_DETACH, x, x);
    return value_of(p, x)->type_is_fixed ? program_keep_exact(p, same) : same;
}

static value_id emit(emitter *e, term_id id);

/* Within a formula nothing is rounded to 16 bits, just as within a function of wick's own. */
static value_id emit_exact(emitter *e, term_id id) {
    return id < FIRST_FREE_TERM ? e->values[id] : program_keep_exact(e->program, emit(e, id));
}

static value_id emit(emitter *e, term_id id) {
    program *p = e->program;
    if (id < FIRST_FREE_TERM || e->values[id]) return e->values[id];
    term own = shortest_form(e->terms, e->terms->items[id]);
    /* A clamp makes a constant in a fraction of the time that a draw takes, and hands NaN on. */
    if (term_is_constant(e->terms, id))
        return e->values[id] =
                   program_map_with(p, FN_CLAMP, detached(p, e->values[TERM_X]), 0, own.scalar[0], own.scalar[0]);
    value_id a = emit_exact(e, own.a), b = emit_exact(e, own.b);
    return e->values[id] = program_map_with(p, own.f, a, b, own.scalar[0], own.scalar[1]);
}

value_id formula_emit(program *p, const formula *f, value_id x, value_id y, bool uses_slope) {
    /* A high frequency would magnify the rounding of an angle. */
    for (term_id id = FIRST_FREE_TERM; id < f->terms.count; id++)
        if (f->terms.items[id].f == FN_SINE) program_keep_exact(p, x);
    emitter attached = {p, &f->terms, {[TERM_X] = x, [TERM_Y] = y}};
    if (!f->slope || !uses_slope) return emit(&attached, f->value);
    /* remove_repeats takes the copy of x away again, and whatever the two formulas have in common. */
    value_id result = emit(&(emitter){p, &f->terms, {[TERM_X] = detached(p, x), [TERM_Y] = y}}, f->value);
    term back = times(&f->terms, TERM_NONE, f->slope);
    value_id factor = back.b == f->slope ? emit(&attached, back.b) : emit_exact(&attached, back.b);
    backward_give_slope(p, result, x, back.f, factor, back.scalar);
    return result;
}
