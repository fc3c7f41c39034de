// A block's view of a chain: its rows of each value, and the ways its threads share them out.
#pragma once

#include "kernels/cuda/places.cuh"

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

template <class T, bool ON_CHIP> struct ChainTile {
    // Rows are filled with zeros to a multiple of this: products read 16 columns at a time.
    static constexpr int PADDING = ON_CHIP ? 16 : ROW_ALIGNMENT;

    const chain_args &args;
    const uint32_t *samples; // where each row's sample is in the bound arrays
    const run_clock &clock;
    int first_row, rows;
    char *shared = pinned_shared_memory();
    int warp = __shfl_sync(~0u, warp_index(), 0); // so that the compiler knows it for uniform

    DEVICE char *slot_address(slot_args slot, int row = 0) const {
        return shared + (slot.at + row * slot.row_pieces) * 16;
    }

    // For work that takes one thread a row. It goes to the last warps, which have the least else to do.
    static DEVICE int own_row() { return blockDim.x - 1 - threadIdx.x; }
    static DEVICE bool has_in(const chain_step &step, int i) { return step.present >> i & 1; }
    static DEVICE bool has_out(const chain_step &step, int i) { return has_in(step, ROW_OP_INPUTS + i); }

    DEVICE TileValue<T> in(const chain_step &step, int i) const {
        bool is_narrow = sizeof(T) == 2 && step.narrow >> i & 1;
        if (ON_CHIP) return {slot_address(step.operands[i]), step.operands[i].row_pieces * 16, is_narrow};
        const move &whole = args.moves[step.operands[i].at];
        return {whole.memory + int64_t(first_row) * whole.row_bytes, 0, is_narrow}; // such a tile is one row
    }
    DEVICE TileValue<T> out(const chain_step &step, int i) const { return in(step, ROW_OP_INPUTS + i); }

    // All rows of an operand that stays in memory.
    DEVICE place whole(const chain_step &step, int i) const {
        const move &m = args.moves[step.operands[i].at];
        return {m.memory, m.row_bytes, sizeof(T) == 2 && step.narrow >> i & 1};
    }

    // Calls visit(row, col) for each group of eight columns.
    template <class Visit> DEVICE void for_groups(const chain_step &step, Visit visit) const {
#pragma unroll 1
        for (int index = threadIdx.x; index < rows * step.groups; index += blockDim.x) {
            int row = ON_CHIP ? divide(index, step.reciprocal) : 0;
            visit(row, (index - row * step.groups) * 8);
        }
    }

    // Computes the step's first output, with make(row, col) for each group that is not all padding.
    template <class Make> DEVICE void produce(const chain_step &step, Make make) const {
        TileValue<T> to = out(step, 0);
        for_groups(step, [&](int row, int col) {
            Reals<T, 8> values = col < step.out_cols ? make(row, col) : Reals<T, 8>{};
            if (col + 8 > step.out_cols) clear_from(values, step.out_cols - col);
            to.template write<8>(row, col, values);
        });
    }
};
