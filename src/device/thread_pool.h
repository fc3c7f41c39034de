/* A model's own threads. They start on first need; if the system refuses, or after a fork, fewer do the same work. */
#pragma once

#include <stdint.h>

typedef struct thread_pool thread_pool;
typedef void (*pool_task)(const void *context, int64_t index);

/* `threads` counts the caller. NULL without memory. */
thread_pool *pool_new(int threads);
void pool_free(thread_pool *pool);

/* How many were asked for. */
int pool_threads(const thread_pool *pool);
/* The calling thread's number among them; 0 unless it is a worker. */
int pool_thread(const thread_pool *pool);

/* Runs task(context, 0) to task(context, count - 1) and waits. `cost` is roughly the multiplications in all. */
void pool_run(thread_pool *pool, pool_task task, const void *context, int64_t count, int64_t cost);
