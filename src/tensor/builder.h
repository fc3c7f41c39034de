/* Turns a call into a program: its tensors become values, and layers give the shape rules and the ops. */
#pragma once

#include "layers/layers.h"
#include "tensor/call.h"

enum { MAX_TRANSFERS = 16, MAX_CONFIG_BYTES = 256 };

/* Part of an operand that passes through an OP_LOAD or an OP_STORE. */
typedef struct {
    binding buffer; /* without its data */
    int operand;
    int64_t offset; /* bytes */
} transfer;

/* What a run has to provide besides the arena. */
typedef struct {
    transfer transfers[MAX_TRANSFERS];
    int transfer_count;
    unsigned in_place; /* a bit for each operand that is a value */
    int64_t weight_bytes, packed_bytes;
} operand_uses;

struct builder {
    const signature *call;
    program *program;
    device *device;
    const callee *library;
    operand_uses *uses;
};

static inline bool is_given(const builder *b, int operand) { return b->call->operands[operand].is_given; }
static inline const wick_shape *shape_of(const builder *b, int operand) { return &b->call->operands[operand].shape; }
static inline wick_type type_of(const builder *b, int operand) { return (wick_type)b->call->operands[operand].type; }
static inline const char *name_of(const builder *b, int operand) { return b->call->operation->operands[operand]; }

/* Refuses an operand that is given and does not fit the shape. */
wick_status check_operand(const builder *b, int operand, const wick_shape *shape);

/* An operand's elements from `first` on, as the matrix of a shape. It is the tensor's own memory if kernels can read
 * that, which takes a `first` of whole groups of ROW_ALIGNMENT. */
value_id read_part(builder *b, int operand, int64_t first, const wick_shape *shape);
/* These two give 0 for an operand that is NULL. The second is one row in full precision, as a bias must be. */
value_id read_operand(builder *b, int operand);
value_id read_vector(builder *b, int operand);
/* The operand's own memory, whatever its type and width. Only the library can use such a value. */
value_id operand_as_it_is(builder *b, int operand, const wick_shape *shape);

/* Makes x a result's elements from `first` on. Where it can, the op that gives x writes them itself. */
void write_part(builder *b, int operand, int64_t first, value_id x);
/* Does nothing for a result that is NULL. */
void write_result(builder *b, int operand, value_id x);

/* x as a product reads it, for a value that the factors' type holds exactly. */
value_id as_factor(builder *b, value_id x);
/* x as the weights of a convolution, or with 0 taps of a transposed product. A call may have one such. */
value_id as_weights(builder *b, value_id x, int64_t taps);

/* One of a layer's fields, by its key in JSON. */
typedef struct {
    const char *key;
    int64_t whole[2]; /* a pair has both */
    double number;
} setting;

#define SETTINGS(...) ((const setting[]){__VA_ARGS__, {0}})

/* A layer outside any graph. */
typedef struct {
    const layer_type *type;
    _Alignas(max_align_t) char config[MAX_CONFIG_BYTES];
    wick_shape inputs[2], output;
    int input_count;
    int64_t batch;
    parameter parameters[MAX_LAYER_PARAMETERS];
} lone_layer;

/* Checks the settings, which may be NULL, and runs the shape rule on up to two samples' shapes. */
wick_status layer_begin(lone_layer *l, const layer_type *type, const setting *settings, const wick_shape *inputs,
                        int count, int64_t batch);
/* `parameters` may be NULL for a layer that has none. */
value_id layer_emit(builder *b, const lone_layer *l, const value_id *inputs, const value_id *parameters);
