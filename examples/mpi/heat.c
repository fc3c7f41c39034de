/* A simulation on several ranks trains one model from the samples that each rank makes: the temperature after one step
 * of diffusion, from a cell and its two neighbours. usage: mpirun -n 4 heat */
#include <stdio.h>
#include <stdlib.h>
#include <wick/mpi.h>

enum { CELLS = 256, STEPS = 600 };

/* A failure on any rank comes back on all of them. */
static wick_status train(wick_model *model, int rank) {
    static float temperature[CELLS + 2], next[CELLS];
    unsigned seed = (unsigned)rank + 1;
    /* The samples overlap: each starts one cell after the one before. */
    const wick_buffer batch[] = {{"around", temperature, WICK_SHAPE(CELLS, 3), .row_stride = 1},
                                 {"next", next, WICK_SHAPE(CELLS, 1)}};
    for (int step = 1; step <= STEPS; step++) {
        for (int i = 0; i < CELLS + 2; i++) temperature[i] = (float)rand_r(&seed) / (float)RAND_MAX;
        for (int i = 0; i < CELLS; i++) {
            const float *t = temperature + i;
            next[i] = t[1] + 0.4f * t[1] * (t[0] - 2 * t[1] + t[2]); /* warm matter conducts better */
        }
        wick_status status = wick_step(model, batch, 2);
        if (status) return status;
    }
    wick_metrics metrics;
    wick_status status = rank ? WICK_OK : wick_last_metrics(model, &metrics);
    if (!rank && !status) printf("loss %.2e on %d cells\n", metrics.loss, (int)metrics.samples);
    return wick_share_status(model, status);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    wick_graph *g = wick_graph_new();
    wick_node x = wick_tanh(g, wick_dense(g, wick_input(g, "around", WICK_SHAPE(3)), 32, NULL));
    wick_mse(g, wick_dense(g, x, 1, NULL), wick_input(g, "next", WICK_SHAPE(1)), NULL);

    wick_model *model;
    wick_model_options options = {0};
    wick_mpi_place(MPI_COMM_WORLD, &options);
    wick_model_new(&model, g, &options); /* on failure, the NULL model tells all ranks */
    wick_status status = wick_mpi_join(model, MPI_COMM_WORLD);
    if (!status) status = wick_set_optimizer(model, NULL, wick_adam(1e-2));
    if (!status) status = train(model, rank);
    if (status && !rank) fprintf(stderr, "heat: %s\n", wick_error());

    wick_model_free(model);
    wick_graph_free(g);
    MPI_Finalize();
    return status != WICK_OK;
}
