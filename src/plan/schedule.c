/* Cuts the list of ops into launches. */
#include "plan/passes.h"
#include "plan/row_pass.h"
#include "plan/tall_chain.h"

#include <string.h>

/* Each block of a chain reads all of a weight. Beyond this size, sharing out its columns is worth a launch. */
enum { CHAIN_WEIGHT_LIMIT = 40 << 10, STREAMED_STAGES_LIMIT = 4 };
/* Below this many multiplications, our own kernels with their epilogues and early launch beat the library. */
#define LIBRARY_WORK_THRESHOLD ((int64_t)1 << 30)

/* Our own kernels with pipes match the library where a side is short, and their epilogues save a pass. In float32,
 * planes on tensor cores are twice as fast as the library at any size. */
static bool is_ours_anyway(int64_t rows, int64_t inner, int64_t cols, const target *t) {
    if (target_has_pipes(t)) return smaller(inner, cols) < 1024 || rows * inner * cols < 4 * LIBRARY_WORK_THRESHOLD;
    return t->has_warpgroups && t->narrow == WICK_FLOAT32 && !t->rounds_to_tf32;
}

void choose_library(program *p, const target *t) {
    FOR_EACH (o, p->ops) {
        if (!t->has_library || op_is_quantized(o) || (o->kind != OP_PRODUCT && o->kind != OP_OUTER)) continue;
        const value *a = value_of(p, o->in[0]), *result = value_of(p, o->out[0]);
        int64_t weights = a->cols * result->cols;
        if (weights <= CHAIN_WEIGHT_LIMIT || weights * a->rows < LIBRARY_WORK_THRESHOLD) continue;
        o->index = !is_ours_anyway(a->rows, a->cols, result->cols, t) && t->has_library();
    }
}

bool uses_library(const op *o) { return (o->kind == OP_PRODUCT || o->kind == OP_OUTER) && o->index; }

/* A launch of its own is quick where the rows are few. */
static bool suits_a_chain(const program *p, const op *o, const target *t) {
    const value *weights = value_of(p, o->in[1]);
    int64_t rows = op_rows(p, o);
    if (!target_is_gpu(t)) return weights->rows * weights->cols <= CHAIN_WEIGHT_LIMIT;
    /* In float32 a warp takes a quarter of a microsecond for 16 values of the inner size. */
    bool has_few_rows = rows < 4 * (int64_t)t->processors;
    int64_t rounds = divide_up(value_of(p, o->out[0])->cols, STREAM_COLS),
            steps = rounds * divide_up(value_of(p, o->in[0])->cols, 16);
    if (has_few_rows && t->narrow == WICK_FLOAT32 && !t->rounds_to_tf32 && steps > (rounds > 1 ? 6 : 12)) return false;
    if (chain_may_stream(rows, t) && stream_stages_for(p, o) <= STREAMED_STAGES_LIMIT << !has_few_rows) return true;
    return value_bytes(weights) <= CHAIN_WEIGHT_LIMIT << (rows <= 64 * (int64_t)t->processors);
}

static launch_kind kind_for(const program *p, int index, const target *t) {
    const op *o = &p->ops.items[index];
    if (uses_library(o)) return LAUNCH_LIBRARY;
    if (op_is_quantized(o)) return LAUNCH_PRODUCT;
    switch (o->kind) {
    case OP_PRODUCT:
        return t->fuse && suits_a_chain(p, o, t) && value_of(p, o->out[0])->parts == 1 && chain_fits(p, index, 1, t)
                   ? LAUNCH_CHAIN
                   : LAUNCH_PRODUCT;
    case OP_RESHAPE: return LAUNCH_RESHAPE;
    case OP_CONV: return LAUNCH_CONV;
    case OP_POOL:
    case OP_SHIFT:
    case OP_MOMENTS:
    case OP_NORMALIZE: return LAUNCH_IMAGE;
    case OP_COEFFICIENTS: return LAUNCH_COEFFICIENTS;
    case OP_CONV_OUTER: return LAUNCH_CONV_GRADIENTS;
    case OP_OUTER:
    case OP_COLUMN_SUMS: return LAUNCH_GRADIENTS;
    case OP_COLLECT: return LAUNCH_COLLECT;
    case OP_SQUARES: return LAUNCH_SQUARES;
    case OP_QUANTIZE: return LAUNCH_QUANTIZE;
    case OP_CALL: return LAUNCH_CALL;
    case OP_ROW_SUMS: return LAUNCH_ROW_SUMS;
    case OP_ATTENTION:
    case OP_ATTENTION_SLOPE: return LAUNCH_ATTENTION;
    default: return op_is_row_wise(o) ? LAUNCH_CHAIN : LAUNCH_UPDATE;
    }
}

/* In a chain, an op may read the same rows of an earlier op's results. Nothing else may read its own launch's. */
static bool reads_across_blocks(const program *p, const launch *l, const op *o) {
    for (int i = 0; i < OP_INPUTS; i++) {
        if (value_of(p, value_root(p, o->in[i]))->producer < l->first_op) continue;
        if (l->kind != LAUNCH_CHAIN || value_of(p, o->in[i])->base || (o->kind == OP_PRODUCT && i == 1) ||
            op_reaches_across(o, i))
            return true;
    }
    return false;
}

static bool can_join(const program *p, const launch *l, const op *o, const target *t) {
    /* Tallies are added up by whoever finishes the run. */
    if (l->kind == LAUNCH_UPDATE && (o->kind == OP_TALLY || o->kind == OP_FINISH)) return true;
    if (!t->fuse || reads_across_blocks(p, l, o)) return false;
    switch (l->kind) {
    case LAUNCH_CHAIN:
        return op_rows(p, o) == op_rows(p, o - 1) && !prefers_own_launch(p, o, t) && !prefers_own_launch(p, o - 1, t) &&
               chain_fits(p, l->first_op, l->op_count + 1, t);
    case LAUNCH_GRADIENTS: return l->op_count < MAX_GRADIENT_JOBS;
    case LAUNCH_COEFFICIENTS: return l->op_count < MAX_NORM_JOBS;
    case LAUNCH_CONV_GRADIENTS: return l->op_count < MAX_CONV_JOBS;
    case LAUNCH_COLLECT:
    case LAUNCH_SQUARES:
    case LAUNCH_UPDATE: return l->op_count < MAX_TENSOR_JOBS;
    default: return false;
    }
}

static bool can_be_watched(const program *p, value_id x, const target *t) {
    const op *producer = program_producer(p, value_root(p, x));
    if (!producer || !op_is_row_wise(producer) || uses_library(producer)) return false;
    return producer->kind == OP_PRODUCT || chain_fits(p, (int)(producer - p->ops.items), 1, t);
}

/* An update can be the epilogue of its gradient only if it is known beforehand that every gradient will be finite.
 * So all of them must be in one launch, with operands that were watched as they were stored. */
static bool can_fuse_update(const plan *pl, const launch *gradients, const launch *update, const target *t) {
    const program *p = &pl->program;
    if (gradients->kind != LAUNCH_GRADIENTS || update->kind != LAUNCH_UPDATE) return false;
    if (gradients_are_huge(p, launch_op(pl, gradients), gradients->op_count, t)) return false;
    int unclaimed = 0;
    FOR_OPS (o, pl, gradients) {
        if (o->kind != OP_OUTER || !can_be_watched(p, o->in[0], t) || !can_be_watched(p, o->in[1], t)) return false;
        unclaimed += o->out[1] ? 2 : 1;
    }
    FOR_OPS (o, pl, update) {
        if (o->kind == OP_BLEND) return false;
        if (o->kind != OP_UPDATE) continue;
        if (value_of(p, o->in[0])->producer < gradients->first_op) return false;
        unclaimed--;
    }
    return !unclaimed;
}

static void fuse_update(plan *pl, const target *t) {
    if (!t->fuse || !target_is_gpu(t) || pl->launches.count < 2) return;
    program *p = &pl->program;
    launch *update = &pl->launches.items[pl->launches.count - 1], *gradients = update - 1;
    if (!can_fuse_update(pl, gradients, update, t)) return;
    FOR_OPS (o, pl, gradients)
        for (int i = 0; i < 2; i++) {
            value_of(p, value_root(p, o->in[i]))->watched = true;
            if (o->out[i]) value_of(p, o->out[i])->space = SPACE_ARENA; /* where it is given no place */
        }
    gradients->op_count += update->op_count;
    pl->launches.count--;
}

/* A small product can load and scale its own input, if all of a tile's operands fit in shared memory. */
static bool can_load_input(const plan *pl, const launch *loading, const launch *product, const target *t) {
    const program *p = &pl->program;
    const op *load = launch_op(pl, loading), *o = launch_op(pl, product);
    if (product->kind != LAUNCH_PRODUCT || p->loads_own_stores || load->kind != OP_LOAD || o[-1].out[0] != o->in[0] ||
        !o->transposed || o->in[3] == o->in[0])
        return false;
    const value *raw = value_of(p, load->out[0]), *out = value_of(p, o->out[0]);
    bool scales = loading->op_count == 2 && load[1].kind == OP_MAP && load[1].variant == FN_AFFINE &&
                  load[1].in[0] == load->out[0] && raw->readers == 1 && raw->space == SPACE_ARENA;
    int64_t at_once =
        smaller(2, t->shared_bytes / (34 * round_up(raw->cols, 256) * (int64_t)wick_type_size(t->narrow)));
    return (scales || loading->op_count == 1) && raw->cols <= MAX_LOADED_INNER &&
           divide_up(out->rows, 16) * divide_up(out->cols, 16) <= at_once * t->processors;
}

static void fuse_first_load(plan *pl, const target *t) {
    launch *first = pl->launches.items;
    if (!t->fuse || pl->launches.count < 2 || !can_load_input(pl, first, first + 1, t)) return;
    first[1].first_op = 0;
    first[1].op_count += first->op_count;
    memmove(first, first + 1, (size_t)--pl->launches.count * sizeof *first);
}

static void note_spaces(plan *pl, launch *l) {
    const program *p = &pl->program;
    FOR_OPS (o, pl, l) {
        for (int i = 0; i < OP_INPUTS; i++) pl->used_spaces |= 1u << value_of(p, o->in[i])->space;
        for (int i = 0; i < OP_OUTPUTS; i++) l->written_spaces |= 1u << value_of(p, o->out[i])->space;
        if (o->kind == OP_UPDATE) l->written_spaces |= 1u << SPACE_MOMENT1 | 1u << SPACE_MOMENT2;
        if (o->kind == OP_FINISH && p->summary.scales_loss) l->written_spaces |= 1u << SPACE_STATE;
        if (o->kind == OP_UPDATE || o->kind == OP_PACK) l->written_spaces |= 1u << SPACE_PACKED;
    }
    pl->used_spaces |= l->written_spaces;
}

wick_status schedule(plan *pl, const target *t) {
    const program *p = &pl->program;
    for (int index = 0; index < p->ops.count; index++) {
        if (pl->narrow.op_count && index == pl->narrow.first_op) {
            if (!LIST_PUSH(pl->launches, pl->narrow)) return NO_MEMORY();
            index += pl->narrow.op_count;
        }
        launch tall = {LAUNCH_TALL_CHAIN, index, count_tall_chain_ops(p, index, t)};
        if (tall.op_count) {
            if (!LIST_PUSH(pl->launches, tall)) return NO_MEMORY();
            index += tall.op_count - 1;
            continue;
        }
        launch_kind kind = kind_for(p, index, t);
        launch *last = pl->launches.count ? &pl->launches.items[pl->launches.count - 1] : NULL;
        if (last && last->kind == kind && can_join(p, last, &p->ops.items[index], t))
            last->op_count++;
        else if (!LIST_PUSH(pl->launches, (launch){.kind = kind, .first_op = index, .op_count = 1}))
            return NO_MEMORY();
    }
    fuse_update(pl, t);
    FOR_EACH (l, pl->launches) {
        if (l->kind == LAUNCH_CHAIN && l->op_count == 1 && launch_op(pl, l)->kind == OP_PRODUCT)
            l->kind = LAUNCH_PRODUCT;
    }
    fuse_first_load(pl, t);
    FOR_EACH (l, pl->launches) note_spaces(pl, l);
    FOR_EACH (l, pl->launches) {
        if (l->kind != LAUNCH_CHAIN) continue;
        if (target_is_gpu(t)) TRY(chain_lay_out(pl, l, t));
        norm_pass pass;
        if (find_norm_pass(pl, l, t, &pass))
            l->tile_rows = pass.norm->kind == OP_ROW_NORM
                               ? 16
                               : (int)round_up(divide_up(op_rows(p, pass.norm), 2L * t->processors), 16);
        FOR_OPS (o, pl, l)
            for (int i = 1; o->kind == OP_ROW_NORM_SLOPE && i <= 2; i++)
                if (o->out[i])
                    value_of(p, o->out[i])->parts =
                        divide_up(op_rows(p, o), target_is_gpu(t) ? l->tile_rows : CPU_TILE_ROWS);
    }
    return WICK_OK;
}
