// The weight and bias gradients of many layers in one launch. They are stored, or go straight into the update.
#include "kernels/cuda/block_product.cuh"
#include "kernels/cuda/column_sums.cuh"
#include "kernels/cuda/updating.cuh"

// A bias gradient is the product with a column of ones.
template <class T>
static __device__ const Vector<uint64_t, 2> one = {{sizeof(T) == 8           ? 0x3ff0000000000000u
                                                    : sizeof(T) == 4         ? 0x3f800000u
                                                    : std::is_same_v<T, f16> ? 0x3c00u
                                                                             : 0x3f80u}};

template <class T, tile_size SIZE> struct GradientTile {
    using Block = BlockProduct<T, SIZE, true, true>;
    static constexpr int HEIGHT = Block::HEIGHT, WIDTH = Block::WIDTH, QUADS = HEIGHT * WIDTH / 4 / BLOCK_THREADS,
                         QUAD_ROWS = HEIGHT / QUADS;

    int first_row, first_col, part;
    Block block;
    int owned_rows;      // from this thread's first on
    int64_t first_index; // of its first quad of values
    int stride;

    static DEVICE int across(const gradient_job &job) { return (job.b_cols + WIDTH - 1) / WIDTH; }
    static DEVICE int down(const gradient_job &job) { return (job.a_cols + HEIGHT - 1) / HEIGHT; }
    static DEVICE int row() { return threadIdx.x / (WIDTH / 4); }
    static DEVICE int col() { return threadIdx.x % (WIDTH / 4) * 4; }

    DEVICE Block block_for(const gradient_job &job) const {
        RowShare rows(job, part);
        operand_args a = job.a.data ? job.a : operand_args{reinterpret_cast<const char *>(&one<T>), 0, true};
        return {{a, first_row, job.a_cols, rows.count, rows.first},
                {job.b, first_col, job.b_cols, rows.count, rows.first},
                rows.count};
    }

    DEVICE GradientTile(const gradient_job &job, int index)
        : first_row(index / across(job) % down(job) * HEIGHT), first_col(index % across(job) * WIDTH),
          part(index / across(job) / down(job)), block(block_for(job)) {
        stride = round_to(job.b_cols, ROW_ALIGNMENT);
        owned_rows = first_col + col() < job.b_cols ? job.a_cols - first_row - row() : 0;
        first_index = (int64_t(part) * job.a_cols + first_row + row()) * stride + first_col + col();
    }

    // Calls visit(quad, its index in the result) for the groups of four values that this thread owns.
    template <class Visit> DEVICE void for_quads(Visit visit) const {
        UNROLLED_FOR (int quad = 0; quad < QUADS; quad++)
            if (quad * QUAD_ROWS < owned_rows) visit(quad, first_index + quad * QUAD_ROWS * stride);
    }

    DEVICE Reals<T, 4> gradient(int quad) const { return block.template sums<4>(row() + quad * QUAD_ROWS, col()); }
};

template <class T, tile_size SIZE> constexpr int BLOCKS_AT_ONCE = sizeof(T) == 8 || SIZE == TILE_HUGE ? 1 : 2;

// A large tile would be wasted on a column of ones, so the first across can also sum its left operand's columns.
template <class T, tile_size SIZE>
DEVICE void run_with_bias(const run_args &run, const gradient_job &job, const GradientTile<T, SIZE> &tile) {
    using Left = typename GradientTile<T, SIZE>::Block::A;
    constexpr int N = 16 / sizeof(T);
    __shared__ Vector<Real<T>, N> partial[BLOCK_THREADS];
    bool sums_bias = job.bias && !tile.first_col;
    Vector<Real<T>, N> own = {};
    tile.block.run([&](const auto &own_piece) {
        UNROLLED_FOR (int index = 0; index < Left::ROWS / Left::ROWS_AT_ONCE; index++) {
            Vector<float, N> piece = own_piece(index);
            UNROLLED_FOR (int i = 0; i < N; i++) own[i] += piece[i];
        }
    });
    if (!sums_bias) return;
    partial[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x >= min(tile.HEIGHT, job.a_cols - tile.first_row)) return;
    Real<T> total = 0;
    UNROLLED_FOR (int row = 0; row < Left::ROWS_AT_ONCE; row++)
        total += partial[row * Left::PIECES + threadIdx.x / N][threadIdx.x % N];
    reinterpret_cast<Real<T> *>(
        job.bias)[tile.part * round_to(job.a_cols, ROW_ALIGNMENT) + tile.first_row + threadIdx.x] = total;
    if (!isfinite(total)) raise_alarm(run, ALARM_NOT_FINITE);
}

template <class T, tile_size SIZE>
__global__ void __launch_bounds__(BLOCK_THREADS, (BLOCKS_AT_ONCE<T, SIZE>))
    store_gradients(const __grid_constant__ gradients_args args) {
    begin_kernel(args.run);
    JobBlock own = find_job(args.block_ends, blockIdx.x);
    const gradient_job &job = args.jobs[own.job];
    if (job.b_is_wide) return sum_columns<T>(args.run, job, own.block);
    GradientTile<T, SIZE> tile(job, own.block);
    tile.block.start_early();
    wait_for_previous(args.run);
    tile.block.start_late();
    if constexpr (SIZE >= TILE_LARGE && sizeof(T) == 4)
        run_with_bias(args.run, job, tile);
    else
        tile.block.run();
    bool finite = true;
    tile.for_quads([&](int quad, int64_t index) {
        store(job.stored + index * sizeof(Real<T>), tile.gradient(quad));
        finite &= all_finite(tile.gradient(quad));
    });
    if (!finite) raise_alarm(args.run, ALARM_NOT_FINITE);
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
        tile.block.start_late();
        tile.block.run();
        tile.for_quads([&](int quad, int64_t) { finite &= all_finite(tile.gradient(quad)); });
        finite = __syncthreads_and(finite);
    }
    return finite ? ALARM_NONE : ALARM_NOT_FINITE;
}

template <class T, tile_size SIZE> __device__ __noinline__ void apply_if_finite(const gradients_args &args);

// Unless it has been CHECKED, an alarm sends it there.
template <class T, tile_size SIZE, bool CHECKED> DEVICE void apply_tile(const gradients_args &args) {
    run_clock clock = clock_of(args.run);
    JobBlock own = find_job(args.block_ends, blockIdx.x - 1);
    const gradient_job &job = args.jobs[own.job];
    const update_target target = {job.offset, job.packed_offset, job.optimizer, job.flags};
    GradientTile<T, SIZE> tile(job, own.block);
    Weights<T, 4> weights[tile.QUADS];
    Rule<Real<T>> rule;
    auto fetch = [&](int quad, int64_t index) { weights[quad].fetch(args.spaces, target, index); };
    tile.block.start_early();
    if (tile.QUADS <= 2) tile.for_quads(fetch);
    rule.prepare(args.run, target, clock.step);

    wait_for_previous(args.run);
    tile.block.start_late();
    uint64_t alarm = read_alarm(args.run);
    tile.block.run();
    stamp(args.run, 3);
    if constexpr (!CHECKED)
        if (alarm > alarm_tag(clock.run, ALARM_NONE)) {
            if (alarm == alarm_tag(clock.run, ALARM_LARGE)) apply_if_finite<T, SIZE>(args);
            return;
        }
    if (tile.QUADS > 2) tile.for_quads(fetch);
    tile.for_quads(
        [&](int quad, int64_t index) { weights[quad].update(args.spaces, target, index, rule, tile.gradient(quad)); });
    stamp(args.run, 4);
}

template <class T, tile_size SIZE> __device__ __noinline__ void apply_if_finite(const gradients_args &args) {
    if (check_all_gradients<T, SIZE>(args) == ALARM_NONE) apply_tile<T, SIZE, true>(args);
}

template <class T, tile_size SIZE>
__global__ void __launch_bounds__(BLOCK_THREADS, (BLOCKS_AT_ONCE<T, SIZE>))
    apply_gradients(const __grid_constant__ gradients_args args) {
    begin_kernel(args.run);
    if (blockIdx.x) return apply_tile<T, SIZE, false>(args);
    finish_run<Real<T>>(args.run, args.finish, [&](alarm_level level) {
        return level == ALARM_LARGE ? check_all_gradients<T, SIZE>(args) : level;
    });
}

template <class T, tile_size SIZE> static kernel_choice choose_gradients(bool is_fused, int64_t inner) {
    return choose(is_fused ? apply_gradients<T, SIZE> : store_gradients<T, SIZE>,
                  BlockProduct<T, SIZE, true, true>::shared_bytes(inner));
}

kernel_choice CHOOSER(gradients)(tile_size size, bool is_fused, int64_t inner) {
    return with_narrow([&](auto type) {
        using T = decltype(type);
        if constexpr (sizeof(T) == 4)
            if (size == TILE_HUGE)
                return choose(store_gradients<T, TILE_HUGE>,
                              BlockProduct<T, TILE_HUGE, true, true>::shared_bytes(inner));
        if (size == TILE_WIDE) return choose_gradients<T, TILE_WIDE>(is_fused, inner);
        return size == TILE_LARGE ? choose_gradients<T, TILE_LARGE>(is_fused, inner)
                                  : choose_gradients<T, TILE_MEDIUM>(is_fused, inner);
    });
}
