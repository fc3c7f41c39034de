/* Classifies sequences of different lengths: does a 1 come before the first 2, or after it? */
#include <stdio.h>
#include <stdlib.h>
#include <wick/wick.h>

enum { CONTEXT = 24, VOCABULARY = 16, WIDTH = 32, TRAINING = 4096, TESTING = 1024 };

static int32_t tokens[TRAINING + TESTING][CONTEXT], lengths[TRAINING + TESTING], classes[TRAINING + TESTING];

static void must(wick_status status) {
    if (!status) return;
    fprintf(stderr, "sequences: %s\n", wick_error());
    exit(1);
}

static int32_t draw(int32_t limit) {
    static uint64_t state;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int32_t)(state >> 33) % limit;
}

/* What lies beyond a sample's length is padding, and may be any token. */
static wick_data *make_data(int first, int count) {
    for (int i = first; i < first + count; i++) {
        lengths[i] = 2 + draw(CONTEXT - 1);
        for (int at = 0; at < CONTEXT; at++)
            tokens[i][at] = at < lengths[i] ? 3 + draw(VOCABULARY - 3) : draw(VOCABULARY);
        int32_t one = draw(lengths[i]), two = (one + 1 + draw(lengths[i] - 1)) % lengths[i];
        tokens[i][one] = 1;
        tokens[i][two] = 2;
        classes[i] = one < two;
    }
    wick_data *data;
    must(wick_data_wrap(&data,
                        (wick_buffer[]){{"tokens", tokens[first], WICK_SHAPE(count, CONTEXT), WICK_INT32},
                                        {"lengths", lengths + first, WICK_SHAPE(count), WICK_INT32},
                                        {"class", classes + first, WICK_SHAPE(count), WICK_INT32}},
                        3));
    return data;
}

int main(void) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_embedding(g, wick_tokens(g, "tokens", CONTEXT), VOCABULARY, WIDTH, NULL),
              valid = wick_labels(g, "lengths");
    for (int i = 0; i < 2; i++)
        x = wick_transformer(g, x, 2, &(wick_transformer_options){.rotary = 1000, .lengths = valid});
    x = wick_dense(g, wick_mean_pool(g, wick_layernorm(g, x, NULL), valid), 2, NULL);
    wick_cross_entropy(g, x, wick_labels(g, "class"), NULL);

    wick_model *model;
    wick_metrics metrics;
    wick_data *train = make_data(0, TRAINING), *test = make_data(TRAINING, TESTING);
    must(wick_model_new(&model, g, &(wick_model_options){.precision = WICK_BF16}));
    must(wick_set_lr(model, NULL, 3e-3));
    must(wick_fit(model, train, &(wick_fit_options){.epochs = 4, .batch = 32}));
    must(wick_evaluate(model, test, &metrics));
    printf("test accuracy %.2f%%\n", 100 * metrics.accuracy);
    wick_data_free(train);
    wick_data_free(test);
    wick_model_free(model);
    wick_graph_free(g);
    return 0;
}
