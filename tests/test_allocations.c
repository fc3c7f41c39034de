/* Each allocation fails in turn, on the host and on the device. The call has to say so, change nothing and leak
 * nothing, so that making it again leads to the same weights as if nothing had happened. */
#include "failing_allocations.h"
#include "models.h"

#include <dlfcn.h>

/* The device, through a wick_allocator. */

static int64_t device_blocks, device_requests;
static size_t misalignment;
static bool device_may_fail;

static void *driver_function(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

static void *allocate_on_gpu(size_t bytes, int gpu, void *user) {
    char *memory = NULL;
    assert_true(gpu >= 0 && user == &device_blocks);
    device_requests++;
    if (device_may_fail && is_chosen_to_fail()) return NULL;
    assert_int_equal(((int (*)(char **, size_t))driver_function("cuMemAlloc_v2"))(&memory, bytes + misalignment), 0);
    device_blocks++;
    return memory + misalignment;
}

static void release_on_gpu(void *memory, int gpu, void *user) {
    (void)gpu;
    assert_int_equal(((int (*)(char *))driver_function("cuMemFree_v2"))((char *)memory - misalignment), 0);
    --*(int64_t *)user;
}

static const wick_allocator allocator = {allocate_on_gpu, release_on_gpu, &device_blocks};

/* The stories. Each returns a model whose weights depend on all of its calls. */

static wick_model_options options;
static int64_t refusals;

static bool needs_another_try(wick_status status, int64_t before, int line) {
    is_in_call = false;
    if (status && before > 0 && countdown <= 0) {
        expect_status(status, WICK_OUT_OF_MEMORY, "memory", __FILE__, line);
        refusals++;
        return true;
    }
    expect_status(status, WICK_OK, "", __FILE__, line);
    return false;
}

#define INSIST(call) \
    for (int64_t before_; before_ = countdown, is_in_call = true, needs_another_try(call, before_, __LINE__);) continue

#define REGRESSION JSON({"input" : [2], "layers" : [ {"type" : "dense", "units" : 1} ], "loss" : "mse"})
#define IMAGES \
    JSON({"input" : [4, 4, 1], "layers" : [ {"type" : "conv2d", "filters" : 2, "kernel" : 3}, {"type" : "batchnorm"}, \
          {"type" : "relu"}, {"type" : "flatten"}, {"type" : "dense", "units" : 2} ], "loss" : "cross_entropy"})
#define LANGUAGE \
    JSON({"context" : 4, "layers" : [ {"type" : "embedding", "vocabulary" : 5, "width" : 8, "name" : "tokens"},       \
          {"type" : "transformer", "heads" : 1, "causal" : true},                                                     \
          {"type" : "dense", "units" : 5, "bias" : false, "share" : "tokens"} ], "loss" : "cross_entropy"})

static wick_model *making(void) {
    wick_graph *graph;
    wick_model *model;
    wick_memory_needs needs;
    wick_model_options reserving = options;
    reserving.max_batch = 4;
    INSIST(wick_graph_from_json(&graph, REGRESSION));
    INSIST(wick_get_memory_needs(graph, &options, 4, &needs));
    INSIST(wick_model_new(&model, graph, &reserving));
    wick_graph_free(graph);
    return model;
}

static wick_model *stepping(void) {
    wick_model *model = model_with(IMAGES, options);
    batch b = random_batch(model, 3, 2, 0);
    float scores[6];
    const char *text;
    INSIST(wick_step(model, b.arrays, 2));
    INSIST(wick_add_optimizer(model, "top", wick_sgd(0.1, 0.9), (const char *[]){"dense_1"}, 1));
    INSIST(wick_forward(model, WICK_TRAIN, b.arrays, 2, NULL, 0));
    INSIST(wick_predict(model, b.arrays, 1, &(wick_buffer){NULL, scores, WICK_SHAPE(3, 2)}, 1, WICK_RAW));
    INSIST(wick_backward(model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    INSIST(wick_update(model, NULL));
    INSIST(wick_write_parameter(model, &(wick_buffer){"dense_1.bias", scores, WICK_SHAPE(2)}));
    INSIST(wick_describe_plan(model, 3, &text));
    batch_free(b);
    return model;
}

/* The model only carries the result. */
static wick_model *calculating(void) {
    wick_model *model = model_with(REGRESSION, options);
    wick_context *context;
    wick_tensor *x, *image, *rows, *y, *wide, *many, *some, *total;
    float values[] = {1, -2, 3, 0.5f};
    INSIST(
        wick_context_new(&context, &(wick_context_options){test_device, .threads = 1, .allocator = options.allocator}));
    INSIST(wick_tensor_new(&x, context, WICK_SHAPE(2, 2), WICK_FLOAT32));
    INSIST(wick_tensor_new(&y, context, WICK_SHAPE(2, 2), WICK_BFLOAT16));
    INSIST(wick_tensor_new(&wide, context, WICK_SHAPE(2), WICK_FLOAT64));
    INSIST(wick_tensor_new(&many, context, WICK_SHAPE(4099), WICK_FLOAT32));
    INSIST(wick_tensor_new(&total, context, WICK_SHAPE(1), WICK_FLOAT32));
    INSIST(wick_tensor_reshape(&image, x, WICK_SHAPE(2, 1, 1, 2)));
    INSIST(wick_tensor_reshape(&rows, x, WICK_SHAPE(1, 2, 2)));
    INSIST(wick_tensor_reshape(&some, x, WICK_SHAPE(2, 1, 2)));
    INSIST(wick_tensor_write(x, values, sizeof values));
    INSIST(wick_tensor_dense(y, NULL, x, x, NULL, WICK_TANH, 0));
    INSIST(wick_tensor_dense_backward(x, NULL, wide, y, y, x, x, WICK_GELU, 0));
    INSIST(wick_tensor_conv2d(image, image, image, wide, NULL));
    INSIST(wick_tensor_attention(rows, rows, rows, rows, 1, NULL));
    INSIST(wick_tensor_matmul(y, x, y, &(wick_matmul_options){true, true}));
    INSIST(wick_tensor_matmul(some, some, rows, NULL));
    INSIST(wick_tensor_layernorm(y, y, wide, NULL, 0));
    INSIST(wick_tensor_max(total, x, WICK_ALL_AXES));
    INSIST(wick_tensor_add(many, many, total));
    INSIST(wick_tensor_mean(total, many, 0));
    INSIST(wick_tensor_multiply(x, y, total));
    INSIST(wick_tensor_read(x, values, sizeof values));
    INSIST(wick_write_parameter(model, &(wick_buffer){"dense_1.weight", values, WICK_SHAPE(2)}));
    wick_tensor *all[] = {x, image, rows, y, wide, many, some, total};
    for (size_t i = 0; i < sizeof all / sizeof(wick_tensor *); i++) wick_tensor_free(all[i]);
    wick_context_free(context);
    return model;
}

static wick_model *fitting(void) {
    wick_model *plain = model_with(REGRESSION, options), *model;
    batch b = random_batch(plain, 200, 0, 0);
    wick_data *data;
    wick_metrics metrics;
    INSIST(wick_data_wrap(&data, b.arrays, 2));
    INSIST(wick_model_standardized(&model, plain, data));
    INSIST(
        wick_fit(model, data, &(wick_fit_options){.steps = 2, .resume = true, .validation_share = 0.1, .patience = 1}));
    INSIST(wick_fit(model, data, &(wick_fit_options){.steps = 4, .batch = 2, .resume = true, .memory_budget = 2390}));
    INSIST(wick_evaluate(model, data, &metrics));
    wick_data_free(data);
    batch_free(b);
    wick_model_free(plain);
    return model;
}

static wick_model *saving(void) {
    wick_model *trained = model_with(REGRESSION, options), *model;
    const wick_weights_options mapped = {.map = JSON({"rename" : {"dense_1" : "fc"}})};
    batch b = random_batch(trained, 2, 0, 0);
    const char *checkpoint = scratch_path("model.h5"), *tensors = scratch_path("model.safetensors");
    OK(wick_step(trained, b.arrays, 2));
    INSIST(wick_save(trained, checkpoint));
    OK(wick_step(trained, b.arrays, 2));
    INSIST(wick_save_safetensors(trained, tensors, &mapped));
    INSIST(wick_load(&model, checkpoint, &options));
    INSIST(wick_load_weights(model, tensors, &mapped));
    OK(wick_step(model, b.arrays, 2));
    batch_free(b);
    wick_model_free(trained);
    return model;
}

static wick_model *writing(void) {
    wick_model *model = model_with(LANGUAGE, options);
    const char *path = scratch_path("text");
    wick_data *data;
    int32_t tokens[4];
    int64_t count;
    char text[17];
    write_file(path, "abcabcabc", 9);
    INSIST(wick_data_load_for(&data, path, WICK_TRAIN_SPLIT, model));
    INSIST(wick_encode(model, "ab", tokens, &count));
    INSIST(wick_generate(model, tokens, count, tokens + 2, 2, NULL));
    INSIST(wick_decode(model, tokens, 4, text, NULL));
    INSIST(wick_step(
        model,
        (wick_buffer[]){{NULL, tokens, WICK_SHAPE(1, 3), WICK_INT32}, {NULL, tokens + 1, WICK_SHAPE(1, 3), WICK_INT32}},
        2));
    wick_data_free(data);
    return model;
}

static wick_model *examining(void) {
    wick_model *model = model_with(REGRESSION, options);
    wick_profile_report *report;
    INSIST(wick_gradcheck(model, NULL, &(wick_gradcheck_options){2}));
    INSIST(wick_profile(&report, model, &(wick_profile_options){2, .no_advice = true, .seconds = 1e-9}));
    wick_profile_free(report);
    return model;
}

static int (*copy_on_gpu)(void *to, const void *from, size_t bytes, void *stream);

static wick_status pass_through(const wick_layer_call *c) {
    bool is_backward = c->output_gradient.data != NULL;
    const wick_operand *from = is_backward ? &c->output_gradient : c->inputs,
                       *to = is_backward ? c->input_gradients : &c->output;
    size_t bytes = (size_t)(to->rows * to->stride) * wick_type_size(to->type);
    if (!c->stream) return memcpy(to->data, from->data, bytes), WICK_OK;
    return copy_on_gpu(to->data, from->data, bytes, c->stream) ? WICK_DEVICE_ERROR : WICK_OK;
}

static const wick_layer_definition PASSING = {.cpu_forward = pass_through,
                                              .cpu_backward = pass_through,
                                              .gpu_forward = pass_through,
                                              .gpu_backward = pass_through};

static wick_model *extending(void) {
    static bool is_registered;
    if (!is_registered) {
        OK(wick_register_activation("cube", "x^3", "3 * x^2"));
        OK(wick_register_layer("pass", &PASSING));
        if (on_gpu) *(void **)&copy_on_gpu = driver_function("cuMemcpyDtoDAsync_v2");
        is_registered = true;
    }
    wick_model *model =
        model_with(JSON({"input" : [2], "layers" : [ {"type" : "dense", "units" : 1}, {"type" : "cube"},
                                         {"type" : "pass"} ], "loss" : "mse"}),
                                                     options);
    batch b = random_batch(model, 2, 0, 0);
    INSIST(wick_step(model, b.arrays, 2));
    batch_free(b);
    return model;
}

static numbers tell(wick_model *(*story)(void), int64_t failing) {
    seed_random(1);
    countdown = failing;
    wick_model *model = story();
    numbers weights = all_weights(model);
    wick_model_free(model);
    return weights;
}

static void fail_each_in_turn(wick_model *(*story)(void)) {
    free(tell(story, 0).at); /* libraries set themselves up */
    numbers wanted = tell(story, 0);
    int64_t failing = 1, blocks = host_blocks;
    refusals = 0;
    do {
        numbers got = tell(story, failing);
        bool same = !memcmp(got.at, wanted.at, (size_t)got.count * sizeof *got.at);
        free(got.at);
        /* The sanitizer looks for leaks itself, and a real driver keeps what it likes. */
        bool leaks = device_blocks || (!SANITIZED && (!on_gpu || on_emulator) && host_blocks > blocks);
        if (!same || leaks)
            fail_msg("after allocation %ld failed, %s", failing, same ? "memory leaks" : "weights differ");
        failing++;
    } while (countdown <= 0);
    assert_true(refusals > 0);
    print_message("%ld allocations, %ld refusals\n", failing - 2, refusals);
    free(wanted.at);
}

static wick_model *(*const stories[])(void) = {making,  fitting,   stepping,    saving,
                                               writing, examining, calculating, extending};

/* The C library also allocates for HDF5, which does not survive a failure. */
static void let_the_host_fail(bool uses_hdf5) {
    const char *names[] = {"libwick", "libz.so", uses_hdf5 ? NULL : "libc.so", NULL};
    fallible_count = 0;
    dl_iterate_phdr(note_library, names);
    assert_true(fallible_count == 3 - uses_hdf5);
    device_may_fail = false;
    options = (wick_model_options){test_device, .threads = 1};
}

TEST(any_allocation_on_the_host_may_fail) {
    if (on_gpu && !on_emulator) skip(); /* CUDA's own would fail too */
    /* The emulator is slow, and the first two reach the host memory of the GPU's back end. */
    for (int i = 0; i < (on_emulator ? 2 : COUNT_OF(stories)); i++) {
        let_the_host_fail(stories[i] == saving);
        fail_each_in_turn(stories[i]);
    }
}

TEST(a_registration_without_memory_leaves_the_name_free) {
    let_the_host_fail(false);
    for (int is_layer = 0; is_layer < 2; is_layer++) {
        int64_t blocks = host_blocks;
        countdown = 1;
        refusals = 0;
        INSIST(is_layer ? wick_register_layer("late_layer", &PASSING) : wick_register_loss("late_loss", "x - y", "1"));
        assert_true(refusals == 1 && (on_gpu || host_blocks == blocks + 1));
    }
}

/* NVRTC's own allocations do not fail, and it keeps what it likes. */
TEST(any_allocation_around_the_compiler_may_fail) {
    if (on_gpu || !wick_has_cuda()) skip();
    let_the_host_fail(true);
    setenv("WICK_KERNEL_CACHE", scratch_path("kernels"), 1);
    int64_t failing = 1;
    refusals = 0;
    do {
        char source[64];
        void *image;
        size_t bytes;
        snprintf(source, sizeof source, "__global__ void kernel%ld() {}", failing);
        countdown = failing++;
        for (int again = 0; again < 2; again++) {
            INSIST(wick_compile(&image, &bytes, source, &(wick_compile_options){.architecture = "compute_80"}));
            assert_non_null(strstr(image, "kernel"));
            free(image);
        }
    } while (countdown <= 0);
    assert_true(refusals > 0);
}

TEST(any_allocation_on_the_device_may_fail) {
    if (!on_gpu) skip();
    fallible_count = 0;
    device_may_fail = true;
    options = (wick_model_options){test_device, WICK_BF16, .threads = 1, .allocator = allocator};
    for (int i = 0; i < COUNT_OF(stories); i++) fail_each_in_turn(stories[i]);
}

TEST(nothing_is_allocated_after_the_first_step_of_a_shape) {
    if (on_gpu && !on_emulator)
        fallible_count = 0;
    else
        let_the_host_fail(false);
    device_may_fail = false;
    countdown = 0;
    const char *const descriptions[] = {IMAGES, LANGUAGE};
    for (int i = 0; i < COUNT_OF(descriptions); i++) {
        wick_model *model = model_with(descriptions[i], (wick_model_options){.threads = 1, .allocator = allocator});
        batch b = random_batch(model, 3, 2, 4);
        for (int step = 0; step < 4; step++) {
            requests = device_requests = 0;
            INSIST(wick_step(model, b.arrays, 2));
            assert_true(!step == (requests + device_requests > 0));
        }
        batch_free(b);
        wick_model_free(model);
    }
}

TEST(an_allocator_takes_the_place_of_the_pool) {
    wick_graph *graph;
    wick_model *model, *usual = model_of(IMAGES, WICK_F32);
    wick_model_options own = {test_device, .allocator = {allocate_on_gpu}};
    batch b = random_batch(usual, 50, 2, 0);
    wick_data *data = data_of(&b);
    wick_memory_use before = {0}, after = {0};
    device_may_fail = false;
    device_requests = 0;
    OK(fit_steps(usual, data, 9, 16));
    OK(wick_graph_from_json(&graph, IMAGES));
    REFUSED("needs both of its functions", wick_model_new(&model, graph, &own));
    own.allocator = allocator;
    misalignment = 16;
    if (on_gpu) REFUSED("the allocator's block: it is not aligned to 256 bytes", wick_model_new(&model, graph, &own));
    misalignment = 0;
    int gpu = on_gpu ? (int)strtol(info_of(usual).device + strlen("cuda:"), NULL, 10) : -1;
    if (on_gpu) OK(wick_get_memory_use(gpu, &before));
    OK(wick_model_new(&model, graph, &own));
    OK(fit_steps(model, data, 9, 16));
    if (on_gpu) OK(wick_get_memory_use(gpu, &after));
    assert_true(after.hits == before.hits && after.misses == before.misses && same_weights(model, usual));
    assert_true(on_gpu ? device_blocks > 0 : !device_requests);
    wick_model_free(model), wick_model_free(usual);
    assert_int_equal(device_blocks, 0);
    wick_graph_free(graph);
    wick_data_free(data);
    batch_free(b);
}

RUN_TESTS(T(any_allocation_on_the_host_may_fail), T(a_registration_without_memory_leaves_the_name_free),
          T(any_allocation_around_the_compiler_may_fail), T(any_allocation_on_the_device_may_fail),
          T(nothing_is_allocated_after_the_first_step_of_a_shape), T(an_allocator_takes_the_place_of_the_pool))
