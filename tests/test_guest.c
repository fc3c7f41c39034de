/* wick inside a host program that has limits, threads and settings of its own. */
#include "models.h"

#include <dirent.h>
#include <fenv.h>
#include <malloc.h>
#include <pthread.h>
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

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = -2;
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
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

RUN_TESTS(T(the_cpu_works_after_a_fork_and_one_thread_starts_none), T(the_cpu_works_or_says_so_under_a_memory_limit),
          T(a_thousand_models_leave_memory_flat), T(the_hosts_floating_point_traps_do_not_fire),
          T(models_train_side_by_side_on_threads))
