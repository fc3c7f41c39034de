#include "workload.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static int64_t positive(const json_t *number, const char *what) {
    if (json_integer_value(number) < 1 || json_integer_value(number) > INT32_MAX)
        quit(EXIT_FAILURE, "a workload's %s must be a positive whole number", what);
    return json_integer_value(number);
}

static int64_t member(const json_t *spec, const char *key) { return positive(json_object_get(spec, key), key); }

static bool is_text(const json_t *json, const char *text) {
    return json_is_string(json) && !strcmp(json_string_value(json), text);
}

/* Nearly normal: the sum of four uniform draws. */
static float draw_normal(uint64_t *state) {
    uint64_t bits = *state += 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 29) * 0x94D049BB133111EBu;
    bits ^= bits >> 32;
    return ((float)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48)) / 65536 - 2) *
           1.7320508f;
}

static void put_input(void *inputs, wick_type type, int64_t index, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (type == WICK_FLOAT32)
        ((float *)inputs)[index] = value;
    else
        ((uint16_t *)inputs)[index] = (uint16_t)((bits + 0x8000) >> 16);
}

/* Normal inputs, with targets from a random linear teacher. `shape` has the samples first. */
static void make_teacher_data(workload *w, wick_shape shape, wick_type type, int64_t outputs, bool regression) {
    int64_t samples = shape.dims[0], size = 1;
    for (int i = 1; i < shape.rank; i++) size *= shape.dims[i];
    uint64_t state = 0;
    float *teacher = allocate((size + 1) * outputs, sizeof(float)), *scores = teacher + size * outputs;
    void *inputs = allocate(samples * size, wick_type_size(type)),
         *targets = allocate(samples * (regression ? outputs : 1), 4);
    for (int64_t i = 0; i < size * outputs; i++) teacher[i] = draw_normal(&state);
    for (int64_t sample = 0; sample < samples; sample++) {
        memset(scores, 0, (size_t)outputs * sizeof *scores);
        for (int64_t i = 0; i < size; i++) {
            float x = draw_normal(&state);
            put_input(inputs, type, sample * size + i, x);
            for (int64_t j = 0; j < outputs; j++) scores[j] += x * teacher[i * outputs + j];
        }
        for (int64_t j = 0; j < outputs; j++) {
            int32_t *label = (int32_t *)targets + sample;
            if (regression)
                ((float *)targets)[sample * outputs + j] = tanhf(scores[j] / sqrtf((float)size));
            else if (scores[j] > scores[*label])
                *label = (int32_t)j;
        }
    }
    free(teacher);
    w->arrays[0] = (wick_buffer){"x", inputs, shape, .type = type};
    w->arrays[1] = regression ? (wick_buffer){"y", targets, WICK_SHAPE(samples, outputs), .type = WICK_FLOAT32}
                              : (wick_buffer){"y", targets, WICK_SHAPE(samples), .type = WICK_INT32};
}

static void make_mlp(workload *w, json_t *spec, wick_type input_type) {
    wick_graph *g = w->graph;
    json_t *widths = json_object_get(spec, "widths");
    int64_t inputs = positive(json_array_get(widths, 0), "width"), outputs = inputs;
    wick_node x = wick_input(g, "x", WICK_SHAPE(inputs));
    for (size_t i = 1; i < json_array_size(widths); i++) {
        outputs = positive(json_array_get(widths, i), "width");
        x = wick_dense(g, i > 1 ? wick_relu(g, x) : x, outputs, NULL);
    }
    bool regression = is_text(json_object_get(spec, "loss"), "mse");
    if (regression)
        wick_mse(g, x, wick_input(g, "y", WICK_SHAPE(outputs)), NULL);
    else
        wick_cross_entropy(g, x, wick_labels(g, "y"), NULL);
    make_teacher_data(w, WICK_SHAPE(member(spec, "samples"), inputs), input_type, outputs, regression);
}

static wick_node add_cnn_layer(wick_graph *g, wick_node x, json_t *layer) {
    json_t *kind = json_array_get(layer, 0), *first = json_array_get(layer, 1);
    if (is_text(kind, "relu")) return wick_relu(g, x);
    if (is_text(kind, "flatten")) return wick_flatten(g, x);
    if (is_text(kind, "dropout")) return wick_dropout(g, x, json_number_value(first));
    if (is_text(kind, "dense")) return wick_dense(g, x, positive(first, "width"), NULL);
    if (is_text(kind, "maxpool")) return wick_maxpool(g, x, positive(first, "window"), NULL);
    if (!is_text(kind, "conv")) quit(EXIT_FAILURE, "a workload has an unknown layer");
    wick_conv_options options = {.stride = positive(json_array_get(layer, 3), "stride"),
                                 .padding = json_integer_value(json_array_get(layer, 4))};
    return wick_conv2d(g, x, positive(first, "filters"), positive(json_array_get(layer, 2), "kernel"), &options);
}

static wick_node add_cnn(wick_graph *g, wick_node x, json_t *spec) {
    size_t index;
    json_t *layer;
    json_array_foreach (json_object_get(spec, "layers"), index, layer) x = add_cnn_layer(g, x, layer);
    return x;
}

static wick_node conv_and_norm(wick_graph *g, wick_node x, int64_t width, int64_t kernel, int64_t stride) {
    return wick_batchnorm(g,
                          wick_conv2d(g, x, width, kernel,
                                      &(wick_conv_options){.no_bias = true, .stride = stride, .padding = kernel / 2}),
                          NULL);
}

static wick_node add_resnet(wick_graph *g, wick_node x, json_t *spec) {
    json_t *widths = json_object_get(spec, "widths");
    x = wick_relu(g, conv_and_norm(g, x, positive(json_array_get(widths, 0), "width"), 3, 1));
    for (size_t stage = 0; stage < json_array_size(widths); stage++)
        for (int64_t block = 0; block < member(spec, "blocks"); block++) {
            int64_t width = positive(json_array_get(widths, stage), "width"), stride = stage && !block ? 2 : 1;
            wick_node skipped = stride == 1 ? x : conv_and_norm(g, x, width, 1, stride);
            x = wick_relu(g, conv_and_norm(g, x, width, 3, stride));
            x = wick_relu(g, wick_add(g, conv_and_norm(g, x, width, 3, 1), skipped));
        }
    return wick_dense(g, wick_global_avgpool(g, x), member(spec, "classes"), NULL);
}

static void make_image_classifier(workload *w, json_t *spec, wick_type input_type,
                                  wick_node (*add_layers)(wick_graph *, wick_node, json_t *)) {
    int64_t image[3];
    for (size_t i = 0; i < 3; i++) image[i] = positive(json_array_get(json_object_get(spec, "image"), i), "image");
    wick_node scores = add_layers(w->graph, wick_input(w->graph, "x", WICK_SHAPE(image[0], image[1], image[2])), spec);
    wick_cross_entropy(w->graph, scores, wick_labels(w->graph, "y"), NULL);
    make_teacher_data(w, WICK_SHAPE(member(spec, "samples"), image[0], image[1], image[2]), input_type,
                      member(spec, "classes"), false);
}

/* Each token is one to three after the one before. */
static void make_counting_data(workload *w, int64_t samples, int64_t context, int64_t vocabulary) {
    int32_t *tokens = allocate(samples * context, 4), *next = allocate(samples * context, 4);
    uint64_t state = 0;
    for (int64_t i = 0, token = 0; i < samples * context; i++) {
        float draw = draw_normal(&state);
        tokens[i] = (int32_t)token;
        next[i] = (int32_t)(token = (token + 1 + (draw > -0.43f) + (draw > 0.43f)) % vocabulary);
    }
    w->arrays[0] = (wick_buffer){"x", tokens, WICK_SHAPE(samples, context), .type = WICK_INT32};
    w->arrays[1] = (wick_buffer){"y", next, WICK_SHAPE(samples, context), .type = WICK_INT32};
}

static void make_gpt(workload *w, json_t *spec) {
    wick_graph *g = w->graph;
    int64_t context = member(spec, "context"), vocabulary = member(spec, "vocab");
    wick_embedding_options small = {.init = wick_init_normal(0, 0.02)};
    wick_transformer_options block = {.causal = true,
                                      .feed_forward = WICK_FEED_GELU_TANH,
                                      .dropout = json_number_value(json_object_get(spec, "dropout"))};
    wick_node embedded = wick_embedding(g, wick_tokens(g, "x", context), vocabulary, member(spec, "width"), &small);
    wick_node x = wick_dropout(g, wick_positions(g, embedded, context, &small), block.dropout);
    for (int64_t i = 0; i < member(spec, "layers"); i++) x = wick_transformer(g, x, member(spec, "heads"), &block);
    wick_cross_entropy(g, wick_tied_output(g, wick_layernorm(g, x, NULL), embedded), wick_labels(g, "y"), NULL);
    make_counting_data(w, member(spec, "samples"), context, vocabulary);
}

bool workload_make(workload *w, json_t *spec, wick_type input_type) {
    *w = (workload){wick_graph_new(), .batch = member(spec, "batch")};
    json_t *family = json_object_get(spec, "family");
    if (is_text(family, "mlp")) make_mlp(w, spec, input_type);
    if (is_text(family, "cnn")) make_image_classifier(w, spec, input_type, add_cnn);
    if (is_text(family, "resnet")) make_image_classifier(w, spec, input_type, add_resnet);
    if (is_text(family, "gpt")) make_gpt(w, spec);
    w->optimizer = wick_adamw(1e-3);
    w->optimizer.clip_norm = json_number_value(json_object_get(spec, "clip"));
    return w->arrays[0].data != NULL;
}

void workload_free(workload *w) {
    wick_graph_free(w->graph);
    for (int i = 0; i < 2; i++) free((void *)w->arrays[i].data);
}
