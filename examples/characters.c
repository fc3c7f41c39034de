/* Trains a language model on the characters of a text, validates it on the last tenth, and lets it write.
 * usage: characters MODEL.json TEXT_FILE [PROMPT] */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <wick/wick.h>

enum { MAX_PROMPT = 1000, WRITTEN = 400 };

typedef struct {
    wick_model *model;
    wick_data *validation;
    double best, validating_seconds;
} run;

static void must(wick_status status) {
    if (!status) return;
    fprintf(stderr, "characters: %s\n", wick_error());
    exit(1);
}

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int validate(const wick_progress *progress, void *user) {
    run *r = user;
    wick_metrics metrics;
    double start = seconds();
    must(wick_evaluate(r->model, r->validation, &metrics));
    printf("step %d: training loss %.4f, validation loss %.4f\n", (int)progress->step, progress->metrics->loss,
           metrics.loss);
    r->best = fmin(r->best, metrics.loss);
    r->validating_seconds += seconds() - start;
    return 0;
}

int main(int argc, char **argv) {
    const char *prompt = argc > 3 ? argv[3] : "\n";
    if (argc < 3 || argc > 4 || strlen(prompt) > MAX_PROMPT) {
        fprintf(stderr, "usage: characters MODEL.json TEXT_FILE [PROMPT of up to %d bytes]\n", MAX_PROMPT);
        return 2;
    }
    run r = {.best = INFINITY};
    wick_data *train;
    must(wick_load(&r.model, argv[1], &(wick_model_options){.precision = WICK_BF16}));
    must(wick_data_load_for(&train, argv[2], WICK_TRAIN_SPLIT, r.model));
    must(wick_data_load_for(&r.validation, argv[2], WICK_TEST_SPLIT, r.model));
    double start = seconds();
    must(wick_fit(r.model, train, &(wick_fit_options){.on_progress = validate, .user = &r, .report_every = 250}));
    printf("best validation loss %.4f after %.2f s of training\n", r.best, seconds() - start - r.validating_seconds);

    int32_t given[MAX_PROMPT], written[WRITTEN];
    char text[4 * WRITTEN + 1];
    int64_t length;
    must(wick_encode(r.model, prompt, given, &length));
    must(wick_generate(r.model, given, length, written, WRITTEN,
                       &(wick_generate_options){.temperature = 0.8, .top_k = 40}));
    must(wick_decode(r.model, written, WRITTEN, text, NULL));
    printf("%s%s\n", prompt, text);
    wick_data_free(train);
    wick_data_free(r.validation);
    wick_model_free(r.model);
    return 0;
}
