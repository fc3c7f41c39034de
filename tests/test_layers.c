/* Takes every row of layer_cases.json, on seeded random shapes, through finite differences and through a comparison
 * of the device, in each precision, fused and unfused, with unfused float64 on the CPU. test_pytorch.py takes the same
 * rows to PyTorch. */
#include "support.h"

#include <jansson.h>

enum { TRIALS = 4, STEPS = 3, GUARD = 64, LENGTH = 3 };
#define GUARD_VALUE 12345.0

typedef struct {
    const char *name;
    char *description;
    int64_t samples, classes, length;
    int64_t loss_scale; /* for gradients that f16 cannot hold at its first scale; else 0 */
    bool has_kinks;     /* at values that are not exact in every precision */
} trial;

static int64_t pick(const int64_t *choices, int count) { return choices[random_below(count)]; }

static int64_t random_size(char letter) {
    static const int64_t widths[] = {1, 3, 8, 17, 32, 50, 64, 129}, channels[] = {6, 16, 20, 32, 64};
    if (letter <= 'C') return pick(widths, COUNT_OF(widths));
    if (letter == 'D') return 1 + random_below(4);
    if (letter <= 'F') return pick(channels, COUNT_OF(channels));
    if (letter <= 'I') return 7 + random_below(20);
    return letter <= 'U' ? 1 + random_below(8) : 210 + random_below(400);
}

static int64_t number_or(const json_t *row, const char *key, int64_t otherwise) {
    return json_object_get(row, key) ? json_integer_value(json_object_get(row, key)) : otherwise;
}

/* "$A" to "$C" are widths, "$D" to "$F" channels, "$H" and "$I" an image's sides, "$S" to "$U" short axes, and "$V" and
 * "$W" too wide for a chain. "$C" is also the classes. */
static trial make_trial(const char *name, json_t *row, int number) {
    static const int64_t batches[] = {1, 2, 16, 33, 127, 129, 257};
    int64_t sizes[26];
    for (int i = 0; i < 26; i++) sizes[i] = random_size((char)('A' + i));
    sizes[2] += sizes[2] == 1;
    json_t *own = json_object_get(row, "batches");
    trial t = {name,
               json_dumps(json_object_get(row, "model"), 0),
               own ? json_integer_value(json_array_get(own, (size_t)number)) : pick(batches, COUNT_OF(batches)),
               number_or(row, "classes", sizes[2]),
               number_or(row, "length", LENGTH),
               number_or(row, "loss_scale", 0),
               json_object_get(row, "kinks") != NULL};
    for (char *at = t.description; (at = strstr(at, "\"$"));) {
        char digits[8];
        snprintf(digits, sizeof digits, "%4d", (int)sizes[at[2] - 'A']);
        memcpy(at, digits, 4);
    }
    return t;
}

/* An output buffer with a gap after each sample, and guards in the gaps and at both ends. */
static wick_buffer guarded(const char *name, wick_shape shape) {
    int64_t stride = size_of(shape) / shape.dims[0] + 1, count = shape.dims[0] * stride + 2 * (int64_t)GUARD;
    double *memory = malloc((size_t)count * sizeof *memory);
    for (int64_t i = 0; i < count; i++) memory[i] = GUARD_VALUE;
    return (wick_buffer){name, memory + GUARD, shape, WICK_FLOAT64, .row_stride = stride};
}

static numbers unguarded(wick_buffer buffer) {
    double *memory = (double *)buffer.data - GUARD;
    int64_t inside = buffer.shape.dims[0] * buffer.row_stride, count = 0;
    for (int64_t i = -GUARD; i < inside + GUARD; i++) {
        bool is_guard = i < 0 || i >= inside || i % buffer.row_stride == buffer.row_stride - 1;
        assert_true(is_guard == (memory[GUARD + i] == GUARD_VALUE));
        if (!is_guard) memory[count++] = memory[GUARD + i];
    }
    return (numbers){memory, count};
}

enum { PREDICTION, LOSS, INPUT_GRADIENT, GRADIENTS, CHANGE, RESULTS };
static const char *const result_names[] = {"prediction", "loss", "input gradient", "gradients",
                                           "change in the weights"};

static void exercise(wick_model *model, const batch *b, numbers weights, numbers *results) {
    wick_shape shape;
    set_all_weights(model, weights);
    OK(wick_output_shape(model, b->arrays, b->count, NULL, &shape));
    wick_buffer output = guarded(NULL, shape), input_gradient = guarded(NULL, b->arrays[0].shape);
    OK(wick_forward(model, WICK_TRAIN, b->arrays, b->count, NULL, 0));
    OK(wick_predict(model, b->arrays, b->count, &output, 1, WICK_RAW));
    bool reads_reals = !strcmp(item_of(model, WICK_INPUT, 0).type, "input");
    OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, &input_gradient, reads_reals));
    results[PREDICTION] = unguarded(output);
    results[LOSS] = (numbers){malloc(sizeof(double)), 1};
    *results[LOSS].at = last_loss(model);
    results[INPUT_GRADIENT] =
        reads_reals ? unguarded(input_gradient) : (numbers){(double *)input_gradient.data - GUARD};
    results[GRADIENTS] = all_gradients(model);
    OK(wick_clear_gradients(model, NULL));
    /* Each step starts from the same weights, so that rounding cannot move a value across a kink. The rate
     * is so high that even a faint gradient is not lost in the weights' own rounding. */
    OK(wick_set_optimizer(model, NULL, wick_sgd(0x1p40, 0.5)));
    for (int step = 0; step < STEPS; step++) {
        set_all_weights(model, weights);
        OK(wick_step(model, b->arrays, b->count));
    }
    results[CHANGE] = all_weights(model);
    for (int64_t i = 0; i < weights.count; i++) results[CHANGE].at[i] -= weights.at[i];
    wick_model_free(model);
}

static double root_mean_square(numbers all) {
    double squares = 0;
    for (int64_t i = 0; i < all.count; i++) squares += all.at[i] * all.at[i];
    return sqrt(squares / (double)all.count);
}

/* Parameters are judged one by one. A small one that is near zero by chance is measured against all of them. */
static void compare(const trial *t, const wick_model *model, wick_model_options options, int result, numbers got,
                    numbers wanted) {
    /* The second is for a gradient through a kink: docs/training.md says why it moves by the root of the rounding
     * error. */
    static const double limits[][2] = {[WICK_F64] = {1e-11, 1e-11},
                                       [WICK_F32] = {3e-5, 1e-2},
                                       [WICK_BF16] = {4e-2, 0.5},
                                       [WICK_TF32] = {1e-2, 0.25},
                                       [WICK_F16] = {1e-2, 0.25}};
    double limit = limits[options.precision][t->has_kinks && result >= INPUT_GRADIENT];
    int pieces = result >= GRADIENTS ? info_of(model).parameters : 1;
    for (int64_t piece = 0, first = 0, count; piece < pieces; piece++, first += count) {
        wick_item item =
            result >= GRADIENTS ? item_of(model, WICK_PARAMETER, (int)piece) : (wick_item){"", .weights = wanted.count};
        count = item.weights;
        double error =
            relative_error(got.at + first, wanted.at + first, count, count < 32 ? root_mean_square(wanted) : 0);
        if (!(error <= limit))
            fail_msg("%s, %s, debug %d, batch %d: the %s %s is off by %g\n%s", t->name,
                     wick_precision_name(options.precision), (int)options.debug, (int)t->samples, result_names[result],
                     item.name, error, t->description);
    }
    free(got.at);
}

static void check_against_reference(const trial *t) {
    wick_model_options plain = {"cpu", WICK_F64, .debug = WICK_NO_FUSION | WICK_GUARD_MEMORY};
    wick_model *model = model_with(t->description, plain);
    batch b = random_batch(model, t->samples, t->classes, t->length);
    numbers weights = all_weights(model), wanted[RESULTS], got[RESULTS];
    for (int64_t i = 0; i < weights.count; i++) { /* to 8 bits, which every precision holds */
        int exponent;
        double fraction = frexp(weights.at[i], &exponent);
        weights.at[i] = ldexp(round(fraction * 256), exponent - 8);
    }
    exercise(model_with(t->description, plain), &b, weights, wanted);
    const uint64_t variants[] = {0, WICK_GUARD_MEMORY, WICK_NO_FUSION | WICK_GUARD_MEMORY};
    FOR_PRECISIONS (precision) {
        /* tf32 and f16 have the plans of f32 and bf16, so one variant shows what is their own. */
        bool is_twin = precision == WICK_TF32 || precision == WICK_F16;
        for (int i = on_emulator || is_twin;
             i < COUNT_OF(variants) - (is_twin || (on_emulator && precision == WICK_F64)); i++) {
            wick_model_options options = {.precision = precision, .debug = variants[i]};
            wick_model *tried = model_with(t->description, options);
            if (t->loss_scale) OK(wick_set_loss_scale(tried, (double)t->loss_scale));
            exercise(tried, &b, weights, got);
            for (int result = 0; result < RESULTS; result++)
                compare(t, model, options, result, got[result], wanted[result]);
        }
    }
    for (int result = 0; result < RESULTS; result++) free(wanted[result].at);
    free(weights.at);
    batch_free(b);
    wick_model_free(model);
}

static void check_differences(const trial *t) {
    wick_model *model = model_of(t->description, WICK_F32);
    wick_status status =
        wick_gradcheck(model, NULL, &(wick_gradcheck_options){.batch = t->samples < 33 ? t->samples : 33, .probes = 4});
    wick_model_free(model);
    if (status) fail_msg("%s: %s\n%s", t->name, wick_error(), t->description);
}

static json_t *cases;

static void check_case(void **state) {
    const char *name = *state;
    json_t *row = json_object_get(cases, name), *batches = json_object_get(row, "batches");
    int trials = batches ? (int)json_array_size(batches) : TRIALS;
    if ((on_emulator || SANITIZED) && json_object_get(row, "large")) skip();
    if (on_emulator || SANITIZED) trials = 1;
    const char *chosen = getenv("WICK_TEST_SEED");
    uint64_t seed = chosen ? strtoull(chosen, NULL, 10) : 0;
    for (const char *c = name; *c; c++) seed = seed * 31 + (unsigned char)*c;
    seed_random(seed);
    for (int number = 0; number < trials; number++) {
        trial t = make_trial(name, row, number);
        if (!on_gpu) check_differences(&t);
        check_against_reference(&t);
        free(t.description);
    }
}

/* The message for an unknown type lists the known ones. */
TEST(every_layer_has_a_case) {
    wick_graph *graph;
    REFUSED("is none of input, ", wick_graph_from_json(&graph, JSON({"layers" : [ {"type" : "?"} ]})));
    char *known = strdup(strstr(wick_error(), "input, ")), *table = json_dumps(cases, 0), *rest, quoted[64];
    for (char *type = strtok_r(known, ", ", &rest); type; type = strtok_r(NULL, ", ", &rest)) {
        snprintf(quoted, sizeof quoted, "\"type\": \"%s\"", type);
        if (!strstr(table, quoted)) fail_msg("layer_cases.json has no layer of type %s", type);
    }
    free(known);
    free(table);
}

int main(int argc, char **argv) {
    choose_device(argc, argv);
    cases = json_load_file("layer_cases.json", JSON_REJECT_DUPLICATES, NULL);
    struct CMUnitTest tests[256] = {T(every_layer_has_a_case)};
    size_t count = 1;
    const char *name;
    json_t *row;
    /* WICK_TEST_SHARE=2/8 takes every eighth row from the second on, so that processes can share them. */
    char *share = getenv("WICK_TEST_SHARE");
    long own = share ? strtol(share, &share, 10) : 0, shares = share && *share ? strtol(share + 1, NULL, 10) : 1,
         index = 0;
    json_object_foreach (cases, name, row)
        if (shares < 1 || ++index % shares == own % shares)
            tests[count++] = (struct CMUnitTest){name, check_case, .initial_state = (void *)name};
    int failures = _cmocka_run_group_tests("layers", tests, count, NULL, NULL);
    json_decref(cases);
    return failures != 0;
}
