// Hopper's products of four warps together, in 16 bits, and its copies of whole boxes. Both run in the background.
//
// An operand in shared memory is in panels of 64 rows of 128 bytes, aligned to 1024, whose piece p of row r is at
// p ^ r % 8. A row is along k, or across it if the operand is transposed. Sums are laid out as a WarpProduct's.
#pragma once

#include "kernels/cuda/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WARPGROUPS = true;
#define WARPGROUP_ASM asm volatile
#else
constexpr bool HAS_WARPGROUPS = false;
#define WARPGROUP_ASM(...) __trap() // the planner asks for these only where there is such code
#pragma nv_diag_suppress declared_but_not_referenced
#endif

#define FOUR(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define SIXTEEN(s, i) FOUR(s, i), FOUR(s, i + 4), FOUR(s, i + 8), FOUR(s, i + 12)
#define THIRTY_TWO(s, i) SIXTEEN(s, i), SIXTEEN(s, i + 16)
#define WORDS(f) "+r"(f.word[0]), "+r"(f.word[1]), "+r"(f.word[2]), "+r"(f.word[3])
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT_32                                                        \
    "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
    "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PRODUCT_OF(type, width) "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." #type "." #type " "

// In units of 16 bytes: the address of step k, the way to the next panel and to the next eight rows; then the swizzle.
// A transposed panel may have rows of 64 or 32 bytes, whose pieces are swizzled within each 128.
template <bool TRANSPOSED, int ROW_BYTES = 128>
DEVICE uint64_t describe_panels(const char *panels, int k, int apart = 8192) {
    constexpr uint32_t SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
    uint32_t low =
        (shared_address(panels) / 16 % (1 << 14) | uint32_t(apart) / 16 << 16) + k * (TRANSPOSED ? ROW_BYTES : 2) / 16;
    return low | uint64_t(8 * ROW_BYTES / 16 | SWIZZLE << 30) << 32;
}

// Between a thread's writes to shared memory and the barrier after which warpgroups or copies of boxes use them.
DEVICE void show_to_warpgroups() { WARPGROUP_ASM("fence.proxy.async.shared::cta;" ::: "memory"); }

// Products go between these two. LATER such groups, started after the one that is waited for, may go on.
DEVICE void begin_products() { WARPGROUP_ASM("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { WARPGROUP_ASM("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LATER> DEVICE void wait_for_products() {
    WARPGROUP_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
}

// Before begin_products and after the wait, this keeps the compiler from moving its uses of a product's registers.
template <int COUNT> DEVICE void pin(float *sums) {
    UNROLLED_FOR (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int COUNT> DEVICE void pin(Fragment *fragments) {
    UNROLLED_FOR (int i = 0; i < COUNT; i++) asm volatile("" : WORDS(fragments[i])::"memory");
}

// For sums that their first product overwrites.
template <int COUNT> DEVICE void discard(float *sums) {
    UNROLLED_FOR (int i = 0; i < COUNT; i++) asm volatile("" : "=f"(sums[i]));
}

// FORM(type, width, the sums' registers, the numbers of the operands after them, the sums)
#define IN_EITHER_TYPE(FORM, width, ...)         \
    if constexpr (WIDTH == (width)) {            \
        if constexpr (std::is_same_v<T, __half>) \
            FORM(f16, width, __VA_ARGS__);       \
        else                                     \
            FORM(bf16, width, __VA_ARGS__);      \
    }
#define IN_ANY_WIDTH(FORM)                                                                                      \
    IN_EITHER_TYPE(FORM, 8, "%0,%1,%2,%3", 4, 5, 6, 7, 8, 9, 10, FOUR(sums, 0))                                 \
    IN_EITHER_TYPE(FORM, 16, "%0,%1,%2,%3,%4,%5,%6,%7", 8, 9, 10, 11, 12, 13, 14, FOUR(sums, 0), FOUR(sums, 4)) \
    IN_EITHER_TYPE(FORM, 32, FIRST_16, 16, 17, 18, 19, 20, 21, 22, SIXTEEN(sums, 0))                            \
    IN_EITHER_TYPE(FORM, 48, FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23", 24, 25, 26, 27, 28, 29, 30,           \
                   SIXTEEN(sums, 0), FOUR(sums, 16), FOUR(sums, 20))                                            \
    IN_EITHER_TYPE(FORM, 64, FIRST_32, 32, 33, 34, 35, 36, 37, 38, THIRTY_TWO(sums, 0))                         \
    IN_EITHER_TYPE(FORM, 72, FIRST_32 ",%32,%33,%34,%35", 36, 37, 38, 39, 40, 41, 42, THIRTY_TWO(sums, 0),      \
                   FOUR(sums, 32))                                                                              \
    IN_EITHER_TYPE(FORM, 128, FIRST_32 "," NEXT_32, 64, 65, 66, 67, 68, 69, 70, THIRTY_TWO(sums, 0),            \
                   THIRTY_TWO(sums, 32))                                                                        \
    IN_EITHER_TYPE(FORM, 136, FIRST_32 "," NEXT_32 ",%64,%65,%66,%67", 68, 69, 70, 71, 72, 73, 74,              \
                   THIRTY_TWO(sums, 0), THIRTY_TWO(sums, 32), FOUR(sums, 64))

// 64 rows by WIDTH columns, over the 16 values from k on. A transposed b's panels are `b_apart` bytes apart.
template <class T, int WIDTH, bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void multiply_panels(float *sums, const char *a, const char *b, int k, bool adds = true, int b_apart = 8192) {
#define FORM(type, width, registers, n0, n1, n2, n3, n4, n5, n6, ...)                                               \
    WARPGROUP_ASM("{.reg .pred adds; setp.ne.b32 adds, %" #n2                                                       \
                  ", 0;" PRODUCT_OF(type, width) "{" registers "}, %" #n0 ", %" #n1 ", adds, 1, 1, %" #n3 ", %" #n4 \
                                                 ";}"                                                               \
                  : __VA_ARGS__                                                                                     \
                  : "l"(describe_panels<A_TRANSPOSED>(a, k)), "l"(describe_panels<B_TRANSPOSED>(b, k, b_apart)),    \
                    "r"(int(adds)), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)))
    IN_ANY_WIDTH(FORM)
#undef FORM
}

// The same with each warp's 16 rows in registers.
template <class T, int WIDTH, bool B_TRANSPOSED, int ROW_BYTES = 128>
DEVICE void multiply_fragment(float *sums, const Fragment &a, const char *b, int k, bool adds = true){
#define FORM(type, width, registers, n0, n1, n2, n3, n4, n5, n6, ...)                                            \
    WARPGROUP_ASM("{.reg .pred adds; setp.ne.b32 adds, %" #n5                                                    \
                  ", 0;" PRODUCT_OF(type, width) "{" registers "}, {%" #n0 ",%" #n1 ",%" #n2 ",%" #n3 "}, %" #n4 \
                                                 ", adds, 1, 1, %" #n6 ";}"                                      \
                  : __VA_ARGS__                                                                                  \
                  : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]),                              \
                    "l"(describe_panels<B_TRANSPOSED, ROW_BYTES>(b, k)), "r"(int(adds)), "n"(int(B_TRANSPOSED)))
    IN_ANY_WIDTH(FORM)
#undef FORM
}

// Arrives at a gate, which then also waits for boxes of this many bytes.
DEVICE void expect_boxes(uint64_t *gate, int bytes) {
    WARPGROUP_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(gate)), "r"(bytes)
                  : "memory");
}

// `map` is a tensor map among the kernel's arguments.
DEVICE void copy_box(char *to, const void *map, int row, int byte, uint64_t *gate) {
    WARPGROUP_ASM(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(to)),
        "l"(map), "r"(byte), "r"(row), "r"(shared_address(gate))
        : "memory");
}

// The same with four axes, from the innermost on. The box may begin before the array does.
DEVICE void copy_box(char *to, const void *map, int4 first, uint64_t *gate) {
    WARPGROUP_ASM("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
                  "[%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
                  "l"(map), "r"(first.x), "r"(first.y), "r"(first.z), "r"(first.w), "r"(shared_address(gate))
                  : "memory");
}

// From shared memory, in the background. A thread has to wait for its own before it ends.
DEVICE void send_row(char *to, const char *from, int bytes) {
    WARPGROUP_ASM("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)),
                  "r"(bytes)
                  : "memory");
}

DEVICE void wait_for_rows() { WARPGROUP_ASM("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory"); }

DEVICE void prefetch_map(const void *map) { WARPGROUP_ASM("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// A 64 by 128 product of two panels of int8, whose sums are int32 in the bits of floats. It calls `meanwhile`, and then
// waits.
template <class Work> DEVICE void add_int8_product(float *sums, const char *a, const char *b, Work meanwhile) {
#define FOUR_WHOLE(i) "+r"(whole[i]), "+r"(whole[i + 1]), "+r"(whole[i + 2]), "+r"(whole[i + 3])
#define SIXTEEN_WHOLE(i) FOUR_WHOLE(i), FOUR_WHOLE(i + 4), FOUR_WHOLE(i + 8), FOUR_WHOLE(i + 12)
#define ALL_WHOLE SIXTEEN_WHOLE(0), SIXTEEN_WHOLE(16), SIXTEEN_WHOLE(32), SIXTEEN_WHOLE(48)
    uint32_t whole[64];
    UNROLLED_FOR (int i = 0; i < 64; i++) whole[i] = __float_as_uint(sums[i]);
    WARPGROUP_ASM("wgmma.fence.sync.aligned;" : ALL_WHOLE::"memory");
    UNROLLED_FOR (int k = 0; k < 64; k += 16)
        WARPGROUP_ASM("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" FIRST_32 "," NEXT_32 "}, %64, %65, 1;"
                      : ALL_WHOLE
                      : "l"(describe_panels<false>(a, k)), "l"(describe_panels<false>(b, k)));
    commit_products();
    meanwhile();
    WARPGROUP_ASM("wgmma.wait_group.sync.aligned 0;" : ALL_WHOLE::"memory");
    UNROLLED_FOR (int i = 0; i < 64; i++) sums[i] = __uint_as_float(whole[i]);
#undef FOUR_WHOLE
#undef SIXTEEN_WHOLE
#undef ALL_WHOLE
}

// A whole warpgroup changes its threads' share of the block's registers. More come once others have given them up.
template <int COUNT> DEVICE void keep_registers() { WARPGROUP_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void take_registers() { WARPGROUP_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// The reverse of load_matrices.
DEVICE void store_matrices(char *row, const Fragment &f) {
    WARPGROUP_ASM("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
                  "r"(f.word[0]), "r"(f.word[1]), "r"(f.word[2]), "r"(f.word[3])
                  : "memory");
}

DEVICE void store_transposed_matrices(char *row, const Fragment &f) {
    WARPGROUP_ASM("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
                  "r"(f.word[0]), "r"(f.word[1]), "r"(f.word[2]), "r"(f.word[3])
                  : "memory");
}

// ReLU and its slope on a pair of 16-bit values, in one instruction each. NaN passes, as in the formulas.
template <class T> DEVICE uint32_t pack_with_relu(float first, float second) {
    uint32_t pair = 0;
    if constexpr (std::is_same_v<T, __half>)
        WARPGROUP_ASM("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    else
        WARPGROUP_ASM("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

template <class T> DEVICE uint32_t relu_passes(uint32_t results) {
    uint32_t mask = 0;
    if constexpr (std::is_same_v<T, __half>)
        WARPGROUP_ASM("set.gtu.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(results), "r"(0));
    else
        WARPGROUP_ASM("set.gtu.u32.bf16x2 %0, %1, %2;" : "=r"(mask) : "r"(results), "r"(0));
    return mask;
}

#undef WARPGROUP_ASM
#undef FOUR
#undef SIXTEEN
#undef THIRTY_TWO
#undef WORDS
#undef FIRST_16
#undef FIRST_32
#undef NEXT_32
#undef PRODUCT_OF
#undef IN_EITHER_TYPE
#undef IN_ANY_WIDTH
