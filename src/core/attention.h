/* The sizes of an OP_ATTENTION. A row of its operands is one position of one sample, with the heads side by side. */
#pragma once

#include <stdint.h>

typedef struct {
    int32_t samples, queries, keys; /* the last two are positions in a sample */
    int32_t heads, key_heads, size; /* neighbouring heads share a key head */
    int32_t key_column;             /* where the keys start in their operand; the values follow them */
    int32_t is_causal;
} attention_form;

enum { MAX_HEAD_SIZE = 128, MAX_HEADS = 1 << 14 };

typedef enum {
    ATTENTION_QUERIES,
    ATTENTION_KEYS,     /* and values; may be the same value as the queries */
    ATTENTION_GRADIENT, /* backwards: of the result */
    ATTENTION_TOTALS,   /* backwards: the forward op's out1 */
    ATTENTION_DOTS,     /* backwards: OP_HEAD_DOTS of the result and its gradient */
    ATTENTION_LENGTHS   /* optional: how many keys count in each sample */
} attention_operand;
