// Convolution in either direction, as a product of a staged patch with the weights.
#include "kernels/cuda/conv_epilogue.cuh"

// The patch as a product's left operand, for 16 values of k: a row is a pixel, and k runs over two slices.
template <class T, int DOWN> struct PatchRows {
    const char *patch;
    const int *pixels; // of this warp's rows
    const Slice *slices;
    int lane_pixels[DOWN]; // of the rows whose addresses this lane gives to the tensor cores
    int lane_slices[2], next_slices[2];

    DEVICE PatchRows(const char *patch, const int *pixels) : patch(patch), pixels(pixels) {
        UNROLLED_FOR (int m = 0; m < DOWN; m++) lane_pixels[m] = pixels[m * 16 + lane_index() % 16];
    }

    DEVICE void look_ahead(const Slice *pair) {
        UNROLLED_FOR (int i = 0; i < 2; i++)
            next_slices[i] = sizeof(T) == 2 ? pair[lane_index() / 16].offset : pair[i].offset + lane_index() / 16 * 16;
    }

    // Past the table's end it reads the patch, and never uses that.
    DEVICE void seek(const Slice *pair) {
        slices = pair;
        UNROLLED_FOR (int i = 0; i < 2; i++) lane_slices[i] = next_slices[i];
        look_ahead(pair + 2);
    }

    DEVICE T element(int row, int k) const {
        return *reinterpret_cast<const T *>(patch + pixels[row] + slices[k / 8].offset + k % 8 * sizeof(T));
    }
};

template <int ROW_BIT, class T, int DOWN>
DEVICE Fragment load_fragment(const PatchRows<T, DOWN> &from, int row, int k) {
    return load_matrices<false>(from.patch + (from.lane_pixels[row / 16] + from.lane_slices[k / 8]));
}

// What a block has in shared memory during one pass.
template <class T, bool TRANSPOSED> struct ConvStage {
    const conv_args &args;
    const conv_geometry &g;
    int first_channel;
    Slice *slices;
    int *patch_rows;
    char *patch;
    Pass<T> pass;

    DEVICE int inner() const { return round_to(pass.slices(g), 2) * 8; }
    DEVICE char *addend_patch() const { return patch + args.patch_bytes; }

    // They are [channel][k], or [k][channel] when the weights are read the other way.
    DEVICE SharedOperand<T, TRANSPOSED> weights() const {
        return {patch + (args.in_addend.data ? 2 : 1) * args.patch_bytes,
                TRANSPOSED ? (g.channels + 8) * int(sizeof(T)) : inner() * int(sizeof(T)) + 16};
    }

    DEVICE const char *weight_at(int small_channel, int tap, int large_channel) const {
        return args.weights.data +
               ((int64_t(small_channel) * g.axis[0].kernel * g.axis[1].kernel + tap) * args.weights.stride +
                large_channel) *
                   sizeof(T);
    }

    // Groups become a block-diagonal matrix.
    DEVICE void stage_grouped_weights() const {
        for (int index = threadIdx.x; index < inner() * g.channels; index += BLOCK_THREADS) {
            int own = index & (g.channels - 1), k = index >> (log2_of(g.channels)), result = first_channel + own,
                source = slices[k / 8].channel + k % 8;
            int within = channel_in_group(g, source, result);
            const char *from = TRANSPOSED
                                   ? weight_at(source, slices[k / 8].tap, result % (g.result_channels / g.groups))
                                   : weight_at(result, slices[k / 8].tap, within);
            *reinterpret_cast<T *>(const_cast<char *>(weights().address(own, k))) =
                within < 0 ? T(0.0f) : *reinterpret_cast<const T *>(from);
        }
    }

    DEVICE void stage_weights() const {
        constexpr int WIDTH = 16 / sizeof(T);
        if (g.groups > 1) return stage_grouped_weights();
        SharedOperand<T, TRANSPOSED> to = weights();
        auto copy = [&](int own, int k, const char *from, bool exists) {
            copy_async(const_cast<char *>(to.address(own, k)), from, exists ? 16 : 0);
        };
        if (TRANSPOSED) {
            int shift = log2_of(g.channels / WIDTH), own = (threadIdx.x & ((1 << shift) - 1)) * WIDTH;
#pragma unroll 2
            for (int k = threadIdx.x >> shift; k < inner(); k += BLOCK_THREADS >> shift) {
                int source = slices[k / 8].channel + k % 8;
                bool exists = source < g.source_channels && first_channel + own < g.result_channels;
                copy(own, k, weight_at(exists ? source : 0, slices[k / 8].tap, first_channel + own), exists);
            }
            return;
        }
        int64_t step = weight_at(CONV_WARPS, 0, 0) - args.weights.data;
        for (int k = lane_index() * WIDTH; k < inner(); k += 32 * WIDTH) {
            bool exists = slices[k / 8].channel != NO_CHANNEL;
            const char *from =
                weight_at(first_channel + warp_index(), slices[k / 8].tap, exists ? slices[k / 8].channel + k % 8 : 0);
#pragma unroll 2
            for (int own = warp_index(); own < g.channels; own += CONV_WARPS, from += step)
                copy(own, k, from, exists && first_channel + own < g.result_channels);
        }
    }

    // Starts the copies of those patches that may be read early, or of the rest.
    DEVICE void start(const PatchShare<T> &share, bool early, bool late) const {
        auto is_due = [&](const operand_args &value) { return value.data && (value.is_early ? early : late); };
        bool source = is_due(args.source), addend = is_due(args.in_addend);
        if (source || addend)
            share.for_pixels(g, patch_rows, [&](int offset, int entry) {
                if (source) share.copy(patch + offset, args.source, entry);
                if (addend) share.copy(addend_patch() + offset, args.in_addend, entry);
            });
    }

    // Each thread normalises what it copied. Padding stays zero.
    DEVICE void normalize(const PatchShare<T> &share) const {
        PieceNorm<T> norm(args, share.channel);
        wait_for_copies<0>();
        share.for_pixels(g, patch_rows, [&](int offset, int entry) {
            if (entry < 0) return;
            auto narrow = norm.of(patch + offset, addend_patch() + offset, args.in_addend.data);
            store(patch + offset, narrow);
            if (entry >= OWN_PIXEL) store(args.in_result + share.offset_in(args.source, entry), narrow);
        });
    }
};

template <class T, warp_shape SHAPE, bool TRANSPOSED>
__global__ void __launch_bounds__(BLOCK_THREADS, sizeof(T) == 8 ? 1 : 2)
    conv_kernel(const __grid_constant__ conv_args args) {
    constexpr int DOWN = WARP_DOWN(SHAPE), ACROSS = WARP_ACROSS(SHAPE);
    begin_kernel(args.run);
    const conv_geometry &g = args.geometry;
    uint32_t channel_tiles = (g.result_channels + g.channels - 1) >> (log2_of(g.channels));
    int tile_index = channel_tiles > 1 ? quotient(blockIdx.x, channel_tiles) : blockIdx.x,
        first_channel = (blockIdx.x - tile_index * channel_tiles) * g.channels;
    int rows = round_to(PixelTile::size(g), DOWN * 16), warp = __shfl_sync(~0u, warp_index(), 0);
    int row = (warp >> (log2_of(g.warps_across))) * DOWN * 16, col = (warp & (g.warps_across - 1)) * ACROSS * 16;
    char *shared = pinned_shared_memory();
    int *tile_rows = reinterpret_cast<int *>(shared), *pixels = tile_rows + rows, *patch_rows = pixels + rows;
    const PixelTile tile(g, tile_index);
    const ChannelRange channels(g, first_channel);
    const ConvEpilogue<T> epilogue{args, g, tile, tile_rows, reinterpret_cast<Real<T> *>(pixels), first_channel};
    WarpProduct<T, DOWN, ACROSS> product;
    bool has_waited = false, is_first_pass = true;
    for (int skipped[2] = {0, 0}, channel = channels.first;;) {
        Pass<T> pass{{TapRange::of<TRANSPOSED>(g.axis[0], tile.phase[0], skipped[0]),
                      TapRange::of<TRANSPOSED>(g.axis[1], tile.phase[1], skipped[1])},
                     channel,
                     min(g.chunk, channels.end - channel)};
        if (pass.taps[0].count <= 0 || pass.taps[1].count <= 0) break;
        ConvStage<T, TRANSPOSED> stage{args,          g,
                                       first_channel, reinterpret_cast<Slice *>(patch_rows + patch_size(g)),
                                       patch_rows,    shared + args.table_bytes,
                                       pass};
        PatchShare<T> share(pass);
        int inner = stage.inner();
        pass.list_slices(g, stage.slices, inner / 8);
        __syncthreads();
        // The weights are the most to fetch, so they are on their way while the tables of rows are made.
        if (!has_waited && !args.weights.is_early) {
            wait_for_previous(args.run);
            has_waited = true;
        }
        stage.stage_weights();
        if (is_first_pass) list_pixels(g, pixels, rows);
        if (is_first_pass) list_tile_rows(g, tile, tile_rows, rows);
        is_first_pass = false;
        list_patch_rows(g, tile, pass, args.in_result && !first_channel, patch_rows);
        __syncthreads();
#pragma unroll 1
        for (bool early = true;; early = false) {
            stage.start(share, early, has_waited);
            if (has_waited) break;
            epilogue.prefetch();
            wait_for_previous(args.run);
            has_waited = true;
        }
        commit_copies();
        if (args.in_coefficients) stage.normalize(share);
        wait_for_copies<0>();
        __syncthreads();
        stamp(args.run, 3);
        if (row < rows) {
            PatchRows<T, DOWN> left(stage.patch, pixels + row);
            SharedOperand<T, TRANSPOSED> right = stage.weights();
            right.at = right.address(col, 0);
            left.look_ahead(stage.slices);
            product.add_steps(inner / 16, [&](int step, auto visit) {
                left.seek(stage.slices + 2 * step);
                visit(left, SharedOperand<T, TRANSPOSED>{right.address(0, 16 * step), right.row_bytes});
            });
        }
        __syncthreads();
        if ((channel += g.chunk) < channels.end) continue;
        channel = channels.first;
        bool row_goes_on = pass.taps[1].count > g.axis[1].window;
        if (!row_goes_on && pass.taps[0].count <= g.axis[0].window) break;
        skipped[0] += row_goes_on ? 0 : g.axis[0].window;
        skipped[1] = row_goes_on ? skipped[1] + g.axis[1].window : 0;
    }
    if (is_first_pass) { // a phase without taps
        list_tile_rows(g, tile, tile_rows, rows);
        wait_for_previous(args.run);
        __syncthreads();
    }
    stamp(args.run, 4);
    if (row < rows) product.store_tiles([&](int r, int c) { return epilogue.sums_at(row + r, col + c); });
    epilogue.run(tile_index, rows);
    stamp(args.run, 5);
}

template <class T, warp_shape SHAPE> static kernel_choice choose_conv(bool transposed) {
    return choose(transposed ? conv_kernel<T, SHAPE, true> : conv_kernel<T, SHAPE, false>);
}

kernel_choice CHOOSER(conv)(warp_shape shape, bool transposed) {
    return with_narrow([&](auto type) {
        using T = decltype(type);
        if constexpr (CONV_WARP_TILES(sizeof(T)) >= 8) {
            if (shape == WARP_4_BY_2) return choose_conv<T, WARP_4_BY_2>(transposed);
            if (shape == WARP_2_BY_4) return choose_conv<T, WARP_2_BY_4>(transposed);
        }
        if constexpr (CONV_WARP_TILES(sizeof(T)) >= 4) {
            if (shape == WARP_4_BY_1) return choose_conv<T, WARP_4_BY_1>(transposed);
            if (shape == WARP_2_BY_2) return choose_conv<T, WARP_2_BY_2>(transposed);
        }
        return choose_conv<T, WARP_2_BY_1>(transposed);
    });
}
