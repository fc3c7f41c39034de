// One block's square tile of a product whose operands are in memory. They stream through shared memory in stages.
#pragma once

#include "kernels/cuda/warp_product.cuh"

// The tile's part of an operand.
struct TileOperand {
    const char *at;    // its first element
    int64_t row_bytes; // in memory
    int extent;        // rows of the tile that exist; may be more than the tile has
    bool is_early;
};

template <class T, bool TRANSPOSED>
DEVICE TileOperand tile_operand(const operand_args &whole, int first, int count, int first_k = 0) {
    int64_t row_bytes = int64_t(whole.stride) * sizeof(T);
    int64_t offset = TRANSPOSED ? first_k * row_bytes + first * sizeof(T) : first * row_bytes + first_k * sizeof(T);
    return {whole.data + offset, row_bytes, count - first, whole.is_early != 0};
}

// The eight warps split the tile, and what is left over of them splits k. Small tiles take long steps of k, so that
// a small product has all its loads in flight at once.
template <class T, tile_size SIZE, bool A_TRANSPOSED, bool B_TRANSPOSED> struct BlockProduct {
    static constexpr int WIDTH = 16 << SIZE, STEP = (512 >> SIZE) / sizeof(T), STAGES = 4;
    static constexpr int WARPS_ACROSS = SIZE == TILE_SMALL ? 1 : 2, WARP_TILES = WIDTH / 16 / WARPS_ACROSS;
    static constexpr int K_SHARES = BLOCK_THREADS / 32 / (WARPS_ACROSS * WARPS_ACROSS);
    static constexpr int SUM_STRIDE = WIDTH + 8;

    // Both paddings put the rows of a fragment in different banks.
    template <bool TRANSPOSED>
    static constexpr int ROW_BYTES = TRANSPOSED ? (WIDTH + 8) * sizeof(T) : STEP * sizeof(T) + 16;
    template <bool TRANSPOSED> static constexpr int OPERAND_BYTES = (TRANSPOSED ? STEP : WIDTH) * ROW_BYTES<TRANSPOSED>;
    static constexpr int STAGE_BYTES = OPERAND_BYTES<A_TRANSPOSED> + OPERAND_BYTES<B_TRANSPOSED>;

    static int shared_bytes(int64_t inner) {
        return int(larger(smaller(divide_up(inner, STEP), STAGES) * STAGE_BYTES,
                          K_SHARES * WIDTH * SUM_STRIDE * sizeof(Real<T>)));
    }

    TileOperand a, b;
    int inner;

    template <bool TRANSPOSED> DEVICE void stage_operand(char *to, const TileOperand &from, int k) const {
        constexpr int PIECES = (TRANSPOSED ? WIDTH : STEP) * sizeof(T) / 16, ROWS = TRANSPOSED ? STEP : WIDTH;
        int piece = threadIdx.x % PIECES * 16, left = inner - k, padded = round_to(left, 16);
        int bytes = min(max((TRANSPOSED ? min(from.extent, WIDTH) : min(left, STEP)) * int(sizeof(T)) - piece, 0), 16);
        const char *source = from.at + piece + (TRANSPOSED ? k * from.row_bytes : k * int64_t(sizeof(T)));
        if (!TRANSPOSED && piece / int(sizeof(T)) >= padded) return;
        UNROLLED for (int pass = 0; pass < ROWS * PIECES / BLOCK_THREADS; pass++) {
            int row = pass * (BLOCK_THREADS / PIECES) + threadIdx.x / PIECES;
            bool exists = bytes && row < (TRANSPOSED ? left : from.extent);
            if (!TRANSPOSED || row < padded)
                copy_async(to + row * ROW_BYTES<TRANSPOSED> + piece, exists ? source + row * from.row_bytes : from.at,
                           exists ? bytes : 0);
        }
    }

    DEVICE void stage(int index, int k, bool with_a, bool with_b) const {
        if (k >= inner) return;
        char *to = shared_memory + index * STAGE_BYTES;
        if (with_a) stage_operand<A_TRANSPOSED>(to, a, k);
        if (with_b) stage_operand<B_TRANSPOSED>(to + OPERAND_BYTES<A_TRANSPOSED>, b, k);
    }

    // Before the wait for the previous kernel.
    DEVICE void start_early() const {
        for (int i = 0; i < STAGES; i++) stage(i, i * STEP, a.is_early, b.is_early);
    }

    // After it. Calls visit(a's stage, its length in k) for each stage, and leaves the result for sums().
    template <class Visit> DEVICE void run(Visit visit) const {
        for (int i = 0; i < STAGES; i++) {
            stage(i, i * STEP, !a.is_early, !b.is_early);
            commit_copies();
        }
        int warp = warp_index(), share = warp / (WARPS_ACROSS * WARPS_ACROSS);
        int row = warp / WARPS_ACROSS % WARPS_ACROSS * WARP_TILES * 16, col = warp % WARPS_ACROSS * WARP_TILES * 16;
        WarpProduct<T, WARP_TILES, WARP_TILES> product;
        for (int k = 0, index = 0; k < inner; k += STEP, index = (index + 1) % STAGES) {
            wait_for_copies<STAGES - 1>();
            __syncthreads();
            SharedOperand<T, A_TRANSPOSED> left{shared_memory + index * STAGE_BYTES, ROW_BYTES<A_TRANSPOSED>};
            SharedOperand<T, B_TRANSPOSED> right{left.at + OPERAND_BYTES<A_TRANSPOSED>, ROW_BYTES<B_TRANSPOSED>};
            int length = min(inner - k, STEP);
            visit(left, length);
            left.at = left.address(row, 0);
            right.at = right.address(col, 0);
            if (length == STEP && STEP >= K_SHARES * 16) {
                UNROLLED for (int step = 0; step < STEP; step += K_SHARES * 16)
                    product.add(left, right, step + share * 16);
            } else {
#pragma unroll 1
                for (int step = share * 16; step < length; step += K_SHARES * 16) product.add(left, right, step);
            }
            if (inner - k > STAGES * STEP) {
                __syncthreads();
                stage(index, k + STAGES * STEP, true, true);
            }
            commit_copies();
        }
        __syncthreads();
        product.for_tiles([&](int m, int n, auto &tile) {
            UNROLLED for (int i = 0; i < 8; i += 2)
                store(sum_address(share, row + m * 16 + product.row_of(i), col + n * 16 + product.col_of(i)),
                      Vector<Real<T>, 2>{{tile[i], tile[i + 1]}});
        });
        __syncthreads();
    }

    static DEVICE char *sum_address(int share, int row, int col) {
        return shared_memory + ((share * WIDTH + row) * SUM_STRIDE + col) * sizeof(Real<T>);
    }

    template <int N> static DEVICE Vector<Real<T>, N> sums(int row, int col) {
        auto total = load<Real<T>, N>(sum_address(0, row, col));
        UNROLLED for (int share = 1; share < K_SHARES; share++) {
            auto part = load<Real<T>, N>(sum_address(share, row, col));
            UNROLLED for (int i = 0; i < N; i++) total[i] += part[i];
        }
        return total;
    }
};
