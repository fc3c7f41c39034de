/* wick-bench-tensors: calls on tensors against a plain copy, and products against cuBLASLt called directly. */
#include "program.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef HAS_CUBLASLT
#include <cublasLt.h>
#endif

enum { ROUNDS = 3, WORKSPACE_BYTES = 32 << 20 };
#define ROUND_SECONDS 0.01

static wick_context *context;
static void *stream; /* NULL on the CPU */

static const char *const type_names[] = {[WICK_FLOAT32] = "f32",   [WICK_FLOAT64] = "f64", [WICK_FLOAT16] = "f16",
                                         [WICK_BFLOAT16] = "bf16", [WICK_INT8] = "i8",     [WICK_INT32] = "i32"};

typedef struct job {
    wick_status (*run)(const struct job *);
    wick_tensor *result, *a, *b;
    int axis;
    wick_matmul_options options;
    const struct direct_product *direct;
} job;

static wick_tensor_info about(const wick_tensor *t) {
    wick_tensor_info info;
    must(wick_get_tensor_info(t, &info));
    return info;
}

static wick_tensor *zeros(wick_shape shape, wick_type type) {
    wick_tensor *t;
    must(wick_tensor_new(&t, context, shape, type));
    return t;
}

static wick_tensor *reshaped(wick_tensor *t, wick_shape shape) {
    wick_tensor *view;
    must(wick_tensor_reshape(&view, t, shape));
    return view;
}

/* Zeros would flatter a product, since they draw less power. */
static wick_tensor *noise(int64_t count, int64_t rows, int64_t cols, wick_type type) {
    wick_tensor *t = zeros(WICK_SHAPE(count, rows, cols), type);
    wick_tensor *sides[] = {zeros(WICK_SHAPE(count, rows, 1), WICK_FLOAT32), zeros(WICK_SHAPE(cols), WICK_FLOAT32)};
    for (int side = 0; side < 2; side++) {
        size_t bytes = (size_t)about(sides[side]).bytes;
        float *values = allocate(1, bytes);
        for (size_t i = 0; i < bytes / sizeof *values; i++)
            values[i] = (float)((drand48() - 0.5) * (type == WICK_INT8 ? 127 : 1));
        must(wick_tensor_write(sides[side], values, bytes));
        free(values);
    }
    must(wick_tensor_add(t, sides[0], sides[1]));
    for (int side = 0; side < 2; side++) wick_tensor_free(sides[side]);
    return t;
}

static double time_calls(const job *j, int64_t calls) {
    must(wick_context_sync(context));
    double start = seconds();
    for (int64_t i = 0; i < calls; i++) must(j->run(j));
    must(wick_context_sync(context));
    return (seconds() - start) / (double)calls;
}

/* The best of a few rounds for each job. They take turns, so that all meet the same clock rate. A job that fails at
 * first is reported, and takes NaN. */
static void time_jobs(const job *jobs, int count, double *best) {
    for (int i = 0; i < count; i++) {
        wick_status status = jobs[i].run(&jobs[i]);
        if (status) printf("failed: %s\n", jobs[i].direct ? "the direct call" : wick_error());
        best[i] = status ? NAN : time_calls(&jobs[i], 2);
    }
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < count; i++)
            if (!isnan(best[i])) best[i] = fmin(best[i], time_calls(&jobs[i], (int64_t)(ROUND_SECONDS / best[i]) + 1));
}

static wick_status copy(const job *j) { return wick_tensor_convert(j->result, j->a); }
static wick_status add(const job *j) { return wick_tensor_add(j->result, j->a, j->b); }
static wick_status relu(const job *j) { return wick_tensor_activate(j->result, j->a, WICK_RELU, 0); }
static wick_status sum(const job *j) { return wick_tensor_sum(j->result, j->a, j->axis); }
static wick_status softmax(const job *j) { return wick_tensor_softmax(j->result, j->a); }
static wick_status layernorm(const job *j) { return wick_tensor_layernorm(j->result, j->a, j->b, j->b, 0); }
static wick_status matmul(const job *j) { return wick_tensor_matmul(j->result, j->a, j->b, &j->options); }

/* Returns the bytes a second, with each operand counted once. Without a `copy_rate`, it is the copy. */
static double report_rate(const char *name, job j, double copy_rate) {
    wick_tensor_info a = about(j.a);
    double time, bytes = (double)(about(j.result).bytes + a.bytes + (j.b ? about(j.b).bytes : 0));
    time_jobs(&j, 1, &time);
    printf("%-16s %-5s %7" PRId64 " x %-6" PRId64 " %10.1f %8.1f %7.1f%%\n", name, type_names[a.type], a.shape.dims[1],
           a.shape.dims[2], 1e6 * time, bytes / time / 1e9, copy_rate > 0 ? 100 * bytes / time / copy_rate : 100);
    return bytes / time;
}

static void report_bandwidth(int64_t rows, int64_t cols, wick_type type) {
    wick_tensor *a = noise(1, rows, cols, type), *b = noise(1, rows, cols, type), *result = zeros(about(a).shape, type);
    wick_tensor *row = zeros(WICK_SHAPE(cols), type), *column = zeros(WICK_SHAPE(rows), type);
    wick_tensor *one = zeros(WICK_SHAPE(1), type);
    double rate = report_rate("copy", (job){copy, result, a}, 0);
    report_rate("add", (job){add, result, a, b}, rate);
    report_rate("add a row", (job){add, result, a, row}, rate);
    report_rate("relu", (job){relu, result, a}, rate);
    report_rate("sum of rows", (job){sum, row, a, .axis = 1}, rate);
    report_rate("sum of columns", (job){sum, column, a, .axis = 2}, rate);
    report_rate("sum of all", (job){sum, one, a, .axis = WICK_ALL_AXES}, rate);
    const int64_t widths[] = {128, 512, 1024, 4096};
    for (size_t i = 0; i < sizeof widths / sizeof *widths; i++) {
        int64_t width = widths[i];
        wick_shape shape = WICK_SHAPE(1, WICK_VARIABLE, width);
        wick_tensor *from = reshaped(a, shape), *to = reshaped(result, shape);
        wick_tensor *weight = noise(1, 1, width, WICK_FLOAT32);
        report_rate("softmax", (job){softmax, to, from}, rate);
        report_rate("layer norm", (job){layernorm, to, from, weight}, rate);
        wick_tensor_free(from);
        wick_tensor_free(to);
        wick_tensor_free(weight);
    }
    wick_tensor *all[] = {a, b, result, row, column, one};
    for (size_t i = 0; i < sizeof all / sizeof(wick_tensor *); i++) wick_tensor_free(all[i]);
}

static void report_small_call(int64_t count) {
    job j = {add, zeros(WICK_SHAPE(count), WICK_FLOAT32), noise(1, 1, count, WICK_FLOAT32)};
    double time;
    j.b = j.a;
    time_jobs(&j, 1, &time);
    printf("an add of %" PRId64 " values, call after call: %.2f microseconds\n", count, 1e6 * time);
    wick_tensor_free(j.result);
    wick_tensor_free(j.a);
}

/* `count` products of (m, k) and (k, n). */
typedef struct {
    int64_t count, m, n, k;
    wick_type type, result_type;
    bool transpose_b, tf32;
} product;

#ifdef HAS_CUBLASLT
typedef struct direct_product {
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t description;
    cublasLtMatrixLayout_t a, b, result;
    cublasLtMatmulHeuristicResult_t first;
    union {
        float single;
        double wide;
        int32_t whole;
    } one, zero;
    void *workspace;
} direct_product;

static cublasLtMatrixLayout_t layout_of(const wick_tensor *t) {
    static const cudaDataType types[] = {
        [WICK_FLOAT32] = CUDA_R_32F,   [WICK_FLOAT64] = CUDA_R_64F, [WICK_FLOAT16] = CUDA_R_16F,
        [WICK_BFLOAT16] = CUDA_R_16BF, [WICK_INT8] = CUDA_R_8I,     [WICK_INT32] = CUDA_R_32I};
    wick_tensor_info info = about(t);
    int64_t rows = info.shape.dims[1], cols = info.shape.dims[2], step = rows * cols;
    int32_t count = (int32_t)info.shape.dims[0];
    cublasLtMatrixLayout_t layout = NULL;
    cublasLtMatrixLayoutCreate(&layout, types[info.type], (uint64_t)cols, (uint64_t)rows, cols);
    if (count == 1) return layout;
    cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count);
    cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step, sizeof step);
    return layout;
}

/* The library is column-major, so the factors swap. */
static wick_status multiply_directly(const job *j) {
    const direct_product *d = j->direct;
    void *result = about(j->result).data;
    return cublasLtMatmul(d->handle, d->description, &d->one, about(j->b).data, d->b, about(j->a).data, d->a, &d->zero,
                          result, d->result, result, d->result, &d->first.algo, d->workspace, WORKSPACE_BYTES, stream)
               ? WICK_DEVICE_ERROR
               : WICK_OK;
}

static bool ask_for_first_heuristic(direct_product *d, const product *p) {
    bool is_wide = p->type == WICK_FLOAT64, is_whole = p->type == WICK_INT8;
    cublasComputeType_t single = p->tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    cublasLtMatmulPreference_t preference = NULL;
    uint64_t workspace = WORKSPACE_BYTES;
    int32_t operation = p->transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N;
    int found = 0;
    if (is_wide)
        d->one.wide = 1;
    else if (is_whole)
        d->one.whole = 1;
    else
        d->one.single = 1;
    bool failed =
        cublasLtCreate(&d->handle) ||
        cublasLtMatmulDescCreate(&d->description,
                                 is_wide    ? CUBLAS_COMPUTE_64F
                                 : is_whole ? CUBLAS_COMPUTE_32I
                                            : single,
                                 is_wide    ? CUDA_R_64F
                                 : is_whole ? CUDA_R_32I
                                            : CUDA_R_32F) ||
        cublasLtMatmulDescSetAttribute(d->description, CUBLASLT_MATMUL_DESC_TRANSA, &operation, sizeof operation) ||
        cublasLtMatmulPreferenceCreate(&preference) ||
        cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace,
                                             sizeof workspace) ||
        cublasLtMatmulAlgoGetHeuristic(d->handle, d->description, d->b, d->a, d->result, d->result, preference, 1,
                                       &d->first, &found);
    if (preference) cublasLtMatmulPreferenceDestroy(preference);
    return !failed && found;
}

static double largest_difference(const wick_tensor *a, const wick_tensor *b) {
    wick_tensor *gaps = zeros(about(a).shape, WICK_FLOAT32), *largest = zeros(WICK_SHAPE(1), WICK_FLOAT32);
    float square;
    must(wick_tensor_subtract(gaps, a, b));
    must(wick_tensor_multiply(gaps, gaps, gaps));
    must(wick_tensor_max(largest, gaps, WICK_ALL_AXES));
    must(wick_tensor_read(largest, &square, sizeof square));
    wick_tensor_free(gaps);
    wick_tensor_free(largest);
    return sqrtf(square);
}

/* Sets wick's time, the library's, and how far their results are apart. */
static void time_against_library(const product *p, job own, double *times, double *difference) {
    wick_tensor *workspace = zeros(WICK_SHAPE(WORKSPACE_BYTES), WICK_UINT8);
    direct_product d = {.a = layout_of(own.a),
                        .b = layout_of(own.b),
                        .result = layout_of(own.result),
                        .zero.wide = 0,
                        .workspace = about(workspace).data};
    job jobs[] = {own, {multiply_directly, zeros(about(own.result).shape, p->result_type), own.a, own.b, .direct = &d}};
    bool has_kernel = stream && ask_for_first_heuristic(&d, p);
    time_jobs(jobs, 1 + has_kernel, times);
    if (has_kernel) *difference = largest_difference(own.result, jobs[1].result);
    cublasLtMatrixLayout_t layouts[] = {d.a, d.b, d.result};
    for (int i = 0; i < 3; i++) cublasLtMatrixLayoutDestroy(layouts[i]);
    if (d.description) cublasLtMatmulDescDestroy(d.description);
    if (d.handle) cublasLtDestroy(d.handle);
    wick_tensor_free(jobs[1].result);
    wick_tensor_free(workspace);
}
#else
static void time_against_library(const product *p, job own, double *times, double *difference) {
    (void)p, (void)difference;
    time_jobs(&own, 1, times);
}
#endif

static void report_product(product p) {
    job own = {matmul, zeros(WICK_SHAPE(p.count, p.m, p.n), p.result_type), noise(p.count, p.m, p.k, p.type),
               noise(p.count, p.transpose_b ? p.n : p.k, p.transpose_b ? p.k : p.n, p.type),
               .options.transpose_b = p.transpose_b};
    double times[] = {NAN, NAN}, difference = NAN;
    must(wick_context_allow_tf32(context, p.tf32));
    time_against_library(&p, own, times, &difference);
    printf("%-4s to %-4s %3" PRId64 " x %5" PRId64 ",%5" PRId64 ",%5" PRId64 " %-3s %10.1f %8.1f %10.1f %6.3f %10.3g\n",
           p.tf32 ? "tf32" : type_names[p.type], type_names[p.result_type], p.count, p.m, p.n, p.k,
           p.transpose_b ? "B^T" : "", 1e6 * times[0], 2e-12 * (double)(p.count * p.m * p.n * p.k) / times[0],
           1e6 * times[1], times[0] / times[1], difference);
    wick_tensor_free(own.result);
    wick_tensor_free(own.a);
    wick_tensor_free(own.b);
}

int main(int argc, char **argv) {
    const char *device = "cuda:0";
    bool is_small = false;
    if (parse_options(argc - 1, argv + 1, (option[]){{"device", .text = &device}, {"small", .flag = &is_small}, {0}}))
        quit(EXIT_USAGE, "expected: wick-bench-tensors [--device cpu|cuda:0] [--small]");
    bool on_cpu = !strcmp(device, "cpu");
    if (!on_cpu && strcmp(device, "cuda:0") != 0)
        quit(EXIT_USAGE, "the device must be cpu or cuda:0; CUDA_VISIBLE_DEVICES picks another GPU");
    if (!on_cpu) must(wick_stream_new(&stream, 0, 0));
    must(wick_context_new(&context, &(wick_context_options){device, stream}));
    setvbuf(stdout, NULL, _IOLBF, 0);
    int64_t shrink = is_small ? 128 : on_cpu ? 8 : 1, side = 4096 / shrink;

    printf("%-16s %-5s %16s %10s %8s %8s\n", "call", "type", "shape", "us", "GB/s", "of copy");
    report_bandwidth(4 * side, 4 * side, WICK_FLOAT32);
    report_bandwidth(4 * side, 4 * side, WICK_BFLOAT16);
    report_small_call(1024);
    report_small_call(1001);

    printf("%-12s %27s %10s %8s %10s %6s %10s\n", "product", "count x m,n,k    ", "us", "TFLOP/s", "cuBLASLt", "ratio",
           "difference");
    const product products[] = {{1, side, side, side, WICK_BFLOAT16, WICK_BFLOAT16},
                                {1, side, side, side, WICK_BFLOAT16, WICK_FLOAT32},
                                {1, side, side, side, WICK_FLOAT16, WICK_FLOAT16, true},
                                {1, side, side / 2, side / 4, WICK_FLOAT16, WICK_FLOAT32},
                                {1, 16, 2 * side, 2 * side, WICK_BFLOAT16, WICK_BFLOAT16, true},
                                {64, side / 8, side / 8, side / 8, WICK_BFLOAT16, WICK_BFLOAT16},
                                {1, side, side, side, WICK_FLOAT32, WICK_FLOAT32, .tf32 = true},
                                {1, side / 4, side / 4, side / 4, WICK_FLOAT32, WICK_FLOAT32},
                                {1, side / 2, side / 2, side / 2, WICK_FLOAT64, WICK_FLOAT64},
                                {1, side, side, side, WICK_INT8, WICK_INT32, true},
                                {1, side, side, side, WICK_INT8, WICK_INT32}};
    for (size_t i = 0; i < sizeof products / sizeof *products; i++) report_product(products[i]);
    wick_context_free(context);
    wick_stream_free(stream);
    return EXIT_SUCCESS;
}
