/* Runs under mpirun. Each rank trains one model in the team and a twin alone, on the combined batch. */
#include "ranks.h"

/* Two losses that count different labels, and every kind of random draw. */
static const char *const descriptions[] = {JSON({"input" : [5], "layers" : [ {"type" : "dense", "units" : 12}, {"type" : "tanh"}, {"type" : "dropout", "rate" : 0.3, "name" : "kept"},
          {"type" : "normal", "name" : "noise"}, {"type" : "add", "from" : [ "kept", "noise" ]},
          {"type" : "dense", "units" : 3, "name" : "scores"}, {"type" : "labels", "name" : "y"},
          {"type" : "cross_entropy", "ignore" : 2, "from" : [ "scores", "y" ]},
          {"type" : "cross_entropy", "ignore" : 0, "smoothing" : 0.1, "from" : [ "scores", "y" ]} ],
          "train" : {"lr" : 0.01, "clip_norm" : 0.5, "average_decay" : 0.9}}),
                               JSON({"input" : [ 6, 6, 2 ], "layers" : [ {"type" : "random_crop", "padding" : 1}, {"type" : "random_flip"}, {"type" : "conv2d", "filters" : 8, "kernel" : 3}, {"type" : "relu"},
          {"type" : "maxpool", "size" : 2}, {"type" : "dropout"}, {"type" : "flatten"}, {"type" : "dense", "units" : 3} ], "loss" : "cross_entropy",
          "train" : {"optimizer" : "muon", "lr" : 0.01}}),
                                                                    JSON({"context" : 4, "layers" : [ {"type" : "embedding", "vocabulary" : 3, "width" : 16, "name" : "tokens"},
          {"type" : "transformer", "heads" : 2, "causal" : true, "dropout" : 0.2},
          {"type" : "dense", "units" : 3, "bias" : false, "share" : "tokens"} ], "loss" : "cross_entropy", "train" : {"optimizer" : "sgd", "lr" : 0.01}})};

typedef struct {
    wick_model *team, *alone;
} pair;

/* Every rank starts from another seed, and has to end up with rank 0's. */
static pair pair_with(const char *json, wick_model_options options) {
    pair p = {.alone = model_with(json, options)};
    options.seed = (uint64_t)rank;
    p.team = model_with(json, options);
    OK(wick_mpi_join(p.team, MPI_COMM_WORLD));
    return p;
}

static pair pair_of(const char *json) {
    return pair_with(json, (wick_model_options){.precision = WICK_F64, .threads = 1});
}

static void expect_one_set_of_bits(wick_model *model) {
    numbers own = all_weights(model), first = all_weights(model);
    MPI_Bcast(first.at, (int)first.count, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    assert_true(same_and_free(own, first));
}

static void expect_alike_and_free(pair p, double limit) {
    expect_one_set_of_bits(p.team);
    NEAR(weight_distance(p.team, p.alone), 0, limit);
    assert_int_equal(info_of(p.team).steps, info_of(p.alone).steps);
    wick_model_free(p.team);
    wick_model_free(p.alone);
}

/* Rank r has r + 1 samples. */
static int64_t samples_before(int later) { return (int64_t)later * (later + 1) / 2; }

static batch own_part(batch whole) {
    for (int i = 0; i < whole.count; i++) whole.arrays[i] = rows_of(whole.arrays[i], samples_before(rank), rank + 1);
    return whole;
}

static void expect_same_metrics(pair p) {
    wick_metrics got, wanted;
    OK(wick_last_metrics(p.team, &got));
    OK(wick_last_metrics(p.alone, &wanted));
    NEAR(got.loss, wanted.loss, 1e-11);
    NEAR(got.accuracy, wanted.accuracy, 1e-15);
    assert_int_equal(got.samples, wanted.samples);
}

TEST(uneven_steps_match_one_process) {
    for (int i = 0; i < 2 * COUNT_OF(descriptions); i++) {
        pair p =
            pair_with(descriptions[i / 2],
                      (wick_model_options){.precision = WICK_F64, .threads = 1, .debug = i % 2 * WICK_GUARD_MEMORY});
        for (int step = 0; step < 3; step++) {
            batch whole = random_batch(p.alone, samples_before(ranks), 3, 4);
            OK(wick_step(p.team, own_part(whole).arrays, whole.count));
            OK(wick_step(p.alone, whole.arrays, whole.count));
            expect_same_metrics(p);
            batch_free(whole);
        }
        expect_alike_and_free(p, 1e-11);
    }
}

TEST(forward_backward_and_update_match_one_process) {
    pair p = pair_of(descriptions[0]);
    batch whole = random_batch(p.alone, samples_before(ranks), 3, 0);
    for (int side = 0; side < 2; side++) {
        wick_model *model = side ? p.team : p.alone;
        OK(wick_forward(model, WICK_TRAIN, (side ? own_part(whole) : whole).arrays, 2, NULL, 0));
        for (int i = 0; i < 2; i++) OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
        if (side && ranks > 1) FAILS(WICK_WRONG_ORDER, "after the update", wick_save(model, scratch_path("early.h5")));
        OK(wick_update(model, NULL));
    }
    expect_same_metrics(p);
    expect_alike_and_free(p, 1e-11);
    batch_free(whole);
}

/* Three matrices of 8 MiB, so three buckets. */
TEST(a_model_of_several_buckets_matches_one_process) {
    if (on_emulator) skip();
    pair p = pair_of(
        JSON({"input" : [1024], "layers" : [ {"type" : "repeat", "times" : 3, "layers" : [ {"type" : "dense", "units" : 1024}, {"type" : "tanh"} ]} ], "loss" : "mse", "train" : {"optimizer" : "sgd", "lr" : 1}}));
    batch whole = random_batch(p.alone, samples_before(ranks), 0, 0);
    OK(wick_step(p.team, own_part(whole).arrays, 2));
    OK(wick_step(p.alone, whole.arrays, 2));
    expect_alike_and_free(p, 1e-13);
    batch_free(whole);
}

static int note_losses(const wick_progress *progress, void *user) {
    double *sums = user;
    sums[0] += progress->metrics->loss;
    sums[1] += progress->validation ? progress->validation->loss : 0;
    return progress->step == 20;
}

/* 53 samples leave a last batch of one, which is fewer than the ranks. Only rank 0 has the callback that ends it. */
TEST(fit_matches_one_process) {
    const wick_fit_options forms[] = {{.batch = 13, .validation_share = 0.2, .report_every = 3},
                                      {.batch = 9, .accumulate = 2},
                                      {.batch = 13, .memory_budget = 3 << 10, .report_every = 5},
                                      {.batch = 13, .validation_share = 0.2, .patience = 1, .validate_every = 1}};
    for (int i = 0; i < COUNT_OF(forms); i++) {
        pair p = pair_of(i ? IGNORING_CLASSIFIER : descriptions[0]);
        batch b = random_batch(p.alone, i == 2 ? 200 : 66, 3, 0);
        wick_data *data = data_of(&b);
        double sums[2][2] = {0};
        for (int side = 0; side < 2; side++) {
            wick_fit_options options = forms[i];
            options.epochs = 10;
            options.on_progress = side && rank ? NULL : note_losses;
            options.user = sums[side];
            OK(wick_set_lr(side ? p.team : p.alone, NULL, 0.1));
            OK(wick_fit(side ? p.team : p.alone, data, &options));
        }
        assert_true(forms[i].patience ? info_of(p.team).steps < 20 : info_of(p.team).steps == 20);
        if (!rank) NEAR(sums[1][0], sums[0][0], 1e-9);
        if (!rank && i) NEAR(sums[1][1], sums[0][1], 1e-9);
        expect_alike_and_free(p, 1e-10);
        wick_data_free(data);
        batch_free(b);
    }
}

/* Straight after the input, the ranks' mean statistics include the whole batch's mean. */
TEST(batch_norm_keeps_the_mean_of_the_ranks_statistics_in_every_precision) {
    FOR_PRECISIONS (precision) {
        pair p =
            pair_with(JSON({"input" : [3], "layers" : [ {"type" : "batchnorm", "name" : "norm"}, {"type" : "dense", "units" : 2} ], "loss" : "cross_entropy"}),
                                       (wick_model_options){.precision = precision, .threads = 1});
        batch b = random_batch(p.alone, 37, 2, 0);
        wick_data *data = data_of(&b);
        double means[2][3];
        for (int side = 0; side < 2; side++) {
            OK(fit_steps(side ? p.team : p.alone, data, 2, 37));
            OK(wick_read_parameter(side ? p.team : p.alone,
                                   &(wick_buffer){"norm.running_mean", means[side], WICK_SHAPE(3), WICK_FLOAT64}));
        }
        NEAR(relative_error(means[1], means[0], 3, 0), 0, 1e-5);
        expect_alike_and_free(p, 0.1);
        wick_data_free(data);
        batch_free(b);
    }
}

static wick_status step_and_wait(wick_model *model, batch b) {
    return wick_step(model, b.arrays, b.count) ?: wick_sync(model);
}

TEST(what_goes_wrong_on_the_last_rank_reaches_all_and_no_weight) {
    pair p = pair_of(IGNORING_CLASSIFIER);
    batch whole = random_batch(p.alone, samples_before(ranks), 2, 0), own = own_part(whole);
    bool is_last = rank == ranks - 1;
    int32_t labels[16] = {7};
    float values[5 * COUNT_OF(labels)] = {NAN};
    if (is_last) own.arrays[1] = (wick_buffer){NULL, labels, WICK_SHAPE(ranks), WICK_INT32};
    FAILS(WICK_BAD_LABEL, "step 1: label 7", step_and_wait(p.team, own));
    own = own_part(whole);
    if (is_last) own.arrays[0] = (wick_buffer){NULL, values, WICK_SHAPE(ranks, 5)};
    FAILS(WICK_NOT_FINITE, "step 2", step_and_wait(p.team, own));
    if (is_last) own.arrays[0].shape.dims[1] = 4;
    REFUSED(ranks > 1 ? ": the buffer for 'x': its shape" : "its shape", step_and_wait(p.team, own));
    FAILS(WICK_FILE_ERROR, "/nowhere",
          wick_share_status(p.team, is_last ? wick_save(p.team, "/nowhere/model.h5") : WICK_OK));
    if (ranks > 1) {
        own = own_part(whole);
        REFUSED("the ranks differ in the call", (is_last ? wick_accumulate : wick_step)(p.team, own.arrays, 2));
        OK(wick_set_lr(p.team, NULL, rank));
        REFUSED("their optimizers' settings", step_and_wait(p.team, own));
        OK(wick_set_lr(p.team, NULL, 1e-3));
    }
    assert_true(same_weights(p.team, p.alone));
    OK(step_and_wait(p.team, own_part(whole)));
    OK(step_and_wait(p.alone, whole));
    NEAR(weight_distance(p.team, p.alone), 0, 1e-11);
    wick_model_free(p.team);
    wick_model_free(p.alone);
    batch_free(whole);
}

TEST(a_rank_that_fails_within_a_step_leaves_none_waiting) {
    static bool breaks;
    if (on_gpu) skip();
    register_fragile_layer(&breaks);
    pair p = pair_of(FRAGILE_CLASSIFIER);
    batch whole = random_batch(p.alone, samples_before(ranks), 3, 0);
    breaks = rank == ranks - 1;
    FAILS(WICK_FILE_ERROR, "it broke", wick_step(p.team, own_part(whole).arrays, 2));
    assert_true(same_weights(p.team, p.alone));
    breaks = false;
    OK(wick_step(p.team, own_part(whole).arrays, 2));
    OK(wick_step(p.alone, whole.arrays, 2));
    expect_one_set_of_bits(p.team);
    NEAR(weight_distance(p.team, p.alone), 0, 1e-11);
    wick_model_free(p.team);
    wick_model_free(p.alone);
    batch_free(whole);
}

TEST(ranks_that_differ_are_refused_at_the_start) {
    if (ranks == 1) skip();
    wick_model *model = model_of(rank ? SMALL_CLASSIFIER : IGNORING_CLASSIFIER, WICK_F32);
    REFUSED("the ranks differ in their models' graphs", wick_mpi_join(model, MPI_COMM_WORLD));
    REFUSED("rank 1: it has no model", wick_mpi_join(rank == 1 ? NULL : model, MPI_COMM_WORLD));
    wick_model_free(model);
    model = model_of(SMALL_CLASSIFIER, rank ? WICK_F32 : WICK_F64);
    REFUSED("their precision", wick_mpi_join(model, MPI_COMM_WORLD));
    wick_model_free(model);

    pair p = pair_of(SMALL_CLASSIFIER);
    batch b = random_batch(p.alone, 40 + rank, 2, 0);
    wick_data *data = data_of(&b);
    REFUSED("the sizes of their data sets", wick_fit(p.team, data, NULL));
    FAILS(WICK_WRONG_ORDER, "in a team already", wick_mpi_join(p.team, MPI_COMM_WORLD));
    expect_alike_and_free(p, 0);
    wick_data_free(data);
    batch_free(b);
}

/* Rank 0 alone reads the file. */
TEST(one_process_hands_over_to_a_team_and_back) {
    const wick_model_options options = {test_device, WICK_F64, .threads = 1};
    pair p = {model_of(descriptions[0], WICK_F64), model_of(descriptions[0], WICK_F64)};
    batch b = random_batch(p.alone, 50, 3, 0);
    wick_data *data = data_of(&b);
    OK(fit_steps(p.alone, data, 3, 16));
    OK(wick_save(p.alone, scratch_path("alone.h5")));
    if (!rank) wick_model_free(p.team);
    if (!rank) OK(wick_load(&p.team, scratch_path("alone.h5"), &options));
    OK(wick_mpi_join(p.team, MPI_COMM_WORLD));
    OK(fit_steps(p.team, data, 3, 16));
    OK(wick_save(p.team, scratch_path("team.h5")));
    wick_model_free(p.team);
    OK(wick_load(&p.team, scratch_path("team.h5"), &options));
    OK(fit_steps(p.team, data, 3, 16));
    OK(fit_steps(p.alone, data, 6, 16));
    OK(wick_copy_average(p.team, p.team));
    OK(wick_copy_average(p.alone, p.alone));
    expect_alike_and_free(p, 1e-11);
    wick_data_free(data);
    batch_free(b);
}

RUN_TEAM_TESTS(SEEDED(uneven_steps_match_one_process), SEEDED(forward_backward_and_update_match_one_process),
               SEEDED(a_model_of_several_buckets_matches_one_process), SEEDED(fit_matches_one_process),
               SEEDED(batch_norm_keeps_the_mean_of_the_ranks_statistics_in_every_precision),
               SEEDED(what_goes_wrong_on_the_last_rank_reaches_all_and_no_weight),
               SEEDED(a_rank_that_fails_within_a_step_leaves_none_waiting),
               SEEDED(ranks_that_differ_are_refused_at_the_start), SEEDED(one_process_hands_over_to_a_team_and_back))
