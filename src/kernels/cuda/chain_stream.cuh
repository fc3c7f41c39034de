// A chain whose weights do not all fit in shared memory. They come through a pipe, which stays full from one product to
// the next. A stage holds the weights of 16 columns for each warp.
#pragma once

#include "kernels/cuda/chain_product.cuh"
#include "kernels/cuda/pipe.cuh"

template <class T> constexpr int STREAM_STEP = STREAM_INNER_BYTES / sizeof(T);

// A warp's part of a stage, whose boxes lie side by side.
template <class T, bool TRANSPOSED> struct StageOperand {
    static constexpr int BOX_ROWS = TRANSPOSED ? STREAM_STEP<T> : STREAM_COLS;
    const char *stage;
    int first;

    DEVICE const char *address(int row, int k) const {
        uint32_t byte = (TRANSPOSED ? first + row : k) * sizeof(T);
        return stage + byte / BOX_BYTES * (BOX_ROWS * BOX_BYTES) +
               panel_offset(TRANSPOSED ? k : first + row, byte / 16) + byte % 16;
    }
    DEVICE T element(int row, int k) const { return *reinterpret_cast<const T *>(address(row, k)); }
};

template <class Tile> DEVICE char *ring_of(const Tile &tile) {
    char *first = tile.shared + tile.args.stream_offset;
    return first + (-shared_address(first) & (STREAM_ALIGNMENT - 1));
}

// The work of the block's last warp.
template <class T, class Tile> DEVICE void copy_streams(const Tile &tile, PipeGates &gates) {
    const chain_args &args = tile.args;
    char *ring = ring_of(tile);
    Pipe pipe{gates, args.stream_stages};
    if (!Pipe::copies()) return;
    int before_wait = args.streams_early ? args.stream_stages : 0;
#pragma unroll 1
    for (int index = args.early_steps; index < args.step_count; index++) {
        const chain_step &step = step_of(args, index);
        if (step.kind != OP_PRODUCT) continue;
        const box_source &source = item_of<box_source>(args, args.sources_at, step.first_draw);
        int side = step.transposed ? STREAM_STEP<T> : STREAM_COLS,
            box_bytes = STREAM_STAGE_BYTES / side / sizeof(T) * BOX_BYTES;
#pragma unroll 1
        for (int first = 0, k = 0; first < step.out_cols; pipe.send()) {
            if (!before_wait--) wait_for_previous(args.run);
            int col = step.transposed ? k : first,
                cols = min((step.transposed ? step.in_cols : step.out_cols) - col, side);
            int boxes = (cols * sizeof(T) + BOX_BYTES - 1) / BOX_BYTES;
            pipe.claim(boxes * step.groups * BOX_BYTES);
#pragma unroll 1
            for (int box = 0; box < boxes; box++)
                pipe.copy(ring + pipe.stage * STREAM_STAGE_BYTES + box * box_bytes, source, step.transposed ? first : k,
                          col * sizeof(T) + box * BOX_BYTES);
            if ((k += STREAM_STEP<T>) >= step.in_cols) k = 0, first += STREAM_COLS;
        }
    }
    commit_copies();
    wait_for_copies<0>();
}

template <class T, bool TRANSPOSED>
DEVICE void add_stage(WarpProduct<T> &product, SharedOperand<T, false> a, StageOperand<T, TRANSPOSED> b, int inner) {
    if (inner >= STREAM_STEP<T>) {
        WarpProduct<T> odd;
        UNROLLED_FOR (int k = 0; k < STREAM_STEP<T>; k += 32) {
            product.add(a, b, k);
            odd.add(a, b, k + 16);
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) product.sums[0][0][i] += odd.sums[0][0][i];
    } else {
#pragma unroll 2
        for (int k = 0; k < inner; k += 16) product.add(a, b, k);
    }
}

template <class T, class Tile>
DEVICE void streamed_product_step(const Tile &tile, const chain_step &step, PipeGates &gates) {
    Pipe pipe{gates, tile.args.stream_stages, step.index, step.shift};
    const char *ring = ring_of(tile);
    const TileValue<T> a = tile.in(step, 0);
    int cols = step.out_cols, inner = step.in_cols, own_col = tile.warp * 16;
#pragma unroll 1
    for (int first = 0; first < cols; first += STREAM_COLS) {
        ProductTile<T, Tile> own{tile, step, {0, first + own_col}};
        bool has_work = first + own_col < cols;
        if (has_work) own.begin();
#pragma unroll 1
        for (int k = 0; k < inner; k += STREAM_STEP<T>, pipe.advance()) {
            SharedOperand<T, false> left{a.at + k * sizeof(T), a.row_bytes};
            const char *stage = ring + pipe.stage * STREAM_STAGE_BYTES;
            pipe.await();
            if (has_work && step.transposed) add_stage<T, false>(own.product, left, {stage, own_col}, inner - k);
            if (has_work && !step.transposed) add_stage<T, true>(own.product, left, {stage, own_col}, inner - k);
            pipe.release(pipe.stage);
        }
        if (has_work) own.finish();
    }
}
