/* The option saves_memory. */
#include "models.h"

/* Norms, a widening product with its function, and dropout. */
static const char transformer[] =
    JSON({"input" : [ 8, 16 ], "layers" : [ {"type" : "repeat", "times" : 4, "layers" : [ {"type" : "transformer", "heads" : 2, "dropout" : 0.1} ]},
        {"type" : "dense", "units" : 3} ], "loss" : "mse"});

/* Batch norms with and without a sum, and a result that is read through a view. */
static const char residual_network[] =
    JSON({"input" : [ 6, 6, 8 ], "layers" : [ {"type" : "repeat", "times" : 4, "layers" : [ {"type" : "residual", "layers" : [ {"type" : "conv2d", "filters" : 8, "kernel" : 3, "padding" : 1, "bias" : false},
        {"type" : "batchnorm"}, {"type" : "swish"}, {"type" : "conv2d", "filters" : 8, "kernel" : 1, "bias" : false}, {"type" : "batchnorm"} ]}, {"type" : "relu"} ]},
        {"type" : "conv2d", "filters" : 8, "kernel" : 1}, {"type" : "gelu"}, {"type" : "flatten"}, {"type" : "dense", "units" : 3} ], "loss" : "mse"});

static const char *const descriptions[] = {transformer, residual_network};

static numbers change_in(const char *description, wick_model_options options) {
    wick_model *model = model_with(description, options);
    seed_random(3);
    batch b = random_batch(model, on_emulator ? 5 : 70, 0, 0);
    numbers before = all_weights(model);
    OK(wick_set_optimizer(model, NULL, wick_sgd(1, 0)));
    OK(wick_step(model, b.arrays, b.count));
    numbers change = change_since(model, before);
    batch_free(b);
    wick_model_free(model);
    return change;
}

TEST(a_step_changes_only_by_rounding) {
    FOR_PRECISIONS (precision)
        for (int i = 0; i < COUNT_OF(descriptions); i++) {
            numbers wanted = change_in(descriptions[i], (wick_model_options){.precision = precision});
            for (uint64_t debug = 0; debug <= WICK_GUARD_MEMORY; debug += WICK_GUARD_MEMORY) {
                numbers got =
                    change_in(descriptions[i],
                              (wick_model_options){.precision = precision, .debug = debug, .saves_memory = true});
                NEAR(relative_error(got.at, wanted.at, got.count, 0), 0, is_rounded(precision) ? 2e-3 : 1e-5);
                free(got.at);
            }
            free(wanted.at);
        }
}

static int64_t step_bytes(const char *description, bool saves_memory) {
    wick_graph *graph;
    wick_memory_needs needs;
    OK(wick_graph_from_json(&graph, description));
    OK(wick_get_memory_needs(graph, &(wick_model_options){test_device, .saves_memory = saves_memory}, 65536, &needs));
    wick_graph_free(graph);
    return needs.step_bytes;
}

TEST(a_large_step_needs_much_less) {
    for (int i = 0; i < COUNT_OF(descriptions); i++)
        assert_true(5 * step_bytes(descriptions[i], true) < 4 * step_bytes(descriptions[i], false));
}

RUN_TESTS(T(a_step_changes_only_by_rounding), T(a_large_step_needs_much_less))
