/* wick train and wick eval. */
#include "commands.h"
#include "journal.h"
#include "ranks.h"
#include "watchdog.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    const invocation *given;
    wick_model *model;
    double saving_seconds;
    journal journal;
    int64_t best_step;
} training;

static wick_data *load_split(const invocation *given, wick_model *model, wick_split split) {
    if (!given->data) quit(EXIT_USAGE, "--data is missing; see --help");
    wick_data *data;
    wick_status status = load_watched(&data, given->data, split, model);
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

static void set_measure(json_t *result, const char *prefix, const char *name, double number) {
    char key[32];
    snprintf(key, sizeof key, "%s%s", prefix, name);
    json_object_set_new(result, key, json_measure(number));
}

/* The test split's figures have no prefix, except for its loss. */
static void report_split(const invocation *given, wick_model *model, const wick_data *data, bool is_test,
                         json_t *result) {
    const char *prefix = is_test ? "" : "validation_";
    wick_metrics metrics;
    wick_errors errors;
    must(wick_evaluate(model, data, &metrics));
    must(wick_evaluate_errors(model, data, &errors));
    say(given, "%s, %" PRId64 " samples: ", is_test ? "test" : "validation", metrics.samples);
    say_metrics(given, &metrics);
    set_measure(result, is_test ? "test_" : prefix, "loss", metrics.loss);
    if (is_test && !json_object_get(result, "loss")) set_measure(result, "", "loss", metrics.loss);
    if (!isnan(metrics.accuracy)) set_measure(result, prefix, "accuracy", metrics.accuracy);
    if (!isnan(errors.rmse)) {
        say(given, ", RMSE %.4g, MAE %.4g", errors.rmse, errors.mae);
        set_measure(result, prefix, "rmse", errors.rmse);
        set_measure(result, prefix, "mae", errors.mae);
    }
    say(given, "\n");
}

static int on_progress(const wick_progress *progress, void *user) {
    training *t = user;
    const invocation *given = t->given;
    t->best_step = progress->best_step;
    journal_add(&t->journal, progress);
    if (!given->save_every || progress->step % given->save_every || progress->step == progress->last_step) return 0;
    double start = seconds();
    must(wick_save_in_background(t->model, given->out));
    t->saving_seconds += seconds() - start;
    return 0;
}

static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal_number) { interrupted = signal_number; }

/* A second Ctrl-C ends the program at once. */
static void catch_interrupt(void) {
    sigaction(SIGINT, &(struct sigaction){.sa_handler = note_interrupt, .sa_flags = (int)(SA_RESETHAND | SA_RESTART)},
              NULL);
}

static void check_usage(const invocation *given) {
    if (given->save_every && !given->out) quit(EXIT_USAGE, "--save-every needs --out");
    if (given->steps && given->epochs) quit(EXIT_USAGE, "give --steps or --epochs, not both");
    if (given->patience && isnan(given->validation) && !given->validate_every)
        quit(EXIT_USAGE, "--patience needs --validation or --validate-every");
    if (given->validation == 0 || given->validation >= 1)
        quit(EXIT_USAGE, "--validation takes a share between 0 and 1, such as 0.1");
}

/* A resumed run may repeat the option that it was started with. */
static bool resumes_standardized(const wick_model *model) {
    wick_model_info info = info_of(model);
    for (int i = 0; info.steps && i < info.layers; i++) {
        wick_item layer;
        must(wick_get_item(model, WICK_LAYER, i, &layer));
        if (!strcmp(layer.type, "standardize")) return true;
    }
    return false;
}

/* All ranks have the same failure. One tells of it, before any ends the job. */
static void must_together(wick_status status) {
    if (!status) return;
    if (ranks_is_first()) fprintf(stderr, "%s: %s\n", program_invocation_short_name, wick_error());
    ranks_end();
    exit(EXIT_FAILURE);
}

static wick_fit_options fit_options(const invocation *given, const wick_data *validation) {
    return (wick_fit_options){given->epochs,
                              given->steps,
                              given->batch,
                              .resume = true,
                              .validation = validation,
                              .validate_every = given->validate_every,
                              .patience = given->patience,
                              .stop = &interrupted,
                              .accumulate = given->accumulate};
}

static json_t *fit_and_save(const invocation *given, wick_model *model, const wick_data *train,
                            const wick_data *validation) {
    wick_model_info info = info_of(model);
    training t = {given, model, .best_step = -1};
    say(given, "training on %s (%s) in %s\n", info.device, info.device_name, wick_precision_name(info.precision));
    journal_open(&t.journal, given, model);
    wick_fit_options options = fit_options(given, validation);
    options.on_progress = on_progress;
    options.user = &t;
    options.report_every = t.journal.tick;
    double start = seconds();
    wick_status status = wick_fit(model, train, &options);
    double elapsed = seconds() - start - t.saving_seconds;
    journal_clear_bar(&t.journal);
    if (status) journal_close(&t.journal);
    fflush(stdout);
    must_together(status);
    if (t.journal.count)
        say(given, "%" PRId64 " steps in %.3f s\n", info_of(model).steps - info.steps, elapsed);
    else
        say(given, "the run has already made %" PRId64 " steps; ask for more with --steps or --epochs\n", info.steps);
    if (given->out) must(wick_save(model, given->out));
    json_t *result = begin_result(model);
    json_object_set_new(result, "train_seconds", json_real(elapsed));
    if (t.journal.count) set_measure(result, "", "loss", t.journal.entries[t.journal.count - 1].training.loss);
    if (t.best_step >= 0) set_measure(result, "best_validation_", "loss", t.journal.best_loss);
    journal_close(&t.journal);
    if (given->patience && t.best_step >= 0) {
        say(given, "kept the weights of step %" PRId64 "\n", t.best_step);
        json_object_set_new(result, "best_step", json_integer(t.best_step));
    }
    return result;
}

static void report_training(const invocation *given, wick_model *model, json_t *result, const wick_data *validation,
                            const wick_data *test) {
    if (interrupted) {
        say(given, "interrupted; %s%s\n", given->out ? "saved to " : "nothing is saved without --out",
            given->out ? given->out : "");
        json_object_set_new(result, "interrupted", json_true());
    } else {
        if (validation) report_split(given, model, validation, false, result);
        if (test) report_split(given, model, test, true, result);
    }
    end_result(given, result);
}

void command_train(const invocation *given, wick_model *model) {
    check_usage(given);
    wick_data *all = load_split(given, model, WICK_TRAIN_SPLIT), *test = load_split(given, model, WICK_TEST_SPLIT);
    wick_data *rest = NULL, *validation = NULL;
    wick_model *scaled = NULL;
    if (given->out && ranks_is_first()) check_writable(given->out);
    if (given->plot && ranks_is_first()) check_writable(given->plot);
    bool validates_on_test = given->validate_every && isnan(given->validation);
    if (validates_on_test && !test)
        quit(EXIT_FAILURE, "--validate-every needs --validation or a test split: %s", wick_error());
    if (!isnan(given->validation)) must(wick_data_split(&rest, &validation, all, given->validation));
    const wick_data *train = rest ? rest : all;
    if (given->standardize && !resumes_standardized(model)) must(wick_model_standardized(&scaled, model, train));
    if (scaled) model = scaled;
    if (!isnan(given->lr)) must(wick_set_lr(model, NULL, given->lr));
    must_together(ranks_join(model));
    catch_interrupt();
    const wick_data *watched = validates_on_test ? test : validation;
    wick_fit_options options = fit_options(given, watched);
    if (ranks_is_first())
        report_training(given, model, fit_and_save(given, model, train, watched), validation, test);
    else
        must_together(wick_fit(model, train, &options));
    wick_model_free(scaled);
    wick_data_free(rest);
    wick_data_free(validation);
    wick_data_free(all);
    wick_data_free(test);
}

void command_eval(const invocation *given, wick_model *model) {
    wick_data *test = load_split(given, model, WICK_TEST_SPLIT);
    if (!test) quit(EXIT_FAILURE, "%s", wick_error());
    json_t *result = begin_result(model);
    report_split(given, model, test, true, result);
    end_result(given, result);
    wick_data_free(test);
}
