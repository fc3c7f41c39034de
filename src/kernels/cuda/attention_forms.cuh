// The ways in which attention lays out and multiplies rows of heads, which are padded with zeros to SIZE. Products
// are started, and their results may be used once they are finished.
#pragma once

#include "kernels/cuda/places.cuh"
#include "kernels/cuda/planes.cuh"
#include "kernels/cuda/warp_product.cuh"

// A product's sums are laid out as its left operand is.
struct RegisterOperand {
    Fragment fragment;
};

template <int ROW_BIT> DEVICE Fragment load_fragment(const RegisterOperand &from, int, int) { return from.fragment; }

// For heads that are not aligned to 16 bytes.
template <class T>
__device__ __noinline__ void stage_by_elements(char *to, int padded, const T *from, int stride, int size, int rows,
                                               int existing) {
    for (int index = threadIdx.x; index < rows * padded; index += blockDim.x) {
        int row = index / padded, col = index % padded;
        reinterpret_cast<T *>(to + row * 16)[index] =
            row < existing && col < size ? from[int64_t(row) * stride + col] : T(0.0f);
    }
}

// Each warp multiplies by itself.
template <class Type, int PADDED> struct WarpForm {
    using T = Type;
    using Sums = WarpProduct<T, 1, PADDED / 16>;
    static constexpr bool IN_PANELS = false, OWNS_HEAD = false;
    static constexpr int SIZE = PADDED, PIECES = SIZE * sizeof(T) / 16, ROW_BYTES = (PIECES + 1) * 16;
    static constexpr int TILE = PIECES <= 8 ? 64 : PIECES <= 16 ? 32 : 16, STAGES = 2, ALIGNMENT = 1;
    // The others that a step backwards takes.
    static constexpr int STEP = TILE > 16 && sizeof(T) == 2 ? 32 : 16;
    static constexpr int SCRATCH_ROW_BYTES = 16 * sizeof(T) + 16,
                         SCRATCH_BYTES = sizeof(T) == 2 ? 0 : 16 * SCRATCH_ROW_BYTES;
    static constexpr int FORWARD_BLOCKS = sizeof(T) == 8 ? 1 : SIZE <= 64 && sizeof(T) == 2 ? 4 : 2;
    static constexpr int BACKWARD_BLOCKS = FORWARD_BLOCKS == 4 && SIZE > 32 ? 3 : FORWARD_BLOCKS;

    static DEVICE int offset(int row, int byte) { return row * ROW_BYTES + byte; }

    // Rows from `existing` on become zeros.
    static DEVICE void copy(char *to, const T *first, int stride, int size, int rows, int existing) {
        if (PIECES > 32 || size * sizeof(T) % 16)
            return stage_by_elements(to, SIZE, first, stride, size, rows, existing);
        int row = threadIdx.x / PIECES, step = blockDim.x / PIECES, byte = threadIdx.x % PIECES * 16;
        const char *source = reinterpret_cast<const char *>(first + row * stride) + byte;
        if (byte >= size * sizeof(T)) existing = 0;
#pragma unroll 2
        for (to += byte; row < rows; row += step, source += step * stride * sizeof(T))
            copy_or_clear<16>(to + row * ROW_BYTES, source, row < existing);
    }

    template <class Scores> static DEVICE void start_scores(Scores &scores, const char *own, const char *others) {
#pragma unroll(sizeof(T) == 2 ? SIZE / 16 : 1)
        for (int k = 0; k < SIZE; k += 16)
            scores.add(SharedOperand<T, false>{own, ROW_BYTES}, SharedOperand<T, false>{others, ROW_BYTES}, k);
    }

    // Adds weights times the others' rows. From column `used` on, the weights are zeros.
    template <class Weights>
    static DEVICE void start_sums(Sums &sums, Weights &weights, const char *others, int used, char *scratch) {
        weights.for_tiles([&](int, int n, auto &tile) {
            if (n * 16 >= used) return;
            SharedOperand<T, true> right{others + n * 16 * ROW_BYTES, ROW_BYTES};
            if constexpr (sizeof(T) > 2) {
                __syncwarp();
                UNROLLED_FOR (int i = 0; i < 8; i += 2)
                    store(scratch + Sums::row_of(i) * SCRATCH_ROW_BYTES + Sums::col_of(i) * sizeof(T),
                          Reals<T, 2>{{tile[i], tile[i + 1]}});
                __syncwarp();
                sums.add(SharedOperand<T, false>{scratch, SCRATCH_ROW_BYTES}, right, 0);
            } else if constexpr (HAS_TENSOR_CORES) {
                sums.add(RegisterOperand{fragment_of<T>(tile.at)}, right, 0);
            }
        });
    }

    template <int LATER, class Product> static DEVICE void finish(Product &) {}
};

// The block is a warpgroup. Heads are aligned to 16 bytes.
template <class Type, int PADDED> struct PanelForm {
    using T = Type;
    using Sums = WarpProduct<T, 1, PADDED / 16>;
    using Scores = WarpProduct<T, 1, PANEL_SIDE / 16>;
    static constexpr bool IN_PANELS = true, OWNS_HEAD = false;
    static constexpr int SIZE = PADDED, PIECES = SIZE * sizeof(T) / 16, PANELS = (SIZE + PANEL_SIDE - 1) / PANEL_SIDE,
                         ROW_BYTES = PANELS * BOX_BYTES;
    // Dynamic shared memory starts at a multiple of the alignment in a kernel that has no other.
    static constexpr int TILE = PANEL_SIDE, STAGES = PANELS > 1 ? 2 : 3, ALIGNMENT = 1024;
    static constexpr int STEP = TILE, SCRATCH_BYTES = 0;
    static constexpr int FORWARD_BLOCKS = PANELS > 1 ? 2 : 4, BACKWARD_BLOCKS = PANELS > 1 ? 2 : 3;

    static DEVICE int offset(int row, int byte) {
        return byte / BOX_BYTES * PANEL_BYTES + panel_offset(row, byte / 16) + byte % 16;
    }

    static DEVICE void copy(char *to, const T *first, int stride, int size, int, int existing) {
        constexpr int LANES = PIECES > 4 ? 8 : 4, ROWS = WARPGROUP_THREADS / LANES;
        int row = threadIdx.x / LANES, piece = threadIdx.x % LANES;
        const char *source = reinterpret_cast<const char *>(first + (row * stride + piece * 8));
        to += panel_offset(row, piece);
        UNROLLED_FOR (int panel = 0; panel < PANELS; panel++) {
            int left = panel * PANEL_SIDE + piece * 8 < size ? existing - row : 0;
            UNROLLED_FOR (int down = 0; down < TILE; down += ROWS)
                copy_or_clear<16>(to + panel * PANEL_BYTES + down * BOX_BYTES,
                                  source + uint64_t(uint32_t(stride)) * (down * 2) + panel * BOX_BYTES, down < left);
        }
    }

    static DEVICE void start_scores(Scores &scores, const char *own, const char *others) {
        float *values = scores.sums[0][0].at;
        discard<TILE / 2>(values);
        begin_products();
        UNROLLED_FOR (int k = 0; k < SIZE; k += 16) {
            int panel = k / PANEL_SIDE * PANEL_BYTES;
            multiply_panels<T, TILE, false, false>(values, own + panel, others + panel, k % PANEL_SIDE, k);
        }
        commit_products();
    }

    static DEVICE void start_sums(Sums &sums, Scores &weights, const char *others, int, char *) {
        Fragment left[TILE / 16];
        weights.for_tiles([&](int, int n, auto &tile) { left[n] = fragment_of<T>(tile.at); });
        pin<TILE / 16>(left);
        pin<SIZE / 2>(sums.sums[0][0].at);
        begin_products();
        UNROLLED_FOR (int n = 0; n < TILE / 16; n++)
            multiply_fragment<T, SIZE, true>(sums.sums[0][0].at, left[n], others, n * 16);
        commit_products();
    }

    template <int LATER, class Product> static DEVICE void finish(Product &product) {
        wait_for_products<LATER>();
        pin<sizeof product.sums / sizeof(float)>(product.sums[0][0].at);
    }
};

// Backwards for a block that finds all of a head's gradients.
template <class T, int SIZE> struct WholeHeadForm : PanelForm<T, SIZE> {
    using Sums = typename PanelForm<T, SIZE>::Sums;
    using Scores = typename PanelForm<T, SIZE>::Scores;
    static constexpr bool OWNS_HEAD = true;

    static DEVICE void store_scores(char *panel, Scores &scores) {
        scores.for_tiles([&](int, int n, auto &tile) {
            store_matrices(panel + panel_offset(warp_index() * 16 + lane_index() % 16, 2 * n + lane_index() / 16),
                           fragment_of<T>(tile.at));
        });
    }

    // Those scores, transposed, times the own rows.
    static DEVICE void start_transposed_product(Sums &sums, const char *panel, const char *own) {
        discard<SIZE / 2>(sums.sums[0][0].at);
        begin_products();
        UNROLLED_FOR (int k = 0; k < PANEL_SIDE; k += 16)
            multiply_panels<T, SIZE, true, true>(sums.sums[0][0].at, panel, own, k, k);
        commit_products();
    }
};

// Float32 in planes, of a panel each. A tile is split on its way through registers, so it has a single stage, and
// another block works meanwhile.
template <int SIZE> struct PlaneForm : PanelForm<float, SIZE> {
    using Sums = typename PanelForm<float, SIZE>::Sums;
    using Scores = typename PanelForm<float, SIZE>::Scores;
    static constexpr int ROW_BYTES = PLANES * BOX_BYTES, STAGES = 1, FORWARD_BLOCKS = 3, BACKWARD_BLOCKS = 2;

    static DEVICE void copy(char *to, const float *first, int stride, int size, int, int existing) {
        constexpr int LANES = SIZE / 4, ROWS = WARPGROUP_THREADS / LANES;
        int row = threadIdx.x / LANES, col = threadIdx.x % LANES * 4;
        Vector<float, 4> pieces[PANEL_SIDE / ROWS] = {};
        UNROLLED_FOR (int i = 0; i < PANEL_SIDE / ROWS; i++)
            if (col < size && row + i * ROWS < existing)
                pieces[i] = load<float, 4>(first + ((row + i * ROWS) * stride + col));
        to += PlaneForm::offset(row, col * 2);
        UNROLLED_FOR (int i = 0; i < PANEL_SIDE / ROWS; i++)
            UNROLLED_FOR (int plane = 0; plane < PLANES; plane++)
                store(to + plane * PANEL_BYTES + i * ROWS * BOX_BYTES, take_plane(pieces[i]));
    }

    static DEVICE void start_scores(Scores &scores, const char *own, const char *others) {
        float *values = scores.sums[0][0].at;
        discard<PANEL_SIDE / 2>(values);
        begin_products();
        UNROLLED_FOR (int product = 0; product < PLANE_PRODUCTS; product++)
            UNROLLED_FOR (int k = 0; k < SIZE; k += 16)
                multiply_panels<bf16, PANEL_SIDE, false, false>(values, own + left_plane(product) * PANEL_BYTES,
                                                                others + right_plane(product) * PANEL_BYTES, k,
                                                                product || k);
        commit_products();
    }

    static DEVICE void start_sums(Sums &sums, Scores &weights, const char *others, int, char *) {
        constexpr int SQUARES = PANEL_SIDE / 16;
        Fragment left[PLANES * SQUARES];
        weights.for_tiles([&](int, int n, auto tile) {
            UNROLLED_FOR (int plane = 0; plane < PLANES; plane++) {
                Vector<bf16, 8> taken = take_plane(tile);
                memcpy(left + plane * SQUARES + n, &taken, sizeof taken);
            }
        });
        Sums part;
        pin<PLANES * SQUARES>(left);
        discard<SIZE / 2>(part.sums[0][0].at);
        begin_products();
        UNROLLED_FOR (int product = 0; product < PLANE_PRODUCTS; product++)
            UNROLLED_FOR (int n = 0; n < SQUARES; n++)
                multiply_fragment<bf16, SIZE, true>(part.sums[0][0].at, left[left_plane(product) * SQUARES + n],
                                                    others + right_plane(product) * PANEL_BYTES, n * 16, product || n);
        commit_products();
        PlaneForm::template finish<0>(part);
        sums.for_tiles([&](int, int n, auto &tile) {
            UNROLLED_FOR (int i = 0; i < 8; i++) tile[i] += part.sums[0][n][i];
        });
    }
};

// Calls pick with the form for a shape.
template <class T, class Pick> kernel_choice with_form(const attention_shape &shape, Pick pick) {
    if constexpr (sizeof(T) == 2)
        if (shape.owns_head)
            return shape.size <= 32   ? pick(WholeHeadForm<T, 32>{})
                   : shape.size <= 48 ? pick(WholeHeadForm<T, 48>{})
                                      : pick(WholeHeadForm<T, 64>{});
    if constexpr (sizeof(T) == 2)
        if (shape.in_panels)
            return shape.size <= 32   ? pick(PanelForm<T, 32>{})
                   : shape.size <= 48 ? pick(PanelForm<T, 48>{})
                   : shape.size <= 64 ? pick(PanelForm<T, 64>{})
                                      : pick(PanelForm<T, MAX_HEAD_SIZE>{});
    if constexpr (std::is_same_v<T, float>)
        if (shape.in_panels && shape.size <= 64)
            return shape.size <= 32 ? pick(PlaneForm<32>{}) : pick(PlaneForm<64>{});
    if constexpr (sizeof(T) < 8)
        if (shape.size > 32 && shape.size <= 64) return pick(WarpForm<T, 64>{});
    return shape.size <= 32 ? pick(WarpForm<T, 32>{}) : pick(WarpForm<T, MAX_HEAD_SIZE>{});
}
