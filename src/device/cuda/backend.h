/* The CUDA back end. Everything declared here expects the device's context to be current. */
#pragma once

#include "device/cuda/driver.h"
#include "device/device.h"
#include "kernels/cuda/calls.h"

enum { RING_SEGMENTS = 4, SEGMENT_BYTES = 512 << 10, REPLAY_CACHE_SIZE = 16 };

/* Pinned host memory that copies and kernels read after the call has returned. */
typedef struct {
    char *memory;
    CUevent drained[RING_SEGMENTS];
    int segment;
    int64_t used;
} staging_ring;

typedef struct {
    const void *symbol;
    CUfunction function;
} loaded_kernel;

/* Several steps of a plan as a CUDA graph, with all its addresses frozen. */
typedef struct {
    const plan *plan; /* NULL: unused */
    int steps;
    run_context context;
    binding bindings[MAX_BINDINGS];
    CUgraphExec graph; /* NULL: the step has been seen only once */
    uint64_t last_used;
} replay;

typedef struct {
    device base;
    gpu gpu;
    CUstream stream;
    wick_allocator allocator;
    bool owns_stream, launches_early, replays;
    CUevent milestone; /* for other models' streams to wait on; NULL until one does */
    uint32_t *doorbell;
    staging_ring ring;
    char *staged; /* device memory for large host buffers */
    int64_t staged_bytes;
    LIST(loaded_kernel) kernels;
    replay replay_cache[REPLAY_CACHE_SIZE];
    uint64_t replay_uses;
    struct library_state *library;
    uint64_t *timeline;
} cuda_device;

/* memory.c */
wick_status gpu_allocate(cuda_device *d, int64_t bytes, char **memory);
void gpu_release(cuda_device *d, char *memory);
wick_status gpu_upload(cuda_device *d, char *to, const binding *from);
wick_status gpu_download(cuda_device *d, const binding *to, const char *from);
wick_status gpu_check_buffer(const cuda_device *d, const binding *buffer);
wick_status ring_open(cuda_device *d);
void ring_close(cuda_device *d);
/* Gives kernels a stand-in for each host buffer. Small ones stay in pinned memory unless `on_device` is set. */
wick_status stage_bindings(cuda_device *d, const run_context *run, bool on_device, binding *staged);
/* Waits for the outputs and copies them to the host's buffers, if there are any. */
wick_status unstage_bindings(cuda_device *d, const run_context *run, const binding *staged);

/* conveyor.c */
wick_status conveyor_open(cuda_device *d, int64_t slot_bytes, conveyor **c);
void conveyor_close(cuda_device *d, conveyor *c);
wick_status conveyor_claim(cuda_device *d, conveyor *c);
wick_status conveyor_send(cuda_device *d, conveyor *c, const parcel *parts, int count);

/* launch.c */
wick_status find_kernel(cuda_device *d, const void *symbol, CUfunction *function);
wick_status launch_kernel(cuda_device *d, kernel_call *call, bool early);
void prepare_call(const cuda_device *d, const plan *pl, const launch *l, const run_context *run, kernel_call *call);
/* Whether it is wick's own, or a callee's kernel. Such a launch can be replayed, and the next may start early. */
bool is_one_kernel(const plan *pl, const launch *l);
wick_status launch_one(cuda_device *d, const plan *pl, const launch *l, const run_context *run, bool early);
wick_status run_plan(cuda_device *d, const plan *pl, const run_context *context, int64_t steps);

/* stopwatch.c. One step, with a time for each launch. */
wick_status time_step(cuda_device *d, const plan *pl, const run_context *run);

/* replay.c. Runs as many of the steps as pay as graphs, and says how many that was. */
bool replays_single_steps(const cuda_device *d, const plan *pl);
wick_status replay_steps(cuda_device *d, const plan *pl, const run_context *run, int64_t steps, int64_t *done);
/* NULL: of all plans. */
void forget_replays(cuda_device *d, const plan *pl);

/* library.c */
bool library_is_present(void);
wick_status library_multiply(cuda_device *d, const plan *pl, const op *o, const run_context *run);
void library_close(cuda_device *d);

/* timeline.c. Where a launch of a replayed step writes its stamps; NULL unless the build has WICK_TIMELINE. */
uint64_t *timeline_for(cuda_device *d, const plan *pl, int steps_left, int launch_index);
void timeline_close(cuda_device *d);
