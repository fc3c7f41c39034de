/* A physics-informed network for u_xx + u_yy = -2 pi^2 sin(pi x) sin(pi y) on the unit square, with u = 0 on its edge.
 * The exact solution is sin(pi x) sin(pi y).
 * usage: poisson [STEPS [DEVICE [CHECKPOINT]]] */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <wick/wick.h>

enum { WIDTH = 32, DEPTH = 3, INSIDE = 1024, EDGE = 256, GRID = 101 };
static const double EDGE_WEIGHT = 100;

static void must(wick_status status) {
    if (!status) return;
    fprintf(stderr, "poisson: %s\n", wick_error());
    exit(1);
}

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static wick_node along(wick_graph *g, wick_node x, int axis) { return wick_slice(g, x, -1, axis, 1); }

static wick_model *make_model(const char *device) {
    wick_graph *g = wick_graph_new();
    wick_node inside = wick_input(g, "inside", WICK_SHAPE(2)), u = wick_scale(g, inside, 2, -1);
    for (int i = 0; i < DEPTH; i++)
        u = wick_tanh(g, wick_dense(g, u, WIDTH, &(wick_dense_options){.init = wick_init_xavier_normal(1)}));
    u = wick_output(g, wick_dense(g, u, 1, NULL));

    wick_node waves = wick_sine(g, inside, M_PI), gradient = wick_derivative(g, u, inside);
    wick_node residual = wick_scale(g, wick_multiply(g, along(g, waves, 0), along(g, waves, 1)), 2 * M_PI * M_PI, 0);
    for (int axis = 0; axis < 2; axis++)
        residual = wick_add(g, residual, along(g, wick_derivative(g, along(g, gradient, axis), inside), axis));
    wick_minimize(g, wick_square(g, residual), 1);
    wick_node on_edge = wick_reapply(g, inside, u, wick_input(g, "edge", WICK_SHAPE(2)));
    wick_minimize(g, wick_square(g, on_edge), EDGE_WEIGHT);

    wick_model *model;
    must(wick_model_new(&model, g, &(wick_model_options){device}));
    wick_graph_free(g);
    return model;
}

static wick_data *upload(wick_model *model, const float *points, int count) {
    wick_data *wrapped, *uploaded;
    must(wick_data_wrap(&wrapped, &(wick_buffer){NULL, points, WICK_SHAPE(count, 2)}, 1));
    must(wick_data_upload(&uploaded, wrapped, model));
    wick_data_free(wrapped);
    return uploaded;
}

static double relative_error(wick_model *model) {
    static double points[GRID][GRID][2], u[GRID][GRID];
    for (int i = 0; i < GRID; i++)
        for (int j = 0; j < GRID; j++) points[i][j][0] = points[j][i][1] = i / (GRID - 1.0);
    must(wick_predict(model, &(wick_buffer){"inside", points, WICK_SHAPE((int64_t)GRID * GRID, 2), WICK_FLOAT64}, 1,
                      &(wick_buffer){NULL, u, WICK_SHAPE((int64_t)GRID * GRID), WICK_FLOAT64}, 1, WICK_RAW));
    double error = 0, size = 0;
    for (int i = 0; i < GRID; i++)
        for (int j = 0; j < GRID; j++) {
            double exact = sin(M_PI * points[i][j][0]) * sin(M_PI * points[i][j][1]);
            error += (u[i][j] - exact) * (u[i][j] - exact);
            size += exact * exact;
        }
    return sqrt(error / size);
}

int main(int argc, char **argv) {
    static float inside[INSIDE][2], edge[EDGE][2];
    for (int i = 0; i < 2 * INSIDE; i++) inside[i / 2][i % 2] = (float)drand48();
    for (int i = 0; i < EDGE; i++) {
        edge[i][i % 2] = (float)i / EDGE;
        edge[i][1 - i % 2] = i % 4 < 2 ? 0 : 1;
    }
    wick_model *model = make_model(argc > 2 ? argv[2] : NULL);
    wick_data *sets[] = {upload(model, *inside, INSIDE), upload(model, *edge, EDGE)};
    wick_buffer points[] = {*wick_data_arrays(sets[0], NULL), *wick_data_arrays(sets[1], NULL)};
    wick_optimizer adam = wick_adam(5e-3);
    adam.schedule = WICK_COSINE;
    adam.schedule_steps = argc > 1 ? strtol(argv[1], NULL, 10) : 4000;
    must(wick_set_optimizer(model, NULL, adam));

    double began = seconds();
    for (int64_t step = 0; step < adam.schedule_steps; step++) must(wick_step(model, points, 2));
    must(wick_sync(model));
    double elapsed = seconds() - began;
    printf("relative L2 error %.3f%% after %d steps\n", 100 * relative_error(model), (int)adam.schedule_steps);
    printf("%.1f microseconds a training step\n", elapsed * 1e6 / (double)adam.schedule_steps);
    if (argc > 3) must(wick_save(model, argv[3]));
    wick_data_free(sets[0]);
    wick_data_free(sets[1]);
    wick_model_free(model);
    return 0;
}
