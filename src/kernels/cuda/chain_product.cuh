// A chain's product, with its bias and function. Each warp takes tiles of 16 by 16. A lone warp pays about 30 cycles
// for a branch, so the usual forms of the step are compiled with all their choices made.
#pragma once

#include "kernels/cuda/chain_tile.cuh"
#include "kernels/cuda/warp_product.cuh"

template <class T, bool B_TRANSPOSED, int STRETCH = 64>
DEVICE void multiply(WarpProduct<T> &product, const TileValue<T> &a, const TileValue<T> &b, int row, int col,
                     int inner) {
    SharedOperand<T, false> left{a.at + row * a.row_bytes, a.row_bytes};
    SharedOperand<T, B_TRANSPOSED> right{b.at, b.row_bytes};
    right.at = right.address(col, 0);
    if constexpr (HAS_TENSOR_CORES && sizeof(T) == 2) {
        // Two steps' fragments are always on their way.
        Fragment ahead[2][2];
        auto load_step = [&](int i, int k) {
            ahead[i][0] = load_fragment<0>(left, 0, k);
            ahead[i][1] = load_fragment<1>(right, 0, k);
        };
        auto add_step = [&](int i) {
            UNROLLED_FOR (int half = 0; half < 2; half++)
                mma<T>(&product.sums[0][0][4 * half], ahead[i][0], ahead[i][1], half);
        };
        load_step(0, 0);
        if (inner > 16) load_step(1, 16);
        int k = 32;
#pragma unroll 1
        for (; k + 16 < inner; k += 32)
            UNROLLED_FOR (int i = 0; i < 2; i++) {
                add_step(i);
                load_step(i, k + 16 * i);
            }
        add_step(0);
        if (k < inner) load_step(0, k);
        if (inner > 16) add_step(1);
        if (k < inner) add_step(0);
    } else {
        int k = 0;
#pragma unroll 1
        for (; k + STRETCH - 16 < inner; k += STRETCH)
            UNROLLED_FOR (int ahead = 0; ahead < STRETCH; ahead += 16) product.add(left, right, k + ahead);
#pragma unroll 1
        for (; k < inner; k += 16) product.add(left, right, k);
    }
}

// A lane's eight values of a tile.
template <class T> struct TileLane {
    using Lane = WarpProduct<T>;
    int row, col;

    template <class E> DEVICE char *address(const TileValue<T> &value, int i) const {
        return value.at + (row + Lane::row_of(i)) * value.row_bytes + (col + Lane::col_of(i)) * int(sizeof(E));
    }

    template <class E> DEVICE Reals<T, 8> gather(const TileValue<T> &from) const {
        Reals<T, 8> values;
        UNROLLED_FOR (int i = 0; i < 8; i += 2) {
            auto pair = convert<Real<T>>(load<E, 2>(address<E>(from, i)));
            values[i] = pair[0];
            values[i + 1] = pair[1];
        }
        return values;
    }

    template <class E> DEVICE void scatter(const TileValue<T> &to, Reals<T, 8> values, int cols) const {
        UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = col + Lane::col_of(i) < cols ? values[i] : 0;
        UNROLLED_FOR (int i = 0; i < 8; i += 2)
            store(address<E>(to, i), convert<E>(Reals<T, 2>{{values[i], values[i + 1]}}));
    }

    DEVICE Reals<T, 8> bias(char *biases) const { return gather<Real<T>>({biases, 0}); }

    DEVICE Reals<T, 8> gather_any(const TileValue<T> &from) const {
        return from.is_narrow ? gather<T>(from) : gather<Real<T>>(from);
    }

    DEVICE void scatter_any(const TileValue<T> &to, const Reals<T, 8> &values, int cols) const {
        if (to.is_narrow)
            scatter<T>(to, values, cols);
        else
            scatter<Real<T>>(to, values, cols);
    }
};

template <class T, step_form FORM, class Tile> DEVICE void product_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
#pragma unroll 1
    for (int index = tile.warp; index < step.groups; index += Tile::THREADS / 32) {
        TileLane<T> lane{(index & ((1 << step.shift) - 1)) * 16, (index >> step.shift) * 16};
        WarpProduct<T> product;
        Reals<T, 8> other = {}, &sums = product.sums[0][0];
        TileValue<T> a = tile.in(step, 0), b = tile.in(step, 1), out = tile.out(step, 0);
        if (FORM != PRODUCT_RELU_SLOPE && tile.has_in(step, 2)) sums = lane.bias(tile.slot_address(step.operands[2]));
        if (FORM == PRODUCT_RELU_SLOPE) other = lane.template gather<T>(tile.in(step, 3));
        multiply<T, FORM == PRODUCT_RELU_SLOPE>(product, a, b, lane.row, lane.col, step.in_cols);
        if (FORM == PRODUCT_LAST)
            lane.template scatter<E>(out, sums, step.out_cols);
        else
            lane.template scatter<T>(
                out, apply_each < FORM == PRODUCT_RELU ? FN_RELU : FN_RELU_SLOPE > (sums, other, E(0), E(0)),
                step.out_cols);
    }
}

// A warp's tile of a product of any form. Whatever it needs from other slots is on its way while it multiplies.
template <class T, class Tile, class Lane = TileLane<T>> struct ProductTile {
    using E = Real<T>;
    const Tile &tile;
    const chain_step &step;
    Lane lane;
    WarpProduct<T> product;
    Reals<T, 8> other = {};

    DEVICE void begin() {
        if (tile.has_in(step, 2)) product.sums[0][0] = lane.bias(tile.slot_address(step.operands[2]));
        if (tile.has_in(step, 3)) other = lane.gather_any(tile.in(step, 3));
    }

    DEVICE void finish() const {
        Reals<T, 8> sums = product.sums[0][0];
        if (tile.has_out(step, 1)) lane.scatter_any(tile.out(step, 1), sums, step.out_cols);
        if (step.variant == FN_GELU_TANH)
            sums = apply_each<FN_GELU_TANH>(sums, other, E(0), E(0));
        else if (step.variant == FN_GELU_TANH_SLOPE)
            sums = apply_each<FN_GELU_TANH_SLOPE>(sums, other, E(0), E(0));
        else if (step.variant == FN_TANH_SLOPE)
            sums = apply_each<FN_TANH_SLOPE>(sums, other, E(0), E(0));
        else
            sums = apply(step.variant, sums, other, step.scalar);
        lane.scatter_any(tile.out(step, 0), sums, step.out_cols);
    }
};

template <class T, class Tile> DEVICE void any_product_step(const Tile &tile, const chain_step &step) {
#pragma unroll 1
    for (int index = (tile.warp - step.first_warp) % (Tile::THREADS / 32); index < step.groups;
         index += Tile::THREADS / 32) {
        ProductTile<T, Tile> own{tile, step, {(index & ((1 << step.shift) - 1)) * 16, (index >> step.shift) * 16}};
        TileValue<T> a = tile.in(step, 0), b = tile.in(step, 1);
        own.begin();
        if (step.transposed)
            multiply<T, false, 32>(own.product, a, b, own.lane.row, own.lane.col, step.in_cols);
        else
            multiply<T, true, 32>(own.product, a, b, own.lane.row, own.lane.col, step.in_cols);
        own.finish();
    }
}
