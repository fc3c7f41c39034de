/* The parts of a program that follow its forward ops. `totals` has the gradient of each parameter, or 0. */
#pragma once

#include "graph/backward.h"
#include "model/lower.h"

/* divisors.c. A loss is a mean over the rows that count in its batch. Where the gradient is to be that of a larger
 * batch, or scaled for f16, this gives each loss another divisor. It comes right after the forward ops. */
wick_status emit_divisors(lowering *l);
/* Keeps the count for the next batch. It comes after the backward pass, in which a user's layer may fail. */
void emit_accumulated(lowering *l);
/* One number: the rows that count in a loss. */
value_id loss_count(const lowering *l, const loss_term *term);
/* Sets `inverse_scale` and `earlier_factor` for a backward pass. */
void emit_gradient_factors(lowering *l);
/* For gradients on their way into a pass that has a loss scale, and out of it. */
value_id with_loss_scale(const lowering *l, value_id gradient);
value_id without_loss_scale(const lowering *l, value_id gradient);

/* gradient_sums.c */
value_id gradient_place(const lowering *l, int index);
wick_status collect_terms(lowering *l, backward_walk *walk, value_id *totals);

/* updates.c. Clears `has_gradient` for the parameters that it updates. */
wick_status emit_updates(lowering *l, uint32_t optimizers, value_id *totals, bool *has_gradient);
/* Comes after the run's end, since the planner moves every blend to just before that. */
void repack_trailing(lowering *l, const value_id *totals);

/* team_ops.c. Replaces each loss's count with the whole team's. */
void emit_team_counts(lowering *l);
/* Sums the gradients that are about to be applied. The ops from `first_collect` on add up their terms. The
 * sums are left in their places, unchecked, and not in `totals`. */
wick_status emit_team_gradients(lowering *l, uint32_t optimizers, value_id *totals, const bool *has_gradient);
/* Sums the losses and batch statistics, shares the alarm, and waits for all that has been started. */
void emit_team_summary(lowering *l);
