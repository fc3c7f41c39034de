// A chain whose weights do not all fit in shared memory. They pass through a ring of stages, which half of the warps
// keep full from one product to the next while the other half multiplies.
#pragma once

#include "kernels/cuda/block_product.cuh"
#include "kernels/cuda/chain_product.cuh"

template <class T> struct WeightStream {
    static constexpr int STEP = STREAM_INNER_BYTES / sizeof(T);
    template <bool TRANSPOSED> using Copier = StageCopier<T, STREAM_COLS, STEP, !TRANSPOSED>;
    static_assert(Copier<true>::BYTES == STREAM_STAGE_BYTES && Copier<false>::BYTES == STREAM_STAGE_BYTES,
                  "the planner leaves other room");

    const chain_args &args;
    char *shared;
    int weights = 0, col = 0, k = 0; // the next to copy
    int filled = 0, used = 0;        // the next stage for each

    static DEVICE bool copies() { return threadIdx.x < BLOCK_THREADS; }

    DEVICE char *take(int &stage) const {
        char *at = shared + args.stream_offset + stage * STREAM_STAGE_BYTES;
        stage = stage + 1 == args.stream_stages ? 0 : stage + 1;
        return at;
    }

    DEVICE void copy_next() {
        if (weights < args.streamed_count) {
            const streamed_weights &w = args.streamed[weights];
            char *stage = take(filled);
            if (w.transposed)
                Copier<true>(w.weights, col, w.cols, w.inner).copy(stage, k);
            else
                Copier<false>(w.weights, col, w.cols, w.inner).copy(stage, k);
            if ((k += STEP) >= w.inner) k = 0, col += STREAM_COLS;
            if (col >= w.cols) col = 0, weights++;
        }
        commit_copies();
    }

    DEVICE void start() {
#pragma unroll 1
        for (int i = 1; copies() && i < args.stream_stages; i++) copy_next();
    }

    // Waits for the next stage, and refills the one before it.
    DEVICE char *next() {
        if (args.stream_stages > 2)
            wait_for_copies<1>();
        else
            wait_for_copies<0>();
        __syncthreads();
        if (copies()) copy_next();
        return take(used);
    }
};

template <class T, class Tile>
DEVICE void streamed_product_step(const Tile &tile, const chain_step &step, WeightStream<T> &stream) {
    using Stream = WeightStream<T>;
    int own_col = (tile.warp - BLOCK_THREADS / 32) * 16;
    int row_bytes =
        step.transposed ? Stream::template Copier<true>::ROW_BYTES : Stream::template Copier<false>::ROW_BYTES;
    TileValue<T> a = tile.in(step, 0);
#pragma unroll 1
    for (int first = 0; first < step.out_cols; first += STREAM_COLS) {
        ProductTile<T, PRODUCT_ANY, Tile> own{tile, step, {0, first + own_col}};
        bool multiplies = own_col >= 0 && own.lane.col < step.out_cols;
        if (multiplies) own.begin();
#pragma unroll 1
        for (int k = 0; k < step.in_cols; k += Stream::STEP) {
            char *stage = stream.next();
            if (multiplies)
                own.add({a.at + k * sizeof(T), a.row_bytes}, {stage, row_bytes}, own_col,
                        min(Stream::STEP, step.in_cols - k));
        }
        if (multiplies) own.finish();
    }
}
