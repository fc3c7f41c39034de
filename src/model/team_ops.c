/* The ops by which a team's ranks add up what one process would have had. */
#include "model/assembly.h"
#include "model/team.h"
#include "plan/passes.h"

#include <stdlib.h>

/* Large enough for a network's full rate, and small enough that most of them overlap the backward pass. */
enum { BUCKET_BYTES = 8 << 20 };

/* Puts this rank's share of a row among the totals, and returns the row as it will be after the exchange. */
static value_id contribute(lowering *l, value_id row, double share) {
    program *p = l->program;
    int64_t offset = l->totals_bytes, cols = value_of(p, row)->cols;
    l->totals_bytes += round_up(cols * (int64_t)wick_type_size(p->real), ARENA_ALIGNMENT);
    program_emit(p,
                 (op){OP_MAP, {row}, {program_value_at(p, SPACE_TOTALS, offset, cols)}, FN_AFFINE, .scalar = {share}});
    return program_value_at(p, SPACE_TOTALS, offset, cols);
}

static double own_share(const lowering *l) { return 1.0 / (double)larger(1, l->request->repeats); }

void emit_team_counts(lowering *l) {
    int64_t first = l->totals_bytes;
    for (loss_term *term = l->losses; term < l->losses + l->loss_count; term++)
        term->counted = contribute(l, loss_count(l, term), own_share(l));
    program_emit(l->program,
                 team_exchange_op(l->model, (exchange){SPACE_TOTALS, first, l->totals_bytes - first, .waits = true}));
}

void emit_team_summary(lowering *l) {
    program *p = l->program;
    const request *r = l->request;
    int64_t first = l->totals_bytes;
    for (loss_term *term = l->losses; term < l->losses + l->loss_count; term++) {
        term->rows = program_column_sums(p, term->rows);
        if (term->hits) term->hits = program_column_sums(p, term->hits);
    }
    for (loss_term *term = l->losses; term < l->losses + l->loss_count; term++) {
        term->rows = contribute(l, term->rows, own_share(l));
        if (term->hits) term->hits = contribute(l, term->hits, own_share(l));
    }
    for (int index = 0, count = p->ops.count; index < count; index++) {
        if (p->ops.items[index].kind != OP_BLEND) continue;
        value_id mean = contribute(l, p->ops.items[index].in[0], own_share(l) * (double)r->batch / r->team_batch);
        p->ops.items[index].in[0] = mean;
    }
    if (l->totals_bytes > first)
        program_emit(p, team_exchange_op(l->model, (exchange){SPACE_TOTALS, first, l->totals_bytes - first}));
    _Static_assert(offsetof(device_state, bad_label) == offsetof(device_state, alarm) + sizeof(uint64_t),
                   "they go as one");
    program_emit(p, team_exchange_op(l->model, (exchange){SPACE_STATE, offsetof(device_state, alarm),
                                                          2 * sizeof(uint64_t), WICK_COMBINE_MAX, true}));
}

/* Neighbouring gradients. They are listed from the last parameter on, as the backward pass finishes them. */
typedef struct {
    int64_t offset, end;
} bucket;

typedef LIST(bucket) bucket_list;

/* Running statistics have no gradient, and may lie between two that have. Guard bytes may not. */
static bool list_buckets(const wick_model *model, uint32_t optimizers, const bool *has_gradient, bucket_list *buckets) {
    bool can_extend = false;
    for (int i = parameter_count(model) - 1; i >= 0; i--) {
        value v = parameter_value(model, i, SPACE_GRADIENTS);
        if (!has_gradient[i] || !belongs_to(model, i, optimizers)) {
            can_extend &= !parameter_at(model, i)->trainable && v.rows == 1;
            continue;
        }
        if (!can_extend && !LIST_PUSH(*buckets, (bucket){.end = v.offset + value_bytes(&v)})) return false;
        bucket *last = &buckets->items[buckets->count - 1];
        last->offset = v.offset;
        can_extend = last->end - last->offset < BUCKET_BYTES && !model->device->target.guard;
    }
    return true;
}

static int bucket_at(const bucket_list *buckets, int64_t offset) {
    int index = 0;
    while (buckets->items[index].offset > offset) index++;
    return index;
}

/* Finds each collecting op's bucket, from the place that it or its reader writes. */
static void sort_collects(const program *p, int first_collect, const bucket_list *buckets, int *bucket_of) {
    for (int index = p->ops.count - 1; index >= first_collect; index--) {
        const op *o = &p->ops.items[index];
        const value *sum = value_of(p, o->out[0]);
        if (sum->space == SPACE_GRADIENTS) bucket_of[index - first_collect] = bucket_at(buckets, sum->offset);
        for (int i = 0; i < OP_INPUTS; i++) {
            int producer = value_of(p, o->in[i])->producer;
            if (producer >= first_collect) bucket_of[producer - first_collect] = bucket_of[index - first_collect];
        }
    }
}

/* The planner moves each exchange up into the backward pass, with the collecting ops just before it. */
static void emit_buckets(lowering *l, const bucket_list *buckets, const int *bucket_of) {
    program *p = l->program;
    op_list old = rewrite_begin(p);
    for (int index = 0; index < l->first_collect; index++) program_emit(p, old.items[index]);
    FOR_EACH (b, *buckets) {
        for (int index = l->first_collect; index < old.count; index++)
            if (bucket_of[index - l->first_collect] == b - buckets->items) program_emit(p, old.items[index]);
        program_emit(p, team_exchange_op(l->model, (exchange){SPACE_GRADIENTS, b->offset, b->end - b->offset}));
    }
    rewrite_end(p, &old);
}

wick_status emit_team_gradients(lowering *l, uint32_t optimizers, value_id *totals, const bool *has_gradient) {
    program *p = l->program;
    int first_collect = l->first_collect;
    bucket_list buckets = {0};
    int *bucket_of = calloc((size_t)(p->ops.count - first_collect) + 1, sizeof *bucket_of);
    bool is_whole = bucket_of && !p->failed && list_buckets(l->model, optimizers, has_gradient, &buckets);
    if (is_whole && buckets.count) {
        sort_collects(p, first_collect, &buckets, bucket_of);
        emit_buckets(l, &buckets, bucket_of);
    }
    for (int i = 0; i < parameter_count(l->model); i++) totals[i] = 0;
    free(buckets.items);
    free(bucket_of);
    return is_whole ? WICK_OK : NO_MEMORY();
}
