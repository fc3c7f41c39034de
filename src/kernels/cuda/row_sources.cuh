// What the kernels share that take tile after tile of a row_source into their registers.
#pragma once

#include "kernels/cuda/buffers.cuh"

static __device__ __noinline__ uint32_t find_sample(const run_args &run, sample_order order, uint32_t sample) {
    run_clock clock = clock_of(run);
    return sample_place(order, &clock, sample);
}

// NULL beyond the last of the `rows`.
DEVICE const char *row_in(const run_args &run, const row_source &from, uint32_t index, uint32_t rows, int cols) {
    if (index >= rows) return nullptr;
    uint32_t sample = from.buffer.rows_per_sample == 1 ? index : index / from.buffer.rows_per_sample;
    return buffer_row(from.buffer, from.order.samples ? find_sample(run, from.order, sample) : sample, int(index),
                      cols);
}

DEVICE const char *from_lane(const char *row, int lane) {
    return reinterpret_cast<const char *>(__shfl_sync(~0u, uint64_t(uintptr_t(row)), lane));
}

// Sixteen bytes of a row. As words, since the compiler would handle 16-bit values one by one.
using RowPiece = Vector<uint32_t, 4>;

// From a row of any type and alignment, with zeros from `count` on.
template <class T>
__device__ __noinline__ RowPiece read_any_piece(const buffer_args &buffer, const char *row, int col, int count) {
    return load<uint32_t, 4>(convert<T>(read_group<float>(buffer, row, col, min(count, int(16 / sizeof(T))))).at);
}

DEVICE Fragment bf16_ones() { return {{0x3f803f80, 0x3f803f80, 0x3f803f80, 0x3f803f80}}; }

// Where the tensor cores have a column, if a lane's fragments are to be pieces of N neighbouring values.
template <int N> DEVICE int shuffled(int col) {
    return col / (4 * N) * (4 * N) + col % N / 2 * 8 + col / N % 4 * 2 + col % 2;
}

// A lane's pieces of its two rows, which are every fourth. `is_whole` says that the rows are aligned, and consist of
// whole pieces of T.
template <class T, int PIECES, int N = 16 / sizeof(T)>
DEVICE void read_pieces(const buffer_args &buffer, bool is_whole, const char *const (&rows)[2], int cols,
                        RowPiece (&pieces)[PIECES][2]) {
    auto read_all = [&](auto read_piece) {
        UNROLLED_FOR (int i = 0; i < 2 * PIECES; i++) {
            int col = (i / 2 * 4 + lane_index() % 4) * N;
            pieces[i / 2][i % 2] = rows[i % 2] && col < cols ? read_piece(rows[i % 2], col) : RowPiece{};
        }
    };
    if (is_whole)
        read_all([&](const char *row, int col) { return load<uint32_t, 4>(row + col * sizeof(T)); });
    else
        read_all([&](const char *row, int col) { return read_any_piece<T>(buffer, row, col, cols - col); });
}
