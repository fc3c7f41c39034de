#include "device/thread_pool.h"

#include "device/float_mode.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Handing work over costs a microsecond or two. */
enum { WORTH_SHARING = 200000 };
/* A worker polls for about 100 microseconds, which spans the gap between two launches, and then sleeps. */
enum { POLLS = 4000, STACK_BYTES = 1 << 20 };

enum { CACHE_LINE = 64 };

/* A thread starts on the same share of the tasks every time, so it finds their data in its own cache. Then it helps the
 * others. */
typedef struct {
    /* Counts down. Whoever takes a task from here may read `end` and the pool's task until it has reported it done. */
    _Alignas(CACHE_LINE) _Atomic int64_t unclaimed;
    int64_t end;
    thread_pool *pool;
    pthread_t thread;
} member;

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
    _Alignas(CACHE_LINE) _Atomic int64_t done;
    member members[]; /* the caller, and then the workers */
};

static void relax(int polls) {
#ifdef __SSE2__
    _mm_pause();
#endif
    if (polls % 256 == 255) sched_yield();
}

static int64_t run_share(thread_pool *pool, member *owner) {
    int64_t count = 0;
    for (int64_t left = atomic_load(&owner->unclaimed); left > 0;) {
        if (!atomic_compare_exchange_weak(&owner->unclaimed, &left, left - 1)) continue;
        pool->task(pool->context, owner->end - left--);
        count++;
    }
    return count;
}

static bool run_tasks(thread_pool *pool, member *self) {
    int64_t count = run_share(pool, self);
    if (!count && self != pool->members) return false;
    for (int i = 1; i <= pool->started; i++)
        count += run_share(pool, &pool->members[(self - pool->members + i) % (pool->started + 1)]);
    atomic_fetch_add(&pool->done, count);
    return true;
}

static void *serve(void *argument) {
    member *self = argument;
    thread_pool *pool = self->pool;
    float_mode_enter();
    for (int polls = 0; !atomic_load(&pool->stopping); polls++) {
        if (run_tasks(pool, self))
            polls = 0;
        else
            relax(polls);
        if (polls < POLLS) continue;
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        if (!atomic_load(&self->unclaimed) && !atomic_load(&pool->stopping))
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
    for (member *next = pool->members + 1; pool->started < pool->wanted; next++, pool->started++) {
        next->pool = pool;
        if (pthread_create(&next->thread, &attributes, serve, next)) break;
    }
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
    size_t bytes = sizeof(thread_pool) + (size_t)threads * sizeof(member);
    thread_pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool->wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pool->wanted = threads - 1;
    return pool;
}

void pool_free(thread_pool *pool) {
    if (pool && has_workers(pool)) {
        atomic_store(&pool->stopping, true);
        wake_workers(pool);
        for (int i = 1; i <= pool->started; i++) pthread_join(pool->members[i].thread, NULL);
    }
    free(pool);
}

int pool_threads(const thread_pool *pool) { return pool->wanted + 1; }

int pool_thread(const thread_pool *pool) {
    int number = pool->started;
    while (number && !pthread_equal(pool->members[number].thread, pthread_self())) number--;
    return number;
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
    atomic_store(&pool->done, 0);
    for (int i = pool->started; i >= 0; i--) {
        pool->members[i].end = count * (i + 1) / (pool->started + 1);
        atomic_store(&pool->members[i].unclaimed, pool->members[i].end - count * i / (pool->started + 1));
    }
    if (atomic_load(&pool->sleepers) && has_workers(pool)) wake_workers(pool);
    run_tasks(pool, pool->members);
    for (int polls = 0; atomic_load(&pool->done) < count; polls = (polls + 1) % POLLS) relax(polls);
}
