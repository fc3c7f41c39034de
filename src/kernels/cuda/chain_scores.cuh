// Chain steps that look at a whole row: softmax, argmax and the losses. Up to 32 lanes share a row, in pairs of
// columns.
#pragma once

#include "kernels/cuda/chain_tile.cuh"
#include "kernels/formulas/losses.h"

template <class T> struct RowLanes {
    using E = Real<T>;
    using Pair = Reals<T, 2>;
    const Tile &tile;
    const chain_step &step;
    int row; // lanes beyond the tile's last row repeat it, since a whole warp takes part in a shuffle
    bool exists;

    DEVICE int lane() const { return threadIdx.x & ((1 << step.lane_shift) - 1); }
    DEVICE bool leads() const { return exists && lane() == 0; }
    DEVICE E sum(E value) const { return sum_across_lanes(value, step.lane_shift); }

    // Calls visit(col, a's value, b's value) for this lane's columns.
    template <class Visit> DEVICE void scan(const place &a, const place *b, Visit visit) const {
        for (int col = lane() * 2; col < step.in_cols; col += 2 << step.lane_shift) {
            Pair first = read<T, 2>(a, row, col), second = b ? read<T, 2>(*b, row, col) : first;
            visit(col, first[0], second[0]);
            if (col + 1 < step.in_cols) visit(col + 1, first[1], second[1]);
        }
    }

    // Writes make(col, a's value, b's value) to the step's first output.
    template <class Make> DEVICE void produce(const place &a, const place *b, Make make) const {
        if (!exists || !step.out[0]) return;
        place to = tile.out(step, 0);
        for (int col = lane() * 2; col < round_to(step.in_cols, 16); col += 2 << step.lane_shift) {
            Pair result = {};
            if (col < step.in_cols) {
                Pair first = read<T, 2>(a, row, col), second = b ? read<T, 2>(*b, row, col) : first;
                result = {{make(col, first[0], second[0]), make(col + 1, first[1], second[1])}};
            }
            write<T, 2>(tile.run(), to, row, col, step.in_cols, result);
        }
    }

    // Writes an output that has one column.
    DEVICE void put(int output, E value) const {
        if (!exists || !step.out[output]) return;
        place to = tile.out(step, output);
        for (int col = lane() * 2; col < 16; col += 2 << step.lane_shift)
            write<T, 2>(tile.run(), to, row, col, 1, Pair{{value, 0}});
    }

    DEVICE E peak(const place &in) const {
        E largest = -INFINITY;
        scan(in, nullptr, [&](int, E x, E) { largest = fmax(largest, x); });
        return across_lanes(largest, step.lane_shift, [](E a, E b) { return fmax(a, b); });
    }

    // The sum of the softmax's terms, and the first column that holds the peak.
    DEVICE E total(const place &in, E peak, int &best) const {
        E terms = 0;
        best = step.in_cols - 1;
        scan(in, nullptr, [&](int col, E x, E) {
            terms += softmax_term(x, peak);
            if (x == peak) best = min(best, col);
        });
        for (int apart = 1 << step.lane_shift >> 1; apart; apart >>= 1) {
            terms += __shfl_xor_sync(~0u, terms, apart);
            best = min(best, __shfl_xor_sync(~0u, best, apart));
        }
        return terms;
    }

    // Records the row's loss, and returns the factor of its gradient.
    DEVICE E settle_loss(E loss) const {
        put(1, loss);
        if (step.out[1] && leads() && !isfinite(loss)) raise_alarm(tile.run(), ALARM_NOT_FINITE);
        E scale = scalar_of<E>(step.scalar, 0);
        return gradient_scale(loss, step.in[2] ? scale * read<T, 1>(tile.in(step, 2), row, 0)[0] : scale);
    }

    DEVICE void cross_entropy(const place &in, E peak, E total, int best) const {
        int32_t label = read_integer(tile.in(step, 1), row);
        bool valid = label >= 0 && label < step.in_cols;
        if (!valid && step.out[1] && leads()) {
            raise_to(&tile.run().state->bad_label, label_report(step.index, label));
            raise_alarm(tile.run(), ALARM_BAD_LABEL);
        }
        E loss = valid ? cross_entropy_value(read<T, 1>(in, row, label)[0], peak, total) : E(NAN);
        E scale = settle_loss(loss), share = 1 / total;
        produce(in, nullptr, [&](int col, E x, E) {
            return scale * cross_entropy_slope(softmax_term(x, peak) * share, col == label);
        });
        put(2, best == label && !isnan(loss));
    }

    DEVICE void point_loss_row(const place &in) const {
        place target = tile.in(step, step.in[1] ? 1 : 0);
        auto kind = point_loss(step.variant);
        E terms = 0, share = E(1) / step.in_cols;
        scan(in, &target, [&](int, E x, E y) { terms += point_loss_value(kind, x, y); });
        E scale = settle_loss(sum(terms) * share) * share;
        produce(in, &target, [&](int, E x, E y) { return scale * point_loss_slope(kind, x, y); });
    }

    DEVICE void softmax_slope_row(const place &gradient) const {
        place probabilities = tile.in(step, 1);
        E dot = 0;
        scan(gradient, &probabilities, [&](int, E g, E p) { dot += g * p; });
        dot = sum(dot);
        produce(gradient, &probabilities, [&](int, E g, E p) { return softmax_slope(g, p, dot); });
    }

    DEVICE void run() const {
        place in = tile.in(step, 0);
        if (step.kind == OP_POINT_LOSS) return point_loss_row(in);
        if (step.kind == OP_SOFTMAX_SLOPE) return softmax_slope_row(in);
        int best;
        E largest = peak(in), terms = total(in, largest, best);
        if (step.kind == OP_CROSS_ENTROPY)
            cross_entropy(in, largest, terms, best);
        else if (step.kind == OP_SOFTMAX)
            produce(in, nullptr, [&](int, E x, E) { return softmax_term(x, largest) / terms; });
        else if (leads())
            write_integer(tile.out(step, 0), row, best);
    }
};

template <class T> DEVICE void score_step(const Tile &tile, const chain_step &step) {
    for (int first = warp_index() * 32 >> step.lane_shift; first < tile.rows; first += blockDim.x >> step.lane_shift) {
        int row = first + (lane_index() >> step.lane_shift);
        RowLanes<T>{tile, step, min(row, tile.rows - 1), row < tile.rows}.run();
    }
}
