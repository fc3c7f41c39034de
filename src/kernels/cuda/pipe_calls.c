/* The arguments of the kernels whose operands come through a pipe. */
#include "kernels/cuda/calls.h"

enum { SMALLER_SIDE = HUGE_TILE / 2, STEP = BOX_BYTES / 2 };

void describe_boxes(const call_source *from, value_id x, int64_t box_rows, box_source *source) {
    const value *v = value_in(from, x);
    source->plain =
        (plain_boxes){address_of(from, x), (int32_t)v->rows, (int32_t)(v->cols * (int64_t)wick_type_size(v->type)),
                      (int32_t)value_row_bytes(v), (int32_t)box_rows};
    plain_boxes plain = source->plain;
    if (from->target->has_warpgroups)
        from->encode_boxes(
            &(box_shape){
                plain.data, 1, 2, {plain.data_bytes, plain.rows}, {plain.row_bytes}, {BOX_BYTES, box_rows}, true},
            source);
}

/* In cycles. The operands arrive at about 48 bytes a cycle, and only the last tile's epilogue is not hidden. */
static int64_t time_with_tiles(const piped_product_args *args, int height, int width, int processors) {
    int64_t tiles = divide_up(args->rows, height) * divide_up(args->cols, width);
    int64_t multiplying = (int64_t)args->steps * (height + width) * BOX_BYTES / 48,
            finishing = height * width / (args->function == FN_COPY ? 12 : 5);
    return divide_up(tiles, processors) * larger(multiplying, (multiplying + finishing) / 2) + finishing;
}

static bool is_plain(place p) { return !p.data || (p.is_narrow && !p.is_watched); }

bool describe_piped_product(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    const value *out = value_in(from, o->out[0]);
    piped_product_args *args = &call->args.piped_product;
    if (!target_has_pipes(from->target) || from->launch->op_count > 1 || op_is_quantized(o) || out->parts > 1)
        return false;
    *args = (piped_product_args){.rows = (int32_t)out->rows,
                                 .cols = (int32_t)out->cols,
                                 .steps = (int32_t)divide_up(value_in(from, o->in[0])->cols, STEP),
                                 .function = o->variant,
                                 .scalar = scalars_of(from, o),
                                 .bias = (const float *)address_of(from, o->in[2]),
                                 .other = memory_place(from, o->in[3]),
                                 .out = memory_place(from, o->out[0]),
                                 .bare = memory_place(from, o->out[1])};
    /* A function sees the sums in 16 bits. */
    if (args->out.is_narrow ? args->bare.data && !args->bare.is_narrow : o->variant != FN_COPY || out->watched)
        return false;
    args->is_plain = out->cols % 8 == 0 && is_plain(args->other) && is_plain(args->out) && is_plain(args->bare);
    int processors = from->target->processors, height = SMALLER_SIDE, width = SMALLER_SIDE;
    for (int tried = SMALLER_SIDE; tried <= HUGE_TILE; tried *= 2)
        if (time_with_tiles(args, tried, HUGE_TILE, processors) < time_with_tiles(args, height, width, processors))
            height = tried, width = HUGE_TILE;
    args->across = (int32_t)divide_up(out->cols, width);
    args->tiles = args->across * (int32_t)divide_up(out->rows, height);
    call->blocks = smaller(args->tiles, processors);
    call->threads = PIPE_THREADS;
    args->stages = (int32_t)smaller(args->steps * divide_up(args->tiles, processors), height == HUGE_TILE ? 5 : 6);
    call->kernel = kernels_for(from->target)->piped_product(height, width, o->transposed, args->stages);
    describe_boxes(from, o->in[0], height, &args->a);
    describe_boxes(from, o->in[1], o->transposed ? width : STEP, &args->b);
    return true;
}

void describe_piped_gradients(const call_source *from, kernel_call *call) {
    piped_gradients_args *args = &call->args.piped_gradients;
    args->job_count = 0;
    FOR_OPS (o, from->plan, from->launch) {
        bool is_outer = o->kind == OP_OUTER;
        const value *a = value_in(from, o->in[0]), *out = value_in(from, o->out[0]);
        gradient_job *job = &args->jobs[args->job_count];
        *job = (gradient_job){.rows = (int32_t)a->rows,
                              (int32_t)a->cols,
                              is_outer ? (int32_t)out->cols : 1,
                              (uint16_t)out->parts,
                              a->type != from->target->narrow};
        if (job->b_is_wide) {
            job->b = operand_of(from, o->in[0]);
            job->b_cols = job->a_cols;
            job->stored = address_of(from, o->out[0]);
            call->blocks += job->parts * divide_up(a->cols, COLUMN_SUM_WIDTH);
        } else {
            job->stored = is_outer ? address_of(from, o->out[0]) : NULL;
            job->bias = address_of(from, o->out[is_outer]);
            for (int i = 0; i < 2; i++)
                describe_boxes(from, o->in[i && is_outer], STEP, &args->sources[args->job_count][i]);
            call->blocks += job->parts * huge_gradient_blocks(job->a_cols, job->b_cols, from->target);
        }
        args->block_ends[args->job_count++] = (int32_t)call->blocks;
    }
    call->threads = PIPE_THREADS;
    call->kernel = kernels_for(from->target)->piped_gradients();
}
