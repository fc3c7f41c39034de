// The update's stored form: gradients are collected and checked, and then applied.
#include "kernels/cuda/updating.cuh"

template <class T, class E = Real<T>>
__global__ void __launch_bounds__(BLOCK_THREADS) collect_kernel(const __grid_constant__ collect_args args) {
    constexpr int AT_ONCE = 8;
    __shared__ Vector<E, 4> partial[BLOCK_THREADS];
    begin_kernel(args.run);
    JobBlock own = search_job(args.block_ends, args.job_count, blockIdx.x);
    const collect_job &job = args.jobs[own.job];
    int lanes = collect_lanes(job.all_parts), width = BLOCK_THREADS / lanes, lane = threadIdx.x / width;
    int stride = round_to(job.cols, ROW_ALIGNMENT);
    int64_t size = int64_t(job.rows) * stride, index = (int64_t(own.block) * width + threadIdx.x % width) * 4;
    const char *later_terms = job.before - (job.before ? job.parts * size * sizeof(E) : 0);
    Vector<E, 4> sum = {};
    auto add = [&](const Vector<E, 4> &term) {
        UNROLLED_FOR (int i = 0; i < 4; i++) sum[i] += term[i];
    };
    wait_for_previous(args.run);

#pragma unroll 1
    for (int first = lane; first < (index < size ? job.all_parts : 0); first += AT_ONCE * lanes) {
        Vector<E, 4> terms[AT_ONCE] = {};
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
            if (int part = first + i * lanes; part < job.all_parts)
                terms[i] = load<E, 4>((part < job.parts ? job.terms : later_terms) + (part * size + index) * sizeof(E));
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) add(terms[i]);
    }
    if (lanes > 1) {
        partial[threadIdx.x] = sum;
        __syncthreads();
        for (int other = 1; other < lanes && !lane; other++) add(partial[other * width + threadIdx.x]);
    }
    if (lane || index >= size) return;
    if (job.factor)
        UNROLLED_FOR (int i = 0; i < 4; i++) sum[i] *= *reinterpret_cast<const E *>(job.factor);
    if (job.cols < stride) clear_from(sum, job.cols - int(index) % stride);
    store(job.sum + index * sizeof(E), sum);
    if (job.is_checked && !all_finite(sum)) raise_alarm(args.run, ALARM_NOT_FINITE);
    stamp(args.run, 3);
}

template <class T, class E = Real<T>>
__global__ void __launch_bounds__(BLOCK_THREADS) squares_kernel(const __grid_constant__ squares_args args) {
    constexpr int AT_ONCE = 8;
    begin_kernel(args.run);
    int pieces = args.piece_ends[args.job_count - 1], share = (pieces + SQUARE_PARTS - 1) / SQUARE_PARTS;
    int piece = blockIdx.x * share, end = min(piece + share, pieces);
    JobBlock own = search_job(args.piece_ends, args.job_count, piece);
    squares_job job = args.jobs[own.job];
    double sum = 0;
    wait_for_previous(args.run);
#pragma unroll 1
    while (piece < end) {
        Vector<E, 4> values[AT_ONCE] = {};
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++, piece++, own.block++) {
            if (piece < end && own.block * BLOCK_THREADS >= job.quads) job = args.jobs[++own.job], own.block = 0;
            if (int quad = own.block * BLOCK_THREADS + threadIdx.x; piece < end && quad < job.quads)
                values[i] = load<E, 4>(job.gradient + int64_t(quad) * 4 * sizeof(E));
        }
        UNROLLED_FOR (int i = 0; i < AT_ONCE * 4; i++) sum += double(values[i / 4][i % 4]) * values[i / 4][i % 4];
    }
    sum = sum_over_block(sum);
    double &total = args.run.state->squares[blockIdx.x];
    if (threadIdx.x == 0) total = args.adds ? total + sum : sum;
    stamp(args.run, 3);
}

// Calls visit(i, the index of its first value) for this thread's quads.
template <class Visit> DEVICE void for_own_quads(const update_job &job, int block, Visit visit) {
    UNROLLED_FOR (int i = 0; i < UPDATE_QUADS; i++)
        if (int quad = (block * UPDATE_QUADS + i) * BLOCK_THREADS + threadIdx.x; quad < job.quads)
            visit(i, int64_t(quad) * 4);
}

template <class T> DEVICE void update_block(const update_args &args, const update_job &job, int block) {
    using E = Real<T>;
    static_assert(int(SQUARE_PARTS) == BLOCK_THREADS, "each thread reads one part");
    run_clock clock = clock_of(args.run);
    Weights<T, 4> weights[UPDATE_QUADS];
    Vector<E, 4> gradients[UPDATE_QUADS];
    Rule<E> rule;
    for_own_quads(job, block, [&](int i, int64_t index) { weights[i].fetch(args.spaces, job.target, index); });
    rule.prepare(args.run, job.target, clock.step);
    wait_for_previous(args.run);
    for_own_quads(job, block,
                  [&](int i, int64_t index) { gradients[i] = load<E, 4>(job.gradient + index * sizeof(E)); });
    uint64_t alarm = read_alarm(args.run);
    if (job.target.flags & UPDATE_CLIPS)
        clip_rule(args.run.state, job.target.optimizer, sum_over_block(args.run.state->squares[threadIdx.x]),
                  rule.coefficients);
    if (alarm_in(alarm, clock.run) >= ALARM_NOT_FINITE) return;
    for_own_quads(job, block,
                  [&](int i, int64_t index) { weights[i].update(args.spaces, job.target, index, rule, gradients[i]); });
}

template <class T> DEVICE void blend_or_pack(const update_args &args, const update_job &job, int block) {
    using E = Real<T>;
    uint64_t run = clock_of(args.run).run;
    wait_for_previous(args.run);
    for_own_quads(job, block, [&](int, int64_t index) {
        char *place = args.spaces.weights + job.target.offset + index * sizeof(E);
        Weights<T, 4> own{load<E, 4>(place)};
        if (job.target.optimizer == ONLY_PACK) return own.pack(args.spaces, job.target, index);
        auto latest = load<E, 4>(job.gradient + index * sizeof(E));
        UNROLLED_FOR (int i = 0; i < 4; i++) blend(&own.weights[i], latest[i], E(job.share));
        clear_from(own.weights, job.cols - int(index));
        if (alarm_in(read_alarm(args.run), run) < ALARM_NOT_FINITE) store(place, own.weights);
    });
}

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS, sizeof(T) == 8 ? 1 : 3)
    update_kernel(const __grid_constant__ update_args args) {
    begin_kernel(args.run);
    if (args.finish.is_wanted && blockIdx.x == 0)
        return finish_run<Real<T>>(args.run, args.finish, [](alarm_level level) { return level; });
    JobBlock own = search_job(args.block_ends, args.job_count, blockIdx.x - args.finish.is_wanted);
    if (args.jobs[own.job].target.optimizer >= 0)
        update_block<T>(args, args.jobs[own.job], own.block);
    else
        blend_or_pack<T>(args, args.jobs[own.job], own.block);
    stamp(args.run, 3);
}

// At the end of a graph, it can also tell the host through its doorbell that all before it is done.
template <class T>
__global__ void __launch_bounds__(HAS_WARPGROUPS ? WARPGROUP_THREADS : 32) set_replay_clock(const run_args run) {
    run_clock clock = clock_of(run);
    wait_for_previous(run);
    run.state->replay_clock = clock;
    if (!run.doorbell) return;
    __threadfence_system();
    *static_cast<volatile uint32_t *>(run.doorbell) = 1;
}

kernel_choice CHOOSER(collect)() { return choose(collect_kernel<Narrow>); }

kernel_choice CHOOSER(squares)() { return choose(squares_kernel<Narrow>); }

kernel_choice CHOOSER(update)() { return choose(update_kernel<Narrow>); }

kernel_choice CHOOSER(clock)() { return choose(set_replay_clock<Narrow>); }
