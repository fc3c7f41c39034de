/* Tokens, attention, row norms, ignored labels, text and generation. */
#include "models.h"

#define LANGUAGE_MODEL(extra)                                                                                    \
    "{\"context\": 20, \"layers\": [{\"type\": \"embedding\", \"vocabulary\": 11, \"width\": 32},"               \
    "{\"type\": \"positions\", \"context\": 20}, {\"type\": \"repeat\", \"times\": 2, \"layers\": ["             \
    "{\"type\": \"transformer\", \"heads\": 4, \"key_heads\": 2, \"rotary\": 100, \"dropout\": 0.1" extra "}]}," \
    "{\"type\": \"dense\", \"units\": 11}], \"loss\": \"cross_entropy\", \"train\": {\"clip_norm\": 1}}"
#define CAUSAL_MODEL LANGUAGE_MODEL(", \"causal\": true")

enum { CONTEXT = 20, VOCABULARY = 11 };

static wick_status and_wait(wick_model *model, wick_status status) { return status ? status : wick_sync(model); }

static wick_buffer integers(const int32_t *values, wick_shape shape) {
    return (wick_buffer){NULL, values, shape, WICK_INT32};
}

TEST(layer_norm_keeps_the_spread_around_a_large_mean) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(JSON({"input" : [4], "layers" : [ {"type" : "layernorm"} ]}), precision);
        float x[] = {30000, 30002, 30004, 30006}, y[4], wanted[] = {-1.3416f, -0.4472f, 0.4472f, 1.3416f};
        OK(wick_predict(model, &(wick_buffer){NULL, x, WICK_SHAPE(1, 4)}, 1, &(wick_buffer){NULL, y, WICK_SHAPE(1, 4)},
                        1, WICK_RAW));
        for (int i = 0; i < 4; i++) NEAR(y[i], wanted[i], 1e-4);
        wick_model_free(model);
    }
}

#define MASKED_ATTENTION \
    JSON({"input" : [ 5, 24 ], "layers" : [ {"type" : "labels", "name" : "lengths"}, {"type" : "attention", "heads" : 1, "from" : [ "x", "lengths" ]} ]})

TEST(masked_keys_have_no_effect_and_without_keys_the_result_is_zero) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(MASKED_ATTENTION, precision);
        float x[2][5][24], y[2][5][8], ones[2][5][8], slopes[2][5][24];
        int32_t lengths[] = {0, 1};
        for (int i = 0; i < 240; i++) (&x[0][0][0])[i] = i % 24 >= 8 && i / 24 != 5 ? NAN : (float)random_number();
        for (int i = 0; i < 80; i++) (&ones[0][0][0])[i] = 1;
        wick_buffer inputs[] = {{NULL, x, WICK_SHAPE(2, 5, 24)}, integers(lengths, WICK_SHAPE(2))};
        OK(wick_forward(model, WICK_TRAIN, inputs, 2, &(wick_buffer){NULL, y, WICK_SHAPE(2, 5, 8)}, 1));
        OK(wick_backward(model, WICK_ALL_GRADIENTS, &(wick_buffer){NULL, ones, WICK_SHAPE(2, 5, 8)}, 1,
                         &(wick_buffer){NULL, slopes, WICK_SHAPE(2, 5, 24)}, 1));
        for (int row = 0; row < 5; row++)
            for (int i = 0; i < 24; i++) {
                if (i < 8) assert_true(y[0][row][i] == 0);
                if (i < 8) NEAR(y[1][row][i], x[1][0][16 + i], 1e-5);
                assert_true(slopes[0][row][i] == 0);
                NEAR(slopes[1][row][i], row == 0 && i >= 16 ? 5 : 0, 1e-4);
            }
        lengths[1] = 6;
        FAILS(WICK_BAD_LABEL, "the length 6 in 'lengths' is outside",
              wick_predict(model, inputs, 2, &(wick_buffer){NULL, y, WICK_SHAPE(2, 5, 8)}, 1, WICK_RAW));
        wick_model_free(model);
    }
}

#define IGNORING \
    JSON({"input" : [3], "layers" : [ {"type" : "dense", "units" : 2, "name" : "scores"}, {"type" : "labels", "name" : "y"}, {"type" : "cross_entropy", "ignore" : -100, "from" : [ "scores", "y" ]} ]})

TEST(with_every_label_ignored_the_loss_and_the_gradient_are_zero) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(IGNORING, precision);
        batch b = random_batch(model, 4, 2, 0);
        wick_buffer inputs[] = {b.arrays[0], integers((int32_t[]){-100, -100, -100, -100}, WICK_SHAPE(4))};
        OK(wick_forward(model, WICK_TRAIN, inputs, 2, NULL, 0));
        OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
        assert_true(last_loss(model) == 0);
        numbers gradients = all_gradients(model);
        for (int64_t i = 0; i < gradients.count; i++) assert_true(gradients.at[i] == 0);
        free(gradients.at);
        batch_free(b);
        wick_model_free(model);
    }
}

TEST(an_evaluation_in_pieces_weighs_each_counted_label_alike) {
    wick_metrics metrics[2];
    for (int i = 0; i < 2; i++) {
        wick_model *model = model_with(IGNORING, (wick_model_options){.max_batch = i ? 3 : 6});
        seed_random(1);
        batch b = random_batch(model, 6, 2, 0);
        for (int ignored = 0; ignored < 2; ignored++) ((float *)b.arrays[1].data)[ignored] = -100;
        wick_data *data = data_of(&b);
        OK(wick_evaluate(model, data, &metrics[i]));
        wick_data_free(data);
        batch_free(b);
        wick_model_free(model);
    }
    NEAR(metrics[1].loss, metrics[0].loss, 1e-6);
    NEAR(metrics[1].accuracy, metrics[0].accuracy, 0);
}

TEST(the_gradient_of_one_repeated_token_has_the_same_bits_each_time) {
    static const int32_t tokens[4096];
    const char *const tables[] = {
        JSON({"context" : 4096, "layers" : [ {"type" : "embedding", "vocabulary" : 9, "width" : 20} ]}),
              JSON({"context" : 4096, "layers" : [ {"type" : "embedding", "vocabulary" : 900, "width" : 20} ]})};
    float *slopes = malloc(sizeof(float[4096][20]));
    double sum = 0;
    for (int i = 0; i < 4096 * 20; i++) slopes[i] = (float)random_number() / 3;
    for (int i = 0; i < 4096 * 20; i += 20) sum += slopes[i];
    for (int i = 0; i < COUNT_OF(tables); i++) {
        wick_model *model = model_of(tables[i], WICK_F32);
        float *out = malloc(sizeof(float[4096][20]));
        numbers first = {0};
        OK(wick_forward(model, WICK_TRAIN, (wick_buffer[]){integers(tokens, WICK_SHAPE(1, 4096))}, 1,
                        &(wick_buffer){NULL, out, WICK_SHAPE(1, 4096, 20)}, 1));
        for (int round = 0; round < (on_emulator ? 2 : 20); round++) {
            OK(wick_clear_gradients(model, NULL));
            OK(wick_backward(model, WICK_ALL_GRADIENTS, &(wick_buffer){NULL, slopes, WICK_SHAPE(1, 4096, 20)}, 1, NULL,
                             0));
            numbers got = all_gradients(model);
            if (round) assert_memory_equal(got.at, first.at, (size_t)got.count * sizeof *got.at);
            free(first.at);
            first = got;
        }
        NEAR(first.at[0], sum, 1e-3);
        free(first.at), free(out);
        wick_model_free(model);
    }
    free(slopes);
}

TEST(bad_sequences_are_named_and_change_nothing) {
    wick_model *model = model_of(CAUSAL_MODEL, WICK_BF16);
    int32_t tokens[CONTEXT + 1] = {0}, labels[CONTEXT + 1] = {0};
    float scores[3 * VOCABULARY];
    numbers before = all_weights(model);
    wick_buffer inputs[] = {integers(tokens, WICK_SHAPE(1, CONTEXT + 1)), integers(labels, WICK_SHAPE(1, CONTEXT + 1))};
    REFUSED("a sequence of 21 tokens in 'x' is longer than the context of 20", wick_step(model, inputs, 2));
    inputs[0].shape = inputs[1].shape = WICK_SHAPE(1, 3);
    tokens[1] = VOCABULARY;
    FAILS(WICK_BAD_LABEL, "step 1: token 11 in 'x' is outside the vocabulary of 11, 0 to 10; its update was skipped",
          and_wait(model, wick_step(model, inputs, 2)));
    FAILS(WICK_BAD_LABEL, "token 11",
          wick_predict(model, inputs, 1, &(wick_buffer){NULL, scores, WICK_SHAPE(1, 3, VOCABULARY)}, 1, WICK_RAW));
    FAILS(WICK_BAD_LABEL, "token 11", wick_generate(model, tokens, 3, labels, 1, NULL));
    assert_true(same_and_free(before, all_weights(model)));
    wick_model_free(model);
    wick_graph *graph;
    REFUSED(
        "its 3 heads must divide its width of 8",
        wick_graph_from_json(&graph, JSON({"input" : [ 4, 8 ], "layers" : [ {"type" : "transformer", "heads" : 3} ]})));
    REFUSED(
        "a width of 8 cannot be divided",
        wick_graph_from_json(&graph, JSON({"input" : [ 4, 8 ], "layers" : [ {"type" : "attention", "heads" : 1} ]})));
    REFUSED(
        "up to 128 values, not 129",
        wick_graph_from_json(&graph, JSON({"input" : [ 4, 387 ], "layers" : [ {"type" : "attention", "heads" : 1} ]})));
}

TEST(clipping_an_infinite_gradient_changes_nothing) {
    wick_model *model = model_of(JSON({"input" : [2], "layers" : [ {"type" : "dense", "units" : 1, "bias" : false} ], "train" : {"clip_norm" : 1}}),
                                                  WICK_F32);
    float x[] = {1e30f, 1e-30f}, y, slope = 1e30f;
    numbers before = all_weights(model);
    OK(wick_forward(model, WICK_TRAIN, &(wick_buffer){NULL, x, WICK_SHAPE(1, 2)}, 1,
                    &(wick_buffer){NULL, &y, WICK_SHAPE(1, 1)}, 1));
    OK(wick_backward(model, WICK_ALL_GRADIENTS, &(wick_buffer){NULL, &slope, WICK_SHAPE(1, 1)}, 1, NULL, 0));
    FAILS(WICK_NOT_FINITE, "its update was skipped", and_wait(model, wick_update(model, NULL)));
    assert_true(same_and_free(before, all_weights(model)));
    wick_model_free(model);
}

TEST(a_batch_of_70000_goes_through_attention_and_norms) {
    if (on_emulator || SANITIZED) skip();
    enum { SAMPLES = 70000, SIZE = 3 * 8 };
    FOR_PRECISIONS (precision) {
        wick_model *model =
            model_with(JSON({"input" : [ 3, 8 ], "layers" : [ {"type" : "transformer", "heads" : 1} ], "loss" : "mse"}),
                             (wick_model_options){.precision = precision, .max_batch = SAMPLES});
        batch b = random_batch(model, SAMPLES, 0, 0);
        double *all = malloc(sizeof(double[SAMPLES][SIZE])), last[SIZE];
        OK(wick_step(model, b.arrays, 2));
        OK(wick_predict(model, b.arrays, 1, &(wick_buffer){NULL, all, b.arrays[0].shape, WICK_FLOAT64}, 1, WICK_RAW));
        OK(wick_predict(model, (wick_buffer[]){rows_of(b.arrays[0], SAMPLES - 1, 1)}, 1,
                        &(wick_buffer){NULL, last, WICK_SHAPE(1, SIZE), WICK_FLOAT64}, 1, WICK_RAW));
        NEAR(relative_error(all + (int64_t)(SAMPLES - 1) * SIZE, last, SIZE, 0), 0,
             is_rounded(precision) ? 1e-2 : 1e-5);
        free(all);
        batch_free(b);
        wick_model_free(model);
    }
}

/* Without overlap and replay, a race between two kernels cannot happen. */
TEST(training_gives_the_same_bits_with_and_without_early_launch) {
    wick_model *models[2];
    for (int i = 0; i < 2; i++) {
        models[i] =
            model_with(CAUSAL_MODEL, (wick_model_options){.precision = WICK_BF16,
                                                          .debug = i ? WICK_NO_EARLY_LAUNCH | WICK_NO_REPLAY : 0});
        seed_random(2);
        batch b = random_batch(models[i], 128, VOCABULARY, CONTEXT);
        wick_data *data = data_of(&b);
        OK(fit_steps(models[i], data, on_gpu && !on_emulator ? 200 : 2, on_emulator ? 2 : 64));
        wick_data_free(data);
        batch_free(b);
    }
    assert_true(same_weights(models[0], models[1]));
    wick_model_free(models[0]), wick_model_free(models[1]);
}

static int scores_above(const float *scores, int32_t token) {
    int count = 0;
    for (int i = 0; i < VOCABULARY; i++) count += scores[i] > scores[token];
    return count;
}

TEST(generation_gives_the_scores_of_a_full_pass_within_and_beyond_the_context) {
    enum { TOTAL = 26 };
    FOR_PRECISIONS (precision)
        for (int start = on_emulator ? 17 : 1; start < TOTAL; start += 7) {
            wick_model *model = model_of(CAUSAL_MODEL, precision);
            int32_t tokens[TOTAL];
            float scores[TOTAL][VOCABULARY];
            double whole[CONTEXT][VOCABULARY], got[VOCABULARY];
            for (int i = 0; i < start; i++) tokens[i] = (int32_t)random_below(VOCABULARY);
            OK(wick_generate(model, tokens, start, tokens + start, TOTAL - start,
                             &(wick_generate_options){.top_k = 1 + start % 3, .scores = scores[start]}));
            for (int at = start; at < TOTAL; at++) {
                int length = at < CONTEXT ? at : CONTEXT;
                OK(wick_predict(model, (wick_buffer[]){integers(tokens + at - length, WICK_SHAPE(1, length))}, 1,
                                &(wick_buffer){NULL, whole, WICK_SHAPE(1, length, VOCABULARY), WICK_FLOAT64}, 1,
                                WICK_RAW));
                for (int i = 0; i < VOCABULARY; i++) got[i] = scores[at][i];
                NEAR(relative_error(got, whole[length - 1], VOCABULARY, 0), 0, is_rounded(precision) ? 2e-2 : 1e-5);
                assert_true(scores_above(scores[at], tokens[at]) <= start % 3);
            }
            wick_model_free(model);
        }
}

TEST(tokens_are_drawn_by_their_softmax_at_the_temperature) {
    enum { COUNT = 3000 };
    if (on_emulator) skip();
    wick_model *model = model_of(JSON({"context" : 1, "layers" : [ {"type" : "embedding", "vocabulary" : 4, "width" : 4, "name" : "t"} ]}), WICK_F32);
    double table[16], counts[4] = {0}, wanted[] = {1.0 / 14, 4.0 / 14, 0, 9.0 / 14};
    for (int i = 0; i < 16; i++) table[i] = log((double[]){1, 2, 0.9, 3}[i % 4]);
    set_parameter(model, "t.weight", table, 16);
    static int32_t tokens[3][COUNT];
    for (uint64_t i = 0; i < 3; i++)
        OK(wick_generate(model, (int32_t[]){0}, 1, tokens[i], COUNT, &(wick_generate_options){0.5, 3, .seed = i / 2}));
    for (int i = 0; i < COUNT; i++) counts[tokens[0][i]]++;
    for (int i = 0; i < 4; i++) NEAR(counts[i] / COUNT, wanted[i], wanted[i] > 0 ? 0.03 : 0);
    assert_memory_equal(tokens[0], tokens[1], sizeof *tokens);
    assert_memory_not_equal(tokens[0], tokens[2], sizeof *tokens);
    wick_model_free(model);
}

TEST(a_model_that_sees_the_future_cannot_generate) {
    wick_model *model = model_of(LANGUAGE_MODEL(""), WICK_F32);
    int32_t tokens[CONTEXT + 2] = {0};
    for (int length = 1; length <= CONTEXT + 1; length += CONTEXT)
        REFUSED("'transformer_1.attention' mixes positions",
                wick_generate(model, tokens, length, tokens + length, 1, NULL));
    wick_model_free(model);
}

static wick_status load_text(wick_data **data, wick_model *model, const char *start, const char *line) {
    FILE *file = fopen(scratch_path("text.txt"), "wb");
    fputs(start, file);
    for (int i = 0; i < 60; i++) fputs(line, file);
    fclose(file);
    return wick_data_load_for(data, scratch_path("text.txt"), WICK_TRAIN_SPLIT, model);
}

TEST(a_text_is_learned_and_its_vocabulary_is_saved) {
    if (on_emulator) skip();
    wick_model *model = model_of(CAUSAL_MODEL, WICK_BF16), *loaded;
    wick_data *data, *other;
    int32_t tokens[16];
    int64_t count;
    char text[64];
    REFUSED("no vocabulary yet", wick_encode(model, "a", tokens, &count));
    REFUSED("it has 12 different characters, but the model's vocabulary has room for 11",
            load_text(&data, model, "", "abcdefghijkl"));
    FAILS(WICK_BAD_FILE, "byte 3 is not valid UTF-8", load_text(&data, model, "", "caf\xe9\n"));
    OK(load_text(&data, model, "\xEF\xBB\xBF", "café €\r\n"));
    FAILS(WICK_BAD_LABEL, "U+007A, is not in the model's vocabulary", load_text(&other, model, "", "cz"));
    assert_int_equal(wick_data_arrays(data, NULL)->shape.dims[0], 7 * 54 - CONTEXT);
    OK(wick_set_lr(model, NULL, 0.01));
    OK(fit_steps(model, data, 40, 8));
    OK(wick_save(model, scratch_path("text.h5")));
    OK(wick_load(&loaded, scratch_path("text.h5"), &(wick_model_options){test_device}));
    OK(wick_encode(loaded, "é ", tokens, &count));
    OK(wick_generate(loaded, tokens, count, tokens + count, 7, &(wick_generate_options){.top_k = 1}));
    OK(wick_decode(loaded, tokens, count + 7, text, NULL));
    assert_string_equal(text, "é €\ncafé ");
    wick_data_free(data);
    wick_model_free(model), wick_model_free(loaded);
}

TEST(with_a_vocabulary_of_256_tokens_are_bytes) {
    wick_model *model =
        model_of(JSON({"context" : 4, "layers" : [ {"type" : "embedding", "vocabulary" : 256, "width" : 256} ], "loss" : "cross_entropy"}),
                       WICK_F32);
    wick_data *data;
    OK(load_text(&data, model, "", "caf\xe9"));
    assert_int_equal(((const int32_t *)wick_data_arrays(data, NULL)[1].data)[2], 0xe9);
    wick_data_free(data);
    wick_model_free(model);
}

RUN_TESTS(T(layer_norm_keeps_the_spread_around_a_large_mean),
          T(masked_keys_have_no_effect_and_without_keys_the_result_is_zero),
          T(with_every_label_ignored_the_loss_and_the_gradient_are_zero),
          T(an_evaluation_in_pieces_weighs_each_counted_label_alike),
          T(the_gradient_of_one_repeated_token_has_the_same_bits_each_time),
          T(bad_sequences_are_named_and_change_nothing), T(clipping_an_infinite_gradient_changes_nothing),
          T(a_batch_of_70000_goes_through_attention_and_norms),
          T(training_gives_the_same_bits_with_and_without_early_launch),
          T(generation_gives_the_scores_of_a_full_pass_within_and_beyond_the_context),
          T(tokens_are_drawn_by_their_softmax_at_the_temperature), T(a_model_that_sees_the_future_cannot_generate),
          T(a_text_is_learned_and_its_vocabulary_is_saved), T(with_a_vocabulary_of_256_tokens_are_bytes))
