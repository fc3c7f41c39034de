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
    tile.produce(step, [&](int row, int col) {
        Reals<T, 8> x;
        UNROLLED_FOR (int half = 0; half < 8; half += 4) {
            auto drawn = draw_four(step.variant, draw_for(tile, step, row, col + half, 4), scalar_of<E>(step.scalar, 0),
                                   scalar_of<E>(step.scalar, 1));
            UNROLLED_FOR (int i = 0; i < 4; i++) x[half + i] = drawn[i];
        }
        return x;
    });
}

template <class T, class Tile> DEVICE void columns_step(const Tile &tile, const chain_step &step) {
    TileValue<T> a = tile.in(step, 0), b = tile.in(step, 1);
    tile.produce(step, [&](int row, int col) {
        Reals<T, 8> x = {};
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            int from = step.index + col + i;
            if (col + i < step.out_cols)
                x[i] = (from < step.in_cols ? a : b)
                           .template read<1>(row, from < step.in_cols ? from : from - step.in_cols)[0];
        }
        return x;
    });
}

template <class T, class Tile> DEVICE void plain_step(const Tile &tile, const chain_step &step) {
    if (step.kind >= OP_SOFTMAX) return score_step<T, false>(tile, step);
    switch (step.kind) {
    case OP_LOAD: return load_step<T>(tile, step);
    case OP_STORE: return store_step<T>(tile, step);
    case OP_RANDOM: return random_step<T>(tile, step);
    case OP_MAP: return map_step<T>(tile, step);
    case OP_DROPOUT: return dropout_step<T>(tile, step);
    case OP_COLUMNS: return columns_step<T>(tile, step);
    case OP_ROW_NORM: return row_norm_step<T>(tile, step);
    case OP_ROW_NORM_SLOPE: return row_norm_slope_step<T>(tile, step);
    default: return sequence_step<T>(tile, step);
    }
}

// Out of line, these leave the code and the registers of a network's usual steps alone.
template <class T, bool BASIC, class Tile>
__device__ __noinline__ void rare_step(const Tile tile, const chain_step step) {
    __builtin_assume(__isShared(tile.shared) && __isShared(tile.samples) && __isShared(&tile.clock));
    if constexpr (BASIC)
        step.kind == OP_LOAD ? load_step<T>(tile, step) : store_step<T>(tile, step);
    else
        plain_step<T>(tile, step);
}

template <class T, bool BASIC, class Tile> DEVICE void step_among_products(const Tile &tile, const chain_step &step) {
    if (step.form == PRODUCT_RELU) return product_step<T, PRODUCT_RELU>(tile, step);
    if (step.form == PRODUCT_RELU_SLOPE) return product_step<T, PRODUCT_RELU_SLOPE>(tile, step);
    if (step.form == PRODUCT_LAST) return product_step<T, PRODUCT_LAST>(tile, step);
    if (step.form == SHORT_LOSS) return score_step<T, true>(tile, step);
    if (step.form == PRODUCT_ANY) return product_step<T, PRODUCT_ANY>(tile, step);
    if (step.form == LABELS) return load_labels(tile, step);
    if (step.kind == OP_MAP) return map_step<T>(tile, step);
    if (step.kind == OP_DROPOUT) return dropout_step<T>(tile, step);
    rare_step<T, BASIC>(tile, step);
}

template <class T, class Tile> DEVICE void step_among_streams(const Tile &tile, const chain_step &step) {
    if (step.kind == OP_PRODUCT) return streamed_product_step<T>(tile, step);
    if (step.kind == OP_ROW_NORM && is_usual_norm<T>(tile, step, 1)) return row_norm_step<T, true>(tile, step);
    if (step.kind == OP_ROW_NORM_SLOPE && is_usual_norm<T>(tile, step, 3 | 1 << SLOPE_ADDEND))
        return row_norm_slope_step<T, true>(tile, step);
    if (step.kind == OP_HEAD_DOTS) return head_dots_step<T>(tile, step);
    // Around a call, registers would be spilled, and reading one back waits behind the copies of the weights.
    plain_step<T>(tile, step);
}

// The first read of each line of the arguments is slow, so it had better not happen between two steps.
DEVICE void touch_arguments(const chain_args &args) {
    const auto *words = reinterpret_cast<const uint32_t *>(&args);
    int first = offsetof(chain_args, steps) / 4, count = args.step_count * sizeof(chain_step) / 4;
    for (int word = warp_index() * 16; word < count + 16; word += blockDim.x / 2) keep(words[first + word]);
    if (warp_index() * 4 < args.stage_count) keep(args.stages[warp_index() * 4].row_bytes);
    for (int phase = FETCH; phase <= SPILL; phase++) {
        const move &m = args.moves[min(args.first_moves[phase][warp_index()], MAX_CHAIN_MOVES - 1)];
        keep(uint32_t(uintptr_t(m.memory)) + m.warps);
    }
}

// With resident weights, the bound leaves room on a multiprocessor for a block of the kernel before.
template <class T, chain_kind KIND, bool ON_CHIP = KIND != CHAIN_IN_MEMORY,
          bool PRODUCTS = (KIND >= CHAIN_OF_BASIC_STEPS), bool STREAMS = KIND == CHAIN_STREAMING>
__global__ void __launch_bounds__(PRODUCTS ? MAX_CHAIN_THREADS + (STREAMS ? 0 : 128) : BLOCK_THREADS,
                                  sizeof(T) == 8 || PRODUCTS ? 1 : 4)
    chain_kernel(const __grid_constant__ chain_args args) {
    __shared__ uint32_t samples[MAX_CHAIN_ROWS];
    __shared__ run_clock clock;
    static_assert(sizeof samples + sizeof clock <= CHAIN_FIXED_BYTES, "the planner leaves too little room");
    begin_kernel(args.run);
    int first_row = blockIdx.x * args.tile_rows;
    ChainTile<T, ON_CHIP> tile{args, samples, clock, first_row, min(args.tile_rows, args.rows - first_row)};
    run_clock now = clock_of(args.run);

    if (ON_CHIP) fetch(tile, FETCH_EARLY);
    if (STREAMS && args.streams_early) WeightStream::at(tile, 0).start();
    if (threadIdx.x == 0) clock = now;
    if (tile.own_row() < tile.rows && args.rows_per_sample)
        samples[tile.own_row()] = sample_of_row(args.order, now, first_row + tile.own_row(), args.rows_per_sample);
    if (PRODUCTS) touch_arguments(args);
#pragma unroll 1
    for (int index = 0, end = args.early_steps, has_waited = false;; end = args.step_count, has_waited = true) {
#pragma unroll 1
        for (; index < end; index++) {
            // A copy shortens the wait in a short step, but takes registers that the long ones need.
            using Step = std::conditional_t<PRODUCTS && !STREAMS, const chain_step, const chain_step &>;
            Step step = [&]() -> Step {
                if constexpr (PRODUCTS && !STREAMS)
                    return in_registers(args.steps[index]);
                else
                    return args.steps[index];
            }();
            if (!step.skips_barrier && !(STREAMS && step.kind == OP_PRODUCT)) __syncthreads();
            stamp(args.run, 3 + index);
            if constexpr (STREAMS)
                step_among_streams<T>(tile, step);
            else if constexpr (PRODUCTS)
                step_among_products<T, KIND == CHAIN_OF_BASIC_STEPS>(tile, step);
            else
                plain_step<T>(tile, step);
        }
        if (has_waited) break;
        wait_for_previous(args.run);
        if (ON_CHIP) fetch(tile, FETCH);
        if (STREAMS && !args.streams_early) WeightStream::at(tile, 0).start();
        commit_copies();
        wait_for_copies<0>();
    }
    if (!ON_CHIP) return;
    __syncthreads();
    stamp(args.run, 3 + args.step_count);
    spill<T>(tile);
    stamp(args.run, 4 + args.step_count);
}

kernel_choice CHOOSER(chain)(chain_kind kind) {
    return with_narrow([&](auto type) {
        using T = decltype(type);
        // float64 is not worth the time that these take to compile.
        if constexpr (sizeof(T) < 8) {
            if (kind == CHAIN_OF_BASIC_STEPS) return choose(chain_kernel<T, CHAIN_OF_BASIC_STEPS>);
            if (kind == CHAIN_STREAMING) return choose(chain_kernel<T, CHAIN_STREAMING>);
        }
        return choose(kind == CHAIN_IN_MEMORY          ? chain_kernel<T, CHAIN_IN_MEMORY>
                      : kind == CHAIN_WITHOUT_PRODUCTS ? chain_kernel<T, CHAIN_WITHOUT_PRODUCTS>
                                                       : chain_kernel<T, CHAIN_WITH_PRODUCTS>);
    });
}
