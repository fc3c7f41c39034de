/* Fits a chirp with a layer, an activation and a loss of the program's own. The layer is a leaky ReLU that learns a
 * slope for each column, in C for the CPU and in CUDA for a GPU.
 * usage: custom_layer [DEVICE] */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <wick/wick.h>

enum { SAMPLES = 512, WIDTH = 32 };

static void must(wick_status status) {
    if (!status) return;
    fprintf(stderr, "custom_layer: %s\n", wick_error());
    exit(1);
}

static wick_status forward(const wick_layer_call *c) {
    for (int64_t row = 0; row < c->output.rows; row++)
        for (int64_t col = 0; col < c->output.cols; col++) {
            double x = wick_operand_get(&c->inputs[0], row, col);
            wick_operand_set(&c->output, row, col, x > 0 ? x : x * wick_operand_get(&c->parameters[0], 0, col));
        }
    return WICK_OK;
}

static wick_status backward(const wick_layer_call *c) {
    for (int64_t col = 0; col < c->output.cols; col++) {
        double slope = wick_operand_get(&c->parameters[0], 0, col), sum = 0;
        for (int64_t row = 0; row < c->output.rows; row++) {
            double x = wick_operand_get(&c->inputs[0], row, col), dy = wick_operand_get(&c->output_gradient, row, col);
            if (c->input_gradients[0].data) wick_operand_set(&c->input_gradients[0], row, col, x > 0 ? dy : dy * slope);
            sum += dy * fmin(x, 0);
        }
        if (c->parameter_gradients[0].data) wick_operand_set(&c->parameter_gradients[0], 0, col, sum);
    }
    return WICK_OK;
}

static const char SOURCE[] =
    "__device__ void forward(const wick_operands &t) {\n"
    "    WICK_FOR_EACH(r, c, t.y) t.y(r, c) = t.x0(r, c) * (t.x0(r, c) > 0 ? 1 : t.w0(0, c));\n"
    "}\n"
    "__device__ void backward(const wick_operands &t) {\n"
    "    WICK_FOR_EACH(r, c, t.dx0) t.dx0(r, c) = t.dy(r, c) * (t.x0(r, c) > 0 ? 1 : t.w0(0, c));\n"
    "    WICK_FOR_EACH(first, c, t.dw0) {\n"
    "        real sum = 0;\n"
    "        for (int r = 0; r < t.y.rows; r++) sum += t.dy(r, c) * min(t.x0(r, c), real(0));\n"
    "        t.dw0(first, c) = sum;\n"
    "    }\n"
    "}\n";

static wick_model *make_model(const char *device) {
    must(wick_register_activation("snake", "x + sin(4 * x)^2 / 4", "1 + sin(8 * x)"));
    must(wick_register_loss("charbonnier", "sqrt((x - y)^2 + 0.01) - 0.1", NULL));
    must(wick_register_layer("prelu", &(wick_layer_definition){.parameters = {{"slope", wick_init_constant(0.25)}},
                                                               .cpu_forward = forward,
                                                               .cpu_backward = backward,
                                                               .source = SOURCE,
                                                               .has_a_kink = true}));
    wick_graph *g = wick_graph_new();
    wick_node x = wick_dense(g, wick_input(g, "x", WICK_SHAPE(1)), WIDTH, NULL);
    x = wick_dense(g, wick_custom(g, "snake", &x, 1, NULL), WIDTH, NULL);
    x = wick_dense(g, wick_custom(g, "prelu", &x, 1, NULL), 1, NULL);
    wick_custom(g, "charbonnier", (wick_node[]){x, wick_input(g, "y", WICK_SHAPE(1))}, 2, NULL);

    wick_model *model;
    must(wick_model_new(&model, g, &(wick_model_options){device}));
    wick_graph_free(g);
    return model;
}

int main(int argc, char **argv) {
    static float x[SAMPLES], y[SAMPLES];
    for (int i = 0; i < SAMPLES; i++) {
        x[i] = 4.0f * (float)i / SAMPLES - 2;
        y[i] = sinf(2 * x[i] * x[i]);
    }
    wick_model *model = make_model(argc > 1 ? argv[1] : NULL);
    wick_data *data;
    wick_metrics before, after;
    must(wick_data_wrap(&data, (wick_buffer[]){{"x", x, WICK_SHAPE(SAMPLES, 1)}, {"y", y, WICK_SHAPE(SAMPLES, 1)}}, 2));
    must(wick_gradcheck(model, NULL, NULL));
    must(wick_evaluate(model, data, &before));
    must(wick_fit(model, data, &(wick_fit_options){.steps = 4000, .batch = 64}));
    must(wick_evaluate(model, data, &after));
    printf("the gradients are right, and the loss fell from %.4f to %.4f\n", before.loss, after.loss);
    wick_data_free(data);
    wick_model_free(model);
}
