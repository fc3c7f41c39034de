/* Checks the gradients of a small network, trains it on MNIST, saves it, loads it again and tests it.
 * usage: mnist FOLDER_OF_IDX_FILES [CHECKPOINT] */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <wick/wick.h>

enum { EPOCHS = 6 };

static void must(wick_status status) {
    if (!status) return;
    fprintf(stderr, "mnist: %s\n", wick_error());
    exit(1);
}

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static wick_model *make_model(void) {
    wick_graph *g = wick_graph_new();
    wick_dense_options hidden = {.init = wick_init_kaiming_normal(0)};
    wick_node x = wick_scale(g, wick_input(g, "image", WICK_SHAPE(784)), 1.0 / 255, 0);
    x = wick_relu(g, wick_dense(g, x, 256, &hidden));
    x = wick_relu(g, wick_dense(g, x, 128, &hidden));
    x = wick_dense(g, x, 10, &(wick_dense_options){.name = "head"});
    wick_cross_entropy(g, x, wick_labels(g, "digit"), NULL);

    wick_model *model;
    must(wick_model_new(&model, g, &(wick_model_options){.precision = WICK_BF16}));
    wick_graph_free(g);
    return model;
}

static void print_check(const wick_gradcheck_result *result, void *user) {
    (void)user;
    printf("  %-16s %.1e from finite differences, %.1e on the device\n", result->name, result->difference_error,
           result->device_error);
}

static int after_epoch(const wick_progress *progress, void *model) {
    printf("epoch %d: loss %.4f\n", (int)progress->epoch, progress->metrics->loss);
    if (progress->epoch == EPOCHS - 2) must(wick_set_lr(model, NULL, 2e-4));
    return 0;
}

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3) {
        fprintf(stderr, "usage: mnist FOLDER_OF_IDX_FILES [CHECKPOINT]\n");
        return 2;
    }
    const char *checkpoint = argc > 2 ? argv[2] : "mnist.h5";
    wick_data *train, *test;
    must(wick_data_load(&train, argv[1], WICK_TRAIN_SPLIT));
    must(wick_data_load(&test, argv[1], WICK_TEST_SPLIT));
    wick_model *model = make_model(), *loaded;

    printf("gradient errors:\n");
    must(wick_gradcheck(model, train, &(wick_gradcheck_options){.batch = 128, .on_result = print_check}));

    must(wick_set_optimizer(model, NULL, wick_adamw(2e-3)));
    double start = seconds();
    must(wick_fit(model, train,
                  &(wick_fit_options){.epochs = EPOCHS, .batch = 128, .on_progress = after_epoch, .user = model}));
    double elapsed = seconds() - start;

    wick_metrics metrics;
    wick_model_info info;
    must(wick_save(model, checkpoint));
    must(wick_load(&loaded, checkpoint, &(wick_model_options){.precision = WICK_BF16}));
    must(wick_evaluate(loaded, test, &metrics));
    must(wick_get_info(model, &info));
    printf("saved and loaded %s\n", checkpoint);
    printf("test accuracy %.2f%% after %.3f s of training on %s (%s) in %s\n", 100 * metrics.accuracy, elapsed,
           info.device, info.device_name, wick_precision_name(info.precision));

    wick_model_free(loaded);
    wick_model_free(model);
    wick_data_free(train);
    wick_data_free(test);
    return 0;
}
