/* Users' CUDA kernels: the compiler and its cache, which need no GPU; launches; and what an activation costs. */
#include "models.h"

#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SECOND_PROCESS "as a second process"

static const char SOURCE[] =
    "extern \"C\" __global__ void count_up(float *out, int count, float step) {\n"
    "    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)\n"
    "        out[i] = START + step * i;\n"
    "}\n"
    "extern \"C\" __global__ void report(float *out) {\n"
    "    extern __shared__ char room[];\n"
    "    unsigned bytes;\n"
    "    asm(\"mov.u32 %0, %%dynamic_smem_size;\" : \"=r\"(bytes));\n"
    "    if (blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x + threadIdx.y + threadIdx.z) return;\n"
    "    ((volatile char *)room)[bytes - 1] = 1;\n"
    "    const unsigned facts[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z, bytes};\n"
    "    for (int i = 0; i < 7; i++) out[i] = facts[i];\n"
    "}\n";

#define OPTIONS(...) \
    .options = (const char *[]) { __VA_ARGS__, NULL }

typedef enum { COMPILED, FROM_MEMORY, FROM_DISK, NOT_MADE } origin;

static origin origin_of(const char *source, const char *architecture, const char *option) {
    wick_compiler_use before, after;
    void *image;
    size_t bytes;
    if (wick_get_compiler_use(&before) ||
        wick_compile(&image, &bytes, source, &(wick_compile_options){0, architecture, OPTIONS(option)}) ||
        wick_get_compiler_use(&after))
        return NOT_MADE;
    bool is_sound = *architecture == 's' ? !memcmp(image, "\177ELF", 4) : strstr(image, ".version") != NULL;
    free(image);
    if (!is_sound) return NOT_MADE;
    return after.compilations > before.compilations ? COMPILED
           : after.disk_hits > before.disk_hits     ? FROM_DISK
                                                    : FROM_MEMORY;
}

static origin origin_in_a_second_process(const char *option) {
    pid_t child;
    int outcome;
    char *const arguments[] = {"test_custom_kernels", SECOND_PROCESS, (char *)option, NULL};
    assert_int_equal(posix_spawn(&child, "/proc/self/exe", NULL, NULL, arguments, environ), 0);
    assert_true(waitpid(child, &outcome, 0) == child && WIFEXITED(outcome));
    return (origin)WEXITSTATUS(outcome);
}

/* The compiler is the same on every device, so these run with the CPU's tests. */
static void use_the_compiler_with(const char *folder) {
    if (on_gpu || !wick_has_cuda()) skip();
    setenv("WICK_KERNEL_CACHE", scratch_path(folder), 1);
}

/* The files, temporary ones too, and the last one's path. */
static size_t list_cache(const char *folder, char *path, size_t size) {
    glob_t found;
    snprintf(path, size, "%s/{*,.wick*}", scratch_path(folder));
    size_t count = glob(path, GLOB_BRACE, NULL, &found) ? 0 : found.gl_pathc;
    if (count) snprintf(path, size, "%s", found.gl_pathv[count - 1]);
    globfree(&found);
    return count;
}

TEST(the_key_covers_source_options_and_architecture) {
    use_the_compiler_with("keys/in/new folders");
    char path[4096];
    assert_int_equal(origin_of(SOURCE, "sm_90", "-DSTART=1"), COMPILED);
    assert_int_equal(origin_of(SOURCE, "sm_90", "-DSTART=1"), FROM_MEMORY);
    assert_int_equal(origin_in_a_second_process("-DSTART=1"), FROM_DISK);
    assert_int_equal(origin_of(SOURCE, "sm_90", "-DSTART=2"), COMPILED);
    assert_int_equal(origin_of(SOURCE, "sm_80", "-DSTART=1"), COMPILED);
    assert_int_equal(origin_of(SOURCE, "compute_80", "-DSTART=1"), COMPILED);
    assert_int_equal(origin_of(strstr(SOURCE, "\nextern"), "sm_90", "-DSTART=1"), COMPILED);
    assert_int_equal(list_cache("keys/in/new folders", path, sizeof path), 5);
    size_t size;
    char *entry = read_file(path, &size);
    assert_true(!strncmp(entry, "NVRTC ", 6) && strtol(entry + 6, NULL, 10) >= 12030);
    free(entry);
}

TEST(a_damaged_entry_is_compiled_again) {
    use_the_compiler_with("damage");
    char path[4096];
    size_t size;
    assert_int_equal(origin_in_a_second_process("-DSTART=3"), COMPILED);
    assert_int_equal(list_cache("damage", path, sizeof path), 1);
    char *entry = read_file(path, &size);
    const size_t cuts[] = {0, 10, size - 1}, flips[] = {8, size - 100};
    for (int i = 0; i < COUNT_OF(cuts) + COUNT_OF(flips); i++) {
        size_t flipped = i < COUNT_OF(cuts) ? size : flips[i - COUNT_OF(cuts)];
        entry[flipped] ^= 1;
        write_file(path, entry, i < COUNT_OF(cuts) ? cuts[i] : size);
        entry[flipped] ^= 1;
        assert_int_equal(origin_in_a_second_process("-DSTART=3"), COMPILED);
    }
    assert_int_equal(origin_in_a_second_process("-DSTART=3"), FROM_DISK);
    free(entry);
}

TEST(a_folder_that_cannot_be_written_is_no_failure) {
    use_the_compiler_with("a file/kernels");
    write_file(scratch_path("a file"), "", 0);
    assert_int_equal(origin_of(SOURCE, "sm_90", "-DSTART=4"), COMPILED);
    assert_int_equal(origin_of(SOURCE, "sm_90", "-DSTART=4"), FROM_MEMORY);
    assert_int_equal(origin_in_a_second_process("-DSTART=4"), COMPILED);
}

TEST(the_environment_chooses_the_folder_or_none) {
    use_the_compiler_with("");
    char path[4096];
    struct stat facts;
    setenv("XDG_CACHE_HOME", scratch_path("xdg"), 1);
    setenv("WICK_KERNEL_CACHE", "", 1);
    assert_int_equal(origin_of(SOURCE, "sm_90", "-DSTART=5"), COMPILED);
    assert_int_not_equal(stat(scratch_path("xdg"), &facts), 0);
    unsetenv("WICK_KERNEL_CACHE");
    assert_int_equal(origin_of(SOURCE, "sm_90", "-DSTART=6"), COMPILED);
    assert_int_equal(list_cache("xdg/wick/kernels", path, sizeof path), 1);
    assert_true(!stat(scratch_path("xdg/wick/kernels"), &facts) && !(facts.st_mode & 077));
}

TEST(the_users_headers_are_read_each_time_and_the_toolkits_are_found) {
    use_the_compiler_with("headers");
    char option[4096], source[4096];
    snprintf(option, sizeof option, "-I%s", scratch_path(""));
    snprintf(source, sizeof source, "#include \"%s\"\n", scratch_path("own.h"));
    for (int is_sound = 1; is_sound >= 0; is_sound--) {
        write_file(scratch_path("own.h"), is_sound ? "      \n" : "#error\n", 7);
        assert_int_equal(origin_of("#include \"own.h\"\n", "sm_90", option), is_sound ? COMPILED : NOT_MADE);
        assert_int_equal(origin_of(source, "sm_90", NULL), is_sound ? COMPILED : NOT_MADE);
    }
    const char *halves = "#include <cuda_fp16.h>\n__global__ void twice(__half *x) { *x += *x; }";
    assert_int_equal(origin_of(halves, "sm_90", NULL), COMPILED);
    assert_int_equal(origin_of(halves, "sm_90", NULL), FROM_MEMORY);
}

static void *compile_in_a_thread(void *failed) {
    for (int i = 0; i < 3; i++)
        *(bool *)failed |= origin_of(SOURCE, "sm_90", i % 2 ? "-DSTART=7" : "-DSTART=8") == NOT_MADE;
    return NULL;
}

TEST(threads_may_compile_the_same_source_at_once) {
    use_the_compiler_with("threads");
    pthread_t threads[3];
    bool failed[3] = {0};
    char path[4096];
    for (int i = 0; i < 3; i++) assert_int_equal(pthread_create(&threads[i], NULL, compile_in_a_thread, &failed[i]), 0);
    for (int i = 0; i < 3; i++) assert_true(!pthread_join(threads[i], NULL) && !failed[i]);
    assert_int_equal(list_cache("threads", path, sizeof path), 2);
}

TEST(mistakes_come_back_in_the_message) {
    void *image;
    size_t bytes;
    wick_kernel *kernel;
#define COMPILE(...) wick_compile(&image, &bytes, SOURCE, &(wick_compile_options){0, __VA_ARGS__})
    if (!wick_has_cuda()) {
        FAILS(WICK_DEVICE_ERROR, "has no CUDA", COMPILE("sm_90"));
        FAILS(WICK_DEVICE_ERROR, "has no CUDA", wick_kernel_compile(&kernel, SOURCE, "report", NULL));
        return;
    }
    use_the_compiler_with("mistakes");
    REFUSED("source(3): error: identifier \"START\" is undefined", COMPILE("sm_90"));
    assert_null(image);
    REFUSED("--no-such-option", COMPILE("sm_90", OPTIONS("--no-such-option")));
    REFUSED("is not like sm_90", COMPILE("hopper"));
    REFUSED("architecture", COMPILE("sm_11"));
    REFUSED("cannot be among the options", COMPILE("sm_90", OPTIONS("-arch=sm_80")));
    REFUSED("'source' is NULL", wick_compile(&image, &bytes, NULL, NULL));
    OK(COMPILE("sm_90", OPTIONS("-DSTART=1")));
    for (size_t cut = 4; cut < bytes; cut++) REFUSED("cut off", wick_kernel_load(&kernel, image, cut, "report", 0));
    FAILS(WICK_DEVICE_ERROR, "there is no", wick_kernel_load(&kernel, image, bytes, "report", 99));
    REFUSED("neither PTX nor a CUBIN", wick_kernel_load(&kernel, SOURCE, sizeof SOURCE, "report", 0));
    REFUSED("'kernel' is NULL", wick_kernel_launch(NULL, NULL, NULL));
    free(image);
}

/* Launches. They write to pinned host memory. */

enum { COUNT = 100000 };

static void *driver_function(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

static float *use_the_gpu(void) {
    static float *pinned;
    void *context;
    if (!on_gpu || on_emulator) skip();
    setenv("WICK_KERNEL_CACHE", scratch_path("gpu"), 1);
    if (pinned) return pinned;
    assert_int_equal(((int (*)(void **, int))driver_function("cuDevicePrimaryCtxRetain"))(&context, 0), 0);
    assert_int_equal(((int (*)(void *))driver_function("cuCtxPushCurrent_v2"))(context), 0);
    assert_int_equal(((int (*)(float **, size_t))driver_function("cuMemAllocHost_v2"))(&pinned, COUNT * sizeof *pinned),
                     0);
    assert_int_equal(((int (*)(void **))driver_function("cuCtxPopCurrent_v2"))(&context), 0);
    return pinned;
}

static void launch_and_wait(const wick_kernel *kernel, void **arguments, wick_launch_options options) {
    OK(wick_stream_new(&options.stream, 0, 0));
    OK(wick_kernel_launch(kernel, arguments, &options));
    OK(wick_stream_wait(options.stream));
    wick_stream_free(options.stream);
}

TEST(a_kernel_runs_from_source_from_a_cubin_and_from_ptx) {
    float *out = use_the_gpu();
    const wick_launch_options launches[] = {{COUNT}, {0}, {.grid = {3}, .block = {96}}};
    for (int way = 0; way < 3; way++) {
        wick_compile_options options = {0, way == 2 ? "compute_75" : NULL, OPTIONS("-DSTART=7")};
        wick_kernel *kernel;
        void *image = NULL;
        size_t bytes = 0;
        if (way) OK(wick_compile(&image, &bytes, SOURCE, &options));
        OK(way ? wick_kernel_load(&kernel, image, bytes, "count_up", 0)
               : wick_kernel_compile(&kernel, SOURCE, "count_up", &options));
        free(image);
        memset(out, 0, COUNT * sizeof *out);
        launch_and_wait(kernel, (void *[]){&out, &(int){COUNT - 1}, &(float){2}}, launches[way]);
        for (int i = 0; i < COUNT; i++) NEAR(out[i], i < COUNT - 1 ? 7 + 2 * i : 0, 0);
        wick_kernel_free(kernel);
    }
}

TEST(a_launch_has_the_given_or_the_suggested_sizes) {
    float *out = use_the_gpu();
    wick_kernel *kernel;
    wick_gpu_info gpu;
    OK(wick_get_gpu(0, &gpu));
    OK(wick_kernel_compile(&kernel, SOURCE, "report", &(wick_compile_options){OPTIONS("-DSTART=7")}));
    const wick_launch_options cases[] = {
        {.grid = {2, 3, 4}, .block = {5, 0, 7}, .shared_bytes = gpu.max_block_shared_bytes},
        {1000, .block = {64}, .shared_bytes = 8, .shared_bytes_per_thread = 4},
        {1 << 24, .shared_bytes_per_thread = 500},
        {1, .shared_bytes = 8},
        {.shared_bytes = 8}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        wick_launch_options s = cases[i];
        OK(wick_kernel_suggest(kernel, &s));
        launch_and_wait(kernel, (void *[]){&out}, cases[i]);
        for (int axis = 0; axis < 3; axis++)
            assert_true(out[axis] == (float)s.grid[axis] && out[3 + axis] == (float)s.block[axis]);
        assert_in_range((int64_t)out[6], s.shared_bytes, s.shared_bytes + 127); /* the GPU may round it up */
        assert_int_equal(s.shared_bytes, cases[i].shared_bytes + s.block[0] * cases[i].shared_bytes_per_thread);
        if (s.threads) assert_int_equal(s.grid[0], (s.threads + s.block[0] - 1) / s.block[0]);
        if (i == 0) assert_true(s.grid[2] == 4 && s.block[1] == 1 && s.block[2] == 7);
        if (i == 4) assert_true(s.grid[0] >= gpu.multiprocessors && s.block[0] % gpu.warp_size == 0);
    }
    REFUSED("up to 1024 threads, not 2048",
            wick_kernel_launch(kernel, NULL, &(wick_launch_options){.block = {64, 32}}));
    REFUSED("grid[1] is 70000", wick_kernel_launch(kernel, NULL, &(wick_launch_options){.grid = {1, 70000}}));
    REFUSED("dynamic shared memory", wick_kernel_launch(kernel, NULL, &(wick_launch_options){.shared_bytes = 1 << 20}));
    REFUSED("negative", wick_kernel_launch(kernel, NULL, &(wick_launch_options){-1}));
    wick_kernel_free(kernel);
}

TEST(the_driver_refuses_a_wrong_name_and_bad_ptx) {
    use_the_gpu();
    wick_kernel *kernel;
    const char ptx[] = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry k() { nonsense; ret; }\n";
    REFUSED("no extern \"C\" kernel named 'absent'",
            wick_kernel_compile(&kernel, SOURCE, "absent", &(wick_compile_options){OPTIONS("-DSTART=7")}));
    REFUSED("line 4", wick_kernel_load(&kernel, ptx, strlen(ptx), "k", 0));
    assert_null(kernel);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* The workload mlp-mnist, with this in place of both of its ReLUs. */
static wick_model *mlp_mnist(const char *type) {
    char json[400];
    snprintf(json, sizeof json,
             JSON({"input" : [784], "layers" : [ {"type" : "dense", "units" : 256}, {"type" : "%s"},
                   {"type" : "dense", "units" : 128}, {"type" : "%s"}, {"type" : "dense", "units" : 10} ],
                   "loss" : "cross_entropy"}),
                                                   type, type);
    return model_with(json, (wick_model_options){"cuda:0", WICK_BF16});
}

static wick_data *upload_bfloat16(wick_model *model, int64_t samples) {
    batch b = random_batch(model, samples, 10, 0);
    uint16_t *halves = (uint16_t *)b.arrays[0].data;
    for (int64_t i = 0; i < samples * 784; i++) halves[i] = halves[2 * i + 1]; /* a float's upper half */
    b.arrays[0].type = WICK_BFLOAT16;
    wick_data *host = data_of(&b), *data;
    OK(wick_data_upload(&data, host, model));
    wick_data_free(host);
    batch_free(b);
    return data;
}

TEST(activations_learn_mlp_mnist_and_report_their_step_times) {
    use_the_gpu();
    enum { BATCH = 128, STEPS = 2048 };
    const char *const types[][3] = {
        {"relu"},
        {"swish"},
        {"squared_relu", "relu(x)^2", "2 * relu(x)"},
        {"silu", "x / (1 + exp(-x))", "sigmoid(x) + x * sigmoid(x) * (1 - sigmoid(x))"},
        {"mish", "x * tanh(softplus(x))", "tanh(softplus(x)) + x * sigmoid(x) * (1 - tanh(softplus(x))^2)"},
        {"mish_without_slope", "x * tanh(softplus(x))"},
        {"leaky_from_source"}};
    OK(wick_register_layer(
        "leaky_from_source",
        &(wick_layer_definition){.source =
                                     "__device__ real slope(real x) { return x > 0 ? real(1) : real(0.1); }\n"
                                     "__device__ void forward(const wick_operands &t) {\n"
                                     "    WICK_FOR_EACH(r, c, t.y) t.y(r, c) = t.x0(r, c) * slope(t.x0(r, c));\n"
                                     "}\n"
                                     "__device__ void backward(const wick_operands &t) {\n"
                                     "    WICK_FOR_EACH(r, c, t.dx0) t.dx0(r, c) = t.dy(r, c) * slope(t.x0(r, c));\n"
                                     "}"}));
    wick_data *data = NULL;
    for (int i = 0; i < COUNT_OF(types); i++) {
        if (types[i][1]) OK(wick_register_activation(types[i][0], types[i][1], types[i][2]));
        wick_model *model = mlp_mnist(types[i][0]);
        if (!data) data = upload_bfloat16(model, 64L * BATCH);
        double best = INFINITY;
        for (int round = 0; round < 5; round++) {
            double start = seconds();
            OK(fit_steps(model, data, STEPS, BATCH));
            best = fmin(best, seconds() - start);
        }
        print_message("mlp-mnist in bf16 with %-20s %5.1f us a step, loss %.3f\n", types[i][0], 1e6 * best / STEPS,
                      last_loss(model));
        assert_true(last_loss(model) < 1); /* it has learnt the labels by heart; guessing gives 2.3 */
        wick_model_free(model);
    }
    wick_data_free(data);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {T(the_key_covers_source_options_and_architecture),
                                       T(a_damaged_entry_is_compiled_again),
                                       T(a_folder_that_cannot_be_written_is_no_failure),
                                       T(the_environment_chooses_the_folder_or_none),
                                       T(the_users_headers_are_read_each_time_and_the_toolkits_are_found),
                                       T(threads_may_compile_the_same_source_at_once),
                                       T(mistakes_come_back_in_the_message),
                                       T(a_kernel_runs_from_source_from_a_cubin_and_from_ptx),
                                       T(a_launch_has_the_given_or_the_suggested_sizes),
                                       T(the_driver_refuses_a_wrong_name_and_bad_ptx),
                                       T(activations_learn_mlp_mnist_and_report_their_step_times)};
    if (argc > 2 && !strcmp(argv[1], SECOND_PROCESS)) return (int)origin_of(SOURCE, "sm_90", argv[2]);
    choose_device(argc, argv);
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
