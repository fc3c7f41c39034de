/* Sums over the batch: how many parts each is split into, and when it runs. */
#include "plan/passes.h"

#include <stdlib.h>

/* Putting off a weight gradient keeps its operands alive. */
enum { DEFERRED_BYTES_LIMIT = 96 << 20 };
/* One block adds up a loss; beyond this many rows, others first add up parts of it. */
enum { TALLY_ROWS_LIMIT = 4096 };

static bool is_reduction(const op *o) { return o->kind == OP_OUTER || o->kind == OP_COLUMN_SUMS; }

/* Parts depend on shapes and on the device, never on the number of threads, so neither do the bits. */
static int64_t parts_for(const program *p, const op *o, const target *t) {
    const value *result = value_of(p, o->out[0]);
    int64_t rows = value_of(p, o->in[0])->rows, tiles = divide_up(result->rows, 64) * divide_up(result->cols, 64);
    if (rows <= 1024 || uses_library(p, o, t)) return 1;
    return larger(1, smaller(rows / 256, (target_is_gpu(t) ? t->processors : 16) / tiles));
}

static bool readers_add_parts(const program *p, value_id x) {
    const value *v = value_of(p, x);
    if (!x) return true;
    return v->readers == 1 &&
           (p->ops.items[v->last_reader].kind == OP_COLLECT || p->ops.items[v->last_reader].kind == OP_TALLY);
}

static void insert_column_sums(program *p, const target *t) {
    op_list old = rewrite_begin(p);
    bool has_summed_losses = false;
    FOR_EACH (o, old) {
        /* Before the updates, so that they join the weight gradients' launch. */
        for (op *tally = o; o->kind >= OP_COLLECT && !has_summed_losses && tally < old.items + old.count; tally++)
            for (int i = 0; tally->kind == OP_TALLY && i < 2; i++)
                if (value_of(p, tally->in[i])->rows > TALLY_ROWS_LIMIT)
                    tally->in[i] = program_column_sums(p, tally->in[i]);
        has_summed_losses |= o->kind >= OP_COLLECT;
        if (o->kind == OP_OUTER && o->out[1] && uses_library(p, o, t)) {
            program_emit(p, (op){OP_COLUMN_SUMS, {o->in[0]}, .out = {o->out[1]}});
            o->out[1] = 0;
        }
        if (o->kind == OP_PRODUCT && o->in[2] && uses_library(p, o, t)) {
            op add = {OP_MAP, {program_value_like(p, o->out[0]), o->in[2]}, {o->out[0]}, .variant = FN_ADD};
            if (add.in[0]) value_of(p, add.in[0])->type = value_of(p, o->out[0])->type;
            program_emit(p, (op){OP_PRODUCT, {o->in[0], o->in[1]}, {add.in[0]}, .transposed = o->transposed});
            *o = add;
        }
        program_emit(p, *o);
    }
    rewrite_end(p, &old);
}

void split_reductions(program *p, const target *t) {
    insert_column_sums(p, t);
    FOR_EACH (o, p->ops) {
        if (!is_reduction(o) || !readers_add_parts(p, o->out[0]) || !readers_add_parts(p, o->out[1])) continue;
        int64_t parts = parts_for(p, o, t);
        for (int i = 0; i < 2; i++) {
            if (!o->out[i]) continue;
            value_of(p, o->out[i])->parts = parts;
            /* Our own kernels check what they store, so a gradient in one part needs no collecting. */
            op *reader = &p->ops.items[value_of(p, o->out[i])->last_reader];
            if (parts > 1 || !t->fuse || reader->kind != OP_COLLECT || reader->in[1] || uses_library(p, o, t)) continue;
            o->out[i] = reader->out[0];
            reader->kind = OP_NONE;
        }
    }
    program_index(p);
}

static void emit_deferred(program *p, op_list *deferred) {
    FOR_EACH (o, *deferred) program_emit(p, *o);
    deferred->count = 0;
}

static bool reads_deferred(const op *o, const op_list *deferred) {
    FOR_EACH (waiting, *deferred)
        for (int i = 0; i < OP_INPUTS; i++)
            if (o->in[i] && (o->in[i] == waiting->out[0] || o->in[i] == waiting->out[1])) return true;
    return false;
}

/* Gathers reductions into groups, which leaves the row ops between them in unbroken chains. */
void defer_reductions(program *p) {
    op_list old = rewrite_begin(p), deferred = {0};
    int64_t bytes = 0;
    FOR_EACH (o, old) {
        bool full = is_reduction(o) && (bytes > DEFERRED_BYTES_LIMIT || deferred.count == MAX_GRADIENT_JOBS);
        if (full || reads_deferred(o, &deferred) || (!op_is_row_wise(o) && o->kind > OP_COLUMN_SUMS)) {
            emit_deferred(p, &deferred);
            bytes = 0;
        }
        if (is_reduction(o)) {
            p->failed |= !LIST_PUSH(deferred, *o);
            bytes += value_bytes(value_of(p, o->in[0])) + value_bytes(value_of(p, o->in[1]));
        } else {
            program_emit(p, *o);
        }
    }
    emit_deferred(p, &deferred);
    free(deferred.items);
    rewrite_end(p, &old);
}
