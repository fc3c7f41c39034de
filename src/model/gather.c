#include "model/gather.h"

#include "model/data.h"

#include <string.h>

#define WICK_REAL float
#include "kernels/formulas/random.h"

enum { TASK_SAMPLES = 1024, TASK_BYTES = 128 << 10 };
/* Shuffled samples miss every cache, so the first lines of each are asked for well ahead. */
enum { SAMPLES_AHEAD = 24, BYTES_AHEAD = 256, LINE_BYTES = 64 };

typedef struct {
    const gathering *job;
    int64_t task_samples;
} gather_tasks;

/* What sample_place gives. Its repeats until a place lies inside the data set are made here for all samples together,
 * as a branch for each could not be predicted. */
static void shuffle_places(const gathering *job, int64_t first, int count, uint32_t *places) {
    uint32_t samples = (uint32_t)data_samples(job->data), domain = 2u << (31 - LEADING_ZEROS((samples - 1) | 63));
    random_bits keys = draw_bits(job->seed, 0, STREAM_SHUFFLE, (uint64_t)job->epoch);
    int outside[TASK_SAMPLES];
    for (int i = 0; i < count; i++) {
        places[i] = (uint32_t)(first + i);
        outside[i] = i;
    }
    for (int left = 0; count; count = left, left = 0) {
        for (int i = 0; i < count; i++) places[outside[i]] = shuffled_index(places[outside[i]], domain, keys);
        for (int i = 0; i < count; i++) {
            outside[left] = outside[i];
            left += places[outside[i]] >= samples;
        }
    }
}

static void copy_places(const binding *from, const uint32_t *places, int count, char *to) {
    int64_t bytes = binding_sample_bytes(from), early = smaller(bytes, BYTES_AHEAD);
    for (int i = -SAMPLES_AHEAD; i < count; i++) {
        if (i + SAMPLES_AHEAD < count) {
            const char *coming = from->data + places[i + SAMPLES_AHEAD] * from->stride;
            for (int64_t at = 0; at < early; at += LINE_BYTES) __builtin_prefetch(coming + at, 0, 2);
            __builtin_prefetch(coming + early - 1, 0, 2);
        }
        if (i >= 0) memcpy(to + i * bytes, from->data + places[i] * from->stride, (size_t)bytes);
    }
}

static void gather_task(const void *context, int64_t index) {
    const gather_tasks *tasks = context;
    const gathering *job = tasks->job;
    int64_t done = index * tasks->task_samples, first = job->first + done;
    int count = (int)smaller(tasks->task_samples, job->count - done);
    uint32_t places[TASK_SAMPLES];
    if (job->shuffles) shuffle_places(job, first, count, places);
    for (int i = 0; i < job->data->arrays.count; i++) {
        binding from = buffer_binding(&job->data->arrays.items[i], true);
        int64_t bytes = binding_sample_bytes(&from);
        char *to = (char *)job->to[i].data + done * bytes;
        if (job->shuffles)
            copy_places(&from, places, count, to);
        else
            binding_gather(&from, first * bytes, count * bytes, to);
    }
}

void gather_samples(thread_pool *pool, const gathering *job) {
    int64_t bytes = data_sample_bytes(job->data);
    gather_tasks tasks = {job, smaller(TASK_SAMPLES, divide_up(TASK_BYTES, bytes))};
    pool_run(pool, gather_task, &tasks, divide_up(job->count, tasks.task_samples), job->count * bytes);
}
