// What all kernels share: precisions, early launch, the clock and the alarm, and vector loads and stores.
#pragma once

#include "kernels/cuda/arguments.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/formulas/bookkeeping.h"

using bf16 = __nv_bfloat16;

// Kernels are templates over T, the type of products' operands. Everything else is computed in Real<T>.
template <class T> using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls pick with a value of the T that a wick_type stands for.
template <class Pick> kernel_choice for_type(wick_type narrow, Pick pick) {
    switch (narrow) {
    case WICK_BFLOAT16: return pick(bf16{});
    case WICK_FLOAT64: return pick(double{});
    default: return pick(float{});
    }
}

template <class Args> kernel_choice choose(void (*kernel)(Args), int shared_bytes = 0) {
    return {reinterpret_cast<const void *>(kernel), shared_bytes};
}

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE int round_to(int x, int power_of_two) { return (x + power_of_two - 1) & -power_of_two; }

// Notes when this block passed a point.
DEVICE void stamp(const run_args &run, int point) {
#ifdef WICK_TIMELINE
    if (threadIdx.x == 0 && run.timeline && blockIdx.x < TIMELINE_BLOCKS && point < TIMELINE_POINTS)
        run.timeline[blockIdx.x * TIMELINE_POINTS + point] = nanoseconds();
#endif
}

// A kernel may start while the one before it runs. It releases its own successor only after this wait, so before the
// wait everything but its predecessor's results is safe to read. Nothing may be written, and every block must wait.
DEVICE void wait_for_previous(const run_args &run) {
    stamp(run, 1);
    wait_for_previous_grid();
    release_next_grid();
    stamp(run, 2);
}

DEVICE run_clock clock_of(const run_args &run) {
    run_clock clock = run.clock;
    if (!run.replayed) return clock;
    const run_clock &base = run.state->replay_clock;
    return {base.seed, base.run + clock.run, base.step + clock.step, base.draws + clock.draws,
            base.cursor + clock.cursor};
}

DEVICE void raise_to(uint64_t *word, uint64_t value) { atomicMax(reinterpret_cast<unsigned long long *>(word), value); }

DEVICE void raise_alarm(const run_args &run, alarm_level level) {
    raise_to(&run.state->alarm, alarm_tag(clock_of(run).run, level));
}

DEVICE uint64_t read_alarm(const run_args &run) { return *static_cast<volatile uint64_t *>(&run.state->alarm); }

template <class E, int N> struct alignas(sizeof(E) * N < 16 ? sizeof(E) * N : 16) Vector {
    E at[N];
    DEVICE E &operator[](int i) { return at[i]; }
    DEVICE const E &operator[](int i) const { return at[i]; }
};

template <class To, class From, int N> DEVICE Vector<To, N> convert(const Vector<From, N> &from) {
    Vector<To, N> to;
    if constexpr (std::is_same_v<To, bf16> && std::is_same_v<From, float> && N % 2 == 0) {
        UNROLLED for (int i = 0; i < N; i += 2) * reinterpret_cast<__nv_bfloat162 *>(&to[i]) =
            __floats2bfloat162_rn(from[i], from[i + 1]);
    } else {
        UNROLLED for (int i = 0; i < N; i++) to[i] = static_cast<To>(from[i]);
    }
    return to;
}

// Whole vectors move as words, or the compiler would move 16-bit elements one by one.
template <int BYTES>
using Word =
    std::conditional_t<BYTES >= 16, uint4,
                       std::conditional_t<BYTES == 8, uint2, std::conditional_t<BYTES == 4, uint32_t, uint16_t>>>;

template <class V> DEVICE void copy_words(void *to, const void *from) {
    using W = Word<sizeof(V)>;
    UNROLLED for (int i = 0; i < int(sizeof(V) / sizeof(W)); i++) static_cast<W *>(to)[i] =
        static_cast<const W *>(from)[i];
}

template <class E, int N> DEVICE Vector<E, N> load(const void *from) {
    Vector<E, N> loaded;
    copy_words<Vector<E, N>>(&loaded, from);
    return loaded;
}

template <class E, int N> DEVICE void store(void *to, const Vector<E, N> &values) {
    copy_words<Vector<E, N>>(to, &values);
}

template <class E, int N> DEVICE bool all_below(const Vector<E, N> &values, E limit) {
    bool below = true;
    UNROLLED for (int i = 0; i < N; i++) below &= fabs(values[i]) < limit;
    return below;
}

template <class E, int N> DEVICE bool all_finite(const Vector<E, N> &values) { return all_below(values, E(INFINITY)); }

// Zeroes the values that lie beyond a row's end.
template <class E, int N> DEVICE void clear_from(Vector<E, N> &values, int count) {
    UNROLLED for (int i = 0; i < N; i++) values[i] = i < count ? values[i] : E(0);
}

// Combines a value over aligned groups of 2^shift lanes. All 32 lanes must call it.
template <class E, class Combine> DEVICE E across_lanes(E value, int shift, Combine combine) {
    for (int step = 1 << shift >> 1; step; step >>= 1) value = combine(value, __shfl_xor_sync(~0u, value, step));
    return value;
}

template <class E> DEVICE E sum_across_lanes(E value, int shift) {
    return across_lanes(value, shift, [](E a, E b) { return a + b; });
}

// Which of a launch's jobs a block belongs to, and its number within that job.
struct JobBlock {
    int job, block;
};

DEVICE JobBlock find_job(const int32_t *block_ends, int block) {
    int job = 0;
    while (block >= block_ends[job]) job++;
    return {job, block - (job ? block_ends[job - 1] : 0)};
}
