#include "models.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* A stand-in for the disk, which the library calls in place of the C library's functions. */
static _Atomic int64_t room_on_disk = -1; /* bytes; negative: enough */
static atomic_bool flush_fails, flush_stalls;
static sem_t flush_reached, flush_released;

ssize_t write(int descriptor, const void *data, size_t size) {
    struct stat facts;
    if (room_on_disk < 0 || fstat(descriptor, &facts) || !S_ISREG(facts.st_mode))
        return syscall(SYS_write, descriptor, data, size);
    if (!room_on_disk) {
        errno = ENOSPC;
        return -1;
    }
    if ((int64_t)size > room_on_disk) size = (size_t)room_on_disk;
    room_on_disk -= (int64_t)size;
    return syscall(SYS_write, descriptor, data, size);
}

int fsync(int descriptor) {
    if (atomic_exchange(&flush_stalls, false)) {
        sem_post(&flush_reached);
        sem_wait(&flush_released);
    }
    if (!flush_fails) return (int)syscall(SYS_fsync, descriptor);
    errno = EDQUOT;
    return -1;
}

static bool same_files(const char *first, const char *second) {
    size_t sizes[2];
    char *a = read_file(first, &sizes[0]), *b = read_file(second, &sizes[1]);
    bool same = sizes[0] == sizes[1] && !memcmp(a, b, sizes[0]);
    free(a), free(b);
    return same;
}

static wick_model *loaded(const char *path, const char *device, wick_precision precision) {
    wick_model *model;
    OK(wick_load(&model, path, &(wick_model_options){device, precision}));
    return model;
}

TEST(a_resumed_run_has_the_bits_of_an_unbroken_one) {
    FOR_PRECISIONS (precision) {
        wick_model *models[2];
        for (int i = 0; i < 2; i++) {
            models[i] = model_with(SMALL_CLASSIFIER, (wick_model_options){.precision = precision, .seed = UINT64_MAX});
            OK(wick_add_optimizer(models[i], "top", wick_sgd(0.1, 0.9), (const char *[]){"head.weight"}, 1));
        }
        batch b = random_batch(models[0], 75, 2, 0);
        wick_data *data = data_of(&b);
        for (int i = 0; i < 2; i++) { /* with a gradient that waits for its update */
            OK(fit_steps(models[i], data, 7, 16));
            OK(wick_forward(models[i], WICK_TRAIN, b.arrays, 2, NULL, 0));
            OK(wick_backward(models[i], WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
        }
        OK(wick_save(models[1], scratch_path("resume.h5")));
        wick_model_free(models[1]);
        models[1] = loaded(scratch_path("resume.h5"), test_device, precision);
        for (int i = 0; i < 2; i++) OK(fit_steps(models[i], data, 13, 16));
        assert_true(same_weights(models[0], models[1]) && info_of(models[1]).steps == 20 &&
                    info_of(models[1]).epochs == 4);
        wick_data_free(data);
        batch_free(b);
        wick_model_free(models[0]), wick_model_free(models[1]);
    }
}

#define IMAGE_CLASSIFIER \
    JSON({"input" : [6, 5, 3], "layers" : [ {"type" : "conv2d", "filters" : 4, "kernel" : 3}, {"type" : "batchnorm"},  \
          {"type" : "relu"}, {"type" : "flatten"}, {"type" : "dropout"}, {"type" : "dense", "units" : 2} ],           \
          "loss" : "cross_entropy", "train" : {"optimizer" : "adam"}})

static int lower_rate(const wick_progress *progress, void *model) {
    return progress->step % 3 == 0 && wick_set_lr(model, NULL, 0.01 / (double)progress->step) != WICK_OK;
}

/* On the same 50 samples in every process. */
static void train_until(wick_model *model, int64_t step, int64_t samples) {
    seed_random(1);
    batch b = random_batch(model, 50, 2, 8);
    wick_data *data = data_of(&b);
    OK(wick_fit(model, data,
                &(wick_fit_options){.steps = step,
                                    .batch = samples,
                                    .resume = true,
                                    .on_progress = lower_rate,
                                    .user = model,
                                    .report_every = 3}));
    wick_data_free(data);
    batch_free(b);
}

static const char resume_word[] = "--resume";

/* What this program does when it is started again: test_checkpoints DEVICE --resume PATH PRECISION.
 * It ends with the save under way and the model not freed. */
static int resume_and_exit(char **argv) {
    static wick_model *model;
    model = loaded(argv[3], argv[1], (wick_precision)(*argv[4] - '0'));
    train_until(model, 20, 6);
    return wick_save_in_background(model, argv[3]);
}

TEST(a_new_process_resumes_with_the_same_bits_and_its_exit_waits_for_the_save) {
    FOR_PRECISIONS (precision) {
        wick_model *whole = model_of(IMAGE_CLASSIFIER, precision), *part = model_of(IMAGE_CLASSIFIER, precision);
        const char *path = scratch_path("part.h5");
        train_until(whole, 20, 6);
        OK(wick_save(whole, scratch_path("whole.h5")));
        train_until(part, 7, 6);
        OK(wick_save(part, path));
        pid_t child;
        int outcome;
        const char *words[] = {"resume", test_device, resume_word, path, (char[]){(char)('0' + precision), 0}, NULL};
        assert_int_equal(posix_spawn(&child, "/proc/self/exe", NULL, NULL, (char **)words, environ), 0);
        assert_true(waitpid(child, &outcome, 0) == child && outcome == 0);
        assert_true(same_files(path, scratch_path("whole.h5")));
        wick_model_free(whole), wick_model_free(part);
    }
}

TEST(the_bundled_models_resume_with_the_same_bits) {
    if (on_emulator) skip();
    const char *const paths[] = {"../models/mnist-mlp.json", "../models/mnist-cnn.json", "../models/resnet20.json",
                                 "../models/gpt-tiny.json", "../models/gpt-baby.json"};
    for (int i = 0; i < COUNT_OF(paths); i++) {
        wick_model *whole = loaded(paths[i], test_device, WICK_BF16);
        OK(wick_save_in_background(whole, scratch_path("bundled.h5"))); /* leaves memory for the next to use */
        train_until(whole, 3, 2);
        OK(wick_save_in_background(whole, scratch_path("bundled.h5")));
        train_until(whole, 5, 2);
        OK(wick_wait_for_save(whole));
        wick_model *resumed = loaded(scratch_path("bundled.h5"), test_device, WICK_BF16);
        assert_int_equal(info_of(resumed).steps, 3);
        train_until(resumed, 5, 2);
        assert_true(same_weights(whole, resumed));
        wick_model_free(whole), wick_model_free(resumed);
    }
}

TEST(a_file_of_weights_only_predicts_alike_and_starts_training_anew) {
    wick_model *model = model_of(WIDE_CLASSIFIER, WICK_F32), *fresh = model_of(WIDE_CLASSIFIER, WICK_F32);
    size_t sizes[2];
    train_until(model, 3, 8);
    OK(wick_save(model, scratch_path("all.h5")));
    OK(wick_save_weights(model, scratch_path("weights.h5")));
    free(read_file(scratch_path("all.h5"), &sizes[0]));
    free(read_file(scratch_path("weights.h5"), &sizes[1]));
    assert_true(sizes[1] < sizes[0] * 35 / 100);
    wick_model *deployed = loaded(scratch_path("weights.h5"), test_device, WICK_F32);
    assert_true(same_weights(model, deployed) && info_of(deployed).steps == 0);
    OK(wick_load_weights(fresh, scratch_path("all.h5"), NULL));
    train_until(deployed, 3, 8);
    train_until(fresh, 3, 8);
    assert_true(same_weights(deployed, fresh) && !same_weights(deployed, model));
    wick_model_free(model), wick_model_free(fresh), wick_model_free(deployed);
}

/* From read-only pages, with one that cannot be read right after the last byte. */
static wick_status load_from_pages(wick_model **model, const char *contents, size_t size) {
    size_t page = (size_t)getpagesize(), room = (size / page + 1) * page;
    char *pages = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(pages != MAP_FAILED);
    memcpy(pages + room - size, contents, size);
    assert_false(mprotect(pages, room, PROT_READ) || mprotect(pages + room, page, PROT_NONE));
    wick_status status = wick_load_from_memory(model, pages + room - size, size, &(wick_model_options){test_device});
    munmap(pages, room + page);
    return status;
}

TEST(a_checkpoint_or_a_description_loads_from_memory) {
    wick_model *model = model_of(IMAGE_CLASSIFIER, WICK_F32), *again;
    OK(load_from_pages(&again, IMAGE_CLASSIFIER, strlen(IMAGE_CLASSIFIER)));
    assert_true(same_weights(model, again));
    wick_model_free(again);
    train_until(model, 3, 8);
    OK(wick_save(model, scratch_path("memory.h5")));
    size_t size;
    char *contents = read_file(scratch_path("memory.h5"), &size);
    OK(load_from_pages(&again, contents, size));
    OK(wick_save(again, scratch_path("again.h5")));
    assert_true(same_files(scratch_path("memory.h5"), scratch_path("again.h5")));
    wick_model_free(again);
    for (size_t cut = 0; cut < 600; cut++) FAILS(WICK_BAD_FILE, "", load_from_pages(&again, contents, cut));
    REFUSED("'data' is NULL", wick_load_from_memory(&again, NULL, size, NULL));
    free(contents);
    wick_model_free(model);
}

static wick_status load_within(rlim_t bytes, const char *path) {
    struct rlimit usual;
    wick_model *model;
    getrlimit(RLIMIT_RSS, &usual);
    setrlimit(RLIMIT_RSS, &(struct rlimit){2 * bytes, usual.rlim_max});
    wick_status status = wick_load(&model, path, &(wick_model_options){test_device});
    setrlimit(RLIMIT_RSS, &usual);
    wick_model_free(model);
    return status;
}

TEST(a_file_cannot_ask_for_more_than_half_of_the_memory) {
    static const char huge[] =
        JSON({"input" : [40000], "layers" : [ {"type" : "repeat", "times" : 30000,
                                     "layers" : [ {"type" : "dense", "units" : 40000} ]} ]});
    wick_model *model;
    FAILS(WICK_OUT_OF_MEMORY, "a file may ask for half", load_from_pages(&model, huge, strlen(huge)));
    model = model_of(WIDE_CLASSIFIER, WICK_F32); /* 210 KB of weights */
    OK(wick_save(model, scratch_path("all.h5")));
    OK(wick_save_weights(model, scratch_path("weights.h5")));
    OK(load_within(500000, scratch_path("weights.h5")));
    FAILS(WICK_OUT_OF_MEMORY, "a file may ask for half", load_within(500000, scratch_path("all.h5")));
    FAILS(WICK_OUT_OF_MEMORY, "is larger than half", load_within(100000, scratch_path("weights.h5")));
    FAILS(WICK_OUT_OF_MEMORY, "bytes of JSON", load_within(50000, "../models/mnist-mlp.json"));
    wick_model_free(model);
}

TEST(a_checkpoint_moves_between_devices_and_precisions) {
    wick_model *model = model_of(WIDE_CLASSIFIER, WICK_BF16);
    batch b = random_batch(model, 8, 2, 0);
    OK(wick_step(model, b.arrays, 2));
    OK(wick_save(model, scratch_path("moved.h5")));
    wick_model *wide = loaded(scratch_path("moved.h5"), "cpu", WICK_F64);
    assert_true(same_weights(model, wide));
    OK(wick_save(wide, scratch_path("moved.h5")));
    wick_model *back = loaded(scratch_path("moved.h5"), test_device, WICK_BF16);
    OK(wick_step(model, b.arrays, 2));
    OK(wick_step(back, b.arrays, 2));
    assert_true(same_weights(model, back));
    batch_free(b);
    wick_model_free(model), wick_model_free(wide), wick_model_free(back);
}

TEST(four_hundred_long_names_are_kept) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_input(g, "x", WICK_SHAPE(2));
    char name[256];
    for (int i = 0; i < 400; i++) {
        snprintf(name, sizeof name, "\"é\\ %0195d", i);
        x = wick_dense(g, x, 2, &(wick_dense_options){name});
    }
    wick_model *model;
    OK(wick_model_new(&model, g, &(wick_model_options){test_device}));
    OK(wick_save(model, scratch_path("long.h5")));
    wick_model *again = loaded(scratch_path("long.h5"), test_device, WICK_F32);
    assert_true(same_weights(model, again));
    assert_string_equal(item_of(again, WICK_OUTPUT, 0).name, name);
    wick_graph_free(g);
    wick_model_free(model), wick_model_free(again);
}

TEST(a_damaged_or_foreign_file_is_refused) {
    wick_model *model = model_of(SMALL_CLASSIFIER, WICK_F32), *none;
    const char *path = scratch_path("damaged.h5");
    const wick_model_options options = {test_device};
    size_t size;
    OK(wick_save(model, path));
    char *whole = read_file(path, &size);
    for (int i = 0; i < 300; i++) {
        size_t place = i < 100 ? (size_t)i : (size_t)random_below((int64_t)size);
        write_file(path, whole, place);
        FAILS(WICK_BAD_FILE, place > 30 ? "cut off" : "", wick_load(&none, path, &options));
        whole[place] = (char)(whole[place] ^ 1 << i % 8);
        write_file(path, whole, size);
        FAILS(WICK_BAD_FILE, place > 100 ? "checksum" : "", wick_load(&none, path, &options));
        whole[place] = (char)(whole[place] ^ 1 << i % 8);
    }
    write_file(path, whole + 512, size - 512);
    FAILS(WICK_BAD_FILE, "an HDF5 file, but no wick checkpoint", wick_load(&none, path, &options));
    *strpbrk(whole, "0123456789") = '9';
    write_file(path, whole, size);
    FAILS(WICK_BAD_FILE, "has format 9", wick_load(&none, path, &options));
    FAILS(WICK_FILE_ERROR, "No such file", wick_load(&none, scratch_path("absent.h5"), &options));
    FAILS(WICK_FILE_ERROR, "directory", wick_load(&none, scratch_path(""), &options));
    FAILS(WICK_FILE_ERROR, "absent/x.h5: No such file", wick_save(model, scratch_path("absent/x.h5")));
    free(whole);
    wick_model_free(model);
}

static int count_temporary_files(void) {
    DIR *folder = opendir(scratch_path(""));
    int count = 0;
    for (struct dirent *entry; (entry = readdir(folder));) count += strstr(entry->d_name, ".tmp") != NULL;
    closedir(folder);
    return count;
}

TEST(a_failed_save_leaves_the_old_file) {
    wick_model *small = model_of(SMALL_CLASSIFIER, WICK_F32), *large = model_of(WIDE_CLASSIFIER, WICK_F32);
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    OK(wick_save(small, scratch_path("kept.h5")));
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){50000, usual.rlim_max});
    wick_status status = wick_save(large, scratch_path("kept.h5"));
    setrlimit(RLIMIT_FSIZE, &usual);
    FAILS(WICK_FILE_ERROR, "File too large", status);
    room_on_disk = 50000;
    status = wick_save(large, scratch_path("kept.h5"));
    room_on_disk = -1;
    FAILS(WICK_FILE_ERROR, "kept.h5: No space left", status);
    flush_fails = true;
    OK(wick_save_in_background(large, scratch_path("kept.h5")));
    status = wick_wait_for_save(large);
    flush_fails = false;
    FAILS(WICK_FILE_ERROR, "kept.h5: Disk quota exceeded", status);
    wick_model *old = loaded(scratch_path("kept.h5"), test_device, WICK_F32);
    assert_true(same_weights(old, small) && !count_temporary_files());
    wick_model_free(small), wick_model_free(large), wick_model_free(old);
}

TEST(training_goes_on_while_the_disk_stalls) {
    wick_model *model = model_of(IMAGE_CLASSIFIER, WICK_BF16);
    train_until(model, 4, 8);
    OK(wick_save(model, scratch_path("at once.h5")));
    assert_false(sem_init(&flush_reached, 0, 0) || sem_init(&flush_released, 0, 0));
    flush_stalls = true;
    OK(wick_save_in_background(model, scratch_path("later.h5")));
    sem_wait(&flush_reached);
    train_until(model, 9, 8);
    assert_int_not_equal(access(scratch_path("later.h5"), F_OK), 0);
    sem_post(&flush_released);
    wick_model_free(model);
    assert_true(same_files(scratch_path("at once.h5"), scratch_path("later.h5")));
}

TEST(saves_land_in_order_and_in_the_folder_of_the_call) {
    wick_model *model = model_of(WIDE_CLASSIFIER, WICK_F32);
    char *usual = getcwd(NULL, 0);
    for (int round = 0; round < 10; round++) {
        assert_int_equal(chdir(scratch_path("")), 0);
        OK(wick_save_in_background(model, "ordered.h5"));
        assert_int_equal(chdir(usual), 0);
        OK(wick_set_lr(model, NULL, round));
        OK((round % 2 ? wick_save : wick_save_in_background)(model, scratch_path("ordered.h5")));
        OK(wick_wait_for_save(model));
        wick_model *found = loaded(scratch_path("ordered.h5"), "cpu", WICK_F32);
        wick_optimizer settings;
        OK(wick_get_optimizer(found, NULL, &settings));
        assert_true(settings.lr == round && access("ordered.h5", F_OK));
        wick_model_free(found);
    }
    free(usual);
    wick_model_free(model);
}

TEST(a_failure_in_the_background_is_reported_once_and_costs_no_later_save) {
    wick_model *model = model_of(SMALL_CLASSIFIER, WICK_F32);
    wick_status (*const saves[])(wick_model *, const char *) = {wick_save, wick_save_weights, wick_save_in_background};
    OK(wick_wait_for_save(model));
    for (int i = 0; i < COUNT_OF(saves); i++) {
        OK(wick_save_in_background(model, scratch_path("absent/x.h5")));
        FAILS(WICK_FILE_ERROR, "saved, but before that: a save in the background failed: cannot write",
              saves[i](model, scratch_path("next.h5")));
        OK(wick_wait_for_save(model));
        assert_int_equal(remove(scratch_path("next.h5")), 0);
    }
    wick_model_free(model);
}

TEST(a_child_of_a_fork_during_a_save_can_save) {
    if (on_gpu || SANITIZED) skip(); /* neither CUDA nor the sanitizer's allocator survives it */
    wick_model *model = model_of(WIDE_CLASSIFIER, WICK_F32);
    for (int round = 0; round < 30; round++) {
        const char *path = scratch_path("child.h5");
        OK(wick_save_in_background(model, scratch_path("parent.h5")));
        usleep((unsigned)random_below(1000));
        fflush(stdout);
        pid_t child = fork();
        if (!child) {
            alarm(60);
            exit(wick_save_in_background(model, path));
        }
        int outcome;
        assert_true(waitpid(child, &outcome, 0) == child && outcome == 0);
        OK(wick_wait_for_save(model));
        assert_true(same_files(path, scratch_path("parent.h5")) && !remove(path));
    }
    wick_model_free(model);
}

TEST(a_kill_during_a_save_leaves_the_old_or_the_new) {
    if (on_gpu) skip(); /* CUDA does not survive a fork */
    const char *path = scratch_path("killed.h5");
    wick_model *models[] = {model_of(SMALL_CLASSIFIER, WICK_F32), model_of(WIDE_CLASSIFIER, WICK_F32)};
    OK(wick_save(models[0], path));
    for (int round = 0; round < 200; round++) {
        pid_t child = fork();
        if (!child)
            for (int i = 0;; i++) {
                wick_model *next = models[i % 2];
                if (round % 2 ? wick_save(next, path) : wick_save_in_background(next, path) || wick_wait_for_save(next))
                    _exit(1);
            }
        usleep((unsigned)random_below(8000));
        int outcome;
        kill(child, SIGKILL);
        assert_true(waitpid(child, &outcome, 0) == child && WIFSIGNALED(outcome));
        wick_model *found = loaded(path, "cpu", WICK_F32);
        assert_true(same_weights(found, models[0]) || same_weights(found, models[1]));
        wick_model_free(found);
    }
    wick_model_free(models[0]), wick_model_free(models[1]);
}

typedef struct {
    wick_model *model, *again;
    const char *path;
    wick_status status;
} saver;

static void *save_and_load(void *argument) {
    saver *s = argument;
    for (int round = 0; round < 20 && !s->status; round++) {
        wick_model_free(s->again);
        s->again = NULL;
        s->status = wick_save(s->model, s->path);
        if (!s->status) s->status = wick_load(&s->again, s->path, &(wick_model_options){test_device});
    }
    return NULL;
}

TEST(two_threads_save_and_load_their_own_files) {
    saver savers[] = {{model_of(SMALL_CLASSIFIER, WICK_F32), .path = scratch_path("a.h5")},
                      {model_of(ONE_WEIGHT, WICK_F32), .path = scratch_path("b.h5")}};
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) assert_int_equal(pthread_create(&threads[i], NULL, save_and_load, &savers[i]), 0);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < 2; i++) {
        OK(savers[i].status);
        assert_true(same_weights(savers[i].model, savers[i].again));
        wick_model_free(savers[i].model), wick_model_free(savers[i].again);
    }
}

int main(int argc, char **argv) {
    if (argc == 5 && !strcmp(argv[2], resume_word)) return resume_and_exit(argv);
    const struct CMUnitTest tests[] = {T(a_resumed_run_has_the_bits_of_an_unbroken_one),
                                       T(a_new_process_resumes_with_the_same_bits_and_its_exit_waits_for_the_save),
                                       T(the_bundled_models_resume_with_the_same_bits),
                                       T(a_file_of_weights_only_predicts_alike_and_starts_training_anew),
                                       T(a_checkpoint_or_a_description_loads_from_memory),
                                       T(a_file_cannot_ask_for_more_than_half_of_the_memory),
                                       T(a_checkpoint_moves_between_devices_and_precisions),
                                       T(four_hundred_long_names_are_kept),
                                       T(a_damaged_or_foreign_file_is_refused),
                                       T(a_failed_save_leaves_the_old_file),
                                       T(training_goes_on_while_the_disk_stalls),
                                       T(saves_land_in_order_and_in_the_folder_of_the_call),
                                       T(a_failure_in_the_background_is_reported_once_and_costs_no_later_save),
                                       T(a_child_of_a_fork_during_a_save_can_save),
                                       T(a_kill_during_a_save_leaves_the_old_or_the_new),
                                       T(two_threads_save_and_load_their_own_files)};
    choose_device(argc, argv);
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
