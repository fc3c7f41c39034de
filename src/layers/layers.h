/* The table of layers. A new layer is one file in this folder and one row here. */
#pragma once

#include "graph/graph.h"

#define LAYERS(X)           \
    X(input)                \
    X(labels)               \
    X(tokens)               \
    X(embedding)            \
    X(positions)            \
    X(attention)            \
    X(layernorm)            \
    X(rmsnorm)              \
    X(dense)                \
    X(conv1d)               \
    X(conv2d)               \
    X(conv_transpose1d)     \
    X(conv_transpose2d)     \
    X(maxpool)              \
    X(avgpool)              \
    X(global_avgpool)       \
    X(upsample)             \
    X(batchnorm)            \
    X(groupnorm)            \
    X(random_crop)          \
    X(random_flip)          \
    X(relu)                 \
    X(leaky_relu)           \
    X(sigmoid)              \
    X(tanh)                 \
    X(swish)                \
    X(gelu)                 \
    X(sine)                 \
    X(softplus)             \
    X(elu)                  \
    X(frequencies)          \
    X(softmax)              \
    X(flatten)              \
    X(reshape)              \
    X(add)                  \
    X(multiply)             \
    X(concat)               \
    X(dropout)              \
    X(scale)                \
    X(standardize)          \
    X(parameter)            \
    X(constant)             \
    X(normal)               \
    X(uniform)              \
    X(stop_gradient)        \
    X(subtract)             \
    X(divide)               \
    X(minimum)              \
    X(maximum)              \
    X(square)               \
    X(sqrt)                 \
    X(exp)                  \
    X(log)                  \
    X(abs)                  \
    X(clamp)                \
    X(log_softmax)          \
    X(pick)                 \
    X(slice)                \
    X(transpose)            \
    X(matmul)               \
    X(sum)                  \
    X(mean)                 \
    X(max)                  \
    X(derivative)           \
    X(cross_entropy)        \
    X(mse)                  \
    X(l1)                   \
    X(huber)                \
    X(binary_cross_entropy) \
    X(soft_cross_entropy)

#define X(name) extern const layer_type name##_layer;
LAYERS(X)
#undef X

/* Both in the order of the table; the names end with NULL. */
extern const layer_type *const layer_types[];
extern const char *const layer_names[];

/* A tensor of `batch` samples as a matrix. */
static inline int64_t matrix_rows(const wick_shape *shape, int64_t batch) {
    return batch * (shape_size(shape) / shape_last(shape));
}

/* Gives a value the matrix form of the layer's output. */
static inline value_id as_output(const layer_call *call, value_id x) {
    return program_reshape(call->program, x, matrix_rows(&call->shape, call->query.batch), shape_last(&call->shape));
}

static inline value_id new_output(const layer_call *call) {
    return program_value(call->program, matrix_rows(&call->shape, call->query.batch), shape_last(&call->shape));
}

/* Each row's position in its sequence, plus an offset. */
static inline value_id positions_of(const layer_call *call, const wick_shape *sequence, int64_t offset) {
    int64_t length = sequence->dims[sequence->rank - 2];
    return program_positions(call->program, matrix_rows(sequence, call->query.batch), length, offset,
                             call->cache != NULL);
}

/* An op's scalars for dropout at a rate, which is 0 outside training. */
static inline void set_dropout(const layer_call *call, op *o, double rate) {
    o->index = call->node;
    o->scalar[0] = call->query.training ? rate : 0;
    o->scalar[1] = o->scalar[0] < 1 ? 1 / (1 - o->scalar[0]) : 0;
}

/* Float32 holds every position below this. */
enum { MAX_CONTEXT = 1 << 24 };

/* The most tokens that an input's sequences may have, or 0 if it is no such input; and the least of a graph's. */
int64_t node_context(const node *n);
int64_t graph_context(const wick_graph *graph);
wick_status check_sequence(const wick_shape *shape);
wick_status check_fixed_width(const wick_shape *shape);
