/* The arguments of the kernels for sequences. */
#include "kernels/cuda/calls.h"

#include <math.h>

/* How many heads run together: as many as keep what they read in the cache. Backwards, two kinds of blocks read it. */
static int32_t heads_together(const attention_form *f, int64_t heads, bool backwards, const target *t) {
    int64_t values = (2L * f->keys * f->key_heads + (1L + backwards) * f->queries * f->heads) * f->size * f->samples;
    return (int32_t)divide_up(heads,
                              divide_up(values * (int64_t)wick_type_size(t->narrow), (backwards ? 16 : 48) << 20));
}

/* In an early launch, blocks crowd into whichever multiprocessor is free first, and they would be the longest ones.
 * Shared memory that they do not need keeps them apart. */
static void spread_blocks(kernel_call *call, int waves, const target *t) {
    int64_t together = divide_up(call->blocks, (int64_t)waves * t->processors);
    call->kernel.shared_bytes = (int)larger(call->kernel.shared_bytes, (t->shared_bytes + 1024) / (together + 1));
}

/* One block for a short head computes each score once, not twice, but that takes many heads. */
static bool can_own_head(const call_source *from, const op *o) {
    const attention_form *f = &o->attention;
    return o->kind == OP_ATTENTION_SLOPE && target_has_pipes(from->target) && f->size <= 64 && f->queries == f->keys &&
           f->keys <= 16 * MAX_ATTENTION_WARPS && f->heads == f->key_heads && !o->in[ATTENTION_LENGTHS] &&
           2 * (int64_t)f->samples * f->heads > from->target->processors;
}

void describe_attention(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    const attention_form *f = &o->attention;
    bool backwards = o->kind == OP_ATTENTION_SLOPE;
    int64_t longer = larger(f->keys, f->queries), group = backwards ? f->heads / f->key_heads : 1;
    int64_t heads = (int64_t)f->samples * f->heads / group;
    /* Fewer warps would share the work of staging the other side among fewer threads. */
    attention_shape shape = {.size = f->size,
                             .warps = longer <= 16   ? 1
                                      : longer <= 32 ? 2
                                                     : MAX_ATTENTION_WARPS,
                             .backwards = backwards,
                             .in_panels = longer > 32 && f->size % 8 == 0 && from->target->has_warpgroups};
    shape.owns_head = shape.in_panels && can_own_head(from, o);
    for (;; shape.warps /= 2) {
        call->kernel = kernels_for(from->target)->attention(&shape);
        if (shape.warps == 1 || call->kernel.shared_bytes <= from->target->shared_bytes) break;
    }
    call->threads = 32 * shape.warps;
    attention_args *args = &call->args.attention;
    *args = (attention_args){.form = *f,
                             .draws = op_draws(o),
                             .tiles = (int32_t)divide_up(backwards ? longer : f->queries, 16L * shape.warps),
                             .together = heads_together(f, heads, backwards, from->target),
                             .rate = (float)o->scalar[0],
                             .scalar = scalars_of(from, &(op){.scalar = {1 / sqrt(f->size), o->scalar[1]}}),
                             .queries = operand_of(from, o->in[ATTENTION_QUERIES]),
                             .keys = operand_of(from, o->in[ATTENTION_KEYS]),
                             .gradient = operand_of(from, o->in[ATTENTION_GRADIENT]),
                             .totals = memory_place(from, backwards ? o->in[ATTENTION_TOTALS] : o->out[1]),
                             .dots = memory_place(from, o->in[ATTENTION_DOTS]),
                             .out = memory_place(from, o->out[0]),
                             .key_out = memory_place(from, o->out[o->out[1] != 0]),
                             .lengths = (const int32_t *)address_of(from, o->in[ATTENTION_LENGTHS])};
    call->blocks = shape.owns_head ? heads : heads * args->tiles * (backwards ? 1 + group : 1);
    if (shape.in_panels)
        spread_blocks(call, f->is_causal && args->tiles >= 4 && !shape.owns_head ? 2 : 1, from->target);
}

void describe_row_sums(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    const value *in = value_in(from, o->in[0]), *out = value_in(from, o->out[0]);
    int64_t across = divide_up(out->cols, BLOCK_THREADS);
    int64_t sets = larger(divide_up(out->rows, ROW_SUM_ROWS), smaller(out->rows, from->target->processors / across));
    call->kernel = kernels_for(from->target)->row_sums();
    call->blocks = sets * across;
    call->args.row_sums = (row_sums_args){.in = memory_place(from, o->in[0]),
                                          .out = memory_place(from, o->out[0]),
                                          .indices = (const int32_t *)address_of(from, o->in[1]),
                                          .rows = (int32_t)in->rows,
                                          .cols = (int32_t)out->cols,
                                          .out_rows = (int32_t)out->rows,
                                          .row_sets = (int32_t)sets,
                                          .has_early_indices = plan_can_read_early(from->plan, from->launch, o->in[1])};
}

static void *if_stored(const call_source *from, value_id x) {
    return value_in(from, x)->stored ? address_of(from, x) : NULL;
}

bool describe_norm_pass(const call_source *from, kernel_call *call) {
    norm_pass pass;
    if (!find_norm_pass(from->plan, from->launch, from->target, &pass)) return false;
    const op *first = launch_op(from->plan, from->launch), *norm = pass.norm, none = {0},
             *dropout = pass.dropout ? pass.dropout : &none;
    const value *shape = value_in(from, first->in[0]);
    bool backwards = norm->kind == OP_ROW_NORM_SLOPE;
    norm_pass_args *args = &call->args.norm_pass;
    *args = (norm_pass_args){.rows = (int32_t)shape->rows,
                             .cols = (int32_t)shape->cols,
                             .tile_rows = from->launch->tile_rows,
                             .centres = norm->variant,
                             .draws = op_draws(dropout),
                             .epsilon = (float)norm->scalar[0],
                             .rate = (float)dropout->scalar[0],
                             .kept_scale = (float)dropout->scalar[1],
                             .x = address_of(from, first->in[backwards]),
                             .weight = (const float *)address_of(from, norm->in[2]),
                             .out = if_stored(from, norm->out[0])};
    if (backwards) {
        args->gradient = address_of(from, norm->in[0]);
        args->addend = address_of(from, norm->in[SLOPE_ADDEND]);
        args->statistics = (float *)address_of(from, norm->in[3]);
        args->second_out = if_stored(from, dropout->out[0]);
        args->bias_parts = if_stored(from, norm->out[1]);
        args->weight_parts = if_stored(from, norm->out[2]);
    } else {
        args->first_bias = (const float *)address_of(from, pass.bias ? pass.bias->in[1] : 0);
        args->addend = address_of(from, pass.sum ? pass.sum->in[1] : 0);
        args->bias = (const float *)address_of(from, norm->in[3]);
        args->second_out = norm > first ? if_stored(from, norm->in[0]) : NULL;
        args->statistics = if_stored(from, norm->out[1]);
    }
    call->kernel = kernels_for(from->target)->norm_pass(args->cols, backwards);
    call->blocks = divide_up(args->rows, args->tile_rows);
    return true;
}
