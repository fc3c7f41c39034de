/* Only LIBXSMM's code generator is used. Its own dispatcher locks 10 MB of memory, keeps a lock file in /tmp and closes
 * standard input at exit, none of which a guest may do. */
#include "kernels/cpu/gemm.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef WICK_HAS_LIBXSMM
#include <libxsmm_cpuid.h>
#include <libxsmm_generator.h>
#endif

struct gemm_entry {
    struct gemm_entry *next;
    gemm_shape shape;
    void *code;
    size_t code_bytes;
};

static vector_set widest_vectors(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
        return VECTORS_AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return VECTORS_AVX2;
#endif
    return VECTORS_PLAIN;
}

static vector_set chosen_vectors;

static void choose_vectors(void) {
    const char *limit = getenv("WICK_CPU_VECTORS");
    chosen_vectors = widest_vectors();
    if (limit && !strcmp(limit, "plain")) chosen_vectors = VECTORS_PLAIN;
    if (limit && !strcmp(limit, "avx2") && chosen_vectors > VECTORS_AVX2) chosen_vectors = VECTORS_AVX2;
}

vector_set host_vectors(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_vectors);
    return chosen_vectors;
}

static void generate(struct gemm_entry *entry) {
#ifdef WICK_HAS_LIBXSMM
    enum { CODE_LIMIT = 128 << 10, STRIDE_LIMIT = 1 << 19 }; /* the code addresses a tile with 32-bit offsets */
    const gemm_shape *s = &entry->shape;
    if (s->a_stride > STRIDE_LIMIT || s->b_stride > STRIDE_LIMIT || s->c_stride > STRIDE_LIMIT) return;
    if (host_vectors() == VECTORS_PLAIN) return;
    libxsmm_descriptor_blob blob;
    const libxsmm_gemm_descriptor *descriptor =
        libxsmm_gemm_descriptor_dinit(&blob, s->is_double ? LIBXSMM_GEMM_PRECISION_F64 : LIBXSMM_GEMM_PRECISION_F32,
                                      s->cols, s->rows, s->inner, s->b_stride, s->a_stride, s->c_stride, 1, s->adds,
                                      s->a_transposed ? LIBXSMM_GEMM_FLAG_TRANS_B : 0, LIBXSMM_GEMM_PREFETCH_NONE);
    bool wide = host_vectors() == VECTORS_AVX512;
    libxsmm_generated_code code = {.generated_code = malloc(CODE_LIMIT),
                                   .buffer_size = CODE_LIMIT,
                                   .code_type = 2,
                                   .arch = wide ? LIBXSMM_X86_AVX512_CORE : LIBXSMM_X86_AVX2};
    if (descriptor && code.generated_code) libxsmm_generator_gemm_kernel(&code, descriptor);
    void *pages = code.code_size && !code.last_error
                      ? mmap(NULL, code.code_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                      : MAP_FAILED;
    if (pages != MAP_FAILED) {
        memcpy(pages, code.generated_code, code.code_size);
        if (mprotect(pages, code.code_size, PROT_READ | PROT_EXEC))
            munmap(pages, code.code_size);
        else
            entry->code = pages;
        entry->code_bytes = code.code_size;
    }
    free(code.generated_code);
#else
    (void)entry;
#endif
}

/* By fields, since a wider load of what the caller has just stored would wait for every store before it. */
static bool is_same_shape(const gemm_shape *a, const gemm_shape *b) {
    return a->rows == b->rows && a->cols == b->cols && a->inner == b->inner && a->a_stride == b->a_stride &&
           a->b_stride == b->b_stride && a->c_stride == b->c_stride && a->a_transposed == b->a_transposed &&
           a->adds == b->adds && a->is_double == b->is_double;
}

gemm_kernel gemm_find(gemm_cache *cache, const gemm_shape *shape) {
    if (shape->cols <= 16 && shape->rows < 12) return NULL; /* its code would add the terms in another order */
    uint32_t hash = (uint32_t)shape->rows * 31 + (uint32_t)shape->cols * 7 + (uint32_t)shape->inner * 131 +
                    (uint32_t)shape->a_stride * 3 + (uint32_t)shape->b_stride;
    struct gemm_entry **bucket = &cache->buckets[hash * 0x9E3779B1u >> 24],
                      *entry = __atomic_load_n(bucket, __ATOMIC_ACQUIRE);
    while (entry && !is_same_shape(&entry->shape, shape)) entry = entry->next;
    if (!entry) { /* Two threads may both add a shape, which does no harm. */
        entry = calloc(1, sizeof *entry);
        if (!entry) return NULL;
        entry->shape = *shape;
        generate(entry);
        while (!__atomic_compare_exchange_n(bucket, &entry->next, entry, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {
        }
        __atomic_fetch_add(&cache->count, 1, __ATOMIC_RELAXED);
    }
    gemm_kernel kernel;
    memcpy(&kernel, &entry->code, sizeof kernel);
    return kernel;
}

void gemm_trim(gemm_cache *cache, int limit) {
    if (cache->count <= limit) return;
    for (int i = 0; i < GEMM_BUCKETS; i++)
        for (struct gemm_entry *entry = cache->buckets[i], *next; entry; entry = next) {
            next = entry->next;
            if (entry->code) munmap(entry->code, entry->code_bytes);
            free(entry);
        }
    *cache = (gemm_cache){0};
}
