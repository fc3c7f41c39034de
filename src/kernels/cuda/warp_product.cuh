// One warp's share of a product whose operands are in shared memory.
#pragma once

#include "kernels/cuda/common.cuh"

// An operand is stored [row][k], or [k][row] if it is transposed. `at` is the tile's first element.
template <class T, bool TRANSPOSED> struct SharedOperand {
    const char *at;
    int row_bytes;
    DEVICE const char *address(int row, int k) const {
        return TRANSPOSED ? at + k * row_bytes + row * int(sizeof(T)) : at + row * row_bytes + k * int(sizeof(T));
    }
    DEVICE SharedOperand moved(int bytes) const { return {at + bytes, row_bytes}; }
    DEVICE T element(int row, int k) const { return *reinterpret_cast<const T *>(address(row, k)); }
};

// The same as load_fragment, one float32 at a time: ldmatrix transposes only 16-bit elements.
template <int ROW_BIT, class Operand> DEVICE Fragment gather_fragment(const Operand &from, int row, int k) {
    Fragment f;
    UNROLLED_FOR (int i = 0; i < 4; i++)
        f.word[i] = __float_as_uint(from.element(row + (i >> ROW_BIT & 1) * 8 + lane_index() / 4,
                                                 k + (i >> !ROW_BIT & 1) * 4 + lane_index() % 4));
    return f;
}

// Loads 16 rows by 32 bytes of k as four matrices of 8 rows. Bit ROW_BIT of a word's index picks its 8 rows, and the
// other bit its half of k: the instruction wants bit 0 for its left operand, and two right operands come with bit 1.
template <int ROW_BIT, template <class, bool> class Operand, class T, bool TRANSPOSED>
DEVICE Fragment load_fragment(Operand<T, TRANSPOSED> from, int row, int k) {
    constexpr int HALF = 16 / sizeof(T);
    int lane = lane_index();
    if constexpr (TRANSPOSED && sizeof(T) == 4) {
        return gather_fragment<ROW_BIT>(from, row, k);
    } else {
        row += (lane >> (3 + ROW_BIT) & 1) * 8;
        k += (lane >> (4 - ROW_BIT) & 1) * HALF;
        return load_matrices<TRANSPOSED>(TRANSPOSED ? from.address(row, k + lane % 8)
                                                    : from.address(row + lane % 8, k));
    }
}

template <class T> DEVICE void mma(float *sums, const Fragment &a, const Fragment &b, int half) {
    mma<T>(sums, a, b.word[2 * half], b.word[2 * half + 1]);
}

// A float32 as the sum of two TF32 values. Leaves the larger in place and returns the other.
DEVICE Fragment split_off_low_bits(Fragment &high) {
    Fragment low;
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        float whole = __uint_as_float(high.word[i]);
        high.word[i] = (high.word[i] + 0x1000) & 0xffffe000;
        low.word[i] = __float_as_uint(whole - __uint_as_float(high.word[i]));
    }
    return low;
}

// The tensor core cuts off the low bits. Adding to a NaN could carry it over into a zero.
DEVICE void round_to_tf32(Fragment &f) {
    UNROLLED_FOR (int i = 0; i < 4; i++) f.word[i] += isnan(__uint_as_float(f.word[i])) ? 0 : 0x1000;
}

// A grid of 16 by 16 tiles. A lane's value i of a tile is at row_of(i), col_of(i).
template <class T, int DOWN = 1, int ACROSS = 1> struct WarpProduct {
    Vector<Real<T>, 8> sums[DOWN][ACROSS] = {};

    static DEVICE int row_of(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
    static DEVICE int col_of(int i) { return lane_index() % 4 * 2 + i % 2 + i / 4 * 8; }

    template <class Visit> DEVICE void for_tiles(Visit visit) {
        UNROLLED_FOR (int m = 0; m < DOWN; m++)
            UNROLLED_FOR (int n = 0; n < ACROSS; n++) visit(m, n, sums[m][n]);
    }

    // Stores the rows of tiles from `first` to `end`, two values at each address(row, col).
    template <class Address> DEVICE void store_tiles(Address address, int first = 0, int end = DOWN) {
        for_tiles([&](int m, int n, auto &tile) {
            UNROLLED_FOR (int i = 0; i < 8; i += 2)
                if (m >= first && m < end)
                    store(address(m * 16 + row_of(i), n * 16 + col_of(i)), Vector<Real<T>, 2>{{tile[i], tile[i + 1]}});
        });
    }

    // Adds the products of 16 values of k.
    template <class A, class B> DEVICE void add(const A &a, const B &b, int k) {
        if constexpr (HAS_TENSOR_CORES && std::is_same_v<T, float> && DOWN * ACROSS <= 5) {
            Fragments f[2];
            UNROLLED_FOR (int i = 0; i < 2; i++) f[i].load(a, b, k + 8 * i);
            multiply_split<2>(f);
        } else if constexpr (HAS_TENSOR_CORES && sizeof(T) <= 4) {
            UNROLLED_FOR (int step = 0; step < 16; step += 32 / sizeof(T)) add_on_tensor_cores(a, b, k + step);
        } else if constexpr (!std::is_same_v<T, int8_pair>) { // without tensor cores, no plan has those
            add_plainly(a, b, k);
        }
    }

    template <class A, class B> DEVICE void add_plainly(const A &a, const B &b, int k) {
#pragma unroll 2
        for (int end = k + 16; k < end; k++)
            for_tiles([&](int m, int n, auto &tile) {
                UNROLLED_FOR (int i = 0; i < 8; i++)
                    tile[i] += Real<T>(a.element(m * 16 + row_of(i), k)) * Real<T>(b.element(n * 16 + col_of(i), k));
            });
    }

    struct Fragments {
        Fragment left[DOWN], right[ACROSS];

        template <class A, class B> DEVICE void load(const A &a, const B &b, int k) {
            UNROLLED_FOR (int m = 0; m < DOWN; m++) left[m] = load_fragment<0>(a, m * 16, k);
            UNROLLED_FOR (int n = 0; n < ACROSS; n++) right[n] = load_fragment<1>(b, n * 16, k);
        }
    };

    // Adds `steps` times 16 values of k. operands(step, visit) calls visit(a, b), for one step after the other. With
    // few warps, each has to have the next step's fragments on their way while it multiplies.
    template <class Operands> DEVICE void add_steps(int steps, Operands operands) {
        if constexpr (HAS_TENSOR_CORES && sizeof(T) == 2 && DOWN * ACROSS <= 5) {
            Fragments even, odd;
            auto load_into = [&](Fragments &f, int step) {
                operands(step, [&](const auto &a, const auto &b) { f.load(a, b, 0); });
            };
            if (steps <= 0) return;
            load_into(even, 0);
            int step = 1;
#pragma unroll 1
            for (; step + 1 < steps; step += 2) {
                load_into(odd, step);
                multiply(even);
                load_into(even, step + 1);
                multiply(odd);
            }
            if (step < steps) load_into(odd, step);
            multiply(even);
            if (step < steps) multiply(odd);
        } else {
#pragma unroll(sizeof(T) == 2 && DOWN * ACROSS <= 8 ? 2 : 1)
            for (int step = 0; step < steps; step++)
                operands(step, [&](const auto &a, const auto &b) { add(a, b, 0); });
        }
    }

    template <class A, class B> DEVICE void add_on_tensor_cores(const A &a, const B &b, int k) {
        Fragments f;
        f.load(a, b, k);
        multiply(f);
    }

    DEVICE void multiply(Fragments &f) {
        if constexpr (std::is_same_v<T, tf32>) {
            UNROLLED_FOR (int m = 0; m < DOWN; m++) round_to_tf32(f.left[m]);
            UNROLLED_FOR (int n = 0; n < ACROSS; n++) round_to_tf32(f.right[n]);
        }
        if constexpr (std::is_same_v<T, float>)
            multiply_split<1>(&f);
        else
            for_tiles([&](int m, int n, auto &tile) {
                UNROLLED_FOR (int half = 0; half < 2; half++) mma<T>(&tile[4 * half], f.left[m], f.right[n], half);
            });
    }

    // Three TF32 products make one in float32. They are summed outside the tensor core, which truncates; the small ones
    // go first, where that costs nothing.
    template <int STEPS> DEVICE void multiply_split(Fragments *f) {
        Fragment left_low[STEPS][DOWN];
        UNROLLED_FOR (int i = 0; i < STEPS * DOWN; i++)
            left_low[i / DOWN][i % DOWN] = split_off_low_bits(f[i / DOWN].left[i % DOWN]);
        UNROLLED_FOR (int n = 0; n < ACROSS; n++) {
            Fragment right_low[STEPS];
            UNROLLED_FOR (int i = 0; i < STEPS; i++) right_low[i] = split_off_low_bits(f[i].right[n]);
            float parts[DOWN][8] = {};
            auto for_halves = [&](auto visit) {
                UNROLLED_FOR (int i = 0; i < STEPS * DOWN * 2; i++)
                    visit(i / (DOWN * 2), i / 2 % DOWN, i % 2, parts[i / 2 % DOWN] + i % 2 * 4);
            };
            for_halves([&](int i, int m, int half, float *part) { mma<T>(part, left_low[i][m], f[i].right[n], half); });
            for_halves([&](int i, int m, int half, float *part) { mma<T>(part, f[i].left[m], right_low[i], half); });
            for_halves([&](int i, int m, int half, float *part) { mma<T>(part, f[i].left[m], f[i].right[n], half); });
            UNROLLED_FOR (int i = 0; i < DOWN * 8; i++) sums[i / 8][n][i % 8] += parts[i / 8][i % 8];
        }
    }
};
