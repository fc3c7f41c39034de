// One block's tile of a product whose operands are in memory. They stream through shared memory in stages.
#pragma once

#include "kernels/cuda/warp_product.cuh"

// A thread's share in copying one operand's stages: the same 16 bytes of every few rows. A stage is WIDTH by STEP.
template <class T, int WIDTH, int STEP, bool TRANSPOSED> struct StageCopier {
    // Both paddings put the rows of a fragment in different banks.
    static constexpr int ROW_BYTES = TRANSPOSED ? (WIDTH + 8) * sizeof(T) : STEP * sizeof(T) + 16;
    static constexpr int ROWS = TRANSPOSED ? STEP : WIDTH, BYTES = ROWS * ROW_BYTES;
    static constexpr int PIECES = (TRANSPOSED ? WIDTH : STEP) * sizeof(T) / 16, ROWS_AT_ONCE = BLOCK_THREADS / PIECES;

    const char *from;
    int row_bytes;
    int rows_left, bytes_left; // from this thread's piece on, at k = 0
    bool is_early;

    // The tile starts at `first` of the operand's `count` rows, and takes `inner` values of k from `first_k` on.
    DEVICE StageCopier(const operand_args &whole, int first, int count, int inner, int first_k = 0) {
        int row = threadIdx.x / PIECES, byte = threadIdx.x % PIECES * 16;
        row_bytes = whole.stride * int(sizeof(T));
        from = whole.data + int64_t(row + (TRANSPOSED ? first_k : first)) * row_bytes +
               (TRANSPOSED ? first : first_k) * sizeof(T) + byte;
        rows_left = (TRANSPOSED ? inner : count - first) - row;
        bytes_left = (TRANSPOSED ? count - first : inner) * int(sizeof(T)) - byte;
        is_early = whole.is_early;
    }

    DEVICE void copy(char *stage, int k) const {
        int rows = rows_left - (TRANSPOSED ? k : 0),
            bytes = min(max(bytes_left - (TRANSPOSED ? 0 : k * int(sizeof(T))), 0), 16);
        const char *source = from + int64_t(k) * (TRANSPOSED ? row_bytes : int(sizeof(T)));
        stage += threadIdx.x / PIECES * ROW_BYTES + threadIdx.x % PIECES * 16;
        UNROLLED_FOR (int row = 0; row < ROWS; row += ROWS_AT_ONCE)
            copy_async(stage + row * ROW_BYTES, source + int64_t(row) * row_bytes, row < rows ? bytes : 0);
    }
};

// The eight warps split the tile, and what is left over of them splits k. Small tiles take long steps of k, so that
// a small product has all its loads in flight at once.
template <class T, tile_size SIZE, bool A_TRANSPOSED, bool B_TRANSPOSED> struct BlockProduct {
    static constexpr int HEIGHT = TILE_HEIGHT(SIZE), WIDTH = TILE_WIDTH(SIZE), STEP = 8192 / HEIGHT / sizeof(T);
    static constexpr int STAGES = SIZE == TILE_SMALL ? MAX_LOADED_INNER / STEP : SIZE == TILE_WIDE ? 3 : 4;
    static constexpr int WARP_TILES = SIZE == TILE_LARGE ? 2 : 1; // down and across
    static constexpr int WARPS_DOWN = HEIGHT / 16 / WARP_TILES, WARPS_ACROSS = WIDTH / 16 / WARP_TILES;
    static constexpr int K_SHARES = BLOCK_THREADS / 32 / (WARPS_DOWN * WARPS_ACROSS);
    static constexpr int SUM_STRIDE = WIDTH + 8;

    using A = StageCopier<T, HEIGHT, STEP, A_TRANSPOSED>;
    using B = StageCopier<T, WIDTH, STEP, B_TRANSPOSED>;
    static constexpr int STAGE_BYTES = A::BYTES + B::BYTES;

    static int shared_bytes(int64_t inner) {
        return int(larger(smaller(divide_up(inner, STEP), STAGES) * STAGE_BYTES,
                          K_SHARES * HEIGHT * SUM_STRIDE * sizeof(Real<T>)));
    }

    A a;
    B b;
    int inner;
    char *shared = pinned_shared_memory();

    template <class Copier> DEVICE void start(const Copier &copier, int offset) const {
        UNROLLED_FOR (int i = 0; i < STAGES; i++) {
            if (i && i * STEP >= inner) break;
            copier.copy(shared + i * STAGE_BYTES + offset, i * STEP);
        }
    }

    // Before the wait for the previous kernel.
    DEVICE void start_early() const {
        if (a.is_early) start(a, 0);
        if (b.is_early) start(b, A::BYTES);
    }

    // After it.
    DEVICE void start_late() const {
        if (!a.is_early) start(a, 0);
        if (!b.is_early) start(b, A::BYTES);
    }

    // Leaves the result for sums().
    DEVICE void run() const {
        commit_copies();
        if (inner > STAGES * STEP)
            UNROLLED_FOR (int i = 1; i < STAGES; i++) commit_copies();
        int warp = warp_index(), share = warp / (WARPS_DOWN * WARPS_ACROSS);
        int row = warp / WARPS_ACROSS % WARPS_DOWN * WARP_TILES * 16, col = warp % WARPS_ACROSS * WARP_TILES * 16;
        SharedOperand<T, A_TRANSPOSED> left{shared, A::ROW_BYTES};
        SharedOperand<T, B_TRANSPOSED> right{shared + A::BYTES, B::ROW_BYTES};
        left.at = left.address(row, share * 16);
        right.at = right.address(col, share * 16);
        WarpProduct<T, WARP_TILES, WARP_TILES> product;
        auto add_stage = [&](int offset) { // a last stage is filled up with zeros
            UNROLLED_FOR (int k = 0; k < STEP; k += K_SHARES * 16)
                if (STEP >= K_SHARES * 16 || share * 16 < STEP) product.add(left.moved(offset), right.moved(offset), k);
        };
        int k = 0, offset = 0;
        auto advance = [&] {
            k += STEP;
            offset = offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES;
        };
        for (; inner - k > STAGES * STEP; advance()) {
            wait_for_copies<STAGES - 1>();
            __syncthreads();
            add_stage(offset);
            __syncthreads();
            a.copy(shared + offset, k + STAGES * STEP);
            b.copy(shared + offset + A::BYTES, k + STAGES * STEP);
            commit_copies();
        }
        wait_for_copies<0>();
        __syncthreads();
#pragma unroll 1
        for (; k < inner; advance()) add_stage(offset);
        __syncthreads();
        product.store_tiles([&](int r, int c) { return sum_address(share, row + r, col + c); });
        __syncthreads();
    }

    DEVICE char *sum_address(int share, int row, int col) const {
        return shared + ((share * HEIGHT + row) * SUM_STRIDE + col) * sizeof(Real<T>);
    }

    template <int N> DEVICE Vector<Real<T>, N> sums(int row, int col) const {
        auto total = load<Real<T>, N>(sum_address(0, row, col));
        UNROLLED_FOR (int share = 1; share < K_SHARES; share++) {
            auto part = load<Real<T>, N>(sum_address(share, row, col));
            UNROLLED_FOR (int i = 0; i < N; i++) total[i] += part[i];
        }
        return total;
    }
};
