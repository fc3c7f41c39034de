#include "kernels/cuda/calls.h"

place memory_place(const call_source *from, value_id x) {
    const value *v = value_in(from, x);
    return (place){address_of(from, x), v->rows > 1 ? (int32_t)value_row_bytes(v) : 0, wick_type_size(v->type) == 2,
                   v->watched};
}

buffer_args buffer_of(const call_source *from, const op *o) {
    const binding *bound = &from->run->bindings[o->index];
    int64_t cols = value_in(from, o->kind == OP_LOAD ? o->out[0] : o->in[0])->cols;
    int64_t element = (int64_t)wick_type_size(bound->type), rows_per_sample = bound->sample_size / cols;
    int64_t offsets = (int64_t)(uintptr_t)bound->data | bound->stride | (rows_per_sample > 1 ? cols * element : 0);
    return (buffer_args){bound->data,          bound->stride,    (int32_t)rows_per_sample,
                         (uint8_t)bound->type, (uint8_t)element, offsets % smaller(16, 8 * element) == 0};
}

row_source row_source_of(const call_source *from, value_id x) {
    const value *v = value_in(from, x);
    if (v->producer >= from->launch->first_op)
        return (row_source){buffer_of(from, program_producer(&from->plan->program, x)), from->run->order};
    return (row_source){
        {address_of(from, x), value_row_bytes(v), 1, (uint8_t)v->type, (uint8_t)wick_type_size(v->type), true}};
}

scalar_pair scalars_of(const call_source *from, const op *o) {
    if (from->plan->program.real == WICK_FLOAT64) return (scalar_pair){.f64 = {o->scalar[0], o->scalar[1]}};
    return (scalar_pair){.f32 = {(float)o->scalar[0], (float)o->scalar[1]}};
}

operand_args operand_of(const call_source *from, value_id x) {
    return (operand_args){address_of(from, x), (int32_t)value_in(from, x)->stride,
                          x && plan_can_read_early(from->plan, from->launch, x)};
}

static int64_t count_tiles(int64_t rows, int64_t cols, tile_size size) {
    return divide_up(rows, TILE_HEIGHT(size)) * divide_up(cols, TILE_WIDTH(size));
}

/* The smallest tiles that the GPU can hold all at once, since a small product waits mostly for its loads. */
static void describe_product(const call_source *from, kernel_call *call) {
    const op *first = launch_op(from->plan, from->launch), *o = first + from->launch->op_count - 1;
    const value *out = value_in(from, o->out[0]);
    bool is_int8 = op_is_quantized(o);
    kernel_choice (*choose_product)(tile_size, bool, int64_t) =
        is_int8 ? choose_int8_product : kernels_for(from->target)->product;
    int64_t inner = divide_up(value_in(from, o->in[0])->cols, is_int8 ? 2 : 1),
            part_length = round_up(divide_up(inner, out->parts), 8);
    for (tile_size size = out->parts > 1 ? TILE_MEDIUM : TILE_SMALL; size <= TILE_LARGE; size++) {
        if (size == TILE_WIDE) continue;
        call->kernel = choose_product(size, o->transposed, part_length);
        call->blocks = count_tiles(out->rows, out->cols, size);
        if (call->blocks <= 2 * (int64_t)from->target->processors &&
            call->kernel.shared_bytes <= from->target->shared_bytes)
            break;
    }
    if (count_tiles(out->rows, out->cols, TILE_MEDIUM) > 2 * (int64_t)from->target->processors &&
        describe_piped_product(from, call))
        return;
    if (target_has_huge_tiles(from->target) && (is_int8 || !target_has_pipes(from->target)) && out->parts == 1 &&
        4 * count_tiles(out->rows, out->cols, TILE_HUGE) >= 3 * (int64_t)from->target->processors &&
        3 * count_tiles(out->rows, out->cols, TILE_HUGE) <= call->blocks) {
        call->kernel = choose_product(TILE_HUGE, o->transposed, part_length);
        call->blocks = count_tiles(out->rows, out->cols, TILE_HUGE);
    }
    call->args.product = (product_args){.a = operand_of(from, o->in[0]),
                                        .b = operand_of(from, o->in[1]),
                                        .rows = (int32_t)out->rows,
                                        .cols = (int32_t)out->cols,
                                        .inner = (int32_t)inner,
                                        .function = o->variant,
                                        .tiles = (int32_t)call->blocks,
                                        .part_length = (int32_t)part_length,
                                        .scalar = scalars_of(from, o),
                                        .bias = memory_place(from, o->in[2]),
                                        .other = memory_place(from, o->in[3]),
                                        .out = memory_place(from, o->out[0]),
                                        .bare = memory_place(from, o->out[1]),
                                        .row_scales = (const float *)address_of(from, o->in[PRODUCT_SCALES]),
                                        .col_scales = (const float *)address_of(from, o->in[PRODUCT_WEIGHT_SCALES])};
    if (is_int8) call->args.product.a.stride = call->args.product.b.stride /= 2;
    call->blocks *= out->parts;
    if (out->parts > 1) call->args.product.out.row_bytes = (int32_t)value_row_bytes(out);
    if (first == o) return;
    product_args *args = &call->args.product;
    call->kernel = kernels_for(from->target)->loading_product(inner);
    call->blocks = count_tiles(out->rows, out->cols, TILE_SMALL);
    args->tiles = (int32_t)call->blocks;
    args->order = from->run->order;
    args->buffer = buffer_of(from, first);
    args->scaling = scalars_of(from, first + 1 < o ? first + 1 : &(op){.scalar = {1, 0}});
    if (value_in(from, o->in[0])->stored) args->loaded = memory_place(from, o->in[0]);
}

static void describe_reshape(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    const value *out = value_in(from, o->out[0]);
    call->kernel = kernels_for(from->target)->reshape();
    call->blocks = divide_up(out->rows * divide_up(out->cols, 8), BLOCK_THREADS);
    call->args.reshape = (reshape_args){.in = memory_place(from, o->in[0]),
                                        .out = memory_place(from, o->out[0]),
                                        .in_cols = (int32_t)value_in(from, o->in[0])->cols,
                                        .out_rows = (int32_t)out->rows,
                                        .out_cols = (int32_t)out->cols};
}

static update_spaces spaces_of(const call_source *from) {
    char *const *spaces = from->run->spaces;
    return (update_spaces){spaces[SPACE_WEIGHTS], spaces[SPACE_MOMENT1], spaces[SPACE_MOMENT2], spaces[SPACE_PACKED]};
}

static update_target target_of(const call_source *from, const op *o) {
    const value *weights = value_in(from, o->out[0]);
    int64_t offset = (int64_t)((uintptr_t)address_of(from, o->out[0]) - (uintptr_t)from->run->spaces[SPACE_WEIGHTS]);
    return (update_target){offset, weights->packed_offset,
                           (int16_t)(o->kind == OP_UPDATE  ? o->index
                                     : o->kind == OP_BLEND ? ONLY_BLEND
                                                           : ONLY_PACK),
                           (int16_t)o->variant};
}

static void describe_finish(const call_source *from, finish_args *finish) {
    finish->is_wanted = finish->count = 0;
    finish->summary = from->plan->program.summary;
    FOR_OPS (o, from->plan, from->launch) {
        const value *losses = value_in(from, o->in[0]);
        finish->is_wanted |= o->kind == OP_FINISH;
        if (o->kind == OP_TALLY)
            finish->tallies[finish->count++] = (tally_job){address_of(from, o->in[0]),
                                                           address_of(from, o->in[1]),
                                                           address_of(from, o->in[2]),
                                                           o->scalar[0],
                                                           (int32_t)(losses->rows * losses->parts),
                                                           (int32_t)o->scalar[1]};
    }
}

static int64_t count_gradient_blocks(gradients_args *args, tile_size size) {
    int64_t blocks = 0;
    for (int i = 0; i < args->job_count; i++) {
        const gradient_job *job = &args->jobs[i];
        blocks += job->parts * (job->b_is_wide ? divide_up(job->b_cols, COLUMN_SUM_WIDTH)
                                               : count_tiles(job->a_cols, job->b_cols, size));
        args->block_ends[i] = (int32_t)blocks;
    }
    return blocks;
}

static void add_gradient_job(const call_source *from, gradients_args *args, value_id a, value_id b, value_id result) {
    const value *right = value_in(from, b), *out = value_in(from, result);
    gradient_job *job = &args->jobs[args->job_count++];
    *job = (gradient_job){operand_of(from, a),
                          operand_of(from, b),
                          (int32_t)right->rows,
                          (int32_t)out->rows,
                          (int32_t)out->cols,
                          (uint16_t)out->parts,
                          right->type != from->target->narrow,
                          .stored = address_of(from, result)};
    if (!args->finish.is_wanted) return;
    update_target fused = target_of(from, &from->plan->program.ops.items[out->last_reader]);
    job->optimizer = (int8_t)fused.optimizer;
    job->flags = fused.flags & UPDATE_OF_VECTOR;
    job->offset = fused.offset;
    job->packed_offset = fused.packed_offset;
}

static void describe_gradients(const call_source *from, kernel_call *call) {
    gradients_args *args = &call->args.gradients;
    int64_t inner = 1;
    bool huge = gradients_are_huge(&from->plan->program, launch_op(from->plan, from->launch), from->launch->op_count,
                                   from->target);
    if (huge && target_has_pipes(from->target)) {
        describe_piped_gradients(from, call);
        return;
    }
    bool tall = gradients_are_tall(&from->plan->program, launch_op(from->plan, from->launch), from->launch->op_count,
                                   from->target);
    describe_finish(from, &args->finish);
    args->spaces = spaces_of(from);
    args->job_count = 0;
    FOR_OPS (o, from->plan, from->launch) {
        if (o->kind == OP_OUTER) add_gradient_job(from, args, o->in[0], o->in[1], o->out[0]);
        if (o->kind == OP_OUTER && (huge || tall))
            args->jobs[args->job_count - 1].bias = address_of(from, o->out[1]);
        else if (o->kind == OP_COLUMN_SUMS || (o->kind == OP_OUTER && o->out[1]))
            add_gradient_job(from, args, 0, o->in[0], o->out[o->kind == OP_OUTER]);
        if (o->kind == OP_COLUMN_SUMS && tall) args->jobs[args->job_count - 1].b_is_wide = true;
    }
    for (int i = 0; i < args->job_count; i++) inner = larger(inner, divide_up(args->jobs[i].rows, args->jobs[i].parts));
    int64_t processors = from->target->processors;
    tile_size size = huge                                                       ? TILE_HUGE
                     : tall                                                     ? TILE_LARGE
                     : count_gradient_blocks(args, TILE_MEDIUM) <= processors   ? TILE_MEDIUM
                     : count_gradient_blocks(args, TILE_WIDE) <= 2 * processors ? TILE_WIDE
                                                                                : TILE_LARGE;
    call->blocks = count_gradient_blocks(args, size) + args->finish.is_wanted;
    call->kernel = kernels_for(from->target)->gradients(size, args->finish.is_wanted, inner);
}

static void describe_collect(const call_source *from, kernel_call *call) {
    collect_args *args = &call->args.collect;
    call->kernel = kernels_for(from->target)->collect();
    args->job_count = 0;
    FOR_OPS (o, from->plan, from->launch) {
        const value *terms = value_in(from, o->in[0]);
        int64_t all_parts = terms->parts + (o->in[1] ? value_in(from, o->in[1])->parts : 0);
        args->jobs[args->job_count] = (collect_job){address_of(from, o->in[0]),  address_of(from, o->in[1]),
                                                    address_of(from, o->out[0]), (int32_t)terms->rows,
                                                    (int32_t)terms->cols,        (int32_t)terms->parts,
                                                    all_parts & 0x3fffffff,      o->variant != COLLECT_UNCHECKED,
                                                    address_of(from, o->in[2])};
        call->blocks += divide_up(terms->rows * terms->stride / 4, BLOCK_THREADS / collect_lanes(all_parts));
        args->block_ends[args->job_count++] = (int32_t)call->blocks;
    }
}

static void describe_squares(const call_source *from, kernel_call *call) {
    squares_args *args = &call->args.squares;
    int64_t pieces = 0;
    call->kernel = kernels_for(from->target)->squares();
    call->blocks = SQUARE_PARTS;
    args->job_count = 0;
    args->adds = launch_op(from->plan, from->launch)->index > 0;
    FOR_OPS (o, from->plan, from->launch) {
        int64_t quads = value_in(from, o->in[0])->rows * value_in(from, o->in[0])->stride / 4;
        args->jobs[args->job_count] = (squares_job){address_of(from, o->in[0]), (int32_t)quads};
        args->piece_ends[args->job_count++] = (int32_t)(pieces += divide_up(quads, BLOCK_THREADS));
    }
}

static void describe_update(const call_source *from, kernel_call *call) {
    update_args *args = &call->args.update;
    call->kernel = kernels_for(from->target)->update();
    describe_finish(from, &args->finish);
    args->spaces = spaces_of(from);
    args->job_count = 0;
    FOR_OPS (o, from->plan, from->launch) {
        if (!o->out[0]) continue;
        int64_t quads = value_in(from, o->out[0])->rows * value_in(from, o->out[0])->stride / 4;
        args->jobs[args->job_count] = (update_job){address_of(from, o->in[0]), target_of(from, o), (int32_t)quads,
                                                   (int32_t)value_in(from, o->out[0])->cols, o->scalar[0]};
        call->blocks += divide_up(quads, (int64_t)BLOCK_THREADS * UPDATE_QUADS);
        args->block_ends[args->job_count++] = (int32_t)call->blocks;
    }
    call->blocks += args->finish.is_wanted;
}

void describe_call(const call_source *from, kernel_call *call) {
    call->blocks = 0;
    call->threads = BLOCK_THREADS;
    switch (from->launch->kind) {
    case LAUNCH_CHAIN:
        if (!describe_row_pass(from, call) && !describe_norm_pass(from, call) && !describe_load_pixels(from, call))
            describe_chain(from, call);
        break;
    case LAUNCH_PRODUCT: describe_product(from, call); break;
    case LAUNCH_RESHAPE: describe_reshape(from, call); break;
    case LAUNCH_GRADIENTS: describe_gradients(from, call); break;
    case LAUNCH_COLLECT: describe_collect(from, call); break;
    case LAUNCH_UPDATE: describe_update(from, call); break;
    case LAUNCH_CONV: describe_conv(from, call); break;
    case LAUNCH_IMAGE: describe_image_op(from, call); break;
    case LAUNCH_COEFFICIENTS: describe_coefficients(from, call); break;
    case LAUNCH_CONV_GRADIENTS: describe_conv_gradients(from, call); break;
    case LAUNCH_ATTENTION: describe_attention(from, call); break;
    case LAUNCH_ROW_SUMS: describe_row_sums(from, call); break;
    case LAUNCH_QUANTIZE: describe_quantize(from, call); break;
    case LAUNCH_SQUARES: describe_squares(from, call); break;
    case LAUNCH_TALL_CHAIN: describe_tall_chain(from, call); break;
    case LAUNCH_NARROW_MLP: describe_narrow_mlp(from, call); break;
    case LAUNCH_CALL:
    case LAUNCH_LIBRARY: break;
    }
}
