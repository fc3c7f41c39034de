/* Saving a checkpoint, at once or on a thread. A model's saves reach the disk in the order of the calls. */
#include "io/checkpoint_snapshot.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    wick_status status;
    char message[MESSAGE_BYTES];
} outcome;

/* The state behind model->saving. Until it is joined, the thread owns the snapshot and `latest`. */
typedef struct {
    pid_t process; /* that started the thread; 0: there is none */
    pthread_t thread;
    snapshot snapshot;
    char *path;
    outcome latest, unreported;
} saver;

/* At exit, HDF5 is torn down under any thread that is in it, so the saves of this process have to end first. */
static atomic_int unfinished;

static void wait_for_unfinished(void) {
    while (unfinished) nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

static void forget_unfinished(void) { unfinished = 0; }

static void watch_for_exit(void) {
    h5_start();
    pthread_atfork(NULL, NULL, forget_unfinished);
    atexit(wait_for_unfinished);
}

static void *write_snapshot(void *argument) {
    saver *s = argument;
    s->latest.status = snapshot_write(&s->snapshot, s->path);
    snprintf(s->latest.message, sizeof s->latest.message, "%s", wick_error());
    unfinished--;
    return NULL;
}

/* The thread blocks every signal, so that the host's handlers run on the host's threads. */
static bool start_thread(saver *s) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_exit);
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    unfinished++;
    s->process = pthread_create(&s->thread, NULL, write_snapshot, s) ? 0 : getpid();
    if (!s->process) unfinished--;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return s->process != 0;
}

/* After a fork, the save is the parent's business. */
static void finish(saver *s) {
    if (!s) return;
    if (s->process == getpid()) {
        pthread_join(s->thread, NULL);
        if (s->latest.status) s->unreported = s->latest;
    }
    s->process = 0;
    free(s->path);
    s->path = NULL;
}

static void close_saver(void *state) {
    saver *s = state;
    finish(s);
    snapshot_free(&s->snapshot);
    free(s);
}

static wick_status take_failure(saver *s) {
    wick_status status = s ? s->unreported.status : WICK_OK;
    if (!status) return WICK_OK;
    s->unreported.status = WICK_OK;
    return FAIL(status, "a save in the background failed: %s", s->unreported.message);
}

static wick_status end_save(wick_model *model, const char *path, const char *result) {
    wick_status earlier = take_failure(model->saving.state);
    return report_earlier(earlier ? earlier : wick_sync(model), path, result);
}

static wick_status save_now(wick_model *model, const char *path, bool with_training) {
    REQUIRE(model);
    REQUIRE(path);
    finish(model->saving.state);
    snapshot s = {0};
    wick_status status = snapshot_take(model, with_training, &s);
    if (!status) status = snapshot_write(&s, path);
    snapshot_free(&s);
    return status ? status : end_save(model, path, "saved");
}

wick_status wick_save(wick_model *model, const char *path) { return save_now(model, path, true); }

wick_status wick_save_weights(wick_model *model, const char *path) { return save_now(model, path, false); }

/* The host may change its folder before the thread gets to the file. */
static wick_status absolute_path(const char *path, char **whole) {
    char *folder = *path == '/' ? strdup("") : getcwd(NULL, 0);
    if (!folder) return fail_errno("cannot write %s", path);
    if (asprintf(whole, "%s%s%s", folder, *path == '/' ? "" : "/", path) < 0) *whole = NULL;
    free(folder);
    return *whole ? WICK_OK : NO_MEMORY();
}

wick_status wick_save_in_background(wick_model *model, const char *path) {
    REQUIRE(model);
    REQUIRE(path);
    saver *s = model->saving.state ? model->saving.state : calloc(1, sizeof *s);
    if (!s) return NO_MEMORY();
    model->saving = (struct attachment){s, close_saver};
    finish(s);
    s->snapshot.is_reused = true;
    TRY(absolute_path(path, &s->path));
    TRY(snapshot_take(model, true, &s->snapshot));
    if (!start_thread(s)) TRY(snapshot_write(&s->snapshot, path));
    return end_save(model, path, "being saved");
}

wick_status wick_wait_for_save(wick_model *model) {
    REQUIRE(model);
    finish(model->saving.state);
    return take_failure(model->saving.state);
}
