// Convolution in either direction on Hopper. In each round a warp loads its pixels' rows of the patch as a warpgroup's
// left operand, and then finishes those pixels by itself.
#include "kernels/cuda/conv_boxes.cuh"
#include "kernels/cuda/conv_pixel.cuh"

// Weights that stay have only the first gate.
struct ConvGates {
    PipeGates patches;
    uint64_t filled[MAX_WEIGHT_STAGES], emptied[MAX_WEIGHT_STAGES];
};

static_assert(sizeof(ConvGates) == CONV_GATE_BYTES, "the planner leaves other room");

// A warp's sums pass through shared memory, after which a lane has the same eight channels of a few pixels.
template <class T, int WIDTH, piped_form FORM> struct WarpEpilogue {
    static constexpr int PIXELS = WARP_PIXELS(WIDTH), STRIDE = SUM_STRIDE_FOR(WIDTH), TURNS = PIXELS * WIDTH / 256;
    static constexpr int AHEAD = NEEDS_PROCESSOR(WIDTH, FORM) ? TURNS : 2, BIAS_ROW = COEFFICIENT_WEIGHT + 1,
                         PIVOT_ROW = FORM == PIPED_BACKWARDS ? COEFFICIENT_CENTRE : BIAS_ROW + 1;
    using Values = Vector<float, 8>;
    using Operands = typename PixelEpilogue<T>::Operands;
    const conv_args &args;
    float *all_sums;
    int first_channel;
    int shift = log2_of(args.geometry.channels / 8), own = (threadIdx.x & ((1 << shift) - 1)) * 8;
    PixelEpilogue<T> each{args, first_channel + own};
    ChannelSums<float> moments{};

    DEVICE float *sums() const { return all_sums + warp_index() * PIXELS * STRIDE; }
    // Rows of WIDTH values: a given norm's coefficients, the bias, the pivot, and room for the moments.
    DEVICE float *constants(int row) const { return all_sums + CONV_WARPS * PIXELS * STRIDE + row * WIDTH; }
    DEVICE int pixel_in(int turn) const { return (lane_index() >> shift) + turn * (32 >> shift); }
    DEVICE Values sums_of(int pixel) const { return load<float, 8>(sums() + pixel * STRIDE + own); }

    // Lane i has the row of the warp's pixel i.
    DEVICE int row_of(int pixel, int lane_row) const {
        int row = __shfl_sync(~0u, lane_row, pixel % 32);
        return pixel < PIXELS && each.col < each.cols() ? row : -1;
    }

    // All threads call it.
    DEVICE void begin() {
        if (!args.bias && !args.coefficients) return;
        int row = threadIdx.x / (WIDTH / 4), channel = threadIdx.x % (WIDTH / 4) * 4,
            stride = round_to(each.cols(), ROW_ALIGNMENT);
        const char *from = row == BIAS_ROW     ? args.bias
                           : args.coefficients ? args.coefficients + row * stride * sizeof(float)
                                               : nullptr;
        Vector<float, 4> values = {};
        if (row <= BIAS_ROW && from && first_channel + channel < stride)
            values = load<float, 4>(from + (first_channel + channel) * sizeof(float));
        clear_from(values, each.cols() - first_channel - channel);
        if (row <= BIAS_ROW) store(constants(row) + channel, values);
        sync_first_threads<BLOCK_THREADS>();
    }

    DEVICE Values pivot() const { return load<float, 8>(constants(PIVOT_ROW) + own); }
    DEVICE Values bias() const { return args.bias ? load<float, 8>(constants(BIAS_ROW) + own) : Values{}; }

    DEVICE void fetch(int lane_row, Operands *operands, int first, int end) const {
        if constexpr (FORM == PIPED_BACKWARDS || FORM == PIPED_FOLDED)
            UNROLLED_FOR (int turn = first; turn < end; turn++)
                if (int row = row_of(pixel_in(turn), lane_row); row >= 0)
                    each.fetch(row, FORM == PIPED_BACKWARDS, operands[turn]);
    }

    DEVICE void put(const float *from) const {
        __syncwarp();
        float *to = sums() + lane_index() / 4 * STRIDE + lane_index() % 4 * 2;
        UNROLLED_FOR (int i = 0; i < PIXELS * WIDTH / 32; i += 2)
            store(to + (i / (WIDTH / 2) * 16 + i / 2 % 2 * 8) * STRIDE + i % (WIDTH / 2) / 4 * 8,
                  Vector<float, 2>{{from[i], from[i + 1]}});
        __syncwarp();
    }

    // All threads call it, once the block's first pixel is there.
    DEVICE void take_pivot() {
        if (FORM != PIPED_FORWARDS || !args.moments) return;
        if (threadIdx.x < 1 << shift)
            store(constants(PIVOT_ROW) + own, each.takes_pivot() ? each.sum_of(sums_of(0), bias()) : Values{});
        sync_first_threads<BLOCK_THREADS>();
    }

    template <class Visit> DEVICE void for_results(int lane_row, Visit visit) const {
        UNROLLED_FOR (int turn = 0; turn < TURNS; turn++)
            if (int row = row_of(pixel_in(turn), lane_row); row >= 0) visit(turn, row, sums_of(pixel_in(turn)));
    }

    DEVICE void pool(int lane_row, int windows) const {
        int taps = args.pool[0] * args.pool[1];
#pragma unroll 1
        for (int turn = 0; turn * (32 >> shift) < windows; turn++) {
            int first = pixel_in(turn) * taps, row = row_of(first, lane_row);
            if (row < 0) continue;
            each.template pool<true>(row, bias(), [&](auto visit) {
#pragma unroll 2
                for (int tap = 0; tap < taps; tap++) visit(sums_of(first + tap));
            });
        }
    }

    DEVICE void run(int lane_row, Operands *operands, int windows) {
        fetch(lane_row, operands, AHEAD, TURNS);
        moments.pivot = pivot();
        if constexpr (FORM == PIPED_BACKWARDS) {
            for_results(lane_row, [&](int turn, int row, const Values &values) {
                each.backwards(row, values, operands[turn], moments);
            });
        } else if constexpr (FORM == PIPED_POOLED) {
            pool(lane_row, windows);
        } else if constexpr (FORM == PIPED_FORWARDS) {
            Values biases = bias();
            for_results(lane_row, [&](int, int row, const Values &values) {
                each.forwards(row, each.sum_of(values, biases), moments);
            });
        } else {
            Values biases = bias();
            Coefficients<float, 8> norm(reinterpret_cast<const char *>(constants(0)), WIDTH, own);
            for_results(lane_row, [&](int turn, int row, const Values &values) {
                each.folded(row, each.sum_of(values, biases), operands[turn], norm);
            });
        }
    }

    DEVICE bool measures() const { return (FORM == PIPED_FORWARDS || FORM == PIPED_BACKWARDS) && args.moments; }

    DEVICE void end(int part, int pixels) {
        moments.pivot = pivot();
        if (measures()) each.store_moments(moments, constants(BIAS_ROW + 2), first_channel, part, pixels);
    }
};

template <class T, int WIDTH, piped_form FORM> struct ConvBlock {
    static constexpr bool TRANSPOSED = FORM == PIPED_BACKWARDS;
    static constexpr int PIXELS = WARP_PIXELS(WIDTH), DOWN = PIXELS / 16, WEIGHT_BYTES = WIDTH * BOX_BYTES;
    using Epilogue = WarpEpilogue<T, WIDTH, FORM>;
    const piped_conv_args &all;
    char *shared;
    int part, first_channel;
    const conv_args &args = all.conv;
    const conv_geometry &g = args.geometry;
    const piped_conv_layout &layout = all.layout;
    const patch_ring &ring = layout.ring;
    ConvGates &gates = *reinterpret_cast<ConvGates *>(shared + layout.slices_offset - sizeof(ConvGates));
    PixelTile tile{g, uint32_t(part)};
    TapRange taps[2] = {TapRange::of<TRANSPOSED>(g.axis[0], tile.phase[0], 0),
                        TapRange::of<TRANSPOSED>(g.axis[1], tile.phase[1], 0)};
    int slices = __shfl_sync(~0u, taps[0].count *taps[1].count *layout.tap_slices, 0);
    int steps = (slices + 3) / 4; // of half a panel
    int weight_stage = 0, weight_parity = 0;

    DEVICE char *patch(int stage) const { return shared + layout.patch_offset + stage * ring.stage_bytes; }
    DEVICE int *slice_offsets() const { return reinterpret_cast<int *>(shared + layout.slices_offset); }

    DEVICE void next_weights() {
        if (++weight_stage == layout.weight_stages) weight_stage = 0, weight_parity ^= 1;
    }

    // Of 16 bytes within a pixel.
    DEVICE int offset_of_piece(int piece) const {
        int chunk = ring.chunks > 1 ? quotient(piece, g.chunk / 8) : 0;
        return chunk * ring.chunk_bytes + (piece - chunk * (g.chunk / 8)) * 16;
    }

    struct SliceAt {
        int y, x, piece;
    };

    DEVICE SliceAt slice_at(int slice) const {
        int tap = quotient(slice, layout.tap_slices), y = quotient(tap, taps[1].count);
        return {y, tap - y * taps[1].count, slice - tap * layout.tap_slices};
    }

    // A lane's two slices of a step are neighbours in the table. Padding has zeros as weights, and reads the first.
    DEVICE void list_slices() const {
        for (int index = threadIdx.x; slices && index < 4 * steps + 8; index += WARPGROUP_THREADS) {
            SliceAt at = slice_at(index);
            slice_offsets()[(index & ~3) + index % 2 * 2 + index / 2 % 2] =
                index < slices && at.piece * 8 < g.source_channels
                    ? (at.y * g.axis[0].tap_step * g.axis[1].patch + at.x * g.axis[1].tap_step) * g.pixel_bytes +
                          offset_of_piece(at.piece)
                    : 0;
        }
    }

    DEVICE void copy_weight_box(int stage, int panel, int box, uint64_t *gate) const {
        char *to = shared + stage * WEIGHT_BYTES;
        if (!TRANSPOSED) return copy_box(to, &all.weights, first_channel, panel * BOX_BYTES, gate);
        int slice = panel * 8 + box * layout.box_slices;
        SliceAt at = slice_at(slice);
        int tap = (taps[0].first + at.y * taps[0].step) * g.axis[1].kernel + taps[1].first + at.x * taps[1].step;
        copy_box(to + box * layout.box_slices * (WEIGHT_BYTES / 8), &all.weights,
                 int4{first_channel, slice < slices ? tap : -1, at.piece * 8, 0}, gate);
    }

    DEVICE int box_shift() const { return TRANSPOSED ? 3 - log2_of(layout.box_slices) : 0; }

    // A whole warp calls this or the next, and each lane takes boxes.
    DEVICE void copy_weights() const {
        int panels = (steps + 1) / 2;
        if (lane_index() == 0) expect_boxes(gates.filled, panels * WEIGHT_BYTES);
        __syncwarp();
#pragma unroll 1
        for (int box = lane_index(); box >> box_shift() < panels; box += 32)
            copy_weight_box(box >> box_shift(), box >> box_shift(), box & ((1 << box_shift()) - 1), gates.filled);
    }

    DEVICE void stream_weights() {
        int panels = (steps + 1) / 2, box = lane_index() & ((1 << box_shift()) - 1), own = lane_index() >> box_shift();
        int at_once = min(layout.weight_stages / 4, 32 >> box_shift());
#pragma unroll 1
        for (int index = part; index < ring.tiles; index += ring.parts)
#pragma unroll 1
            for (int first = 0; first < panels; first += at_once) {
                int count = min(at_once, panels - first), stage = weight_stage + own, parity = weight_parity;
                if (stage >= layout.weight_stages) stage -= layout.weight_stages, parity ^= 1;
                if (own < count && !box) {
                    wait_at(gates.emptied + stage, parity ^ 1);
                    expect_boxes(gates.filled + stage, WEIGHT_BYTES);
                }
                __syncwarp();
                if (own < count) copy_weight_box(stage, first + own, box, gates.filled + stage);
                if ((weight_stage += count) >= layout.weight_stages)
                    weight_stage -= layout.weight_stages, weight_parity ^= 1;
            }
    }

    DEVICE Pixel patch_of(int tile_index) const { return PatchPlace(g, PixelTile(g, tile_index), taps, false).first; }

    DEVICE void copy_patches(Pixel first, int stage) const {
        uint64_t *gate = gates.patches.filled + stage;
        expect_boxes(gate, (args.in_addend.data ? 2 : 1) * ring.chunks * patch_box_bytes(g));
#pragma unroll 1
        for (int chunk = 0; chunk < ring.chunks; chunk++) {
            char *to = patch(stage) + chunk * ring.chunk_bytes;
            copy_patch(to, all.source, g, ring, first, chunk * g.chunk, gate);
            if (args.in_addend.data)
                copy_patch(to + ring.patch_bytes, all.addend, g, ring, first, chunk * g.chunk, gate);
        }
    }

    // Waits for the patch, and normalises all but its padding.
    DEVICE void normalize(const Pipe &pipe) const {
        PatchShare<T> share(Pass<T>{{}, 0, g.source_channels});
        PieceNorm<T> norm(args, share.channel);
        PatchPlace place(g, tile, taps, args.in_result && !first_channel);
        char *first = patch(pipe.stage) + offset_of_piece(share.channel / 8);
        auto for_pixels = [&](bool adds) {
#pragma unroll 1
            for (int index = share.first_pixel, count = patch_size(g); index < count; index += 2 * share.pixel_step) {
                int entries[2];
                char *pieces[2];
                Vector<T, 8> results[2];
                UNROLLED_FOR (int i = 0; i < 2; i++) {
                    bool exists = !i || index + share.pixel_step < count;
                    int own = exists ? index + i * share.pixel_step : index, entry = place.entry(g, own);
                    entries[i] = exists ? entry : -1;
                    pieces[i] = first + own * g.pixel_bytes;
                    results[i] = norm.of(pieces[i], pieces[i] + ring.patch_bytes, adds);
                }
                UNROLLED_FOR (int i = 0; i < 2; i++) {
                    if (entries[i] >= 0) store(pieces[i], results[i]);
                    if (entries[i] >= OWN_PIXEL)
                        store(args.in_result + share.offset_in(args.source, entries[i]), results[i]);
                }
            }
        };
        pipe.await();
        args.in_addend.data ? for_pixels(true) : for_pixels(false);
        sync_first_threads<BLOCK_THREADS>();
    }

    DEVICE bool refills_after(int index) const { return slices && index + ring.stages * ring.parts < ring.tiles; }

    DEVICE void release_patch(const Pipe &pipe, int index) const {
        if (!refills_after(index)) return;
        if (args.in_coefficients) show_to_warpgroups();
        pipe.release(pipe.stage);
    }

    // Lane i has the place of the warp's pixel i in the patch.
    template <bool STREAMS> DEVICE void multiply(float *sums, const char *patch, int lane_place) {
        const char *rows[DOWN];
        UNROLLED_FOR (int m = 0; m < DOWN; m++)
            rows[m] = patch + __shfl_sync(~0u, lane_place, m * 16 + lane_index() % 16);
        const int *table = slice_offsets() + lane_index() / 16 * 2;
        Vector<int, 2> offsets = load<int, 2>(table);
        int released = weight_stage;
        auto release = [&] {
            if (!STREAMS) return;
            __syncwarp();
            if (lane_index() == 0) arrive_at(gates.emptied + released);
            if (++released == layout.weight_stages) released = 0;
        };
        multiply_in_turns<2 * DOWN, DOWN * WIDTH / 2>(
            steps, sums,
            [&](int step, Fragment *to) {
                UNROLLED_FOR (int i = 0; i < 2 * DOWN; i++)
                    to[i] = load_matrices<false>(rows[i % DOWN] + offsets[i / DOWN]);
                offsets = load<int, 2>(table + 4 * step + 4);
                if (STREAMS && step % 2 == 0 && step < steps) wait_at(gates.filled + weight_stage, weight_parity);
            },
            [&](int step, int odd, Fragment *from) {
                const char *panel =
                    shared + (STREAMS ? weight_stage * WEIGHT_BYTES : (step - odd) * (WEIGHT_BYTES / 2));
                UNROLLED_FOR (int i = 0; i < 2 * DOWN; i++)
                    multiply_fragment<T, WIDTH, TRANSPOSED, TRANSPOSED ? 2 * WIDTH : BOX_BYTES>(
                        sums + i % DOWN * WIDTH / 2, from[i], panel, 32 * odd + i / DOWN * 16);
                if (STREAMS && odd) next_weights();
            },
            release);
        if (STREAMS && steps % 2) next_weights();
    }

    // The first warpgroup makes the table, one warp starts the weights' copies, and others each a stage of patches.
    DEVICE void begin(int warp) {
        int stage = warp - 4, first_tile = part + stage * ring.parts;
        bool has_weights = warp == CONV_WARPS - 1 + layout.streams,
             has_patches = slices && stage >= 0 && stage < ring.stages && first_tile < ring.tiles;
        bool is_early = has_weights ? args.weights.is_early
                                    : args.source.is_early && (!args.in_addend.data || args.in_addend.is_early);
        Pixel first = {};
        if (has_weights) {
            if (lane_index() == 0) prefetch_map(&all.weights);
            if (lane_index() < (layout.streams ? layout.weight_stages : 1)) {
                make_gate(gates.filled + lane_index(), 1);
                make_gate(gates.emptied + lane_index(), 4 * layout.rounds);
            }
            show_to_warpgroups();
            __syncwarp();
        } else if (has_patches) {
            if (lane_index() == 0) {
                prefetch_map(&all.source);
                if (args.in_addend.data) prefetch_map(&all.addend);
                make_gate(gates.patches.filled + stage, 1);
                make_gate(gates.patches.emptied + stage, CONV_WARPS);
            }
            show_to_warpgroups();
            first = patch_of(first_tile);
        } else if (stage < 0) {
            list_slices();
        }
        __syncthreads();
        if (!is_early) wait_for_previous(args.run);
        if (has_patches && lane_index() == 0) copy_patches(first, stage);
        if (has_weights) layout.streams ? stream_weights() : copy_weights();
        __syncwarp();
        if (is_early) wait_for_previous(args.run);
    }

    // A lane's pixel among its warp's results. With a pooling, a window's taps are neighbouring lanes.
    struct LanePixel {
        int result, tap_place;
    };

    DEVICE LanePixel lane_pixel() const {
        int own = lane_index() % PIXELS;
        if (FORM != PIPED_POOLED) return {own, 0};
        int window = quotient(own, args.pool[0] * args.pool[1]), tap = own - window * args.pool[0] * args.pool[1],
            below = quotient(tap, args.pool[1]);
        return {window, int(below * quotient(g.axis[0].source_step, args.pool[0]) * g.axis[1].patch +
                            (tap - below * args.pool[1]) * quotient(g.axis[1].source_step, args.pool[1])) *
                            g.pixel_bytes};
    }

    DEVICE void run() {
        int warp = __shfl_sync(~0u, warp_index(), 0), group = warp / 4;
        LanePixel own = lane_pixel();
        begin(warp);
        if (warp == CONV_WARPS) return;
        Epilogue epilogue{args, reinterpret_cast<float *>(shared + layout.sums_offset), first_channel};
        epilogue.begin();
        Pipe pipe{gates.patches, ring.stages};
        int pixels = 0;
#pragma unroll 1
        for (int index = part;; pipe.advance()) {
            if (FORM != PIPED_FOLDED && args.in_coefficients) normalize(pipe);
#pragma unroll 1
            for (int round = group; round < layout.rounds; round += 2) {
                bool is_first = index == part && round == group;
                Pixel p = PixelTile::within(g, (round * 4 + warp % 4) * layout.warp_results + own.result);
                if (FORM == PIPED_POOLED && own.result >= layout.warp_results) p.image = g.tile_images;
                int row = tile.row(g, p), place = place_in_patch(g, p) + own.tap_place;
                typename Epilogue::Operands operands[Epilogue::TURNS] = {};
                epilogue.fetch(row, operands, 0, Epilogue::AHEAD);
                float sums[DOWN * WIDTH / 2] = {};
                if (is_first && !layout.streams) wait_at(gates.filled, 0);
                if (slices && round == group) pipe.await();
                if (is_first) stamp(args.run, 3);
                if (layout.streams)
                    multiply<true>(sums, patch(pipe.stage), place);
                else
                    multiply<false>(sums, patch(pipe.stage), place);
                if (round + 2 >= layout.rounds) release_patch(pipe, index);
                if (is_first) stamp(args.run, 4);
                epilogue.put(sums);
                if (is_first) epilogue.take_pivot();
                epilogue.run(row, operands, layout.warp_results);
            }
            if (group >= layout.rounds) {
                if (slices) pipe.await();
                release_patch(pipe, index);
                if (index == part) epilogue.take_pivot();
            }
            if (epilogue.measures()) pixels += tile.existing_pixels(g);
            if (warp == CONV_WARPS - 1 && refills_after(index)) {
                Pixel first = patch_of(index + ring.stages * ring.parts);
                wait_at(gates.patches.emptied + pipe.stage, pipe.parity);
                if (lane_index() == 0) copy_patches(first, pipe.stage);
                __syncwarp();
            }
            if ((index += ring.parts) >= ring.tiles) break;
            tile = PixelTile(g, index);
        }
        stamp(args.run, 6);
        epilogue.end(part, pixels);
        stamp(args.run, 5);
    }
};

// The bounds mostly leave registers for two blocks without a warp for the weights.
template <class T, int WIDTH, piped_form FORM>
__global__ void __launch_bounds__(NEEDS_PROCESSOR(WIDTH, FORM) ? PIPE_THREADS : 2 * BLOCK_THREADS, 1)
    piped_conv_kernel(const __grid_constant__ piped_conv_args args) {
    if constexpr (HAS_WARPGROUPS) {
        begin_kernel(args.conv.run);
        const conv_geometry &g = args.conv.geometry;
        uint32_t channel_tiles = (g.result_channels + g.channels - 1) >> log2_of(g.channels);
        int part = __shfl_sync(~0u, quotient(blockIdx.x, channel_tiles), 0),
            first_channel = (blockIdx.x - part * channel_tiles) * g.channels;
        ConvBlock<T, WIDTH, FORM>{args, pinned_shared_memory(PANEL_ALIGNMENT), part, first_channel}.run();
    }
}

template <class T, piped_form FORM> static kernel_choice choose_width(int width) {
    return choose(width == 16   ? piped_conv_kernel<T, 16, FORM>
                  : width == 32 ? piped_conv_kernel<T, 32, FORM>
                                : piped_conv_kernel<T, 64, FORM>);
}

kernel_choice CHOOSER(piped_conv)(int width, int form) {
    return with_narrow([&](auto type) {
        using T = decltype(type);
        if constexpr (sizeof(T) == 2) {
            if (form == PIPED_FORWARDS) return choose_width<T, PIPED_FORWARDS>(width);
            if (form == PIPED_POOLED) return choose_width<T, PIPED_POOLED>(width);
            if (form == PIPED_FOLDED) return choose_width<T, PIPED_FOLDED>(width);
            return choose_width<T, PIPED_BACKWARDS>(width);
        } else {
            return kernel_choice{};
        }
    });
}
