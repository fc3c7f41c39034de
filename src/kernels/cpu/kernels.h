/* The CPU's kernels. The build compiles them once for each precision and instruction set, as a variant. */
#pragma once

#include "device/thread_pool.h"
#include "kernels/cpu/gemm.h"
#include "plan/run.h"

/* Each thread has room for this many reals, for copies of operands in the form that a product wants. */
enum { SCRATCH_REALS = 128 << 10 };

/* One launch, as its tasks see it. */
typedef struct {
    const plan *plan;
    const launch *launch;
    const run_context *run;
    thread_pool *pool;
    gemm_cache *gemms;
    char *scratch;
} cpu_launch;

void cpu_run_launch_f64(const cpu_launch *work);
void cpu_run_launch_f32(const cpu_launch *work);
void cpu_run_launch_f32_avx2(const cpu_launch *work);
void cpu_run_launch_f32_avx512(const cpu_launch *work);
