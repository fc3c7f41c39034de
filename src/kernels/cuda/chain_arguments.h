/* A chain's arguments. */
#pragma once

#include "kernels/cuda/pipe_arguments.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A launch takes longer the more bytes of arguments its kernel has, so the one for basic steps has fewer. */
enum { BASIC_CHAIN_THREADS = 512, BASIC_CHAIN_BYTES = 2560 };

/* A slot of shared memory, in pieces of 16 bytes. */
typedef struct {
    uint16_t at, row_pieces; /* the second is 0 for a row that repeats */
} slot_args;

/* A copy between memory and a slot, which some of the block's warps share. */
typedef struct {
    char *memory;
    int32_t row_bytes;
    int32_t data_bytes;  /* in a row, without padding */
    uint32_t reciprocal; /* of `pieces` */
    slot_args slot;
    uint16_t pieces;     /* to copy in each row */
    uint16_t whole_rows; /* 0: the block's own rows */
    uint8_t first_warp, warps;
    union {
        uint8_t pads_rows;   /* with zeros, to a multiple of 16 */
        uint8_t sent_before; /* this step */
    };
    uint8_t is_watched;
} move;

/* On Hopper, a chain that streams sends its results off as soon as they are there, while it goes on. */
typedef enum { FETCH_EARLY, FETCH, SPILL, SEND, MOVE_PHASES } move_phase;

/* The steps that have code of their own. */
typedef enum {
    PLAIN,
    MAPS,
    LABELS,
    SHORT_NORM,         /* on narrow values with a weight, with a row for 16 lanes and a group for each */
    SHORT_LOSS,         /* with a pair of columns for each lane */
    PRODUCT_RELU,       /* forwards, with a narrow result */
    PRODUCT_RELU_SLOPE, /* backwards, with all narrow and no bias */
    PRODUCT_LAST,       /* forwards, with no function and a wide result */
    PRODUCT_NARROW, /* streamed, with all narrow; a bias only forwards, and a bare result only without a second operand
                     */
    PRODUCT_ANY
} step_form;

/* An op, with all worked out that the host can: a lone warp needs about five cycles for each instruction. Neighbouring
 * maps of one width are one step, which names `in_cols` map_lines from `index` on. A streamed product's `index`,
 * `shift` and `groups` are its first stage, that stage's parity, and its boxes' rows. */
typedef struct {
    uint8_t kind, variant;
    uint8_t present, narrow; /* a bit for each operand */
    uint8_t shift;           /* 2 to this power of lanes share a row, or of tiles lie above each other in a product */
    uint8_t transposed : 1, holds_integers : 1;
    uint8_t skips_barrier; /* before it */
    uint8_t form;          /* a step_form */
    int32_t index, in_cols, out_cols;
    int32_t groups;      /* of eight columns in a row, or a product's tiles */
    uint32_t reciprocal; /* of `groups` */
    /* The inputs, then the outputs. For an operand that stays in memory, `at` is the number of a move. */
    slot_args operands[ROW_OP_INPUTS + ROW_OP_OUTPUTS];
    union {
        uint32_t first_draw;
        uint32_t first_warp; /* that has a tile of a product */
        uint32_t source;     /* of a streamed product's weights */
    };
    scalar_pair scalar;
} chain_step;

/* So that they need no branch, sums and products are FN_AFFINE whose factor is b, or whose term is multiplied by b. */
typedef struct {
    slot_args a, b, out;
    uint8_t function, narrow; /* a bit for each of the three */
    uint8_t multiplies, adds;
    scalar_pair scalar;
} map_line;

/* The lists follow this one after the other, the steps first. */
typedef struct __attribute__((aligned(64))) {
    run_args run;
    sample_order order;
    int32_t rows, tile_rows;
    int32_t rows_per_sample; /* 0: no step loads a buffer */
    int32_t early_steps, step_count;
    int32_t lines_at, moves_at, buffers_at, sources_at; /* in bytes */
    int32_t stream_stages, stream_offset, streams_early;
    uint64_t sending_steps; /* a bit for each of the first steps before which something is sent */
    /* A warp takes the move that this names and every one a block's warps further on, up to the phase's end. */
    uint8_t first_moves[MOVE_PHASES][BASIC_CHAIN_THREADS / 32], move_ends[MOVE_PHASES];
} chain_args;

typedef struct {
    chain_args head;
    char lists[BASIC_CHAIN_BYTES - sizeof(chain_args)];
} basic_chain_args;

typedef struct {
    chain_args head;
    char lists[CHAIN_BYTES - sizeof(chain_args)];
} any_chain_args;

#ifdef __cplusplus
}
#endif
