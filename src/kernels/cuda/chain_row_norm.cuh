// Layer norm and RMS norm as chain steps. 8 to 32 lanes share a row, in groups of eight columns.
#pragma once

#include "kernels/cuda/chain_tile.cuh"
#include "kernels/formulas/row_norm.h"

// Calls visit(row, whether it exists). Lanes beyond the last row repeat it, since a whole warp takes part in a shuffle.
template <class Tile, class Visit> DEVICE void for_shared_rows(const Tile &tile, const chain_step &step, Visit visit) {
#pragma unroll 1
    for (int first = tile.warp * 32 >> step.shift; first < tile.rows; first += Tile::THREADS >> step.shift) {
        int row = first + (lane_index() >> step.shift);
        visit(min(row, tile.rows - 1), row < tile.rows);
    }
}

template <class Visit> DEVICE void for_own_groups(const chain_step &step, Visit visit) {
#pragma unroll 1
    for (int group = threadIdx.x & ((1 << step.shift) - 1); group < step.groups; group += 1 << step.shift)
        visit(group * 8);
}

template <class E> DEVICE void sum_both_across_lanes(E &a, E &b, int shift) {
    for_lane_distances(shift, [&](int apart) {
        a += __shfl_xor_sync(~0u, a, apart);
        b += __shfl_xor_sync(~0u, b, apart);
    });
}

// One row of an operand. In a USUAL step the activations are narrow, the rows are whole groups, and there is a weight.
template <class T, bool USUAL> struct NormRow {
    char *at;
    bool is_narrow;

    DEVICE NormRow(const TileValue<T> &value, int row)
        : at(value.at + row * value.row_bytes), is_narrow(USUAL || value.is_narrow) {}
    DEVICE Reals<T, 8> read(int col) const { return read_row<T, 8>(at, is_narrow, col); }

    DEVICE void write(int col, int cols, Reals<T, 8> values) const {
        if (!USUAL && col + 8 > cols) clear_from(values, cols - col);
        write_row<T, 8>(at, is_narrow, col, values);
    }
};

template <class T> DEVICE Reals<T, 8> parameter_or(bool exists, const char *parameter, int col, Real<T> otherwise) {
    if (exists) return read_row<T, 8>(parameter, false, col);
    Reals<T, 8> values;
    UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = otherwise;
    return values;
}

template <class T, class Tile> DEVICE bool is_usual_norm(const Tile &tile, const chain_step &step, int activations) {
    return step.in_cols % 16 == 0 && tile.has_in(step, 2) &&
           (sizeof(T) > 2 || !(step.present & ~step.narrow & (activations | 1 << ROW_OP_INPUTS)));
}

template <class T, bool USUAL = false, class Tile> DEVICE void row_norm_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    const char *weights = tile.in(step, 2).at, *biases = tile.in(step, 3).at;
    bool has_weight = USUAL || tile.has_in(step, 2), has_bias = tile.has_in(step, 3);
    int cols = step.in_cols;
    for_shared_rows(tile, step, [&](int row, bool exists) {
        NormRow<T, USUAL> in(tile.in(step, 0), row), out(tile.out(step, 0), row);
        E pivot = step.variant ? read_row<T, 1>(in.at, in.is_narrow, 0)[0] : 0, sum = 0, squares = 0, mean, inverse;
        for_own_groups(step, [&](int col) {
            Reals<T, 8> x = in.read(col);
            UNROLLED_FOR (int i = 0; i < 8; i++) x[i] -= pivot;
            if (!USUAL && col + 8 > cols) clear_from(x, cols - col);
            UNROLLED_FOR (int i = 0; i < 8; i++) sum += x[i], squares += x[i] * x[i];
        });
        sum_both_across_lanes(sum, squares, step.shift);
        row_statistics(step.variant, E(cols), pivot, sum, squares, scalar_of<E>(step.scalar, 0), &mean, &inverse);
        if (!exists) return;
        for_own_groups(step, [&](int col) {
            Reals<T, 8> x = in.read(col), weight = parameter_or<T>(has_weight, weights, col, 1),
                        bias = parameter_or<T>(has_bias, biases, col, 0);
            UNROLLED_FOR (int i = 0; i < 8; i++) x[i] = standardized(x[i], mean, inverse) * weight[i] + bias[i];
            out.write(col, cols, x);
        });
        if (TileValue<T> to = tile.out(step, 1); !(threadIdx.x & ((1 << step.shift) - 1)))
            store(to.at + row * to.row_bytes, Reals<T, 2>{{mean, inverse}});
    });
}

// The block's part of the parameters' gradients. The last threads take two columns each.
template <class T, bool USUAL, class Tile> DEVICE void sum_norm_gradients(const Tile &tile, const chain_step &step) {
    TileValue<T> gradients = tile.in(step, 0), xs = tile.in(step, 1), statistics = tile.in(step, 3);
    if (USUAL) gradients.is_narrow = xs.is_narrow = true;
#pragma unroll 1
    for (int col = tile.own_row() * 2; col < step.in_cols; col += Tile::THREADS * 2) {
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

template <class T, bool USUAL = false, class Tile>
DEVICE void row_norm_slope_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    const char *weights = tile.in(step, 2).at;
    bool has_weight = USUAL || tile.has_in(step, 2), has_addend = tile.has_in(step, SLOPE_ADDEND);
    int cols = step.in_cols;
    for_shared_rows(tile, step, [&](int row, bool exists) {
        NormRow<T, USUAL> gradients(tile.in(step, 0), row), xs(tile.in(step, 1), row),
            addends(tile.in(step, SLOPE_ADDEND), row), out(tile.out(step, 0), row);
        Reals<T, 2> statistics = load<E, 2>(NormRow<T, false>(tile.in(step, 3), row).at);
        Reals<T, 8> weighted, standard;
        auto read_group = [&](int col) {
            Reals<T, 8> weight = parameter_or<T>(has_weight, weights, col, 1);
            weighted = gradients.read(col);
            standard = xs.read(col);
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                weighted[i] *= weight[i];
                standard[i] = standardized(standard[i], statistics[0], statistics[1]);
            }
        };
        E plain = 0, products = 0;
        for_own_groups(step, [&](int col) {
            read_group(col);
            if (!USUAL && col + 8 > cols) clear_from(weighted, cols - col), clear_from(standard, cols - col);
            UNROLLED_FOR (int i = 0; i < 8; i++) plain += weighted[i], products += weighted[i] * standard[i];
        });
        sum_both_across_lanes(plain, products, step.shift);
        plain *= step.variant / E(cols);
        products /= E(cols);
        if (!exists) return;
        for_own_groups(step, [&](int col) {
            if (step.groups > 1 << step.shift) read_group(col);
            Reals<T, 8> result = has_addend ? addends.read(col) : Reals<T, 8>{};
            UNROLLED_FOR (int i = 0; i < 8; i++)
                result[i] += row_norm_slope(weighted[i], standard[i], statistics[1], plain, products);
            out.write(col, cols, result);
        });
    });
    if (tile.has_out(step, 1) || tile.has_out(step, 2)) sum_norm_gradients<T, USUAL>(tile, step);
}
