// What all kernels share: precisions, early launch, the clock and the alarm, and vector loads and stores.
#pragma once

#include "kernels/cuda/choosers.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/warpgroups.cuh"
#include "kernels/formulas/bookkeeping.h"

using bf16 = __nv_bfloat16;
using f16 = __half;
using f32 = float;
using f64 = double;

// A float32 that products round to 11 bits.
struct tf32 {
    float value;
    tf32() = default;
    DEVICE tf32(float x) : value(x) {}
    DEVICE operator float() const { return value; }
};

// Kernels are templates over T, the type of products' operands. Everything else is computed in Real<T>.
template <class T> using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Each file is compiled once for each T, so that a process loads only the code of the precision that it uses.
using Narrow = WICK_NARROW;
#define CHOOSER(name) CHOOSER_IN(WICK_NARROW, name)

// Inside `pick`, a branch that a type does not take is not compiled.
template <class Pick> static kernel_choice with_narrow(Pick pick) { return pick(Narrow{}); }

template <class Args> kernel_choice choose(void (*kernel)(Args), int shared_bytes = 0) {
    return {reinterpret_cast<const void *>(kernel), shared_bytes};
}

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE int log2_of(int power_of_two) { return 31 - __clz(power_of_two); }
DEVICE int round_to(int x, int power_of_two) { return (x + power_of_two - 1) & -power_of_two; }

// Notes when this block passed a point.
DEVICE void stamp(const run_args &run, int point) {
#ifdef WICK_TIMELINE
    if (threadIdx.x == 0 && run.timeline && blockIdx.x < TIMELINE_BLOCKS && point < TIMELINE_POINTS)
        run.timeline[blockIdx.x * TIMELINE_POINTS + point] = nanoseconds();
#endif
}

DEVICE void begin_kernel(const run_args &run) {
    if (run.releases_at_once) release_next_grid();
    stamp(run, 0);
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
    return {base.seed,  base.run + clock.run,          base.step + clock.step, base.draws + clock.draws,
            base.epoch, base.position + clock.position};
}

DEVICE void raise_to(uint64_t *word, uint64_t value) { atomicMax(reinterpret_cast<unsigned long long *>(word), value); }

// Out of line, since it is rare and kernels are bound by fetching their instructions.
static __device__ __noinline__ void raise_alarm(const run_args &run, alarm_level level) {
    raise_to(&run.state->alarm, alarm_tag(clock_of(run).run, level));
}

static __device__ __noinline__ void report_label(const run_args &run, int node, int32_t label) {
    raise_to(&run.state->bad_label, label_report(node, label));
    raise_alarm(run, ALARM_BAD_LABEL);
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
        UNROLLED_FOR (int i = 0; i < N; i += 2)
            *reinterpret_cast<__nv_bfloat162 *>(&to[i]) = __floats2bfloat162_rn(from[i], from[i + 1]);
    } else if constexpr (std::is_same_v<To, f16> && std::is_same_v<From, float> && N % 2 == 0) {
        UNROLLED_FOR (int i = 0; i < N; i += 2)
            *reinterpret_cast<__half2 *>(&to[i]) = __floats2half2_rn(from[i], from[i + 1]);
    } else if constexpr (std::is_same_v<To, float> && std::is_same_v<From, bf16> && N % 2 == 0) {
        UNROLLED_FOR (int i = 0; i < N; i += 2) {
            uint32_t pair = *reinterpret_cast<const uint32_t *>(&from[i]);
            to[i] = __uint_as_float(pair << 16);
            to[i + 1] = __uint_as_float(pair & 0xffff0000);
        }
    } else {
        UNROLLED_FOR (int i = 0; i < N; i++) to[i] = static_cast<To>(from[i]);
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
    UNROLLED_FOR (int i = 0; i < int(sizeof(V) / sizeof(W)); i++)
        static_cast<W *>(to)[i] = static_cast<const W *>(from)[i];
}

template <class E, int N> DEVICE Vector<E, N> load(const void *from) {
    Vector<E, N> loaded;
    copy_words<Vector<E, N>>(&loaded, from);
    return loaded;
}

template <class E, int N> DEVICE void store(void *to, const Vector<E, N> &values) {
    copy_words<Vector<E, N>>(to, &values);
}

// Eight values of a product's result, as the left operand of the next.
template <class T> DEVICE Fragment fragment_of(const float *values) {
    Vector<float, 8> wide;
    UNROLLED_FOR (int i = 0; i < 8; i++) wide[i] = values[i];
    Vector<T, 8> narrow = convert<T>(wide);
    Fragment f;
    memcpy(&f, &narrow, sizeof f);
    return f;
}

// Reads a struct among the arguments all at once, not field by field as each is needed.
template <class S> DEVICE S in_registers(const S &from) {
    uint2 words[sizeof(S) / sizeof(uint2)];
    UNROLLED_FOR (int i = 0; i < int(sizeof(S) / sizeof(uint2)); i++)
        words[i] = reinterpret_cast<const uint2 *>(&from)[i];
    S copy;
    memcpy(&copy, words, sizeof copy);
    return copy;
}

template <class E, int N> DEVICE bool all_below(const Vector<E, N> &values, E limit) {
    bool below = true;
    UNROLLED_FOR (int i = 0; i < N; i++) below &= fabs(values[i]) < limit;
    return below;
}

template <class E, int N> DEVICE bool all_finite(const Vector<E, N> &values) { return all_below(values, E(INFINITY)); }

// Zeroes the values that lie beyond a row's end.
template <class E, int N> DEVICE void clear_from(Vector<E, N> &values, int count) {
    UNROLLED_FOR (int i = 0; i < N; i++) values[i] = i < count ? values[i] : E(0);
}

// Calls visit(distance) for the shuffles within aligned groups of 2^shift lanes, where shift is 3 to 5.
template <class Visit> DEVICE void for_lane_distances(int shift, Visit visit) {
    UNROLLED_FOR (int apart = 1; apart < 32; apart *= 2)
        if (apart < 8 || apart >> shift == 0) visit(apart);
}

// Combines a value over such a group. All 32 lanes must call it.
template <class E, class Combine> DEVICE E across_lanes(E value, int shift, Combine combine) {
    for_lane_distances(shift, [&](int apart) { value = combine(value, __shfl_xor_sync(~0u, value, apart)); });
    return value;
}

// Whole-number division takes some 25 instructions, and this 6.
DEVICE uint32_t quotient(uint32_t number, uint32_t divisor) {
    return number < 1 << 20 ? uint32_t((float(number) + 0.5f) / float(divisor)) : number / divisor;
}

// Divides a number below 2^15, given reciprocal_of(divisor).
DEVICE int divide(int number, uint32_t reciprocal) { return int(__umulhi(2 * number, reciprocal)); }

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

// The same among many jobs.
DEVICE JobBlock search_job(const int32_t *block_ends, int count, int block) {
    int job = 0;
    UNROLLED_FOR (int step = MAX_TENSOR_JOBS / 2; step; step /= 2)
        if (job + step < count && block >= block_ends[job + step - 1]) job += step;
    return {job, block - (job ? block_ends[job - 1] : 0)};
}

// Every thread gets the sum. A kernel may call it once.
DEVICE double sum_over_block(double own) {
    __shared__ double partial[BLOCK_THREADS / 32];
    own = sum_across_lanes(own, 5);
    if (lane_index() == 0) partial[warp_index()] = own;
    __syncthreads();
    return sum_across_lanes(partial[lane_index() % 8], 3);
}
