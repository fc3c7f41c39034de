/* Activations and losses that are given as formulas. */
#include "models.h"

#include <pthread.h>

#define MISH "x * tanh(softplus(x))"
#define MISH_SLOPE "tanh(softplus(x)) + x * sigmoid(x) * (1 - tanh(softplus(x))^2)"
#define SILU "x * sigmoid(x)"
#define SILU_SLOPE "sigmoid(x) + x * sigmoid(x) * (1 - sigmoid(x))"

/* A name for a new type. */
static const char *activation(const char *formula, const char *derivative) {
    static char names[4][32];
    static int count;
    char *name = names[++count % 4];
    snprintf(name, sizeof *names, "formula%d", count);
    OK(wick_register_activation(name, formula, derivative));
    return name;
}

static wick_model *model_and_free(wick_graph *g, wick_model_options options) {
    wick_model *model;
    options.device = test_device;
    OK(wick_model_new(&model, g, &options));
    wick_graph_free(g);
    return model;
}

static wick_model *perceptron(const char *type, const int widths[4], wick_model_options options) {
    char json[512];
    snprintf(json, sizeof json,
             JSON({"input" : [%d], "layers" : [ {"type" : "dense", "units" : %d}, {"type" : "%s"},
                   {"type" : "dense", "units" : %d}, {"type" : "%s"}, {"type" : "dense", "units" : %d} ],
                   "loss" : "cross_entropy"}),
                                                  widths[0], widths[1], type, widths[2], type, widths[3]);
    return model_with(json, options);
}

static const int SMALL[] = {5, 17, 9, 3}, MNIST[] = {784, 256, 128, 10};

static double logistic(double x) { return 1 / (1 + exp(-x)); }

/* X(formula, the same in C) */
/* clang-format off */
#define FORMULAS(X)                                                                     \
    X(MISH, x * tanh(log1p(exp(x))))                                                     \
    X(MISH_SLOPE, tanh(log1p(exp(x))) + x * logistic(x) / pow(cosh(log1p(exp(x))), 2))  \
    X(SILU_SLOPE, logistic(x) * (1 + x * (1 - logistic(x))))                            \
    X("x", x)                                                                           \
    X(" 2.5e0 ", 2.5)                                                                   \
    X("1 - 2 - x / 4 / .5 * 3", -1 - 1.5 * x)                                           \
    X("-x^2 + 2^-x + 2^3^2", -x * x + pow(2, -x) + 512)                                  \
    X("pow(x, 5) + (x + 3)^-2 + (x + 3)^1.5 + (x + 3)^x", pow(x, 5) + pow(x + 3, -2) + pow(x + 3, 1.5) + pow(x + 3, x)) \
    X("1 / (x + 2.75) + 1 / (2 - x / 2)", 1 / (x + 2.75) + 1 / (2 - x / 2))             \
    X("sqrt(x * x + 1) + log(x + 3) - (x + 4)^0.5", sqrt(x * x + 1) + log(x + 3) - sqrt(x + 4)) \
    X("sin(3 * x) * cos(pi * x - 1)", sin(3 * x) * cos(M_PI * x - 1))                   \
    X("x / (1 + exp(-1.7 * x)) + log(exp(x) + 1)", x * logistic(1.7 * x) + log1p(exp(x))) \
    X("x^3 * (sigmoid(x) * (1 - sigmoid(x))) + exp(x) * sigmoid(2 * x)",                \
      x * x * x * logistic(x) * logistic(-x) + exp(x) * logistic(2 * x))                   \
    X("gelu(x) + swish(x) + relu(x) + abs(x) * sign(x)", x * (0.5 + 0.5 * erf(x / sqrt(2)) + logistic(x) + 1) + fmax(x, 0)) \
    X("min(max(x, 0), 1) + max(-1, x) + min(x, x^2)", fmin(fmax(x, 0), 1) + fmax(-1, x) + fmin(x, x * x)) \
    X("x > 0 ? x : exp(x) - 1", x > 0 ? x : expm1(x))                                   \
    X("x <= -1 ? 3 : x < x^2 ? 0 : (x >= 0.5) * x", x <= -1 ? 3 : x < x * x ? 0 : (x >= 0.5) * x) \
    X("(x < 0 ? 0.1 : 1) + (1 < 2)", x < 0 ? 1.1 : 2)

/* clang-format on */

static double formula_in_c(int index, double x) {
#define X(formula, in_c) in_c,
    return (double[]) { FORMULAS(X) }
    [index];
#undef X
}

typedef struct {
    double values[13], slopes[13];
} curve;

static curve trace(const char *type, const double *places, wick_precision precision) {
    curve c;
    const double ones[] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    wick_graph *g = wick_graph_new();
    wick_node x = wick_input(g, "x", WICK_SHAPE(1, 13));
    wick_flatten(g, wick_transpose(g, wick_reshape(g, wick_custom(g, type, &x, 1, NULL), WICK_SHAPE(13, 1)), 0, 1));
    wick_model *model = model_and_free(g, (wick_model_options){.precision = precision, .debug = WICK_GUARD_MEMORY});
#define ROW(array) &(wick_buffer){NULL, array, WICK_SHAPE(1, 13), WICK_FLOAT64}, 1
    OK(wick_forward(model, WICK_TRAIN, ROW(places), ROW(c.values)));
    OK(wick_backward(model, WICK_INPUT_GRADIENTS_ONLY, ROW(ones), ROW(c.slopes)));
    wick_model_free(model);
    return c;
}

/* The first seven are where the formulas have their kinks and jumps. */
static const double PLACES[] = {-1, 0, 0.5, 1, -1, 0, 1, -1.75, -0.625, 0.25, 0.75, 1.5, 2};

TEST(a_formula_gives_what_c_gives_and_its_slope_follows) {
#define X(formula, in_c) formula,
    const char *const formulas[] = { FORMULAS(X) };
#undef X
    for (int i = 0; i < COUNT_OF(formulas); i++) {
        const char *type = activation(formulas[i], NULL);
        curve wide = trace(type, PLACES, WICK_F64), narrow = trace(type, PLACES, WICK_F32);
        for (int at = 0; at < COUNT_OF(PLACES); at++) {
            double x = PLACES[at], wanted = formula_in_c(i, x);
            NEAR(wide.values[at], wanted, 1e-12 * (1 + fabs(wanted)));
            NEAR(narrow.values[at], wanted, 1e-5 * (1 + fabs(wanted)));
            if (at >= 7) NEAR(wide.slopes[at], (formula_in_c(i, x + 1e-6) - formula_in_c(i, x - 1e-6)) / 2e-6, 1e-6);
        }
    }
    NEAR(trace(activation("1 / x", NULL), PLACES, WICK_F64).slopes[3], -1, 0); /* where x equals the constant */
}

TEST(a_given_derivative_is_the_one_that_is_used) {
    curve spike = trace(activation("x > 0", "1 / (1 + abs(x))^2"), PLACES, WICK_F64),
          reversed = trace(activation("x", "-2"), PLACES, WICK_F64);
    for (int at = 0; at < COUNT_OF(PLACES); at++) {
        NEAR(spike.values[at], PLACES[at] > 0, 0);
        NEAR(spike.slopes[at], pow(1 + fabs(PLACES[at]), -2), 1e-15);
        NEAR(reversed.values[at], PLACES[at], 0);
        NEAR(reversed.slopes[at], -2, 0);
    }
}

TEST(extremes_and_nan_come_through) {
    const double places[13] = {-200, 200, NAN};
    const char *const formulas[] = {"log(1 + exp(x))", "x / (1 + exp(-x))", "x > 0 ? exp(log(x)) : 0", "max(x, 0)"};
    for (int i = 0; i < COUNT_OF(formulas); i++) {
        curve c = trace(activation(formulas[i], "x > 0"), places, WICK_F32);
        NEAR(c.values[0], 0, 1e-30);
        NEAR(c.values[1], 200, 1e-3);
        assert_true(isnan(c.values[2]));
    }
}

TEST(the_gradient_check_passes_a_right_derivative_and_catches_a_wrong_one) {
    const char *right = activation(MISH, MISH_SLOPE), *wrong = activation(MISH, "1.01 * (" MISH_SLOPE ")");
    FOR_PRECISIONS (p)
        for (uint64_t unfused = 0; unfused <= WICK_NO_FUSION; unfused++) {
            wick_model *model =
                perceptron(right, SMALL, (wick_model_options){NULL, p, .debug = unfused | WICK_GUARD_MEMORY});
            OK(wick_gradcheck(model, NULL, NULL));
            wick_model_free(model);
        }
    wick_model *model = perceptron(wrong, SMALL, (wick_model_options){0});
    FAILS(WICK_CHECK_FAILED, "from finite differences", wick_gradcheck(model, NULL, NULL));
    wick_model_free(model);
}

static int count_launches(const char *type, wick_precision precision) {
    const char *plan;
    wick_model *model = perceptron(type, MNIST, (wick_model_options){NULL, precision});
    OK(wick_describe_plan(model, 128, &plan));
    int count = (int)strtol(strstr(plan, " launches:") - 2, NULL, 10);
    assert_null(strstr(plan, "detach"));
    wick_model_free(model);
    return count;
}

TEST(a_formula_trains_like_the_built_in_layer_and_adds_no_launch) {
    const char *type = activation(SILU, SILU_SLOPE);
    wick_model *own = perceptron(type, SMALL, (wick_model_options){NULL, WICK_F64}),
               *usual = perceptron("swish", SMALL, (wick_model_options){NULL, WICK_F64});
    batch b = random_batch(own, 64, 3, 0);
    wick_data *data = data_of(&b);
    OK(fit_steps(own, data, 40, 16));
    OK(fit_steps(usual, data, 40, 16));
    NEAR(weight_distance(own, usual), 0, 1e-12);
    wick_model_free(own), wick_model_free(usual);
    wick_data_free(data);
    batch_free(b);
    if (!on_gpu) return;
    assert_int_equal(count_launches(type, WICK_BF16), count_launches("relu", WICK_BF16));
    assert_int_equal(count_launches(activation(MISH, MISH_SLOPE), WICK_BF16), count_launches("relu", WICK_BF16));
}

TEST(a_derivative_node_passes_through_a_formula) {
    const char *types[] = {activation(MISH, MISH_SLOPE), activation(MISH, NULL)};
    for (int i = 0; i < COUNT_OF(types); i++) {
        wick_graph *g = wick_graph_new();
        wick_node x = wick_input(g, "x", WICK_SHAPE(2)), u = wick_dense(g, x, 5, NULL);
        u = wick_dense(g, wick_custom(g, types[i], &u, 1, NULL), 1, NULL);
        wick_minimize(g, wick_square(g, wick_add(g, u, wick_derivative(g, wick_derivative(g, u, x), x))), 1);
        wick_model *model = model_and_free(g, (wick_model_options){0});
        OK(wick_gradcheck(model, NULL, NULL));
        wick_model_free(model);
    }
}

TEST(a_formula_takes_part_in_generation) {
    char json[400];
    int32_t tokens[2][6] = {{1}, {1}};
    const char *types[] = {"swish", activation(SILU, SILU_SLOPE)};
    for (int i = 0; i < 2; i++) {
        snprintf(json, sizeof json,
                 JSON({"context" : 6, "layers" : [ {"type" : "embedding", "vocabulary" : 9, "width" : 8},
                       {"type" : "%s"}, {"type" : "dense", "units" : 9} ]}),
                                                   types[i]);
        wick_model *model = model_of(json, WICK_F64);
        OK(wick_generate(model, tokens[i], 1, tokens[i] + 1, 5, NULL));
        wick_model_free(model);
    }
    assert_memory_equal(tokens[0], tokens[1], sizeof *tokens);
}

TEST(a_loss_is_the_mean_of_its_formula) {
    OK(wick_register_loss("squared", "(x - y)^2", "2 * (x - y)"));
    OK(wick_register_loss("log_cosh", "softplus(2 * (x - y)) - (x - y) - log(2)", NULL));
    wick_model *models[2];
    for (int own = 0; own < 2; own++) {
        wick_graph *g = wick_graph_new();
        wick_node x = wick_input(g, "x", WICK_SHAPE(2, 4));
        wick_node inputs[3] = {wick_dense(g, x, 3, NULL)};
        inputs[1] = wick_dense(g, x, 3, NULL); /* a target that is trained too */
        inputs[2] = wick_input(g, "weights", WICK_SHAPE(1));
        if (own)
            wick_custom(g, "squared", inputs, 3, NULL);
        else
            wick_mse(g, inputs[0], inputs[1], &(wick_loss_options){.sample_weights = inputs[2]});
        models[own] = model_and_free(g, (wick_model_options){NULL, WICK_F64});
    }
    batch b = random_batch(models[0], 7, 0, 0);
    for (int step = 0; step < 6; step++) OK(wick_step(models[step % 2], b.arrays, 2));
    NEAR(last_loss(models[1]), last_loss(models[0]), 1e-12);
    NEAR(weight_distance(models[1], models[0]), 0, 1e-12);
    wick_model_free(models[0]), wick_model_free(models[1]);
    batch_free(b);
    FOR_PRECISIONS (p) {
        wick_model *model =
            model_of(JSON({"input" : [3], "layers" : [ {"type" : "dense", "units" : 2} ], "loss" : "log_cosh"}), p);
        OK(wick_gradcheck(model, NULL, NULL));
        wick_model_free(model);
    }
}

TEST(a_checkpoint_holds_the_name_and_no_formula) {
    OK(wick_register_activation("saved", "x * 1.2345678", NULL));
    wick_model *model = perceptron("saved", SMALL, (wick_model_options){0}), *loaded;
    wick_graph *graph;
    size_t size;
    OK(wick_save(model, scratch_path("model.h5")));
    char *file = read_file(scratch_path("model.h5"), &size);
    assert_true(memmem(file, size, "\"saved\"", 7) && !memmem(file, size, "1.2345678", 9));
    OK(wick_load(&loaded, scratch_path("model.h5"), &(wick_model_options){test_device}));
    assert_string_equal(item_of(loaded, WICK_LAYER, 2).type, "saved");
    assert_true(same_weights(loaded, model));
    REFUSED("have to be registered first",
            wick_graph_from_json(&graph, JSON({"input" : [1], "layers" : [ {"type" : "nowhere_defined"} ]})));
    REFUSED("unknown key \"formula\"",
            wick_graph_from_json(&graph, JSON({"input" : [1], "layers" : [ {"type" : "saved", "formula" : "x"} ]})));
    REFUSED("'saved' is no loss", wick_graph_from_json(&graph, JSON({"input" : [1], "layers" : [], "loss" : "saved"})));
    free(file);
    wick_model_free(model), wick_model_free(loaded);
}

TEST(a_bad_formula_is_refused_with_its_place) {
    const char *const cases[][2] = {{"", "type 'bad': its formula: at character 1: expected a number"},
                                    {"x +", "character 4: expected a number"},
                                    {"2x", "character 2: expected an operator"},
                                    {"(x", "expected ')'"},
                                    {"max(x)", "expected ','"},
                                    {"x * y", "character 5: 'y' is none of x, pi, abs"},
                                    {"expf(x)", "'expf' is none of"},
                                    {".", "expected a number"},
                                    {"x > 0 ? x", "expected ':'"},
                                    {"0 < x < 1", "expected an operator"},
                                    {"x ? 1 : 2", "needs a comparison"},
                                    {"x / 0", "not finite"},
                                    {"x + log(-1)", "not finite"},
                                    {"1e39", "not finite"}};
    for (int i = 0; i < COUNT_OF(cases); i++) REFUSED(cases[i][1], wick_register_activation("bad", cases[i][0], NULL));
    char text[1002] = {0};
    for (const char *opening = "(-"; *opening; opening++)
        REFUSED("nested up to 32", wick_register_activation("bad", memset(text, *opening, 1000), NULL));
    REFUSED("up to 1000 bytes", wick_register_activation("bad", memset(text, ' ', 1001), NULL));
    for (int i = 0; i < 1001; i++) text[i] = i < 999 ? "x*"[i % 2] : 0;
    REFUSED("too many terms", wick_register_activation("bad", text, NULL));
    REFUSED("its derivative: at character 1", wick_register_loss("bad", "x - y", "z"));
    REFUSED("'formula' is NULL", wick_register_activation("bad", NULL, NULL));
    REFUSED("'type' is NULL", wick_register_activation(NULL, "x", NULL));
    const char *const names[] = {"", "1st", "a b", "a_name_that_has_one_byte_too_many_for_it_"};
    for (int i = 0; i < COUNT_OF(names); i++) REFUSED("no C identifier", wick_register_activation(names[i], "x", NULL));
    REFUSED("wick has a type", wick_register_activation("relu", "x", NULL));
    REFUSED("wick has a type", wick_register_activation("transformer", "x", NULL));
    REFUSED("wick has a type", wick_register_activation("repeat", "x", NULL));
    OK(wick_register_activation("bad", "x", NULL));
    REFUSED("registered already", wick_register_loss("bad", "x", NULL));
}

TEST(any_string_of_symbols_is_refused_or_runs) {
    const char *const symbols[] = {"x", "x", "x", "2", "0",  "-", "+", "*",    "/",
                                   "^", "(", ")", ">", "<=", "?", ":", "exp(", "sign("};
    int accepted = 0;
    seed_random(1);
    while (accepted < (on_gpu ? 10 : 200)) {
        char text[100] = "", name[32], *end = text;
        for (int64_t count = 3 + random_below(9); count--;) end = stpcpy(end, symbols[random_below(COUNT_OF(symbols))]);
        snprintf(name, sizeof name, "drawn%d", accepted);
        wick_status status = wick_register_activation(name, text, text);
        if (status) REFUSED("its formula", status);
        if (status) continue;
        curve c = trace(name, PLACES, WICK_F64);
        for (int at = 0; at < COUNT_OF(PLACES); at++)
            if (isfinite(c.values[at])) NEAR(c.slopes[at], c.values[at], 1e-12 * fabs(c.values[at]));
        accepted++;
    }
}

enum { RACERS = 4, CONTESTED = 300 };

static void *register_all(void *wins) {
    for (int i = 0; i < CONTESTED; i++) {
        char name[32];
        snprintf(name, sizeof name, "contested%d", i);
        *(int *)wins += !wick_register_activation(name, "x", NULL);
    }
    return NULL;
}

TEST(of_threads_that_register_one_name_one_succeeds) {
    pthread_t threads[RACERS];
    int wins[RACERS] = {0}, total = 0;
    for (int i = 0; i < RACERS; i++) assert_int_equal(pthread_create(&threads[i], NULL, register_all, &wins[i]), 0);
    for (int i = 0; i < RACERS; i++) pthread_join(threads[i], NULL), total += wins[i];
    assert_int_equal(total, CONTESTED);
}

RUN_TESTS(T(a_formula_gives_what_c_gives_and_its_slope_follows), T(a_given_derivative_is_the_one_that_is_used),
          T(extremes_and_nan_come_through), T(the_gradient_check_passes_a_right_derivative_and_catches_a_wrong_one),
          T(a_formula_trains_like_the_built_in_layer_and_adds_no_launch), T(a_derivative_node_passes_through_a_formula),
          T(a_formula_takes_part_in_generation), T(a_loss_is_the_mean_of_its_formula),
          T(a_checkpoint_holds_the_name_and_no_formula), T(a_bad_formula_is_refused_with_its_place),
          T(any_string_of_symbols_is_refused_or_runs), T(of_threads_that_register_one_name_one_succeeds))
