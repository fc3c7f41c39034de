/* The kernels' arguments, as the host's C fills them in and the device reads them, and the way to each kernel. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "plan/plan.h"

#define ALIGNED __attribute__((aligned(16)))

/* Every kernel but the chain has blocks of this size. */
enum { BLOCK_THREADS = 256, MAX_CHAIN_THREADS = 512 };
enum { TIMELINE_BLOCKS = 512, TIMELINE_POINTS = 32 };

/* Every kernel's arguments start with this. */
typedef struct ALIGNED {
    device_state *state;
    uint32_t *doorbell; /* in host memory; set at a fault, so that the host need not look at the state otherwise */
    uint64_t *timeline; /* in a build with WICK_TIMELINE, or NULL */
    run_clock clock;
    uint32_t replayed; /* the clock counts from the state's replay_clock */
} run_args;

typedef union {
    float f32[2];
    double f64[2];
} scalar_pair;

typedef enum { MOVE_NONE, MOVE_FETCH_EARLY, MOVE_FETCH, MOVE_SPILL } move_kind;

/* Where a value is: in memory, in a slot of shared memory, or in both. */
typedef struct ALIGNED {
    char *memory; /* NULL: nowhere */
    int32_t memory_row_bytes;
    int32_t slot; /* bytes into shared memory; -1: none */
    int32_t slot_row_bytes;
    int32_t data_bytes; /* in a row, without padding */
    int32_t whole_rows; /* 0: a block sees only its own rows */
    uint8_t is_narrow, is_watched;
    uint8_t move;      /* a move_kind: how it gets from the one to the other */
    uint8_t pads_rows; /* a weight's slot has zeros in the rows up to a multiple of 16 */
} place;

/* A caller's buffer. */
typedef struct ALIGNED {
    char *data;
    int64_t stride;
    int32_t rows_per_sample;
    uint8_t type, element_bytes;
    uint8_t is_aligned; /* every row, to 16 bytes or to 8 elements */
} buffer_args;

typedef struct ALIGNED {
    uint8_t kind, variant, transposed;
    uint8_t lane_shift; /* a row is shared among 2 to this power of threads */
    int32_t index;
    int32_t in_cols, out_cols;
    uint8_t in[OP_INPUTS], out[OP_OUTPUTS]; /* places; 0: none */
    uint8_t holds_integers : 1, next_is_independent : 1;
    scalar_pair scalar;
} chain_step;

typedef struct ALIGNED {
    run_args run;
    sample_order order;
    int32_t rows, tile_rows;
    int32_t rows_per_sample; /* 0: no step loads a buffer */
    int32_t early_steps, step_count, place_count;
    int32_t move_ends[MOVE_SPILL + 1]; /* the places are in the order of their moves */
    buffer_args buffers[MAX_CHAIN_BUFFERS];
    chain_step steps[MAX_CHAIN_OPS];
    place places[MAX_CHAIN_PLACES + 1];
} chain_args;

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
    scalar_pair scalar;
    place bias, other, out, bare;
} product_args;

typedef struct {
    run_args run;
    place in, out;
    int32_t in_cols, out_rows, out_cols;
} reshape_args;

typedef struct {
    const char *losses, *hits;
    double weight, labels;
    int32_t rows;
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
    int64_t offset, packed_offset; /* the second is -1 without a packed form */
    int32_t optimizer;             /* -1: only pack */
} update_target;

typedef struct {
    operand_args a, b; /* without b: the sums of a's columns */
    int32_t rows, a_cols, b_cols, parts;
    uint32_t a_is_narrow;
    union {
        struct {
            char *products, *sums;
        } stored;
        struct {
            update_target weights, bias; /* the bias's offset is -1 if there is none */
        } fused;
    };
} gradient_job;

typedef struct {
    run_args run;
    int32_t job_count;
    int32_t block_ends[MAX_GRADIENT_JOBS];
    update_spaces spaces;
    gradient_job jobs[MAX_GRADIENT_JOBS];
    finish_args finish;
} gradients_args;

typedef struct {
    const char *terms, *before;
    char *sum;
    int32_t rows, cols, parts;
} collect_job;

/* With many parts, this many threads share each sum. */
enum { COLLECT_LANES = 8 };

typedef struct {
    run_args run;
    int32_t job_count;
    int32_t block_ends[MAX_TENSOR_JOBS];
    collect_job jobs[MAX_TENSOR_JOBS];
} collect_args;

typedef struct {
    const char *gradient;
    update_target target;
    int32_t quads; /* groups of four values */
} update_job;

typedef struct {
    run_args run;
    int32_t job_count;
    int32_t block_ends[MAX_TENSOR_JOBS];
    update_spaces spaces;
    update_job jobs[MAX_TENSOR_JOBS];
    finish_args finish;
} update_args;

/* Square tiles of 16, 32 and 64. */
typedef enum { TILE_SMALL, TILE_MEDIUM, TILE_LARGE } tile_size;
static inline int tile_width(tile_size size) { return 16 << size; }
enum { COLUMN_SUM_WIDTH = 64 };

typedef struct {
    const void *symbol;
    int shared_bytes; /* for a tiled product: what it needs at this inner size */
} kernel_choice;

/* `narrow` is the type of products' operands, which implies that of the sums. */
kernel_choice chain_kernel_for(wick_type narrow, bool has_products);
kernel_choice product_kernel_for(wick_type narrow, tile_size size, bool transposed, int64_t inner);
kernel_choice gradients_kernel_for(wick_type narrow, tile_size size, bool is_fused, int64_t inner);
kernel_choice reshape_kernel_for(wick_type narrow);
kernel_choice collect_kernel_for(wick_type narrow);
kernel_choice update_kernel_for(wick_type narrow);
/* Copies run_args.clock to the state's replay_clock. */
kernel_choice clock_kernel(void);

#ifdef __cplusplus
}
#endif
