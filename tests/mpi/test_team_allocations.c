/* Each of one rank's allocations fails in turn. All ranks have to hear of it and none may be left waiting, so that
 * making the call again leads to the same weights as if nothing had happened. */
#include "../failing_allocations.h"
#include "ranks.h"

static int64_t refusals;

static bool all_need_another_try(wick_status status, int line) {
    is_in_call = false;
    int first = (int)status;
    MPI_Bcast(&first, 1, MPI_INT, 0, MPI_COMM_WORLD);
    expect_status(status, (wick_status)first, first ? "memory" : "", __FILE__, line);
    refusals += first != 0;
    return first;
}

#define INSIST(call) \
    while (is_in_call = true, all_need_another_try(call, __LINE__)) continue

static numbers train(void) {
    seed_random(1);
    wick_model *model =
        model_with(IGNORING_CLASSIFIER, (wick_model_options){test_device, .seed = (uint64_t)rank, .threads = 1});
    batch b = random_batch(model, 20, 3, 0);
    wick_data *data = data_of(&b);
    INSIST(wick_mpi_join(model, MPI_COMM_WORLD));
    INSIST(wick_fit(model, data, &(wick_fit_options){.steps = 2, .batch = 8, .resume = true, .validation_share = 0.2}));
    INSIST(wick_step(model, b.arrays, 2));
    INSIST(wick_forward(model, WICK_TRAIN, b.arrays, 2, NULL, 0));
    INSIST(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    INSIST(wick_update(model, NULL));
    numbers weights = all_weights(model);
    wick_model_free(model);
    wick_data_free(data);
    batch_free(b);
    return weights;
}

TEST(any_allocation_of_one_rank_may_fail) {
    dl_iterate_phdr(note_library, (const char *[]){"libwick", NULL});
    numbers wanted = train();
    for (int short_of_memory = 0; short_of_memory < ranks; short_of_memory++) {
        refusals = 0;
        for (int failing = 1, has_failed = true; has_failed; failing++) {
            countdown = rank == short_of_memory ? failing : 0;
            numbers got = train();
            if (memcmp(got.at, wanted.at, (size_t)got.count * sizeof *got.at) != 0)
                fail_msg("after allocation %d of rank %d failed, weights differ", failing, short_of_memory);
            free(got.at);
            has_failed = countdown <= 0;
            MPI_Bcast(&has_failed, 1, MPI_INT, short_of_memory, MPI_COMM_WORLD);
        }
        assert_true(refusals > 0);
        print_message("%ld refusals\n", refusals);
    }
    free(wanted.at);
}

RUN_TEAM_TESTS(SEEDED(any_allocation_of_one_rank_may_fail))
