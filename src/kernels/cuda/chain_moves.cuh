// Copies between memory and a chain's slots. Each has warps of its own, so that many short ones take the time of one.
#pragma once

#include "kernels/cuda/chain_tile.cuh"

template <class Tile, class Visit> DEVICE void for_own_moves(const Tile &tile, move_phase phase, Visit visit) {
    const chain_args &args = tile.args;
#pragma unroll 1
    for (int index = args.first_moves[phase][tile.warp]; index < args.move_ends[phase]; index += Tile::THREADS / 32)
        visit(in_registers(move_of(args, index)));
}

// Calls visit(row, byte) for this thread's pieces of 16 bytes.
template <class Visit> DEVICE void for_pieces(const move &m, int rows, Visit visit) {
#pragma unroll 2
    for (int index = threadIdx.x - m.first_warp * 32; index < rows * m.pieces; index += m.warps * 32) {
        int row = divide(index, m.reciprocal);
        visit(row, (index - row * m.pieces) * 16);
    }
}

template <class Tile> DEVICE void fetch(const Tile &tile, move_phase phase) {
    for_own_moves(tile, phase, [&](const move &m) {
        int rows = m.whole_rows ? m.whole_rows : tile.rows;
        const char *from = m.memory + int64_t(m.whole_rows ? 0 : tile.first_row) * m.row_bytes;
        for_pieces(m, m.pads_rows ? round_to(rows, 16) : rows, [&](int row, int byte) {
            copy_async(tile.slot_address(m.slot, row) + byte, from + (row * m.row_bytes + byte),
                       row < rows ? min(max(m.data_bytes - byte, 0), 16) : 0);
        });
    });
}

// The largest size among a piece of operands, as the high word of its bits, where NaN is largest of all.
template <class T> DEVICE uint32_t largest_bits(const Vector<uint32_t, 4> &piece) {
    uint32_t largest = 0;
    UNROLLED_FOR (int i = sizeof(T) == 8; i < 4; i += sizeof(T) == 8 ? 2 : 1) {
        largest = umax(largest, piece[i] * 2);
        if (sizeof(T) == 2) largest = umax(largest, piece[i] << 17);
    }
    return largest / 2;
}

template <class T, class Tile> DEVICE void spill(const Tile &tile) {
    constexpr uint32_t LIMIT_BITS = sizeof(T) == 8 ? (1023 + WATCH_EXPONENT) << 20 : (127 + WATCH_EXPONENT) << 23;
    for_own_moves(tile, SPILL, [&](const move &m) {
        char *to = m.memory + int64_t(tile.first_row) * m.row_bytes;
        uint32_t largest = 0;
        for_pieces(m, tile.rows, [&](int row, int byte) {
            auto piece = load<uint32_t, 4>(tile.slot_address(m.slot, row) + byte);
            store(to + (row * m.row_bytes + byte), piece);
            largest = umax(largest, largest_bits<T>(piece));
        });
        if (m.is_watched && largest >= LIMIT_BITS) raise_alarm(tile.args.run, ALARM_LARGE);
    });
}

template <class Tile> DEVICE void send_before(const Tile &tile, int step) {
    for_own_moves(tile, SEND, [&](const move &m) {
        if (m.sent_before == step && lane_index() < tile.rows)
            send_row(m.memory + int64_t(tile.first_row + lane_index()) * m.row_bytes,
                     tile.slot_address(m.slot, lane_index()), m.pieces * 16);
    });
}
