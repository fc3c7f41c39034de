#include "custom/terms.h"

#define WICK_REAL double
#include "kernels/formulas/elementwise.h"

#include <float.h>

/* A higher power goes through a logarithm. */
enum { MAX_MULTIPLIED_POWER = 64 };

static term_id note_mistake(term_table *t, const char *mistake) {
    if (!t->mistake) t->mistake = mistake;
    return TERM_X;
}

static double number_of(const term_table *t, term_id id) { return t->items[id].scalar[0]; }

static bool is_number(const term_table *t, term_id id, double number) {
    return term_is_constant(t, id) && number_of(t, id) == number;
}

static bool is_same(const term *x, const term *y) {
    return x->f == y->f && x->a == y->a && x->b == y->b && x->scalar[0] == y->scalar[0] && x->scalar[1] == y->scalar[1];
}

static term_id add_term(term_table *t, term new) {
    if (term_is_constant(t, new.a) && (!new.b || term_is_constant(t, new.b)))
        return term_constant(
            t, apply_function(new.f, number_of(t, new.a), number_of(t, new.b), new.scalar[0], new.scalar[1]));
    bool may_be_open = new.f == FN_CLAMP || new.f == FN_CLAMP_SLOPE;
    if (!may_be_open && !(fabs(new.scalar[0]) <= FLT_MAX && fabs(new.scalar[1]) <= FLT_MAX))
        return note_mistake(t, "a constant is not finite in float32");
    if (!t->count) t->count = FIRST_FREE_TERM;
    for (term_id id = FIRST_FREE_TERM; id < t->count; id++)
        if (is_same(&t->items[id], &new)) return id;
    if (t->count == MAX_TERMS) return note_mistake(t, "there are too many terms");
    t->items[t->count] = new;
    return t->count++;
}

term_id term_under(const term_table *t, term_id id, function f) { return t->items[id].f == f ? t->items[id].a : 0; }

term_id term_under_affine(const term_table *t, term_id id, double scale, double shift) {
    const double *scalar = t->items[id].scalar;
    return scalar[0] == scale && scalar[1] == shift ? term_under(t, id, FN_AFFINE) : TERM_NONE;
}

bool term_is_comparison(const term_table *t, term_id id) {
    return is_number(t, term_under(t, id, FN_RELU_SLOPE), 1) || is_number(t, term_under(t, id, FN_CLAMP_SLOPE), 1);
}

term_id term_constant(term_table *t, double number) { return add_term(t, (term){.scalar = {number}}); }

term_id term_affine(term_table *t, term_id a, double scale, double shift) {
    const term *inner = &t->items[a];
    if (inner->f == FN_AFFINE)
        return term_affine(t, inner->a, scale * inner->scalar[0], scale * inner->scalar[1] + shift);
    return scale == 1 && shift == 0 ? a : add_term(t, (term){FN_AFFINE, a, .scalar = {scale, shift}});
}

static term_id with_constant(term_table *t, function f, term_id a, double number) {
    switch (f) {
    case FN_ADD: return term_affine(t, a, 1, number);
    case FN_SUBTRACT: return term_affine(t, a, 1, -number);
    case FN_MULTIPLY: return term_affine(t, a, number, 0);
    case FN_DIVIDE: return term_affine(t, a, 1 / number, 0);
    case FN_MIN: return add_term(t, (term){FN_CLAMP, a, .scalar = {-INFINITY, number}});
    default: return add_term(t, number == 0 ? (term){FN_RELU, a} : (term){FN_CLAMP, a, .scalar = {number, INFINITY}});
    }
}

/* The u of 1 + exp(u), which would overflow where a sigmoid or a softplus does not. */
static term_id exponent_beside_one(const term_table *t, term_id id) {
    return term_under(t, term_under_affine(t, id, 1, 1), FN_EXP);
}

term_id term_apply(term_table *t, function f, term_id a, term_id b) {
    bool commutes = f == FN_ADD || f == FN_MULTIPLY || f == FN_MIN || f == FN_MAX;
    if (term_is_constant(t, b)) return with_constant(t, f, a, number_of(t, b));
    if (term_is_constant(t, a) && commutes) return with_constant(t, f, b, number_of(t, a));
    if (term_is_constant(t, a) && f == FN_SUBTRACT) return term_affine(t, b, -1, number_of(t, a));
    if (f == FN_LOG && exponent_beside_one(t, a)) return term_apply(t, FN_SOFTPLUS, exponent_beside_one(t, a), 0);
    if (f == FN_DIVIDE && exponent_beside_one(t, b))
        return term_apply(t, FN_MULTIPLY, a,
                          term_apply(t, FN_SIGMOID, term_affine(t, exponent_beside_one(t, b), -1, 0), 0));
    return add_term(t, commutes && a > b ? (term){f, b, a} : (term){f, a, b});
}

term_id term_sine(term_table *t, term_id angle) {
    double frequency = t->items[angle].scalar[0];
    term_id scaled = term_under_affine(t, angle, frequency, 0);
    return add_term(t, (term){FN_SINE, scaled ? scaled : angle, .scalar = {(scaled ? frequency : 1) / M_PI}});
}

static term_id whole_power(term_table *t, term_id base, int exponent) {
    if (exponent < 0) return term_apply(t, FN_DIVIDE, term_constant(t, 1), whole_power(t, base, -exponent));
    if (exponent < 2) return exponent ? base : term_constant(t, 1);
    term_id half = whole_power(t, base, exponent / 2), square = term_apply(t, FN_MULTIPLY, half, half);
    return exponent % 2 ? term_apply(t, FN_MULTIPLY, square, base) : square;
}

term_id term_power(term_table *t, term_id base, term_id exponent) {
    double number = number_of(t, exponent);
    if (is_number(t, exponent, 0.5)) return term_apply(t, FN_SQRT, base, 0);
    if (is_number(t, exponent, floor(number)) && fabs(number) <= MAX_MULTIPLIED_POWER)
        return whole_power(t, base, (int)number);
    return term_apply(t, FN_EXP, term_apply(t, FN_MULTIPLY, exponent, term_apply(t, FN_LOG, base, 0)), 0);
}

/* A slope of a ReLU, or of a clamp, passes a value on one side of 0 and gives 0 on the other. */
static term_id gate(term_table *t, term_id passed, term_id difference, bool where_positive) {
    if (is_number(t, passed, 0)) return passed;
    return add_term(t, where_positive ? (term){FN_RELU_SLOPE, passed, difference}
                                      : (term){FN_CLAMP_SLOPE, passed, difference, {-INFINITY, 0}});
}

term_id term_compare(term_table *t, term_id a, term_id b, bool is_greater) {
    return gate(t, term_constant(t, 1), term_apply(t, FN_SUBTRACT, a, b), is_greater);
}

term_id term_choose(term_table *t, term_id condition, term_id chosen, term_id otherwise) {
    if (!term_is_comparison(t, condition)) return note_mistake(t, "a '?' needs a comparison of a variable before it");
    if (term_is_constant(t, chosen) && term_is_constant(t, otherwise))
        return term_affine(t, condition, number_of(t, chosen) - number_of(t, otherwise), number_of(t, otherwise));
    term test = t->items[condition];
    term_id first = gate(t, chosen, test.b, test.f == FN_RELU_SLOPE);
    return term_apply(t, FN_ADD, first, gate(t, otherwise, test.b, test.f != FN_RELU_SLOPE));
}
