/* Layers that are given as functions or as CUDA source. All compute (x0 * x1 + x2) * weight^T + bias, as three of
 * wick's own do. */
#include "models.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#define SECOND_PROCESS "as the second process"

#define AT(operand, row, col) wick_operand_get(&c->operand, row, col)
#define FOR_VALUES(row, col, operand)                   \
    for (int64_t row = 0; row < c->operand.rows; row++) \
        for (int64_t col = 0; col < c->operand.cols; col++)

static int calls_left; /* the call that brings it to 0 fails */
static bool was_training;

static wick_status mix_shapes(wick_layer_shapes *s) {
    int64_t units = (int64_t)s->settings[0], *width = &s->output.dims[s->output.rank - 1];
    if (units < 1) return wick_fail(WICK_BAD_ARGUMENT, "too few units");
    s->parameters[0] = WICK_SHAPE(units, *width);
    s->parameters[1] = WICK_SHAPE(units);
    *width = units;
    return WICK_OK;
}

static double mixed(const wick_layer_call *c, int64_t row, int64_t col) {
    return AT(inputs[0], row, col) * AT(inputs[1], row, col) + AT(inputs[2], row, col);
}

static wick_status mix_forward(const wick_layer_call *c) {
    assert_true(c->user == &calls_left && c->output.rows == c->batch * size_of(c->output.shape) / c->output.cols);
    was_training = c->training;
    FOR_VALUES (row, unit, output) {
        double sum = AT(parameters[1], 0, unit);
        for (int64_t i = 0; i < c->inputs[0].cols; i++) sum += mixed(c, row, i) * AT(parameters[0], unit, i);
        wick_operand_set(&c->output, row, unit, sum);
    }
    return --calls_left ? WICK_OK : wick_fail(WICK_FILE_ERROR, "the disk is gone");
}

static wick_status mix_backward(const wick_layer_call *c) {
    for (int input = 0; input < 3; input++)
        FOR_VALUES (row, i, input_gradients[input]) {
            double sum = 0;
            for (int64_t j = 0; j < c->output.cols; j++) sum += AT(output_gradient, row, j) * AT(parameters[0], j, i);
            wick_operand_set(&c->input_gradients[input], row, i, input < 2 ? sum * AT(inputs[!input], row, i) : sum);
        }
    for (int is_bias = 0; is_bias < 2; is_bias++)
        FOR_VALUES (i, j, parameter_gradients[is_bias]) {
            double sum = 0;
            for (int64_t row = 0; row < c->output.rows; row++)
                sum += is_bias ? AT(output_gradient, row, j) : AT(output_gradient, row, i) * mixed(c, row, j);
            wick_operand_set(&c->parameter_gradients[is_bias], i, j, sum);
        }
    return --calls_left ? WICK_OK : WICK_CHECK_FAILED;
}

static const char MIX_SOURCE[] =
    "static_assert(wick_settings::units == decltype(wick_operands::y)::cols, \"settings and shapes are constants\");\n"
    "static_assert(decltype(wick_operands::w0)::dim(1) == decltype(wick_operands::x2)::cols, \"\");\n"
    "__device__ real mixed(const wick_operands &t, int row, int i) { return t.x0(row, i) * t.x1(row, i) + t.x2(row, "
    "i); }\n"
    "__device__ real passed(const wick_operands &t, int row, int i) {\n"
    "    real sum = 0;\n"
    "    for (int unit = 0; unit < t.y.cols; unit++) sum += t.dy(row, unit) * t.w0(unit, i);\n"
    "    return sum;\n"
    "}\n"
    "__device__ void forward(const wick_operands &t) {\n"
    "    WICK_FOR_EACH(row, unit, t.y) {\n"
    "        real sum = BIAS_GAIN * t.w1(0, unit);\n"
    "        for (int i = 0; i < t.x0.cols; i++) sum += mixed(t, row, i) * t.w0(unit, i);\n"
    "        t.y(row, unit) = sum;\n"
    "    }\n"
    "}\n"
    "__device__ void backward(const wick_operands &t) {\n"
    "    WICK_FOR_EACH(row, i, t.dx0) t.dx0(row, i) = passed(t, row, i) * t.x1(row, i);\n"
    "    WICK_FOR_EACH(row, i, t.dx1) t.dx1(row, i) = passed(t, row, i) * t.x0(row, i);\n"
    "    WICK_FOR_EACH(row, i, t.dx2) t.dx2(row, i) = passed(t, row, i);\n"
    "    WICK_FOR_EACH(unit, i, t.dw0) {\n"
    "        real sum = 0;\n"
    "        for (int row = 0; row < t.y.rows; row++) sum += t.dy(row, unit) * mixed(t, row, i);\n"
    "        t.dw0(unit, i) = sum;\n"
    "    }\n"
    "    WICK_FOR_EACH(first, unit, t.dw1) {\n"
    "        real sum = 0;\n"
    "        for (int row = 0; row < t.y.rows; row++) sum += t.dy(row, unit);\n"
    "        t.dw1(first, unit) = sum;\n"
    "    }\n"
    "}";

/* On a GPU, the same functions work on copies. */

static void copy_on_stream(const char *function, void *to, const void *from, const wick_operand *like, void *stream) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    size_t bytes = (size_t)(like->rows * like->stride) * wick_type_size(like->type);
    assert_int_equal(((int (*)(void *, const void *, size_t, void *))dlsym(driver, function))(to, from, bytes, stream),
                     0);
    assert_int_equal(((int (*)(void *))dlsym(driver, "cuStreamSynchronize"))(stream), 0);
}

static wick_status through_the_host(const wick_layer_call *call) {
    wick_layer_call c = *call;
    enum { OPERANDS = 12 };
    wick_operand *operands[OPERANDS] = {c.inputs,
                                        c.inputs + 1,
                                        c.inputs + 2,
                                        c.parameters,
                                        c.parameters + 1,
                                        &c.output,
                                        &c.output_gradient,
                                        c.input_gradients,
                                        c.input_gradients + 1,
                                        c.input_gradients + 2,
                                        c.parameter_gradients,
                                        c.parameter_gradients + 1};
    void *places[OPERANDS];
    for (int i = 0; i < OPERANDS; i++) {
        places[i] = operands[i]->data;
        if (!places[i]) continue;
        operands[i]->data = malloc((size_t)(operands[i]->rows * operands[i]->stride) * sizeof(double));
        copy_on_stream("cuMemcpyDtoHAsync_v2", operands[i]->data, places[i], operands[i], c.stream);
    }
    wick_status status = c.output_gradient.data ? mix_backward(&c) : mix_forward(&c);
    for (int i = 0; i < OPERANDS; i++) {
        if (places[i]) copy_on_stream("cuMemcpyHtoDAsync_v2", places[i], operands[i]->data, operands[i], c.stream);
        free(operands[i]->data);
    }
    return status;
}

static int launches_chosen;

static void two_small_blocks(const wick_layer_call *call, wick_launch_options *launch) {
    assert_true(launch->threads > 0 && launch->block[0] == 256 && call->output.rows > 0);
    *launch = (wick_launch_options){.grid = {2}, .block = {32}};
    launches_chosen++;
}

static const wick_layer_definition MIX = {3, {{"weight"}, {"bias"}}, {"units"}, mix_shapes, .user = &calls_left};

static void register_mixes(void) {
    wick_layer_definition d = MIX;
    d.cpu_forward = mix_forward, d.cpu_backward = mix_backward;
    OK(wick_register_layer("mix_on_cpu", &d));
    d.gpu_forward = d.gpu_backward = through_the_host;
    OK(wick_register_layer("mix", &d));
    d.cpu_forward = d.cpu_backward = NULL;
    OK(wick_register_layer("mix_on_gpu", &d));
    d = MIX, d.source = MIX_SOURCE;
    OK(wick_register_layer("mix_unfinished", &d));
    d.options = (const char *[]){"-DBIAS_GAIN=1", NULL};
    OK(wick_register_layer("mix_source", &d));
    d.cpu_forward = mix_forward, d.cpu_backward = mix_backward, d.choose_launch = two_small_blocks;
    OK(wick_register_layer("mix_both", &d));
}

/* A NULL type stands for wick's own layers. */
static wick_status try_network(wick_model **model, const char *type, wick_model_options options) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_input(g, "x", WICK_SHAPE(WICK_VARIABLE, 4)), inputs[3];
    for (int i = 0; i < 3; i++) inputs[i] = wick_dense(g, x, 11, NULL);
    x = type ? wick_custom(g, type, inputs, 3, &(wick_custom_options){"mixer", .settings = {7}})
             : wick_dense(g, wick_add(g, wick_multiply(g, inputs[0], inputs[1]), inputs[2]), 7, NULL);
    wick_mse(g, wick_dense(g, x, 2, NULL), wick_input(g, "y", WICK_SHAPE(WICK_VARIABLE, 2)), NULL);
    if (!options.device) options.device = test_device;
    wick_status status = wick_model_new(model, g, &options);
    wick_graph_free(g);
    return status;
}

static wick_model *network(const char *type, wick_model_options options) {
    wick_model *model;
    OK(try_network(&model, type, options));
    return model;
}

enum { LENGTH = 5 }; /* as the gradient check's, so that one compilation serves both */

static void train_every_way(wick_model *model, int64_t fitted_steps) {
    seed_random(1);
    batch b = random_batch(model, 24, 0, LENGTH);
    wick_data *data = data_of(&b);
    wick_optimizer clipping = wick_sgd(0.05, 0.9);
    clipping.clip_norm = 0.5;
    OK(wick_set_optimizer(model, NULL, clipping));
    OK(fit_steps(model, data, fitted_steps, 8));
    OK(wick_step(model, b.arrays, 2));
    for (int pass = 0; pass < 2; pass++) {
        OK(wick_forward(model, WICK_TRAIN, b.arrays, 2, NULL, 0));
        OK(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    }
    OK(wick_update(model, NULL));
    OK(wick_sync(model));
    wick_data_free(data);
    batch_free(b);
}

static void expect_the_built_in_result(const char *type, wick_precision precision, uint64_t debug, int64_t steps) {
    wick_model *own = network(type, (wick_model_options){NULL, precision, .debug = debug}),
               *usual = network(NULL, (wick_model_options){"cpu", WICK_F64});
    numbers start = all_weights(own);
    set_all_weights(usual, start);
    train_every_way(own, steps);
    train_every_way(usual, steps);
    NEAR(weight_distance(own, usual), 0, precision == WICK_F64 ? 1e-12 : precision == WICK_F32 ? 1e-5 : 0.02);
    free(start.at);
    wick_model_free(own), wick_model_free(usual);
}

static void expect_a_passing_check(const char *type, wick_precision precision) {
    wick_model *model = network(type, (wick_model_options){NULL, precision});
    OK(wick_gradcheck(model, NULL, &(wick_gradcheck_options){4, 3}));
    wick_model_free(model);
}

TEST(callbacks_train_like_the_built_in_layers) {
    FOR_PRECISIONS (p) {
        expect_the_built_in_result("mix", p, WICK_GUARD_MEMORY, 4);
        expect_a_passing_check("mix", p);
    }
    expect_the_built_in_result("mix", WICK_F32, WICK_NO_FUSION, 4);
    if (on_gpu) expect_a_passing_check("mix_on_gpu", WICK_F32);
}

TEST(a_layer_may_change_its_length_be_frozen_shared_profiled_and_saved) {
    const char *json =
        JSON({"input" : [-1, 3], "layers" : [ {"type" : "dense", "units" : 3, "name" : "d"},
        {"type" : "mix", "from" : [ "d", "d", "x" ], "units" : 3, "name" : "m"},
        {"type" : "mix", "from" : [ "m", "x", "x" ], "units" : 3, "share" : "m", "name" : "again"},
        {"type" : "mix", "from" : [ "x", "x", "again" ], "units" : 2, "frozen" : true, "name" : "last"} ], "loss" : "mse"});
    wick_model *model = model_of(json, WICK_F32), *loaded;
    wick_profile_report *report;
    const char *plan;
    assert_int_equal(info_of(model).parameters, 6);
    assert_string_equal(item_of(model, WICK_PARAMETER, 5).name, "last.bias");
    assert_false(item_of(model, WICK_PARAMETER, 5).is_trainable);
    OK(wick_gradcheck(model, NULL, NULL));
    OK(wick_describe_plan(model, 2, &plan));
    assert_non_null(strstr(plan, "again backward"));
    OK(wick_profile(&report, model, &(wick_profile_options){2, .no_advice = true, .seconds = 1e-9}));
    wick_profile_free(report);
    OK(wick_save(model, scratch_path("model.h5")));
    OK(wick_load(&loaded, scratch_path("model.h5"), &(wick_model_options){test_device}));
    for (int length = 1; length <= 3; length++) {
        batch b = random_batch(model, 2, 0, length);
        wick_data *data = data_of(&b);
        wick_metrics metrics;
        OK(wick_step(model, b.arrays, 2));
        OK(wick_step(loaded, b.arrays, 2));
        assert_true(was_training);
        OK(wick_evaluate(model, data, &metrics));
        assert_false(was_training);
        wick_data_free(data);
        batch_free(b);
    }
    assert_true(same_weights(loaded, model));
    wick_model_free(model), wick_model_free(loaded);
}

TEST(layers_and_formulas_work_among_convolutions_norms_and_attention) {
    OK(wick_register_activation("bent", "x + sin(x)^2", "1 + sin(2 * x)"));
    const char *const descriptions[] = {JSON({"input" : [6, 6, 2], "layers" : [ {"type" : "conv2d", "filters" : 8, "kernel" : 3, "name" : "c"},
              {"type" : "bent", "name" : "b"}, {"type" : "mix", "from" : [ "c", "b", "b" ], "units" : 8},
              {"type" : "batchnorm"}, {"type" : "bent"}, {"type" : "conv2d", "filters" : 3, "kernel" : 3},
              {"type" : "bent"}, {"type" : "flatten"} ], "loss" : "mse"}),
                            JSON({"input" : [4, 16], "layers" : [ {"type" : "transformer", "heads" : 1, "name" : "t"},
              {"type" : "layernorm", "name" : "n"}, {"type" : "parameter", "shape" : [4, 16], "init" : "normal", "name" : "p"},
              {"type" : "mix", "from" : [ "t", "n", "p" ], "units" : 16}, {"type" : "bent"},
              {"type" : "transformer", "heads" : 1} ], "loss" : "mse"})};
    for (int i = 0; i < COUNT_OF(descriptions); i++)
        for (wick_precision p = WICK_F32; p <= WICK_BF16; p++) {
            wick_model *model = model_with(descriptions[i], (wick_model_options){NULL, p, .debug = WICK_GUARD_MEMORY});
            OK(wick_gradcheck(model, NULL, &(wick_gradcheck_options){3, 1}));
            wick_model_free(model);
        }
}

TEST(a_callback_that_fails_is_named_and_changes_nothing) {
    wick_model *model = network("mix", (wick_model_options){0}), *spared = network("mix", (wick_model_options){0});
    batch b = random_batch(model, 8, 0, 2);
    wick_data *data = data_of(&b);
    for (int failing = 1; failing <= 3; failing++) {
        calls_left = failing;
        FAILS(failing > 1 ? WICK_CHECK_FAILED : WICK_FILE_ERROR,
              failing > 1 ? "layer 'mixer', backward: its function failed" : "layer 'mixer', forward: the disk is gone",
              wick_step(model, b.arrays, 2));
        assert_true(same_weights(model, spared) && !info_of(model).steps);
    }
    calls_left = 2 * 3 + 2;
    FAILS(WICK_CHECK_FAILED, "'mixer'", fit_steps(model, data, 5, 2));
    assert_int_equal(info_of(model).steps, 2);
    OK(fit_steps(model, data, 3, 2));
    OK(fit_steps(spared, data, 5, 2));

    OK(wick_forward(model, WICK_TRAIN, b.arrays, 2, NULL, 0));
    calls_left = 1;
    FAILS(WICK_FILE_ERROR, "'mixer'", wick_forward(model, WICK_TRAIN, b.arrays, 2, NULL, 0));
    FAILS(WICK_WRONG_ORDER, "needs a wick_forward", wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    for (int pass = 0; pass < 4; pass++) {
        wick_model *either = pass % 2 ? spared : model;
        OK(wick_forward(either, WICK_TRAIN, b.arrays, 2, NULL, 0));
        calls_left = 2;
        FAILS(WICK_CHECK_FAILED, "'mixer'", wick_backward(either, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
        OK(wick_backward(either, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    }
    OK(wick_clear_gradients(spared, NULL));
    for (int pass = 0; pass < 2; pass++) OK(wick_backward(spared, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    assert_true(same_and_free(all_gradients(model), all_gradients(spared)) && same_weights(model, spared));
    wick_model_free(model), wick_model_free(spared);
    wick_data_free(data);
    batch_free(b);
}

TEST(a_device_without_code_is_refused_by_the_layers_name) {
    wick_model *model;
    REFUSED("layer 'mixer' cannot run on the CPU", try_network(&model, "mix_source", (wick_model_options){"cpu"}));
    if (!on_gpu) return;
    REFUSED("layer 'mixer' cannot run on a GPU", try_network(&model, "mix_on_cpu", (wick_model_options){0}));
    /* Saving and loading compile nothing, as this source could not be. */
    wick_model *saved = network("mix_unfinished", (wick_model_options){0});
    batch b = random_batch(saved, 2, 0, 2);
    OK(wick_save(saved, scratch_path("model.h5")));
    OK(wick_load_weights(saved, scratch_path("model.h5"), NULL));
    OK(wick_load(&model, scratch_path("model.h5"), &(wick_model_options){"cpu"}));
    REFUSED("layer 'mixer' cannot run on the CPU", wick_step(model, b.arrays, 2));
    wick_model_free(model), wick_model_free(saved);
    batch_free(b);
}

TEST(a_bad_definition_or_use_is_refused) {
#define WITH_CODE .cpu_forward = mix_forward, .cpu_backward = mix_backward
    const struct {
        const char *words;
        wick_layer_definition definition;
    } cases[] = {{"type 'bad': it has neither", {0}},
                 {"come together", {.cpu_forward = mix_forward}},
                 {"not both", {.gpu_forward = mix_forward, .gpu_backward = mix_backward, .source = ""}},
                 {"need source", {WITH_CODE, .choose_launch = two_small_blocks}},
                 {"1 to 3 inputs, not 4", {4, WITH_CODE}},
                 {"1 to 3 inputs, not -1", {-1, WITH_CODE}},
                 {"'a' is used twice", {.parameters = {{"a"}, {"a"}}, WITH_CODE}},
                 {"no C identifier", {.parameters = {{"a/b"}}, WITH_CODE}},
                 {"a: init: low, 1, is above high", {.parameters = {{"a", {WICK_INIT_UNIFORM, 1}}}, WITH_CODE}},
                 {"cannot be named 'from'", {.settings = {"from"}, WITH_CODE}},
                 {"cannot be named 'frozen'", {.settings = {"frozen"}, WITH_CODE}}};
    for (int i = 0; i < COUNT_OF(cases); i++) REFUSED(cases[i].words, wick_register_layer("bad", &cases[i].definition));
    REFUSED("'definition' is NULL", wick_register_layer("bad", NULL));
    OK(wick_register_layer("plain", &(wick_layer_definition){2, {{"gain"}}, WITH_CODE}));

    const struct {
        const char *words, *type;
        int first, count;
        wick_custom_options options;
    } uses[] = {{"no type named 'bad' is registered", "bad", 0, 1},
                {"no type named '(NULL)'", NULL, 0, 1},
                {"layer 'mix_1': it takes 3 inputs, not 1", "mix", 0, 1},
                {"layer 'mix_1': too few units", "mix", 0, 3},
                {"units: nan is outside", "mix", 0, 3, {.settings = {NAN}}},
                {"settings[1] is given", "mix", 0, 3, {.settings = {1, 1}}},
                {"weight: the shape [1000000000, 2] has a dimension outside", "mix", 0, 3, {.settings = {1e9}}},
                {"the shapes [2] and [3] differ", "plain", 0, 2},
                {"gain: its shape, [-1], must be fixed", "plain", 2, 2}};
    for (int i = 0; i < COUNT_OF(uses); i++) {
        wick_model *model;
        wick_graph *g = wick_graph_new();
        wick_node open = wick_input(g, "c", WICK_SHAPE(WICK_VARIABLE));
        wick_node inputs[] = {wick_input(g, "a", WICK_SHAPE(2)), wick_input(g, "b", WICK_SHAPE(3)), open, open};
        wick_custom(g, uses[i].type, inputs + uses[i].first, uses[i].count, &uses[i].options);
        REFUSED(uses[i].words, wick_model_new(&model, g, &(wick_model_options){"cpu"}));
        wick_graph_free(g);
    }
}

TEST(an_error_in_the_source_comes_back_with_its_line) {
    if (!on_gpu) skip();
    wick_model *model = network("mix_unfinished", (wick_model_options){0});
    batch b = random_batch(model, 2, 0, 2);
    numbers before = all_weights(model);
    REFUSED("layer 'mixer', forward: the source does not compile: mix_unfinished(11): error: identifier \"BIAS_GAIN\"",
            wick_step(model, b.arrays, 2));
    assert_non_null(strstr(wick_error(), "1 error detected"));
    assert_true(same_and_free(before, all_weights(model)));
    wick_model_free(model);
    batch_free(b);
}

static wick_compiler_use compiler_use(void) {
    wick_compiler_use use;
    OK(wick_get_compiler_use(&use));
    return use;
}

TEST(source_trains_like_the_built_in_layers) {
    if (!on_gpu || on_emulator) skip();
    FOR_PRECISIONS (p) {
        expect_the_built_in_result("mix_source", p, WICK_GUARD_MEMORY, 4);
        expect_a_passing_check("mix_both", p);
    }
    expect_a_passing_check("mix_source", WICK_F32);
    expect_the_built_in_result("mix_both", WICK_F64, 0, 60);
    assert_true(compiler_use().compilations <= 4); /* two types, in float and in double, whatever the batch */
}

TEST(source_is_replayed_with_the_same_bits) {
    if (!on_gpu || on_emulator) skip();
    enum { STEPS = 1000 };
    wick_model *fast = network("mix_both", (wick_model_options){0}),
               *plain = network("mix_both", (wick_model_options){.debug = WICK_NO_REPLAY | WICK_NO_EARLY_LAUNCH}),
               *early = network("mix_both", (wick_model_options){.debug = WICK_NO_REPLAY});
    launches_chosen = 0;
    train_every_way(fast, STEPS);
    assert_in_range(launches_chosen, 1, STEPS / 4);
    train_every_way(plain, STEPS);
    train_every_way(early, STEPS);
    assert_true(same_weights(fast, plain) && same_weights(early, plain));
    wick_model_free(fast), wick_model_free(plain), wick_model_free(early);
}

static void step_from_source(void) {
    wick_model *model = network("mix_source", (wick_model_options){0});
    batch b = random_batch(model, 2, 0, LENGTH);
    OK(wick_step(model, b.arrays, 2));
    OK(wick_sync(model));
    wick_model_free(model);
    batch_free(b);
}

TEST(a_second_process_finds_the_layer_in_the_cache) {
    if (!on_gpu || on_emulator) skip();
    step_from_source();
    pid_t child;
    int outcome;
    char *const arguments[] = {"test_custom_layers", (char *)test_device, SECOND_PROCESS, NULL};
    assert_int_equal(posix_spawn(&child, "/proc/self/exe", NULL, NULL, arguments, environ), 0);
    assert_true(waitpid(child, &outcome, 0) == child && outcome == 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {T(callbacks_train_like_the_built_in_layers),
                                       T(a_layer_may_change_its_length_be_frozen_shared_profiled_and_saved),
                                       T(layers_and_formulas_work_among_convolutions_norms_and_attention),
                                       T(a_callback_that_fails_is_named_and_changes_nothing),
                                       T(a_device_without_code_is_refused_by_the_layers_name),
                                       T(a_bad_definition_or_use_is_refused),
                                       T(an_error_in_the_source_comes_back_with_its_line),
                                       T(source_trains_like_the_built_in_layers),
                                       T(source_is_replayed_with_the_same_bits),
                                       T(a_second_process_finds_the_layer_in_the_cache)};
    choose_device(argc, argv);
    register_mixes();
    if (argc > 2 && !strcmp(argv[2], SECOND_PROCESS)) {
        step_from_source();
        return compiler_use().compilations != 0 || compiler_use().disk_hits != 1;
    }
    setenv("WICK_KERNEL_CACHE", scratch_path("kernels"), 1);
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
