/* Trains a convolutional network from its description, and tests it.
 * usage: cnn MODEL.json FOLDER_OF_IDX_FILES [SEED] */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <wick/wick.h>

static void must(wick_status status) {
    if (!status) return;
    fprintf(stderr, "cnn: %s\n", wick_error());
    exit(1);
}

static int after_epoch(const wick_progress *progress, void *user) {
    (void)user;
    printf("epoch %d: loss %.4f\n", (int)progress->epoch, progress->metrics->loss);
    return 0;
}

int main(int argc, char **argv) {
    if (argc < 3 || argc > 4) {
        fprintf(stderr, "usage: cnn MODEL.json FOLDER_OF_IDX_FILES [SEED]\n");
        return 2;
    }
    wick_model *model;
    wick_data *train, *test;

    must(wick_load(&model, argv[1],
                   &(wick_model_options){.precision = WICK_BF16, .seed = argc > 3 ? strtoull(argv[3], NULL, 10) : 0}));
    must(wick_data_load(&train, argv[2], WICK_TRAIN_SPLIT));
    must(wick_data_load(&test, argv[2], WICK_TEST_SPLIT));
    struct timespec start, end;
    timespec_get(&start, TIME_UTC);
    must(wick_fit(model, train, &(wick_fit_options){.on_progress = after_epoch}));
    timespec_get(&end, TIME_UTC);

    wick_metrics metrics;
    must(wick_evaluate(model, test, &metrics));
    printf("test accuracy %.2f%% after %.3f s of training\n", 100 * metrics.accuracy,
           (double)(end.tv_sec - start.tv_sec) + 1e-9 * (double)(end.tv_nsec - start.tv_nsec));
    wick_model_free(model);
    wick_data_free(train);
    wick_data_free(test);
    return 0;
}
