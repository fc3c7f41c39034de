// Operands on their way to a block, through a ring of stages in shared memory. The block's last warp copies, and runs
// ahead of the readers as far as the ring allows.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/cuda/pipe_arguments.h"

// A box is laid out as a warpgroup's panel.
DEVICE int panel_offset(int row, int piece) { return row * BOX_BYTES + ((piece ^ row) & 7) * 16; }
[[maybe_unused]] constexpr int PANEL_SIDE = 64, PANEL_BYTES = PANEL_SIDE * BOX_BYTES;

struct PipeGates {
    uint64_t filled[MAX_PIPE_STAGES], emptied[MAX_PIPE_STAGES];

    // All threads call it.
    DEVICE void make(int reading_warps) {
        if (threadIdx.x < MAX_PIPE_STAGES) {
            make_gate(filled + threadIdx.x, HAS_WARPGROUPS ? 1 : 32);
            make_gate(emptied + threadIdx.x, reading_warps);
        }
        if (HAS_WARPGROUPS) show_to_warpgroups();
        __syncthreads();
    }
};

// One end of a pipe. Hopper needs a single lane to copy, and other GPUs the whole warp.
struct Pipe {
    PipeGates &gates;
    int stages, stage = 0, parity = 0;

    static DEVICE bool copies() { return !HAS_WARPGROUPS || lane_index() == 0; }

    DEVICE void advance() {
        if (++stage == stages) stage = 0, parity ^= 1;
    }

    DEVICE void claim(int bytes) const {
        wait_at(gates.emptied + stage, parity ^ 1);
        if (HAS_WARPGROUPS) expect_boxes(gates.filled + stage, bytes);
    }

    DEVICE void copy(char *to, const box_source &source, int first_row, int first_byte) const {
        if constexpr (HAS_WARPGROUPS) {
            copy_box(to, &source, first_row, first_byte, gates.filled + stage);
        } else {
            const plain_boxes &from = source.plain;
            int piece = lane_index() % 8, byte = first_byte + piece * 16,
                bytes = min(max(from.data_bytes - byte, 0), 16);
#pragma unroll 4
            for (int row = lane_index() / 8; row < from.box_rows; row += 4)
                copy_async(to + panel_offset(row, piece), from.data + int64_t(first_row + row) * from.row_bytes + byte,
                           first_row + row < from.rows ? bytes : 0);
        }
    }

    DEVICE void send() {
        if (!HAS_WARPGROUPS) arrive_after_copies(gates.filled + stage);
        advance();
    }

    DEVICE void await() const { wait_at(gates.filled + stage, parity); }

    DEVICE void release(int which) const {
        __syncwarp();
        if (lane_index() == 0) arrive_at(gates.emptied + which);
    }

    // Calls start(stage) to begin a warpgroup's products on each of `steps` stages, one ahead of their release.
    template <class Start> DEVICE void multiply(int steps, Start start, uint64_t *last_begun = nullptr) {
        int before = 0;
#pragma unroll 1
        for (int step = 0; step < steps; step++, before = stage, advance()) {
            await();
            begin_products();
            start(stage);
            commit_products();
            wait_for_products<1>();
            if (step) release(before);
        }
        if (last_begun && lane_index() == 0) arrive_at(last_begun);
        wait_for_products<0>();
        if (steps > 0) release(before);
    }
};
