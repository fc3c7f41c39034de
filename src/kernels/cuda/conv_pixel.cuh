// What happens to eight channels of one pixel of a convolution's result.
#pragma once

#include "kernels/cuda/channel_sums.cuh"
#include "kernels/cuda/image_arguments.h"
#include "kernels/cuda/places.cuh"
#include "kernels/formulas/random.h"
#include "kernels/formulas/windows.h"

template <class T> struct PixelEpilogue {
    using E = Real<T>;
    using Values = Reals<T, 8>;
    const conv_args &args;
    int col;

    // What the usual forms read besides the sums. It is fetched well ahead.
    struct Operands {
        Vector<T, 8> addend, gate, x;
    };

    DEVICE int cols() const { return args.geometry.result_channels; }
    DEVICE bool takes_pivot() const { return args.moments && !args.normalized.data && args.function == FN_COPY; }
    DEVICE Values read_if_given(const place &p, int row) const { return p.data ? read<T, 8>(p, row, col) : Values{}; }

    static DEVICE Values sum_of(Values a, const Values &b) {
        UNROLLED_FOR (int i = 0; i < 8; i++) a[i] += b[i];
        return a;
    }

    DEVICE int64_t offset_of(int row) const {
        return int64_t(uint32_t(row * round_to(cols(), ROW_ALIGNMENT) + col)) * sizeof(T);
    }

    DEVICE Values finish(int row, Values values, const Values &other) const {
        if (args.bare.data) write<T>(args.run, args.bare, row, col, cols(), values);
        values = apply(args.function, values, other, args.scalar);
        write<T>(args.run, args.out, row, col, cols(), values);
        return values;
    }

    // Marks the taps through which no gradient passes.
    DEVICE Values gated(int row, Values values, Values &taps) const {
        values = apply_each<FN_RELU>(values, values, E(0), E(0));
        if (E scale = scalar_of<E>(args.drop, 1); scale != 0) {
            run_clock clock = clock_of(args.run);
            random_bits bits = draw_from(&clock, args.draws, uint32_t(row) * ((cols() + 7) / 8) + col / 8);
            UNROLLED_FOR (int i = 0; i < 8; i++)
                values[i] = dropout_value(values[i], bits, i, scalar_of<E>(args.drop, 0), scale);
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) taps[i] = values[i] <= 0 ? -1 : taps[i];
        return values;
    }

    DEVICE Values rectified(const Values &values) const {
        return args.function == FN_RELU ? apply_each<FN_RELU>(values, values, E(0), E(0)) : values;
    }

    // for_window(visit) calls visit(a pixel's sums) for one tap after the other. A usual result is narrow, and has no
    // function but a ReLU.
    template <bool IS_USUAL, class ForWindow>
    DEVICE void pool(int row, const Values &bias, ForWindow for_window) const {
        Values best, taps = {}, other = IS_USUAL ? Values{} : read_if_given(args.other, row);
        UNROLLED_FOR (int i = 0; i < 8; i++) best[i] = -INFINITY;
        E tap = 0;
        for_window([&](const Values &candidates) {
            UNROLLED_FOR (int i = 0; i < 8; i++) keep_larger(&best[i], &taps[i], candidates[i], tap);
            tap++;
        });
        best = sum_of(best, bias);
        if (IS_USUAL)
            store(args.out.data + offset_of(row),
                  convert<T>(args.marks_dead ? gated(row, best, taps) : rectified(best)));
        else if (args.marks_dead)
            write<T>(args.run, args.out, row, col, cols(), gated(row, best, taps));
        else
            finish(row, best, other);
        if (const place &to = args.pooled_taps; to.data)
            write_row<T, 8>(to.data + int64_t(row) * to.row_bytes, to.is_narrow, col, taps);
    }

    DEVICE void fold(int row, const Values &values, const Coefficients<E, 8> &norm) const {
        finish(row, norm.apply(values, read_if_given(args.addend, row)), read_if_given(args.other, row));
    }

    DEVICE void any(int row, const Values &values, ChannelSums<E> &moments) const {
        bool backwards = args.normalized.data;
        Values addend = read_if_given(args.addend, row), other = read_if_given(args.other, row),
               x = read_if_given(args.normalized, row);
        Values result = finish(row, sum_of(values, addend), other);
        if (args.moments) moments.add(backwards ? x : result, result, backwards);
    }

    // The epilogue's instructions take as long as the product, so the usual forms have nothing else in their loops.
    DEVICE void forwards(int row, Values values, ChannelSums<E> &moments) const {
        values = rectified(values);
        store(args.out.data + offset_of(row), convert<T>(values));
        if (args.moments) moments.add(values, values, false);
    }

    DEVICE void fetch(int row, bool backwards, Operands &to) const {
        if (backwards && args.other.data) to.gate = load<T, 8>(args.other.data + offset_of(row));
        if (args.addend.data) to.addend = load<T, 8>(args.addend.data + offset_of(row));
        if (backwards && args.moments) to.x = load<T, 8>(args.normalized.data + offset_of(row));
    }

    DEVICE void folded(int row, Values values, const Operands &from, const Coefficients<E, 8> &norm) const {
        values = rectified(norm.apply(values, args.addend.data ? convert<E>(from.addend) : Values{}));
        store(args.out.data + offset_of(row), convert<T>(values));
    }

    DEVICE void backwards(int row, Values values, const Operands &from, ChannelSums<E> &moments) const {
        if (args.addend.data) values = sum_of(values, convert<E>(from.addend));
        if (args.other.data) values = apply_each<FN_RELU_SLOPE>(values, convert<E>(from.gate), E(0), E(0));
        store(args.out.data + offset_of(row), convert<T>(values));
        if (args.moments) moments.add(convert<E>(from.x), values, true);
    }

    DEVICE ChannelSums<E> start_moments() const {
        ChannelSums<E> moments{};
        if (args.normalized.data && col < cols()) moments.pivot = load<E, 8>(args.coefficients + col * sizeof(E));
        return moments;
    }

    // All threads call it.
    DEVICE void store_moments(ChannelSums<E> &moments, E *scratch, int first_channel, int part, int pixels) const {
        E *out = reinterpret_cast<E *>(args.moments) + (int64_t(first_channel) * args.tiles + part) * MOMENT_SIZE;
        moments.finish(scratch, log2_of(args.geometry.channels / 8), E(pixels), args.normalized.data, out,
                       cols() - first_channel, args.tiles);
    }
};

template <class T, int N> DEVICE Vector<T, N> narrow_relu(Vector<Real<T>, N> values) {
    if constexpr (sizeof(T) == 2) {
        using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;
        Vector<T, N> narrow = convert<T>(values);
        Pair *pairs = reinterpret_cast<Pair *>(&narrow);
        UNROLLED_FOR (int i = 0; i < N / 2; i++) pairs[i] = __hmax2_nan(pairs[i], Pair{T(0.0f), T(0.0f)});
        return narrow;
    } else {
        return convert<T>(apply_each<FN_RELU>(values, values, Real<T>(0), Real<T>(0)));
    }
}

// Normalises 16 bytes of each pixel of a patch. They are zeros beyond the last channel, and stay so.
template <class T> struct PieceNorm {
    static constexpr int N = 16 / sizeof(T);
    const conv_args &args;
    Coefficients<Real<T>, N> norm;

    DEVICE PieceNorm(const conv_args &args, int channel)
        : args(args), norm(args.in_coefficients, args.geometry.source_channels, channel) {
        if (int count = args.geometry.source_channels - channel; count < N)
            UNROLLED_FOR (int row = 0; row <= COEFFICIENT_WEIGHT; row++) clear_from(norm.rows[row], count);
    }

    DEVICE Vector<T, N> of(const char *piece, const char *addend_piece, bool adds) const {
        Reals<T, N> addend = adds ? convert<Real<T>>(load<T, N>(addend_piece)) : Reals<T, N>{};
        Reals<T, N> values = norm.apply(convert<Real<T>>(load<T, N>(piece)), addend);
        return args.in_function == FN_RELU ? narrow_relu<T>(values) : convert<T>(values);
    }
};
