// With warpgroups.cuh, all inline PTX. The emulator in tests/ replaces these two files to run the kernels on a CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
#include <type_traits>

#define DEVICE __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for

extern __shared__ __align__(128) char shared_memory[];

DEVICE uint64_t nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    return now;
}

DEVICE void wait_for_previous_grid() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void release_next_grid() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Makes the compiler compute a value that nothing uses.
DEVICE void keep(uint32_t value) {
    if (value == 0x9e3779b9) __nanosleep(0);
}

DEVICE void prefetch_to_cache(const char *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE unsigned shared_address(const void *pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// shared_memory, for a whole warp to keep in a register. The compiler would otherwise derive the address anew at each
// use, from a special register that is slow to read.
DEVICE char *pinned_shared_memory(unsigned alignment = 1) {
    unsigned address = (shared_address(shared_memory) + alignment - 1) & -alignment;
    return static_cast<char *>(__cvta_shared_to_generic(__shfl_sync(~0u, address, 0)));
}

// Starts copying 16 bytes to shared memory, of which only the first `bytes` are read and the rest are zero.
DEVICE void copy_async(char *to, const char *from, int bytes) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
                 : "memory");
#else
    for (int i = 0; i < 16; i += 2)
        *reinterpret_cast<uint16_t *>(to + i) = i < bytes ? *reinterpret_cast<const uint16_t *>(from + i) : 0;
#endif
}

// The same for all of 4, 8 or 16 bytes or none of them, in fewer instructions.
template <int BYTES> DEVICE void copy_or_clear(char *to, const char *from, bool exists) {
#if __CUDA_ARCH__ >= 800
#define COPY(cache)                                                                   \
    asm volatile("{.reg .pred clears; setp.eq.b32 clears, %3, 0; cp.async." cache     \
                 ".shared.global [%0], [%1], %2, clears;}" ::"r"(shared_address(to)), \
                 "l"(from), "n"(BYTES), "r"(int(exists))                              \
                 : "memory")
    if constexpr (BYTES == 16)
        COPY("cg");
    else
        COPY("ca");
#undef COPY
#else
    for (int i = 0; i < BYTES; i += 4)
        *reinterpret_cast<uint32_t *>(to + i) = exists ? *reinterpret_cast<const uint32_t *>(from + i) : 0;
#endif
}

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int STILL_PENDING> DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
#endif
}

// A barrier for the block's first threads.
template <int THREADS> DEVICE void sync_first_threads(bool here = true) {
    asm volatile("{.reg .pred here; setp.ne.b32 here, %1, 0; @here bar.sync 1, %0;}" ::"n"(THREADS), "r"(int(here))
                 : "memory");
}

#if __CUDA_ARCH__ >= 800
#define GATE_ASM asm volatile
#else
#define GATE_ASM(...) __trap() // there is too little shared memory for the planner to ask for these
#endif

// A gate is a word of shared memory that opens once for each `count` arrivals.
DEVICE void make_gate(uint64_t *gate, int count) {
    GATE_ASM("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(gate)), "r"(count) : "memory");
}

DEVICE void arrive_at(uint64_t *gate) {
    GATE_ASM("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(gate)) : "memory");
}

// Arrives once this thread's copies so far are done.
DEVICE void arrive_after_copies(uint64_t *gate) {
    GATE_ASM("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(gate)) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define ASK_GATE "try_wait"
#else
#define ASK_GATE "test_wait"
#endif

// Waits for an even or an odd opening. A new gate has just had an odd one.
DEVICE void wait_at(uint64_t *gate, int parity) {
    GATE_ASM("{.reg .pred open; AGAIN: mbarrier." ASK_GATE
             ".parity.shared.b64 open, [%0], %1; @!open bra AGAIN;}" ::"r"(shared_address(gate)),
             "r"(parity)
             : "memory");
}

#undef ASK_GATE
#undef GATE_ASM

struct Fragment {
    uint32_t word[4];
};

#if __CUDA_ARCH__ >= 800
constexpr bool HAS_TENSOR_CORES = true;
#else
constexpr bool HAS_TENSOR_CORES = false; // of the kind that the two functions below need
#endif

// Each lane gives the address of one 16-byte row of four 8-row matrices.
template <bool TRANSPOSED> DEVICE Fragment load_matrices(const char *row) {
    Fragment f;
#define LOAD_MATRICES(modifier)                                                              \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])        \
                 : "r"(shared_address(row))                                                  \
                 : "memory")
    if (TRANSPOSED)
        LOAD_MATRICES(".trans");
    else
        LOAD_MATRICES("");
#undef LOAD_MATRICES
    return f;
}

// Two int8 along k move as one 16-bit value does. Their sums are int32, in the bits of a float.
struct int8_pair {
    uint16_t bits;
};

// Adds a 16 by 8 product over 32 bytes of k to four sums. A T of four bytes is cut to TF32.
template <class T> DEVICE void mma(float *sums, const Fragment &a, uint32_t b0, uint32_t b1) {
#define MMA_ON(kind, s, shape_and_types)                                                             \
    asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : kind(s[0]), kind(s[1]), kind(s[2]), kind(s[3])                                             \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
#define MMA(shape_and_types) MMA_ON("+f", sums, shape_and_types)
    if constexpr (std::is_same_v<T, __nv_bfloat16>)
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
    else if constexpr (std::is_same_v<T, __half>)
        MMA("m16n8k16.row.col.f32.f16.f16.f32");
    else if constexpr (std::is_same_v<T, int8_pair>) {
        uint32_t whole[4];
        UNROLLED_FOR (int i = 0; i < 4; i++) whole[i] = __float_as_uint(sums[i]);
        MMA_ON("+r", whole, "m16n8k32.row.col.s32.s8.s8.s32");
        UNROLLED_FOR (int i = 0; i < 4; i++) sums[i] = __uint_as_float(whole[i]);
    } else
        MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#undef MMA
#undef MMA_ON
}
