/* A call on tensors: what its plan depends on, and running it. */
#pragma once

#include "tensor/context.h"

enum { MAX_OPERANDS = SPACE_COUNT - SPACE_TENSORS };

typedef struct builder builder;

/* One of the public calls. Its operands are counted from its results. */
typedef struct {
    const char *name;
    const char *operands[MAX_OPERANDS + 1]; /* their names, up to a NULL */
    wick_status (*build)(builder *b);
    int results;
    unsigned optional;    /* a bit for each operand that may be NULL */
    unsigned factors;     /* a bit for each that tensor cores would read */
    bool is_element_wise; /* so it can write a result over an operand of its size */
    const struct layer_type *layer;
} operation;

/* Signatures are compared as bytes, so none of these has padding. */
typedef struct {
    int64_t whole[7];
    double real[2];
} call_settings;

typedef struct {
    wick_shape shape;
    int32_t type, is_given;
} operand_form;

typedef struct {
    const operation *operation;
    int64_t allows_tf32;
    call_settings settings;
    operand_form operands[MAX_OPERANDS]; /* only the operation's own are set */
} signature;

/* Plans the call unless the cache has it, and queues it. */
wick_status run_call(const operation *o, const wick_tensor *const *tensors, call_settings settings);
void forget_calls(wick_context *context);

#define OPERANDS(...) ((const wick_tensor *const[]){__VA_ARGS__})
