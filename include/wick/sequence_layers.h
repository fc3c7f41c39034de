/* Layers for sequences, (length, width): embeddings, attention, and the blocks of a transformer. */
#ifndef WICK_SEQUENCE_LAYERS_H
#define WICK_SEQUENCE_LAYERS_H

#include <wick/image_layers.h>

/* An input of up to `context` tokens for each sample, as numbers from 0. The length may change from call to call. */
WICK_API wick_node wick_tokens(wick_graph *graph, const char *name, int64_t context);

typedef struct wick_embedding_options {
    const char *name;
    bool frozen;
    wick_init init; /* default: normal, with a deviation of 1 */
} wick_embedding_options;

/* A vector for each of wick_tokens or wick_labels. "weight" is (vocabulary, width). */
WICK_API wick_node wick_embedding_sized(wick_graph *graph, wick_node tokens, int64_t vocabulary, int64_t width,
                                        const wick_embedding_options *options, size_t size);
static inline wick_node wick_embedding(wick_graph *graph, wick_node tokens, int64_t vocabulary, int64_t width,
                                       const wick_embedding_options *options) {
    return wick_embedding_sized(graph, tokens, vocabulary, width, options, sizeof *options);
}

/* Adds a learned vector for each position. "weight" is (context, width). */
WICK_API wick_node wick_positions_sized(wick_graph *graph, wick_node x, int64_t context,
                                        const wick_embedding_options *options, size_t size);
static inline wick_node wick_positions(wick_graph *graph, wick_node x, int64_t context,
                                       const wick_embedding_options *options) {
    return wick_positions_sized(graph, x, context, options, sizeof *options);
}

/* Scores for each token of a vocabulary: a dense layer without a bias whose weight is an embedding's. */
WICK_API wick_node wick_tied_output(wick_graph *graph, wick_node x, wick_node embedding);

typedef struct wick_row_norm_options {
    const char *name;
    bool no_affine; /* leaves out "weight" and "bias" */
    bool no_bias;   /* RMS norm never has one */
    bool frozen;
    double epsilon; /* default 1e-5 */
} wick_row_norm_options;

/* Both work along the last axis. */
WICK_API wick_node wick_layernorm_sized(wick_graph *graph, wick_node x, const wick_row_norm_options *options,
                                        size_t size);
static inline wick_node wick_layernorm(wick_graph *graph, wick_node x, const wick_row_norm_options *options) {
    return wick_layernorm_sized(graph, x, options, sizeof *options);
}

WICK_API wick_node wick_rmsnorm_sized(wick_graph *graph, wick_node x, const wick_row_norm_options *options,
                                      size_t size);
static inline wick_node wick_rmsnorm(wick_graph *graph, wick_node x, const wick_row_norm_options *options) {
    return wick_rmsnorm_sized(graph, x, options, sizeof *options);
}

typedef struct wick_attention_options {
    const char *name;
    bool causal;       /* position i sees the keys 0 to i */
    int64_t key_heads; /* must divide the heads, whose neighbours then share keys and values; default: as many */
    double dropout;    /* of the attention weights */
    double rotary;     /* the base of rotary positions, such as 10000; default: none */
    wick_node memory;  /* for cross-attention: (other length, keys then values). x then holds the queries alone */
    wick_node lengths; /* wick_labels: how many keys count in each sample. With none, the result is 0 */
} wick_attention_options;

/* Scaled dot-product attention. It has no parameters: x is (length, queries then keys then values), as one dense layer
 * makes them, with heads of 1 to 128 values side by side. The result is as wide as the queries. */
WICK_API wick_node wick_attention_sized(wick_graph *graph, wick_node x, int64_t heads,
                                        const wick_attention_options *options, size_t size);
static inline wick_node wick_attention(wick_graph *graph, wick_node x, int64_t heads,
                                       const wick_attention_options *options) {
    return wick_attention_sized(graph, x, heads, options, sizeof *options);
}

/* The mean of each sample's first `lengths` positions, which are wick_labels; 0 where there are none. */
WICK_API wick_node wick_mean_pool(wick_graph *graph, wick_node x, wick_node lengths);

/* The gated feed-forward down(swish(gate(x)) * up(x)), from the dense layers NAME.gate, NAME.up and NAME.down. */
WICK_API wick_node wick_swiglu_sized(wick_graph *graph, wick_node x, int64_t hidden, const wick_dense_options *options,
                                     size_t size);
static inline wick_node wick_swiglu(wick_graph *graph, wick_node x, int64_t hidden, const wick_dense_options *options) {
    return wick_swiglu_sized(graph, x, hidden, options, sizeof *options);
}

typedef enum wick_feed_forward {
    WICK_FEED_GELU,
    WICK_FEED_GELU_TANH,
    WICK_FEED_RELU,
    WICK_FEED_SWIGLU
} wick_feed_forward;

typedef struct wick_transformer_options {
    const char *name; /* default: like "transformer_2" */
    bool causal;
    bool no_bias;  /* in the dense layers and the norms */
    bool rms_norm; /* in place of layer norm */
    wick_feed_forward feed_forward;
    int64_t hidden;    /* default: four times the width */
    int64_t key_heads; /* these four as in wick_attention_options */
    double dropout;    /* also after each of the two halves */
    double rotary;
    wick_node lengths;
    wick_init init, bias_init; /* default: a dense layer's */
    wick_init residual_init;   /* of NAME.out and NAME.down; default: `init` */
} wick_transformer_options;

/* A standard block: x += out(attention(qkv(norm1(x)))), then x += down(activation(up(norm2(x)))). Its layers are named
 * NAME.qkv and so on, and its result NAME. */
WICK_API wick_node wick_transformer_sized(wick_graph *graph, wick_node x, int64_t heads,
                                          const wick_transformer_options *options, size_t size);
static inline wick_node wick_transformer(wick_graph *graph, wick_node x, int64_t heads,
                                         const wick_transformer_options *options) {
    return wick_transformer_sized(graph, x, heads, options, sizeof *options);
}

#endif
