#include "device/thread_pool.h"

#include "device/float_mode.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

/* Handing work over costs a microsecond or two. */
enum { WORTH_SHARING = 200000 };
/* A worker polls for about 100 microseconds, which spans the gap between two launches, and then sleeps. */
enum { POLLS = 4000, STACK_BYTES = 1 << 20 };

struct thread_pool {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    pid_t process; /* that started the workers */
    int wanted, started;
    bool has_tried;
    atomic_bool stopping;
    atomic_int sleepers;
    pool_task task;
    const void *context;
    int64_t count;
    /* Counts down. Whoever takes a task from here may read the three fields above until it has reported it done. */
    _Atomic int64_t unclaimed;
    _Atomic int64_t done;
    pthread_t workers[];
};

static void relax(int polls) {
#ifdef __SSE2__
    _mm_pause();
#endif
    if (polls % 256 == 255) sched_yield();
}

static bool run_one_task(thread_pool *pool) {
    int64_t left = atomic_load(&pool->unclaimed);
    while (left > 0 && !atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) {
    }
    if (left <= 0) return false;
    pool->task(pool->context, pool->count - left);
    atomic_fetch_add(&pool->done, 1);
    return true;
}

static void *serve(void *argument) {
    thread_pool *pool = argument;
    float_mode_enter();
    for (int polls = 0; !atomic_load(&pool->stopping); polls++) {
        if (run_one_task(pool))
            polls = 0;
        else
            relax(polls);
        if (polls < POLLS) continue;
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        if (!atomic_load(&pool->unclaimed) && !atomic_load(&pool->stopping))
            pthread_cond_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->lock);
        polls = 0;
    }
    return NULL;
}

/* Workers block every signal, so that the host's handlers run on the host's threads. */
static void start_workers(thread_pool *pool) {
    pthread_attr_t attributes;
    sigset_t all, previous;
    pool->has_tried = true;
    pool->process = getpid();
    if (pthread_attr_init(&attributes)) return;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    while (pool->started < pool->wanted && !pthread_create(&pool->workers[pool->started], &attributes, serve, pool))
        pool->started++;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
}

static bool has_workers(const thread_pool *pool) { return pool->started && pool->process == getpid(); }

static void wake_workers(thread_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

thread_pool *pool_new(int threads) {
    thread_pool *pool = calloc(1, sizeof *pool + (size_t)threads * sizeof *pool->workers);
    if (!pool) return NULL;
    pool->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool->wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pool->wanted = threads - 1;
    return pool;
}

void pool_free(thread_pool *pool) {
    if (pool && has_workers(pool)) {
        atomic_store(&pool->stopping, true);
        wake_workers(pool);
        for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i], NULL);
    }
    free(pool);
}

void pool_run(thread_pool *pool, pool_task task, const void *context, int64_t count, int64_t cost) {
    bool shares = count > 1 && cost >= WORTH_SHARING && pool->wanted;
    if (shares && !pool->has_tried) start_workers(pool);
    if (!shares || !pool->started) {
        for (int64_t index = 0; index < count; index++) task(context, index);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->done, 0);
    atomic_store(&pool->unclaimed, count);
    if (atomic_load(&pool->sleepers) && has_workers(pool)) wake_workers(pool);
    while (run_one_task(pool)) {
    }
    for (int polls = 0; atomic_load(&pool->done) < count; polls = (polls + 1) % POLLS) relax(polls);
}
