/* Fits a surrogate to a simulation's results, which are four times the memory that they may take on the GPU. The model
 * scales its inputs and outputs itself, and stops when it no longer improves. Then it times the streaming.
 * usage: surrogate OUT.h5 [SAMPLES [BATCH [DEVICE]]] */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <wick/wick.h>

enum { LAYERS = 12, INPUTS = 2 * LAYERS + 2, OUTPUTS = 3 };

/* One run: a wall of layers between two temperatures. */
typedef struct {
    float thickness[LAYERS], conductivity[LAYERS], inside, outside; /* in m, W/(m K) and K */
    float flux, middle, resistance;                                 /* in W/m^2, K and m^2 K/W */
} wall;

static void must(wick_status status) {
    if (!status) return;
    fprintf(stderr, "surrogate: %s\n", wick_error());
    exit(1);
}

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static float between(double low, double high) { return (float)(low + (high - low) * drand48()); }

static wall simulate(void) {
    wall w = {.inside = between(900, 1400), .outside = between(250, 320)};
    float inner_half = 0;
    for (int i = 0; i < LAYERS; i++) {
        w.thickness[i] = between(0.002, 0.02);
        w.conductivity[i] = between(5, 50);
        w.resistance += w.thickness[i] / w.conductivity[i];
        if (i < LAYERS / 2) inner_half = w.resistance;
    }
    w.flux = (w.inside - w.outside) / w.resistance;
    w.middle = w.inside - w.flux * inner_half;
    return w;
}

static wick_model *make_model(const char *device, const wick_data *data) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_input(g, "wall", WICK_SHAPE(INPUTS));
    for (int i = 0; i < 3; i++) x = wick_relu(g, wick_dense(g, x, 128, NULL));
    wick_mse(g, wick_dense(g, x, OUTPUTS, NULL), wick_input(g, "results", WICK_SHAPE(OUTPUTS)), NULL);
    wick_model *plain, *scaled;
    must(wick_model_new(&plain, g, &(wick_model_options){device, WICK_BF16}));
    must(wick_model_standardized(&scaled, plain, data));
    wick_model_free(plain);
    wick_graph_free(g);
    return scaled;
}

static int report(const wick_progress *progress, void *user) {
    (void)user;
    printf("epoch %d: loss %.3g, validation %.3g\n", (int)progress->epoch, progress->metrics->loss,
           progress->validation->loss);
    return 0;
}

/* The first call warms up. */
static double samples_a_second(wick_model *model, const wick_data *data, int64_t batch, int64_t budget) {
    wick_fit_options options = {.epochs = 3, .batch = batch, .memory_budget = budget};
    must(wick_fit(model, data, &options));
    double start = seconds();
    must(wick_fit(model, data, &options));
    return (double)(options.epochs * wick_data_arrays(data, NULL)->shape.dims[0]) / (seconds() - start);
}

static void time_streaming(wick_model *model, const wick_data *data, int64_t batch, int64_t budget) {
    wick_data *resident;
    double copy;
    must(wick_measure_copy_rate(model, &copy));
    copy /= sizeof(wall);
    must(wick_data_upload(&resident, data, model));
    double step = samples_a_second(model, resident, batch, 0), streamed = samples_a_second(model, data, batch, budget);
    printf("million samples a second: %.2f streamed; the copy allows %.2f and the step %.2f; that is %.0f%%\n",
           streamed / 1e6, copy / 1e6, step / 1e6, 100 * streamed / fmin(copy, step));
    wick_data_free(resident);
}

int main(int argc, char **argv) {
    int64_t count = argc > 2 ? strtoll(argv[2], NULL, 10) : 10000000,
            batch = argc > 3 ? strtoll(argv[3], NULL, 10) : 4096;
    wall *runs = argc > 1 && count > 0 ? calloc((size_t)count, sizeof *runs) : NULL;
    if (!runs) {
        fprintf(stderr, "usage: surrogate OUT.h5 [SAMPLES [BATCH [DEVICE]]], with no more samples than memory holds\n");
        return 2;
    }
    for (int64_t i = 0; i < count; i++) runs[i] = simulate();
    wick_buffer arrays[] = {{"wall", runs->thickness, WICK_SHAPE(count, INPUTS), .row_stride = INPUTS + OUTPUTS},
                            {"results", &runs->flux, WICK_SHAPE(count, OUTPUTS), .row_stride = INPUTS + OUTPUTS}};
    wick_data *all, *train, *validation;
    must(wick_data_wrap(&all, arrays, 2));
    must(wick_data_split(&train, &validation, all, 0.1));
    int64_t budget = wick_data_arrays(train, NULL)->shape.dims[0] * (int64_t)sizeof(wall) / 4;

    wick_model *model = make_model(argc > 4 ? argv[4] : NULL, train);
    must(wick_fit(model, train,
                  &(wick_fit_options){.epochs = 50,
                                      .batch = batch,
                                      .on_progress = report,
                                      .validation = validation,
                                      .patience = 3,
                                      .memory_budget = budget}));
    must(wick_save(model, argv[1]));

    wall fresh = simulate();
    float guess[OUTPUTS];
    must(wick_predict(model, &(wick_buffer){"wall", &fresh, WICK_SHAPE(1, INPUTS)}, 1,
                      &(wick_buffer){NULL, guess, WICK_SHAPE(1, OUTPUTS)}, 1, WICK_RAW));
    printf("a new wall: flux %.0f (simulated: %.0f), middle %.1f (%.1f), resistance %.5f (%.5f)\n", guess[0],
           fresh.flux, guess[1], fresh.middle, guess[2], fresh.resistance);

    time_streaming(model, train, batch, budget);
    wick_model_free(model);
    wick_data_free(train);
    wick_data_free(validation);
    wick_data_free(all);
    free(runs);
    return 0;
}
