/* Nodes for writing a whole objective as a graph, so that all of it runs in the fused step.
 *
 * Operands broadcast as NumPy's do, over the shapes of a sample. An axis counts from the sample's first, or with -1
 * from its last. Parameters, constants and whatever is made of them alone have no batch, and serve every sample. */
#ifndef WICK_GENERAL_H
#define WICK_GENERAL_H

#include <wick/layers.h>

/* A trained tensor of one dimension or more, as the parameter "NAME.weight". WICK_INIT_DEFAULT means zeros. */
WICK_API wick_node wick_parameter(wick_graph *graph, const char *name, wick_shape shape, wick_init init);
/* The values, as many as the shape has, are kept as the untrained parameter "NAME.value". */
WICK_API wick_node wick_constant(wick_graph *graph, wick_shape shape, const double *values);

/* Noise with the shape and the batch of `like`: standard normal, and uniform within 0 and 1. Each pass in training
 * draws anew. Eval mode has noise too, but does not advance the draws. */
WICK_API wick_node wick_normal(wick_graph *graph, wick_node like);
WICK_API wick_node wick_uniform(wick_graph *graph, wick_node like);

WICK_API wick_node wick_stop_gradient(wick_graph *graph, wick_node x);

WICK_API wick_node wick_subtract(wick_graph *graph, wick_node a, wick_node b);
WICK_API wick_node wick_divide(wick_graph *graph, wick_node a, wick_node b);
/* Where the two are equal, each gets half of the gradient. */
WICK_API wick_node wick_minimum(wick_graph *graph, wick_node a, wick_node b);
WICK_API wick_node wick_maximum(wick_graph *graph, wick_node a, wick_node b);

WICK_API wick_node wick_square(wick_graph *graph, wick_node x);
WICK_API wick_node wick_sqrt(wick_graph *graph, wick_node x);
WICK_API wick_node wick_exp(wick_graph *graph, wick_node x);
WICK_API wick_node wick_log(wick_graph *graph, wick_node x);
WICK_API wick_node wick_abs(wick_graph *graph, wick_node x);
WICK_API wick_node wick_clamp(wick_graph *graph, wick_node x, double low, double high); /* either may be infinite */
WICK_API wick_node wick_log_softmax(wick_graph *graph, wick_node x);                    /* along the last axis */

/* The value that wick_labels name in each vector along the last axis, which is left with a length of 1. */
WICK_API wick_node wick_pick(wick_graph *graph, wick_node x, wick_node labels);
/* `count` places along an axis, from `first` on. A negative `first` counts from the end. */
WICK_API wick_node wick_slice(wick_graph *graph, wick_node x, int axis, int64_t first, int64_t count);
/* Swaps two axes. */
WICK_API wick_node wick_transpose(wick_graph *graph, wick_node x, int first, int second);

/* The matrix product of [..., m, k] or [k], and [..., k, n], whose leading dimensions broadcast. It runs on tensor
 * cores where one side is a parameter or a constant of two dimensions; otherwise it suits small matrices. */
WICK_API wick_node wick_matmul(wick_graph *graph, wick_node a, wick_node b);

/* These leave the axis with a length of 1. Places that tie for the maximum share its gradient. */
WICK_API wick_node wick_sum(wick_graph *graph, wick_node x, int axis);
WICK_API wick_node wick_mean(wick_graph *graph, wick_node x, int axis);
WICK_API wick_node wick_max(wick_graph *graph, wick_node x, int axis);

/* The derivative of the sum of y's values in each sample with respect to a wick_input, whose shape it has. It can be
 * trained through, and nested up to the third order. Only dense and element-wise layers and this header's nodes may lie
 * between the two (docs/layers.md). */
WICK_API wick_node wick_derivative(wick_graph *graph, wick_node y, wick_node input);

#endif
