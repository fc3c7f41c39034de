// A row norm with the bias, dropout and sum around it, from memory to memory. 16 lanes hold a row in registers, each
// eight columns of every 128.
#include "kernels/cuda/places.cuh"
#include "kernels/cuda/sequence_arguments.h"
#include "kernels/formulas/random.h"
#include "kernels/formulas/row_norm.h"

[[maybe_unused]] constexpr int ROW_LANES = 16, ROWS_AT_ONCE = BLOCK_THREADS / ROW_LANES, CHUNK = ROW_LANES * 8;

template <class T, int CHUNKS> struct NormPass {
    using Values = Vector<float, 8>;
    using Row = Vector<T, 8>[CHUNKS];

    const norm_pass_args &args;
    run_clock clock = clock_of(args.run);
    int first_col = threadIdx.x % ROW_LANES * 8;

    template <class Visit> DEVICE void for_chunks(Visit visit) const {
        UNROLLED_FOR (int chunk = 0; chunk < CHUNKS; chunk++)
            if (first_col + chunk * CHUNK < args.cols) visit(chunk, first_col + chunk * CHUNK);
    }

    // Calls visit(row, whether it exists). Lanes beyond the last row repeat it, for the sake of the shuffles.
    template <class Visit> DEVICE void for_rows(Visit visit) const {
        int end = min(int(blockIdx.x + 1) * args.tile_rows, args.rows);
#pragma unroll 1
        for (int first = blockIdx.x * args.tile_rows; first < end; first += ROWS_AT_ONCE) {
            int row = first + threadIdx.x / ROW_LANES;
            visit(min(row, end - 1), row < end);
        }
    }

    DEVICE int64_t offset(int row, int col) const { return int64_t(row * args.cols + col) * sizeof(T); }

    DEVICE void fetch(Row &to, const char *from, int row) const {
        UNROLLED_FOR (int chunk = 0; chunk < CHUNKS; chunk++) to[chunk] = {};
        if (from) for_chunks([&](int chunk, int col) { to[chunk] = load<T, 8>(from + offset(row, col)); });
    }

    static DEVICE Values parameter(const float *from, int col, float otherwise) {
        Values values;
        UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = otherwise;
        return from ? load<float, 8>(from + col) : values;
    }

    DEVICE Values dropped(Values values, int row, int col) const {
        if (args.rate == 0) return values;
        random_bits bits = draw_from(&clock, args.draws, uint32_t(row * args.cols + col) / 8);
        UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = dropout_value(values[i], bits, i, args.rate, args.kept_scale);
        return values;
    }

    DEVICE void forwards() const {
        for_rows([&](int row, bool exists) {
            Row xs, addends;
            fetch(xs, args.x, row);
            fetch(addends, args.addend, row);
            for_chunks([&](int chunk, int col) {
                Values x = convert<float>(xs[chunk]), bias = parameter(args.first_bias, col, 0),
                       addend = convert<float>(addends[chunk]);
                UNROLLED_FOR (int i = 0; i < 8; i++) x[i] += bias[i];
                x = dropped(x, row, col);
                UNROLLED_FOR (int i = 0; i < 8; i++) x[i] += addend[i];
                xs[chunk] = convert<T>(x);
                if (args.second_out && exists) store(args.second_out + offset(row, col), xs[chunk]);
            });
            float pivot = __shfl_sync(~0u, args.centres ? float(xs[0][0]) : 0, lane_index() & ROW_LANES), sum = 0,
                  squares = 0, mean, inverse;
            for_chunks([&](int chunk, int) {
                Values x = convert<float>(xs[chunk]);
                UNROLLED_FOR (int i = 0; i < 8; i++) sum += x[i] - pivot, squares += (x[i] - pivot) * (x[i] - pivot);
            });
            row_statistics(args.centres, float(args.cols), pivot, sum_across_lanes(sum, 4),
                           sum_across_lanes(squares, 4), args.epsilon, &mean, &inverse);
            if (!exists) return;
            for_chunks([&](int chunk, int col) {
                Values x = convert<float>(xs[chunk]), weight = parameter(args.weight, col, 1),
                       bias = parameter(args.bias, col, 0);
                UNROLLED_FOR (int i = 0; i < 8; i++) x[i] = standardized(x[i], mean, inverse) * weight[i] + bias[i];
                if (args.out) store(args.out + offset(row, col), convert<T>(x));
            });
            if (args.statistics && !first_col)
                store(args.statistics + int64_t(row) * ROW_ALIGNMENT, Vector<float, 2>{{mean, inverse}});
        });
    }

    DEVICE void store_part(float *parts, Values *sums) const {
        __shared__ Values partial[BLOCK_THREADS / 32][CHUNKS * ROW_LANES];
        if (!parts) return;
        __syncthreads();
        UNROLLED_FOR (int chunk = 0; chunk < CHUNKS; chunk++) {
            UNROLLED_FOR (int i = 0; i < 8; i++) sums[chunk][i] += __shfl_xor_sync(~0u, sums[chunk][i], ROW_LANES);
            if (lane_index() < ROW_LANES) partial[warp_index()][chunk * ROW_LANES + lane_index()] = sums[chunk];
        }
        __syncthreads();
        for (int col = threadIdx.x; col < args.cols; col += BLOCK_THREADS) {
            float total = 0;
            UNROLLED_FOR (int warp = 0; warp < BLOCK_THREADS / 32; warp++) total += partial[warp][col / 8][col % 8];
            parts[int64_t(blockIdx.x) * args.cols + col] = total;
        }
    }

    DEVICE void backwards() const {
        Values bias_sums[CHUNKS] = {}, weight_sums[CHUNKS] = {};
        for_rows([&](int row, bool exists) {
            Row gradients, xs, addends;
            fetch(gradients, args.gradient, row);
            fetch(xs, args.x, row);
            fetch(addends, args.addend, row);
            auto statistics = load<float, 2>(args.statistics + int64_t(row) * ROW_ALIGNMENT);
            // Calls visit(i, gradient, gradient times weight, standardised value).
            auto for_values = [&](int chunk, int col, auto visit) {
                Values gradient = convert<float>(gradients[chunk]), x = convert<float>(xs[chunk]),
                       weight = parameter(args.weight, col, 1);
                UNROLLED_FOR (int i = 0; i < 8; i++)
                    visit(i, gradient[i], gradient[i] * weight[i], standardized(x[i], statistics[0], statistics[1]));
            };
            float plain = 0, products = 0;
            if (exists)
                for_chunks([&](int chunk, int col) {
                    for_values(chunk, col, [&](int i, float gradient, float weighted, float standard) {
                        plain += weighted, products += weighted * standard;
                        bias_sums[chunk][i] += gradient, weight_sums[chunk][i] += gradient * standard;
                    });
                });
            plain = sum_across_lanes(plain, 4) * (args.centres / float(args.cols));
            products = sum_across_lanes(products, 4) / float(args.cols);
            if (!exists) return;
            for_chunks([&](int chunk, int col) {
                Values result = convert<float>(addends[chunk]);
                for_values(chunk, col, [&](int i, float, float weighted, float standard) {
                    result[i] += row_norm_slope(weighted, standard, statistics[1], plain, products);
                });
                if (args.out) store(args.out + offset(row, col), convert<T>(result));
                if (args.second_out) store(args.second_out + offset(row, col), convert<T>(dropped(result, row, col)));
            });
        });
        store_part(args.bias_parts, bias_sums);
        store_part(args.weight_parts, weight_sums);
    }
};

template <class T, int CHUNKS, bool BACKWARDS>
__global__ void __launch_bounds__(BLOCK_THREADS, (BACKWARDS ? 2 : 4) / (sizeof(T) / 2))
    norm_pass_kernel(const __grid_constant__ norm_pass_args args) {
    begin_kernel(args.run);
    NormPass<T, CHUNKS> pass{args};
    wait_for_previous(args.run);
    if constexpr (BACKWARDS)
        pass.backwards();
    else
        pass.forwards();
    stamp(args.run, 3);
}

template <class T, int CHUNKS = NORM_PASS_COLS / CHUNK> static kernel_choice choose_chunks(int cols, bool backwards) {
    if constexpr (CHUNKS > 2)
        if (cols <= (CHUNKS - 1) * CHUNK) return choose_chunks<T, CHUNKS - 1>(cols, backwards);
    return choose(backwards ? norm_pass_kernel<T, CHUNKS, true> : norm_pass_kernel<T, CHUNKS, false>);
}

kernel_choice CHOOSER(norm_pass)(int cols, bool backwards) {
    return with_narrow([&](auto type) {
        if constexpr (sizeof(type) < 8)
            return choose_chunks<decltype(type)>(cols, backwards);
        else
            return kernel_choice{}; // the planner leaves float64 to the chain
    });
}
