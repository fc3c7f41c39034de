/* The CUDA back end. Everything declared here expects the device's context to be current. */
#pragma once

#include "device/cuda/driver.h"
#include "device/device.h"
#include "kernels/cuda/calls.h"

enum { RING_SEGMENTS = 4, SEGMENT_BYTES = 512 << 10, REPLAY_CACHE_SIZE = 32 };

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
    CUgraphExec graph; /* NULL: these steps have not come often enough yet */
    int sightings;
    bool reads_clock, rings;
    run_clock advance; /* from the state's replay_clock to its first step's, where it leaves that clock */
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
    uint32_t *end_bell;   /* in host memory too; a graph whose outputs are there sets it at its end */
    bool awaits_end_bell; /* such a graph is the latest work */
    staging_ring ring;
    char *staged; /* device memory for large host buffers */
    int64_t staged_bytes;
    LIST(loaded_kernel) kernels;
    replay replay_cache[REPLAY_CACHE_SIZE];
    uint64_t replay_uses;
    run_clock replay_clock; /* what the state's will be after the queued work */
    run_clock latest_clock; /* of the latest run that read it, and that was or might have been replayed */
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
/* Waits for the stream. The ring then starts again, so that calls which wait have the same addresses each time. */
wick_status gpu_wait(cuda_device *d);
bool has_host_output(const run_context *run);
/* Gives kernels a stand-in for each host buffer. Small ones stay in pinned memory, unless they are inputs and
 * `uploads` is set. */
wick_status stage_bindings(cuda_device *d, const run_context *run, bool uploads, binding *staged);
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
wick_status replay_steps(cuda_device *d, const plan *pl, const run_context *run, int64_t steps, int64_t *done);
/* Whether a graph of one step gains more than a copy of its host buffers costs. */
bool is_worth_an_upload(const cuda_device *d, const plan *pl);
/* NULL: of all plans. */
void forget_replays(cuda_device *d, const plan *pl);

/* library.c */
bool library_is_present(void);
wick_status library_multiply(cuda_device *d, const plan *pl, const op *o, const run_context *run);
void library_close(cuda_device *d);

/* timeline.c. Where a launch of a replayed step writes its stamps; NULL unless the build has WICK_TIMELINE. */
uint64_t *timeline_for(cuda_device *d, const plan *pl, int steps_left, int launch_index);
void timeline_close(cuda_device *d);
