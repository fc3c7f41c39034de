// The update's stored form: gradients are collected and checked, and then applied.
#include "kernels/cuda/updating.cuh"

template <class E>
__global__ void __launch_bounds__(BLOCK_THREADS) collect_kernel(const __grid_constant__ collect_args args) {
    constexpr int AT_ONCE = 8;
    __shared__ Vector<E, 4> partial[BLOCK_THREADS];
    begin_kernel(args.run);
    JobBlock own = find_job(args.block_ends, blockIdx.x);
    const collect_job &job = args.jobs[own.job];
    int lanes = job.parts >= COLLECT_LANES ? COLLECT_LANES : 1, width = BLOCK_THREADS / lanes,
        lane = threadIdx.x / width;
    int stride = round_to(job.cols, ROW_ALIGNMENT);
    int64_t size = int64_t(job.rows) * stride, index = (int64_t(own.block) * width + threadIdx.x % width) * 4;
    Vector<E, 4> sum = {};
    auto add = [&](const Vector<E, 4> &term) {
        UNROLLED_FOR (int i = 0; i < 4; i++) sum[i] += term[i];
    };
    wait_for_previous(args.run);
    if (index < size && job.before && !lane) sum = load<E, 4>(job.before + index * sizeof(E));
#pragma unroll 1
    for (int first = lane; first < (index < size ? job.parts : 0); first += AT_ONCE * lanes) {
        Vector<E, 4> terms[AT_ONCE] = {};
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
            if (first + i * lanes < job.parts)
                terms[i] = load<E, 4>(job.terms + ((first + i * lanes) * size + index) * sizeof(E));
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) add(terms[i]);
    }
    if (lanes > 1) {
        partial[threadIdx.x] = sum;
        __syncthreads();
        for (int other = 1; other < lanes && !lane; other++) add(partial[other * width + threadIdx.x]);
    }
    if (lane || index >= size) return;
    if (job.cols < stride) clear_from(sum, job.cols - int(index) % stride);
    store(job.sum + index * sizeof(E), sum);
    if (job.is_checked && !all_finite(sum)) raise_alarm(args.run, ALARM_NOT_FINITE);
    stamp(args.run, 3);
}

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS) update_kernel(const __grid_constant__ update_args args) {
    using E = Real<T>;
    begin_kernel(args.run);
    if (args.finish.is_wanted && blockIdx.x == 0)
        return finish_run<E>(args.run, args.finish, [](alarm_level level) { return level; });
    run_clock clock = clock_of(args.run);
    JobBlock own = find_job(args.block_ends, blockIdx.x - args.finish.is_wanted);
    const update_job &job = args.jobs[own.job];
    int64_t quad = int64_t(own.block) * BLOCK_THREADS + threadIdx.x, index = quad * 4;
    bool updates = job.target.optimizer >= 0;
    Weights<T, 4> weights;
    Rule<E> rule;
    if (updates && quad < job.quads) {
        weights.fetch(args.spaces, job.target, index);
        rule.prepare(args.run, job.target.optimizer, clock.step);
    }
    wait_for_previous(args.run);
    if (quad >= job.quads) return;
    if (updates) {
        auto gradient = load<E, 4>(job.gradient + index * sizeof(E));
        if (alarm_in(read_alarm(args.run), clock.run) < ALARM_NOT_FINITE)
            weights.update(args.spaces, job.target, index, rule, gradient);
    } else if (job.target.optimizer == ONLY_BLEND) {
        char *running = args.spaces.weights + job.target.offset + index * sizeof(E);
        auto latest = load<E, 4>(job.gradient + index * sizeof(E)), blended = load<E, 4>(running);
        UNROLLED_FOR (int i = 0; i < 4; i++) blend(&blended[i], latest[i], E(job.share));
        clear_from(blended, job.cols - int(index));
        if (alarm_in(read_alarm(args.run), clock.run) < ALARM_NOT_FINITE) store(running, blended);
    } else {
        weights.weights = load<E, 4>(args.spaces.weights + job.target.offset + index * sizeof(E));
        weights.pack(args.spaces, job.target, index);
    }
    stamp(args.run, 3);
}

__global__ void set_replay_clock(const run_args run) { run.state->replay_clock = run.clock; }

kernel_choice collect_kernel_for(wick_type narrow) {
    return for_type(narrow, [](auto type) { return choose(collect_kernel<Real<decltype(type)>>); });
}

kernel_choice update_kernel_for(wick_type narrow) {
    return for_type(narrow, [](auto type) { return choose(update_kernel<decltype(type)>); });
}

kernel_choice clock_kernel(void) { return choose(set_replay_clock); }
