/* Sums over the batch: how many parts each is split into, and when it runs. */
#include "plan/passes.h"
#include "plan/piped_conv_tiling.h"
#include "plan/tall_chain.h"

#include <stdlib.h>

/* Putting off a weight gradient keeps its operands alive. */
enum { DEFERRED_BYTES_LIMIT = 384 << 20, SPARING_BYTES_LIMIT = 32 << 20 };
/* One block adds up a loss; beyond this many rows, others first add up parts of it. */
enum { TALLY_ROWS_LIMIT = 4096 };

static bool is_reduction(const op *o) { return o->kind >= OP_CONV_OUTER && o->kind <= OP_COLUMN_SUMS; }

static int64_t count_tiles(const program *p, const op *o, int64_t side) {
    const value *result = value_of(p, o->out[0]);
    return divide_up(result->rows, side) * divide_up(result->cols, side);
}

/* They must have work enough for the GPU. In float32, where arithmetic is the limit, they must waste little on padding.
 */
bool gradients_are_huge(const program *p, const op *first, int count, const target *t) {
    int64_t padded = 0, halves = 0;
    for (const op *o = first; o < first + count; o++) {
        if (o->kind != OP_OUTER) continue;
        int64_t rows = value_of(p, o->in[0])->rows;
        if (rows < 512) return false;
        padded += rows * count_tiles(p, o, HUGE_TILE) * 4;
        halves += rows * count_tiles(p, o, HUGE_TILE / 2);
    }
    return target_has_huge_tiles(t) && (target_has_pipes(t) || 2 * padded <= 3 * halves) &&
           halves >= 1024 * (int64_t)t->processors;
}

bool gradients_are_tall(const program *p, const op *first, int count, const target *t) {
    bool has_product = false;
    for (const op *o = first; o < first + count; o++) {
        if (!is_reduction(o) || !is_tall(value_of(p, o->in[0])->rows, t)) return false;
        has_product |= o->kind == OP_OUTER;
    }
    return has_product && target_is_gpu(t) && wick_type_size(t->narrow) == 4;
}

int64_t huge_gradient_blocks(int64_t rows, int64_t cols, const target *t) {
    if (!target_has_pipes(t)) return divide_up(rows, HUGE_TILE) * divide_up(cols, HUGE_TILE);
    return smaller(pairs_of_tiles(rows, cols), pairs_of_tiles(cols, rows));
}

static int64_t parts_for(int64_t rows, int64_t share) { return rows <= 1024 ? 1 : larger(1, rows / share); }

/* Huge blocks have a multiprocessor each, so what counts is how many rounds of them there are. A block's start and its
 * part of the result cost as much as some hundred rows. */
static int64_t rows_in_huge_part(const program *p, const op *first, int count, const target *t) {
    int64_t most_rows = 0, best = INT32_MAX, least_time = INT64_MAX;
    for (const op *o = first; o < first + count; o++) most_rows = larger(most_rows, value_of(p, o->in[0])->rows);
    for (int parts = 1; parts <= t->processors; parts++) {
        int64_t share = larger(256, most_rows / parts), blocks = 0;
        for (const op *o = first; o < first + count; o++)
            blocks += parts_for(value_of(p, o->in[0])->rows, share) *
                      huge_gradient_blocks(value_of(p, o->out[0])->rows, value_of(p, o->out[0])->cols, t);
        int64_t time = divide_up(blocks, t->processors) * (share + 600);
        if (time < least_time) best = share, least_time = time;
    }
    return best;
}

/* The rows in a part, such that the sums of one launch fill the device once. They depend on shapes and on the device,
 * never on the number of threads, so neither do the bits. */
static int64_t rows_in_part(const program *p, const op *first, int count, const target *t) {
    if (gradients_are_huge(p, first, count, t)) return rows_in_huge_part(p, first, count, t);
    int64_t work = 0, side = HUGE_TILE / 2;
    bool tall = gradients_are_tall(p, first, count, t);
    for (const op *o = first; o < first + count; o++) {
        if (tall && o->kind != OP_OUTER) continue;
        int64_t bias_tiles = o->out[1] && target_is_gpu(t) && !tall ? divide_up(value_of(p, o->out[1])->cols, side) : 0;
        work += value_of(p, o->in[0])->rows * (count_tiles(p, o, side) + bias_tiles);
    }
    return larger(256, work / (target_is_gpu(t) ? 2 * t->processors : 64));
}

bool readers_add_parts(const program *p, value_id x) {
    const value *v = value_of(p, x);
    if (!x) return true;
    if (v->readers != 1) return false;
    const op *reader = &p->ops.items[v->last_reader];
    return (reader->kind == OP_COLLECT || reader->kind == OP_TALLY) && reader->in[2] != x;
}

int64_t inner_parts(const program *p, const op *o, const target *t) {
    const value *out = value_of(p, o->out[0]);
    if (o->kind != OP_PRODUCT || !target_is_gpu(t) || value_of(p, o->in[0])->cols < 4096 || uses_library(o) ||
        op_is_quantized(o))
        return 1;
    return larger(1, smaller(value_of(p, o->in[0])->cols / 512,
                             t->processors / (divide_up(out->rows, 32) * divide_up(out->cols, 32))));
}

/* Returns the op that is left to add the bias. */
static op emit_bare_product(program *p, const op *o, int64_t parts) {
    value result = *value_of(p, o->out[0]);
    value_id sums = program_exact_value(p, result.rows, result.cols);
    if (sums) value_of(p, sums)->parts = parts;
    if (sums && parts == 1) value_of(p, sums)->type = result.type;
    program_emit(p, (op){OP_PRODUCT, {o->in[0], o->in[1]}, {sums}, .index = o->index, .transposed = o->transposed});
    if (parts > 1)
        sums = program_emit(
            p,
            (op){OP_COLLECT, {sums}, {program_exact_value(p, result.rows, result.cols)}, .variant = COLLECT_UNCHECKED});
    return (op){OP_MAP, {sums, o->in[2]}, {o->out[0]}, .variant = o->in[2] ? FN_ADD : FN_COPY};
}

void insert_column_sums(program *p, const target *t) {
    op_list old = rewrite_begin(p);
    bool has_summed_losses = false;
    FOR_EACH (o, old) {
        /* Before the updates, so that they join the weight gradients' launch. */
        bool ends_passes = o->kind >= OP_COLLECT;
        for (op *tally = o; ends_passes && !has_summed_losses && tally < old.items + old.count; tally++)
            for (int i = 0; tally->kind == OP_TALLY && i < 2; i++)
                if (value_of(p, tally->in[i])->rows > TALLY_ROWS_LIMIT)
                    tally->in[i] = program_column_sums(p, tally->in[i]);
        has_summed_losses |= ends_passes;
        if (o->kind == OP_OUTER && o->out[1] && uses_library(o)) {
            program_emit(p, (op){OP_COLUMN_SUMS, {o->in[0]}, .out = {o->out[1]}});
            o->out[1] = 0;
        }
        if (o->kind == OP_PRODUCT && (inner_parts(p, o, t) > 1 || (o->in[2] && uses_library(o))))
            *o = emit_bare_product(p, o, inner_parts(p, o, t));
        program_emit(p, *o);
    }
    rewrite_end(p, &old);
}

/* Our own kernels check what they store, so a gradient in one part needs no collecting. */
static void store_in_place(program *p, op *o, int output) {
    const value *v = value_of(p, o->out[output]);
    if (!o->out[output] || v->parts > 1 || v->readers != 1) return;
    op *reader = &p->ops.items[v->last_reader];
    if (reader->kind != OP_COLLECT || reader->in[1] || reader->in[2]) return;
    o->out[output] = reader->out[0];
    reader->kind = OP_NONE;
}

static bool is_own_gradient(const op *o) {
    return (o->kind == OP_OUTER || o->kind == OP_COLUMN_SUMS) && !uses_library(o);
}

/* Its parts then cost no launch of their own. */
static bool is_added_to_another(const program *p, value_id x) {
    if (!value_of(p, x)->readers) return false;
    const op *reader = &p->ops.items[value_of(p, x)->last_reader];
    return reader->kind == OP_COLLECT && reader->in[1];
}

static void split_gradients(program *p, op *first, int count, const target *t) {
    int64_t share = rows_in_part(p, first, count, t);
    for (op *o = first; o < first + count; o++) {
        int64_t rows = value_of(p, o->in[0])->rows;
        if (!readers_add_parts(p, o->out[0]) || !readers_add_parts(p, o->out[1])) continue;
        /* Decided first, as storing in place replaces the outputs. */
        int64_t parts = is_added_to_another(p, o->out[0]) ? larger(1, rows / share) : parts_for(rows, share);
        for (int i = 0; i < 2 && o->out[i]; i++) {
            value_of(p, o->out[i])->parts = parts;
            if (t->fuse) store_in_place(p, o, i);
        }
    }
}

void split_reductions(program *p, const target *t) {
    for (op *o = p->ops.items, *end = o + p->ops.count; o < end; o++) {
        for (int i = 1; t->fuse && o->kind == OP_COEFFICIENTS && i <= 2; i++) store_in_place(p, o, i);
        if (!is_own_gradient(o)) continue;
        int count = 1;
        while (t->fuse && count < MAX_GRADIENT_JOBS && o + count < end && is_own_gradient(o + count)) count++;
        split_gradients(p, o, count, t);
        o += count - 1;
    }
    program_index(p);
}

/* Running statistics change with the weights, once it is known that the run is sound. */
void defer_blends(program *p) {
    op_list old = rewrite_begin(p);
    const op *end = old.items;
    for (; end < old.items + old.count && end->kind != OP_TALLY && end->kind != OP_FINISH; end++)
        if (end->kind != OP_BLEND) program_emit(p, *end);
    FOR_EACH (o, old)
        if (o->kind == OP_BLEND || o >= end) program_emit(p, *o);
    rewrite_end(p, &old);
}

/* An exchange between ranks, and the collecting ops just before it, go as far up as their terms allow, so that it runs
 * beside the rest of the backward pass. None overtakes another, since all ranks need one order. */
void hoist_exchanges(program *p) {
    for (int end = 0, earliest = 0; end < p->ops.count && !p->failed; end++) {
        if (p->ops.items[end].kind != OP_CALL || p->ops.items[end].out[0]) continue;
        int first = end;
        while (first > earliest && p->ops.items[first - 1].kind == OP_COLLECT) first--;
        for (int index = first; index < end; index++)
            for (int i = 0; i < OP_INPUTS; i++) {
                int producer = value_of(p, value_root(p, p->ops.items[index].in[i]))->producer;
                if (producer < first && producer >= earliest) earliest = producer + 1;
            }
        if (first == end) earliest = end;
        const int stretches[][2] = {{0, earliest}, {first, end + 1}, {earliest, first}, {end + 1, p->ops.count}};
        op_list old = rewrite_begin(p);
        for (int i = 0; i < COUNT_OF(stretches); i++)
            for (int index = stretches[i][0]; index < stretches[i][1]; index++) program_emit(p, old.items[index]);
        rewrite_end(p, &old);
        earliest += end + 1 - first;
    }
}

static void emit_deferred(program *p, op_list *deferred) {
    for (int convolutions = 1; convolutions >= 0; convolutions--)
        FOR_EACH (o, *deferred)
            if ((o->kind == OP_CONV_OUTER) == convolutions) program_emit(p, *o);
    deferred->count = 0;
}

static bool reads_deferred(const op *o, const op_list *deferred) {
    FOR_EACH (waiting, *deferred)
        for (int i = 0; i < OP_INPUTS; i++)
            if (o->in[i] && (o->in[i] == waiting->out[0] || o->in[i] == waiting->out[1])) return true;
    return false;
}

/* Gathers reductions into groups, which leaves the row ops between them in unbroken chains. */
void defer_reductions(program *p, const target *t) {
    op_list old = rewrite_begin(p), deferred = {0};
    int64_t bytes = 0, limit = t->saves_memory ? SPARING_BYTES_LIMIT : DEFERRED_BYTES_LIMIT;
    FOR_EACH (o, old) {
        bool full = is_reduction(o) && (bytes > limit || deferred.count == MAX_GRADIENT_JOBS);
        if (full || reads_deferred(o, &deferred) ||
            (o->kind > OP_COLUMN_SUMS && (o->kind != OP_COLLECT || o->variant != COLLECT_UNCHECKED))) {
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

static int64_t parts_within(const piped_gradient_tiling *c, int64_t cycles) {
    return divide_up(c->ring.tiles, larger(1, cycles / (c->cost / c->blocks_per_tile / c->ring.tiles)));
}

/* These blocks have a multiprocessor each. They get the least time in which one round of them does all, or, where a
 * few would then take much longer than their share, several rounds. */
static bool split_piped_gradients(program *p, op *first, int count, const target *t) {
    piped_gradient_tiling tilings[MAX_CONV_JOBS];
    if (!tile_piped_gradients(p, first, count, t, tilings)) return false;
    int64_t total = 0;
    for (int i = 0; i < count; i++) total += tilings[i].cost;
    int64_t share = larger(total / t->processors, 2000), cycles = share, most = 2 * share + 10000;
    for (; cycles <= most; cycles += cycles / 32) {
        int64_t blocks = 0;
        for (int i = 0; i < count; i++) blocks += parts_within(tilings + i, cycles) * tilings[i].blocks_per_tile;
        if (blocks <= t->processors) break;
    }
    if (cycles > most) cycles = share / 2 + 5000;
    for (int i = 0; i < count; i++)
        for (int j = 0; j < 2 && first[i].out[j]; j++)
            value_of(p, first[i].out[j])->parts = parts_within(tilings + i, cycles);
    return true;
}

static int64_t conv_moment_parts(const program *p, const op *o, const target *t) {
    piped_conv_tiling piped = tile_piped_conv(p, o, t);
    return piped.cost < INT64_MAX ? piped.layout.ring.parts : tile_conv(p, o, t).tiles;
}

/* The convolutions' weight gradients of one launch share the device in proportion to their work. */
static void split_conv_gradients(program *p, op *first, int count, const target *t) {
    conv_tiling tilings[MAX_CONV_JOBS];
    double total = 0;
    for (int i = 0; i < count && target_is_gpu(t); i++)
        total += (double)(tilings[i] = tile_conv_gradient(p, first + i, t)).cost;
    for (int i = 0; i < count; i++) {
        const op *o = first + i;
        int64_t parts = smaller(value_of(p, o->in[0])->rows / window_pixels(&o->window, false), 8);
        if (target_is_gpu(t)) {
            int at_once = wick_type_size(t->narrow) == 2 ? 2 : 1;
            int64_t blocks = (int64_t)(at_once * t->processors * (double)tilings[i].cost / total),
                    tiles = tilings[i].tiles;
            parts = divide_up(tiles, divide_up(tiles, larger(1, blocks / tilings[i].blocks_per_tile)));
        }
        for (int j = 0; j < 2 && o->out[j]; j++) value_of(p, o->out[j])->parts = parts;
    }
}

void split_image_sums(program *p, const target *t) {
    for (op *o = p->ops.items, *end = o + p->ops.count; o < end; o++) {
        if (o->kind == OP_MOMENTS) {
            int64_t rows = value_of(p, o->in[0])->rows / o->index,
                    wanted = (target_is_gpu(t) ? 2 * t->processors : 16) / o->index;
            value_of(p, o->out[0])->parts = larger(1, smaller(rows / 64, wanted));
        }
        if (o->kind == OP_CONV && o->out[CONV_MOMENTS] && !o->window.pool[0])
            value_of(p, o->out[CONV_MOMENTS])->parts = conv_moment_parts(p, o, t);
        if (o->kind != OP_CONV_OUTER) continue;
        int count = 1;
        while (t->fuse && count < MAX_CONV_JOBS && o + count < end && o[count].kind == OP_CONV_OUTER) count++;
        if (!split_piped_gradients(p, o, count, t)) split_conv_gradients(p, o, count, t);
        o += count - 1;
    }
}
