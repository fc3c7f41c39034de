/* The arguments of the kernels whose operands come through a pipe. */
#pragma once

#include "kernels/cuda/arguments.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The readers, and a warp that copies. */
enum { PIPE_THREADS = BLOCK_THREADS + 32, MAX_PIPE_STAGES = 8, BOX_BYTES = 128 };

typedef struct {
    const char *data;
    int32_t rows, data_bytes, row_bytes, box_rows;
} plain_boxes;

/* A matrix that is copied in boxes, with zeros beyond its edges. With warpgroups it is the driver's tensor map. */
typedef union __attribute__((aligned(64))) {
    plain_boxes plain;
    char map[128];
} box_source;

typedef struct {
    run_args run;
    int32_t rows, cols, steps, stages; /* a step is 64 values of k */
    int32_t across, tiles;
    int32_t function, is_plain; /* all is narrow, in whole groups of eight columns, and not watched */
    scalar_pair scalar;
    const float *bias;
    place other, out, bare;
    box_source a, b;
} piped_product_args;

typedef struct {
    run_args run;
    int32_t job_count;
    int32_t block_ends[MAX_GRADIENT_JOBS];
    gradient_job jobs[MAX_GRADIENT_JOBS]; /* one that only sums columns has them as both operands, and only a bias */
    box_source sources[MAX_GRADIENT_JOBS][2];
} piped_gradients_args;

#ifdef __cplusplus
}
#endif
