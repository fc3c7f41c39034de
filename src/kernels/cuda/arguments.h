/* The kernels' arguments, as the host's C fills them in and the device reads them. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "plan/conv_tiling.h"

#define ALIGNED __attribute__((aligned(16)))

/* Most kernels have blocks of this size. */
enum { BLOCK_THREADS = 256 };
enum { TIMELINE_BLOCKS = 512, TIMELINE_POINTS = 32 };

/* Every kernel's arguments start with this. */
typedef struct ALIGNED {
    device_state *state;
    uint32_t *doorbell; /* in host memory; set at a fault, so that the host need not look at the state otherwise */
    uint64_t *timeline; /* in a build with WICK_TIMELINE, or NULL */
    run_clock clock;
    uint8_t replayed;         /* the clock counts from the state's replay_clock */
    uint8_t releases_at_once; /* the next kernel may start even before this one has waited */

} run_args;

typedef union {
    float f32[2];
    double f64[2];
} scalar_pair;

/* A value in memory. */
typedef struct {
    char *data;        /* NULL: there is none */
    int32_t row_bytes; /* 0 for a single row, which then repeats */
    uint8_t is_narrow, is_watched;
} place;

/* A caller's buffer. */
typedef struct {
    char *data;
    int64_t stride;
    int32_t rows_per_sample;
    uint8_t type, element_bytes;
    uint8_t is_aligned; /* every row, to 16 bytes or to 8 elements */
} buffer_args;

/* A caller's buffer, or an earlier launch's value. */
typedef struct {
    buffer_args buffer;
    sample_order order;
} row_source;

/* An operand of a tiled product. */
typedef struct {
    const char *data;
    int32_t stride; /* in elements */
    uint32_t is_early;
} operand_args;

typedef struct {
    run_args run;
    operand_args a, b;
    int32_t rows, cols, inner, function;
    int32_t tiles, part_length; /* a part of the result sums this much of the inner size */
    scalar_pair scalar;
    place bias, other, out, bare;
    const float *row_scales, *col_scales; /* for int8 */
    /* If the launch loads its own left operand: */
    sample_order order;
    buffer_args buffer;
    scalar_pair scaling;
    place loaded;
} product_args;

typedef struct {
    run_args run;
    place in, out;
    int32_t in_cols, out_rows, out_cols;
} reshape_args;

typedef struct {
    const char *losses, *hits, *counted;
    double weight;
    int32_t rows, all_rows; /* to add up, and that they stand for */
} tally_job;

/* The work of the one extra block that ends a run. */
typedef struct {
    int32_t is_wanted, count;
    run_summary summary;
    tally_job tallies[MAX_LOSSES];
} finish_args;

/* The spaces that an update writes, and a parameter's place in them. */
typedef struct {
    char *weights, *first, *second, *packed;
} update_spaces;

typedef struct {
    int64_t offset;        /* from the weights, also for a blend in another space */
    int64_t packed_offset; /* -1 without a packed form */
    int16_t optimizer;     /* or one of the two below */
    int16_t flags;         /* update_flags */
} update_target;

enum { ONLY_PACK = -1, ONLY_BLEND = -2 };

/* a^T * b. Without a, that is the sums of b's columns. */
typedef struct {
    operand_args a, b;
    int32_t rows, a_cols, b_cols;
    uint16_t parts;
    uint8_t b_is_wide : 1; /* then tensor cores cannot read it */
    uint8_t flags : 7;     /* update_flags */
    int8_t optimizer;
    union {
        char *stored;
        int64_t offset; /* of the weights, if the update is fused */
    };
    union {
        int64_t packed_offset;
        char *bias; /* a huge tile sums a's columns on the way */
    };
} gradient_job;

/* An OP_OUTER with a bias makes two jobs, unless the tiles are huge. */
typedef struct {
    run_args run;
    int32_t job_count;
    int32_t block_ends[2 * MAX_GRADIENT_JOBS];
    update_spaces spaces;
    finish_args finish;
    gradient_job jobs[2 * MAX_GRADIENT_JOBS];
} gradients_args;

typedef struct {
    const char *terms, *before;
    char *sum;
    int32_t rows, cols;
    int32_t parts, all_parts : 31; /* of the terms, and of `before` too */
    uint32_t is_checked : 1;
    const char *factor; /* or NULL */
} collect_job;

/* The threads that share each sum. */
#define collect_lanes(parts) ((parts) > 128 ? 32 : (parts) > 8 ? 8 : 1)

typedef struct {
    run_args run;
    int32_t job_count;
    int32_t block_ends[MAX_TENSOR_JOBS];
    collect_job jobs[MAX_TENSOR_JOBS];
} collect_args;

typedef struct {
    const char *gradient;
    int32_t quads;
} squares_job;

/* Its blocks take turns at pieces of BLOCK_THREADS quads. */
typedef struct {
    run_args run;
    int32_t job_count, adds;
    int32_t piece_ends[MAX_TENSOR_JOBS];
    squares_job jobs[MAX_TENSOR_JOBS];
} squares_args;

/* The groups of four values that a thread updates. */
enum { UPDATE_QUADS = 3 };

typedef struct {
    const char *gradient; /* or what to blend in */
    update_target target;
    int32_t quads; /* groups of four values */
    int32_t cols;  /* of what is blended */
    double share;
} update_job;

typedef struct {
    run_args run;
    int32_t job_count;
    int32_t block_ends[MAX_TENSOR_JOBS];
    update_spaces spaces;
    update_job jobs[MAX_TENSOR_JOBS];
    finish_args finish;
} update_args;

/* 16 by 16, 32 by 32, 32 by 64, 64 by 64, and HUGE_TILE. */
typedef enum { TILE_SMALL, TILE_MEDIUM, TILE_WIDE, TILE_LARGE, TILE_HUGE } tile_size;
#define TILE_HEIGHT(size) ((size) == TILE_HUGE ? HUGE_TILE : 16 << ((size) + 1) / 2)
#define TILE_WIDTH(size) ((size) == TILE_HUGE ? HUGE_TILE : (size) >= TILE_WIDE ? 64 : 16 << (size))
enum { COLUMN_SUM_WIDTH = 64 };

typedef enum {
    CHAIN_IN_MEMORY,
    CHAIN_OF_BASIC_STEPS, /* a plain network's, in little code and with twice the threads */
    CHAIN_OF_ANY_STEPS
} chain_kind;

#ifdef __cplusplus
}
#endif
