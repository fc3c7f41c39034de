// The chain kernel. Each block takes a tile of rows through a list of row ops, with the values in between in shared
// memory. A single op is a chain too.
#include "kernels/cuda/chain_scores.cuh"
#include "kernels/cuda/chain_transfer.cuh"
#include "kernels/cuda/warp_product.cuh"
#include "kernels/formulas/random.h"

template <class T> DEVICE void map_step(const Tile &tile, const chain_step &step) {
    place a = tile.in(step, 0), b = tile.in(step, 1);
    tile.produce<T>(step, [&](int row, int col) {
        Reals<T, 8> x = read<T, 8>(a, row, col);
        return apply(step.variant, x, step.in[1] ? read<T, 8>(b, row, col) : x, step.scalar);
    });
}

// `width` values of a row share one draw.
DEVICE random_bits draw_for(const Tile &tile, const chain_step &step, int row, int col, int width) {
    uint32_t element = uint32_t(tile.first_row + row) * ((step.out_cols + width - 1) / width) + col / width;
    return draw_bits(tile.state.clock.seed, element, step.index, tile.state.clock.draws);
}

template <class T> DEVICE void dropout_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    place from = tile.in(step, 0);
    tile.produce<T>(step, [&](int row, int col) {
        Reals<T, 8> x = read<T, 8>(from, row, col);
        random_bits bits = draw_for(tile, step, row, col, 8);
        UNROLLED for (int i = 0; i < 8; i++) x[i] =
            dropout_value(x[i], bits, i, scalar_of<E>(step.scalar, 0), scalar_of<E>(step.scalar, 1));
        return x;
    });
}

template <class E> __device__ __noinline__ Vector<E, 4> draw_four(int kind, random_bits bits, E offset, E scale) {
    Vector<E, 4> drawn;
    draw_values(distribution(kind), bits, offset, scale, drawn.at);
    return drawn;
}

template <class T> DEVICE void random_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    tile.produce<T>(step, [&](int row, int col) {
        Reals<T, 8> x;
        UNROLLED for (int half = 0; half < 8; half += 4) {
            auto drawn = draw_four(step.variant, draw_for(tile, step, row, col + half, 4), scalar_of<E>(step.scalar, 0),
                                   scalar_of<E>(step.scalar, 1));
            UNROLLED for (int i = 0; i < 4; i++) x[half + i] = drawn[i];
        }
        return x;
    });
}

template <class T> DEVICE void columns_step(const Tile &tile, const chain_step &step) {
    place a = tile.in(step, 0), b = tile.in(step, 1);
    tile.produce<T>(step, [&](int row, int col) {
        Reals<T, 8> x = {};
        UNROLLED for (int i = 0; i < 8; i++) {
            int from = step.index + col + i;
            if (col + i < step.out_cols)
                x[i] = (from < step.in_cols ? read<T, 1>(a, row, from) : read<T, 1>(b, row, from - step.in_cols))[0];
        }
        return x;
    });
}

template <class T, bool TRANSPOSED>
DEVICE Reals<T, 8> multiply(const place &a, const place &b, int row, int col, int inner) {
    SharedOperand<T, false> left{slot_row(a, row), a.slot_row_bytes};
    SharedOperand<T, TRANSPOSED> right{slot_row(b, 0), b.slot_row_bytes};
    right.at = right.address(col, 0);
    WarpProduct<T> product;
    int k = 0;
    for (; k + 48 < inner; k += 64)
        UNROLLED for (int step = 0; step < 64; step += 16) product.add(left, right, k + step);
#pragma unroll 1
    for (; k < inner; k += 16) product.add(left, right, k);
    return product.sums[0][0];
}

template <class T> DEVICE void product_step(const Tile &tile, const chain_step &step) {
    using Lane = WarpProduct<T>;
    int tiles = (step.out_cols + 15) / 16 << step.lane_shift; // for a product, the shift is that of the tiles down
    for (int index = warp_index(); index < tiles; index += blockDim.x / 32) {
        int row = (index & ((1 << step.lane_shift) - 1)) * 16, col = (index >> step.lane_shift) * 16;
        if (row >= tile.rows) continue;
        auto gather = [&](int input) {
            place from = tile.in(step, input);
            Reals<T, 8> values = {};
            if (!step.in[input]) return values;
            UNROLLED for (int i = 0; i < 8; i += 2) {
                auto pair = read_row<T, 2>(slot_row(from, from.whole_rows ? 0 : row + Lane::row_of(i)), from.is_narrow,
                                           col + Lane::col_of(i));
                values[i] = pair[0];
                values[i + 1] = pair[1];
            }
            return values;
        };
        auto scatter = [&](const place &to, const Reals<T, 8> &values) {
            UNROLLED for (int i = 0; i < 8; i += 2)
                write<T, 2>(tile.run(), to, row + Lane::row_of(i), col + Lane::col_of(i), step.out_cols,
                            {{values[i], values[i + 1]}}, row + Lane::row_of(i) < tile.rows);
        };
        place a = tile.in(step, 0), b = tile.in(step, 1), to = tile.out(step, 0);
        Reals<T, 8> bias = gather(2), other = gather(3);
        Reals<T, 8> sums = step.transposed ? multiply<T, false>(a, b, row, col, step.in_cols)
                                           : multiply<T, true>(a, b, row, col, step.in_cols);
        UNROLLED for (int i = 0; i < 8; i++) sums[i] += bias[i];
        if (step.out[1]) scatter(tile.out(step, 1), sums);
        scatter(to, apply(step.variant, sums, other, step.scalar));
    }
}

template <class T, bool PRODUCTS> DEVICE void run_step(const Tile &tile, const chain_step &step) {
    if constexpr (PRODUCTS)
        if (step.kind == OP_PRODUCT) return product_step<T>(tile, step);
    switch (step.kind) {
    case OP_LOAD: return load_step<T>(tile, step);
    case OP_STORE: return store_step<T>(tile, step);
    case OP_RANDOM: return random_step<T>(tile, step);
    case OP_MAP: return map_step<T>(tile, step);
    case OP_DROPOUT: return dropout_step<T>(tile, step);
    case OP_COLUMNS: return columns_step<T>(tile, step);
    default: return score_step<T>(tile, step);
    }
}

// Calls visit(row, byte) for each 16 bytes of a slot, with neighbouring threads along a row.
template <class Visit> DEVICE void for_pieces(int rows, int row_bytes, Visit visit) {
    int shift = min(32 - __clz((row_bytes - 1) >> 4), 31 - __clz(blockDim.x));
    for (int row = threadIdx.x >> shift; row < rows; row += blockDim.x >> shift)
        for (int byte = (threadIdx.x & ((1 << shift) - 1)) * 16; byte < row_bytes; byte += 16 << shift)
            visit(row, byte);
}

DEVICE void fetch(const Tile &tile, const place &p) {
    int rows = p.whole_rows ? p.whole_rows : tile.rows;
    for_pieces(p.pads_rows ? round_to(rows, 16) : rows, p.slot_row_bytes - 16, [&](int row, int byte) {
        int bytes = row < rows ? min(max(p.data_bytes - byte, 0), 16) : 0;
        copy_async(slot_row(p, row) + byte, bytes ? memory_row(p, row) + byte : p.memory, bytes);
    });
}

template <class T> DEVICE void spill(const Tile &tile, const place &p) {
    if (p.slot_row_bytes == sizeof(int32_t)) {
        for (int row = threadIdx.x; row < tile.rows; row += blockDim.x)
            *reinterpret_cast<int32_t *>(memory_row(p, row)) = read_integer(p, row);
        return;
    }
    int element_bytes = p.is_narrow ? sizeof(T) : sizeof(Real<T>);
    for_pieces(tile.rows, (p.data_bytes / element_bytes + 7) / 8 * 16, [&](int row, int byte) {
        write_memory<T, 8>(tile.run(), p, row, byte / 2, read<T, 8>(p, row, byte / 2));
    });
}

// Arguments are slow to index where they are, so one round trip brings them all to shared memory.
DEVICE void set_up(ChainState &state, const chain_args &args, int first_row, int rows) {
    // Read as plain memory, a warp's loads are not taken one by one.
    const uint4 *from = opaque(reinterpret_cast<const uint4 *>(&args));
    int pieces = (offsetof(chain_args, places) + args.place_count * sizeof(place)) / 16;
    for (int i = threadIdx.x; i < pieces; i += blockDim.x) reinterpret_cast<uint4 *>(&state.args)[i] = from[i];
    if (threadIdx.x < rows) {
        run_clock clock = clock_of(args.run);
        if (threadIdx.x == 0) state.clock = clock;
        if (args.rows_per_sample)
            state.samples[threadIdx.x] =
                sample_place(args.order, &clock, (first_row + threadIdx.x) / args.rows_per_sample);
    }
    __syncthreads();
    if (threadIdx.x < args.place_count) {
        place &p = state.args.places[threadIdx.x];
        if (p.memory && !p.whole_rows) p.memory += int64_t(first_row) * p.memory_row_bytes;
    }
    __syncthreads();
}

template <class T, bool PRODUCTS>
__global__ void __launch_bounds__(PRODUCTS ? MAX_CHAIN_THREADS : BLOCK_THREADS, PRODUCTS ? 1 : 3)
    chain_kernel(const __grid_constant__ chain_args args) {
    __shared__ ChainState state;
    stamp(args.run, 0);
    int first_row = blockIdx.x * args.tile_rows;
    Tile tile{state, first_row, min(args.tile_rows, args.rows - first_row)};
    set_up(state, args, first_row, tile.rows);
    const place *places = state.args.places;
    if (PRODUCTS)
        for (int i = args.move_ends[MOVE_NONE]; i < args.move_ends[MOVE_FETCH_EARLY]; i++)
            fetch(tile, place(places[i]));
    for (int index = 0;; index++) {
        if (index == args.early_steps) {
            wait_for_previous(args.run);
            if (PRODUCTS)
                for (int i = args.move_ends[MOVE_FETCH_EARLY]; i < args.move_ends[MOVE_FETCH]; i++)
                    fetch(tile, place(places[i]));
            commit_copies();
            for (int i = args.move_ends[MOVE_FETCH]; i < args.move_ends[MOVE_SPILL]; i++)
                spill<T>(tile, place(places[i]));
            wait_for_copies<0>();
            __syncthreads();
            stamp(args.run, 3);
        }
        if (index == args.step_count) break;
        const chain_step step = state.args.steps[index];
        run_step<T, PRODUCTS>(tile, step);
        if (!step.next_is_independent) __syncthreads();
        stamp(args.run, 4 + index);
    }
}

kernel_choice chain_kernel_for(wick_type narrow, bool has_products) {
    return for_type(narrow, [&](auto type) {
        using T = decltype(type);
        return choose(has_products ? chain_kernel<T, true> : chain_kernel<T, false>);
    });
}
