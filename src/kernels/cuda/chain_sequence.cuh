// Chain steps on tokens and positions. Their `in_cols` holds what describe_chain says.
#pragma once

#include "kernels/cuda/chain_general.cuh"
#include "kernels/formulas/attention.h"

template <class T> DEVICE Reals<T, 8> report_and_spoil(const run_args &run, int node, int32_t label) {
    report_label(run, node, label);
    Reals<T, 8> values;
    UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = NAN;
    return values;
}

// Several loads are on their way together.
template <class T, class Tile> DEVICE void gather_step(const Tile &tile, const chain_step &step) {
    constexpr int AT_ONCE = sizeof(T) == 8 ? 1 : 4;
    place table = tile.whole(step, 1);
    TileValue<T> indices = tile.in(step, 0), out = tile.out(step, 0);
    int count = tile.rows * step.groups;
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += AT_ONCE * Tile::THREADS) {
        Reals<T, 8> values[AT_ONCE] = {};
        auto for_own = [&](auto visit) {
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                if (int index = first + i * Tile::THREADS, row = Tile::ON_CHIP ? divide(index, step.reciprocal) : 0;
                    index < count)
                    visit(values[i], row, (index - row * step.groups) * 8, indices.integer(row));
        };
        for_own([&](auto &own, int, int col, int32_t index) {
            if (uint32_t(index) < uint32_t(step.in_cols) && col < step.out_cols) own = read<T, 8>(table, index, col);
        });
        for_own([&](auto &own, int row, int col, int32_t index) {
            if (uint32_t(index) >= uint32_t(step.in_cols)) own = report_and_spoil<T>(tile.args.run, step.index, index);
            clear_from(own, step.out_cols - col);
            out.template write<8>(row, col, own);
        });
    }
}

template <class T, class Tile> DEVICE void mask_step(const Tile &tile, const chain_step &step) {
    place lengths = tile.whole(step, 1);
    tile.produce(step, [&](int row, int col) {
        int sample = (tile.first_row + row) / step.in_cols, position = tile.first_row + row - sample * step.in_cols;
        int32_t length = *reinterpret_cast<const int32_t *>(lengths.data + int64_t(sample) * lengths.row_bytes);
        if (uint32_t(length) > uint32_t(step.in_cols)) return report_and_spoil<T>(tile.args.run, step.index, length);
        Reals<T, 8> x = tile.in(step, 0).template read<8>(row, col);
        UNROLLED_FOR (int i = 0; i < 8; i++) x[i] = position < length ? x[i] / Real<T>(length) : 0;
        return x;
    });
}

template <class E> __device__ __noinline__ E rotate_value(E x, E partner, int col, int size, E position, E log_base) {
    return rotated(x, partner, col, size, position, log_base);
}

template <class T, class Tile> DEVICE void rotary_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    TileValue<T> in = tile.in(step, 0);
    tile.produce(step, [&](int row, int col) {
        E position = E(tile.in(step, 1).integer(row)) * (step.transposed ? -1 : 1);
        Reals<T, 8> x = in.template read<8>(row, col);
        UNROLLED_FOR (int i = 0; i < 8; i++)
            if (col + i < step.in_cols)
                x[i] = rotate_value(x[i], in.template read<1>(row, rotary_partner(col + i, step.index))[0], col + i,
                                    step.index, position, scalar_of<E>(step.scalar, 0));
        return x;
    });
}

template <class T, class Tile> DEVICE void head_dots_step(const Tile &tile, const chain_step &step) {
    TileValue<T> a = tile.in(step, 0), b = tile.in(step, 1);
#pragma unroll 1
    for (int index = threadIdx.x; index < tile.rows * step.out_cols; index += Tile::THREADS) {
        int head = quotient(index, tile.rows), row = index - head * tile.rows, col = head * step.index,
            end = col + step.index;
        Real<T> sum = 0;
#pragma unroll 4
        for (; step.index % 8 == 0 && col < end; col += 8) {
            Reals<T, 8> left = a.template read<8>(row, col), right = b.template read<8>(row, col);
            UNROLLED_FOR (int i = 0; i < 8; i++) sum += left[i] * right[i];
        }
#pragma unroll 1
        for (; col < end; col++) sum += a.template read<1>(row, col)[0] * b.template read<1>(row, col)[0];
        TileValue<T> out = tile.out(step, 0);
        reinterpret_cast<Real<T> *>(out.at + row * out.row_bytes)[head] = sum;
    }
}

template <class T, class Tile> DEVICE void sequence_step(const Tile &tile, const chain_step &step) {
    switch (step.kind) {
    case OP_POSITIONS:
        if (int row = tile.own_row(); row < tile.rows)
            tile.out(step, 0).integer(row) =
                (tile.first_row + row) % step.index + step.in_cols + (step.variant ? int(tile.clock.position) : 0);
        return;
    case OP_GATHER: return gather_step<T>(tile, step);
    case OP_PLACE:
        return tile.for_groups(step, [&](int row, int col) {
            if (col < step.out_cols)
                write<T>(tile.args.run, tile.whole(step, ROW_OP_INPUTS), tile.in(step, 1).integer(row), col,
                         step.out_cols, tile.in(step, 0).template read<8>(row, col));
        });
    case OP_ONE_HOT:
        return tile.produce(step, [&](int row, int col) {
            Reals<T, 8> x;
            UNROLLED_FOR (int i = 0; i < 8; i++) x[i] = col + i == tile.in(step, 0).integer(row);
            return x;
        });
    case OP_COUNTED:
        return tile.produce(step, [&](int row, int) {
            return Reals<T, 8>{{Real<T>(tile.in(step, 0).integer(row) != int32_t(scalar_of<Real<T>>(step.scalar, 1)))}};
        });
    case OP_MASK: return mask_step<T>(tile, step);
    case OP_ROTARY: return rotary_step<T>(tile, step);
    case OP_HEAD_DOTS: return head_dots_step<T>(tile, step);
    default: return general_step<T>(tile, step);
    }
}
