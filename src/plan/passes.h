/* The planner's passes, in the order in which plan_build runs them. Those that rewrite a program leave it indexed,
 * and report a failed allocation through it. */
#pragma once

#include "plan/plan.h"

/* simplify.c */
void remove_dead_ops(program *p);
void merge_loss_slopes(program *p);
void fuse_epilogues(program *p, const target *t);
void make_views(program *p);
/* Whether the one reader of a value is this op, so that the value need not exist. */
bool is_read_only_by(const program *p, value_id x, const op *reader);
/* image_fusion.c */
void fuse_norms(program *p);
void extend_convolutions(program *p, const target *t);
void fuse_pooled_gates(program *p);

/* branches.c */
void align_branches(program *p);
/* precision.c */
void choose_types(program *p, const target *t);
/* recompute.c */
void recompute_cheap_values(program *p);
/* narrow_mlp.c */
void fuse_narrow_mlp(plan *pl, const target *t);

/* reductions.c */
/* Whether a value may be left in parts. */
bool readers_add_parts(const program *p, value_id x);
/* Into how many parts a product with few results and a long sum is cut. */
int64_t inner_parts(const program *p, const op *o, const target *t);
void defer_blends(program *p);
void insert_column_sums(program *p, const target *t);
void hoist_exchanges(program *p);
void defer_reductions(program *p, const target *t);
void split_reductions(program *p, const target *t);
void fuse_training_norms(program *p, const target *t); /* image_fusion.c */
void split_image_sums(program *p, const target *t);
/* schedule.c */
/* Marks the products that the library takes, in their `index`. It runs before fuse_epilogues. */
void choose_library(program *p, const target *t);
bool uses_library(const op *o);
wick_status schedule(plan *pl, const target *t);
/* chain.c: whether a run of row ops fits one kernel; and its slots, once all launches are known. */
bool chain_may_stream(int64_t rows, const target *t);
bool chain_fits(const program *p, int first_op, int op_count, const target *t);
wick_status chain_lay_out(plan *pl, launch *l, const target *t);
/* arena.c */
wick_status place_values(plan *pl, const target *t);

/* A pass that inserts ops takes the old list out of the program, emits from it, and then ends the rewrite. */
typedef __typeof__(((program *)0)->ops) op_list;
op_list rewrite_begin(program *p);
void rewrite_end(program *p, op_list *old);

/* A block of memory that is needed from time `first` to time `last`. */
typedef struct {
    int64_t bytes, offset;
    int first, last;
} tenancy;

/* Gives each block the lowest offset that is free for its time, and returns the bytes needed in all. The blocks must be
 * in the order of `first`; `scratch` has room for as many ints. */
int64_t pack_tenancies(tenancy *blocks, int count, int *scratch);
