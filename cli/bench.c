/* wick bench. */
#include "commands.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* (M, K) times (K, N) is a dense layer's prediction for a batch of M. */
static wick_model *make_product(const invocation *given, int64_t *rows) {
    int64_t sizes[3];
    char *next = (char *)given->matmul;
    for (int i = 0; i < 3; i++) {
        sizes[i] = strtoll(next, &next, 10);
        if (sizes[i] < 1 || *next++ != (i < 2 ? ',' : 0))
            quit(EXIT_USAGE, "--matmul takes three sizes, such as 4096,1024,512, not '%s'", given->matmul);
    }
    wick_graph *graph = wick_graph_new();
    wick_model *model;
    wick_dense(graph, wick_input(graph, "x", WICK_SHAPE(sizes[2])), sizes[1], &(wick_dense_options){.no_bias = true});
    must(wick_model_new(&model, graph, &given->model));
    wick_graph_free(graph);
    *rows = sizes[0];
    return model;
}

static json_t *describe_timing(const invocation *given, const char *label, const wick_timing *t) {
    char share[16] = "-";
    if (!isnan(t->share_of_peak)) snprintf(share, sizeof share, "%.1f%%", 100 * t->share_of_peak);
    say(given, "%6s %12.1f %10.1f %8.1f %8s %7s  %s\n", label, 1e6 * t->seconds, t->flops / t->seconds / 1e9,
        t->bytes / t->seconds / 1e9, share, t->on_tensor_cores ? "yes" : "no", t->name);
    return json_pack("{ss sf sf sf so sb}", "name", t->name, "seconds", t->seconds, "flops", t->flops, "bytes",
                     t->bytes, "share_of_peak", json_measure(t->share_of_peak), "tensor_cores", t->on_tensor_cores);
}

static void print_report(const invocation *given, const wick_model *model, const wick_profile_report *report) {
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
    end_result(given, result);
}

void command_bench(const invocation *given, wick_model *model) {
    if (!model == !given->matmul || (given->matmul && given->batch))
        quit(EXIT_USAGE, "expected: wick bench MODEL [--batch N], or wick bench --matmul M,N,K");
    wick_profile_options options = {given->batch, given->predict};
    wick_model *product = model ? NULL : make_product(given, &options.batch);
    wick_profile_report *report;
    must(wick_profile(&report, model ? model : product, &options));
    print_report(given, model ? model : product, report);
    wick_profile_free(report);
    wick_model_free(product);
}
