/* The layers. Each call adds one node to a graph. Formulas and defaults are PyTorch's. */
#ifndef WICK_LAYERS_H
#define WICK_LAYERS_H

#include <wick/graph.h>

typedef enum wick_init_kind {
    WICK_INIT_DEFAULT, /* the layer's own */
    WICK_INIT_CONSTANT,
    WICK_INIT_UNIFORM,
    WICK_INIT_NORMAL,
    WICK_INIT_XAVIER_UNIFORM,
    WICK_INIT_XAVIER_NORMAL,
    WICK_INIT_KAIMING_UNIFORM,
    WICK_INIT_KAIMING_NORMAL,
    WICK_INIT_ORTHOGONAL
} wick_init_kind;

/* How a parameter starts. Make one with the functions below. */
typedef struct wick_init {
    wick_init_kind kind;
    double first, second;
} wick_init;

static inline wick_init wick_make_init(wick_init_kind kind, double first, double second) {
    wick_init init = {kind, first, second};
    return init;
}
static inline wick_init wick_init_constant(double value) { return wick_make_init(WICK_INIT_CONSTANT, value, 0); }
static inline wick_init wick_init_uniform(double low, double high) {
    return wick_make_init(WICK_INIT_UNIFORM, low, high);
}
static inline wick_init wick_init_normal(double mean, double std) {
    return wick_make_init(WICK_INIT_NORMAL, mean, std);
}
static inline wick_init wick_init_xavier_uniform(double gain) {
    return wick_make_init(WICK_INIT_XAVIER_UNIFORM, gain, 0);
}
static inline wick_init wick_init_xavier_normal(double gain) {
    return wick_make_init(WICK_INIT_XAVIER_NORMAL, gain, 0);
}
/* `slope` is that of the leaky ReLU that follows, or 0 for a ReLU. */
static inline wick_init wick_init_kaiming_uniform(double slope) {
    return wick_make_init(WICK_INIT_KAIMING_UNIFORM, slope, 0);
}
static inline wick_init wick_init_kaiming_normal(double slope) {
    return wick_make_init(WICK_INIT_KAIMING_NORMAL, slope, 0);
}
static inline wick_init wick_init_orthogonal(double gain) { return wick_make_init(WICK_INIT_ORTHOGONAL, gain, 0); }

typedef struct wick_dense_options {
    const char *name;
    bool no_bias;
    bool frozen;         /* training leaves the parameters as they are */
    wick_init init;      /* default: uniform within 1 / sqrt(inputs) */
    wick_init bias_init; /* the same default */
} wick_dense_options;

/* x * weight^T + bias along the last axis. "weight" is (units, inputs) and "bias" is (units). */
WICK_API wick_node wick_dense_sized(wick_graph *graph, wick_node x, int64_t units, const wick_dense_options *options,
                                    size_t size);
static inline wick_node wick_dense(wick_graph *graph, wick_node x, int64_t units, const wick_dense_options *options) {
    return wick_dense_sized(graph, x, units, options, sizeof *options);
}

WICK_API wick_node wick_relu(wick_graph *graph, wick_node x);
WICK_API wick_node wick_leaky_relu(wick_graph *graph, wick_node x, double slope); /* slope >= 0 */
WICK_API wick_node wick_sigmoid(wick_graph *graph, wick_node x);
WICK_API wick_node wick_tanh(wick_graph *graph, wick_node x);
WICK_API wick_node wick_swish(wick_graph *graph, wick_node x);                  /* x * sigmoid(x), also called SiLU */
WICK_API wick_node wick_gelu(wick_graph *graph, wick_node x);                   /* exact */
WICK_API wick_node wick_gelu_tanh(wick_graph *graph, wick_node x);              /* the tanh approximation */
WICK_API wick_node wick_softmax(wick_graph *graph, wick_node x);                /* along the last axis */
WICK_API wick_node wick_softplus(wick_graph *graph, wick_node x);               /* log(1 + exp(x)) */
WICK_API wick_node wick_elu(wick_graph *graph, wick_node x, double alpha);      /* alpha >= 0; PyTorch's default is 1 */
WICK_API wick_node wick_sine(wick_graph *graph, wick_node x, double frequency); /* sin(frequency * x) */

/* Replaces each value along the last axis with sin(2^i * pi * x) and cos(2^i * pi * x) for i from 0, in 1 to 24
 * octaves. */
WICK_API wick_node wick_frequencies(wick_graph *graph, wick_node x, int64_t octaves);

WICK_API wick_node wick_flatten(wick_graph *graph, wick_node x);
/* One dimension may be WICK_VARIABLE; it takes what is left. */
WICK_API wick_node wick_reshape(wick_graph *graph, wick_node x, wick_shape shape);

/* Element by element, on shapes that broadcast. wick/general.h has more of these. */
WICK_API wick_node wick_add(wick_graph *graph, wick_node a, wick_node b);
WICK_API wick_node wick_multiply(wick_graph *graph, wick_node a, wick_node b);

/* Joins nodes along an axis of the sample; -1 is the last. */
WICK_API wick_node wick_concat(wick_graph *graph, const wick_node *nodes, int count, int axis);

/* In training, zeroes each value with probability `rate` and divides the others by 1 - rate. */
WICK_API wick_node wick_dropout(wick_graph *graph, wick_node x, double rate);

/* x * scale + shift. Raw inputs are scaled at full precision, before any rounding to 16 bits. */
WICK_API wick_node wick_scale(wick_graph *graph, wick_node x, double scale, double shift);

/* (x - mean) / std, with `count` values of each: one for every place along the last axis. They are kept as the
 * untrained parameters "mean" and "std". */
WICK_API wick_node wick_standardize(wick_graph *graph, wick_node x, const double *mean, const double *std,
                                    int64_t count);

typedef struct wick_loss_options {
    const char *name;
    bool ignores; /* cross-entropy: the mean leaves out the vectors whose label is `ignore`; with none left it is 0 */
    int64_t ignore;
    double smoothing; /* cross-entropy: the share of each target that is spread over all classes */
    double delta;     /* Huber: where it turns from a square into a line; default 1 */
    /* A factor for each sample's loss, or for each vector's. The mean's divisor stays as it is. */
    wick_node sample_weights;
    /* Cross-entropy: a factor for each class, such as a wick_constant. With labels, the mean's divisor is the sum of
     * their classes' factors. */
    wick_node class_weights;
} wick_loss_options;

/* A loss node holds one value for each vector along the last axis, and training minimizes their mean. */

/* Softmax cross-entropy of raw scores against wick_labels, or against any node of probabilities. */
WICK_API wick_node wick_cross_entropy_sized(wick_graph *graph, wick_node logits, wick_node labels,
                                            const wick_loss_options *options, size_t size);
static inline wick_node wick_cross_entropy(wick_graph *graph, wick_node logits, wick_node labels,
                                           const wick_loss_options *options) {
    return wick_cross_entropy_sized(graph, logits, labels, options, sizeof *options);
}

/* Mean squared error. */
WICK_API wick_node wick_mse_sized(wick_graph *graph, wick_node prediction, wick_node target,
                                  const wick_loss_options *options, size_t size);
static inline wick_node wick_mse(wick_graph *graph, wick_node prediction, wick_node target,
                                 const wick_loss_options *options) {
    return wick_mse_sized(graph, prediction, target, options, sizeof *options);
}

/* Mean absolute error. */
WICK_API wick_node wick_l1_sized(wick_graph *graph, wick_node prediction, wick_node target,
                                 const wick_loss_options *options, size_t size);
static inline wick_node wick_l1(wick_graph *graph, wick_node prediction, wick_node target,
                                const wick_loss_options *options) {
    return wick_l1_sized(graph, prediction, target, options, sizeof *options);
}

/* Half the squared error up to `delta`, and a straight line beyond. */
WICK_API wick_node wick_huber_sized(wick_graph *graph, wick_node prediction, wick_node target,
                                    const wick_loss_options *options, size_t size);
static inline wick_node wick_huber(wick_graph *graph, wick_node prediction, wick_node target,
                                   const wick_loss_options *options) {
    return wick_huber_sized(graph, prediction, target, options, sizeof *options);
}

/* Of raw scores, before any sigmoid, against probabilities. */
WICK_API wick_node wick_binary_cross_entropy_sized(wick_graph *graph, wick_node prediction, wick_node target,
                                                   const wick_loss_options *options, size_t size);
static inline wick_node wick_binary_cross_entropy(wick_graph *graph, wick_node prediction, wick_node target,
                                                  const wick_loss_options *options) {
    return wick_binary_cross_entropy_sized(graph, prediction, target, options, sizeof *options);
}

#endif
