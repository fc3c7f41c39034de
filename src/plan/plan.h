/* The planner turns a program into launches, and gives every value a place. It needs no device. */
#pragma once

#include "core/program.h"
#include "core/text.h"

/* What the planner knows of a back end. */
typedef struct {
    wick_type narrow;          /* the type of products' operands */
    bool rounds_to_tf32;       /* float32 operands, that is */
    bool fuse;                 /* false: one launch for each op */
    bool guard;                /* no memory is reused, and guard bytes lie around every value */
    bool packs_transposed;     /* the packed form of a weight is its transpose, in full precision */
    int64_t shared_bytes;      /* that one block of a GPU can have; 0: a CPU */
    int processors;            /* a GPU's multiprocessors */
    bool has_warpgroups;       /* Hopper's products of four warps together */
    bool (*has_library)(void); /* for large products; may be slow the first time, and NULL */
    bool saves_memory;         /* at the cost of time */
} target;

static inline bool target_is_gpu(const target *t) { return t->shared_bytes > 0; }

/* Tiles of HUGE_TILE need Hopper's products, or in tf32 its shared memory. */
static inline bool target_has_huge_tiles(const target *t) { return t->has_warpgroups && t->narrow != WICK_FLOAT64; }

/* Large products and weight gradients then have kernels whose operands come through a pipe. */
static inline bool target_has_pipes(const target *t) { return t->has_warpgroups && wick_type_size(t->narrow) == 2; }

/* Those weight gradients take two huge tiles at a time, along the side where fewer are left over. */
#define pairs_of_tiles(paired, other) ((((paired) + 255) / 256) * (((other) + 127) / 128))
#define gradient_tiles_are_tall(rows, cols) (pairs_of_tiles(rows, cols) <= pairs_of_tiles(cols, rows))

/* A weight's transpose. A convolution's has a row for each tap and input channel, padding included. */
static inline value transposed_form(value v) {
    value packed = v;
    packed.rows = v.taps ? v.taps * v.stride : v.cols;
    packed.cols = v.rows / larger(v.taps, 1);
    packed.stride = round_up(packed.cols, ROW_ALIGNMENT);
    return packed;
}

typedef enum {
    LAUNCH_CHAIN,          /* row ops: a tile of rows passes through all of them */
    LAUNCH_PRODUCT,        /* one OP_PRODUCT, in tiles; on a GPU, maybe after the OP_LOAD and scaling of its input */
    LAUNCH_LIBRARY,        /* one bare OP_PRODUCT or OP_OUTER, by the vendor's library */
    LAUNCH_RESHAPE,        /* one OP_RESHAPE */
    LAUNCH_GRADIENTS,      /* OP_OUTER and OP_COLUMN_SUMS; then, if it is fused, a LAUNCH_UPDATE's ops */
    LAUNCH_COLLECT,        /* OP_COLLECT */
    LAUNCH_UPDATE,         /* OP_UPDATE, OP_BLEND, OP_PACK, OP_TALLY and OP_FINISH */
    LAUNCH_CONV,           /* one OP_CONV */
    LAUNCH_IMAGE,          /* one OP_POOL, OP_SHIFT, OP_MOMENTS or OP_NORMALIZE */
    LAUNCH_COEFFICIENTS,   /* OP_COEFFICIENTS */
    LAUNCH_CONV_GRADIENTS, /* OP_CONV_OUTER */
    LAUNCH_ATTENTION,      /* one OP_ATTENTION or OP_ATTENTION_SLOPE */
    LAUNCH_ROW_SUMS,       /* one OP_ROW_SUMS */
    LAUNCH_QUANTIZE,       /* one OP_QUANTIZE */
    LAUNCH_SQUARES,        /* OP_SQUARES */
    LAUNCH_CALL,           /* one OP_CALL */
    LAUNCH_TALL_CHAIN,     /* narrow products on many rows, maybe between an OP_LOAD and an OP_STORE */
    LAUNCH_NARROW_MLP      /* loads, products, a loss and weight gradients: see narrow_mlp.c */
} launch_kind;

/* Limits that kernels' arguments are sized for. */
enum { MAX_CHAIN_OPS = 96, MAX_CHAIN_MOVES = 80, MAX_CHAIN_ROWS = 256 };
/* A chain's arguments, and what each of their parts takes. */
enum { CHAIN_BYTES = 7168, CHAIN_HEAD_BYTES = 320, STEP_BYTES = 80, LIST_ITEM_BYTES = 32, SOURCE_BYTES = 128 };
/* The widest input that a LAUNCH_PRODUCT can load by itself. */
enum { MAX_LOADED_INNER = 1024 };
enum { MAX_GRADIENT_JOBS = 22, MAX_TENSOR_JOBS = 128, MAX_CONV_JOBS = 22, MAX_NORM_JOBS = 32 };
/* What a chain kernel needs of shared memory besides its slots. */
enum { CHAIN_FIXED_BYTES = 2 << 10 };

/* Weights that a chain has no room for pass through its shared memory in stages, each for this many of the result's
 * columns and bytes of the inner size. */
enum {
    STREAM_COLS = 128,
    STREAM_INNER_BYTES = 256,
    STREAM_STAGE_BYTES = STREAM_COLS * STREAM_INNER_BYTES,
    STREAM_ALIGNMENT = 1024
};
/* The rows that go through a chain together on a CPU. */
enum { CPU_TILE_ROWS = 32 };
/* The side of the largest tile of a product. */
enum { HUGE_TILE = 128 };
enum { ARENA_ALIGNMENT = 256, GUARD_BYTES = 256 };

/* A value's tile in a block's shared memory. Columns, and a weight's rows, are padded with zeros to a multiple of 16.
 */
typedef struct {
    value_id value;
    int offset, row_bytes, rows;
    bool fetched;   /* it comes from memory, not from one of the chain's ops */
    bool whole;     /* all of the value, not the block's rows of it */
    bool is_weight; /* a product's right operand */
    bool early;     /* it is fetched or computed before the previous launch has ended */
} slot;

typedef struct {
    launch_kind kind;
    int first_op, op_count;
    unsigned written_spaces; /* a bit for each */
    /* Chains on a GPU. One without slots is a single op whose rows are too long for shared memory. */
    int tile_rows, shared_bytes;
    int first_slot, slot_count;
    int stream_stages, stream_offset; /* 0 stages: the weights have slots */
} launch;

typedef struct {
    program program;
    LIST(launch) launches;
    LIST(slot) slots;
    launch narrow; /* a LAUNCH_NARROW_MLP that is settled before the others, if it has ops */
    int64_t arena_bytes;
    unsigned used_spaces; /* a bit for each */
} plan;

/* Takes the program over, also on failure. Call plan_free in either case. */
wick_status plan_build(plan *result, program *p, const target *t);
void plan_free(plan *result);

#define FOR_OPS(o, plan, launch)                                                                            \
    for (const op *o = (plan)->program.ops.items + (launch)->first_op, *o##_end = (o) + (launch)->op_count; \
         (o) < o##_end; (o)++)

static inline bool launch_is_own_kernel(const launch *l) { return l->kind != LAUNCH_LIBRARY && l->kind != LAUNCH_CALL; }
static inline const op *launch_op(const plan *pl, const launch *l) { return &pl->program.ops.items[l->first_op]; }

/* Whether a launch may read a value while the launch before it, in this step or the one before, still runs. */
bool plan_can_read_early(const plan *pl, const launch *l, value_id x);
/* Whether the launch after this one may start before this one's predecessor has ended. */
bool plan_can_release_at_once(const plan *pl, const launch *l);
/* Whether the weight gradients among some ops are large enough for tiles of HUGE_TILE. */
bool gradients_are_huge(const program *p, const op *first, int count, const target *t);
/* The blocks for one part of such a gradient. */
int64_t huge_gradient_blocks(int64_t rows, int64_t cols, const target *t);
/* The ops from `first` on need no barrier between them in a chain. Returns `first` if this op can be one more of them,
 * and else its own index. Maps of one width leave each thread its own values; products must not need each other. */
int first_of_step(const program *p, int first, const op *o);
/* Whether an op is a map in one step with the op before it. */
bool continues_maps(const program *p, const op *o);
/* The stages that a product's weights take, if they are streamed. */
int64_t stream_stages_for(const program *p, const op *o);
/* The value's slot in a chain, or NULL. */
const slot *plan_slot(const plan *pl, const launch *l, value_id x);

/* A chain's ops, in their order: [bias] [dropout] [sum] norm; or backwards, norm [dropout]. */
typedef struct {
    const op *bias, *dropout, *sum, *norm;
} norm_pass;

enum { NORM_PASS_COLS = 512 };

bool find_norm_pass(const plan *pl, const launch *l, const target *t, norm_pass *pass);

void plan_describe(const plan *pl, text_builder *text);
