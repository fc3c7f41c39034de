#include "journal.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* An epoch of a text has a step for every few characters, which is too rare for a report. */
enum { TEXT_PERIOD = 100 };
enum { LEAST_BAR_STEPS = 32, MOST_BAR_STEPS = 256, BAR_CELLS = 20 };
#define REDRAW_SECONDS 0.1

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static bool is_multiple(int64_t step, int64_t period) { return period && step % period == 0; }

/* Each look at the loss drains a GPU's queue, so the bar takes as few as keep it moving and meet the other reports. */
static int64_t gpu_bar_steps(int64_t period) {
    for (int64_t steps = MOST_BAR_STEPS; steps >= LEAST_BAR_STEPS; steps--)
        if (period % steps == 0) return steps;
    return period;
}

static bool reads_tokens(const wick_model *model) {
    wick_item input;
    return !wick_get_item(model, WICK_INPUT, 0, &input) && !strcmp(input.type, "tokens");
}

static _Noreturn void fail_to_write(const char *path) {
    quit(EXIT_FAILURE, "cannot write %s: %s", path, strerror(errno));
}

/* A resumed run adds to its log. */
static FILE *open_log(const char *path, bool resumes) {
    FILE *log = fopen(path, resumes ? "a" : "w");
    if (!log) fail_to_write(path);
    if (ftell(log) <= 0) fputs("step,epoch,seconds,loss,accuracy,validation_loss,validation_accuracy\n", log);
    if (fflush(log)) fail_to_write(path);
    return log;
}

void journal_open(journal *j, const invocation *given, const wick_model *model) {
    wick_model_info info = info_of(model);
    const char *terminal = getenv("TERM");
    *j = (journal){given, .first_step = info.steps, .started = seconds(), .best_loss = NAN};
    j->period = given->report_every ? given->report_every : reads_tokens(model) ? TEXT_PERIOD : 0;
    j->has_bar = !given->json && isatty(STDOUT_FILENO) && terminal && strcmp(terminal, "dumb") != 0;
    j->tick = common_divisor(j->period, given->save_every);
    if (j->has_bar) j->tick = strcmp(info.device, "cpu") ? gpu_bar_steps(j->tick) : 1;
    if (given->log) j->log = open_log(given->log, info.steps > 0);
}

void journal_clear_bar(journal *j) {
    if (j->shows_bar) say(j->given, "\r\033[K");
    j->shows_bar = false;
}

/* A line that wrapped could not be drawn over. */
static void draw_bar(journal *j, const wick_progress *progress) {
    double now = seconds(), done = (double)(progress->step - j->first_step), rate = done / (now - j->started),
           share = done / (double)(progress->last_step - j->first_step);
    if (j->shows_bar && now - j->drawn < REDRAW_SECONDS) return;
    int64_t left = (int64_t)fmin(ceil((double)(progress->last_step - progress->step) / rate), INT32_MAX);
    char cells[BAR_CELLS + 1] = "", line[160];
    for (int i = 0; i < BAR_CELLS; i++) cells[i] = i < (int)(share * BAR_CELLS) ? '#' : '.';
    snprintf(line, sizeof line, "[%s] %3d%%  loss %-8.4g %.*f steps/s  %" PRId64 ":%02d:%02d left", cells,
             (int)(100 * share), progress->metrics->loss, rate < 10 ? 2 : 0, rate, left / 3600, (int)(left / 60 % 60),
             (int)(left % 60));
    struct winsize window = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
    say(j->given, "\r%.*s\033[K", window.ws_col ? window.ws_col - 1 : (int)sizeof line, line);
    j->shows_bar = true;
    j->drawn = now;
}

static void print_entry(const invocation *given, const journal_entry *e) {
    say(given, "epoch %" PRId64 ", step %" PRId64 ": ", e->epoch, e->step);
    say_metrics(given, &e->training);
    if (e->validation.samples) {
        say(given, "; validation ");
        say_metrics(given, &e->validation);
    }
    say(given, "\n");
}

/* A failure shows when the log is closed, so that a full disk does not cost the training. */
static void log_entry(FILE *log, const journal_entry *e) {
    const double figures[] = {e->training.loss, e->training.accuracy, e->validation.loss, e->validation.accuracy};
    fprintf(log, "%" PRId64 ",%" PRId64 ",%.6f", e->step, e->epoch, e->seconds);
    for (size_t i = 0; i < sizeof figures / sizeof *figures; i++)
        if (isnan(figures[i]))
            fputc(',', log);
        else
            fprintf(log, ",%.9g", figures[i]);
    fputc('\n', log);
    fflush(log);
}

static void make_entry(journal *j, const wick_progress *progress) {
    double samples = (double)j->sums.samples;
    journal_entry e = {progress->step,
                       progress->epoch + !progress->end_of_epoch,
                       seconds() - j->started,
                       {j->sums.loss / samples, j->sums.accuracy / samples, j->sums.samples},
                       progress->validation ? *progress->validation : (wick_metrics){NAN, NAN}};
    j->sums = (wick_metrics){0};
    j->best_loss = fmin(j->best_loss, e.validation.loss);
    if (j->count == j->capacity) j->entries = reallocarray(j->entries, j->capacity = 2 * j->count + 64, sizeof e);
    if (!j->entries) quit(EXIT_FAILURE, "out of memory");
    j->entries[j->count++] = e;
    journal_clear_bar(j);
    print_entry(j->given, &e);
    if (j->log) log_entry(j->log, &e);
}

void journal_add(journal *j, const wick_progress *progress) {
    const wick_metrics *latest = progress->metrics;
    if (latest->samples) {
        j->sums.loss += latest->loss * (double)latest->samples;
        j->sums.accuracy += latest->accuracy * (double)latest->samples;
        j->sums.samples += latest->samples;
    }
    bool is_last = progress->step == progress->last_step;
    if (is_last || progress->end_of_epoch || progress->validation || is_multiple(progress->step, j->period) ||
        is_multiple(progress->step, j->given->save_every))
        make_entry(j, progress);
    if (j->has_bar && !is_last) draw_bar(j, progress);
}

static void close_written(FILE *file, const char *path) {
    bool failed = ferror(file);
    if (fclose(file)) fail_to_write(path);
    if (failed) quit(EXIT_FAILURE, "could not write all of %s", path);
}

void journal_close(journal *j) {
    if (j->given->plot && j->count) {
        FILE *plot = fopen(j->given->plot, "w");
        if (!plot) fail_to_write(j->given->plot);
        write_curves(plot, j->given->words[0], j->entries, j->count);
        close_written(plot, j->given->plot);
    }
    if (j->log) close_written(j->log, j->given->log);
    free(j->entries);
}
