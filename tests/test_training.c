/* The three levels of training, optimizers, and repeatability. */
#include "models.h"

TEST(fit_step_and_three_calls_agree) {
    FOR_PRECISIONS (precision) {
        wick_model *fitted = model_of(SMALL_CLASSIFIER, precision), *stepped = model_of(SMALL_CLASSIFIER, precision),
                   *split = model_of(SMALL_CLASSIFIER, precision);
        batch b = random_batch(fitted, 50, 2, 0);
        wick_data *data = data_of(&b);
        OK(wick_fit(fitted, data, &(wick_fit_options){.epochs = 2, .batch = 16, .no_shuffle = true}));
        for (int step = 0; step < 8; step++) {
            int64_t first = step % 4 * 16L, count = step % 4 == 3 ? 2 : 16;
            wick_buffer part[] = {rows_of(b.arrays[0], first, count), rows_of(b.arrays[1], first, count)};
            OK(wick_step(stepped, part, 2));
            OK(wick_forward(split, WICK_TRAIN, part, 2, NULL, 0));
            OK(wick_backward(split, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
            OK(wick_update(split, NULL));
        }
        assert_true(same_weights(fitted, stepped));
        assert_true(weight_distance(split, stepped) < (is_rounded(precision) ? 1e-3 : 1e-6));
        assert_true(info_of(fitted).steps == 8 && info_of(fitted).epochs == 2 && info_of(split).steps == 8);
        wick_data_free(data);
        batch_free(b);
        wick_model_free(fitted), wick_model_free(stepped), wick_model_free(split);
    }
}

TEST(one_seed_gives_the_same_bits_however_it_is_run) {
    const wick_model_options variants[] = {
        {.threads = 1}, {.threads = 3}, {.debug = WICK_NO_EARLY_LAUNCH}, {.debug = WICK_NO_REPLAY}, {.max_batch = 64}};
    FOR_PRECISIONS (precision) {
        for (int wide = 0; wide < (on_emulator ? 1 : 2); wide++) {
            const char *json = wide ? WIDE_CLASSIFIER : SMALL_CLASSIFIER;
            wick_model *first = model_of(json, precision);
            batch b = random_batch(first, wide ? 5000 : 640, 2, 0);
            wick_data *data = data_of(&b);
            OK(fit_steps(first, data, 300, 64));
            for (int i = 0; i < COUNT_OF(variants); i++) {
                wick_model_options options = variants[i];
                options.precision = precision;
                wick_model *again = model_with(json, options);
                OK(fit_steps(again, data, 7, 64));
                OK(fit_steps(again, data, 293, 64));
                assert_true(same_weights(first, again));
                wick_model_free(again);
            }
            wick_data_free(data);
            batch_free(b);
            wick_model_free(first);
        }
    }
}

/* Returns the sum of what it predicts. */
static double call_by_letter(wick_model *model, char letter, const wick_data *data, const batch *b) {
    const wick_buffer *resident = wick_data_arrays(data, NULL);
    float scores[16][2] = {0};
    if (letter == 's' || letter == 'h') OK(wick_step(model, letter == 's' ? resident : b->arrays, 2));
    if (letter == 'f') OK(wick_forward(model, WICK_TRAIN, resident, 2, NULL, 0));
    if (letter == 'b') OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    if (letter == 'u') OK(wick_update(model, NULL));
    if (letter == 't') OK(fit_steps(model, data, 19, 4));
    if (letter == 'p')
        OK(wick_predict(model, b->arrays, 1, &(wick_buffer){NULL, scores, WICK_SHAPE(16, 2)}, 1, WICK_RAW));
    return scores[0][0] + scores[15][1];
}

/* A graph leaves the clock where it expects the next call to need it. */
TEST(single_calls_give_the_same_bits_in_and_out_of_rhythm) {
    const char *rhythm = "ssssss fbu fbu fbu fbu fbu fbu s fpbu ffbbu ph ph ph ph ph ph t s t fbu ss pp fbu";
    wick_model *models[] = {model_with(SMALL_CLASSIFIER, (wick_model_options){0}),
                            model_with(SMALL_CLASSIFIER, (wick_model_options){.debug = WICK_NO_REPLAY})};
    batch b = random_batch(models[0], 16, 2, 0);
    wick_data *host = data_of(&b), *data;
    OK(wick_data_upload(&data, host, models[0]));
    for (const char *letter = rhythm; *letter; letter++)
        NEAR(call_by_letter(models[0], *letter, data, &b), call_by_letter(models[1], *letter, data, &b), 0);
    assert_true(same_weights(models[0], models[1]));
    NEAR(last_loss(models[0]), last_loss(models[1]), 0);
    wick_data_free(data), wick_data_free(host);
    batch_free(b);
    wick_model_free(models[0]), wick_model_free(models[1]);
}

typedef struct {
    int order[2][100];
    int reports;
} visits;

/* With a rate of 0 and a batch of 1, the loss tells which sample a step saw. */
static int note_sample(const wick_progress *progress, void *user) {
    visits *v = user;
    assert_true(progress->last_step == 200 && progress->end_of_epoch == (progress->step % 100 == 0) &&
                progress->metrics->samples == 1);
    v->order[v->reports / 100][v->reports % 100] = (int)lround(sqrt(progress->metrics->loss));
    v->reports++;
    return 0;
}

TEST(each_epoch_sees_every_sample_once_in_a_new_order) {
    float x[100];
    for (int i = 0; i < 100; i++) x[i] = (float)i;
    batch b = {{{.data = x, .shape = WICK_SHAPE(100)}, {.data = x, .shape = WICK_SHAPE(100)}}, 2};
    wick_data *data = data_of(&b);
    wick_model *model = model_of(ONE_WEIGHT, WICK_F32);
    visits v = {0};
    OK(wick_set_lr(model, NULL, 0));
    OK(wick_fit(
        model, data,
        &(wick_fit_options){.epochs = 2, .batch = 1, .on_progress = note_sample, .user = &v, .report_every = 1}));
    int seen[100] = {0}, unmoved = 0, repeated = 0, rises = 0;
    for (int i = 0; i < 100; i++) {
        seen[v.order[0][i]] += 1;
        seen[v.order[1][i]] += 10;
        unmoved += v.order[0][i] == i;
        repeated += v.order[0][i] == v.order[1][i];
        rises += i && v.order[0][i] > v.order[0][i - 1];
    }
    for (int i = 0; i < 100; i++) assert_int_equal(seen[i], 11);
    assert_true(unmoved < 6 && repeated < 6 && rises > 40 && rises < 60);
    wick_data_free(data);
    wick_model_free(model);
}

static int stop_at_once(const wick_progress *progress, void *user) { return (void)progress, (void)user, 1; }

TEST(fit_counts_from_the_call_or_from_the_start) {
    wick_model *model = model_of(SMALL_CLASSIFIER, WICK_F32);
    batch b = random_batch(model, 70, 2, 0);
    wick_data *data = data_of(&b);
    const struct {
        wick_fit_options options;
        int64_t steps;
    } rows[] = {{{0}, 3},
                {{.steps = 2}, 5},
                {{.steps = 7, .resume = true}, 7},
                {{.epochs = 2, .resume = true}, 7},
                {{.epochs = 4, .resume = true}, 12},
                {{.epochs = 5, .steps = 4}, 16},
                {{.epochs = 9, .on_progress = stop_at_once}, 18},
                {{.epochs = 2, .batch = 1000}, 20}};
    for (int i = 0; i < COUNT_OF(rows); i++) {
        OK(wick_fit(model, data, &rows[i].options));
        assert_int_equal(info_of(model).steps, rows[i].steps);
    }
    wick_data_free(data);
    batch_free(b);
    wick_model_free(model);
}

TEST(a_zero_setting_is_zero_also_between_replays) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(SMALL_CLASSIFIER, precision);
        batch b = random_batch(model, 16, 2, 0);
        wick_data *host = data_of(&b), *data;
        OK(wick_data_upload(&data, host, model));
        OK(wick_set_optimizer(model, NULL, wick_sgd(0.1, 0.9)));
        numbers before = all_weights(model);
        OK(fit_steps(model, data, 128, 16));
        assert_false(same_and_free(before, all_weights(model)));
        before = all_weights(model);
        OK(wick_set_lr(model, NULL, 0));
        OK(fit_steps(model, data, 128, 16));
        assert_true(same_and_free(before, all_weights(model)));
        wick_data_free(host), wick_data_free(data);
        batch_free(b);
        wick_model_free(model);

        /* With both betas 0 and no decay, Adam moves a weight by exactly the rate. */
        wick_optimizer settings = wick_adamw(0.25);
        settings.beta1 = settings.beta2 = settings.weight_decay = 0;
        model = model_of(ONE_WEIGHT, precision);
        OK(wick_set_optimizer(model, NULL, settings));
        wick_buffer pair[] = {{.data = (float[]){1}, .shape = WICK_SHAPE(1)},
                              {.data = (float[]){8}, .shape = WICK_SHAPE(1)}};
        for (int step = 0; step < 3; step++) OK(wick_step(model, pair, 2));
        numbers after = all_weights(model);
        NEAR(after.at[0], 0.75, 1e-6);
        free(after.at);
        wick_model_free(model);
    }
}

static double only(numbers list) {
    double number = list.at[0];
    free(list.at);
    return number;
}

TEST(backward_adds_and_update_clears) {
    wick_model *model = model_of(ONE_WEIGHT, WICK_F32);
    float y, slope;
    wick_buffer x = {.data = (float[]){3}, .shape = WICK_SHAPE(1)}, out = x, seed = x, input_gradient = x;
    out.data = &y, seed.data = (float[]){2}, input_gradient.data = &slope;
    OK(wick_set_optimizer(model, NULL, wick_sgd(0.5, 0)));
    FAILS(WICK_WRONG_ORDER, "needs a wick_forward", wick_backward(model, WICK_ALL_GRADIENTS, &seed, 1, NULL, 0));
    FAILS(WICK_WRONG_ORDER, "needs gradients", wick_update(model, NULL));
    OK(wick_forward(model, WICK_TRAIN, &x, 1, &out, 1));
    FAILS(WICK_WRONG_ORDER, "computed no loss", wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    for (int i = 0; i < 2; i++) OK(wick_backward(model, WICK_ALL_GRADIENTS, &seed, 1, NULL, 0));
    OK(wick_backward(model, WICK_INPUT_GRADIENTS_ONLY, &seed, 1, &input_gradient, 1));
    NEAR(only(all_gradients(model)), 12, 0);
    OK(wick_update(model, NULL));
    NEAR(only(all_weights(model)), -6, 0);
    NEAR(only(all_gradients(model)), 0, 0);
    FAILS(WICK_WRONG_ORDER, "since the weights last changed",
          wick_backward(model, WICK_ALL_GRADIENTS, &seed, 1, NULL, 0));

    /* A step takes in what is still there: 6 from backward, and 2 * (-18 - 3) * 3 of its own. */
    OK(wick_forward(model, WICK_TRAIN, &x, 1, &out, 1));
    OK(wick_backward(model, WICK_ALL_GRADIENTS, &seed, 1, &input_gradient, 1));
    assert_true(y == -18 && slope == -12);
    OK(wick_step(model, (wick_buffer[]){x, x}, 2));
    NEAR(only(all_weights(model)), -6 - 0.5 * (6 - 126), 0);
    wick_model_free(model);
}

TEST(each_optimizer_moves_its_own_parameters_by_its_own_count) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(SMALL_CLASSIFIER, precision);
        batch b = random_batch(model, 16, 2, 0);
        OK(wick_add_optimizer(model, "top", wick_adam(0.01), (const char *[]){"head"}, 1));
        OK(wick_add_optimizer(model, "one bias", wick_sgd(0, 0), (const char *[]){"body.b*"}, 1));
        numbers before = all_weights(model);
        for (int step = 0; step < 3; step++) {
            OK(wick_forward(model, WICK_TRAIN, b.arrays, 2, NULL, 0));
            OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
            OK(wick_update(model, "default"));
        }
        numbers after = all_weights(model);
        assert_memory_not_equal(before.at, after.at, 100 * sizeof(double));
        assert_memory_equal(before.at + 100, after.at + 100, 62 * sizeof(double));
        free(after.at);
        OK(wick_clear_gradients(model, NULL));
        OK(wick_step(model, b.arrays, 2));
        after = all_weights(model);
        assert_memory_equal(before.at + 100, after.at + 100, 20 * sizeof(double));
        NEAR(fabs(after.at[161] - before.at[161]), 0.01, 1e-6); /* Adam's first step */
        free(before.at), free(after.at);
        batch_free(b);
        wick_model_free(model);
    }
}

TEST(a_subgraph_applied_twice_shares_its_weights) {
    wick_graph *g = wick_graph_new();
    wick_node left = wick_input(g, "left", WICK_SHAPE(4)), right = wick_input(g, "right", WICK_SHAPE(4));
    wick_node tower = wick_output(g, wick_dense(g, wick_tanh(g, wick_dense(g, left, 9, NULL)), 3, NULL));
    wick_mse(g, tower, wick_output(g, wick_reapply(g, left, tower, right)), NULL);
    wick_model *model;
    OK(wick_model_new(&model, g, &(wick_model_options){test_device}));
    wick_graph_free(g);
    assert_int_equal(info_of(model).parameters, 4);
    batch b = random_batch(model, 5, 0, 0);
    float first[15], second[15];
    OK(wick_step(model, b.arrays, 2));
    OK(wick_predict(
        model, (wick_buffer[]){b.arrays[0], b.arrays[0]}, 2,
        (wick_buffer[]){{.data = first, .shape = WICK_SHAPE(5, 3)}, {.data = second, .shape = WICK_SHAPE(5, 3)}}, 2,
        WICK_RAW));
    assert_memory_equal(first, second, sizeof first);
    OK(wick_gradcheck(model, NULL, NULL));
    batch_free(b);
    wick_model_free(model);
}

TEST(batch_and_length_may_change_on_every_call) {
    const char *json = JSON({"input" : [ -1, 6 ], "layers" : [ {"type" : "dense", "units" : 9}, {"type" : "tanh"}, {"type" : "dense", "units" : 2} ], "loss" : "cross_entropy"});
    wick_model *model = model_of(json, WICK_F32), *reference = model_with(json, (wick_model_options){"cpu", WICK_F64});
    for (int step = 0; step < 150; step++) { /* more shapes than the cache of plans holds */
        batch b = random_batch(model, 1 + step * 7 % 31, 2, 1 + step % 5);
        OK(wick_step(model, b.arrays, 2));
        OK(wick_step(reference, b.arrays, 2));
        batch_free(b);
    }
    assert_true(weight_distance(model, reference) < 1e-5);
    wick_model_free(model), wick_model_free(reference);
}

TEST(predictions_and_evaluation_agree_across_pieces) {
    enum { SAMPLES = 1001 };
    wick_model *model = model_with(SMALL_CLASSIFIER, (wick_model_options){.max_batch = 300});
    batch b = random_batch(model, SAMPLES, 2, 0);
    wick_data *data = data_of(&b);
    static float shares[SAMPLES][2];
    wick_metrics metrics;
    OK(wick_evaluate(model, data, &metrics));
    OK(wick_predict(model, b.arrays, 1, &(wick_buffer){.data = shares, .shape = WICK_SHAPE(SAMPLES, 2)}, 1,
                    WICK_PROBABILITIES));
    double loss = 0, hits = 0;
    for (int i = 0; i < SAMPLES; i++) {
        double share = shares[i][(int)((const float *)b.arrays[1].data)[i]];
        loss -= log(share);
        hits += share > 0.5;
    }
    NEAR(metrics.loss, loss / SAMPLES, 1e-6);
    NEAR(metrics.accuracy, hits / SAMPLES, 1e-12);
    assert_int_equal(metrics.samples, SAMPLES);
    REFUSED("a batch of 1001 is above the model's max_batch, 300", wick_step(model, b.arrays, 2));
    wick_data_free(data);
    batch_free(b);
    wick_model_free(model);
}

RUN_TESTS(T(fit_step_and_three_calls_agree), T(one_seed_gives_the_same_bits_however_it_is_run),
          T(single_calls_give_the_same_bits_in_and_out_of_rhythm), T(each_epoch_sees_every_sample_once_in_a_new_order),
          T(fit_counts_from_the_call_or_from_the_start), T(a_zero_setting_is_zero_also_between_replays),
          T(backward_adds_and_update_clears), T(each_optimizer_moves_its_own_parameters_by_its_own_count),
          T(a_subgraph_applied_twice_shares_its_weights), T(batch_and_length_may_change_on_every_call),
          T(predictions_and_evaluation_agree_across_pieces))
