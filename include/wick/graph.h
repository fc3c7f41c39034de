/* A graph says what a network computes. It holds no weights; wick_model_new makes a model of it.
 *
 * The calls that build a graph return no status. The graph remembers its first mistake, ignores what follows, and
 * wick_model_new reports it. A NULL graph counts as a failed allocation. Shapes leave out the batch. */
#ifndef WICK_GRAPH_H
#define WICK_GRAPH_H

#include <wick/base.h>

/* One layer's output. It belongs to the graph that returned it. */
typedef struct wick_node {
    int32_t id;
} wick_node;

/* An empty graph, or NULL without memory. Free it with wick_graph_free, which accepts NULL. */
WICK_API wick_graph *wick_graph_new(void);
WICK_API void wick_graph_free(wick_graph *graph);

/* Makes a graph from a model description in JSON (docs/layers.md). On success you own *graph. */
WICK_API wick_status wick_graph_from_json(wick_graph **graph, const char *text);

/* An input of real numbers: features, or the targets of a regression. Dimensions may be WICK_VARIABLE. */
WICK_API wick_node wick_input(wick_graph *graph, const char *name, wick_shape shape);

/* An input of class numbers from 0. It takes its shape from the loss that reads it. */
WICK_API wick_node wick_labels(wick_graph *graph, const char *name);

/* Names a node, so that buffers and its parameters ("NAME.weight") can refer to it, and returns it.
 * A name is up to 255 bytes of UTF-8 without '/' or control characters. The default is like "dense_2". */
WICK_API wick_node wick_name(wick_graph *graph, wick_node node, const char *name);

/* Appends a node to the model's outputs. Without this call, the output is the prediction that the first loss reads,
 * or the last node when there is no loss. Any node can also be asked for by name. */
WICK_API wick_node wick_output(wick_graph *graph, wick_node node);

/* Adds weight * mean(node) to what training minimizes. A loss layer starts with weight 1; this call changes it, and a
 * weight of 0 takes the node out. A graph may have 16 losses. */
WICK_API wick_node wick_minimize(wick_graph *graph, wick_node node, double weight);

/* Applies the layers that lead from `from` to `to` once more, to `input`, with the same weights.
 * Returns the counterpart of `to`. */
WICK_API wick_node wick_reapply(wick_graph *graph, wick_node from, wick_node to, wick_node input);

typedef struct wick_reuse_options {
    bool detach; /* no gradient reaches the weights through this use, as a policy's loss must not train its critic */
    /* Above 0, this use has untrained copies of the weights, as a target network does. They start equal, and after
     * each update move this share of the way to the weights. */
    double trail;
} wick_reuse_options;

/* wick_reapply with options. They do not cover what those layers read from the side, such as a wick_parameter. */
WICK_API wick_node wick_reuse_sized(wick_graph *graph, wick_node from, wick_node to, wick_node input,
                                    const wick_reuse_options *options, size_t size);
static inline wick_node wick_reuse(wick_graph *graph, wick_node from, wick_node to, wick_node input,
                                   const wick_reuse_options *options) {
    return wick_reuse_sized(graph, from, to, input, options, sizeof *options);
}

#endif
