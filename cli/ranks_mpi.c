#include "program.h"
#include "ranks.h"

#include <stdio.h>
#include <stdlib.h>
#include <wick/mpi.h>

static int rank;

void ranks_start(char **arguments) {
    int provided;
    (void)arguments;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank && !freopen("/dev/null", "w", stdout)) quit(EXIT_FAILURE, "cannot open /dev/null");
}

bool ranks_is_first(void) { return rank == 0; }

void ranks_place(wick_model_options *options) { wick_mpi_place(MPI_COMM_WORLD, options); }

wick_status ranks_join(wick_model *model) { return wick_mpi_join(model, MPI_COMM_WORLD); }

void ranks_end(void) { MPI_Finalize(); }
