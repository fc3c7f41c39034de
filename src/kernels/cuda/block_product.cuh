// One block's tile of a product whose operands are in memory. They stream through shared memory in stages.
#pragma once

#include "kernels/cuda/planes.cuh"
#include "kernels/cuda/warp_product.cuh"

// A thread's share in copying one operand's stages: the same 16 bytes of every few rows. A stage is WIDTH by STEP.
// A SWIZZLED stage is in panels of 128 bytes a row, with each row's pieces permuted, as warpgroups read it.
template <class T, int WIDTH, int STEP, bool TRANSPOSED, bool SWIZZLED = false> struct StageCopier {
    // Both paddings put the rows of a fragment in different banks.
    static constexpr int ROW_BYTES = SWIZZLED ? 128 : TRANSPOSED ? (WIDTH + 8) * sizeof(T) : STEP * sizeof(T) + 16;
    static constexpr int ROWS = TRANSPOSED ? STEP : WIDTH,
                         BYTES = SWIZZLED ? WIDTH * STEP * sizeof(T) : ROWS * ROW_BYTES;
    static constexpr int PIECES = (TRANSPOSED ? WIDTH : STEP) * sizeof(T) / 16, ROWS_AT_ONCE = BLOCK_THREADS / PIECES;

    const char *from;
    int row_bytes;
    int rows_left, bytes_left; // from this thread's piece on, at k = 0
    bool is_early;

    // Planes take half a row at a time, and rows that are four apart have those in different banks.
    static DEVICE int own_row() {
        int row = threadIdx.x / PIECES;
        return SWIZZLED && sizeof(T) == 4 && !TRANSPOSED ? (row & ~7) + row % 2 * 4 + row / 2 % 4 : row;
    }

    // The tile starts at `first` of the operand's `count` rows, and takes `inner` values of k from `first_k` on.
    DEVICE StageCopier(const operand_args &whole, int first, int count, int inner, int first_k = 0) {
        int row = own_row(), byte = threadIdx.x % PIECES * 16;
        row_bytes = whole.stride * int(sizeof(T));
        from = whole.data + int64_t(row + (TRANSPOSED ? first_k : first)) * row_bytes +
               (TRANSPOSED ? first : first_k) * sizeof(T) + byte;
        rows_left = (TRANSPOSED ? inner : count - first) - row;
        bytes_left = (TRANSPOSED ? count - first : inner) * int(sizeof(T)) - byte;
        is_early = whole.is_early;
    }

    // Where this thread's piece is, `row` rows after its first.
    static DEVICE int own_offset(int row) {
        int first = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
        return (first + row) * ROW_BYTES +
               (SWIZZLED ? piece / 8 * ROWS * ROW_BYTES + (piece ^ first) % 8 * 16 : piece * 16);
    }

    // Calls visit(its rows after the first, its address, the bytes that exist) for this thread's pieces of a stage.
    template <class Visit> DEVICE void for_pieces(int k, Visit visit) const {
        int rows = rows_left - (TRANSPOSED ? k : 0),
            bytes = min(max(bytes_left - (TRANSPOSED ? 0 : k * int(sizeof(T))), 0), 16);
        const char *source = from + int64_t(k) * (TRANSPOSED ? row_bytes : int(sizeof(T)));
        UNROLLED_FOR (int row = 0; row < ROWS; row += ROWS_AT_ONCE)
            visit(row, source + int64_t(row) * row_bytes, row < rows ? bytes : 0);
    }

    DEVICE void copy(char *stage, int k) const {
        stage += own_offset(0);
        for_pieces(k,
                   [&](int row, const char *source, int bytes) { copy_async(stage + row * ROW_BYTES, source, bytes); });
    }
};

// The eight warps split the tile, and what is left over of them splits k. Small tiles take long steps of k, so that
// a small product has all its loads in flight at once.
template <class T, tile_size SIZE, bool A_TRANSPOSED, bool B_TRANSPOSED, bool LOADS = false> struct BlockProduct {
    static constexpr bool IS_HUGE = SIZE == TILE_HUGE, IS_INT8 = std::is_same_v<T, int8_pair>,
                          BY_PLANES = IS_HUGE && std::is_same_v<T, float>,
                          BY_WARPGROUPS = BY_PLANES || (IS_HUGE && IS_INT8);
    static constexpr int HEIGHT = TILE_HEIGHT(SIZE), WIDTH = TILE_WIDTH(SIZE),
                         STEP = (IS_HUGE ? 128 : 8192 / HEIGHT) / sizeof(T);
    // Two small blocks fit on a multiprocessor, unless they load a wide input.
    static constexpr int SMALL_STAGES = LOADS || sizeof(T) == 2 ? MAX_LOADED_INNER / STEP : 6;
    static constexpr int STAGES = SIZE == TILE_SMALL ? SMALL_STAGES : SIZE == TILE_WIDE || BY_WARPGROUPS ? 3 : 4;
    // A warp's tiles of 16 by 16.
    static constexpr int DOWN = BY_WARPGROUPS        ? 1
                                : IS_HUGE            ? 4
                                : SIZE == TILE_LARGE ? 2
                                                     : 1,
                         ACROSS = BY_WARPGROUPS        ? 8
                                  : SIZE >= TILE_LARGE ? 2
                                                       : 1;
    static constexpr int WARPS_DOWN = HEIGHT / 16 / DOWN, WARPS_ACROSS = WIDTH / 16 / ACROSS;
    static constexpr int K_SHARES = BLOCK_THREADS / 32 / (WARPS_DOWN * WARPS_ACROSS);
    static constexpr int SUM_STRIDE = WIDTH + 8;

    using A = StageCopier<T, HEIGHT, STEP, A_TRANSPOSED, BY_WARPGROUPS>;
    using B = StageCopier<T, WIDTH, STEP, B_TRANSPOSED, BY_WARPGROUPS>;
    static constexpr int STAGE_BYTES = A::BYTES + B::BYTES, ALIGNMENT = BY_WARPGROUPS ? 1024 : 1;

    static int shared_bytes(int64_t inner) {
        return ALIGNMENT - 1 +
               int(larger(BY_PLANES ? PLANE_STAGES_BYTES : smaller(divide_up(inner, STEP), STAGES) * STAGE_BYTES,
                          K_SHARES * HEIGHT * SUM_STRIDE * sizeof(Real<T>)));
    }

    A a;
    B b;
    int inner;
    char *shared = pinned_shared_memory(ALIGNMENT);

    template <class Copier> DEVICE void start(const Copier &copier, int offset) const {
        UNROLLED_FOR (int i = 0; i < STAGES; i++) {
            if (i && i * STEP >= inner) break;
            copier.copy(shared + i * STAGE_BYTES + offset, i * STEP);
        }
    }

    // Before the wait for the previous kernel.
    DEVICE void start_early() const {
        if (BY_PLANES) return;
        if (a.is_early) start(a, 0);
        if (b.is_early) start(b, A::BYTES);
    }

    // After it.
    DEVICE void start_late() const {
        if (BY_PLANES) return;
        if constexpr (IS_HUGE) { // each stage can then be waited for alone
            UNROLLED_FOR (int i = 0; i < STAGES; i++) {
                if (!a.is_early && i * STEP < inner) a.copy(shared + i * STAGE_BYTES, i * STEP);
                if (!b.is_early && i * STEP < inner) b.copy(shared + i * STAGE_BYTES + A::BYTES, i * STEP);
                commit_copies();
            }
            return;
        }
        if (!a.is_early) start(a, 0);
        if (!b.is_early) start(b, A::BYTES);
    }

    // Calls add_stage(offset) for each stage once it is there. A last one is filled up with zeros.
    template <class Add> DEVICE void for_stages(Add add_stage) const {
        commit_copies();
        if (inner > STAGES * STEP)
            UNROLLED_FOR (int i = 1; i < STAGES; i++) commit_copies();
        int k = 0, offset = 0;
        auto advance = [&] {
            k += STEP;
            offset = offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES;
        };
        for (; inner - k > STAGES * STEP; advance()) {
            wait_for_copies<STAGES - 1>();
            __syncthreads();
            add_stage(offset, [] {});
            __syncthreads();
            a.copy(shared + offset, k + STAGES * STEP);
            b.copy(shared + offset + A::BYTES, k + STAGES * STEP);
            commit_copies();
        }
        wait_for_copies<0>();
        __syncthreads();
#pragma unroll 1
        for (; k < inner; advance()) add_stage(offset, [] {});
    }

    // The same for throughput, with one barrier a stage: add_stage calls its second argument to refill the one before.
    template <class Add> DEVICE void for_huge_stages(Add add_stage) const {
        wait_for_copies<STAGES - 1>();
#pragma unroll 1
        for (int k = 0, offset = 0, free = 0; k < inner; k += STEP) {
            if (BY_WARPGROUPS) show_to_warpgroups();
            __syncthreads();
            add_stage(offset, [&] {
                if (!k) return;
                if (int next = k + (STAGES - 1) * STEP; next < inner) {
                    a.copy(shared + free, next);
                    b.copy(shared + free + A::BYTES, next);
                }
                commit_copies();
            });
            free = offset;
            offset = offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES;
            wait_for_copies<STAGES - 2>();
        }
    }

    // Leaves the result for sums(). For each stage, `visit` gets a function that gives this thread's pieces of the
    // left operand by number. Sums of int8 are multiplied by scale(row, col).
    template <class Visit, class Scale = int> DEVICE void run(Visit visit, Scale scale = {}) const {
        int warp = warp_index(), share = warp / (WARPS_DOWN * WARPS_ACROSS);
        int row = warp / WARPS_ACROSS % WARPS_DOWN * DOWN * 16, col = warp % WARPS_ACROSS * ACROSS * 16;
        SharedOperand<T, A_TRANSPOSED> left{shared, A::ROW_BYTES};
        SharedOperand<T, B_TRANSPOSED> right{shared + A::BYTES, B::ROW_BYTES};
        left.at = BY_WARPGROUPS ? shared + warp / 4 * (A::BYTES / 2) : left.address(row, share * 16);
        right.at = right.address(col, share * 16);
        WarpProduct<T, DOWN, ACROSS> product;
        [[maybe_unused]] auto add_stage = [&](int offset, auto refill) {
            [[maybe_unused]] Real<T> *sums = product.sums[0][0].at;
            auto meanwhile = [&] {
                refill();
                visit([&](int index) {
                    return load<float, 4>(shared + offset + A::own_offset(index * A::ROWS_AT_ONCE));
                });
            };
            if constexpr (BY_WARPGROUPS) {
                add_int8_product(sums, left.at + offset, right.at + offset, meanwhile);
            } else {
                meanwhile();
                UNROLLED_FOR (int k = 0; k < STEP; k += K_SHARES * 16)
                    if (STEP >= K_SHARES * 16 || share * 16 < STEP)
                        product.add(left.moved(offset), right.moved(offset), k);
            }
        };
        if constexpr (BY_PLANES)
            multiply_by_planes<A_TRANSPOSED, B_TRANSPOSED>(product.sums[0][0].at, a, b, inner, shared, visit);
        else if constexpr (IS_HUGE)
            for_huge_stages(add_stage);
        else
            for_stages(add_stage);
        if constexpr (IS_INT8)
            product.for_tiles([&](int m, int n, auto &tile) {
                UNROLLED_FOR (int i = 0; i < 8; i++)
                    tile[i] = float(int(__float_as_uint(tile[i]))) *
                              scale(row + m * 16 + product.row_of(i), col + n * 16 + product.col_of(i));
            });
        __syncthreads();
        product.store_tiles([&](int r, int c) { return sum_address(share, row + r, col + c); });
        __syncthreads();
    }

    DEVICE void run() const {
        run([](const auto &) {});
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
