/* Large products by cuBLASLt. It is opened on first use, since merely linking it costs every program time and memory.
 */
#include "device/cuda/backend.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* clang-format off */
#define LIBRARY_FUNCTIONS(X) \
    X(cublasLtCreate) X(cublasLtDestroy) X(cublasLtGetStatusString) X(cublasLtMatmulDescInit_internal) \
    X(cublasLtMatmulDescSetAttribute) X(cublasLtMatrixLayoutInit_internal) X(cublasLtMatmulPreferenceInit_internal) \
    X(cublasLtMatmulPreferenceSetAttribute) X(cublasLtMatmulAlgoGetHeuristic) X(cublasLtMatmul)
/* clang-format on */

static struct { LIBRARY_FUNCTIONS(FUNCTION_MEMBER) } lt;
static bool is_loaded;

/* The choice of kernel depends on the workspace and on alignment, so both are fixed. */
enum { WORKSPACE_BYTES = 32 << 20, KNOWN_PRODUCTS = 64 };

/* Column-major, as the library sees it: out (m, n) = op(a) * op(b). */
typedef struct {
    int64_t m, n, k, a_stride, b_stride, out_stride;
    int32_t a_transposed, b_transposed, in_type, out_type;
} product_shape;

typedef struct {
    product_shape shape;
    cublasLtMatmulDescOpaque_t description;
    cublasLtMatrixLayoutOpaque_t a, b, out;
    cublasLtMatmulAlgo_t algorithm;
} known_product;

struct library_state {
    cublasLtHandle_t handle;
    char *workspace;
    unsigned added;
    known_product products[KNOWN_PRODUCTS];
};

static void load_once(void) {
#define NAME(name) #name,
    static const char *const names[] = {LIBRARY_FUNCTIONS(NAME)};
#undef NAME
#define FILE_NAME "libcublasLt.so." QUOTE_EXPANDED(CUBLAS_VER_MAJOR)
    void *library = dlopen(FILE_NAME, RTLD_NOW | RTLD_LOCAL);
    if (!library) library = dlopen(WICK_CUDA_LIBRARY_DIR "/" FILE_NAME, RTLD_NOW | RTLD_LOCAL);
    is_loaded = library && !load_functions(library, names, COUNT_OF(names), &lt);
}

bool library_is_present(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return is_loaded;
}

static wick_status library_status(cublasStatus_t status, const char *call) {
    if (status == CUBLAS_STATUS_SUCCESS) return WICK_OK;
    return FAIL(status == CUBLAS_STATUS_ALLOC_FAILED ? WICK_OUT_OF_MEMORY : WICK_DEVICE_ERROR, "%s failed: %s", call,
                lt.cublasLtGetStatusString(status));
}

#define LT(function, ...) library_status(lt.function(__VA_ARGS__), #function)

static cudaDataType data_type(int32_t type) {
    static const cudaDataType types[] = {[WICK_FLOAT32] = CUDA_R_32F,
                                         [WICK_FLOAT64] = CUDA_R_64F,
                                         [WICK_FLOAT16] = CUDA_R_16F,
                                         [WICK_BFLOAT16] = CUDA_R_16BF};
    return types[type];
}

static wick_status describe_matrix(cublasLtMatrixLayoutOpaque_t *layout, int32_t type, int64_t rows, int64_t cols,
                                   int64_t stride, bool transposed) {
    return LT(cublasLtMatrixLayoutInit_internal, layout, sizeof *layout, data_type(type),
              (uint64_t)(transposed ? cols : rows), (uint64_t)(transposed ? rows : cols), stride);
}

static wick_status choose_algorithm(const cuda_device *d, const product_shape *s, known_product *p) {
    bool is_double = s->in_type == WICK_FLOAT64;
    cublasComputeType_t single = d->base.target.rounds_to_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    int32_t operations[] = {s->a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, s->b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N};
    TRY(LT(cublasLtMatmulDescInit_internal, &p->description, sizeof p->description,
           is_double ? CUBLAS_COMPUTE_64F : single, is_double ? CUDA_R_64F : CUDA_R_32F));
    TRY(LT(cublasLtMatmulDescSetAttribute, &p->description, CUBLASLT_MATMUL_DESC_TRANSA, &operations[0],
           sizeof *operations));
    TRY(LT(cublasLtMatmulDescSetAttribute, &p->description, CUBLASLT_MATMUL_DESC_TRANSB, &operations[1],
           sizeof *operations));
    TRY(describe_matrix(&p->a, s->in_type, s->m, s->k, s->a_stride, s->a_transposed));
    TRY(describe_matrix(&p->b, s->in_type, s->k, s->n, s->b_stride, s->b_transposed));
    TRY(describe_matrix(&p->out, s->out_type, s->m, s->n, s->out_stride, false));
    cublasLtMatmulPreferenceOpaque_t preference;
    uint64_t workspace = WORKSPACE_BYTES;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* not in 16 bits, and not with atomics */
    TRY(LT(cublasLtMatmulPreferenceInit_internal, &preference, sizeof preference));
    TRY(LT(cublasLtMatmulPreferenceSetAttribute, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace,
           sizeof workspace));
    TRY(LT(cublasLtMatmulPreferenceSetAttribute, &preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions,
           sizeof reductions));
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    TRY(LT(cublasLtMatmulAlgoGetHeuristic, d->library->handle, &p->description, &p->a, &p->b, &p->out, &p->out,
           &preference, 1, &best, &found));
    if (!found) return FAIL(WICK_DEVICE_ERROR, "cuBLASLt has no kernel for a product");
    p->algorithm = best.algo;
    p->shape = *s;
    return WICK_OK;
}

static wick_status find_product(cuda_device *d, const product_shape *shape, known_product **found) {
    if (!d->library) d->library = calloc(1, sizeof *d->library);
    struct library_state *state = d->library;
    if (!state) return NO_MEMORY();
    if (!state->handle) TRY(LT(cublasLtCreate, &state->handle));
    if (!state->workspace) TRY(gpu_allocate(d, WORKSPACE_BYTES, &state->workspace));
    for (*found = state->products; *found < state->products + KNOWN_PRODUCTS; ++*found)
        if (!memcmp(&(*found)->shape, shape, sizeof *shape)) return WICK_OK;
    *found = &state->products[state->added++ % KNOWN_PRODUCTS];
    (*found)->shape = (product_shape){0};
    return choose_algorithm(d, shape, *found);
}

/* Row-major out = x * y is column-major out = y * x, so the operands swap. */
wick_status library_multiply(cuda_device *d, const plan *pl, const op *o, const run_context *run) {
    const program *p = &pl->program;
    const value *left = value_of(p, o->in[0]), *right = value_of(p, o->in[1]), *out = value_of(p, o->out[0]);
    bool is_outer = o->kind == OP_OUTER;
    product_shape shape = {out->cols,         out->rows,    is_outer ? left->rows : left->cols,
                           right->stride,     left->stride, out->stride,
                           o->transposed,     is_outer,     (int32_t)left->type,
                           (int32_t)out->type};
    known_product *product;
    TRY(find_product(d, &shape, &product));
    static const float single[] = {1, 0};
    static const double wide[] = {1, 0};
    bool is_double = left->type == WICK_FLOAT64;
    void *result = value_address(p, run, o->out[0]);
    return LT(cublasLtMatmul, d->library->handle, &product->description, is_double ? (const void *)wide : single,
              value_address(p, run, o->in[1]), &product->a, value_address(p, run, o->in[0]), &product->b,
              is_double ? (const void *)(wide + 1) : single + 1, result, &product->out, result, &product->out,
              &product->algorithm, d->library->workspace, WORKSPACE_BYTES, d->stream);
}

void library_close(cuda_device *d) {
    if (!d->library) return;
    gpu_release(d, d->library->workspace);
    if (d->library->handle) lt.cublasLtDestroy(d->library->handle);
    free(d->library);
}
