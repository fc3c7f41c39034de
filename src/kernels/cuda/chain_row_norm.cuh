// Layer norm and RMS norm as chain steps. 8 to 32 lanes share a row, in groups of eight columns.
#pragma once

#include "kernels/cuda/chain_tile.cuh"
#include "kernels/formulas/row_norm.h"

// How a block's threads share the rows. In a SHORT_NORM each has one group, and there is no loop.
template <bool SHORT, class Tile> struct NormLanes {
    const Tile &tile;
    const chain_step &step;
    int shift = SHORT ? 4 : step.shift, first_group = threadIdx.x & ((1 << shift) - 1);

    // Calls visit(row, whether it exists). Lanes beyond the last row repeat it, since a whole warp takes part in a
    // shuffle.
    template <class Visit> DEVICE void for_rows(Visit visit) const {
#pragma unroll 1
        for (int first = tile.warp * 32 >> shift; SHORT || first < tile.rows; first += Tile::THREADS >> shift) {
            int row = first + (lane_index() >> shift);
            visit(min(row, tile.rows - 1), row < tile.rows);
            if (SHORT) break;
        }
    }

    // Calls visit(the column to read, how many of its group count). Lanes without a group repeat the first.
    template <class Visit> DEVICE void for_groups(Visit visit) const {
#pragma unroll 1
        for (int group = first_group; SHORT || group < step.groups; group += 1 << shift) {
            visit(group < step.groups ? group * 8 : 0, step.in_cols - group * 8);
            if (SHORT) break;
        }
    }

    DEVICE bool has_a_group() const { return !SHORT || first_group < step.groups; }

    template <class E> DEVICE void sum_both(E &a, E &b) const {
        for_lane_distances(shift, [&](int apart) {
            a += __shfl_xor_sync(~0u, a, apart);
            b += __shfl_xor_sync(~0u, b, apart);
        });
    }
};

template <class T, bool SHORT> DEVICE TileValue<T> activation(TileValue<T> value) {
    value.is_narrow |= SHORT;
    return value;
}

template <class T> DEVICE Reals<T, 8> parameter_or(bool exists, const char *parameter, int col, Real<T> otherwise) {
    if (exists) return read_row<T, 8>(parameter, false, col);
    Reals<T, 8> values;
    UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = otherwise;
    return values;
}

template <class T, bool SHORT = false, class Tile> DEVICE void row_norm_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    const NormLanes<SHORT, Tile> lanes{tile, step};
    const char *weights = tile.in(step, 2).at, *biases = tile.in(step, 3).at;
    bool has_weight = SHORT || tile.has_in(step, 2), has_bias = tile.has_in(step, 3);
    TileValue<T> in = activation<T, SHORT>(tile.in(step, 0)), out = activation<T, SHORT>(tile.out(step, 0)),
                 statistics = tile.out(step, 1);
    lanes.for_rows([&](int row, bool exists) {
        E pivot = step.variant ? in.template read<1>(row, 0)[0] : 0, sum = 0, squares = 0, mean, inverse;
        lanes.for_groups([&](int col, int count) {
            Reals<T, 8> x = in.template read<8>(row, col);
            UNROLLED_FOR (int i = 0; i < 8; i++) x[i] -= pivot;
            clear_from(x, count);
            UNROLLED_FOR (int i = 0; i < 8; i++) sum += x[i], squares += x[i] * x[i];
        });
        lanes.sum_both(sum, squares);
        row_statistics(step.variant, E(step.in_cols), pivot, sum, squares, scalar_of<E>(step.scalar, 0), &mean,
                       &inverse);
        lanes.for_groups([&](int col, int count) {
            Reals<T, 8> x = in.template read<8>(row, col), weight = parameter_or<T>(has_weight, weights, col, 1),
                        bias = parameter_or<T>(has_bias, biases, col, 0);
            UNROLLED_FOR (int i = 0; i < 8; i++) x[i] = standardized(x[i], mean, inverse) * weight[i] + bias[i];
            clear_from(x, count);
            if (exists && lanes.has_a_group()) out.template write<8>(row, col, x);
        });
        if (exists && !lanes.first_group)
            store(statistics.at + row * statistics.row_bytes, Reals<T, 2>{{mean, inverse}});
    });
}

// The block's part of the parameters' gradients. Four lanes share a pair of columns.
template <class T, bool SHORT, class Tile> DEVICE void sum_norm_gradients(const Tile &tile, const chain_step &step) {
    TileValue<T> gradients = activation<T, SHORT>(tile.in(step, 0)), xs = activation<T, SHORT>(tile.in(step, 1)),
                 statistics = tile.in(step, 3);
    int share = lane_index() / 8;
#pragma unroll 1
    for (int first = tile.warp * 16; SHORT || first < step.in_cols; first += Tile::THREADS / 2) {
        int col = first + lane_index() % 8 * 2;
        bool exists = col < step.in_cols;
        Reals<T, 2> sums[2] = {};
#pragma unroll 4
        for (int index = 0; index < (SHORT ? 4 : (tile.rows + 3) / 4); index++) {
            int row = min(index * 4 + share, tile.rows - 1);
            Reals<T, 2> gradient = gradients.template read<2>(row, exists ? col : 0),
                        x = xs.template read<2>(row, exists ? col : 0),
                        own = load<Real<T>, 2>(statistics.at + row * statistics.row_bytes);
            UNROLLED_FOR (int i = 0; i < 2; i++) {
                sums[0][i] += row == index * 4 + share ? gradient[i] : 0;
                sums[1][i] += row == index * 4 + share ? gradient[i] * standardized(x[i], own[0], own[1]) : 0;
            }
        }
        UNROLLED_FOR (int i = 0; i < 8; i++)
            sums[i % 2][i / 2 % 2] += __shfl_xor_sync(~0u, sums[i % 2][i / 2 % 2], 8 << i / 4);
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            place parts = tile.whole(step, ROW_OP_INPUTS + 1 + i);
            if (exists && !share && tile.has_out(step, 1 + i))
                write_row<T, 2>(parts.data + int64_t(blockIdx.x) * parts.row_bytes, false, col, sums[i]);
        }
        if (SHORT) break;
    }
}

template <class T, bool SHORT = false, class Tile>
DEVICE void row_norm_slope_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    const NormLanes<SHORT, Tile> lanes{tile, step};
    const char *weights = tile.in(step, 2).at;
    bool has_weight = SHORT || tile.has_in(step, 2), has_addend = tile.has_in(step, SLOPE_ADDEND);
    TileValue<T> gradients = activation<T, SHORT>(tile.in(step, 0)), xs = activation<T, SHORT>(tile.in(step, 1)),
                 addends = activation<T, SHORT>(tile.in(step, SLOPE_ADDEND)),
                 out = activation<T, SHORT>(tile.out(step, 0)), all_statistics = tile.in(step, 3);
    sum_norm_gradients<T, SHORT>(tile, step); // first, so that its stores are done by the next step's fence
    lanes.for_rows([&](int row, bool exists) {
        Reals<T, 2> statistics = load<E, 2>(all_statistics.at + row * all_statistics.row_bytes);
        Reals<T, 8> weighted, standard;
        auto read_group = [&](int col, int count) {
            Reals<T, 8> weight = parameter_or<T>(has_weight, weights, col, 1);
            weighted = gradients.template read<8>(row, col);
            standard = xs.template read<8>(row, col);
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                weighted[i] *= weight[i];
                standard[i] = standardized(standard[i], statistics[0], statistics[1]);
            }
            clear_from(weighted, count), clear_from(standard, count);
        };
        E plain = 0, products = 0;
        lanes.for_groups([&](int col, int count) {
            read_group(col, count);
            UNROLLED_FOR (int i = 0; i < 8; i++) plain += weighted[i], products += weighted[i] * standard[i];
        });
        lanes.sum_both(plain, products);
        plain *= step.variant / E(step.in_cols);
        products /= E(step.in_cols);
        lanes.for_groups([&](int col, int count) {
            if (!SHORT) read_group(col, count);
            Reals<T, 8> result = has_addend ? addends.template read<8>(row, col) : Reals<T, 8>{};
            UNROLLED_FOR (int i = 0; i < 8; i++)
                result[i] += row_norm_slope(weighted[i], standard[i], statistics[1], plain, products);
            clear_from(result, count);
            if (exists && lanes.has_a_group()) out.template write<8>(row, col, result);
        });
    });
}
