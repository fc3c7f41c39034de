/* A variational autoencoder on MNIST. Its loss is the negative evidence lower bound, in nats an image.
 * usage: autoencoder FOLDER_OF_IDX_FILES [EPOCHS [DEVICE [CHECKPOINT]]] */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <wick/wick.h>

enum { PIXELS = 784, WIDTH = 400, LATENT = 20, BATCH = 100 };

static void must(wick_status status) {
    if (!status) return;
    fprintf(stderr, "autoencoder: %s\n", wick_error());
    exit(1);
}

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static wick_model *make_model(const char *device) {
    wick_graph *g = wick_graph_new();
    wick_node image = wick_scale(g, wick_input(g, "image", WICK_SHAPE(PIXELS)), 1.0 / 255, 0);
    wick_node code = wick_dense(g, wick_relu(g, wick_dense(g, image, WIDTH, NULL)), 2L * LATENT, NULL);
    wick_node mean = wick_slice(g, code, -1, 0, LATENT), log_std = wick_slice(g, code, -1, LATENT, LATENT);
    wick_node std = wick_exp(g, log_std), z = wick_add(g, mean, wick_multiply(g, std, wick_normal(g, mean)));

    /* A loss is a mean, so its weight is the number of terms in the sum that it stands for. */
    wick_node squares = wick_add(g, wick_square(g, mean), wick_square(g, std));
    wick_minimize(g, wick_subtract(g, wick_scale(g, squares, 0.5, -0.5), log_std), LATENT);
    wick_node logits = wick_dense(g, wick_relu(g, wick_dense(g, z, WIDTH, NULL)), PIXELS, NULL);
    wick_minimize(g, wick_binary_cross_entropy(g, logits, image, NULL), PIXELS);

    wick_model *model;
    must(wick_model_new(&model, g, &(wick_model_options){device}));
    must(wick_set_optimizer(model, NULL, wick_adam(1e-3)));
    wick_graph_free(g);
    return model;
}

/* Without their labels, on the model's device. */
static wick_data *load_images(wick_model *model, const char *folder, wick_split split) {
    wick_data *labelled, *images, *uploaded;
    must(wick_data_load(&labelled, folder, split));
    must(wick_data_wrap(&images, wick_data_arrays(labelled, NULL), 1));
    must(wick_data_upload(&uploaded, images, model));
    wick_data_free(images);
    wick_data_free(labelled);
    return uploaded;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fprintf(stderr, "usage: autoencoder FOLDER_OF_IDX_FILES [EPOCHS [DEVICE [CHECKPOINT]]]\n");
        return 2;
    }
    wick_fit_options options = {.epochs = argc > 2 ? strtol(argv[2], NULL, 10) : 10, .batch = BATCH};
    wick_model *model = make_model(argc > 3 ? argv[3] : NULL);
    wick_data *train = load_images(model, argv[1], WICK_TRAIN_SPLIT),
              *test = load_images(model, argv[1], WICK_TEST_SPLIT);
    double began = seconds();
    must(wick_fit(model, train, &options));
    double elapsed = seconds() - began;

    wick_metrics metrics;
    wick_model_info info;
    must(wick_evaluate(model, test, &metrics));
    must(wick_get_info(model, &info));
    printf("test loss %.1f nats an image, after %d epochs\n", metrics.loss, (int)info.epochs);
    printf("%.1f microseconds a training step\n", elapsed * 1e6 / (double)info.steps);
    if (argc > 4) must(wick_save(model, argv[4]));
    wick_data_free(train);
    wick_data_free(test);
    wick_model_free(model);
    return 0;
}
