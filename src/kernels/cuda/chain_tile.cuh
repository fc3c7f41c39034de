// A block's view of a chain: its copy of the arguments, and the ways its threads share out a tile.
#pragma once

#include "kernels/cuda/places.cuh"

struct ChainState {
    chain_args args; // with memory pointers moved to the block's first row
    run_clock clock;
    uint32_t samples[MAX_CHAIN_ROWS]; // where each row's sample is in the bound arrays
};

static_assert(sizeof(ChainState) <= CHAIN_FIXED_BYTES, "the planner leaves too little room");

struct Tile {
    const ChainState &state;
    int first_row, rows;

    DEVICE const run_args &run() const { return state.args.run; }
    DEVICE place in(const chain_step &step, int i) const { return state.args.places[step.in[i]]; }
    DEVICE place out(const chain_step &step, int i) const { return state.args.places[step.out[i]]; }

    // Calls visit(row, col) for each group of eight columns, up to the padding that the place needs.
    template <class Visit> DEVICE void for_groups(const chain_step &step, int cols, bool has_slot, Visit visit) const {
        int lanes = 1 << step.lane_shift, end = has_slot ? round_to(cols, 16) : cols;
        for (int row = threadIdx.x >> step.lane_shift; row < rows; row += blockDim.x >> step.lane_shift)
            for (int col = (threadIdx.x & (lanes - 1)) * 8; col < end; col += lanes * 8) visit(row, col);
    }

    // Computes the step's first output, with make(row, col) for each group that is not all padding.
    template <class T, class Make> DEVICE void produce(const chain_step &step, Make make) const {
        place to = out(step, 0);
        for_groups(step, step.out_cols, to.slot >= 0, [&](int row, int col) {
            write<T, 8>(run(), to, row, col, step.out_cols, col < step.out_cols ? make(row, col) : Reals<T, 8>{});
        });
    }
};
