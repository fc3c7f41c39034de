/* The main function of a test program that runs under mpirun. */
#ifndef WICK_TESTS_RANKS_H
#define WICK_TESTS_RANKS_H

#include "../models.h"

#include <wick/mpi.h>

static int rank, ranks;

static int reseed(void **state) {
    (void)state;
    seed_random(1);
    return 0;
}

#define SEEDED(name) cmocka_unit_test_setup(name, reseed)

/* A rank whose assertion fails has to end the job, since the others would wait for it. */
static int run_on_all_ranks(int argc, char **argv, const struct CMUnitTest *tests, int count) {
    choose_device(argc, argv);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int i = 0; i < count; i++)
        if (_cmocka_run_group_tests("team", &tests[i], 1, NULL, NULL)) MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Finalize();
    return 0;
}

#define RUN_TEAM_TESTS(...)                                          \
    int main(int argc, char **argv) {                                \
        const struct CMUnitTest tests[] = {__VA_ARGS__};             \
        return run_on_all_ranks(argc, argv, tests, COUNT_OF(tests)); \
    }

#endif
