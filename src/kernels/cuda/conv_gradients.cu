// The weight gradients of many convolutions. A block keeps its share of one gradient in registers while tiles of
// pixels stream through two stages, and stores that as one part.
#include "kernels/cuda/conv_patch.cuh"

// The patch as a product's right operand, for 16 values of k: a row is a (tap, channel), and k runs over pixels.
// A block's very last slice is all ones, whatever the pixel, which gives the bias's gradient.
template <class T> struct PatchColumns {
    const char *patch, *ones;
    const Slice *slices; // of this warp's rows
    bool ends_in_ones;
    const int *pixels;
    int lane_slices[GRADIENT_WARP_TILES], lane_pixel, next_pixel; // what this lane gives to the tensor cores

    DEVICE PatchColumns(const char *ones, const Slice *slices, bool ends_in_ones)
        : ones(ones), slices(slices), ends_in_ones(ends_in_ones) {
        UNROLLED_FOR (int n = 0; n < GRADIENT_WARP_TILES; n++)
            lane_slices[n] = slices[2 * n + lane_index() / 16].offset;
    }

    DEVICE void seek(const int *sixteen, const int *next) {
        pixels = sixteen;
        lane_pixel = next_pixel;
        next_pixel = next[lane_index() % 16];
    }

    DEVICE bool is_ones(int row) const { return row >= GRADIENT_WARP_TILES * 16 - 8 && ends_in_ones; }

    DEVICE T element(int row, int k) const {
        return is_ones(row)
                   ? T(1.0f)
                   : *reinterpret_cast<const T *>(patch + pixels[k] + slices[row / 8].offset + row % 8 * sizeof(T));
    }
};

template <int ROW_BIT, class T> DEVICE Fragment load_fragment(const PatchColumns<T> &from, int row, int k) {
    if constexpr (sizeof(T) == 4)
        return gather_fragment<ROW_BIT>(from, row, k);
    else
        return load_matrices<true>(from.is_ones(row + (lane_index() & 16) / 2)
                                       ? from.ones
                                       : from.patch + (from.lane_pixel + from.lane_slices[row / 16]));
}

template <class T, int DOWN> struct GradientBlock {
    using E = Real<T>;
    static constexpr int WARP_COLS = GRADIENT_WARP_TILES * 16, SUM_STRIDE = WARP_COLS + 8;
    const conv_gradient_job &job;
    const conv_geometry &g;
    char *shared;
    int part, first_channel;
    Pass<T> pass;
    bool gives_bias;

    DEVICE int rows() const { return round_to(PixelTile::size(g), 16); }
    DEVICE int *pixels() const { return reinterpret_cast<int *>(shared + 16); }
    DEVICE int *tile_rows(int index) const { return pixels() + rows() + index * (rows() + patch_size(g)); }
    DEVICE int *patch_rows(int index) const { return tile_rows(index) + rows(); }
    DEVICE Slice *slices() const { return reinterpret_cast<Slice *>(tile_rows(2)); }
    DEVICE char *stage(int index) const { return shared + job.table_bytes + index * job.stage_bytes; }
    DEVICE int small_row_bytes() const { return (g.channels + 8) * sizeof(T); }

    // The tables for a stage are made one tile ahead of its copies.
    DEVICE void list_rows(int tile_index, int index) const {
        if (tile_index >= job.tiles) return;
        PixelTile tile(g, tile_index);
        list_tile_rows(g, tile, tile_rows(index), rows());
        list_patch_rows(g, tile, pass, false, patch_rows(index));
    }

    DEVICE void start(const PatchShare<T> &share, int tile_index, int index, bool with_large, bool with_small) const {
        constexpr int WIDTH = 16 / sizeof(T);
        if (tile_index >= job.tiles) return;
        char *to = stage(index);
        if (with_large)
            share.for_pixels(g, patch_rows(index),
                             [&](int offset, int entry) { share.copy(to + offset, job.large, entry); });
        int shift = log2_of(g.channels / WIDTH), own = (threadIdx.x & ((1 << shift) - 1)) * WIDTH;
        int bytes = min(max(g.result_channels - first_channel - own, 0), WIDTH) * sizeof(T);
#pragma unroll 2
        for (int pixel = threadIdx.x >> shift; with_small && pixel < rows(); pixel += BLOCK_THREADS >> shift) {
            int row = tile_rows(index)[pixel];
            copy_async(to + job.patch_bytes + pixel * small_row_bytes() + own * sizeof(T),
                       job.small.data + (int64_t(max(row, 0) * job.small.stride) + first_channel + own) * sizeof(T),
                       row < 0 ? 0 : bytes);
        }
    }

    DEVICE void put(int channel, const Slice &slice, int within, const Vector<E, 4> &sums) const {
        int stride = job.weight_stride;
        E *row =
            reinterpret_cast<E *>(job.weights) +
            ((int64_t(part) * g.result_channels + channel) * g.axis[0].kernel * g.axis[1].kernel + slice.tap) * stride;
        if (g.groups == 1) return store(row + slice.channel + within, sums);
        UNROLLED_FOR (int i = 0; i < 4; i++)
            if (int own = channel_in_group(g, slice.channel + within + i, channel); own >= 0) row[own] = sums[i];
    }

    // Adds up the warps that shared the pixels, for the mth 16 channels of each. A thread keeps four columns.
    DEVICE void store_sums(int m, int warps_down, int shares) const {
        const E *sums = reinterpret_cast<const E *>(stage(0));
        uint32_t quads = g.warps_across * (WARP_COLS / 4), rows_at_once = quotient(BLOCK_THREADS, quads),
                 row = quotient(threadIdx.x, quads), col = (threadIdx.x - row * quads) * 4;
        Slice slice = slices()[col / 8];
        bool is_bias = gives_bias && col == quads * 4 - 8;
        if (row >= rows_at_once || (slice.channel == NO_CHANNEL && !is_bias)) return;
        for (; row < warps_down * 16; row += rows_at_once) {
            int channel = first_channel + (row / 16 * DOWN + m) * 16 + row % 16,
                warp = row / 16 * g.warps_across + col / WARP_COLS;
            if (channel >= g.result_channels) continue;
            Vector<E, 4> total = {};
            for (int share = 0; share < shares; share++, warp += warps_down * g.warps_across) {
                auto term = load<E, 4>(sums + (warp * 16 + row % 16) * SUM_STRIDE + col % WARP_COLS);
                UNROLLED_FOR (int i = 0; i < 4; i++) total[i] += term[i];
            }
            if (is_bias)
                reinterpret_cast<E *>(job.bias)[part * round_to(g.result_channels, ROW_ALIGNMENT) + channel] = total[0];
            else
                put(channel, slice, col % 8, total);
        }
    }

    DEVICE void run(const run_args &run) const {
        int warp = __shfl_sync(~0u, warp_index(), 0), warps_down = g.channels / 16 / DOWN,
            shares = CONV_WARPS >> log2_of(warps_down * g.warps_across);
        int across = warp & (g.warps_across - 1), down = warp >> log2_of(g.warps_across) & (warps_down - 1),
            share_of_pixels = warp >> log2_of(g.warps_across * warps_down);
        PatchShare<T> share(pass);
        list_rows(part, 0);
        if (threadIdx.x < 16 / sizeof(T)) reinterpret_cast<T *>(shared)[threadIdx.x] = T(1.0f);
        list_pixels(g, pixels(), rows());
        pass.list_slices(g, slices(), g.warps_across * WARP_COLS / 8);
        __syncthreads();
        start(share, part, 0, job.large.is_early, job.small.is_early);
        list_rows(part + job.parts, 1);
        PatchColumns<T> right(shared, slices() + across * WARP_COLS / 8, across == g.warps_across - 1);
        WarpProduct<T, DOWN, GRADIENT_WARP_TILES> product;
        wait_for_previous(run);
        start(share, part, 0, !job.large.is_early, !job.small.is_early);
        commit_copies();
#pragma unroll 1
        for (int tile = part, index = 0; tile < job.tiles; tile += job.parts, index ^= 1) {
            wait_for_copies<0>();
            __syncthreads();
            start(share, tile + job.parts, index ^ 1, true, true);
            commit_copies();
            list_rows(tile + 2 * job.parts, index);
            SharedOperand<T, true> left{stage(index) + job.patch_bytes + down * DOWN * 16 * sizeof(T),
                                        small_row_bytes()};
            right.patch = stage(index);
            right.next_pixel = pixels()[min(share_of_pixels * 16, rows() - 16) + lane_index() % 16];
            product.add_steps((rows() / 16 - share_of_pixels + shares - 1) >> log2_of(shares),
                              [&](int step, auto visit) {
                                  int k = (share_of_pixels + step * shares) * 16;
                                  right.seek(pixels() + k, pixels() + min(k + shares * 16, rows() - 16));
                                  visit(left.moved(k * left.row_bytes), right);
                              });
        }
        stamp(run, 3);
        UNROLLED_FOR (int m = 0; m < DOWN; m++) {
            __syncthreads();
            product.store_tiles(
                [&](int row, int col) {
                    return reinterpret_cast<E *>(stage(0)) + (warp * 16 + row % 16) * SUM_STRIDE + col;
                },
                m, m + 1);
            __syncthreads();
            store_sums(m, warps_down, shares);
        }
        stamp(run, 4);
    }
};

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS, sizeof(T) == 2 ? 2 : 1)
    conv_gradients_kernel(const __grid_constant__ conv_gradients_args args) {
    begin_kernel(args.run);
    JobBlock own = find_job(args.block_ends, blockIdx.x);
    const conv_gradient_job &job = args.jobs[own.job];
    const conv_geometry &g = job.geometry;
    uint32_t index = own.block;
    auto take = [&](int count, int size) { // the next digit of the block's index, as the first of `size` among `count`
        uint32_t choices = quotient(count + size - 1, size), rest = quotient(index, choices),
                 digit = index - rest * choices;
        index = rest;
        return int(digit) * size;
    };
    int part = take(job.parts, 1), first_channel = take(g.result_channels, g.channels);
    int skipped_down = take(g.axis[0].kernel, g.axis[0].window),
        skipped_across = take(g.axis[1].kernel, g.axis[1].window);
    ChannelRange channels(g, first_channel);
    int channel = channels.first + index * g.chunk;
    if (channel >= channels.end) return wait_for_previous(args.run);
    Pass<T> pass{{TapRange::of<false>(g.axis[0], 0, skipped_down), TapRange::of<false>(g.axis[1], 0, skipped_across)},
                 channel,
                 min(g.chunk, channels.end - channel)};
    bool gives_bias = job.bias && !index && !skipped_down && !skipped_across;
    if (g.channels == 16)
        GradientBlock<T, 1>{job, g, pinned_shared_memory(), part, first_channel, pass, gives_bias}.run(args.run);
    else
        GradientBlock<T, 2>{job, g, pinned_shared_memory(), part, first_channel, pass, gives_bias}.run(args.run);
}

kernel_choice CHOOSER(conv_gradients)() { return choose(conv_gradients_kernel<Narrow>); }
