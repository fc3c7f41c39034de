/* For tuning: a build with WICK_TIMELINE notes when each block passes points in its kernel, for the last two steps of
 * a graph, and prints that when the model is freed. A profiler that runs kernels one at a time cannot show overlap. */
#include "device/cuda/backend.h"

#ifdef WICK_TIMELINE
#include <stdio.h>
#include <stdlib.h>

enum { MAX_LAUNCHES = 512, LAUNCH_STAMPS = TIMELINE_BLOCKS * TIMELINE_POINTS };
#define TIMELINE_BYTES ((int64_t)MAX_LAUNCHES * LAUNCH_STAMPS * (int64_t)sizeof(uint64_t))

uint64_t *timeline_for(cuda_device *d, const plan *pl, int steps_left, int launch_index) {
    if (!d->timeline && !gpu_allocate(d, TIMELINE_BYTES, (char **)&d->timeline))
        cuda.cuMemsetD8Async(device_address(d->timeline), 0, TIMELINE_BYTES, d->stream);
    int index = (1 - steps_left) * pl->launches.count + launch_index;
    return d->timeline && index >= 0 && index < MAX_LAUNCHES ? d->timeline + (int64_t)index * LAUNCH_STAMPS : NULL;
}

static void print_launch(int index, const uint64_t *stamps, uint64_t *origin) {
    for (int point = 0; point < TIMELINE_POINTS; point++) {
        uint64_t first = UINT64_MAX, last = 0;
        for (const uint64_t *at = stamps + point; at < stamps + LAUNCH_STAMPS; at += TIMELINE_POINTS) {
            if (*at && *at < first) first = *at;
            if (*at > last) last = *at;
        }
        if (!last) continue;
        if (!*origin) *origin = first;
        if (!point) fprintf(stderr, "\nlaunch %d:", index);
        fprintf(stderr, " [%d] %.2f-%.2f", point, (double)(int64_t)(first - *origin) / 1e3,
                (double)(int64_t)(last - *origin) / 1e3);
    }
}

void timeline_close(cuda_device *d) {
    uint64_t *stamps = d->timeline ? malloc(TIMELINE_BYTES) : NULL, origin = 0;
    binding copy = bytes_binding(stamps, TIMELINE_BYTES, true);
    if (stamps && !gpu_download(d, &copy, (char *)d->timeline)) {
        fprintf(stderr, "Microseconds from the first to the last block; [0] started, [1] waiting, [2] released");
        for (int i = 0; i < MAX_LAUNCHES; i++) print_launch(i, stamps + (int64_t)i * LAUNCH_STAMPS, &origin);
        fprintf(stderr, "\n");
    }
    free(stamps);
    gpu_release(d, (char *)d->timeline);
}
#else
uint64_t *timeline_for(cuda_device *d, const plan *pl, int steps_left, int launch_index) {
    (void)d, (void)pl, (void)steps_left, (void)launch_index;
    return NULL;
}

void timeline_close(cuda_device *d) { (void)d; }
#endif
