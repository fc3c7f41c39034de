/* The arguments of the convolutions whose patches come through a pipe. */
#include "kernels/cuda/calls.h"

static void describe_patches(const call_source *from, value_id x, const conv_geometry *g, const patch_ring *ring,
                             const int32_t *skip, const window *w, bool is_large, box_source *source) {
    const tile_axis *down = g->axis, *across = g->axis + 1;
    int64_t pixel = value_row_bytes(value_in(from, x)), line = pixel * (is_large ? w->axis[1].large : w->axis[1].small);
    box_shape shape = {address_of(from, x),
                       2,
                       4,
                       {g->source_channels, across->source, down->source, g->images},
                       {pixel * skip[1], line * skip[0], pixel * window_pixels(w, is_large)},
                       {g->pixel_bytes / 2, across->patch, down->patch, g->tile_images}};
    if (ring->joins_pixels) {
        shape.element = 8;
        shape.sizes[0] = pixel / 8 * shape.sizes[1];
        shape.box[0] = pixel / 8 * shape.box[1];
        shape.sizes[1] = shape.box[1] = 1;
        shape.strides[0] = line;
    }
    from->encode_boxes(&shape, source);
}

static void describe_weights(const call_source *from, const op *o, const piped_conv_tiling *tiling,
                             box_source *source) {
    const conv_geometry *g = &tiling->geometry;
    int64_t row = value_row_bytes(value_in(from, o->in[1])), taps = window_taps(&o->window);
    const char *data = address_of(from, o->in[1]);
    from->encode_boxes(o->transposed ? &(box_shape){data,
                                                    2,
                                                    4,
                                                    {g->result_channels, taps, g->source_channels, 1},
                                                    {row, taps * row, g->source_channels * taps * row},
                                                    {tiling->width, 1, 8L * tiling->layout.box_slices, 1},
                                                    true}
                                     : &(box_shape){data,
                                                    1,
                                                    2,
                                                    {taps * row, g->result_channels},
                                                    {taps * row},
                                                    {BOX_BYTES, tiling->width},
                                                    true},
                       source);
}

bool describe_piped_conv(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    piped_conv_tiling tiling = tile_piped_conv(&from->plan->program, o, from->target);
    if (tiling.cost == INT64_MAX) return false;
    piped_conv_args *args = &call->args.piped_conv;
    const conv_geometry *g = &tiling.geometry;
    const patch_ring *ring = &tiling.layout.ring;
    call->kernel = kernels_for(from->target)->piped_conv(tiling.width, (int)tiling.form);
    call->kernel.shared_bytes = tiling.shared_bytes;
    call->threads = tiling.layout.streams ? PIPE_THREADS : BLOCK_THREADS;
    call->blocks = ring->parts * divide_up(g->result_channels, g->channels);
    args->conv.geometry = *g;
    args->conv.tiles = ring->parts;
    args->layout = tiling.layout;
    describe_patches(from, o->in[0], g, ring, tiling.source_skip, &o->window, !o->transposed, &args->source);
    if (o->in[CONV_IN_ADDEND])
        describe_patches(from, o->in[CONV_IN_ADDEND], g, ring, tiling.source_skip, &o->window, !o->transposed,
                         &args->addend);
    describe_weights(from, o, &tiling, &args->weights);
    return true;
}

static void describe_small_tiles(const call_source *from, value_id x, const conv_geometry *g, box_source *source) {
    const tile_axis *down = g->axis, *across = g->axis + 1;
    int64_t pixel = value_row_bytes(value_in(from, x));
    from->encode_boxes(&(box_shape){address_of(from, x),
                                    2,
                                    4,
                                    {g->result_channels, across->result, down->result, g->images},
                                    {pixel, pixel * across->result, pixel * across->result * down->result},
                                    {g->channels, across->tile, down->tile, g->tile_images},
                                    true},
                       source);
}

bool describe_piped_conv_gradients(const call_source *from, kernel_call *call) {
    piped_conv_gradients_args *args = &call->args.piped_conv_gradients;
    piped_gradient_tiling tilings[MAX_CONV_JOBS];
    const op *first = launch_op(from->plan, from->launch);
    if (!tile_piped_gradients(&from->plan->program, first, from->launch->op_count, from->target, tilings)) return false;
    call->kernel = kernels_for(from->target)->piped_conv_gradients();
    call->threads = GRADIENT_WARPGROUPS * WARPGROUP_THREADS;
    for (int i = 0; i < from->launch->op_count; i++) {
        const op *o = first + i;
        piped_gradient_tiling *tiling = tilings + i;
        tiling->ring.parts = (int32_t)value_in(from, o->out[0])->parts;
        args->jobs[i] =
            (piped_conv_gradient_job){tiling->geometry,
                                      tiling->ring,
                                      tiling->tiles_down,
                                      tiling->shares,
                                      (int32_t)value_in(from, o->out[0])->stride,
                                      operand_of(from, o->in[0]).is_early && operand_of(from, o->in[1]).is_early,
                                      (float *)address_of(from, o->out[0]),
                                      (float *)address_of(from, o->out[1])};
        describe_patches(from, o->in[1], &tiling->geometry, &tiling->ring, tiling->source_skip, &o->window, true,
                         args->large + i);
        describe_small_tiles(from, o->in[0], &tiling->geometry, args->small + i);
        call->blocks += tiling->ring.parts * tiling->blocks_per_tile;
        call->kernel.shared_bytes = (int)larger(call->kernel.shared_bytes, tiling->shared_bytes);
        args->block_ends[i] = (int32_t)call->blocks;
    }
    return true;
}
