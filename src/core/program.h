/* The op set. A program is a list of ops over values, in an order in which they can run.
 *
 * Every value is a matrix: a tensor's last axis gives the columns and all the others, batch first, the rows. */
#pragma once

#include "core/attention.h"
#include "core/axes.h"
#include "core/basics.h"
#include "core/controls.h"
#include "core/functions.h"
#include "core/norms.h"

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
    SPACE_AVERAGE,   /* the moving average of the weights */
    SPACE_STATE,     /* a device_state */
    SPACE_CACHE,     /* the keys and values of the tokens generated so far */
    SPACE_TOTALS,    /* counts, losses and batch statistics that ranks add up */
    SPACE_QUANTIZED, /* the dense layers' weights in int8, and their scales */
    /* Not a model's: the memory of each operand of a call on tensors. */
    SPACE_TENSORS,
    SPACE_COUNT = SPACE_TENSORS + 8
} space;

typedef int32_t value_id; /* 0: none */

typedef struct {
    int64_t rows, cols;
    int64_t stride; /* elements from one row to the next */
    int64_t parts;  /* matrices that follow one another and stand for their sum */
    int64_t taps;   /* of a convolution's weights: the rows for each output channel; else 0 */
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
    OP_LOAD,      /* out0 = the caller's buffer `index`, converted */
    OP_STORE,     /* the caller's buffer `index` = in0, converted; with `variant`, where a load would find the sample */
    OP_RANDOM,    /* out0 = scalar0 + scalar1 * a draw from the distribution `variant`, in stream `index` */
    OP_MAP,       /* out0 = the function `variant` of in0, [in1] and the scalars */
    OP_DROPOUT,   /* out0 = in0 with a share scalar0 dropped, by stream `index`, and the rest times scalar1 */
    OP_COLUMNS,   /* out0 = the columns from `index` on of in0 and [in1] side by side */
    OP_POSITIONS, /* out0 = the row's number modulo `index`, + scalar0, + the clock's position if `variant` */
    OP_GATHER,    /* out0 = the row of in1 that in0 names, for node `index` */
    OP_PLACE,     /* the row of out0 that in1 names = in0 */
    OP_ONE_HOT,   /* out0 = 1 in the column that in0 names, and 0 elsewhere */
    OP_COUNTED,   /* out0 = 1 unless the label in0 is scalar1 */
    OP_MASK,   /* out0 = in0 / its sample's length in1, or 0 beyond that; samples have scalar0 rows; for node `index` */
    OP_ROTARY, /* out0 = in0, with heads of `index` in its first `variant` columns turned by the positions in1, or
                * back if `transposed`; scalar0 is the logarithm of the base */
    OP_HEAD_DOTS,      /* out0 = the sums of in0 * in1 over each `index` columns */
    OP_ALONG_COLUMNS,  /* out0 = the along_kind `variant` of in0 along the last `axis` */
    OP_ALONG_ROWS,     /* the same of in1, along another */
    OP_TRANSPOSE,      /* out0 = in1 with the axes of `swap` swapped */
    OP_MATMUL,         /* out0 = in0 * in1, which holds one matrix for each `index` rows of in0 */
    OP_PICK,           /* out0 = the column of in1 that in0 names; `transposed`: in1 in that column, and zeros. A label
                        * outside gives 0 or, with `variant`, a fault of node `index` */
    OP_OCTAVES,        /* out0 = `index` octave_angles of each column of in0, with the phase scalar0; `transposed`: the
                        * sums of as many octave_terms */
    OP_ROW_NORM,       /* out0 = in0 standardised with epsilon scalar0, about its mean if `variant`, * [in2] + [in3];
                        * out1 = that mean and the inverse deviation */
    OP_ROW_NORM_SLOPE, /* out0 = the gradient of such an op's input in1 from its result's in0, its weight [in2] and its
                        * out1 in3, + [in4]; [out1] and [out2] = the bias's and weight's, in a part for each tile */
    OP_SOFTMAX,        /* out0 = softmax(in0) */
    OP_SOFTMAX_SLOPE,  /* out0 = the gradient of a softmax's input, from its gradient in0 and its output in1 */
    OP_ARGMAX,         /* out0 = the first column where in0 is largest */
    OP_SAMPLE,         /* out0 = a column drawn from softmax(in0 * scalar0), among the `index` largest; for one row */
    /* Losses: [out1] = each row's loss; [out0] = the gradient for in0, times scalar0 and the row's [in2], / [in3]. */
    OP_CROSS_ENTROPY, /* of logits in0 and labels in1, for node `index`; [out2] = 1 where the label scores highest.
                       * With `variant`, rows whose label is scalar1 give 0 throughout */
    OP_POINT_LOSS,    /* the row's mean of the point_loss `variant` of in0, [in1] and scalar1 */
    /* [out1] = in0 * in1 + [in2], and out0 = the function `variant` of that and [in3].
     * in1 is (inner, cols), or (cols, inner) with `transposed`. Here and in OP_OUTER, the planner sets `index` to
     * leave it to the vendor's library. */
    OP_PRODUCT,

    OP_RESHAPE, /* out0 = in0's elements in the same order */
    /* Images are (batch * height * width, channels). The op's `window` relates a large image to a small one. */
    OP_CONV,  /* out0 = the small image from the large in0, or the reverse with `transposed`; see conv_operand */
    OP_POOL,  /* the same for each channel alone, by the pooling `variant`, times scalar0; a maximum's [out1] and, if
               * transposed, [in1] say where in the window it was */
    OP_SHIFT, /* moves each image by up to the window's padding and, with `variant`, flips half, by stream `index` */

    /* Normalisation works on `index` sets of rows: the whole batch, or each sample. */
    OP_MOMENTS,      /* out0 = the statistics of each part of each set of in0: see `moment`. With a gradient [in1] and
                      * the coefficients [in2], those of the backward pass */
    OP_COEFFICIENTS, /* out0 = each set's coefficient_rows; see norm_operand */
    OP_NORMALIZE,    /* out0 = the function `variant` of (in0 - centre) * scale + shift + [in2] * weight, with the
                      * coefficients in1 */

    OP_ATTENTION, /* out0 = attention over the attention_operands, with dropout as in OP_DROPOUT; out1 = the logarithm
                   * of each head's sum of terms */
    OP_ATTENTION_SLOPE, /* out0 and out1 = the gradients of its two operands; without out1 they are one value */
    OP_ROW_SUMS,        /* each row of out0 = the sum of those rows of in0 for which in1 names it */
    OP_QUANTIZE,        /* out0 = each row of in0 in int8, up to 127; out1 = the rows' scales, side by side */

    OP_CALL, /* whatever the op's `callee` does */

    OP_CONV_OUTER,  /* out0 = the gradient of a convolution's weights from the small in0 and the large in1, and [out1]
                     * = in0's column sums */
    OP_OUTER,       /* out0 = in0^T * in1, and [out1] = in0's column sums: the gradients of a weight and a bias */
    OP_COLUMN_SUMS, /* out0 = in0's column sums */
    OP_COLLECT, /* out0 = the sum of the parts of in0 and [in1], times the one number [in2]; unless `variant` says not
                   to, it must be finite */
    OP_SQUARES, /* adds in0's squares to those of the state, which the first such op, with `index` 0, clears */
    OP_UPDATE,  /* optimizer `index` applies the gradient in0 to the weights out0, unless the alarm is raised;
                 * `variant` holds update_flags */
    OP_BLEND,   /* moves the weights out0 a share scalar0 of the way to in0, unless the alarm is raised; after [in1] */
    OP_PACK,    /* refreshes the packed form of the weights out0 */
    OP_TALLY,   /* adds scalar0 * sum(in0) to the run's loss, and sum([in1]) to its hits. They stand for
                 * scalar1 rows, of which [in2] count */
    OP_FINISH   /* records the program's summary: tallies, update counts and a fault */
} op_kind;

enum { OP_INPUTS = 9, OP_OUTPUTS = 4, ROW_OP_INPUTS = 5, ROW_OP_OUTPUTS = 3 };

/* A convolution's first four inputs and two outputs are a product's. The rest come from fusion on a GPU. */
typedef enum {
    CONV_ADDEND = 4,      /* is added before the function */
    CONV_COEFFICIENTS,    /* normalise the sums before that; or, with the next, are OP_MOMENTS' */
    CONV_NORMALIZED,      /* CONV_MOMENTS are of the backward pass, for this value and the gradient out0 */
    CONV_IN_COEFFICIENTS, /* in0 first goes through OP_NORMALIZE with these and the function `in_function` */
    CONV_IN_ADDEND,       /* and this */
    CONV_MOMENTS = 2,     /* an output; or where the maxima were, if out0 is pooled */
    CONV_IN_RESULT        /* an output: what that OP_NORMALIZE gave */
} conv_operand;

/* A product of int8 has the scales of both operands' rows. */
enum { PRODUCT_SCALES = 4, PRODUCT_WEIGHT_SCALES };

enum { COLLECT_UNCHECKED = 1, SLOPE_ADDEND = 4 };

/* Muon updates a matrix twice. The first time only aims: it leaves a direction in the second moment. The second follows
 * that direction, which has been made orthogonal and put in the gradient's place. */
typedef enum { UPDATE_OF_VECTOR = 1, UPDATE_CLIPS = 2, UPDATE_AIMS = 4, UPDATE_FOLLOWS = 8 } update_flags;

typedef enum { POOL_SUM, POOL_MAX } pooling;

/* Along one axis, the small image's place i reads the large one's i * stride + tap * dilation - padding. */
typedef struct {
    int32_t large, small, kernel, stride, padding, dilation;
} window_axis;

typedef struct {
    window_axis axis[2]; /* height, width */
    int32_t groups;
    int32_t pool[2]; /* of a convolution: its results are max-pooled in windows that do not overlap; else 0 */
    int32_t in_function;
} window;

static inline int64_t window_taps(const window *w) { return (int64_t)w->axis[0].kernel * w->axis[1].kernel; }
static inline int64_t window_pixels(const window *w, bool large) {
    return large ? (int64_t)w->axis[0].large * w->axis[1].large : (int64_t)w->axis[0].small * w->axis[1].small;
}

typedef struct {
    draw_origin origin;
    bool marks_dead;    /* where the result is not above 0, the maximum's place is -1, so that no gradient goes there */
    double rate, scale; /* as OP_DROPOUT's; a scale of 0: there is no dropout */
} dropping;

typedef struct {
    op_kind kind;
    value_id in[OP_INPUTS], out[OP_OUTPUTS];
    int variant, index;
    bool transposed;
    uint32_t first_draw; /* see draw_origin */
    double scalar[2];
    window window;
    attention_form attention;
    axis_form axis;
    swap_form swap;
    dropping drop;               /* fused into the end of an OP_CONV that pools */
    const struct callee *callee; /* it outlives the program */
} op;

/* Building never fails on the spot: without memory it sets `failed` and hands out value 0. */
typedef struct {
    LIST(value) values;
    LIST(op) ops;
    wick_type real; /* the type of weights and sums */
    run_summary summary;
    bool loads_own_stores; /* a step reads from a buffer what the step before wrote there */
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
static inline draw_origin op_draws(const op *o) {
    draw_origin origin = {o->index, o->first_draw};
    return origin;
}
static inline bool op_is_quantized(const op *o) { return o->kind == OP_PRODUCT && o->in[PRODUCT_SCALES]; }
static inline bool op_is_loss(const op *o) { return o->kind == OP_CROSS_ENTROPY || o->kind == OP_POINT_LOSS; }
/* Whether a product reads its input `index` on tensor cores. */
static inline bool op_multiplies(const op *o, int index) {
    if (o->kind == OP_ATTENTION_SLOPE) return index <= ATTENTION_GRADIENT;
    return index < 2 && (o->kind == OP_PRODUCT || o->kind == OP_OUTER || o->kind == OP_CONV ||
                         o->kind == OP_CONV_OUTER || o->kind == OP_ATTENTION);
}

static inline bool op_mixes_rows(const op *o) { return o->kind >= OP_ALONG_ROWS && o->kind <= OP_MATMUL; }

/* Whether a row op reaches other rows than its own in an operand, which then stays in memory. Outputs count from
 * ROW_OP_INPUTS. */
static inline bool op_reaches_across(const op *o, int operand) {
    if (o->kind == OP_GATHER || o->kind == OP_MASK || op_mixes_rows(o)) return operand == 1;
    return o->kind == OP_PLACE ? operand == ROW_OP_INPUTS : o->kind == OP_ROW_NORM_SLOPE && operand > ROW_OP_INPUTS;
}

/* The rows that a row op works on. */
int64_t op_rows(const program *p, const op *o);
const char *op_name(const op *o);

value_id program_copy_value(program *p, value v);
/* A matrix of real numbers in the arena. */
value_id program_value(program *p, int64_t rows, int64_t cols);
/* The same, always in the program's full precision. */
value_id program_exact_value(program *p, int64_t rows, int64_t cols);
/* One such row, at a given place. */
value_id program_value_at(program *p, space s, int64_t offset, int64_t cols);
value_id program_value_like(program *p, value_id other);
/* A column of 32-bit integers. */
value_id program_integers(program *p, int64_t rows);

/* Appends an op and returns its first output. */
value_id program_emit(program *p, op o);
value_id program_map(program *p, function f, value_id a, value_id b);
value_id program_map_with(program *p, function f, value_id a, value_id b, double scalar0, double scalar1);
value_id program_reshape(program *p, value_id x, int64_t rows, int64_t cols);
value_id program_columns(program *p, value_id a, value_id b, int64_t first, int64_t count);
/* Each row's position in its sample of `length` rows, plus `offset` and, if it `follows_clock`, the clock's. */
value_id program_positions(program *p, int64_t rows, int64_t length, int64_t offset, bool follows_clock);
value_id program_gather(program *p, value_id table, value_id indices, int node);
/* x times scale, plus shift. */
value_id program_affine(program *p, value_id x, double scale, double shift);
/* A value of x's size that is `number` throughout. */
value_id program_filled_like(program *p, value_id x, double number);
/* With an axis.inner of 0, along the columns. */
value_id program_along(program *p, value_id x, along_kind kind, axis_form axis);
value_id program_transpose(program *p, value_id x, swap_form swap, int64_t cols);
/* Transposes each of the matrices of `rows` rows that x holds. */
value_id program_transpose_each(program *p, value_id x, int64_t rows);
/* `right` holds one matrix for each `rows` rows of `left`. */
value_id program_matmul(program *p, value_id left, value_id right, int64_t rows);
/* Keeps a value in full precision, and returns it. */
value_id program_keep_exact(program *p, value_id x);
value_id program_exact_map(program *p, function f, value_id a, value_id b, double scalar0, double scalar1);
/* One row that holds the sums of x's columns. */
value_id program_column_sums(program *p, value_id x);

/* Appends an OP_MOMENTS. The planner decides on its parts. */
value_id program_moments(program *p, value_id x, value_id gradient, value_id coefficients, int64_t sets);

/* Drops removed ops and notes who writes and reads each value. */
void program_index(program *p);
/* The op that writes a value, or NULL. The pointer lasts until the next op is appended. */
op *program_producer(const program *p, value_id id);
