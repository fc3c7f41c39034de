/* The general nodes and the losses through the C calls: edge values, branches, and what layer_cases.json cannot say. */
#include "support.h"

#include <float.h>

static wick_model *model_from(wick_graph *g, wick_precision precision) {
    wick_model *model;
    OK(wick_model_new(&model, g, &(wick_model_options){test_device, precision, .debug = WICK_GUARD_MEMORY}));
    wick_graph_free(g);
    return model;
}

static wick_buffer doubles(const char *name, const double *values, int64_t samples, int64_t width) {
    return (wick_buffer){name, values, WICK_SHAPE(samples, width), WICK_FLOAT64};
}

/* Returns the loss, and writes the first input's gradient. */
static double loss_and_slope(wick_model *model, const wick_buffer *inputs, int count, double *slope) {
    wick_buffer gradient = {NULL, slope, inputs->shape, WICK_FLOAT64};
    OK(wick_forward(model, WICK_TRAIN, inputs, count, NULL, 0));
    OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, &gradient, 1));
    return last_loss(model);
}

TEST(binary_cross_entropy_is_right_on_large_logits) {
    FOR_PRECISIONS (precision) {
        wick_graph *g = wick_graph_new();
        wick_node x = wick_input(g, "x", WICK_SHAPE(1));
        wick_binary_cross_entropy(g, x, wick_input(g, "y", WICK_SHAPE(1)), NULL);
        wick_model *model = model_from(g, precision);
        for (int i = 0; i < 4; i++) {
            double logit = i < 2 ? -100 : 100, target = i % 2, slope, error = (logit > 0) - target;
            wick_buffer inputs[] = {doubles("x", &logit, 1, 1), doubles("y", &target, 1, 1)};
            NEAR(loss_and_slope(model, inputs, 2, &slope), 100 * fabs(error), 1e-30);
            NEAR(slope, error, 1e-30);
        }
        wick_model_free(model);
    }
}

static wick_model *weighted_classifier(wick_precision precision) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_input(g, "x", WICK_SHAPE(2)), y = wick_labels(g, "y");
    wick_node classes = wick_constant(g, WICK_SHAPE(2), (double[]){1, 3});
    wick_cross_entropy(g, x, y, &(wick_loss_options){.ignores = true, .ignore = -1, .class_weights = classes});
    return model_from(g, precision);
}

TEST(class_weights_change_the_loss_but_not_the_accuracy) {
    FOR_PRECISIONS (precision) {
        wick_model *model = weighted_classifier(precision);
        double labels[] = {0, 1, -1}, slope[6];
        wick_buffer inputs[] = {doubles("x", (double[]){1, 0, 1, 0, 1, 0}, 3, 2), doubles("y", labels, 3, 1)};
        wick_metrics metrics;
        NEAR(loss_and_slope(model, inputs, 2, slope), log1p(exp(-1)) + 0.75, 1e-6);
        OK(wick_last_metrics(model, &metrics));
        NEAR(metrics.accuracy, 0.5, 0);
        labels[0] = labels[1] = -1;
        NEAR(loss_and_slope(model, inputs, 2, slope), 0, 0);
        for (int i = 0; i < 6; i++) NEAR(slope[i], 0, 0);
        labels[0] = 2;
        wick_status status = wick_step(model, inputs, 2);
        FAILS(WICK_BAD_LABEL, "label 2 in 'y' is outside the 2 classes", status ? status : wick_sync(model));
        wick_model_free(model);
    }
}

TEST(loss_options_reach_their_layers) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_input(g, "x", WICK_SHAPE(2)), y = wick_input(g, "y", WICK_SHAPE(2));
    wick_node w = wick_input(g, "w", WICK_SHAPE(1));
    wick_l1(g, x, y, &(wick_loss_options){"l1", .sample_weights = w});
    wick_huber(g, x, y, &(wick_loss_options){"huber", .delta = 2});
    wick_cross_entropy(g, x, y, &(wick_loss_options){"soft", .smoothing = 0.5});
    wick_model *model = model_from(g, WICK_F64);
    double got[3];
    wick_buffer inputs[] = {doubles("x", (double[]){0, 4}, 1, 2), doubles("y", (double[]){1, 0}, 1, 2),
                            doubles("w", (double[]){3}, 1, 1)};
    wick_buffer outputs[] = {doubles("l1", got, 1, 1), doubles("huber", got + 1, 1, 1), doubles("soft", got + 2, 1, 1)};
    OK(wick_predict(model, inputs, 3, outputs, 3, WICK_RAW));
    NEAR(got[0], 3 * 2.5, 1e-12);
    NEAR(got[1], (0.5 + 6) / 2, 1e-12);
    NEAR(got[2], log1p(exp(-4)) + 0.75 * 4, 1e-12);
    wick_model_free(model);
}

TEST(pick_ignores_masked_scores_and_reports_a_bad_label) {
    wick_graph *g = wick_graph_new();
    wick_node scores = wick_log_softmax(g, wick_input(g, "x", WICK_SHAPE(3)));
    wick_minimize(g, wick_pick(g, scores, wick_labels(g, "y")), -1);
    wick_model *model = model_from(g, WICK_F32);
    double label = 2, slope[3], picked;
    wick_buffer inputs[] = {doubles("x", (double[]){-INFINITY, 5, 5}, 1, 3), doubles("y", &label, 1, 1)};
    NEAR(loss_and_slope(model, inputs, 2, slope), log(2), 1e-6);
    for (int i = 0; i < 3; i++) NEAR(slope[i], ((double[]){0, 0.5, -0.5})[i], 1e-6);
    label = 3;
    wick_buffer output = doubles(NULL, &picked, 1, 1);
    FAILS(WICK_BAD_LABEL, " 3 in 'y' is outside", wick_predict(model, inputs, 2, &output, 1, WICK_RAW));
    wick_model_free(model);
}

TEST(ties_share_the_gradient_of_a_maximum) {
    wick_graph *g = wick_graph_new();
    wick_minimize(g, wick_max(g, wick_input(g, "x", WICK_SHAPE(4)), -1), 1);
    wick_model *model = model_from(g, WICK_F32);
    double slope[4];
    wick_buffer x = doubles("x", (double[]){2, -1, 2, 0}, 1, 4);
    NEAR(loss_and_slope(model, &x, 1, slope), 2, 0);
    for (int i = 0; i < 4; i++) NEAR(slope[i], i % 2 ? 0 : 0.5, 1e-6);
    wick_model_free(model);
}

TEST(every_function_keeps_nan) {
    FOR_PRECISIONS (precision) {
        wick_graph *g = wick_graph_new();
        wick_node x = wick_input(g, "x", WICK_SHAPE(2)), a = wick_slice(g, x, 0, 0, 1), b = wick_slice(g, x, 0, -1, 1);
        wick_node all[] = {wick_sine(g, a, 1),
                           wick_softplus(g, a),
                           wick_elu(g, a, 1),
                           wick_exp(g, a),
                           wick_log(g, a),
                           wick_sqrt(g, a),
                           wick_abs(g, a),
                           wick_tanh(g, a),
                           wick_gelu(g, a),
                           wick_sigmoid(g, a),
                           wick_clamp(g, a, 0, INFINITY),
                           wick_minimum(g, a, b),
                           wick_minimum(g, b, a),
                           wick_maximum(g, a, b),
                           wick_maximum(g, b, a),
                           wick_max(g, x, 0)};
        wick_concat(g, all, COUNT_OF(all), 0);
        wick_model *model = model_from(g, precision);
        double got[COUNT_OF(all)];
        wick_buffer input = doubles("x", (double[]){NAN, 1}, 1, 2), output = doubles(NULL, got, 1, COUNT_OF(all));
        OK(wick_predict(model, &input, 1, &output, 1, WICK_RAW));
        for (int i = 0; i < COUNT_OF(all); i++) assert_true(isnan(got[i]));
        wick_model_free(model);
    }
}

static double softplus(double x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }
static double elu(double x) { return x > 0 ? x : expm1(x); }
static double gelu(double x) { return x * (1 + erf(x / M_SQRT2)) / 2; }
static double sinpi_of(double x) { return sin(M_PI * remainder(x, 2)); }

TEST(float32_functions_are_right_to_the_last_places) {
    enum { POINTS = 2000, FUNCTIONS = 6 };
    static double x[POINTS], got[POINTS][FUNCTIONS];
    double (*const wanted[FUNCTIONS])(double) = {exp, tanh, softplus, elu, gelu, sinpi_of};
    wick_graph *g = wick_graph_new();
    wick_node in = wick_input(g, "x", WICK_SHAPE(1));
    wick_node all[] = {wick_exp(g, in),    wick_tanh(g, in), wick_softplus(g, in),
                       wick_elu(g, in, 1), wick_gelu(g, in), wick_sine(g, in, M_PI)};
    wick_concat(g, all, FUNCTIONS, 0);
    wick_model *model = model_from(g, WICK_F32);
    for (int i = 0; i < POINTS; i++) x[i] = (float)((i % 2 ? 200 : -200) * pow(0.99, i));
    x[0] = -INFINITY;
    x[1] = INFINITY;
    wick_buffer input = doubles("x", x, POINTS, 1), output = doubles(NULL, *got, POINTS, FUNCTIONS);
    OK(wick_predict(model, &input, 1, &output, 1, WICK_RAW));
    for (int i = 0; i < POINTS; i++)
        for (int f = 0; f < FUNCTIONS; f++) {
            double right = (float)wanted[f](x[i]), size = wanted[f] == gelu ? x[i] : right; /* 1 + erf cancels */
            if (isfinite(right))
                NEAR(got[i][f], right, 4 * FLT_EPSILON * fabs(size) + (wanted[f] == sinpi_of ? 1e-15 : FLT_MIN));
            else
                assert_true(isnan(right) ? isnan(got[i][f]) : got[i][f] == right);
        }
    wick_model_free(model);
}

/* mean((w * a)^2) + mean((w * b)^2). In a batch of 2, `a` has as many rows as `b` in one of 4. */
TEST(branches_have_batches_of_their_own) {
    FOR_PRECISIONS (precision) {
        wick_graph *g = wick_graph_new();
        wick_node w = wick_parameter(g, "w", WICK_SHAPE(1), wick_init_constant(2));
        wick_node a = wick_input(g, "a", WICK_SHAPE(2, 1)), b = wick_input(g, "b", WICK_SHAPE(1));
        wick_minimize(g, wick_square(g, wick_multiply(g, w, a)), 1);
        wick_minimize(g, wick_square(g, wick_name(g, wick_multiply(g, b, w), "scaled")), 1);
        wick_model *model = model_from(g, precision);
        const double values[] = {1, 2, 3, 4, 5, 6};
        for (int samples = 1; samples <= 6; samples++) {
            double scaled[6], slope[6], gradient, squares = (samples + 1) * (2 * samples + 1) / 6.0;
            wick_buffer inputs[] = {doubles("a", values, 2, 2), doubles("b", values, samples, 1)};
            wick_buffer output = doubles("scaled", scaled, samples, 1), slopes = doubles("b", slope, samples, 1);
            OK(wick_forward(model, WICK_TRAIN, inputs, 2, &output, 1));
            OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, &slopes, 1));
            NEAR(last_loss(model), 4 * (7.5 + squares), 1e-4);
            OK(wick_read_gradient(model, &(wick_buffer){"w.weight", &gradient, WICK_SHAPE(1), WICK_FLOAT64}));
            NEAR(gradient / (4 * (7.5 + squares)), 1, is_rounded(precision) ? 1e-2 : 1e-6);
            for (int i = 0; i < samples; i++) {
                NEAR(scaled[i], 2 * values[i], 0);
                NEAR(slope[i] * samples / values[i], 8, is_rounded(precision) ? 0.1 : 1e-5);
            }
            OK(wick_clear_gradients(model, NULL));
            if (samples != 2) REFUSED("but the batch has 2", wick_predict(model, inputs, 2, &output, 1, WICK_RAW));
        }
        wick_model_free(model);
    }
}

TEST(trailing_weights_follow_each_update_and_are_saved) {
    enum { WEIGHTS = 3 * 2 + 3 };
    FOR_PRECISIONS (precision) {
        wick_graph *g = wick_graph_new();
        wick_node x = wick_input(g, "x", WICK_SHAPE(2)), y = wick_dense(g, x, 3, NULL);
        wick_minimize(g, y, 1);
        wick_minimize(g, wick_reuse(g, x, y, x, &(wick_reuse_options){.detach = true}), 5);
        wick_output(g, wick_reuse(g, x, y, x, &(wick_reuse_options){.trail = 0.25}));
        wick_model *made = model_from(g, precision), *model;
        OK(wick_save(made, scratch_path("trailing.h5")));
        wick_model_free(made);
        OK(wick_load(&model, scratch_path("trailing.h5"), &(wick_model_options){test_device, precision}));
        OK(wick_set_optimizer(model, NULL, wick_sgd(3, 0)));
        double before[3], after[3], ones[] = {1, 1};
        wick_buffer input = doubles("x", ones, 1, 2),
                    outputs[] = {doubles(NULL, before, 1, 3), doubles(NULL, after, 1, 3)};
        numbers first = all_weights(model);
        OK(wick_predict(model, &input, 1, outputs, 1, WICK_RAW));
        OK(wick_step(model, &input, 1));
        OK(wick_predict(model, &input, 1, outputs + 1, 1, WICK_RAW));
        numbers second = all_weights(model);
        double limit = is_rounded(precision) ? 2e-2 : 1e-6;
        for (int i = 0; i < WEIGHTS; i++) {
            NEAR(first.at[WEIGHTS + i], first.at[i], 0);
            NEAR(second.at[i], first.at[i] - 1, limit);
            NEAR(second.at[WEIGHTS + i], first.at[i] - 0.25, limit);
        }
        for (int i = 0; i < 3; i++) NEAR(after[i], before[i] - 0.75, limit);
        ones[0] = NAN;
        wick_status status = wick_step(model, &input, 1);
        SKIPS_UPDATE(precision, "skipped", status ? status : wick_sync(model));
        assert_true(same_and_free(second, all_weights(model)));
        free(first.at);
        wick_model_free(model);
    }
}

TEST(a_graphs_lists_are_limited_in_all) {
    enum { WIDTH = 1 << 16 };
    static double ones[WIDTH];
    for (int i = 0; i < WIDTH; i++) ones[i] = 1;
    wick_graph *g = wick_graph_new();
    wick_model *model;
    wick_node x = wick_input(g, "x", WICK_SHAPE(WIDTH));
    for (int i = 0; i < 1000; i++) x = wick_standardize(g, x, ones, ones, WIDTH);
    REFUSED("layer 'standardize_33': a graph's lists may hold up to 4194304 numbers", wick_model_new(&model, g, NULL));
    wick_graph_free(g);
}

RUN_TESTS(T(binary_cross_entropy_is_right_on_large_logits), T(class_weights_change_the_loss_but_not_the_accuracy),
          T(loss_options_reach_their_layers), T(pick_ignores_masked_scores_and_reports_a_bad_label),
          T(ties_share_the_gradient_of_a_maximum), T(every_function_keeps_nan),
          T(float32_functions_are_right_to_the_last_places), T(branches_have_batches_of_their_own),
          T(trailing_weights_follow_each_update_and_are_saved), T(a_graphs_lists_are_limited_in_all))
