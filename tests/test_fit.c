/* Validation, early stopping, streaming and batches from a callback. */
#include "models.h"

#include <sys/mman.h>

#define NORMED_CLASSIFIER \
    JSON({"input" : [5], "layers" : [ {"type" : "dense", "units" : 20}, {"type" : "batchnorm"}, {"type" : "relu"}, \
          {"type" : "dense", "units" : 2} ], "loss" : "cross_entropy", "train" : {"optimizer" : "adam", "lr" : 0.05}})

typedef struct {
    int reports, validations;
    int64_t steps[64], best_step, last_step;
    wick_metrics results[64];
} history;

static int record(const wick_progress *progress, void *user) {
    history *h = user;
    h->reports++;
    h->best_step = progress->best_step;
    h->last_step = progress->last_step;
    if (!progress->validation) return 0;
    assert_true(h->validations < COUNT_OF(h->steps));
    h->steps[h->validations] = progress->step;
    h->results[h->validations++] = *progress->validation;
    return 0;
}

TEST(a_share_is_held_out_and_validating_disturbs_nothing) {
    wick_model *model = model_of(SMALL_CLASSIFIER, WICK_BF16), *plain = model_of(SMALL_CLASSIFIER, WICK_BF16);
    batch b = random_batch(model, 100, 2, 0), first = {.count = 2}, last = {.count = 2};
    for (int i = 0; i < 2; i++) {
        first.arrays[i] = rows_of(b.arrays[i], 0, 75);
        last.arrays[i] = rows_of(b.arrays[i], 75, 25);
    }
    wick_data *all = data_of(&b), *rest = data_of(&first), *held_out = data_of(&last);
    history h = {0};
    wick_metrics wanted;
    OK(wick_fit(model, all,
                &(wick_fit_options){
                    .steps = 7, .on_progress = record, .user = &h, .report_every = 2, .validation_share = 0.25}));
    OK(fit_steps(plain, rest, 7, 0));
    OK(wick_evaluate(plain, held_out, &wanted));
    assert_true(same_weights(model, plain));
    assert_true(h.reports == 5 && h.validations == 3 && h.steps[0] == 3 && h.steps[1] == 6 && h.steps[2] == 7);
    assert_memory_equal(&h.results[2], &wanted, sizeof wanted);

    h = (history){0};
    OK(wick_fit(model, rest,
                &(wick_fit_options){
                    .steps = 9, .on_progress = record, .user = &h, .validation = held_out, .validate_every = 5}));
    assert_true(h.validations == 3 && h.steps[0] == 10 && h.steps[1] == 15 && h.steps[2] == 16);
    wick_data_free(all), wick_data_free(rest), wick_data_free(held_out);
    batch_free(b);
    wick_model_free(model), wick_model_free(plain);
}

/* Random labels can only be learned by heart, so the validation loss soon rises. */
TEST(patience_ends_with_the_best_weights_and_statistics) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(NORMED_CLASSIFIER, precision), *shorter = model_of(NORMED_CLASSIFIER, precision),
                   *silent = model_of(NORMED_CLASSIFIER, precision);
        batch b = random_batch(model, 128, 2, 0);
        wick_data *all = data_of(&b), *rest, *held_out;
        OK(wick_data_split(&rest, &held_out, all, 0.5));
        history h = {0};
        wick_fit_options options = {.epochs = 60, .user = &h, .validation = held_out, .patience = 3};
        OK(wick_fit(silent, rest, &options));
        options.on_progress = record;
        OK(wick_fit(model, rest, &options));
        int best = h.validations - 4;
        assert_true(best >= 0 && h.validations < 60 && h.best_step == h.steps[best]);
        assert_true(h.last_step == info_of(model).steps && h.last_step == h.best_step + 6);
        for (int i = 0; i < h.validations; i++) assert_true(h.results[i].loss >= h.results[best].loss);
        OK(fit_steps(shorter, rest, h.best_step, 0));
        assert_true(same_weights(model, shorter) && same_weights(silent, shorter));
        wick_metrics after;
        OK(wick_evaluate(model, held_out, &after));
        NEAR(after.loss, h.results[best].loss, 0);

        /* A later call that only makes things worse, and then meets a fault, keeps what it started with. */
        OK(wick_set_lr(model, NULL, 100));
        ((float *)b.arrays[1].data)[40] = 9;
        options.no_shuffle = true;
        options.validate_every = 1;
        FAILS(WICK_BAD_LABEL, "label 9", wick_fit(model, rest, &options));
        assert_true(same_weights(model, shorter));
        wick_data_free(all), wick_data_free(rest), wick_data_free(held_out);
        batch_free(b);
        wick_model_free(model), wick_model_free(shorter), wick_model_free(silent);
    }
}

static void check_streaming(const char *json, int64_t samples, int64_t budget, wick_fit_options options) {
    wick_model *whole = model_of(json, WICK_BF16);
    wick_model *streamed = model_with(json, (wick_model_options){.precision = WICK_BF16, .threads = 3});
    batch b = random_batch(whole, samples, 2, 0);
    wick_data *data = data_of(&b);
    history wanted = {0}, got = {0};
    int64_t steps = options.steps;
    for (int part = 0; part < 2; part++) {
        options.steps = part ? steps : 5;
        options.memory_budget = 0;
        options.user = &wanted;
        OK(wick_fit(whole, data, &options));
        options.memory_budget = budget;
        options.user = &got;
        OK(wick_fit(streamed, data, &options));
    }
    assert_true(same_weights(whole, streamed));
    assert_int_equal(got.validations, wanted.validations);
    for (int i = 0; i < got.validations; i++) {
        assert_int_equal(got.results[i].samples, wanted.results[i].samples);
        NEAR(got.results[i].loss, wanted.results[i].loss, 1e-5);
    }
    wick_data_free(data);
    batch_free(b);
    wick_model_free(whole), wick_model_free(streamed);
}

TEST(streaming_small_or_unshuffled_batches_gives_the_same_bits) {
    check_streaming(SMALL_CLASSIFIER, 1025, 6000, (wick_fit_options){.steps = 140, .batch = 16});
    check_streaming(SMALL_CLASSIFIER, 1024, 14000, (wick_fit_options){.steps = 140, .batch = 16, .no_shuffle = true});
    check_streaming(SMALL_CLASSIFIER, 1000, 6000,
                    (wick_fit_options){.steps = 70, .batch = 16, .on_progress = record, .validation_share = 0.5});
    if (on_emulator) return;
    /* With many threads and replayed graphs. */
    check_streaming(WIDE_CLASSIFIER, 6000, 2 << 20, (wick_fit_options){.steps = on_gpu ? 5000 : 300, .batch = 24});
    check_streaming(SMALL_CLASSIFIER, 300000, 2 << 20,
                    (wick_fit_options){.steps = on_gpu ? 900 : 50, .batch = 8192, .no_shuffle = true});
}

/* One run goes at full speed. The other stops, resumes and validates in the middle of slots. */
TEST(large_streamed_batches_do_not_depend_on_pauses) {
    int64_t size = on_emulator ? 400 : 5000, steps = on_gpu && !on_emulator ? 1000 : 50;
    wick_model *hasty = model_with(SMALL_CLASSIFIER, (wick_model_options){.threads = 3}),
               *slow = model_with(SMALL_CLASSIFIER, (wick_model_options){.threads = 1, .debug = WICK_NO_REPLAY});
    batch b = random_batch(hasty, 21 * size + 77, 2, 0);
    wick_data *data = data_of(&b), *rest, *held_out;
    OK(wick_data_split(&rest, &held_out, data, 0.1));
    wick_fit_options options = {.steps = steps, .batch = size, .resume = true, .memory_budget = 3 * 5 * size * 24};
    OK(wick_fit(hasty, rest, &options));
    options.validation = held_out;
    options.validate_every = 11;
    options.report_every = 3;
    for (options.steps = 10; options.steps <= steps; options.steps += 10) OK(wick_fit(slow, rest, &options));
    assert_true(same_weights(hasty, slow));
    wick_data_free(data), wick_data_free(rest), wick_data_free(held_out);
    batch_free(b);
    wick_model_free(hasty), wick_model_free(slow);
}

typedef struct {
    double middle, sum, squares, first[2];
    int batches;
} batch_means;

static int note_mean(const wick_progress *progress, void *user) {
    batch_means *m = user;
    double distance = progress->metrics->loss - m->middle, samples = (double)progress->metrics->samples;
    if (m->sum == 0) m->first[progress->epoch] = distance;
    m->sum += progress->metrics->loss * samples;
    m->squares += distance * distance * samples;
    m->batches++;
    if (!progress->end_of_epoch) return 0;
    NEAR(m->sum, m->middle * (2 * m->middle + 1), 0.01);
    m->sum = 0;
    return 0;
}

/* With a weight of 1 and a rate of 0, a sample's loss is its place in the sorted data. */
TEST(large_streamed_batches_cover_and_mix_sorted_data) {
    enum { SAMPLES = 70013, BATCH = 1024 };
    if (on_emulator) skip();
    static double pairs[SAMPLES][2];
    for (int i = 0; i < SAMPLES; i++) {
        pairs[i][0] = 1000 * random_number();
        pairs[i][1] = pairs[i][0] + sqrt(i);
    }
    batch b = {.count = 2};
    for (int i = 0; i < 2; i++)
        b.arrays[i] = (wick_buffer){NULL, &pairs[0][i], WICK_SHAPE(SAMPLES), WICK_FLOAT64, .row_stride = 2};
    wick_data *data = data_of(&b);
    wick_model *model = model_of(ONE_WEIGHT, WICK_F64);
    set_parameter(model, "dense_1.weight", (double[]){1}, 1);
    OK(wick_set_lr(model, NULL, 0));
    batch_means m = {(SAMPLES - 1) / 2.0};
    OK(wick_fit(model, data,
                &(wick_fit_options){2, .batch = BATCH, .on_progress = note_mean, .user = &m, .report_every = 1,
                                    .memory_budget = 3 * 17 * BATCH * 16}));
    /* The variance of a batch's mean: 1 for independent samples, and 8 if groups of neighbours stayed together. */
    double variance = m.squares / m.batches / ((double)SAMPLES * SAMPLES / 12);
    assert_true(m.batches == 138 && variance < 2.5 && m.first[0] != m.first[1]);
    wick_data_free(data);
    wick_model_free(model);
}

TEST(overlapping_windows_of_bytes_are_streamed) {
    static uint8_t text[9000], labels[4000];
    for (int i = 0; i < COUNT_OF(text); i++) text[i] = (uint8_t)random_below(4);
    for (int i = 0; i < COUNT_OF(labels); i++) labels[i] = (uint8_t)random_below(2);
    batch b = {
        {{"y", labels, WICK_SHAPE(4000), WICK_UINT8}, {"x", text, WICK_SHAPE(4000, 5), WICK_UINT8, .row_stride = 2}},
        2};
    wick_data *data = data_of(&b);
    wick_model *whole = model_of(SMALL_CLASSIFIER, WICK_F32), *streamed = model_of(SMALL_CLASSIFIER, WICK_F32);
    for (int no_shuffle = 0; no_shuffle < 2; no_shuffle++) {
        OK(wick_fit(whole, data, &(wick_fit_options){.steps = 20, .no_shuffle = no_shuffle}));
        OK(wick_fit(streamed, data, &(wick_fit_options){.steps = 20, .no_shuffle = no_shuffle, .memory_budget = 4000}));
    }
    assert_true(same_weights(whole, streamed));
    wick_data_free(data);
    wick_model_free(whole), wick_model_free(streamed);
}

/* Pages that are only read take no memory. */
TEST(more_data_than_the_gpu_holds_is_streamed_unasked) {
    const int64_t samples = 1 << 28;
    size_t bytes = (size_t)samples * 300 * sizeof(float);
    void *zeros = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(zeros != MAP_FAILED);
    wick_model *model = model_of(WIDE_CLASSIFIER, WICK_F32), *stepped = model_of(WIDE_CLASSIFIER, WICK_F32);
    batch b = {{{"x", zeros, WICK_SHAPE(samples, 300)}, {"y", zeros, WICK_SHAPE(samples)}}, 2};
    wick_data *data = data_of(&b);
    OK(fit_steps(model, data, 2, 8));
    for (int step = 0; step < 2; step++)
        OK(wick_step(stepped, (wick_buffer[]){rows_of(b.arrays[0], 0, 8), rows_of(b.arrays[1], 0, 8)}, 2));
    assert_true(same_weights(model, stepped));
    wick_data_free(data);
    munmap(zeros, bytes);
    wick_model_free(model), wick_model_free(stepped);
}

typedef struct {
    batch source;
    int64_t given, batches_left;
} reader;

static int read_batch(const wick_buffer *arrays, int64_t epoch, int64_t first, void *user) {
    reader *r = user;
    if (!r->batches_left) return 1;
    r->batches_left--;
    assert_int_equal(epoch * r->source.arrays[0].shape.dims[0] + first, r->given);
    r->given += arrays[0].shape.dims[0];
    for (int i = 0; i < r->source.count; i++) {
        wick_buffer rows = rows_of(r->source.arrays[i], first, arrays[i].shape.dims[0]);
        memcpy((void *)arrays[i].data, rows.data, (size_t)size_of(rows.shape) * sizeof(float));
    }
    return 0;
}

TEST(a_callback_trains_as_its_arrays_would) {
    wick_model *model = model_of(SMALL_CLASSIFIER, WICK_BF16), *plain = model_of(SMALL_CLASSIFIER, WICK_BF16);
    reader r = {random_batch(model, 203, 2, 0), .batches_left = 1000};
    wick_data *called, *data = data_of(&r.source);
    OK(wick_data_from_callback(&called,
                               (wick_buffer[]){{"x", .shape = WICK_SHAPE(203, 5)}, {"y", .shape = WICK_SHAPE(203)}}, 2,
                               read_batch, &r));
    history h = {0};
    wick_fit_options options = {.epochs = 2, .batch = 4, .on_progress = record, .user = &h, .validation = data};
    OK(wick_fit(model, called, &options));
    assert_true(r.given == 406 && h.validations == 2);
    /* It runs dry within a slot, between two, and at once. */
    const int64_t lengths[] = {21, 16, 0};
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        r.batches_left = lengths[i];
        OK(wick_fit(model, called, &options));
        assert_int_equal(h.steps[h.validations - 1], info_of(model).steps);
    }
    assert_true(info_of(model).steps == 139 && h.validations == 4);
    OK(wick_fit(plain, data, &(wick_fit_options){.steps = 139, .batch = 4, .no_shuffle = true}));
    assert_true(same_weights(model, plain));

    wick_metrics metrics;
    wick_data *other;
    REFUSED("can only be trained on", wick_evaluate(model, called, &metrics));
    REFUSED("can only be trained on", wick_data_upload(&other, called, model));
    REFUSED("can only be trained on", wick_fit(model, called, &(wick_fit_options){.validation_share = 0.1}));
    REFUSED("validation set: a data set with a callback",
            wick_fit(model, data, &(wick_fit_options){.validation = called}));
    REFUSED("no input", wick_gradcheck(model, called, NULL));
    OK(wick_data_from_callback(&other, &(wick_buffer){"x", .shape = WICK_SHAPE(9, 4)}, 1, read_batch, &r));
    REFUSED("its shape is [9, 4], but the model needs [9, 5]", wick_fit(model, other, NULL));
    wick_data_free(called), wick_data_free(data), wick_data_free(other);
    batch_free(r.source);
    wick_model_free(model), wick_model_free(plain);
}

static int raise_flag(const wick_progress *progress, void *user) {
    *(volatile sig_atomic_t *)user += progress->step >= 10;
    return 0;
}

TEST(a_flag_stops_training_with_a_last_report) {
    wick_model *model = model_of(SMALL_CLASSIFIER, WICK_F32), *plain = model_of(SMALL_CLASSIFIER, WICK_F32);
    batch b = random_batch(model, 320, 2, 0);
    wick_data *data = data_of(&b);
    sig_atomic_t flag = 0;
    OK(wick_fit(model, data,
                &(wick_fit_options){.epochs = 1000, .on_progress = raise_flag, .user = &flag, .stop = &flag}));
    assert_true(flag == 2 && info_of(model).steps <= 20);
    OK(fit_steps(plain, data, info_of(model).steps, 0));
    assert_true(same_weights(model, plain));
    wick_data_free(data);
    batch_free(b);
    wick_model_free(model), wick_model_free(plain);
}

TEST(wrong_options_are_refused_before_any_step) {
    wick_model *model = model_of(SMALL_CLASSIFIER, WICK_F32);
    batch b = random_batch(model, 400, 2, 0);
    wick_data *data = data_of(&b), *unlabelled;
    OK(wick_data_wrap(&unlabelled, b.arrays, 1));
    const struct {
        wick_fit_options options;
        const char *words;
    } rows[] = {{{.patience = 2}, "need validation"},
                {{.memory_budget = -1}, "negative"},
                {{.validation_share = 1}, "not between 0 and 1"},
                {{.validation_share = NAN}, "not between 0 and 1"},
                {{.validation_share = 0.9999}, "leaves none"},
                {{.validation = data, .validation_share = 0.1}, "not both"},
                {{.validation = unlabelled}, "the validation set: the input 'y' is missing"}};
    for (int i = 0; i < COUNT_OF(rows); i++) REFUSED(rows[i].words, wick_fit(model, data, &rows[i].options));
    FAILS(WICK_OUT_OF_MEMORY, "the memory budget is 999",
          wick_fit(model, data, &(wick_fit_options){.memory_budget = 999}));
    assert_int_equal(info_of(model).steps, 0);
    wick_data_free(data), wick_data_free(unlabelled);
    batch_free(b);
    wick_model_free(model);
}

RUN_TESTS(T(a_share_is_held_out_and_validating_disturbs_nothing), T(patience_ends_with_the_best_weights_and_statistics),
          T(streaming_small_or_unshuffled_batches_gives_the_same_bits),
          T(large_streamed_batches_do_not_depend_on_pauses), T(large_streamed_batches_cover_and_mix_sorted_data),
          T(overlapping_windows_of_bytes_are_streamed), T(more_data_than_the_gpu_holds_is_streamed_unasked),
          T(a_callback_trains_as_its_arrays_would), T(a_flag_stops_training_with_a_last_report),
          T(wrong_options_are_refused_before_any_step))
