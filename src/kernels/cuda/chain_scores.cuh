// Chain steps that look at a whole row: softmax, argmax and the losses. 8 to 256 lanes share a row, in pairs of
// columns.
#pragma once

#include "kernels/cuda/chain_tile.cuh"
#include "kernels/formulas/losses.h"
#include "kernels/formulas/sampling.h"

// Kahan's summation. In a long row, a lane would otherwise round thousands of like terms the same way.
template <class E> struct CarefulSum {
    E total = 0, lost = 0;
    DEVICE void add(E term) {
        E before = total;
        term -= lost;
        total += term;
        lost = total - before - term;
    }
};

// In a SHORT row each lane has one pair, which it reads once.
template <class T, bool SHORT, class Tile> struct RowLanes {
    using E = Real<T>;
    using Pair = Reals<T, 2>;
    const Tile &tile;
    const chain_step &step;
    int row; // lanes beyond the tile's last row repeat it, since a whole warp takes part in a shuffle
    bool exists;
    Pair pairs[2] = {SHORT ? pair(0, first_col()) : Pair{},
                     SHORT &&step.kind != OP_CROSS_ENTROPY ? pair(1, first_col()) : Pair{}};

    DEVICE int first_col() const { return (threadIdx.x & ((1 << step.shift) - 1)) * 2; }
    DEVICE bool leads() const { return exists && first_col() == 0; }
    DEVICE Pair pair(int input, int col) const { return tile.in(step, input).template read<2>(row, col); }

    // Combines a value over the row's lanes.
    template <class Value, class Combine> DEVICE Value across(Value own, Combine combine) const {
        __shared__ Value partial[BLOCK_THREADS / 32];
        own = across_lanes(own, step.shift, combine);
        if (SHORT || step.shift <= 5) return own;
        Tile::sync();
        if (lane_index() == 0) partial[tile.warp] = own;
        Tile::sync();
        int warps = 1 << (step.shift - 5), first = tile.warp & -warps;
        own = partial[first];
        for (int warp = 1; warp < warps; warp++) own = combine(own, partial[first + warp]);
        return own;
    }

    template <class Value> DEVICE Value sum_across(Value own) const {
        return across(own, [](Value a, Value b) { return a + b; });
    }
    DEVICE E largest_across(E own) const {
        return across(own, [](E a, E b) { return fmax(a, b); });
    }
    DEVICE int least_across(int own) const {
        return across(own, [](int a, int b) { return min(a, b); });
    }

    template <int OTHER, class Visit> DEVICE void for_pairs(int end, Visit visit) const {
        if constexpr (SHORT) {
            visit(first_col(), pairs[0], pairs[OTHER]);
        } else {
            int col = first_col(), apart = 2 << step.shift;
#pragma unroll 1
            for (; col + 3 * apart < end && Tile::ON_CHIP && sizeof(T) < 8 && !OTHER; col += 4 * apart) {
                Pair firsts[4], others[4];
                UNROLLED_FOR (int i = 0; i < 4; i++)
                    firsts[i] = pair(0, col + i * apart), others[i] = pair(OTHER, col + i * apart);
                UNROLLED_FOR (int i = 0; i < 4; i++) visit(col + i * apart, firsts[i], others[i]);
            }
#pragma unroll 1
            for (; col < end; col += apart) visit(col, pair(0, col), pair(OTHER, col));
        }
    }

    // Calls visit(col, is it in the row, in0's value, the value of input OTHER) for this lane's columns.
    template <int OTHER, class Visit> DEVICE void scan(Visit visit) const {
        for_pairs<OTHER>(step.in_cols, [&](int col, Pair a, Pair b) {
            UNROLLED_FOR (int i = 0; i < 2; i++) visit(col + i, col + i < step.in_cols, a[i], b[i]);
        });
    }

    template <int OTHER, class Term> DEVICE E sum(Term term) const {
        CarefulSum<E> own;
        scan<OTHER>([&](int, bool counts, E a, E b) { own.add(counts ? term(a, b) : 0); });
        return sum_across(own.total);
    }

    // Writes make(col, in0's value, the value of input OTHER) to the step's first output.
    template <int OTHER, class Make> DEVICE void produce(Make make) const {
        if (!exists || !tile.has_out(step, 0)) return;
        for_pairs<OTHER>(round_to(step.in_cols, Tile::PADDING), [&](int col, Pair a, Pair b) {
            Pair result = {{make(col, a[0], b[0]), make(col + 1, a[1], b[1])}};
            clear_from(result, step.in_cols - col);
            tile.out(step, 0).template write<2>(row, col, result);
        });
    }

    // Writes an output that has one column, in full precision.
    DEVICE void put(int output, E value) const {
        TileValue<T> to = tile.out(step, output);
        if (leads() && tile.has_out(step, output)) *reinterpret_cast<E *>(to.at + row * to.row_bytes) = value;
    }

    DEVICE E peak() const {
        E largest = -INFINITY;
        scan<0>([&](int, bool counts, E x, E) { largest = counts ? fmax(largest, x) : largest; });
        return largest_across(largest);
    }

    // The sum of the softmax's terms, and the first column that holds the peak.
    DEVICE E total(E peak, int &best) const {
        CarefulSum<E> own;
        best = step.in_cols - 1;
        scan<0>([&](int col, bool counts, E x, E) {
            own.add(counts ? softmax_term(x, peak) : 0);
            best = counts && x == peak ? min(best, col) : best;
        });
        if (!SHORT) return best = least_across(best), sum_across(own.total);
        E terms = own.total; // side by side, the two take the time of one
        for_lane_distances(step.shift, [&](int apart) {
            terms += __shfl_xor_sync(~0u, terms, apart);
            best = min(best, __shfl_xor_sync(~0u, best, apart));
        });
        return terms;
    }

    // Last of all, so that the arithmetic before it has no branch.
    DEVICE void report(E loss, bool has_bad_label = false, int32_t label = 0) const {
        if (isfinite(loss) || !tile.has_out(step, 1) || !leads()) return;
        if (has_bad_label)
            report_label(tile.args.run, step.index, label);
        else
            raise_alarm(tile.args.run, ALARM_NOT_FINITE);
    }

    // Records the row's loss, and returns the factor of its gradient.
    DEVICE E settle_loss(E loss) const {
        put(1, loss);

        E scale = scalar_of<E>(step.scalar, 0);
        if (tile.has_in(step, 3)) scale = SHORT ? scale / pair(3, 0)[0] : share_of_total(scale, pair(3, 0)[0]);
        return gradient_scale(loss, tile.has_in(step, 2) ? scale * pair(2, 0)[0] : scale);
    }

    DEVICE void cross_entropy_row() const {
        int32_t label = tile.in(step, 1).integer(row), best;
        bool valid = uint32_t(label) < uint32_t(step.in_cols);
        E scored = tile.in(step, 0).template read<1>(row, valid ? label : 0)[0], largest = peak(),
          terms = total(largest, best);
        bool counts = !step.variant || label != int32_t(scalar_of<E>(step.scalar, 1));
        E loss = counts ? cross_entropy_value(scored, largest, terms) + (valid ? 0 : E(NAN)) : 0,
          scale = settle_loss(loss), share = 1 / terms;
        put(2, counts && best == label && !isnan(loss));
        produce<0>([&](int col, E x, E) {
            return counts ? scale * cross_entropy_slope(softmax_term(x, largest) * share, col == label) : 0;
        });
        report(loss, !valid, label);
    }

    // Without a target, the step names its prediction twice.
    DEVICE void point_loss_row() const {
        auto kind = !SHORT ? point_loss(step.variant) : step.variant ? LOSS_SQUARED_ERROR : LOSS_IDENTITY;
        E delta = scalar_of<E>(step.scalar, 1);
        E share = E(1) / step.in_cols,
          loss = share * sum<1>([&](E x, E y) { return point_loss_value(kind, x, y, delta); });
        E scale = settle_loss(loss) * share;
        produce<1>([&](int, E x, E y) { return scale * point_loss_slope(kind, x, y, delta); });
        report(loss);
    }

    DEVICE void softmax_slope_row() const {
        E dot = sum<1>([](E gradient, E probability) { return gradient * probability; });
        produce<1>([&](int, E gradient, E probability) { return softmax_slope(gradient, probability, dot); });
    }

    DEVICE void sample_row() const {
        rank_search search = rank_search_for(step.index, step.in_cols);
        while (search.bit) { // the block's rows are all the one that there is, so its lanes agree
            int above = 0;
            scan<0>([&](int, bool counts, E x, E) {
                above += counts && score_rank(float(x)) >= (search.least | search.bit);
            });
            narrow_search(&search, step.index, sum_across(above));
        }
        E own = -INFINITY;
        int best = 0;
        scan<0>([&](int col, bool counts, E x, E) {
            if (!counts || score_rank(float(x)) < search.least) return;
            E noisy = noisy_score(x, scalar_of<E>(step.scalar, 0), &tile.clock, col);
            if (noisy > own) own = noisy, best = col;
        });
        E largest = largest_across(own);
        best = least_across(own == largest ? best : INT32_MAX);
        if (leads()) tile.out(step, 0).integer(row) = best;
    }

    DEVICE void run() const {
        if (step.kind == OP_CROSS_ENTROPY) return cross_entropy_row();
        if (SHORT || step.kind == OP_POINT_LOSS) return point_loss_row();
        if (step.kind == OP_SOFTMAX_SLOPE) return softmax_slope_row();
        if (step.kind == OP_SAMPLE) return sample_row();
        int best;
        E largest = peak(), terms = total(largest, best);
        if (step.kind == OP_SOFTMAX)
            produce<0>([&](int, E x, E) { return softmax_term(x, largest) / terms; });
        else if (leads())
            tile.out(step, 0).integer(row) = best;
    }
};

// Where warps share a row, all of them take part, for the sake of the barriers.
template <class T, bool SHORT, class Tile, class Visit>
DEVICE void for_row_lanes(const Tile &tile, const chain_step &step, Visit visit) {
#pragma unroll 1
    for (int first = SHORT || step.shift <= 5 ? tile.warp * 32 >> step.shift : 0; first < tile.rows;
         first += Tile::THREADS >> step.shift) {
        int row = first + ((SHORT || step.shift <= 5 ? lane_index() : threadIdx.x) >> step.shift);
        visit(RowLanes<T, SHORT, Tile>{tile, step, min(row, tile.rows - 1), row < tile.rows});
    }
}

template <class T, bool SHORT, class Tile> DEVICE void score_step(const Tile &tile, const chain_step &step) {
    for_row_lanes<T, SHORT>(
        tile, step, [](const auto &lanes) __attribute__((always_inline)) { lanes.run(); });
}
