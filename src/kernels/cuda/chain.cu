// The chain kernel. Each block fetches a tile of rows into shared memory, takes it through a list of row ops, and
// writes out what later launches need. A single op is a chain too.
#include "kernels/cuda/chain_moves.cuh"
#include "kernels/cuda/chain_row_norm.cuh"
#include "kernels/cuda/chain_scores.cuh"
#include "kernels/cuda/chain_sequence.cuh"
#include "kernels/cuda/chain_stream.cuh"
#include "kernels/cuda/chain_transfer.cuh"
#include "kernels/formulas/random.h"

// Without a second operand, the step names its first twice.
template <class T, class Tile> DEVICE void map_step(const Tile &tile, const chain_step &step) {
    TileValue<T> a = tile.in(step, 0), b = tile.in(step, 1);
    tile.produce(step, [&](int row, int col) {
        return apply(step.variant, a.template read<8>(row, col), b.template read<8>(row, col), step.scalar);
    });
}

// A thread takes its own values through all of the step's maps.
template <class T, class Tile> DEVICE void maps_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    tile.for_groups(step, [&](int row, int col) {
        map_line next = in_registers(item_of<map_line>(tile.args, tile.args.lines_at, step.index));
#pragma unroll 1
        for (int index = 1; index <= step.in_cols; index++) {
            const map_line line = next;
            next = in_registers(item_of<map_line>(tile.args, tile.args.lines_at, step.index + index));
            Reals<T, 8> a = tile.value_in(line.a, line.narrow & 1).template read<8>(row, col),
                        b = tile.value_in(line.b, line.narrow & 2).template read<8>(row, col);
            E factor = scalar_of<E>(line.scalar, 0), term = scalar_of<E>(line.scalar, 1);
            if (line.function == FN_AFFINE)
                UNROLLED_FOR (int i = 0; i < 8; i++)
                    a[i] = apply_function(FN_AFFINE, a[i], b[i], line.multiplies ? b[i] : factor,
                                          line.adds ? b[i] * term : term);
            else
                a = apply(line.function, a, b, line.scalar);
            clear_from(a, step.out_cols - col);
            tile.value_in(line.out, line.narrow & 4).template write<8>(row, col, a);
        }
    });
}

// `width` values of a row share one draw.
template <class Tile>
DEVICE random_bits draw_for(const Tile &tile, const chain_step &step, int row, int col, uint32_t width) {
    uint32_t element = uint32_t(tile.first_row + row) * ((step.out_cols + width - 1) / width) + col / width;
    return draw_from(&tile.clock, {step.index, step.first_draw}, element);
}

template <class T, class Tile> DEVICE void dropout_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    TileValue<T> from = tile.in(step, 0);
    tile.produce(step, [&](int row, int col) {
        Reals<T, 8> x = from.template read<8>(row, col);
        random_bits bits = draw_for(tile, step, row, col, 8);
        UNROLLED_FOR (int i = 0; i < 8; i++)
            x[i] = dropout_value(x[i], bits, i, scalar_of<E>(step.scalar, 0), scalar_of<E>(step.scalar, 1));
        return x;
    });
}

template <class E> __device__ __noinline__ Vector<E, 4> draw_four(int kind, random_bits bits, E offset, E scale) {
    Vector<E, 4> drawn;
    draw_values(distribution(kind), bits, offset, scale, drawn.at);
    return drawn;
}

template <class T, class Tile> DEVICE void random_step(const Tile &tile, const chain_step &step) {
    using E = Real<T>;
    tile.template produce<4>(step, [&](int row, int col) {
        return draw_four(step.variant, draw_for(tile, step, row, col, 4), scalar_of<E>(step.scalar, 0),
                         scalar_of<E>(step.scalar, 1));
    });
}

template <class T, class Tile> DEVICE void plain_step(const Tile &tile, const chain_step &step) {
    if (step.kind >= OP_SOFTMAX) return score_step<T, false>(tile, step);
    if (!Tile::ON_CHIP && step.kind == OP_MAP) return map_step<T>(tile, step);
    switch (step.kind) {
    case OP_LOAD: return load_step<T>(tile, step);
    case OP_STORE: return store_step<T>(tile, step);
    case OP_RANDOM: return random_step<T>(tile, step);
    case OP_DROPOUT: return dropout_step<T>(tile, step);
    case OP_COLUMNS: return columns_step<T>(tile, step);
    case OP_ALONG_COLUMNS: return along_columns_step<T>(tile, step);
    case OP_ROW_NORM: return row_norm_step<T>(tile, step);
    case OP_ROW_NORM_SLOPE: return row_norm_slope_step<T>(tile, step);
    default: return sequence_step<T>(tile, step);
    }
}

// Out of line, these leave the code and the registers of a network's usual steps alone.
template <class T, class Tile> __device__ __noinline__ void transfer_step(const Tile tile, const chain_step step) {
    __builtin_assume(__isShared(tile.shared) && __isShared(tile.samples) && __isShared(&tile.clock));
    step.kind == OP_LOAD ? load_step<T>(tile, step) : store_step<T>(tile, step);
}

template <class T, class Tile> DEVICE void basic_step(const Tile &tile, const chain_step &step) {
    if (step.form == PRODUCT_RELU) return product_step<T, PRODUCT_RELU>(tile, step);
    if (step.form == PRODUCT_RELU_SLOPE) return product_step<T, PRODUCT_RELU_SLOPE>(tile, step);
    if (step.form == PRODUCT_LAST) return product_step<T, PRODUCT_LAST>(tile, step);
    if (step.form == SHORT_LOSS) return score_step<T, true>(tile, step);
    if (step.form == PRODUCT_ANY) return any_product_step<T>(tile, step);
    if (step.form == LABELS) return load_labels(tile, step);
    if (step.form == MAPS) return maps_step<T>(tile, step);
    if (step.kind == OP_DROPOUT) return dropout_step<T>(tile, step);
    transfer_step<T>(tile, step);
}

// All is inline, since registers would be spilled around a call.
template <class T, class Tile> DEVICE void any_step(const Tile &tile, const chain_step &step, PipeGates &gates) {
    if constexpr (sizeof(T) < 8)
        if (step.kind == OP_PRODUCT && tile.args.stream_stages) return streamed_product_step<T>(tile, step, gates);
    if (step.kind == OP_PRODUCT) return any_product_step<T>(tile, step);
    if (step.kind == OP_MAP) return maps_step<T>(tile, step);
    if (step.form == SHORT_NORM)
        return step.kind == OP_ROW_NORM ? row_norm_step<T, true>(tile, step) : row_norm_slope_step<T, true>(tile, step);
    if (step.form == SHORT_LOSS) return score_step<T, true>(tile, step);
    if (step.kind == OP_HEAD_DOTS) return head_dots_step<T>(tile, step);
    plain_step<T>(tile, step);
}

// The first read of each line of the arguments is slow, so it had better not happen between two steps.
template <class Tile> DEVICE void touch_arguments(const Tile &tile) {
#pragma unroll 1
    for (int byte = sizeof(chain_args) + tile.warp * 64; byte < tile.args.buffers_at; byte += Tile::THREADS * 2)
        keep(item_of<uint32_t>(tile.args, byte, 0));
}

template <class T, chain_kind KIND> DEVICE void run_chain(const chain_args &args) {
    using Tile = ChainTile<T, KIND>;
    constexpr bool MAY_SEND = HAS_WARPGROUPS && KIND == CHAIN_OF_ANY_STEPS;
    __shared__ uint32_t samples[MAX_CHAIN_ROWS];
    __shared__ run_clock clock;
    __shared__ PipeGates gates;
    begin_kernel(args.run);
    int first_row = blockIdx.x * args.tile_rows;
    Tile tile{args, samples, clock, first_row, min(args.tile_rows, args.rows - first_row)};
    if constexpr (KIND == CHAIN_OF_ANY_STEPS && sizeof(T) < 8) {
        if (args.stream_stages) gates.make(Tile::THREADS / 32);
        if (tile.warp == Tile::THREADS / 32) return copy_streams<T>(tile, gates);
    }
    run_clock now = clock_of(args.run);

    if (Tile::ON_CHIP) fetch(tile, FETCH_EARLY);
    if (Tile::ON_CHIP) touch_arguments(tile);
    if (threadIdx.x == 0) clock = now;
    if (tile.own_row() < tile.rows && args.rows_per_sample)
        samples[tile.own_row()] = sample_of_row(args.order, now, first_row + tile.own_row(), args.rows_per_sample);
#pragma unroll 1
    for (int index = 0, end = args.early_steps, has_waited = false;; end = args.step_count, has_waited = true) {
#pragma unroll 1
        for (; index < end; index++) {
            // A copy shortens the wait in a short step, but takes registers that the long ones need.
            using Step = std::conditional_t<KIND == CHAIN_OF_BASIC_STEPS, const chain_step, const chain_step &>;
            Step step = [&]() -> Step {
                if constexpr (KIND == CHAIN_OF_BASIC_STEPS)
                    return in_registers(step_of(args, index));
                else
                    return step_of(args, index);
            }();
            bool sends = MAY_SEND && index < 64 && args.sending_steps >> index & 1;
            if (sends) show_to_warpgroups();
            if (!step.skips_barrier) tile.sync();
            if (sends) send_before(tile, index);
            stamp(args.run, 3 + index);
            if constexpr (KIND == CHAIN_OF_BASIC_STEPS)
                basic_step<T>(tile, step);
            else if constexpr (KIND == CHAIN_OF_ANY_STEPS)
                any_step<T>(tile, step, gates);
            else
                plain_step<T>(tile, step);
        }
        if (has_waited) break;
        wait_for_previous(args.run);
        if (Tile::ON_CHIP) fetch(tile, FETCH);
        commit_copies();
        wait_for_copies<0>();
    }
    if (!Tile::ON_CHIP) return;
    tile.sync();
    stamp(args.run, 3 + args.step_count);
    spill<T>(tile);
    if (MAY_SEND && args.sending_steps) wait_for_rows();
    stamp(args.run, 4 + args.step_count);
}

// Each bound leaves room on a multiprocessor for a block of the kernel before.
template <class T>
__global__ void __launch_bounds__(BASIC_CHAIN_THREADS + 128, 1)
    basic_chain_kernel(const __grid_constant__ basic_chain_args args) {
    run_chain<T, CHAIN_OF_BASIC_STEPS>(args.head);
}

template <class T>
__global__ void __launch_bounds__(2 * BLOCK_THREADS, 1) chain_kernel(const __grid_constant__ any_chain_args args) {
    run_chain<T, CHAIN_OF_ANY_STEPS>(args.head);
}

template <class T>
__global__ void __launch_bounds__(2 * BLOCK_THREADS, 1) long_row_kernel(const __grid_constant__ basic_chain_args args) {
    run_chain<T, CHAIN_IN_MEMORY>(args.head);
}

kernel_choice CHOOSER(chain)(chain_kind kind) {
    return with_narrow([&](auto type) {
        using T = decltype(type);
        // float64 is not worth the time that this takes to compile.
        if constexpr (sizeof(T) < 8)
            if (kind == CHAIN_OF_BASIC_STEPS) return choose(basic_chain_kernel<T>);
        return kind == CHAIN_IN_MEMORY ? choose(long_row_kernel<T>) : choose(chain_kernel<T>);
    });
}
