#include "model/gather.h"

#include "model/data.h"

#define WICK_REAL float
#include "kernels/formulas/random.h"

enum { TASK_GROUPS = 1024, TASK_BYTES = 128 << 10 };
/* A shuffled group misses every cache, so its first lines are asked for well ahead. */
enum { GROUPS_AHEAD = 16, BYTES_AHEAD = 256, LINE_BYTES = 64 };

typedef struct {
    const gathering *job;
    int64_t group, task_groups;
    int64_t first_group, end_group; /* the first and the last may be wanted only in part */
} gather_tasks;

/* What sample_place gives. Its repeats until a place lies inside the data set are made here for all groups together,
 * as a branch for each could not be predicted. A last, short group stays where it is. */
static void shuffle_places(const gathering *job, int count, uint32_t *places) {
    uint32_t groups = (uint32_t)(data_samples(job->data) / job->group);
    uint32_t domain = 2u << (31 - LEADING_ZEROS((groups - 1) | 63));
    random_bits keys = draw_bits(job->seed, 0, STREAM_SHUFFLE, (uint64_t)job->epoch);
    int outside[TASK_GROUPS], left = 0;
    for (int i = 0; i < count; i++)
        if (places[i] < groups) outside[left++] = i;
    while (left) {
        count = left;
        left = 0;
        for (int i = 0; i < count; i++) places[outside[i]] = shuffled_index(places[outside[i]], domain, keys);
        for (int i = 0; i < count; i++) {
            outside[left] = outside[i];
            left += places[outside[i]] >= groups;
        }
    }
}

static void copy_groups(const gather_tasks *tasks, int array, int64_t first_group, const uint32_t *places, int count) {
    const gathering *job = tasks->job;
    binding from = buffer_binding(&job->data->arrays.items[array], true);
    int64_t bytes = binding_sample_bytes(&from), group = tasks->group, early = smaller(group * bytes, BYTES_AHEAD);
    for (int i = -GROUPS_AHEAD; i < count; i++) {
        if (i + GROUPS_AHEAD < count) {
            const char *coming = from.data + places[i + GROUPS_AHEAD] * group * from.stride;
            for (int64_t at = 0; at < early; at += LINE_BYTES) __builtin_prefetch(coming + at);
            __builtin_prefetch(coming + early - 1);
        }
        if (i < 0) continue;
        int64_t start = (first_group + i) * group - job->first, begin = larger(start, 0),
                samples = smaller(start + group, job->count) - begin;
        const char *source = from.data + (places[i] * group + begin - start) * from.stride;
        char *to = (char *)job->to[array].data + begin * bytes;
        copy_rows(to, bytes, source, from.stride, samples, bytes);
    }
}

static void gather_task(const void *context, int64_t index) {
    const gather_tasks *tasks = context;
    int64_t first_group = tasks->first_group + index * tasks->task_groups;
    int count = (int)smaller(tasks->task_groups, tasks->end_group - first_group);
    uint32_t places[TASK_GROUPS];
    for (int i = 0; i < count; i++) places[i] = (uint32_t)(first_group + i);
    if (tasks->job->group) shuffle_places(tasks->job, count, places);
    for (int i = 0; i < tasks->job->data->arrays.count; i++) copy_groups(tasks, i, first_group, places, count);
}

void gather_samples(thread_pool *pool, const gathering *job) {
    int64_t bytes = data_sample_bytes(job->data), group = job->group ? job->group : divide_up(TASK_BYTES, bytes);
    gather_tasks tasks = {job, group, smaller(TASK_GROUPS, divide_up(TASK_BYTES, group * bytes)), job->first / group,
                          divide_up(job->first + job->count, group)};
    pool_run(pool, gather_task, &tasks, divide_up(tasks.end_group - tasks.first_group, tasks.task_groups),
             job->count * bytes);
}
