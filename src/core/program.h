/* The op set. A program is a list of ops over values, in an order in which they can run.
 *
 * Every value is a matrix: a tensor's last axis gives the columns and all the others, batch first, the rows. */
#pragma once

#include "core/basics.h"
#include "core/controls.h"
#include "core/functions.h"

#include <wick/base.h>

/* Rows are padded to this many, so that kernels move 16 bytes at a time. Padding holds anything. */
enum { ROW_ALIGNMENT = 8 };

/* The blocks of memory that a model owns. */
typedef enum {
    SPACE_ARENA, /* scratch for one run */
    SPACE_TAPE,  /* what wick_forward keeps for wick_backward */
    SPACE_WEIGHTS,
    SPACE_PACKED, /* the weights again, in the form that products read */
    SPACE_GRADIENTS,
    SPACE_MOMENT1,
    SPACE_MOMENT2,
    SPACE_STATE, /* a device_state */
    SPACE_COUNT
} space;

typedef int32_t value_id; /* 0: none */

typedef struct {
    int64_t rows, cols;
    int64_t stride; /* elements from one row to the next */
    int64_t parts;  /* matrices that follow one another and stand for their sum */
    wick_type type;
    bool type_is_fixed; /* else the planner may store it in 16 bits */
    bool watched;       /* whoever stores it raises the alarm at a large or non-finite element */
    bool stored;        /* it has a place in its space; else it lives only inside one launch */
    space space;
    int64_t offset;        /* bytes into its space */
    int64_t packed_offset; /* of a weight matrix's packed form; -1: it has none */
    value_id base;         /* the value whose memory it shares */
    /* program_index brings these up to date. A read of a value also counts for its base. */
    int producer;    /* the op that writes it, or -1 */
    int readers;     /* operands that name it */
    int last_reader; /* an op, or -1 */
} value;

/* Brackets mark what may be 0. An operand of OP_MAP with one row is repeated for every row. */
typedef enum {
    OP_NONE, /* removed */

    /* Row ops: a row of the results depends only on the same row of the operands. */
    OP_LOAD,          /* out0 = the caller's buffer `index`, converted */
    OP_STORE,         /* the caller's buffer `index` = in0, converted */
    OP_RANDOM,        /* out0 = scalar0 + scalar1 * a draw from the distribution `variant`, in stream `index` */
    OP_MAP,           /* out0 = the function `variant` of in0, [in1] and the scalars */
    OP_DROPOUT,       /* out0 = in0 with a share scalar0 dropped, by stream `index`, and the rest times scalar1 */
    OP_COLUMNS,       /* out0 = the columns from `index` on of in0 and [in1] side by side */
    OP_SOFTMAX,       /* out0 = softmax(in0) */
    OP_SOFTMAX_SLOPE, /* out0 = the gradient of a softmax's input, from its gradient in0 and its output in1 */
    OP_ARGMAX,        /* out0 = the first column where in0 is largest */
    /* Losses: [out1] = each row's loss; [out0] = the gradient for in0, times scalar0 and the row's [in2]. */
    OP_CROSS_ENTROPY, /* of logits in0 and labels in1, for node `index`; [out2] = 1 where the label scores highest */
    OP_POINT_LOSS,    /* the row's mean of the point_loss `variant` of in0 and [in1] */
    /* [out1] = in0 * in1 + [in2], and out0 = the function `variant` of that and [in3].
     * in1 is (inner, cols), or (cols, inner) with `transposed`. */
    OP_PRODUCT,

    OP_RESHAPE,     /* out0 = in0's elements in the same order */
    OP_OUTER,       /* out0 = in0^T * in1, and [out1] = in0's column sums: the gradients of a weight and a bias */
    OP_COLUMN_SUMS, /* out0 = in0's column sums */
    OP_COLLECT,     /* out0 = the sum of in0's parts + [in1]; raises the alarm unless it is finite */
    OP_UPDATE,      /* optimizer `index` applies the gradient in0 to the weights out0, unless the alarm is raised */
    OP_PACK,        /* refreshes the packed form of the weights out0 */
    OP_TALLY,       /* adds scalar0 * sum(in0) to the run's loss, and sum([in1]) of scalar1 labels to its hits */
    OP_FINISH       /* records the program's summary: tallies, update counts and a fault */
} op_kind;

enum { OP_INPUTS = 4, OP_OUTPUTS = 3 };

typedef struct {
    op_kind kind;
    value_id in[OP_INPUTS], out[OP_OUTPUTS];
    int variant, index;
    bool transposed;
    double scalar[2];
} op;

/* Building never fails on the spot: without memory it sets `failed` and hands out value 0. */
typedef struct {
    LIST(value) values;
    LIST(op) ops;
    wick_type real; /* the type of weights and sums */
    run_summary summary;
    bool failed;
} program;

wick_status program_init(program *p, wick_type real);
void program_free(program *p);

static inline value *value_of(const program *p, value_id id) { return &p->values.items[id]; }
/* The value that owns the memory. */
static inline value_id value_root(const program *p, value_id id) {
    return value_of(p, id)->base ? value_of(p, id)->base : id;
}
static inline int64_t value_row_bytes(const value *v) { return v->stride * (int64_t)wick_type_size(v->type); }
static inline int64_t value_bytes(const value *v) { return v->parts * v->rows * value_row_bytes(v); }
static inline bool op_is_row_wise(const op *o) { return o->kind >= OP_LOAD && o->kind <= OP_PRODUCT; }
static inline bool op_is_loss(const op *o) { return o->kind == OP_CROSS_ENTROPY || o->kind == OP_POINT_LOSS; }
/* The rows that a row op works on. */
int64_t op_rows(const program *p, const op *o);
const char *op_name(const op *o);

value_id program_copy_value(program *p, value v);
/* A matrix of real numbers in the arena. */
value_id program_value(program *p, int64_t rows, int64_t cols);
/* The same, always in the program's full precision. */
value_id program_exact_value(program *p, int64_t rows, int64_t cols);
value_id program_value_like(program *p, value_id other);
/* A column of 32-bit integers. */
value_id program_integers(program *p, int64_t rows);

/* Appends an op and returns its first output. */
value_id program_emit(program *p, op o);
value_id program_map(program *p, function f, value_id a, value_id b);
value_id program_map_with(program *p, function f, value_id a, value_id b, double scalar0, double scalar1);
value_id program_reshape(program *p, value_id x, int64_t rows, int64_t cols);
value_id program_columns(program *p, value_id a, value_id b, int64_t first, int64_t count);
/* One row that holds the sums of x's columns. */
value_id program_column_sums(program *p, value_id x);

/* Drops removed ops and notes who writes and reads each value. */
void program_index(program *p);
/* The op that writes a value, or NULL. The pointer lasts until the next op is appended. */
op *program_producer(const program *p, value_id id);
