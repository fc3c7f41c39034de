/* The arguments of the kernels for images. */
#include "kernels/cuda/calls.h"

static epilogue_form form_of(const call_source *from, const op *o) {
    if (!has_plain_results(&from->plan->program, o, from->target) || o->window.pool[0]) return EPILOGUE_ANY;
    if (o->variant == FN_RELU_SLOPE && !o->in[2] && !o->out[CONV_MOMENTS] == !o->in[CONV_COEFFICIENTS])
        return EPILOGUE_BACKWARDS;
    return (o->variant == FN_COPY || o->variant == FN_RELU) && !o->in[CONV_ADDEND] && !o->in[CONV_COEFFICIENTS]
               ? EPILOGUE_FORWARDS
               : EPILOGUE_ANY;
}

static void describe_tiles(const call_source *from, const op *o, kernel_call *call) {
    conv_tiling tiling = tile_conv(&from->plan->program, o, from->target);
    conv_args *args = &call->args.conv;
    call->kernel = kernels_for(from->target)->conv(tiling.shape, o->transposed);
    call->kernel.shared_bytes = tiling.shared_bytes;
    call->blocks = tiling.tiles * tiling.blocks_per_tile;
    args->geometry = tiling.geometry;
    args->table_bytes = tiling.table_bytes;
    args->patch_bytes = tiling.patch_bytes;
    args->tiles = (int32_t)tiling.tiles;
    for (int i = 0; i < 2; i++)
        args->pooled_reciprocals[i] = reciprocal_of(tiling.geometry.axis[i].tile / larger(o->window.pool[i], 1));
}

void describe_conv(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    const value *in_result = value_in(from, o->out[CONV_IN_RESULT]);
    bool pools = o->window.pool[0];
    call->args.conv = (conv_args){.source = operand_of(from, o->in[0]),
                                  .weights = operand_of(from, o->in[1]),
                                  .in_addend = operand_of(from, o->in[CONV_IN_ADDEND]),
                                  .in_coefficients = address_of(from, o->in[CONV_IN_COEFFICIENTS]),
                                  .in_result = in_result->readers || in_result->space != SPACE_ARENA
                                                   ? address_of(from, o->out[CONV_IN_RESULT])
                                                   : NULL,
                                  .in_function = o->window.in_function,
                                  .form = (int32_t)form_of(from, o),
                                  .function = o->variant,
                                  .pool = {o->window.pool[0], o->window.pool[1]},
                                  .scalar = scalars_of(from, o),
                                  .marks_dead = o->drop.marks_dead,
                                  .draws = o->drop.origin,
                                  .drop = scalars_of(from, &(op){.scalar = {o->drop.rate, o->drop.scale}}),
                                  .bias = address_of(from, o->in[2]),
                                  .coefficients = address_of(from, o->in[CONV_COEFFICIENTS]),
                                  .addend = memory_place(from, o->in[CONV_ADDEND]),
                                  .other = memory_place(from, o->in[3]),
                                  .normalized = memory_place(from, o->in[CONV_NORMALIZED]),
                                  .out = memory_place(from, o->out[0]),
                                  .bare = memory_place(from, o->out[1]),
                                  .pooled_taps = memory_place(from, pools ? o->out[CONV_MOMENTS] : 0),
                                  .moments = address_of(from, pools ? 0 : o->out[CONV_MOMENTS])};
    if (!describe_piped_conv(from, call)) describe_tiles(from, o, call);
    /* Early blocks go wherever there is room, so they would pair up while other multiprocessors get none. */
    if (call->blocks <= from->target->processors)
        call->kernel.shared_bytes = (int)larger(call->kernel.shared_bytes, from->target->shared_bytes / 2 + 1024);
}

void describe_conv_gradients(const call_source *from, kernel_call *call) {
    conv_gradients_args *args = &call->args.conv_gradients;
    int count = 0;
    if (describe_piped_conv_gradients(from, call)) return;
    call->kernel = kernels_for(from->target)->conv_gradients();
    FOR_OPS (o, from->plan, from->launch) {
        conv_tiling tiling = tile_conv_gradient(&from->plan->program, o, from->target);
        int64_t parts = value_in(from, o->out[0])->parts;
        args->jobs[count] = (conv_gradient_job){tiling.geometry,
                                                tiling.table_bytes,
                                                tiling.patch_bytes,
                                                tiling.stage_bytes,
                                                (int32_t)tiling.tiles,
                                                (int32_t)parts,
                                                (int32_t)value_in(from, o->out[0])->stride,
                                                operand_of(from, o->in[0]),
                                                operand_of(from, o->in[1]),
                                                address_of(from, o->out[0]),
                                                address_of(from, o->out[1])};
        call->blocks += parts * tiling.blocks_per_tile;
        call->kernel.shared_bytes = (int)larger(call->kernel.shared_bytes, tiling.shared_bytes);
        args->block_ends[count++] = (int32_t)call->blocks;
    }
}

static void describe_window(const call_source *from, const op *o, kernel_call *call) {
    bool scatters = o->kind == OP_POOL && o->transposed && window_taps(&o->window) <= 16;
    for (const window_axis *a = o->window.axis; a < o->window.axis + 2; a++)
        scatters &= a->stride == a->kernel && !a->padding && a->small == a->large / a->kernel;
    const value *out = value_in(from, scatters ? o->in[0] : o->out[0]);
    int64_t groups = out->rows * out->stride / 8;
    int lanes = 1;
    if (o->kind == OP_POOL && o->variant == POOL_SUM && !o->transposed && window_taps(&o->window) >= 16)
        for (lanes = 8; lanes < BLOCK_THREADS && 4L * lanes < window_taps(&o->window) &&
                        groups * lanes < 512L * from->target->processors;)
            lanes *= 2;
    call->kernel = kernels_for(from->target)->window();
    call->blocks = divide_up(groups * lanes, BLOCK_THREADS);
    call->args.window = (window_args){.window = o->window,
                                      .kind = (int32_t)o->kind,
                                      .variant = o->variant,
                                      .transposed = o->transposed,
                                      .draws = op_draws(o),
                                      .rows = (int32_t)out->rows,
                                      .cols = (int32_t)out->cols,
                                      .lanes = lanes,
                                      .scatters = scatters,
                                      .scalar = scalars_of(from, o->kind == OP_POOL ? o : &(op){.scalar = {1}}),
                                      .in = memory_place(from, o->in[0]),
                                      .taps = memory_place(from, o->transposed ? o->in[1] : o->out[1]),
                                      .out = memory_place(from, o->out[0])};
}

static void describe_norm(const call_source *from, const op *o, kernel_call *call) {
    const value *x = value_in(from, o->in[0]);
    bool measures = o->kind == OP_MOMENTS;
    value_id other = o->in[measures ? 1 : 2];
    int64_t parts = value_in(from, o->out[0])->parts;
    call->kernel = measures ? kernels_for(from->target)->moments() : kernels_for(from->target)->normalize();
    call->blocks = measures ? parts * o->index * divide_up(x->cols, COLUMN_SUM_WIDTH)
                            : divide_up(x->rows * x->stride / 8, BLOCK_THREADS);
    call->args.norm =
        (norm_args){.sets = o->index,
                    .set_rows = (int32_t)(x->rows / o->index),
                    .cols = (int32_t)x->cols,
                    .parts = (int32_t)parts,
                    .function = o->variant,
                    .reads_early = operand_of(from, o->in[0]).is_early && (!other || operand_of(from, other).is_early),
                    .scalar = scalars_of(from, o),
                    .coefficients = address_of(from, o->in[measures ? 2 : 1]),
                    .x = memory_place(from, o->in[0]),
                    .other = memory_place(from, other),
                    .out = memory_place(from, o->out[0])};
}

void describe_image_op(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    (o->kind < OP_MOMENTS ? describe_window : describe_norm)(from, o, call);
}

void describe_coefficients(const call_source *from, kernel_call *call) {
    coefficients_args *args = &call->args.coefficients;
    int count = 0;
    call->kernel = kernels_for(from->target)->coefficients();
    call->threads = COEFFICIENT_THREADS;
    FOR_OPS (o, from->plan, from->launch) {
        args->jobs[count] = norm_job_for(&from->plan->program, from->run, o);
        call->blocks += divide_up((int64_t)o->index * o->window.groups, COEFFICIENT_THREADS / 32);
        args->block_ends[count++] = (int32_t)call->blocks;
    }
}

bool describe_load_pixels(const call_source *from, kernel_call *call) {
    const launch *l = from->launch;
    const op *load = launch_op(from->plan, l), *last = load + l->op_count - 1;
    const value *raw = value_in(from, load->out[0]);
    if (!from->target->fuse || load->kind != OP_LOAD || raw->type == WICK_INT32 || raw->cols > 8) return false;
    bool scales = l->op_count == 2 && last->kind == OP_MAP && last->variant == FN_AFFINE &&
                  last->in[0] == load->out[0] && !raw->stored;
    buffer_args buffer = buffer_of(from, load);
    if ((last != load && !scales) || !value_in(from, last->out[0])->stored || buffer.rows_per_sample < BLOCK_THREADS ||
        (buffer.type != WICK_UINT8 && buffer.type != WICK_BFLOAT16 && buffer.type != WICK_FLOAT32))
        return false;
    int64_t blocks_per_sample = divide_up(buffer.rows_per_sample, (int64_t)BLOCK_THREADS * PIXELS_PER_THREAD);
    call->args.load_pixels = (load_pixels_args){.order = from->run->order,
                                                .buffer = buffer,
                                                .scaling = scalars_of(from, scales ? last : &(op){.scalar = {1, 0}}),
                                                .out = memory_place(from, last->out[0]),
                                                .channels = (int32_t)raw->cols,
                                                .blocks_per_sample = (int32_t)blocks_per_sample,
                                                .reads_early = !from->plan->program.loads_own_stores};
    call->kernel = kernels_for(from->target)->load_pixels();
    call->blocks = raw->rows / buffer.rows_per_sample * blocks_per_sample;
    return true;
}
