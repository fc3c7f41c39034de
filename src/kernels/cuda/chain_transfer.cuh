// Chain steps that read and write callers' buffers.
#pragma once

#include "kernels/cuda/buffers.cuh"
#include "kernels/cuda/chain_tile.cuh"
#include "kernels/formulas/losses.h"

// Branches of different batches may have equal rows, and so share a chain. Their samples are always in order.
template <bool ANY_BRANCH, class Tile>
DEVICE const char *source_row(const Tile &tile, const chain_step &step, int row) {
    const buffer_args &buffer = buffer_of(tile.args, step.index);
    int index = tile.first_row + row;
    bool is_found = !ANY_BRANCH || buffer.rows_per_sample == tile.args.rows_per_sample;
    return buffer_row(buffer, is_found ? tile.samples[row] : index / buffer.rows_per_sample, index, step.out_cols);
}

template <bool ANY_BRANCH = false, class Tile> DEVICE void load_labels(const Tile &tile, const chain_step &step) {
    int row = tile.own_row(), type = buffer_of(tile.args, step.index).type;
    if (row >= tile.rows) return;
    const char *label = source_row<ANY_BRANCH>(tile, step, row);
    tile.out(step, 0).integer(row) = type == WICK_INT32 ? *reinterpret_cast<const int32_t *>(label)
                                                        : label_from(read_element<double>(label, type, 0));
}

template <class T, class Tile> DEVICE void load_step(const Tile &tile, const chain_step &step) {
    if (step.holds_integers) return load_labels<true>(tile, step);
    tile.produce(step, [&](int row, int col) {
        return read_group<Real<T>>(buffer_of(tile.args, step.index), source_row<true>(tile, step, row), col,
                                   step.out_cols - col);
    });
}

template <class T, class Tile> DEVICE void store_step(const Tile &tile, const chain_step &step) {
    const buffer_args &buffer = buffer_of(tile.args, step.index);
    auto from = tile.in(step, 0);
    tile.for_groups(step, [&](int row, int col) {
        int index = tile.first_row + row, count = step.in_cols - col;
        char *to = buffer_row(buffer,
                              step.variant                  ? tile.samples[row]
                              : buffer.rows_per_sample == 1 ? index
                                                            : index / buffer.rows_per_sample,
                              index, step.in_cols);
        if (step.holds_integers) return write_element(to, buffer.type, 0, from.integer(row));
        write_group(buffer, to, col, count, from.template read<8>(row, col));
    });
}
