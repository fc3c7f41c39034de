// The weight gradients of many convolutions on Hopper. A product's rows are slices of the patch, its columns are the
// small image's channels, and k runs over a tile's pixels. A block keeps its sums in registers, and stores one part.
#include "kernels/cuda/conv_boxes.cuh"

constexpr int THREADS = GRADIENT_WARPGROUPS * WARPGROUP_THREADS;

template <class T> struct PipedGradientBlock {
    const run_args &run;
    const piped_conv_gradient_job &job;
    const box_source &large, &small;
    PipeGates &gates;
    char *shared;
    int part, first_channel, first_source;
    const conv_geometry &g = job.geometry;
    const patch_ring &ring = job.ring;
    int rows = round_to(PixelTile::size(g), 16);
    int tap_slices = (min(g.chunk, g.source_channels - first_source) + 7) / 8;
    // The slice after these is all ones, whatever the pixel, which gives the bias's gradient.
    int slices = g.axis[0].kernel * g.axis[1].kernel * tap_slices;
    int warp = __shfl_sync(~0u, warp_index(), 0), group = warp / 4;

    DEVICE char *stage(int index) const { return shared + index * ring.stage_bytes; }
    DEVICE char *ones() const { return stage(ring.stages); }
    DEVICE int *pixels() const { return reinterpret_cast<int *>(ones() + 16); }

    // A warp has two slices of each tile.
    DEVICE int slice_of(int tile, int second) const {
        return ((job.shares > 1 ? 0 : group * job.tiles_down) + tile) * 8 + warp % 4 * 2 + second;
    }

    DEVICE void copy_tile(int tile_index, int index) const {
        PixelTile tile(g, tile_index);
        TapRange taps[2] = {TapRange::of<false>(g.axis[0], 0, 0), TapRange::of<false>(g.axis[1], 0, 0)};
        expect_boxes(gates.filled + index, patch_box_bytes(g) + PixelTile::size(g) * g.channels * int(sizeof(T)));
        copy_patch(stage(index), large, g, ring, PatchPlace(g, tile, taps, false).first, first_source,
                   gates.filled + index);
        copy_box(stage(index) + ring.patch_bytes, &small,
                 int4{first_channel, tile.first.x, tile.first.y, tile.first.image}, gates.filled + index);
    }

    DEVICE void begin() const {
        if (threadIdx.x == 32) prefetch_map(&large), prefetch_map(&small);
        if (threadIdx.x < 8) reinterpret_cast<T *>(ones())[threadIdx.x] = T(1.0f);
        list_pixels(g, pixels(), rows + 32 * GRADIENT_WARPGROUPS, THREADS);
        // No box reaches the rows that fill up the last step.
        int piece = PixelTile::size(g) * (g.channels / 8) + threadIdx.x;
        for (int index = 0; index < ring.stages && piece < rows * (g.channels / 8); index++)
            store(stage(index) + ring.patch_bytes + piece * 16, Vector<uint32_t, 4>{});
        gates.make(THREADS / 32);
        if (!job.reads_early) wait_for_previous(run);
        for (int index = 0; threadIdx.x == 0 && index < ring.stages && part + index * ring.parts < ring.tiles; index++)
            copy_tile(part + index * ring.parts, index);
        if (job.reads_early) wait_for_previous(run);
        __syncwarp();
    }

    template <int WIDTH, int DOWN> DEVICE void multiply(float *sums) const {
        int offsets[DOWN], moves[DOWN];
        UNROLLED_FOR (int m = 0; m < DOWN; m++) {
            int slice = slice_of(m, lane_index() / 8 % 2), tap = quotient(slice, tap_slices),
                y = quotient(tap, g.axis[1].kernel);
            moves[m] = slice < slices;
            offsets[m] =
                moves[m]
                    ? (y * g.axis[0].tap_step * g.axis[1].patch + (tap - y * g.axis[1].kernel) * g.axis[1].tap_step) *
                              g.pixel_bytes +
                          (slice - tap * tap_slices) * 16
                    : int(ones() - shared);
        }
        int first = job.shares > 1 ? group * 16 : 0, apart = job.shares * 16,
            steps = quotient(rows - first + apart - 16, apart);
        const int *table = pixels() + first + lane_index() / 16 * 8 + lane_index() % 8;
        Pipe pipe{gates, ring.stages};
#pragma unroll 1
        for (int tile = part; tile < ring.tiles; tile += ring.parts, pipe.advance()) {
            int start = pipe.stage * ring.stage_bytes, pixel = start + *table;
            const char *right = stage(pipe.stage) + ring.patch_bytes;
            pipe.await();
            multiply_in_turns<DOWN, DOWN * WIDTH / 2>(
                steps, sums,
                [&](int step, Fragment *to) {
                    UNROLLED_FOR (int m = 0; m < DOWN; m++)
                        to[m] = load_matrices<true>(shared + (offsets[m] + moves[m] * pixel));
                    pixel = start + table[(step + 1) * apart];
                },
                [&](int step, int, Fragment *from) {
                    UNROLLED_FOR (int m = 0; m < DOWN; m++)
                        multiply_fragment<T, WIDTH, true, 2 * WIDTH>(sums + m * WIDTH / 2, from[m], right,
                                                                     first + step * apart);
                },
                [] {});
            pipe.release(pipe.stage);
            if (int later = tile + ring.stages * ring.parts; threadIdx.x == THREADS - 32 && later < ring.tiles) {
                wait_at(gates.emptied + pipe.stage, pipe.parity);
                copy_tile(later, pipe.stage);
            }
            __syncwarp();
        }
    }

    // Leaves the total with the first warpgroup.
    template <int COUNT> DEVICE void add_shares(float *sums) const {
        float *others = reinterpret_cast<float *>(shared) + threadIdx.x % WARPGROUP_THREADS;
        __syncthreads();
        if (group)
            UNROLLED_FOR (int i = 0; i < COUNT; i++) others[((group - 1) * COUNT + i) * WARPGROUP_THREADS] = sums[i];
        __syncthreads();
        if (!group)
            UNROLLED_FOR (int i = 0; i < (GRADIENT_WARPGROUPS - 1) * COUNT; i++)
                sums[i % COUNT] += others[i * WARPGROUP_THREADS];
    }

    template <int WIDTH> DEVICE void store_slice(int slice, const float *sums) const {
        int tap = quotient(slice, tap_slices), channel = first_channel + lane_index() % 4 * 2;
        int all_taps = g.axis[0].kernel * g.axis[1].kernel, stride = slice < slices ? all_taps * job.weight_stride : 1;
        if (slice >= slices && (slice > slices || !job.bias || first_source || lane_index() >= 4)) return;
        float *to =
            slice < slices
                ? job.weights + (int64_t(part) * g.result_channels + channel) * stride +
                      (tap * job.weight_stride + first_source + (slice - tap * tap_slices) * 8 + lane_index() / 4)
                : job.bias + part * round_to(g.result_channels, ROW_ALIGNMENT) + channel;
        UNROLLED_FOR (int i = 0; i < WIDTH / 4; i++)
            if (int own = i / 2 * 8 + i % 2; channel + own < g.result_channels)
                to[own * stride] = sums[i / 2 * 4 + i % 2];
    }

    template <int WIDTH, int DOWN> DEVICE void add_up() const {
        float sums[DOWN * WIDTH / 2] = {};
        multiply<WIDTH, DOWN>(sums);
        stamp(run, 3);
        if (job.shares > 1) add_shares<DOWN * WIDTH / 2>(sums);
        if (job.shares > 1 && group) return;
        UNROLLED_FOR (int i = 0; i < 2 * DOWN; i++)
            store_slice<WIDTH>(slice_of(i / 2, i % 2), sums + i / 2 * WIDTH / 2 + i % 2 * 2);
        stamp(run, 4);
    }

    template <int WIDTH> DEVICE void add_up() const {
        if (job.tiles_down == 1) return add_up<WIDTH, 1>();
        if (job.tiles_down == 2) return add_up<WIDTH, 2>();
        add_up<WIDTH, GRADIENT_TILES_DOWN>();
    }
};

template <class T>
__global__ void __launch_bounds__(THREADS, 1)
    piped_conv_gradients_kernel(const __grid_constant__ piped_conv_gradients_args args) {
    if constexpr (HAS_WARPGROUPS) {
        __shared__ PipeGates gates;
        begin_kernel(args.run);
        JobBlock own = find_job(args.block_ends, blockIdx.x);
        const piped_conv_gradient_job &job = args.jobs[own.job];
        const conv_geometry &g = job.geometry;
        int rest = quotient(own.block, job.ring.parts),
            channel_tiles = (g.result_channels + g.channels - 1) >> log2_of(g.channels),
            chunk = quotient(rest, channel_tiles);
        PipedGradientBlock<T> block{args.run,
                                    job,
                                    args.large[own.job],
                                    args.small[own.job],
                                    gates,
                                    pinned_shared_memory(PANEL_ALIGNMENT),
                                    own.block - rest * job.ring.parts,
                                    (rest - chunk * channel_tiles) * g.channels,
                                    chunk * g.chunk};
        block.begin();
        if (g.channels == 16) return block.template add_up<16>();
        if (g.channels == 32) return block.template add_up<32>();
        block.template add_up<64>();
    }
}

kernel_choice CHOOSER(piped_conv_gradients)() {
    return with_narrow([](auto type) {
        if constexpr (sizeof(type) == 2)
            return choose(piped_conv_gradients_kernel<decltype(type)>);
        else
            return kernel_choice{};
    });
}
