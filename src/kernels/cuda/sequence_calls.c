/* The arguments of the kernels for sequences. */
#include "kernels/cuda/calls.h"

#include <math.h>

void describe_attention(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    const attention_form *f = &o->attention;
    bool backwards = o->kind == OP_ATTENTION_SLOPE;
    /* Fewer warps would share the work of staging the other side among fewer threads. */
    int warps = f->keys <= 16 && f->queries <= 16 ? 1 : f->keys <= 32 && f->queries <= 32 ? 2 : MAX_ATTENTION_WARPS;
    for (;; warps /= 2) {
        call->kernel = kernels_for(from->target)->attention(f->size, backwards, warps);
        if (warps == 1 || call->kernel.shared_bytes <= from->target->shared_bytes) break;
    }
    call->threads = 32 * warps;
    attention_args *args = &call->args.attention;
    *args = (attention_args){.form = *f,
                             .draws = op_draws(o),
                             .query_tiles = (int32_t)divide_up(f->queries, 16L * warps),
                             .key_tiles = backwards ? (int32_t)divide_up(f->keys, 16L * warps) : 0,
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
    call->blocks =
        (int64_t)f->samples * ((int64_t)f->heads * args->query_tiles + (int64_t)f->key_heads * args->key_tiles);
}

void describe_row_sums(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    const value *in = value_in(from, o->in[0]), *out = value_in(from, o->out[0]);
    int64_t across = divide_up(out->cols, BLOCK_THREADS);
    int64_t sets =
        larger(divide_up(out->rows, ROW_SUM_ROWS), smaller(out->rows, 2L * from->target->processors / across));
    call->kernel = kernels_for(from->target)->row_sums();
    call->blocks = sets * across;
    call->args.row_sums = (row_sums_args){.in = memory_place(from, o->in[0]),
                                          .out = memory_place(from, o->out[0]),
                                          .indices = (const int32_t *)address_of(from, o->in[1]),
                                          .rows = (int32_t)in->rows,
                                          .cols = (int32_t)out->cols,
                                          .out_rows = (int32_t)out->rows,
                                          .row_sets = (int32_t)sets};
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
