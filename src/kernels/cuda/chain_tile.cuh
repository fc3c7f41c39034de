// A block's view of a chain: its rows of each value, and the ways its threads share them out.
#pragma once

#include "kernels/cuda/chain_arguments.h"
#include "kernels/cuda/places.cuh"

template <class Item> DEVICE const Item &item_of(const chain_args &args, int list_at, int index) {
    return reinterpret_cast<const Item *>(reinterpret_cast<const char *>(&args) + list_at)[index];
}
DEVICE const chain_step &step_of(const chain_args &args, int index) {
    return item_of<chain_step>(args, sizeof args, index);
}
DEVICE const move &move_of(const chain_args &args, int index) { return item_of<move>(args, args.moves_at, index); }
DEVICE const buffer_args &buffer_of(const chain_args &args, int index) {
    return item_of<buffer_args>(args, args.buffers_at, index);
}

template <class T> struct TileValue {
    char *at;
    int row_bytes;
    bool is_narrow;

    template <int N> DEVICE Reals<T, N> read(int row, int col) const {
        return read_row<T, N>(at + row * row_bytes, is_narrow, col);
    }
    template <int N> DEVICE void write(int row, int col, const Reals<T, N> &values) const {
        write_row<T, N>(at + row * row_bytes, is_narrow, col, values);
    }
    DEVICE int32_t &integer(int row) const { return *reinterpret_cast<int32_t *>(at + row * row_bytes); }
};

template <class T, chain_kind KIND> struct ChainTile {
    static constexpr bool ON_CHIP = KIND != CHAIN_IN_MEMORY;
    // Without the warp that copies a stream.
    static constexpr int THREADS = KIND == CHAIN_OF_BASIC_STEPS ? int(BASIC_CHAIN_THREADS) : int(BLOCK_THREADS);
    // Rows are filled with zeros to a multiple of this: products read 16 columns at a time.
    static constexpr int PADDING = ON_CHIP ? 16 : ROW_ALIGNMENT;

    const chain_args &args;
    const uint32_t *samples; // where each row's sample is in the bound arrays
    const run_clock &clock;
    int first_row, rows;
    char *shared = pinned_shared_memory();
    int warp = __shfl_sync(~0u, warp_index(), 0); // so that the compiler knows it for uniform

    static DEVICE void sync() { sync_first_threads<THREADS>(); }

    DEVICE char *slot_address(slot_args slot, int row = 0) const {
        return shared + (slot.at + row * slot.row_pieces) * 16;
    }

    // For work that takes one thread a row. It goes to the last warps, which have the least else to do.
    static DEVICE int own_row() { return THREADS - 1 - threadIdx.x; }
    static DEVICE bool has_in(const chain_step &step, int i) { return step.present >> i & 1; }
    static DEVICE bool has_out(const chain_step &step, int i) { return has_in(step, ROW_OP_INPUTS + i); }

    DEVICE TileValue<T> value_in(slot_args slot, bool is_narrow) const {
        return {slot_address(slot), slot.row_pieces * 16, is_narrow};
    }

    DEVICE TileValue<T> in(const chain_step &step, int i) const {
        bool is_narrow = sizeof(T) == 2 && step.narrow >> i & 1;
        if (ON_CHIP) return value_in(step.operands[i], is_narrow);
        const move &whole = move_of(args, step.operands[i].at);
        return {whole.memory + int64_t(first_row) * whole.row_bytes, 0, is_narrow}; // such a tile is one row
    }
    DEVICE TileValue<T> out(const chain_step &step, int i) const { return in(step, ROW_OP_INPUTS + i); }

    // All rows of an operand that stays in memory.
    DEVICE place whole(const chain_step &step, int i) const {
        const move &m = move_of(args, step.operands[i].at);
        return {m.memory, m.row_bytes, sizeof(T) == 2 && step.narrow >> i & 1};
    }

    // Calls visit(row, col) for each group of N columns.
    template <int N = 8, class Visit> DEVICE void for_groups(const chain_step &step, Visit visit) const {
        constexpr int PARTS = 8 / N;
#pragma unroll 1
        for (uint32_t index = threadIdx.x; index < rows * step.groups * PARTS; index += THREADS) {
            int row = ON_CHIP ? divide(index / PARTS, step.reciprocal) : 0;
            visit(row, (index - row * step.groups * PARTS) * N);
        }
    }

    // Computes the step's first output, with make(row, col) for each group that is not all padding.
    template <int N = 8, class Make> DEVICE void produce(const chain_step &step, Make make) const {
        TileValue<T> to = out(step, 0);
        for_groups<N>(step, [&](int row, int col) {
            Reals<T, N> values = col < step.out_cols ? make(row, col) : Reals<T, N>{};
            if (N < 8 || col + N > step.out_cols) clear_from(values, step.out_cols - col);
            to.template write<N>(row, col, values);
        });
    }
};
