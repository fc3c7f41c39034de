/* Large products by cuBLASLt. It is opened on first use, since merely linking it costs every program time and memory.
 */
#include "device/cuda/library.h"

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
    X(cublasLtMatmulPreferenceSetAttribute) X(cublasLtMatmulAlgoGetHeuristic) X(cublasLtMatmul) \
    X(cublasLtMatrixLayoutSetAttribute)
/* clang-format on */

static struct { LIBRARY_FUNCTIONS(FUNCTION_MEMBER) } lt;
static bool is_loaded;

/* The choice of kernel depends on the workspace and on alignment, so both are fixed. */
enum { WORKSPACE_BYTES = 32 << 20, KNOWN_PRODUCTS = 64 };

/* Column-major, as the library sees it: out (m, n) = op(a) * op(b), for `count` matrices in a row. */
typedef struct {
    int64_t m, n, k, a_stride, b_stride, out_stride;
    int32_t a_transposed, b_transposed, in_type, out_type, count, rounds_to_tf32;
} product_shape;

typedef struct {
    product_shape shape;
    cublasLtMatmulDescOpaque_t description;
    cublasLtMatrixLayoutOpaque_t a, b, out;
    cublasLtMatmulAlgo_t algorithm;
    bool has_algorithm;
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
    static const cudaDataType types[] = {
        [WICK_FLOAT32] = CUDA_R_32F,   [WICK_FLOAT64] = CUDA_R_64F, [WICK_FLOAT16] = CUDA_R_16F,
        [WICK_BFLOAT16] = CUDA_R_16BF, [WICK_INT8] = CUDA_R_8I,     [WICK_INT32] = CUDA_R_32I};
    return types[type];
}

/* How a product is summed, and its factors 1 and 0 in that type. */
typedef struct {
    cublasComputeType_t compute;
    cudaDataType type;
    const void *one, *zero;
} summation;

static summation summation_of(const product_shape *s) {
    static const float single[] = {1, 0};
    static const double wide[] = {1, 0};
    static const int32_t whole[] = {1, 0};
    if (s->in_type == WICK_FLOAT64) return (summation){CUBLAS_COMPUTE_64F, CUDA_R_64F, wide, wide + 1};
    if (s->in_type == WICK_INT8) return (summation){CUBLAS_COMPUTE_32I, CUDA_R_32I, whole, whole + 1};
    return (summation){s->rounds_to_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F, single,
                       single + 1};
}

static wick_status describe_matrix(cublasLtMatrixLayoutOpaque_t *layout, int32_t type, int64_t rows, int64_t cols,
                                   int64_t stride, bool transposed, int32_t count) {
    int64_t stored_cols = transposed ? rows : cols, step = stride * stored_cols;
    TRY(LT(cublasLtMatrixLayoutInit_internal, layout, sizeof *layout, data_type(type),
           (uint64_t)(transposed ? cols : rows), (uint64_t)stored_cols, stride));
    if (count == 1) return WICK_OK;
    TRY(LT(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count));
    return LT(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step,
              sizeof step);
}

static wick_status choose_algorithm(cublasLtHandle_t handle, const product_shape *s, known_product *p) {
    summation sums = summation_of(s);
    int32_t operations[] = {s->a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, s->b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N};
    TRY(LT(cublasLtMatmulDescInit_internal, &p->description, sizeof p->description, sums.compute, sums.type));
    TRY(LT(cublasLtMatmulDescSetAttribute, &p->description, CUBLASLT_MATMUL_DESC_TRANSA, &operations[0],
           sizeof *operations));
    TRY(LT(cublasLtMatmulDescSetAttribute, &p->description, CUBLASLT_MATMUL_DESC_TRANSB, &operations[1],
           sizeof *operations));
    TRY(describe_matrix(&p->a, s->in_type, s->m, s->k, s->a_stride, s->a_transposed, s->count));
    TRY(describe_matrix(&p->b, s->in_type, s->k, s->n, s->b_stride, s->b_transposed, s->count));
    TRY(describe_matrix(&p->out, s->out_type, s->m, s->n, s->out_stride, false, s->count));
    cublasLtMatmulPreferenceOpaque_t preference;
    uint64_t workspace = WORKSPACE_BYTES;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* not in 16 bits, and not with atomics */
    TRY(LT(cublasLtMatmulPreferenceInit_internal, &preference, sizeof preference));
    TRY(LT(cublasLtMatmulPreferenceSetAttribute, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace,
           sizeof workspace));
    TRY(LT(cublasLtMatmulPreferenceSetAttribute, &preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions,
           sizeof reductions));
    cublasLtMatmulHeuristicResult_t best = {0};
    int found = 0;
    cublasStatus_t status = lt.cublasLtMatmulAlgoGetHeuristic(handle, &p->description, &p->a, &p->b, &p->out, &p->out,
                                                              &preference, 1, &best, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) TRY(library_status(status, "cublasLtMatmulAlgoGetHeuristic"));
    p->has_algorithm = status == CUBLAS_STATUS_SUCCESS && found;
    p->algorithm = best.algo;
    p->shape = *s;
    return WICK_OK;
}

/* Row-major out = x * y is column-major out = y * x, so the operands swap. */
static product_shape shape_of(const cuda_device *d, const program *p, const op *o) {
    const value *left = value_of(p, o->in[0]), *right = value_of(p, o->in[1]), *out = value_of(p, o->out[0]);
    bool left_transposed = o->kind == OP_CALL ? o->variant : o->kind == OP_OUTER;
    int32_t count = o->kind == OP_CALL ? o->index : 1;
    return (product_shape){.m = out->cols,
                           .n = out->rows / count,
                           .k = left_transposed ? left->rows / count : left->cols,
                           .a_stride = right->stride,
                           .b_stride = left->stride,
                           .out_stride = out->stride,
                           .a_transposed = o->transposed,
                           .b_transposed = left_transposed,
                           .in_type = (int32_t)left->type,
                           .out_type = (int32_t)out->type,
                           .count = count,
                           .rounds_to_tf32 = d->base.target.rounds_to_tf32};
}

static wick_status find_product(cuda_device *d, const program *p, const op *o, known_product **found) {
    product_shape shape = shape_of(d, p, o);
    if (!d->library) d->library = calloc(1, sizeof *d->library);
    struct library_state *state = d->library;
    if (!state) return NO_MEMORY();
    if (!state->handle) TRY(LT(cublasLtCreate, &state->handle));
    if (!state->workspace) TRY(gpu_allocate(d, WORKSPACE_BYTES, &state->workspace));
    for (*found = state->products; *found < state->products + KNOWN_PRODUCTS; ++*found)
        if (!memcmp(&(*found)->shape, &shape, sizeof shape)) return WICK_OK;
    *found = &state->products[state->added++ % KNOWN_PRODUCTS];
    (*found)->shape = (product_shape){0};
    return choose_algorithm(state->handle, &shape, *found);
}

wick_status library_has_kernel(device *base, const program *p, const op *o, bool *has_kernel) {
    cuda_device *d = (cuda_device *)base;
    known_product *product = NULL;
    visit v;
    wick_status status = enter_context(d->gpu.context, &v);
    if (!status && !d->owns_stream) status = check_not_capturing(d->stream);
    if (!status) status = find_product(d, p, o, &product);
    *has_kernel = !status && product->has_algorithm;
    return leave(&v, status);
}

wick_status library_multiply_stacks(device *base, const program *p, const op *o, const run_context *run) {
    cuda_device *d = (cuda_device *)base;
    known_product *product;
    TRY(find_product(d, p, o, &product));
    if (!product->has_algorithm) return FAIL(WICK_DEVICE_ERROR, "cuBLASLt has no kernel for a product");
    summation sums = summation_of(&product->shape);
    void *result = value_address(p, run, o->out[0]);
    return LT(cublasLtMatmul, d->library->handle, &product->description, sums.one, value_address(p, run, o->in[1]),
              &product->a, value_address(p, run, o->in[0]), &product->b, sums.zero, result, &product->out, result,
              &product->out, &product->algorithm, d->library->workspace, WORKSPACE_BYTES, d->stream);
}

wick_status library_multiply(cuda_device *d, const plan *pl, const op *o, const run_context *run) {
    return library_multiply_stacks(&d->base, &pl->program, o, run);
}

void library_close(cuda_device *d) {
    if (!d->library) return;
    gpu_release(d, d->library->workspace);
    if (d->library->handle) lt.cublasLtDestroy(d->library->handle);
    free(d->library);
}
