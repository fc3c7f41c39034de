/* Where PyTorch keeps each value of a parameter. Its images are channels first and wick's are channels last, which
 * reorders a convolution's weights, and those of any layer that works on a flattened image. */
#pragma once

#include "graph/graph.h"

/* What is known of each node. Flat nodes whose values line up, as across a ReLU or a sum, form a set. */
typedef struct {
    bool keeps_order; /* set by the caller: this flatten or reshape is channels last in PyTorch too */
    bool is_image;
    int parent; /* leads to the root of the node's set */
    int image;  /* of a root: the image that the set is a flat form of, or -1 */
    int concat; /* of a root: a concatenation in the set, or -1 */
} node_order;

/* Fills in one entry for each node. */
wick_status torch_find_orders(const wick_graph *graph, node_order *orders);

/* One parameter in a file, with the first axis as rows and the others as columns. */
typedef struct {
    const wick_graph *graph;
    const node_order *orders; /* NULL: the file has wick's layout */
    const parameter *parameter;
    bool transposed; /* a matrix is stored the other way round */
} file_layout;

wick_shape layout_shape(const file_layout *layout);
/* Copies between wick's order and the file's. */
wick_status layout_rearrange(const file_layout *layout, wick_type type, bool to_file, const char *from, char *to);
