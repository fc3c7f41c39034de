/* wick bench. */
#include "commands.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define TIMED_SECONDS 0.2

enum { M, N, K };

static void parse_sizes(const char *text, int64_t *sizes) {
    char *next = (char *)text;
    for (int i = M; i <= K; i++) {
        sizes[i] = strtoll(next, &next, 10);
        if (sizes[i] < 1 || *next++ != (i < K ? ',' : 0))
            quit(EXIT_USAGE, "--matmul takes three sizes, such as 4096,1024,512, not '%s'", text);
    }
}

/* (M, K) times (K, N) is a dense layer's prediction for a batch of M. */
static wick_model *make_product(const invocation *given, const int64_t *sizes) {
    wick_graph *graph = wick_graph_new();
    wick_model *model;
    wick_dense(graph, wick_input(graph, "x", WICK_SHAPE(sizes[K])), sizes[N], &(wick_dense_options){.no_bias = true});
    must(wick_model_new(&model, graph, &given->model));
    wick_graph_free(graph);
    return model;
}

static wick_tensor *random_matrix(wick_context *context, int64_t rows, int64_t cols, wick_type type) {
    wick_tensor *drawn, *matrix;
    must(wick_tensor_new(&drawn, context, WICK_SHAPE(rows, cols), WICK_FLOAT32));
    must(wick_tensor_new(&matrix, context, WICK_SHAPE(rows, cols), type));
    float *values = allocate(rows * cols, sizeof *values);
    double range = type == WICK_INT8 ? 254 : 1;
    for (int64_t i = 0; i < rows * cols; i++) values[i] = (float)(range * (drand48() - 0.5));
    must(wick_tensor_write(drawn, values, (size_t)(rows * cols) * sizeof *values));
    must(wick_tensor_convert(matrix, drawn));
    free(values);
    wick_tensor_free(drawn);
    return matrix;
}

/* The same product on tensors that already have the precision's type, so that nothing has to be converted. */
static json_t *time_bare_product(const invocation *given, const wick_model *model, const int64_t *sizes) {
    static const wick_type types[] = {
        [WICK_F32] = WICK_FLOAT32,  [WICK_BF16] = WICK_BFLOAT16, [WICK_F64] = WICK_FLOAT64,
        [WICK_TF32] = WICK_FLOAT32, [WICK_F16] = WICK_FLOAT16,   [WICK_I8] = WICK_INT8};
    wick_model_info info = info_of(model);
    wick_type type = types[info.precision];
    wick_context *context;
    wick_tensor *result;
    must(wick_context_new(&context, &(wick_context_options){info.device, .threads = given->model.threads}));
    must(wick_context_allow_tf32(context, info.precision == WICK_TF32));
    must(wick_tensor_new(&result, context, WICK_SHAPE(sizes[M], sizes[N]), type == WICK_INT8 ? WICK_INT32 : type));
    wick_tensor *a = random_matrix(context, sizes[M], sizes[K], type),
                *b = random_matrix(context, sizes[K], sizes[N], type);
    double each = 0, flops = 2 * (double)sizes[M] * (double)sizes[N] * (double)sizes[K];
    /* The first round plans the call, and the second says how many fill the time. */
    for (int round = 0; round < 3; round++) {
        int64_t calls = round < 2 ? 1 : (int64_t)(TIMED_SECONDS / each) + 1;
        double start = seconds();
        for (int64_t i = 0; i < calls; i++) must(wick_tensor_matmul(result, a, b, NULL));
        must(wick_context_sync(context));
        each = (seconds() - start) / (double)calls;
    }
    wick_tensor_free(a);
    wick_tensor_free(b);
    wick_tensor_free(result);
    wick_context_free(context);
    say(given, "as wick_tensor_matmul: %.1f microseconds, %.1f GFLOP/s\n", 1e6 * each, flops / each / 1e9);
    return json_pack("{sf sf}", "seconds", each, "flops", flops);
}

static json_t *describe_timing(const invocation *given, const char *label, const wick_timing *t) {
    char share[16] = "-";
    if (!isnan(t->share_of_peak)) snprintf(share, sizeof share, "%.1f%%", 100 * t->share_of_peak);
    say(given, "%6s %12.1f %10.1f %8.1f %8s %7s  %s\n", label, 1e6 * t->seconds, t->flops / t->seconds / 1e9,
        t->bytes / t->seconds / 1e9, share, t->on_tensor_cores ? "yes" : "no", t->name);
    return json_pack("{ss sf sf sf so sb}", "name", t->name, "seconds", t->seconds, "flops", t->flops, "bytes",
                     t->bytes, "share_of_peak", json_measure(t->share_of_peak), "tensor_cores", t->on_tensor_cores);
}

static json_t *describe_report(const invocation *given, const wick_model *model, const wick_profile_report *report) {
    wick_model_info info = info_of(model);
    json_t *result = begin_result(model), *launches = json_array();
    say(given, "a %s with a batch of %" PRId64 " on %s (%s) in %s\n", report->step->name, report->batch, info.device,
        info.device_name, wick_precision_name(info.precision));
    say(given, "%6s %12s %10s %8s %8s %7s  %s\n", "launch", "microseconds", "GFLOP/s", "GB/s", "of peak", "tensor",
        "ops");
    for (int64_t i = 0; i < report->launch_count; i++) {
        char number[24];
        snprintf(number, sizeof number, "%" PRId64, i + 1);
        json_array_append_new(launches, describe_timing(given, number, report->launches[i]));
    }
    json_object_set_new(result, "batch", json_integer(report->batch));
    json_object_set_new(result, "step", describe_timing(given, "all", report->step));
    json_object_set_new(result, "launches", launches);
    json_object_set_new(result, "advice", json_string(report->advice));
    say(given, "%.0f samples a second\n%s", (double)report->batch / report->step->seconds, report->advice);
    return result;
}

void command_bench(const invocation *given, wick_model *model) {
    if (!model == !given->matmul || (given->matmul && given->batch))
        quit(EXIT_USAGE, "expected: wick bench MODEL [--batch N], or wick bench --matmul M,N,K");
    int64_t sizes[3] = {[M] = given->batch};
    if (given->matmul) parse_sizes(given->matmul, sizes);
    wick_profile_options options = {sizes[M], given->predict};
    wick_model *product = model ? NULL : make_product(given, sizes);
    wick_profile_report *report;
    must(wick_profile(&report, model ? model : product, &options));
    json_t *result = describe_report(given, model ? model : product, report);
    if (product) json_object_set_new(result, "tensor_call", time_bare_product(given, product, sizes));
    end_result(given, result);
    wick_profile_free(report);
    wick_model_free(product);
}
