/* A user's formulas as a table of terms, each one of OP_MAP's functions. Every term is an op to run, so equal terms are
 * kept once, and constants are folded into their readers. */
#pragma once

#include "core/error.h"
#include "core/functions.h"

enum { MAX_TERMS = 200 };

typedef enum { TERM_NONE, TERM_X, TERM_Y, FIRST_FREE_TERM } fixed_term;

typedef int term_id;

/* One from FIRST_FREE_TERM on that has no operand is the constant scalar[0]. */
typedef struct {
    function f;
    term_id a, b;
    double scalar[2];
} term;

/* Building never fails on the spot: it notes the first mistake, and hands out TERM_X. */
typedef struct {
    term items[MAX_TERMS];
    int count;
    const char *mistake;
} term_table;

static inline bool term_is_constant(const term_table *t, term_id id) {
    return id >= FIRST_FREE_TERM && !t->items[id].a;
}

/* The operand of a term that is scale * operand + shift, else TERM_NONE. */
term_id term_under_affine(const term_table *t, term_id id, double scale, double shift);
/* The operand of a term with this function, else TERM_NONE. */
term_id term_under(const term_table *t, term_id id, function f);
bool term_is_comparison(const term_table *t, term_id id);

term_id term_constant(term_table *t, double number);
term_id term_affine(term_table *t, term_id a, double scale, double shift);
/* For a function without scalars; b is TERM_NONE if it has one operand. */
term_id term_apply(term_table *t, function f, term_id a, term_id b);
term_id term_sine(term_table *t, term_id angle);
term_id term_power(term_table *t, term_id base, term_id exponent);
/* 1 where a > b, or where that is not so, and else 0. */
term_id term_compare(term_table *t, term_id a, term_id b, bool is_greater);
/* The condition is a comparison. What is not chosen may be Inf or NaN. */
term_id term_choose(term_table *t, term_id condition, term_id chosen, term_id otherwise);
