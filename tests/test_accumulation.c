/* Gradients that are added up over several batches. */
#include "models.h"

static double limit_for(wick_precision precision) {
    return precision == WICK_F64 ? 1e-13 : is_rounded(precision) ? 2e-2 : 1e-5;
}

static wick_status accumulate_rows(wick_model *model, const batch *b, int64_t first, int64_t count) {
    return wick_accumulate(
        model, (wick_buffer[]){rows_of(b->arrays[0], first, count), rows_of(b->arrays[1], first, count)}, 2);
}

static void expect_same_gradients(wick_model *got, wick_model *wanted, double limit) {
    numbers a = all_gradients(got), b = all_gradients(wanted);
    NEAR(relative_error(a.at, b.at, a.count, 0), 0, limit);
    free(a.at);
    free(b.at);
}

/* Three batches of four, in which 0, 1 and 3 labels count, in each order. */
TEST(batches_weigh_as_much_as_their_counted_labels) {
    const int32_t labels[] = {2, 2, 2, 2, 2, 1, 2, 2, 0, 1, 2, 0};
    FOR_PRECISIONS (precision) {
        wick_model *whole = model_of(IGNORING_CLASSIFIER, precision), *parts = model_of(IGNORING_CLASSIFIER, precision);
        batch drawn = random_batch(whole, 12, 2, 0), b = drawn;
        b.arrays[1] = (wick_buffer){NULL, labels, WICK_SHAPE(12), WICK_INT32};
        OK(wick_forward(whole, WICK_TRAIN, b.arrays, 2, NULL, 0));
        OK(wick_backward(whole, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
        for (int64_t start = 0; start < 3; start++) {
            OK(wick_clear_gradients(parts, NULL));
            for (int64_t i = 0; i < 3; i++) OK(accumulate_rows(parts, &b, (start + i) % 3 * 4, 4));
            expect_same_gradients(parts, whole, limit_for(precision));
        }
        assert_int_equal(info_of(parts).steps, 0);
        batch_free(drawn);
        wick_model_free(whole);
        wick_model_free(parts);
    }
}

TEST(a_step_or_an_update_ends_it_and_a_checkpoint_keeps_it) {
    FOR_PRECISIONS (precision) {
        wick_model *whole = model_of(WIDE_CLASSIFIER, precision), *parts = model_of(WIDE_CLASSIFIER, precision),
                   *loaded;
        batch b = random_batch(whole, 30, 2, 0);
        OK(wick_set_optimizer(whole, NULL, wick_sgd(1, 0)));
        OK(wick_set_optimizer(parts, NULL, wick_sgd(1, 0)));
        OK(wick_step(whole, b.arrays, 2));
        OK(accumulate_rows(parts, &b, 0, 7));
        OK(wick_save(parts, scratch_path("halfway.h5")));
        OK(wick_load(&loaded, scratch_path("halfway.h5"), &(wick_model_options){test_device, precision}));
        OK(wick_step(parts, (wick_buffer[]){rows_of(b.arrays[0], 7, 23), rows_of(b.arrays[1], 7, 23)}, 2));
        OK(accumulate_rows(loaded, &b, 7, 23));
        OK(wick_update(loaded, NULL));
        NEAR(weight_distance(parts, whole), 0, limit_for(precision));
        assert_true(same_weights(loaded, parts));
        batch_free(b);
        wick_model_free(whole);
        wick_model_free(parts);
        wick_model_free(loaded);
    }
}

/* 50 samples leave a last step of two. */
TEST(fit_takes_the_steps_of_the_larger_batch) {
    wick_model *whole = model_of(IGNORING_CLASSIFIER, WICK_F64),
               *parts = model_with(IGNORING_CLASSIFIER, (wick_model_options){.precision = WICK_F64, .max_batch = 4});
    batch b = random_batch(whole, 50, 3, 0);
    wick_data *data = data_of(&b);
    OK(wick_fit(whole, data, &(wick_fit_options){.epochs = 3, .batch = 12}));
    OK(wick_fit(parts, data, &(wick_fit_options){.epochs = 3, .batch = 4, .accumulate = 3}));
    assert_int_equal(info_of(parts).steps, 15);
    NEAR(weight_distance(parts, whole), 0, 1e-11);
    REFUSED("accumulate must be", wick_fit(parts, data, &(wick_fit_options){.accumulate = -1}));
    wick_data_free(data);
    batch_free(b);
    wick_model_free(whole);
    wick_model_free(parts);
}

TEST(a_bad_batch_keeps_the_whole_update_from_the_weights) {
    static const char reads_tokens[] =
        JSON({"context" : 1, "layers" : [ {"type" : "embedding", "vocabulary" : 3, "width" : 4}, {"type" : "dense", "units" : 3} ], "loss" : "cross_entropy"});
    const int32_t good[] = {0, 1}, bad[] = {0, 7};
    for (int spoiled = 0; spoiled < 2; spoiled++) {
        wick_model *model = model_of(reads_tokens, WICK_F32);
        wick_buffer arrays[] = {{NULL, good, WICK_SHAPE(2, 1), WICK_INT32}, {NULL, good, WICK_SHAPE(2, 1), WICK_INT32}};
        numbers before = all_weights(model);
        arrays[spoiled].data = bad;
        FAILS(WICK_BAD_LABEL, " 7 in", wick_accumulate(model, arrays, 2) ?: wick_sync(model));
        arrays[spoiled].data = good;
        FAILS(WICK_NOT_FINITE, "skipped", wick_step(model, arrays, 2) ?: wick_sync(model));
        assert_true(same_and_free(before, all_weights(model)));
        OK(wick_step(model, arrays, 2) ?: wick_sync(model));
        wick_model_free(model);
    }
}

TEST(a_batch_that_fails_halfway_does_not_count) {
    static bool breaks;
    if (on_gpu) skip();
    register_fragile_layer(&breaks);
    wick_model *whole = model_of(FRAGILE_CLASSIFIER, WICK_F64), *parts = model_of(FRAGILE_CLASSIFIER, WICK_F64);
    batch b = random_batch(whole, 9, 3, 0);
    OK(accumulate_rows(whole, &b, 0, 9));
    OK(accumulate_rows(parts, &b, 0, 4));
    breaks = true;
    FAILS(WICK_FILE_ERROR, "it broke", accumulate_rows(parts, &b, 4, 5));
    breaks = false;
    OK(accumulate_rows(parts, &b, 4, 5));
    expect_same_gradients(parts, whole, 1e-13);
    batch_free(b);
    wick_model_free(whole);
    wick_model_free(parts);
}

TEST(what_has_no_right_answer_is_refused) {
    wick_model *model = model_of(IGNORING_CLASSIFIER, WICK_F32);
    batch b = random_batch(model, 4, 2, 0);
    OK(wick_forward(model, WICK_TRAIN, b.arrays, 2, NULL, 0));
    OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    FAILS(WICK_WRONG_ORDER, "apply or clear", wick_accumulate(model, b.arrays, 2));
    wick_model_free(model);

    wick_graph *g = wick_graph_new();
    wick_node scores = wick_dense(g, wick_input(g, "x", WICK_SHAPE(5)), 3, NULL), labels = wick_labels(g, "y");
    wick_cross_entropy(g, scores, labels, NULL);
    wick_cross_entropy(g, scores, labels, &(wick_loss_options){.ignores = true, .ignore = 1});
    OK(wick_model_new(&model, g, &(wick_model_options){test_device}));
    REFUSED("each count their own", wick_accumulate(model, b.arrays, 2));
    wick_model_free(model);
    wick_graph_free(g);
    batch_free(b);
}

RUN_TESTS(T(batches_weigh_as_much_as_their_counted_labels), T(a_step_or_an_update_ends_it_and_a_checkpoint_keeps_it),
          T(fit_takes_the_steps_of_the_larger_batch), T(a_bad_batch_keeps_the_whole_update_from_the_weights),
          T(a_batch_that_fails_halfway_does_not_count), T(what_has_no_right_answer_is_refused))
