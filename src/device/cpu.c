/* The CPU back end. Every call does its work before it returns. */
#include "device/device.h"
#include "device/float_mode.h"
#include "kernels/cpu/kernels.h"

#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { DEFAULT_THREAD_LIMIT = 16, GEMM_KERNEL_LIMIT = 2048, HUGE_PAGE = 2 << 20 };

typedef struct {
    device base;
    thread_pool *pool;
    gemm_cache gemms;
    char *scratch;
    void (*run_launch)(const cpu_launch *work);
} cpu_device;

static void cpu_close(device *d) {
    cpu_device *cpu = (cpu_device *)d;
    pool_free(cpu->pool);
    gemm_trim(&cpu->gemms, 0);
    free(cpu->scratch);
    free(cpu);
}

/* A product goes down columns, with a new small page in every row. */
static wick_status cpu_allocate(device *d, int64_t bytes, char **memory) {
    (void)d;
    int64_t alignment = bytes < HUGE_PAGE ? ARENA_ALIGNMENT : HUGE_PAGE;
    *memory = aligned_alloc((size_t)alignment, (size_t)round_up(bytes, alignment));
    if (*memory && bytes >= HUGE_PAGE) madvise(*memory, (size_t)(bytes - bytes % HUGE_PAGE), MADV_HUGEPAGE);
    return *memory ? WICK_OK : FAIL(WICK_OUT_OF_MEMORY, "out of host memory, asking for %" PRId64 " bytes", bytes);
}

static void cpu_release(device *d, char *memory) {
    (void)d;
    free(memory);
}

static wick_status cpu_fill(device *d, char *memory, int byte, int64_t bytes) {
    (void)d;
    memset(memory, byte, (size_t)bytes);
    return WICK_OK;
}

static wick_status cpu_upload(device *d, char *to, const binding *from) {
    (void)d;
    binding_gather(from, 0, from->samples * binding_sample_bytes(from), to);
    return WICK_OK;
}

static wick_status cpu_download(device *d, void *to, const char *from, int64_t bytes) {
    (void)d;
    memcpy(to, from, (size_t)bytes);
    return WICK_OK;
}

static wick_status cpu_check_buffer(device *d, const binding *buffer) {
    (void)d;
    return buffer->on_host ? WICK_OK : REFUSE("it is in GPU memory, but the model is on the CPU");
}

static wick_status run_step(cpu_device *cpu, const plan *pl, const run_context *run) {
    double *seconds = cpu->base.launch_seconds;
    FOR_EACH (l, pl->launches) {
        double start = seconds ? host_seconds() : 0;
        if (l->kind == LAUNCH_CALL)
            TRY(launch_op(pl, l)->callee->call(&pl->program, launch_op(pl, l), run, NULL));
        else
            cpu->run_launch(&(cpu_launch){pl, l, run, cpu->pool, &cpu->gemms, cpu->scratch});
        if (seconds) seconds[l - pl->launches.items] += host_seconds() - start;
    }
    return WICK_OK;
}

static wick_status cpu_run(device *d, const plan *pl, const run_context *context, int64_t steps) {
    cpu_device *cpu = (cpu_device *)d;
    run_context run = *context;
    wick_status status = WICK_OK;
    gemm_trim(&cpu->gemms, GEMM_KERNEL_LIMIT);
    float_mode hosts = float_mode_enter();
    for (int64_t step = 0; step < steps && !status; step++, run.clock = clock_after(run.clock, run.order, 1))
        status = run_step(cpu, pl, &run);
    float_mode_leave(hosts);
    return status;
}

static void cpu_forget(device *d, const plan *pl) { (void)d, (void)pl; }

static wick_status cpu_wait(device *d) {
    (void)d;
    return WICK_OK;
}

static bool cpu_may_have_fault(device *d) {
    (void)d;
    return true;
}

static wick_status cpu_follow(device *d, device *leader) {
    (void)d, (void)leader;
    return WICK_OK;
}

static wick_status cpu_free_memory(device *d, int64_t *bytes) {
    (void)d;
    *bytes = INT64_MAX;
    return WICK_OK;
}

/* Work is done before the next claim, so one slot is enough. It follows the struct. */
static wick_status cpu_open_conveyor(device *d, int64_t slot_bytes, conveyor **c) {
    char *memory;
    TRY(cpu_allocate(d, ARENA_ALIGNMENT + slot_bytes, &memory));
    *c = (conveyor *)memory;
    **c = (conveyor){memory + ARENA_ALIGNMENT, memory + ARENA_ALIGNMENT, slot_bytes};
    return WICK_OK;
}

static void cpu_close_conveyor(device *d, conveyor *c) { cpu_release(d, (char *)c); }

static wick_status cpu_claim(device *d, conveyor *c) {
    (void)d, (void)c;
    return WICK_OK;
}

static wick_status cpu_send(device *d, conveyor *c, const parcel *parts, int count) {
    (void)d, (void)c, (void)parts, (void)count;
    return WICK_OK;
}

double host_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int host_threads(const wick_model_options *options) {
    if (options->threads) return options->threads;
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : (int)smaller(CPU_COUNT(&allowed), DEFAULT_THREAD_LIMIT);
}

wick_status cpu_open(device **d, const wick_model_options *options) {
    static const device_calls calls = {
        cpu_close,          cpu_allocate,
        cpu_release,        cpu_fill,
        cpu_upload,         cpu_download,
        cpu_check_buffer,   cpu_run,
        cpu_forget,         cpu_wait,
        cpu_may_have_fault, cpu_follow,
        cpu_free_memory,    {cpu_open_conveyor, cpu_close_conveyor, cpu_claim, cpu_send}};
    cpu_device *cpu = calloc(1, sizeof *cpu);
    int threads = host_threads(options);
    bool wide = options->precision == WICK_F64;
    wick_type real = wide ? WICK_FLOAT64 : WICK_FLOAT32;
    if (!cpu) return NO_MEMORY();
    cpu->pool = pool_new(threads);
    cpu->scratch = aligned_alloc(ARENA_ALIGNMENT, (size_t)threads * SCRATCH_REALS * wick_type_size(real));
    if (!cpu->pool || !cpu->scratch) {
        cpu_close(&cpu->base);
        return NO_MEMORY();
    }
    cpu->base = (device){
        &calls, {.narrow = real, .packs_transposed = true}, real, wide ? WICK_F64 : WICK_F32, -1, .label = "cpu"};
    snprintf(cpu->base.name, sizeof cpu->base.name, "CPU, %d thread%s", threads, threads == 1 ? "" : "s");
    cpu->run_launch = wide ? cpu_run_launch_f64 : cpu_run_launch_f32;
#ifdef __x86_64__
    if (!wide && host_vectors() == VECTORS_AVX2) cpu->run_launch = cpu_run_launch_f32_avx2;
    if (!wide && host_vectors() == VECTORS_AVX512) cpu->run_launch = cpu_run_launch_f32_avx512;
#endif
    *d = &cpu->base;
    return WICK_OK;
}
