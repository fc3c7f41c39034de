#include "models.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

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
    wick_model *old = loaded(scratch_path("kept.h5"), test_device, WICK_F32);
    assert_true(same_weights(old, small) && !count_temporary_files());
    wick_model_free(small), wick_model_free(large), wick_model_free(old);
}

TEST(a_kill_during_a_save_leaves_the_old_or_the_new) {
    if (on_gpu) skip(); /* CUDA does not survive a fork */
    const char *path = scratch_path("killed.h5");
    wick_model *models[] = {model_of(SMALL_CLASSIFIER, WICK_F32), model_of(WIDE_CLASSIFIER, WICK_F32)};
    OK(wick_save(models[0], path));
    for (int round = 0; round < 200; round++) {
        pid_t child = fork();
        if (!child)
            for (int i = 0;; i++)
                if (wick_save(models[i % 2], path)) _exit(1);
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

RUN_TESTS(T(a_resumed_run_has_the_bits_of_an_unbroken_one), T(a_checkpoint_moves_between_devices_and_precisions),
          T(four_hundred_long_names_are_kept), T(a_damaged_or_foreign_file_is_refused),
          T(a_failed_save_leaves_the_old_file), T(a_kill_during_a_save_leaves_the_old_or_the_new),
          T(two_threads_save_and_load_their_own_files))
