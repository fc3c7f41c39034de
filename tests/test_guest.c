/* wick inside a host program that has limits, threads and settings of its own. */
#include "models.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fenv.h>
#include <locale.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static int64_t process_pages(int field) {
    size_t length = 0;
    char *line = NULL, *at;
    FILE *file = fopen("/proc/self/statm", "r");
    if (!file || getline(&line, &length, file) <= 0 || !line) abort();
    int64_t pages = strtoll(line, &at, 10);
    if (field) pages = strtoll(at, NULL, 10);
    free(line);
    fclose(file);
    return pages;
}

static int count_entries(const char *folder) {
    DIR *tasks = opendir(folder);
    int count = -2;
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

static int count_threads(void) { return count_entries("/proc/self/task"); }

/* The system's limit on threads does not hold for root, so this one stands in front of the C library. */
static int threads_left = -1; /* negative: any number */

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*work)(void *), void *argument) {
    if (!threads_left) return EAGAIN;
    if (threads_left > 0) threads_left--;
    return ((__typeof__(&pthread_create))dlsym(RTLD_NEXT, "pthread_create"))(thread, attributes, work, argument);
}

/* The child must end by itself with 0, within a minute. */
static void in_child(int (*work)(void *), void *argument) {
    int outcome;
    pid_t child = fork();
    if (!child) {
        alarm(60);
        _exit(work(argument));
    }
    assert_true(waitpid(child, &outcome, 0) == child);
    assert_int_equal(outcome, 0);
}

typedef struct {
    wick_model *model;
    wick_data *data;
    int64_t spare_bytes;
} job;

static int train_and_free(void *argument) {
    job *j = argument;
    wick_status status = fit_steps(j->model, j->data, 5, 128);
    wick_model_free(j->model);
    return (int)status;
}

TEST(the_cpu_works_after_a_fork_and_one_thread_starts_none) {
    if (on_gpu) skip();
    int before = count_threads();
    for (int threads = 1; threads <= 3; threads += 2) {
        wick_model *model = model_with(WIDE_CLASSIFIER, (wick_model_options){.threads = threads});
        batch b = random_batch(model, 128, 2, 0);
        job j = {model, data_of(&b)};
        OK(fit_steps(model, j.data, 5, 128));
        assert_int_equal(count_threads(), before + threads - 1);
        in_child(train_and_free, &j);
        OK((wick_status)train_and_free(&j));
        wick_data_free(j.data);
        batch_free(b);
    }
}

TEST(the_cpu_gives_the_same_bits_and_saves_under_a_thread_limit) {
    if (on_gpu) skip();
    wick_model *alone = model_with(WIDE_CLASSIFIER, (wick_model_options){.threads = 1});
    batch b = random_batch(alone, 128, 2, 0);
    wick_data *data = data_of(&b);
    OK(fit_steps(alone, data, 5, 128));
    for (int allowed = 0; allowed < 4; allowed++) {
        threads_left = allowed;
        wick_model *model = model_with(WIDE_CLASSIFIER, (wick_model_options){.threads = 4}), *saved;
        OK(fit_steps(model, data, 5, 128));
        assert_int_equal(threads_left, 0);
        OK(wick_save_in_background(model, scratch_path("limited.h5")));
        OK(wick_wait_for_save(model));
        threads_left = -1;
        OK(wick_load(&saved, scratch_path("limited.h5"), &(wick_model_options){"cpu"}));
        assert_true(same_weights(saved, alone) && !remove(scratch_path("limited.h5")));
        wick_model_free(model), wick_model_free(saved);
    }
    wick_model_free(alone);
    wick_data_free(data);
    batch_free(b);
}

/* Their products are cut into blocks by the number of threads. */
#define LARGE_IMAGES \
    JSON({"input" : [70, 20, 3], "layers" : [ {"type" : "conv2d", "filters" : 12, "kernel" : 3}, {"type" : "batchnorm"}, \
          {"type" : "conv2d", "filters" : 12, "kernel" : 3, "groups" : 12},                                             \
          {"type" : "conv2d", "filters" : 9, "kernel" : 3, "stride" : 2, "groups" : 3}, {"type" : "flatten"},           \
          {"type" : "dense", "units" : 75}, {"type" : "dense", "units" : 2} ], "loss" : "cross_entropy"})
#define WIDE_LANGUAGE \
    JSON({"context" : 53, "layers" : [ {"type" : "embedding", "vocabulary" : 5, "width" : 264},  \
          {"type" : "transformer", "heads" : 3, "causal" : true, "dropout" : 0.1},              \
          {"type" : "dense", "units" : 5} ], "loss" : "cross_entropy"})

TEST(images_and_sequences_give_the_same_bits_on_threads) {
    if (on_gpu) skip();
    const char *const descriptions[] = {LARGE_IMAGES, WIDE_LANGUAGE};
    for (int i = 0; i < COUNT_OF(descriptions); i++) {
        wick_model *alone = model_with(descriptions[i], (wick_model_options){.threads = 1});
        batch b = random_batch(alone, 5, 2, 53);
        OK(wick_step(alone, b.arrays, b.count));
        for (int threads = 2; threads <= 7; threads += 5) {
            wick_model *model = model_with(descriptions[i], (wick_model_options){.threads = threads});
            OK(wick_step(model, b.arrays, b.count));
            assert_true(same_weights(model, alone));
            wick_model_free(model);
        }
        wick_model_free(alone);
        batch_free(b);
    }
}

/* Threads' stacks count against the limit too, so some rounds get fewer threads than they ask for. */
static int train_under_a_limit(void *argument) {
    job *j = argument;
    struct rlimit usual;
    wick_graph *graph;
    getrlimit(RLIMIT_AS, &usual);
    malloc_trim(0);
    setrlimit(RLIMIT_AS, &(struct rlimit){(rlim_t)(process_pages(0) * getpagesize() + j->spare_bytes), usual.rlim_max});
    wick_status status = wick_graph_from_json(&graph, WIDE_CLASSIFIER);
    if (!status) status = wick_model_new(&j->model, graph, &(wick_model_options){"cpu", .threads = 4});
    if (!status) status = fit_steps(j->model, j->data, 2, 512);
    setrlimit(RLIMIT_AS, &usual);
    if (status && status != WICK_OUT_OF_MEMORY) return 1;
    return j->model ? train_and_free(j) : 0;
}

TEST(the_cpu_works_or_says_so_under_a_memory_limit) {
    if (on_gpu || SANITIZED) skip();
    wick_model *shapes = model_of(WIDE_CLASSIFIER, WICK_F32);
    batch b = random_batch(shapes, 512, 2, 0);
    job j = {NULL, data_of(&b)};
    for (; j.spare_bytes < 8 << 20; j.spare_bytes += 100 << 10) in_child(train_under_a_limit, &j);
    wick_data_free(j.data);
    batch_free(b);
    wick_model_free(shapes);
}

TEST(a_thousand_models_leave_memory_flat) {
    int64_t settled = 0, rounds = on_emulator || SANITIZED ? 120 : 1100;
    for (int round = 0; round < rounds; round++) {
        wick_model *model = model_of(SMALL_CLASSIFIER, WICK_BF16);
        batch b = random_batch(model, 8, 2, 0);
        OK(wick_step(model, b.arrays, 2));
        batch_free(b);
        wick_model_free(model);
        if (round == 100) settled = process_pages(1);
    }
    assert_true(SANITIZED || (process_pages(1) - settled) * getpagesize() < 1 << 20);
}

TEST(the_hosts_floating_point_traps_do_not_fire) {
    if (on_emulator) skip();
    wick_model *model = model_of(SMALL_CLASSIFIER, WICK_F32);
    batch b = random_batch(model, 8, 2, 0);
    *(float *)b.arrays[0].data = INFINITY;
    int traps = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW;
    if (feenableexcept(traps) < 0) skip();
    wick_status status = wick_set_optimizer(model, NULL, wick_sgd(0.1, 0));
    if (!status) status = wick_step(model, b.arrays, 2);
    if (!status) status = wick_sync(model);
    assert_int_equal(fedisableexcept(traps), traps);
    FAILS(WICK_NOT_FINITE, "step 1", status);
    batch_free(b);
    wick_model_free(model);
}

/* Compared as bytes. */
typedef struct {
    void (*handlers[NSIG])(int);
    sigset_t blocked;
    locale_t locale;
    void *cuda_context;
    int descriptors, rounding, random;
    char folder[512];
} process_state;

static void note_state(process_state *s) {
    memset(s, 0, sizeof *s);
    for (int i = 1; i < NSIG; i++) {
        struct sigaction action;
        if (!sigaction(i, NULL, &action)) s->handlers[i] = action.sa_handler;
    }
    pthread_sigmask(SIG_SETMASK, NULL, &s->blocked);
    s->locale = uselocale((locale_t)0);
    if (on_gpu) ((int (*)(void **))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent"))(&s->cuda_context);
    s->descriptors = on_gpu ? 0 : count_entries("/proc/self/fd"); /* CUDA's driver keeps files open */
    s->rounding = fegetround();
    s->random = (int)random();
    srandom(1);
    assert_non_null(getcwd(s->folder, sizeof s->folder));
}

/* Counts the calls that gave the status that they should. */
static int succeed_and_fail(const batch *b, const wick_data *data) {
    static const char cut_off[] = "\x89HDF\r\n\x1a\n and no more of it";
    const wick_model_options options = {test_device, .threads = 2};
    wick_model *model = NULL, *other = NULL;
    wick_data *none;
    write_file(scratch_path("cut.h5"), cut_off, sizeof cut_off);
    int right = !wick_load_from_memory(&model, WIDE_CLASSIFIER, strlen(WIDE_CLASSIFIER), &options);
    right += !fit_steps(model, data, 2, 32);
    right += !wick_save_in_background(model, scratch_path("quiet.h5"));
    right += wick_save(model, scratch_path("absent/quiet.h5")) == WICK_FILE_ERROR;
    right += wick_step(model, b->arrays, 1) == WICK_BAD_ARGUMENT;
    right += wick_data_load(&none, scratch_path("cut.h5"), WICK_TRAIN_SPLIT) == WICK_BAD_FILE;
    right += wick_data_load(&none, scratch_path("quiet.h5"), WICK_TRAIN_SPLIT) == WICK_NO_SPLIT;
    right += wick_load_from_memory(&other, "{1.5", 4, &options) == WICK_BAD_FILE;
    right += !wick_load(&other, scratch_path("quiet.h5"), &options);
    wick_model_free(model), wick_model_free(other);
    return right;
}

TEST(nothing_is_printed_and_the_process_stays_as_it_was) {
    wick_model *shapes = model_of(WIDE_CLASSIFIER, WICK_F32);
    batch b = random_batch(shapes, 32, 2, 0);
    wick_data *data = data_of(&b);
    process_state before, after;
    fflush(NULL);
    int printed = open(scratch_path("printed"), O_RDWR | O_CREAT, 0600), usual[] = {dup(1), dup(2)};
    for (int i = 0; i < 2; i++) dup2(printed, i + 1);
    srandom(1);
    fesetround(FE_UPWARD);
    note_state(&before);
    int right = succeed_and_fail(&b, data);
    note_state(&after);
    fesetround(FE_TONEAREST);
    fflush(NULL);
    for (int i = 0; i < 2; i++) dup2(usual[i], i + 1), close(usual[i]);
    assert_int_equal(right, 9);
    assert_int_equal(lseek(printed, 0, SEEK_END), 0);
    assert_memory_equal(&before, &after, sizeof before);
    close(printed);
    wick_data_free(data);
    batch_free(b);
    wick_model_free(shapes);
}

static void *train_on_thread(void *argument) {
    job *j = argument;
    return fit_steps(j->model, j->data, 200, 32) || wick_step(j->model, NULL, 0) != WICK_BAD_ARGUMENT ? j : NULL;
}

TEST(models_train_side_by_side_on_threads) {
    enum { MODELS = 4 };
    job jobs[MODELS];
    pthread_t threads[MODELS];
    for (int i = 0; i < MODELS; i++) jobs[i].model = model_of(SMALL_CLASSIFIER, WICK_BF16);
    batch b = random_batch(jobs[0].model, 320, 2, 0);
    wick_data *data = data_of(&b);
    REFUSED("NULL", wick_sync(NULL));
    for (int i = 0; i < MODELS; i++) {
        jobs[i].data = data;
        assert_int_equal(pthread_create(&threads[i], NULL, train_on_thread, &jobs[i]), 0);
    }
    for (int i = 0; i < MODELS; i++) {
        void *failed;
        pthread_join(threads[i], &failed);
        assert_true(!failed && same_weights(jobs[0].model, jobs[i].model));
    }
    assert_non_null(strstr(wick_error(), "'model' is NULL")); /* the other threads' messages are their own */
    for (int i = 0; i < MODELS; i++) wick_model_free(jobs[i].model);
    wick_data_free(data);
    batch_free(b);
}

RUN_TESTS(T(the_cpu_works_after_a_fork_and_one_thread_starts_none),
          T(the_cpu_gives_the_same_bits_and_saves_under_a_thread_limit),
          T(images_and_sequences_give_the_same_bits_on_threads), T(the_cpu_works_or_says_so_under_a_memory_limit),
          T(nothing_is_printed_and_the_process_stays_as_it_was), T(a_thousand_models_leave_memory_flat),
          T(the_hosts_floating_point_traps_do_not_fire), T(models_train_side_by_side_on_threads))
