/* How a team's ranks stay in step. Before each exchange of data they agree that all are well and doing the same, in a
 * message of one fixed form. So a rank that fails and goes to team_conclude meets the others wherever they are. */
#pragma once

#include "model/model.h"

static inline bool is_in_team(const wick_model *model) { return model->team.transport.size > 0; }

/* A stretch of a space that the ranks combine: reals by their sum, or words by their maximum. */
typedef struct {
    space space;
    int64_t offset, bytes;
    wick_combination how;
    bool waits; /* the work that follows finds this one and all before it done */
} exchange;

/* A team's own copy of it leads an op back to its model. */
extern const callee exchange_callee;
op team_exchange_op(const wick_model *model, exchange e);
wick_status team_exchange(wick_model *model, exchange e);

/* Without a team, the rest of these do nothing. */

/* Refuses different signatures, naming `what` they stand for. *most, if given, becomes the largest of all. */
wick_status team_agree(wick_model *model, uint64_t signature, const char *what, uint64_t *most);
/* Ends each call that all ranks make. */
wick_status team_conclude(wick_model *model, wick_status status);
/* Sums over all ranks, after they have agreed. */
wick_status team_sum(wick_model *model, double *values, int count);
uint64_t signature_add(uint64_t signature, const void *bytes, size_t count);

/* Places a batch that this rank was given in the team's. */
wick_status team_join_batches(wick_model *model, request *r);
/* Narrows a batch that all ranks can read to this rank's part of it. */
void team_split_batch(const wick_model *model, request *r);

wick_status team_begin_run(wick_model *model, const compiled *c, int64_t steps);
/* After a failure here, it makes the exchanges that the others still wait for, with the alarm raised. */
wick_status team_end_run(wick_model *model, const plan *pl, const run_context *context, wick_status status);

/* team_join.c */
void team_leave(wick_model *model);
/* What all ranks' optimizers must have in common. */
uint64_t optimizers_signature(const wick_model *model);
/* The agreement itself, which needs no model. */
wick_status ranks_agree(struct team *t, wick_status own, uint64_t signature, const char *what, uint64_t *most,
                        uint64_t *run);
