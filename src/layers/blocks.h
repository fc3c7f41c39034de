/* Blocks: one call or one JSON entry that adds several of the public layers. A graph keeps only those. */
#pragma once

#include "layers/weights.h"

typedef struct {
    int64_t heads, key_heads, hidden;
    bool causal, rms_norm;
    int feed_forward;
    double dropout, rotary;
    weights_config weights;
    wick_init residual_init;
} block_config;

typedef struct block block;

typedef struct {
    const char *name;
    const field *fields;
    int max_inputs; /* the second is lengths */
    wick_node (*build)(const block *b, wick_node x);
} block_type;

/* Ends with one that has no name. */
extern const block_type block_types[];

wick_node block_add(wick_graph *graph, const block_type *type, const block_config *config, wick_node x,
                    wick_node lengths, const char *name);
