// Chain steps along an axis, transposes, picks, octaves and products of two nodes. Where the first operand has no
// width to tell, `in_cols` is the second's.
#pragma once

#include "kernels/cuda/chain_scores.cuh"
#include "kernels/formulas/axes.h"

template <class Form> DEVICE Form form_in(const chain_step &step) {
    static_assert(sizeof(Form) == sizeof step.scalar, "a form takes the scalars' place");
    Form form;
    memcpy(&form, &step.scalar, sizeof form);
    return form;
}

// The lanes of a row also write the zeros that pad its one column.
template <class T, class Tile> DEVICE void reduce_columns_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    auto kind = along_kind(step.variant);
    for_row_lanes<T, false>(tile, step, [&](const auto &lanes) {
        E own = kind == ALONG_MAX ? E(-INFINITY) : E(0);
        lanes.template scan<0>([&](int, bool counts, E x, E) { own = counts ? combine_along(kind, own, x) : own; });
        own = lanes.across(own, [&](E a, E b) { return combine_along(kind, a, b); });
        if (lanes.exists && lanes.first_col() < Tile::PADDING)
            tile.out(step, 0).template write<2>(lanes.row, lanes.first_col(), {{lanes.leads() ? own : E(0), 0}});
    });
}

template <class T, class Tile>
DEVICE Reals<T, 8> along_rows(const Tile &tile, const chain_step &step, int row, int col) {
    auto kind = along_kind(step.variant);
    auto axis = form_in<axis_form>(step);
    int first = source_row_along(kind, axis, tile.first_row + row);
    if (first < 0) return {};
    Reals<T, 8> x = read<T, 8>(tile.whole(step, 1), first, col);
#pragma unroll 1
    for (int place = 1; kind >= ALONG_SUM && place < axis.from; place++) {
        Reals<T, 8> next = read<T, 8>(tile.whole(step, 1), first + place * axis.inner, col);
        UNROLLED_FOR (int i = 0; i < 8; i++) x[i] = combine_along(kind, x[i], next[i]);
    }
    return x;
}

template <class T, class Tile>
DEVICE Reals<T, 8> matmul_group(const Tile &tile, const chain_step &step, int row, int col) {
    Reals<T, 8> sums = {};
    int first = (tile.first_row + row) / step.index * step.in_cols;
#pragma unroll 2
    for (int k = 0; k < step.in_cols; k++) {
        Real<T> factor = tile.in(step, 0).template read<1>(row, k)[0];
        Reals<T, 8> terms = read<T, 8>(tile.whole(step, 1), first + k, col);
        UNROLLED_FOR (int i = 0; i < 8; i++) sums[i] += factor * terms[i];
    }
    return sums;
}

template <class T, class Tile>
DEVICE Real<T> general_value(const Tile &tile, const chain_step &step, int row, int col) {
    using E = Real<T>;
    auto operand = [&](int input, int at) { return tile.in(step, input).template read<1>(row, at)[0]; };
    if (step.kind == OP_TRANSPOSE) {
        uint32_t element = swapped_element(form_in<swap_form>(step), (tile.first_row + row) * step.out_cols + col);
        return read<T, 1>(tile.whole(step, 1), element / step.in_cols, element % step.in_cols)[0];
    }
    if (step.kind == OP_PICK) {
        int32_t label = tile.in(step, 0).integer(row);
        if (step.transposed) return col == label ? operand(1, 0) : 0;
        if (uint32_t(label) < uint32_t(step.in_cols)) return operand(1, label);
        if (step.variant) report_label(tile.args.run, step.index, label);
        return step.variant ? E(NAN) : 0;
    }
    if (!step.transposed) {
        int input = quotient(col, step.index);
        return octave_angle(operand(0, input), col - input * step.index, scalar_of<E>(step.scalar, 0));
    }
    E sum = 0;
#pragma unroll 1
    for (int i = 0; i < step.index; i++) sum += octave_term(operand(0, col * step.index + i), i);
    return sum;
}

// A thread takes only a pair of values where each is found by itself.
template <class T, class Tile, class Find>
DEVICE void produce_pairs(const Tile &tile, const chain_step &step, Find find) {
    tile.template produce<2>(step, [&](int row, int col) {
        return Reals<T, 2>{{find(row, col), find(row, min(col + 1, step.out_cols - 1))}};
    });
}

template <class T, class Tile> DEVICE void along_columns_step(const Tile &tile, const chain_step &step) {
    if (step.variant >= ALONG_SUM) return reduce_columns_step<T>(tile, step);
    TileValue<T> in = tile.in(step, 0);
    produce_pairs<T>(tile, step, [&](int row, int col) {
        int place = source_place(along_kind(step.variant), form_in<axis_form>(step), col);
        return uint32_t(place) < uint32_t(step.in_cols) ? in.template read<1>(row, place)[0] : 0;
    });
}

template <class T, class Tile> DEVICE void columns_step(const Tile &tile, const chain_step &step) {
    TileValue<T> a = tile.in(step, 0), b = tile.in(step, 1);
    produce_pairs<T>(tile, step, [&](int row, int col) {
        int from = step.index + col;
        return (from < step.in_cols ? a : b).template read<1>(row, from < step.in_cols ? from : from - step.in_cols)[0];
    });
}

template <class T, class Tile> DEVICE void general_step(const Tile &tile, const chain_step &step) {
    if (step.kind != OP_ALONG_ROWS && step.kind != OP_MATMUL)
        return produce_pairs<T>(tile, step, [&](int row, int col) { return general_value<T>(tile, step, row, col); });
    tile.produce(step, [&](int row, int col) {
        return step.kind == OP_MATMUL ? matmul_group<T>(tile, step, row, col) : along_rows<T>(tile, step, row, col);
    });
}
