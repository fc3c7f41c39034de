/* With one rank, NCCL's plain sum launches no kernel. This team's sum doubles the values instead, as two ranks with the
 * same batch would. Counts double too, so the bits are one process's only if every sum runs after all that it reads is
 * written, and before anything reads its result. */
#include "../models.h"

#include <nccl.h>

static ncclComm_t communicator;
static ncclRedOp_t doubling;
static int sums;

static const char *failure_of(ncclResult_t result) { return result ? ncclGetErrorString(result) : NULL; }

static const char *leave_as_it_is(void *values, int64_t count, wick_type type, wick_combination how, void *user) {
    (void)values, (void)count, (void)type, (void)how, (void)user;
    return NULL;
}

static const char *open_gpu(const char *address, bool *combines_on_gpu, void *user) {
    (void)address, (void)user;
    *combines_on_gpu = true;
    return failure_of(
        ncclCommInitAll(&communicator, 1, NULL)
            ?: ncclRedOpCreatePreMulSum(&doubling, &(float){2}, ncclFloat32, ncclScalarHostImmediate, communicator));
}

static const char *double_on_gpu(void *values, int64_t count, wick_type type, wick_combination how, void *stream,
                                 void *user) {
    (void)type, (void)user;
    if (how != WICK_COMBINE_SUM) return NULL;
    sums++;
    return failure_of(ncclAllReduce(values, values, (size_t)count, ncclFloat32, doubling, communicator, stream));
}

static const char *skip_on_gpu(void *values, int64_t count, wick_type type, wick_combination how, void *stream,
                               void *user) {
    (void)stream;
    return leave_as_it_is(values, count, type, how, user);
}

static void close_communicator(void *user) {
    (void)user;
    ncclCommDestroy(communicator);
}

/* Both models are in a team, so that they have the same plan. */
static numbers weights_after_steps(bool doubles) {
    enum { STEPS = 20, BUCKETS = 3 };
    wick_model *model = model_of(
        JSON({"input" : [1024], "layers" : [ {"type" : "repeat", "times" : 6, "layers" : [ {"type" : "dense", "units" : 1024}, {"type" : "tanh"} ]} ], "loss" : "mse", "train" : {"optimizer" : "sgd", "lr" : 1}}),
                                              WICK_BF16);
    OK(wick_join_team(model, &(wick_team){0, 1, leave_as_it_is, open_gpu, doubles ? double_on_gpu : skip_on_gpu,
                                          close_communicator}));
    seed_random(1);
    batch b = random_batch(model, 4096, 0, 0);
    wick_data *data = data_of(&b);
    OK(fit_steps(model, data, STEPS, 2048));
    assert_int_equal(sums, doubles * STEPS * (BUCKETS + 2));
    numbers weights = all_weights(model);
    wick_data_free(data);
    batch_free(b);
    wick_model_free(model);
    return weights;
}

TEST(sums_on_the_side_stream_keep_their_order) {
    numbers plain = weights_after_steps(false);
    assert_true(same_and_free(plain, weights_after_steps(true)));
}

RUN_TESTS(T(sums_on_the_side_stream_keep_their_order))
