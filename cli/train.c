/* wick train and wick eval. */
#include "commands.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    const invocation *given;
    wick_model *model;
    double saving_seconds;
    wick_metrics latest;
} training;

static wick_data *load_split(const invocation *given, wick_split split) {
    if (!given->data) quit(EXIT_USAGE, "--data is missing; see --help");
    wick_data *data;
    wick_status status = wick_data_load(&data, given->data, split);
    if (status != WICK_NO_SPLIT || split == WICK_TRAIN_SPLIT) must(status);
    return data;
}

/* Better to learn of a wrong path now than after the training. */
static void check_writable(const char *path) {
    char folder[PATH_MAX];
    struct stat facts;
    snprintf(folder, sizeof folder, "%s", path);
    if (access(dirname(folder), W_OK)) quit(EXIT_FAILURE, "cannot write %s: %s", path, strerror(errno));
    if (!stat(path, &facts) && !S_ISREG(facts.st_mode))
        quit(EXIT_FAILURE, "cannot write %s: it is not a regular file", path);
}

static void say_metrics(const invocation *given, const wick_metrics *metrics) {
    say(given, "loss %.4g", metrics->loss);
    if (!isnan(metrics->accuracy)) say(given, ", accuracy %.2f%%", 100 * metrics->accuracy);
    say(given, "\n");
}

static void report_test(const invocation *given, wick_model *model, const wick_data *test, json_t *result) {
    wick_metrics metrics;
    must(wick_evaluate(model, test, &metrics));
    say(given, "test, %" PRId64 " samples: ", metrics.samples);
    say_metrics(given, &metrics);
    json_object_set_new(result, "test_loss", json_measure(metrics.loss));
    if (!json_object_get(result, "loss")) json_object_set_new(result, "loss", json_measure(metrics.loss));
    if (!isnan(metrics.accuracy)) json_object_set_new(result, "accuracy", json_real(metrics.accuracy));
}

static int on_progress(const wick_progress *progress, void *user) {
    training *t = user;
    const invocation *given = t->given;
    t->latest = *progress->metrics;
    say(given, "epoch %" PRId64 ", step %" PRId64 ": ", progress->epoch + !progress->end_of_epoch, progress->step);
    say_metrics(given, progress->metrics);
    if (!given->save_every || progress->step % given->save_every || progress->step == progress->last_step) return 0;
    double start = seconds();
    must(wick_save(t->model, given->out));
    t->saving_seconds += seconds() - start;
    return 0;
}

void command_train(const invocation *given, wick_model *model) {
    if (given->save_every && !given->out) quit(EXIT_USAGE, "--save-every needs --out");
    if (given->steps && given->epochs) quit(EXIT_USAGE, "give --steps or --epochs, not both");
    wick_data *train = load_split(given, WICK_TRAIN_SPLIT), *test = load_split(given, WICK_TEST_SPLIT);
    wick_model_info info = info_of(model);
    say(given, "training on %s (%s) in %s\n", info.device, info.device_name, wick_precision_name(info.precision));
    if (given->out) check_writable(given->out);
    training t = {given, model};
    double start = seconds();
    must(wick_fit(model, train,
                  &(wick_fit_options){given->epochs, given->steps, given->batch, .resume = true,
                                      .on_progress = on_progress, .user = &t, .report_every = given->save_every}));
    double elapsed = seconds() - start - t.saving_seconds;
    if (t.latest.samples)
        say(given, "%" PRId64 " steps in %.3f s\n", info_of(model).steps - info.steps, elapsed);
    else
        say(given, "the run has already made %" PRId64 " steps; ask for more with --steps or --epochs\n", info.steps);
    if (given->out) must(wick_save(model, given->out));
    json_t *result = begin_result(model);
    json_object_set_new(result, "train_seconds", json_real(elapsed));
    if (t.latest.samples) json_object_set_new(result, "loss", json_measure(t.latest.loss));
    if (test) report_test(given, model, test, result);
    end_result(given, result);
    wick_data_free(train);
    wick_data_free(test);
}

void command_eval(const invocation *given, wick_model *model) {
    wick_data *test = load_split(given, WICK_TEST_SPLIT);
    if (!test) quit(EXIT_FAILURE, "%s", wick_error());
    json_t *result = begin_result(model);
    report_test(given, model, test, result);
    end_result(given, result);
    wick_data_free(test);
}
