/* Times training steps through the public API, with default options apart from the precision. Prints one JSON line
 * for each workload, as peers.py does. */
#include "calls.h"
#include "timing.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const char help[] =
    "usage: wick-bench [--workloads FILE] [--precision P] [--device D] [--threads N] [--seconds S] [--predict]\n"
    "                  [--calls] [--plan] [--profile] [--save-memory] [WORKLOAD...]\n"
    "The precision defaults to bf16. After S seconds, by default 10, a workload takes no further samples. --predict\n"
    "also times wick_predict, and --calls every other way to use a model. --plan prints each step's launches on\n"
    "standard error, and --profile the microseconds that each takes alone.\n";

typedef struct {
    wick_model_options options;
    double seconds;
    bool predicts, times_calls, shows_plan, profiles;
} settings;

/* What the timed calls work on. */
typedef struct {
    wick_model *model;
    wick_data *data;
    int64_t batch;
} subject;

/* The time to the first step counts from when a CUDA context exists, as it does in a program that embeds wick. */
static void make_context(const char *device) {
    struct {
        int (*start)(unsigned), (*retain)(void **, int), (*make_current)(void *);
    } cuda;
    void *driver = device && !strcmp(device, "cpu") ? NULL : dlopen("libcuda.so.1", RTLD_NOW), *context;
    if (!driver) return;
    memcpy(&cuda,
           (void *[]){dlsym(driver, "cuInit"), dlsym(driver, "cuDevicePrimaryCtxRetain"),
                      dlsym(driver, "cuCtxSetCurrent")},
           sizeof cuda);
    const char *ordinal = device ? strchr(device, ':') : NULL;
    if (!cuda.start(0) && !cuda.retain(&context, ordinal ? (int)strtol(ordinal + 1, NULL, 10) : 0))
        cuda.make_current(context);
}

static double last_loss(wick_model *model) {
    wick_metrics metrics;
    must(wick_last_metrics(model, &metrics));
    return metrics.loss;
}

static void train(const void *given, int64_t steps) {
    const subject *s = given;
    must(wick_fit(s->model, s->data, &(wick_fit_options){.steps = steps, .batch = s->batch}));
}

static void print_profile(wick_model *model, int64_t batch) {
    wick_profile_report *report;
    must(wick_profile(&report, model, &(wick_profile_options){batch, .no_advice = true, .seconds = 0.02}));
    for (int64_t i = 0; i < report->launch_count; i++)
        fprintf(stderr, "%9.1f %s\n", 1e6 * report->launches[i]->seconds, report->launches[i]->name);
    wick_profile_free(report);
}

static json_t *measure(const workload *w, const settings *how) {
    wick_buffer first[2] = {w->arrays[0], w->arrays[1]};
    if (w->batch < first[0].shape.dims[0]) first[0].shape.dims[0] = first[1].shape.dims[0] = w->batch;
    make_context(how->options.device);
    wick_model *model;
    double start = seconds();
    must(wick_model_new(&model, w->graph, &how->options));
    must(wick_set_optimizer(model, NULL, w->optimizer));
    must(wick_step(model, first, 2));
    double first_loss = last_loss(model), setup = seconds() - start;

    wick_data *host, *data;
    must(wick_data_wrap(&host, w->arrays, 2));
    must(wick_data_upload(&data, host, model));
    double step = median_microseconds(train, &(subject){model, data, .batch = w->batch}, how->seconds);

    wick_model_info info;
    const char *plan;
    must(wick_get_info(model, &info));
    must(wick_describe_plan(model, w->batch, &plan));
    if (how->shows_plan) fputs(plan, stderr);
    if (how->profiles) print_profile(model, w->batch);
    json_t *result =
        json_pack("{ss so so so so ss}", "precision", wick_precision_name(info.precision), "us_per_step",
                  rounded(step, 100), "setup_s", rounded(setup, 1e4), "first_loss", rounded(first_loss, 1e4),
                  "last_loss", rounded(last_loss(model), 1e4), "device", info.device);
    wick_memory_use use;
    if (!strncmp(info.device, "cuda:", 5) && !wick_get_memory_use((int)strtol(info.device + 5, NULL, 10), &use))
        json_object_set_new(result, "peak_mib", rounded((double)use.peak_bytes / (1 << 20), 10));
    if (how->predicts) json_object_set_new(result, "us_per_prediction", time_predictions(w, model, data, how->seconds));
    if (how->times_calls)
        json_object_set_new(result, "us_per_call", time_calls(w, &how->options, model, data, how->seconds));
    wick_data_free(host);
    wick_data_free(data);
    wick_model_free(model);
    return result;
}

static bool run_workload(const char *name, json_t *spec, const settings *how) {
    workload w;
    json_t *line = json_pack("{ss ss ss}", "workload", name, "peer", "wick", "precision",
                             wick_precision_name(how->options.precision));
    bool known = workload_make(&w, spec,
                               how->options.precision == WICK_BF16 || how->options.precision == WICK_I8 ? WICK_BFLOAT16
                                                                                                        : WICK_FLOAT32);
    json_t *result =
        known ? measure(&w, how) : json_pack("{ss}", "error", "the family is none of mlp, cnn, resnet and gpt");
    json_object_update(line, result);
    json_decref(result);
    print_json(line);
    workload_free(&w);
    return known;
}

/* In a process of its own, so that no workload starts with another's kernels loaded. */
static bool run_apart(const char *name, json_t *spec, const settings *how) {
    int status = 1;
    pid_t child = fork();
    if (child == 0) _exit(!run_workload(name, spec, how));
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

int main(int argc, char **argv) {
    settings how = {{.precision = WICK_BF16}, .seconds = 10};
    const char *path = DEFAULT_WORKLOADS, *name;
    int64_t threads = 0;
    bool wants_help = false, all_ran = true;
    int count = parse_options(argc - 1, argv + 1,
                              (option[]){{"workloads", .text = &path},
                                         {"precision", .precision = &how.options.precision},
                                         {"device", .text = &how.options.device},
                                         {"threads", .count = &threads},
                                         {"seconds", .real = &how.seconds},
                                         {"save-memory", .flag = &how.options.saves_memory},
                                         {"predict", .flag = &how.predicts},
                                         {"calls", .flag = &how.times_calls},
                                         {"plan", .flag = &how.shows_plan},
                                         {"profile", .flag = &how.profiles},
                                         {"help", .flag = &wants_help},
                                         {0}});
    if (wants_help) return fputs(help, stdout) == EOF;
    how.options.threads = threads > INT32_MAX ? INT32_MAX : (int32_t)threads;
    json_error_t error;
    json_t *specs = json_load_file(path, JSON_REJECT_DUPLICATES, &error), *spec;
    if (!json_is_object(specs))
        quit(EXIT_FAILURE, "%s: %s", path, specs ? "expected an object of workloads" : error.text);
    for (int i = 1; i <= count; i++)
        if (!json_object_get(specs, argv[i])) quit(EXIT_USAGE, "%s has no workload '%s'", path, argv[i]);
    for (int i = 1; i <= count; i++) all_ran &= run_apart(argv[i], json_object_get(specs, argv[i]), &how);
    if (!count)
        json_object_foreach (specs, name, spec) all_ran &= run_apart(name, spec, &how);
    json_decref(specs);
    return !all_ran;
}
