// Stands in for src/kernels/cuda/ptx.cuh, and for what nvcc provides, when kernels are compiled as plain C++.
#pragma once

#include "emulator.h"

#include <algorithm>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <nv/target>
#include <string.h>
#include <type_traits>

#define QUALIFIERS static inline
#include <curand_philox4x32_x.h>

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)
#define __grid_constant__
#define __noinline__
#define __builtin_assume(...)
#define __CUDA_ARCH__ 800
#define DEVICE inline
#define UNROLLED_FOR for

inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline uint32_t umax(uint32_t a, uint32_t b) { return std::max(a, b); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
inline void __syncthreads() { emulate_barrier(blockDim.x, 1); }
inline int __syncthreads_and(int condition) { return emulate_barrier(blockDim.x, condition); }
inline void __syncwarp() { emulate_exchange("", 0); }
inline void __threadfence() {}
inline void __threadfence_system() {}

template <class To, class From> To same_bits(const From &from) {
    To to;
    memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}
inline uint32_t __float_as_uint(float x) { return same_bits<uint32_t>(x); }
inline float __uint_as_float(uint32_t x) { return same_bits<float>(x); }

inline void atomicMax(unsigned long long *word, unsigned long long value) { *word = std::max(*word, value); }
inline unsigned atomicAdd(unsigned *word, unsigned value) { return (*word += value) - value; }

template <class E> E __shfl_sync(unsigned, E value, int lane) {
    return same_bits<E>(emulate_exchange(&value, sizeof value)[lane]);
}
template <class E> E __shfl_xor_sync(unsigned mask, E value, int apart) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ apart);
}

inline unsigned __ballot_sync(unsigned, int condition) {
    const lane_words *lanes = emulate_exchange(&condition, sizeof condition);
    unsigned mask = 0;
    for (int lane = 0; lane < 32; lane++) mask |= unsigned(lanes[lane][0] != 0) << lane;
    return mask;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
template <class E> E cospi(E x) { return E(cos(M_PI * x)); }
template <class E> E sinpi(E x) { return E(sin(M_PI * x)); }

inline uint64_t nanoseconds() { return 0; }
inline void wait_for_previous_grid() {}
inline void release_next_grid() {}

inline char *pinned_shared_memory(unsigned = 1) { return shared_memory; }
inline unsigned shared_address(const void *pointer) { return static_cast<const char *>(pointer) - shared_memory; }
inline void prefetch_to_cache(const char *) {}
inline void keep(uint32_t) {}
inline void copy_async(char *to, const char *from, int bytes) { emulate_copy(to, from, bytes, 16); }
template <int BYTES> void copy_or_clear(char *to, const char *from, bool exists) {
    emulate_copy(to, from, exists * BYTES, BYTES);
}
inline void commit_copies() { emulate_commit(); }
template <int STILL_PENDING> void wait_for_copies() { emulate_wait(STILL_PENDING); }

template <int THREADS> void sync_first_threads(bool here = true) {
    if (here) emulate_barrier(THREADS, 1);
}
inline void make_gate(uint64_t *gate, int count) { emulate_gate(gate, count); }
inline void arrive_at(uint64_t *gate) { emulate_arrival(gate, 1, 0); }
inline void arrive_after_copies(uint64_t *) { emulate_check(false, "the emulator copies whole boxes"); }
inline void wait_at(uint64_t *gate, int parity) { emulate_wait_at(gate, parity); }

constexpr bool HAS_TENSOR_CORES = true;

struct Fragment {
    uint32_t word[4];
};

template <bool TRANSPOSED> Fragment load_matrices(const char *row) {
    emulate_check(uintptr_t(row) % 16 == 0, "a matrix row is misaligned");
    const lane_words *rows = emulate_exchange(row, 16);
    int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    Fragment f;
    for (int i = 0; i < 4; i++) {
        auto half = [&](int r) { return rows[8 * i + r][group / 2] >> group % 2 * 16 & 0xffff; };
        f.word[i] = TRANSPOSED ? half(2 * member) | half(2 * member + 1) << 16 : rows[8 * i + group][member];
    }
    return f;
}

struct int8_pair {
    uint16_t bits;
};

inline int dot_bytes(uint32_t a, uint32_t b) {
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
    return sum;
}

inline void add_whole(float &sum, int term) { sum = same_bits<float>(same_bits<uint32_t>(sum) + term); }

template <class T> float part_of(uint32_t word, int shift) {
    if constexpr (std::is_same_v<T, __half>)
        return float(same_bits<T>(uint16_t(word >> shift)));
    else
        return __uint_as_float(word >> shift << 16);
}

template <class T> float dot_words(uint32_t a, uint32_t b) {
    if constexpr (sizeof(T) == 4)
        return __uint_as_float(a & 0xffffe000) * __uint_as_float(b & 0xffffe000);
    else
        return part_of<T>(a, 0) * part_of<T>(b, 0) + part_of<T>(a, 16) * part_of<T>(b, 16);
}

template <class T> void mma(float *sums, const Fragment &a, uint32_t b0, uint32_t b1) {
    uint32_t mine[] = {a.word[0], a.word[1], a.word[2], a.word[3], b0, b1};
    const lane_words *lanes = emulate_exchange(mine, sizeof mine);
    int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++) {
            uint32_t left = lanes[4 * group + k % 4][i / 2 + k / 4 * 2],
                     right = lanes[4 * (2 * member + i % 2) + k % 4][4 + k / 4];
            if constexpr (std::is_same_v<T, int8_pair>)
                add_whole(sums[i], dot_bytes(left, right));
            else
                sums[i] += dot_words<T>(left, right);
        }
}
