/* The backward walk: appends the ops that compute gradients. They are of the same kinds as the forward ops. */
#pragma once

#include "core/program.h"

/* One term of a parameter's gradient. A parameter that is used twice has two. */
typedef struct {
    value_id weights, gradient;
} gradient_term;

typedef struct {
    program *program;
    int value_count, op_count; /* of the forward pass */
    struct value_gradient {
        bool wanted;
        value_id sum;
        double loss_weight; /* the constant gradient of a loss's rows */
    } * of;
    LIST(gradient_term) terms;
} backward_walk;

/* Starts a walk over the ops that the program has now. */
wick_status backward_begin(backward_walk *walk, program *p);
void backward_end(backward_walk *walk);

static inline void backward_want(backward_walk *walk, value_id x) { walk->of[x].wanted = x != 0; }
/* Adds to a value's gradient. */
void backward_add(backward_walk *walk, value_id x, value_id gradient);
/* Starts from weight * the sum of a loss op's rows. */
static inline void backward_add_loss(backward_walk *walk, value_id rows, double weight) {
    walk->of[rows].loss_weight += weight;
}

/* Tells later walks that x gains f(the gradient of `result`, [operand], scalars). For that to be all that it gains from
 * there, `result` has to be computed from a detached x. The op that holds this note is dead, so no plan has it. */
void backward_give_slope(program *p, value_id result, value_id x, function f, value_id operand, const double *scalars);

/* Afterwards `terms` holds the gradients of the wanted weights, and of[x].sum that of any other wanted x, or 0 where
 * nothing depends on it. */
void backward_run(backward_walk *walk);

/* An input may have been loaded in several shapes. Its gradient has one of them, or is 0 if nothing depends on it. */
void backward_want_input(backward_walk *walk, int buffer);
value_id backward_input_gradient(backward_walk *walk, int buffer);
