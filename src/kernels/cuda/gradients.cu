// The weight and bias gradients of many layers in one launch. They are stored, or go straight into the update.
#include "kernels/cuda/block_product.cuh"
#include "kernels/cuda/places.cuh"
#include "kernels/cuda/updating.cuh"

// A part of a job's rows.
struct RowShare {
    int first, count;
    DEVICE RowShare(const gradient_job &job, int part) {
        first = job.parts == 1 ? 0 : int(int64_t(job.rows) * part / job.parts);
        count = job.parts == 1 ? job.rows : int(int64_t(job.rows) * (part + 1) / job.parts) - first;
    }
};

template <class T, tile_size SIZE> struct GradientTile {
    using Block = BlockProduct<T, SIZE, true, true>;
    using E = Real<T>;
    static constexpr int WIDTH = Block::WIDTH, QUADS = WIDTH * WIDTH / 4 / BLOCK_THREADS,
                         BIAS_LANES = BLOCK_THREADS / WIDTH;

    const gradient_job &job;
    int part, first_row, first_col;
    Block block;
    Vector<E, 4> gradients[QUADS];
    Vector<E, 1> bias = {};

    DEVICE GradientTile(const gradient_job &job, int index) : job(job) {
        int across = (job.b_cols + WIDTH - 1) / WIDTH, down = (job.a_cols + WIDTH - 1) / WIDTH;
        first_col = index % across * WIDTH;
        first_row = index / across % down * WIDTH;
        part = index / across / down;
        RowShare rows(job, part);
        block = {tile_operand<T, true>(job.a, first_row, job.a_cols, rows.first),
                 tile_operand<T, true>(job.b, first_col, job.b_cols, rows.first), rows.count};
    }

    DEVICE int row(int quad) const { return first_row + (threadIdx.x + quad * BLOCK_THREADS) / (WIDTH / 4); }
    DEVICE int col() const { return first_col + threadIdx.x % (WIDTH / 4) * 4; }
    DEVICE bool owns(int quad) const { return row(quad) < job.a_cols && col() < job.b_cols; }
    DEVICE int64_t index(int quad) const {
        return (int64_t(part) * job.a_cols + row(quad)) * round_to(job.b_cols, ROW_ALIGNMENT) + col();
    }
    DEVICE int bias_index() const { return first_row + threadIdx.x / BIAS_LANES; }
    DEVICE bool owns_bias() const { return !first_col && threadIdx.x % BIAS_LANES == 0 && bias_index() < job.a_cols; }

    // Returns whether this thread's results are finite.
    DEVICE bool compute() {
        block.run([&](auto a, int length) {
            if (first_col) return;
#pragma unroll 8
            for (int k = threadIdx.x % BIAS_LANES; k < length; k += BIAS_LANES)
                bias[0] += E(a.element(threadIdx.x / BIAS_LANES, k));
        });
        if (!first_col) bias[0] = sum_across_lanes(bias[0], 4 - SIZE);
        bool finite = all_finite(bias);
        UNROLLED for (int quad = 0; quad < QUADS; quad++) {
            gradients[quad] = Block::template sums<4>(row(quad) - first_row, col() - first_col);
            finite &= all_finite(gradients[quad]);
        }
        return finite;
    }
};

template <class T> DEVICE void sum_columns(const run_args &run, const gradient_job &job, int index) {
    using E = Real<T>;
    int across = (job.a_cols + COLUMN_SUM_WIDTH - 1) / COLUMN_SUM_WIDTH, part = index / across,
        first_col = index % across * COLUMN_SUM_WIDTH;
    int shift = job.a_cols <= 8    ? 0
                : job.a_cols <= 16 ? 1
                : job.a_cols <= 32 ? 2
                                   : 3,
        group = threadIdx.x & ((1 << shift) - 1);
    int64_t row_bytes = int64_t(job.a.stride) * (job.a_is_narrow ? sizeof(T) : sizeof(E));
    RowShare rows(job, part);
    Vector<E, 8> sums = {};
    wait_for_previous(run);
    if (first_col + group * 8 < job.a_cols) {
#pragma unroll 4
        for (int row = threadIdx.x >> shift; row < rows.count; row += BLOCK_THREADS >> shift) {
            auto values =
                read_row<T, 8>(job.a.data + (rows.first + row) * row_bytes, job.a_is_narrow, first_col + group * 8);
            UNROLLED for (int i = 0; i < 8; i++) sums[i] += values[i];
        }
    }
    for (int step = 16; step >> shift; step >>= 1)
        UNROLLED for (int i = 0; i < 8; i++) sums[i] += __shfl_xor_sync(~0u, sums[i], step);
    E *partial = reinterpret_cast<E *>(shared_memory);
    if (lane_index() == group) store(partial + warp_index() * COLUMN_SUM_WIDTH + group * 8, sums);
    __syncthreads();
    if (threadIdx.x >= min(COLUMN_SUM_WIDTH, job.a_cols - first_col)) return;
    E total = 0;
    for (int warp = 0; warp < BLOCK_THREADS / 32; warp++) total += partial[warp * COLUMN_SUM_WIDTH + threadIdx.x];
    reinterpret_cast<E *>(job.stored.sums)[part * round_to(job.a_cols, ROW_ALIGNMENT) + first_col + threadIdx.x] =
        total;
    if (!isfinite(total)) raise_alarm(run, ALARM_NOT_FINITE);
}

template <class T, tile_size SIZE>
__global__ void __launch_bounds__(BLOCK_THREADS) store_gradients(const __grid_constant__ gradients_args args) {
    using E = Real<T>;
    stamp(args.run, 0);
    JobBlock own = find_job(args.block_ends, blockIdx.x);
    const gradient_job &job = args.jobs[own.job];
    if (!job.b.data) return sum_columns<T>(args.run, job, own.block);
    GradientTile<T, SIZE> tile(job, own.block);
    tile.block.start_early();
    wait_for_previous(args.run);
    if (!tile.compute()) raise_alarm(args.run, ALARM_NOT_FINITE);
    UNROLLED for (int quad = 0; quad < tile.QUADS; quad++) if (tile.owns(quad))
        store(job.stored.products + tile.index(quad) * sizeof(E), tile.gradients[quad]);
    if (job.stored.sums && tile.owns_bias())
        store(job.stored.sums + (tile.part * round_to(job.a_cols, ROW_ALIGNMENT) + tile.bias_index()) * sizeof(E),
              tile.bias);
    stamp(args.run, 3);
}

// Large operands leave it open whether a gradient overflows, and blocks cannot ask each other. So each computes all
// of them and comes to the same answer. That is slow, but takes values beyond 2^48.
template <class T, tile_size SIZE> __device__ __noinline__ alarm_level check_all_gradients(const gradients_args &args) {
    bool finite = true;
    for (int block = 0; block < args.block_ends[args.job_count - 1] && finite; block++) {
        JobBlock other = find_job(args.block_ends, block);
        GradientTile<T, SIZE> tile(args.jobs[other.job], other.block);
        __syncthreads();
        tile.block.start_early();
        finite = __syncthreads_and(tile.compute());
    }
    return finite ? ALARM_NONE : ALARM_NOT_FINITE;
}

template <class T, tile_size SIZE>
DEVICE alarm_level verdict(const gradients_args &args, uint64_t alarm, uint64_t run) {
    alarm_level level = alarm_in(alarm, run);
    return level == ALARM_LARGE ? check_all_gradients<T, SIZE>(args) : level;
}

template <class T, tile_size SIZE>
__global__ void __launch_bounds__(BLOCK_THREADS) apply_gradients(const __grid_constant__ gradients_args args) {
    using E = Real<T>;
    stamp(args.run, 0);
    run_clock clock = clock_of(args.run);
    if (blockIdx.x == 0) {
        wait_for_previous(args.run);
        uint64_t alarm = read_alarm(args.run);
        tally batch = add_tallies<E>(args.finish);
        finish_run(args.run, args.finish, clock.step, verdict<T, SIZE>(args, alarm, clock.run), batch);
        return stamp(args.run, 5);
    }
    JobBlock own = find_job(args.block_ends, blockIdx.x - 1);
    const gradient_job &job = args.jobs[own.job];
    GradientTile<T, SIZE> tile(job, own.block);
    tile.block.start_early();
    Weights<T, 4> weights[tile.QUADS];
    Weights<T, 1> bias;
    Rule<E> weight_rule, bias_rule;
    bool owns_bias = job.fused.bias.offset >= 0 && tile.owns_bias();
    UNROLLED for (int quad = 0; quad < tile.QUADS; quad++) if (tile.owns(quad)) weights[quad].fetch(
        args.spaces, job.fused.weights, tile.index(quad));
    if (owns_bias) bias.fetch(args.spaces, job.fused.bias, tile.bias_index());
    weight_rule.prepare(args.run, job.fused.weights.optimizer, clock.step);
    bias_rule = weight_rule;
    if (owns_bias && job.fused.bias.optimizer != job.fused.weights.optimizer)
        bias_rule.prepare(args.run, job.fused.bias.optimizer, clock.step);

    wait_for_previous(args.run);
    uint64_t alarm = read_alarm(args.run);
    tile.compute();
    stamp(args.run, 3);
    if (verdict<T, SIZE>(args, alarm, clock.run)) return;
    UNROLLED for (int quad = 0; quad < tile.QUADS; quad++) if (tile.owns(quad)) weights[quad].update(
        args.spaces, job.fused.weights, tile.index(quad), weight_rule, tile.gradients[quad]);
    if (owns_bias) bias.update(args.spaces, job.fused.bias, tile.bias_index(), bias_rule, tile.bias);
    stamp(args.run, 4);
}

template <class T, tile_size SIZE> static kernel_choice choose_gradients(bool is_fused, int64_t inner) {
    return choose(is_fused ? apply_gradients<T, SIZE> : store_gradients<T, SIZE>,
                  BlockProduct<T, SIZE, true, true>::shared_bytes(inner));
}

kernel_choice gradients_kernel_for(wick_type narrow, tile_size size, bool is_fused, int64_t inner) {
    return for_type(narrow, [&](auto type) {
        using T = decltype(type);
        return size == TILE_LARGE ? choose_gradients<T, TILE_LARGE>(is_fused, inner)
                                  : choose_gradients<T, TILE_MEDIUM>(is_fused, inner);
    });
}
