#include "core/shape.h"
#include "plan/passes.h"

#include <inttypes.h>
#include <stdlib.h>

op_list rewrite_begin(program *p) {
    op_list old = p->ops;
    p->ops = (op_list){0};
    return old;
}

void rewrite_end(program *p, op_list *old) {
    free(old->items);
    program_index(p);
}

static wick_status check_sizes(const program *p) {
    FOR_EACH (v, p->values)
        if ((v->producer >= 0 || v->readers) && (v->cols > MAX_DIMENSION || v->rows > MAX_TENSOR_VALUES / v->stride))
            return REFUSE("a tensor of %" PRId64 " by %" PRId64
                          " is too large: with rows padded to %d, the limit is %" PRId64 " values; use a smaller batch",
                          v->rows, v->cols, ROW_ALIGNMENT, MAX_TENSOR_VALUES);
    return WICK_OK;
}

wick_status plan_build(plan *result, program *source, const target *t) {
    *result = (plan){.program = *source};
    *source = (program){0};
    program *p = &result->program;
    if (p->failed) return NO_MEMORY();
    remove_dead_ops(p);
    TRY(check_sizes(p));
    if (t->fuse) merge_loss_slopes(p);
    choose_types(p, t);
    make_views(p);
    if (t->fuse) fuse_norms(p);
    if (t->fuse && target_is_gpu(t)) extend_convolutions(p, t);
    choose_library(p, t);
    if (t->fuse) fuse_epilogues(p, t);
    if (t->fuse) fuse_pooled_gates(p);

    defer_blends(p);
    if (t->fuse) fuse_narrow_mlp(result, t);
    if (!result->narrow.op_count) {
        if (t->saves_memory) recompute_cheap_values(p);
        insert_column_sums(p, t);
        hoist_exchanges(p);
        if (t->fuse) defer_reductions(p, t);
        split_reductions(p, t);
    }
    if (t->fuse && target_is_gpu(t)) fuse_training_norms(p, t);
    split_image_sums(p, t);
    if (p->failed) return NO_MEMORY();
    if (t->fuse && target_is_gpu(t) && !result->narrow.op_count) align_branches(p);
    TRY(schedule(result, t));
    return place_values(result, t);
}

void plan_free(plan *result) {
    program_free(&result->program);
    free(result->launches.items);
    free(result->slots.items);
    *result = (plan){0};
}

/* A convolution takes longer to get ready than these take to run. */
static bool is_short_before_conv(const plan *pl, const launch *l) {
    return (l->kind == LAUNCH_COEFFICIENTS || l->kind == LAUNCH_IMAGE) && l > pl->launches.items &&
           l + 1 < pl->launches.items + pl->launches.count && l[1].kind == LAUNCH_CONV;
}

bool plan_can_read_early(const plan *pl, const launch *l, value_id x) {
    const launch *previous = l > pl->launches.items ? l - 1 : l + pl->launches.count - 1;
    const launch *earliest = previous - is_short_before_conv(pl, previous); /* that may still run */
    const value *v = value_of(&pl->program, value_root(&pl->program, x));
    if (v->space == SPACE_ARENA) return previous < l && v->producer < earliest->first_op;
    return !((previous->written_spaces | earliest->written_spaces) >> v->space & 1);
}

/* A step's first launch has a long way to its data. It reads nothing early that the last two launches write, unless
 * the one before the last updates weights too. */
bool plan_can_release_at_once(const plan *pl, const launch *l) {
    if (is_short_before_conv(pl, l)) return true;
    return pl->launches.count > 1 && !pl->program.loads_own_stores &&
           l == pl->launches.items + pl->launches.count - 1 &&
           !(l[-1].written_spaces & ~l->written_spaces & ~(1u << SPACE_ARENA | 1u << SPACE_GRADIENTS));
}

const slot *plan_slot(const plan *pl, const launch *l, value_id x) {
    for (int i = l->first_slot; i < l->first_slot + l->slot_count; i++)
        if (pl->slots.items[i].value == x) return &pl->slots.items[i];
    return NULL;
}
