// Float32 on Hopper's warpgroups. A value is the sum of three bfloat16, its planes, and six of their nine products
// leave an error below float32's own. The tensor core truncates, so it adds the small products first, and sums only a
// short stretch of k before the result is added outside it.
#pragma once

#include "kernels/cuda/pipe.cuh"

[[maybe_unused]] constexpr int PLANES = 3, PLANE_PRODUCTS = 6;

// The planes that meet in each product, the smallest first.
DEVICE constexpr int left_plane(int product) { return product == 0 ? 2 : product == 2 || product == 3; }
DEVICE constexpr int right_plane(int product) { return product == 1 ? 2 : product == 2 || product == 4; }

// Leaves what the plane does not hold.
template <int N> DEVICE Vector<bf16, N> take_plane(Vector<float, N> &values) {
    Vector<bf16, N> plane = convert<bf16>(values);
    Vector<float, N> taken = convert<float>(plane);
    UNROLLED_FOR (int i = 0; i < N; i++) values[i] -= taken[i];
    return plane;
}

// A stage is half of each panel. With four of them, one barrier keeps a stage from being overwritten too soon.
[[maybe_unused]] constexpr int PLANE_BYTES = 2 * PANEL_BYTES, PLANE_STEP = PANEL_SIDE / 2,
                               PLANE_STAGES_BYTES = 4 * PLANES * PLANE_BYTES;

// A thread's pieces of one operand's stage, on their way through its registers.
template <class Copier, bool TRANSPOSED> struct PlaneSplitter {
    const Copier &copier;
    Vector<float, 4> pieces[4];
    int counts[4];

    DEVICE void fetch(int k) {
        copier.for_pieces(k, [&](int row, const char *source, int bytes) {
            int index = row / Copier::ROWS_AT_ONCE;
            pieces[index] = bytes ? load<float, 4>(source) : Vector<float, 4>{};
            counts[index] = bytes / 4;
        });
    }

    DEVICE void prefetch(int k) const {
        copier.for_pieces(k, [&](int, const char *source, int bytes) {
            if (bytes && threadIdx.x % 8 == 0) prefetch_to_cache(source);
        });
    }

    DEVICE void split(int index, char *planes, int half) {
        int piece = threadIdx.x % Copier::PIECES;
        planes += piece % 2 * 8 + (TRANSPOSED ? piece / 16 * PANEL_BYTES +
                                                    panel_offset(Copier::own_row() + half * PLANE_STEP, piece / 2)
                                              : panel_offset(Copier::own_row(), half * 4 + piece / 2));
        clear_from(pieces[index], counts[index]);
        UNROLLED_FOR (int plane = 0; plane < PLANES; plane++)
            store(planes + plane * PLANE_BYTES + index * Copier::ROWS_AT_ONCE * BOX_BYTES, take_plane(pieces[index]));
    }
};

// A huge tile, of which each warpgroup has 64 rows.
template <bool A_TRANSPOSED, bool B_TRANSPOSED, class A, class B, class Visit>
DEVICE void multiply_by_planes(float *sums, const A &a, const B &b, int inner, char *shared, Visit visit) {
    constexpr int COUNT = HUGE_TILE / 2, LAST = 2 * PLANE_PRODUCTS - 1;
    PlaneSplitter<A, A_TRANSPOSED> left{a};
    PlaneSplitter<B, B_TRANSPOSED> right{b};
    float part[COUNT] = {};
    int own_panel = __shfl_sync(~0u, warp_index() / 4, 0) * PANEL_BYTES;
    auto add_part = [&] {
        wait_for_products<0>();
        pin<COUNT>(part);
        UNROLLED_FOR (int i = 0; i < COUNT; i++) sums[i] += part[i];
    };
    auto planes_of = [&](int stage, int operand) {
        return shared + (stage / 2 % 2 * 2 + operand) * PLANES * PLANE_BYTES;
    };
    auto split = [&](int stage, int piece) {
        if (piece == 0) visit([&](int index) { return left.pieces[index]; });
        if (piece < 4) left.split(piece, planes_of(stage, 0), stage % 2);
        if (piece >= 4) right.split(piece - 4, planes_of(stage, 1), stage % 2);
    };
    auto fetch = [&](int stage) {
        left.fetch(stage * PLANE_STEP);
        right.fetch(stage * PLANE_STEP);
        left.prefetch((stage + 2) * PLANE_STEP);
        if (A_TRANSPOSED) right.prefetch((stage + 2) * PLANE_STEP);
    };
    left.prefetch(PLANE_STEP);
    fetch(0);
#pragma unroll 1
    for (int stage = 0; stage < 2; stage++) {
        UNROLLED_FOR (int piece = 0; piece < 8; piece++) split(stage, piece);
        if (stage) show_to_warpgroups();
        fetch(stage + 1);
    }
    __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage * PLANE_STEP < inner; stage++) {
        pin<COUNT>(part);
        begin_products();
        // Only a few products can wait in line, so the stage after the next is split in between.
        UNROLLED_FOR (int i = 0; i < LAST + 1; i++) {
            multiply_panels<bf16, HUGE_TILE, A_TRANSPOSED, B_TRANSPOSED>(
                part, planes_of(stage, 0) + left_plane(i / 2) * PLANE_BYTES + own_panel,
                planes_of(stage, 1) + right_plane(i / 2) * PLANE_BYTES, stage % 2 * PLANE_STEP + i % 2 * 16, i);
            if (i == LAST) commit_products();
            if (i >= 1 && i <= 8) split(stage + 2, i - 1);
            if (i == 8) show_to_warpgroups(), fetch(stage + 3); // the first waits for all loads
            // The warpgroups meet half a stage apart, so that one multiplies while the other adds up.
            if (i == LAST / 2 || i == LAST) sync_first_threads<BLOCK_THREADS>((i == LAST) == !own_panel);
        }
        add_part();
    }
}
