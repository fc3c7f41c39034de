// A chain whose weights do not all fit in shared memory. They pass through a ring of stages, which is kept full from
// one product to the next.
#pragma once

#include "kernels/cuda/chain_product.cuh"

struct WeightStream {
    const chain_args &args;
    char *ring;
    int next_copy, next_use; // a stage, and a place in the ring

    DEVICE int after(int place) const {
        return place == (args.stream_stages - 1) * STREAM_STAGE_BYTES ? 0 : place + STREAM_STAGE_BYTES;
    }

    DEVICE void copy_next(int place) {
        constexpr int PIECES = STREAM_COLS * STREAM_INNER_BYTES / 16 / MAX_CHAIN_THREADS;
        if (next_copy < args.stage_count) {
            stream_stage s = in_registers(args.stages[next_copy++]);
            int row = threadIdx.x >> s.shift, byte = (threadIdx.x & ((1 << s.shift) - 1)) * 16,
                step = MAX_CHAIN_THREADS >> s.shift;
            int bytes = min(max(s.bytes - byte, 0), 16);
            const char *from = s.data + (row * s.row_bytes + byte);
            char *to = ring + place + (row * 17 << s.shift) + byte;
            UNROLLED_FOR (int i = 0; i < PIECES; i++)
                copy_async(to + i * (STREAM_STAGE_BYTES / PIECES), from + i * step * s.row_bytes,
                           row + i * step < s.rows ? bytes : 0);
        }
        commit_copies();
    }

    // A step makes its own, which leaves no register in use between two products.
    template <class Tile> static DEVICE WeightStream at(const Tile &tile, int stage) {
        int stages = tile.args.stream_stages;
        return {tile.args, tile.shared + tile.args.stream_offset, stage + stages - 1,
                (stages > 2 ? stage % 3 : stage % 2) * STREAM_STAGE_BYTES};
    }

    DEVICE void start() {
        next_copy = 0;
#pragma unroll 1
        for (int i = 1; i < args.stream_stages; i++) copy_next((i - 1) * STREAM_STAGE_BYTES);
    }

    // Waits for the next stage, and refills the one before it.
    DEVICE char *next() {
        if (args.stream_stages > 2)
            wait_for_copies<1>();
        else
            wait_for_copies<0>();
        __syncthreads();
        int place = next_use;
        copy_next((place ? place : args.stream_stages * STREAM_STAGE_BYTES) - STREAM_STAGE_BYTES);
        next_use = after(place);
        return ring + place;
    }
};

// A warp's 16 columns of a streamed product. Its addresses are worked out once for all of a step's stages.
template <class T, class Tile> struct StreamedTile {
    using E = Real<T>;
    static constexpr int STEP = STREAM_INNER_BYTES / sizeof(T);

    const Tile &tile;
    const chain_step &step;
    int own_col = tile.warp % 8 * 16;
    WarpProduct<T> product;

    template <bool TRANSPOSED> DEVICE void add_whole(const char *left, int left_row_bytes, const char *stage) {
        SharedOperand<T, false> a{left, left_row_bytes};
        SharedOperand<T, TRANSPOSED> b{stage, int(TRANSPOSED ? STREAM_COLS * sizeof(T) : STREAM_INNER_BYTES) / 16 * 17};
        b.at = b.address(own_col, 0);
        WarpProduct<T> odd;
        UNROLLED_FOR (int k = 0; k < STEP; k += 32) {
            product.add(a, b, k);
            odd.add(a, b, k + 16);
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) product.sums[0][0][i] += odd.sums[0][0][i];
    }

    DEVICE void add(const TileValue<T> &a, char *stage, int k) {
        if (!k) product = {};
        bool is_whole = k + STEP <= step.in_cols;
        if (is_whole && step.transposed) return add_whole<false>(a.at + k * sizeof(T), a.row_bytes, stage);
        if (is_whole) return add_whole<true>(a.at + k * sizeof(T), a.row_bytes, stage);
        add_last(a.at + k * sizeof(T), a.row_bytes, stage, step.in_cols - k);
    }

    DEVICE void add_last(const char *left, int left_row_bytes, const char *stage, int inner) {
#pragma unroll 1
        for (int k = 0; k < inner; k += 16) {
            SharedOperand<T, false> a{left, left_row_bytes};
            if (step.transposed)
                product.add(
                    a, SharedOperand<T, false>{stage + own_col * (STREAM_INNER_BYTES + 16), STREAM_INNER_BYTES + 16},
                    k);
            else
                product.add(a, SharedOperand<T, true>{stage + own_col * sizeof(T), STREAM_COLS * sizeof(T) / 16 * 17},
                            k);
        }
    }

    template <bool USUAL> DEVICE void finish_as(int first_col) const {
        TileLane<T> lane{0, first_col + own_col};
        Reals<T, 8> sums = product.sums[0][0], other = {};
        auto put = [&](int output) {
            if (USUAL)
                lane.template scatter<T>(tile.out(step, output), sums, INT32_MAX);
            else
                lane.scatter_any(tile.out(step, output), sums, step.out_cols);
        };
        if (tile.has_in(step, 3))
            other = USUAL ? lane.template gather<T>(tile.in(step, 3)) : lane.gather_any(tile.in(step, 3));
        if (tile.has_in(step, 2)) {
            Reals<T, 8> bias = lane.template gather<E>({tile.slot_address(step.operands[2]), 0});
            UNROLLED_FOR (int i = 0; i < 8; i++) sums[i] += bias[i];
        }
        if (tile.has_out(step, 1)) put(1);
        if (USUAL && step.variant == FN_GELU_TANH)
            sums = apply_each<FN_GELU_TANH>(sums, other, E(0), E(0));
        else if (USUAL && step.variant == FN_GELU_TANH_SLOPE)
            sums = apply_each<FN_GELU_TANH_SLOPE>(sums, other, E(0), E(0));
        else
            sums = apply(step.variant, sums, other, step.scalar);
        put(0);
    }

    DEVICE void finish(int first_col) const {
        constexpr int ACTIVATIONS = 1 << 3 | 3 << ROW_OP_INPUTS;
        if (step.out_cols % 16 == 0 && (sizeof(T) > 2 || !(step.present & ~step.narrow & ACTIVATIONS)))
            finish_as<true>(first_col);
        else
            finish_as<false>(first_col);
    }
};

// The two halves of the block take turns at the columns: one applies its function while the other multiplies.
template <class T, class Tile> DEVICE void streamed_product_step(const Tile &tile, const chain_step &step) {
    WeightStream stream = WeightStream::at(tile, step.index);
    StreamedTile<T, Tile> own{tile, step};
    const TileValue<T> a = tile.in(step, 0);
    int cols = step.out_cols, inner = step.in_cols, turn = tile.warp / 8 * STREAM_COLS;
#pragma unroll 1
    for (int first = 0, k = 0;;) {
        char *stage = first < cols ? stream.next() : nullptr;
        bool is_own = (first & STREAM_COLS) == turn;
        if (!is_own && !k && first && first - STREAM_COLS + own.own_col < cols) own.finish(first - STREAM_COLS);
        if (first >= cols) return;
        if (is_own && first + own.own_col < cols) own.add(a, stage, k);
        if ((k += own.STEP) >= inner) k = 0, first += STREAM_COLS;
    }
}
