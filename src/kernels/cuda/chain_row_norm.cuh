// Layer norm and RMS norm as chain steps. 8 to 32 lanes share a row, in groups of eight columns.
#pragma once

#include "kernels/cuda/chain_tile.cuh"
#include "kernels/formulas/row_norm.h"

// Calls visit(row, whether it exists). Lanes beyond the last row repeat it, since a whole warp takes part in a shuffle.
template <class Tile, class Visit> DEVICE void for_shared_rows(const Tile &tile, const chain_step &step, Visit visit) {
#pragma unroll 1
    for (int first = tile.warp * 32 >> step.shift; first < tile.rows; first += blockDim.x >> step.shift) {
        int row = first + (lane_index() >> step.shift);
        visit(min(row, tile.rows - 1), row < tile.rows);
    }
}

template <class Visit> DEVICE void for_own_groups(const chain_step &step, Visit visit) {
#pragma unroll 1
    for (int group = threadIdx.x & ((1 << step.shift) - 1); group < step.groups; group += 1 << step.shift)
        visit(group * 8);
}

template <class T, class Tile>
DEVICE Reals<T, 8> read_or(const Tile &tile, const chain_step &step, int input, int row, int col, Real<T> otherwise) {
    if (tile.has_in(step, input)) return tile.in(step, input).template read<8>(row, col);
    Reals<T, 8> values;
    UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = otherwise;
    return values;
}

template <class T> DEVICE void write_group(const TileValue<T> &to, int row, int col, int cols, Reals<T, 8> values) {
    if (col + 8 > cols) clear_from(values, cols - col);
    to.template write<8>(row, col, values);
}

template <class T, class Tile> DEVICE void row_norm_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    TileValue<T> in = tile.in(step, 0);
    for_shared_rows(tile, step, [&](int row, bool exists) {
        E pivot = step.variant ? in.template read<1>(row, 0)[0] : 0, sum = 0, squares = 0, mean, inverse;
        for_own_groups(step, [&](int col) {
            Reals<T, 8> x = in.template read<8>(row, col);
            UNROLLED_FOR (int i = 0; i < 8; i++) x[i] -= pivot;
            if (col + 8 > step.in_cols) clear_from(x, step.in_cols - col);
            UNROLLED_FOR (int i = 0; i < 8; i++) sum += x[i], squares += x[i] * x[i];
        });
        row_statistics(step.variant, E(step.in_cols), pivot, sum_across_lanes(sum, step.shift),
                       sum_across_lanes(squares, step.shift), scalar_of<E>(step.scalar, 0), &mean, &inverse);
        if (!exists) return;
        for_own_groups(step, [&](int col) {
            Reals<T, 8> x = in.template read<8>(row, col), weight = read_or<T>(tile, step, 2, row, col, 1),
                        bias = read_or<T>(tile, step, 3, row, col, 0);
            UNROLLED_FOR (int i = 0; i < 8; i++) x[i] = standardized(x[i], mean, inverse) * weight[i] + bias[i];
            write_group(tile.out(step, 0), row, col, step.in_cols, x);
            if (!col) tile.out(step, 1).template write<2>(row, 0, {{mean, inverse}});
        });
    });
}

// The block's part of the parameters' gradients. The last threads take two columns each.
template <class T, class Tile> DEVICE void sum_norm_gradients(const Tile &tile, const chain_step &step) {
    TileValue<T> gradients = tile.in(step, 0), xs = tile.in(step, 1), statistics = tile.in(step, 3);
#pragma unroll 1
    for (int col = tile.own_row() * 2; col < step.in_cols; col += blockDim.x * 2) {
        Reals<T, 2> sums[2] = {};
#pragma unroll 4
        for (int row = 0; row < tile.rows; row++) {
            Reals<T, 2> gradient = gradients.template read<2>(row, col), x = xs.template read<2>(row, col),
                        own = load<Real<T>, 2>(statistics.at + row * statistics.row_bytes);
            UNROLLED_FOR (int i = 0; i < 2; i++) {
                sums[0][i] += gradient[i];
                sums[1][i] += gradient[i] * standardized(x[i], own[0], own[1]);
            }
        }
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            if (!tile.has_out(step, 1 + i)) continue;
            place parts = tile.whole(step, ROW_OP_INPUTS + 1 + i);
            write_row<T, 2>(parts.data + int64_t(blockIdx.x) * parts.row_bytes, false, col, sums[i]);
        }
    }
}

template <class T, class Tile> DEVICE void row_norm_slope_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    for_shared_rows(tile, step, [&](int row, bool exists) {
        Reals<T, 2> statistics = tile.in(step, 3).template read<2>(row, 0);
        Reals<T, 8> weighted, standard;
        auto read_group = [&](int col) {
            Reals<T, 8> weight = read_or<T>(tile, step, 2, row, col, 1);
            weighted = tile.in(step, 0).template read<8>(row, col);
            standard = tile.in(step, 1).template read<8>(row, col);
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                weighted[i] *= weight[i];
                standard[i] = standardized(standard[i], statistics[0], statistics[1]);
            }
        };
        E plain = 0, products = 0;
        for_own_groups(step, [&](int col) {
            read_group(col);
            if (col + 8 > step.in_cols)
                clear_from(weighted, step.in_cols - col), clear_from(standard, step.in_cols - col);
            UNROLLED_FOR (int i = 0; i < 8; i++) plain += weighted[i], products += weighted[i] * standard[i];
        });
        plain = sum_across_lanes(plain, step.shift) * (step.variant / E(step.in_cols));
        products = sum_across_lanes(products, step.shift) / E(step.in_cols);
        if (!exists) return;
        for_own_groups(step, [&](int col) {
            if (step.groups > 1 << step.shift) read_group(col);
            Reals<T, 8> result = read_or<T>(tile, step, SLOPE_ADDEND, row, col, 0);
            UNROLLED_FOR (int i = 0; i < 8; i++)
                result[i] += row_norm_slope(weighted[i], standard[i], statistics[1], plain, products);
            write_group(tile.out(step, 0), row, col, step.in_cols, result);
        });
    });
    if (tile.has_out(step, 1) || tile.has_out(step, 2)) sum_norm_gradients<T>(tile, step);
}
