/* Your own activations, losses and layers (docs/custom-kernels.md).
 *
 * Register a type once, from any thread. It lasts as long as the process, and its name then works in wick_custom, in
 * JSON and in checkpoints, which hold the name and never the code. The name of a type, a parameter or a setting is a C
 * identifier of up to 40 bytes. A type's name must not be in use. */
#ifndef WICK_CUSTOM_H
#define WICK_CUSTOM_H

#include <wick/kernel.h>
#include <wick/layers.h>

/* An element-wise function of x, such as "x * tanh(softplus(x))", and its derivative (NULL: worked out from the
 * formula). It becomes wick's own ops, so it needs no compiler, fuses with its neighbours and runs on every device. */
WICK_API wick_status wick_register_activation(const char *type, const char *formula, const char *derivative);

/* The same for a loss: the mean of a formula of the prediction x and the target y. The derivative is with respect to x.
 * Its inputs are those two and, optionally, sample weights. */
WICK_API wick_status wick_register_loss(const char *type, const char *formula, const char *derivative);

enum { WICK_MAX_LAYER_INPUTS = 3, WICK_MAX_LAYER_PARAMETERS = 4, WICK_MAX_LAYER_SETTINGS = 8 };

/* A tensor as a matrix: its last axis gives the columns, and all others, batch first, the rows. Whatever lies between
 * the end of a row and the next one may be overwritten, and must not be read. */
typedef struct wick_operand {
    void *data;                 /* NULL, with no rows: this call does not have it */
    int64_t rows, cols, stride; /* the stride is in elements, from one row to the next */
    wick_shape shape;           /* of one sample, or of the parameter */
    wick_type type;             /* float64 if the model computes in that, else float32 */
} wick_operand;

/* An element, in either type. For the host's memory only. */
static inline double wick_operand_get(const wick_operand *operand, int64_t row, int64_t col) {
    int64_t at = row * operand->stride + col;
    return operand->type == WICK_FLOAT64 ? ((const double *)operand->data)[at]
                                         : (double)((const float *)operand->data)[at];
}
static inline void wick_operand_set(const wick_operand *operand, int64_t row, int64_t col, double value) {
    int64_t at = row * operand->stride + col;
    if (operand->type == WICK_FLOAT64)
        ((double *)operand->data)[at] = value;
    else
        ((float *)operand->data)[at] = (float)value;
}

/* Forwards, set all of the output. Backwards, set (do not add to) all of each gradient that has rows; one pass may ask
 * for them in two calls. Write nothing else. It all belongs to wick and lasts for the call. */
typedef struct wick_layer_call {
    wick_operand inputs[WICK_MAX_LAYER_INPUTS], parameters[WICK_MAX_LAYER_PARAMETERS], output;
    wick_operand output_gradient; /* this and the next two are for the backward pass */
    wick_operand input_gradients[WICK_MAX_LAYER_INPUTS], parameter_gradients[WICK_MAX_LAYER_PARAMETERS];
    int64_t batch;
    bool training;
    const double *settings;
    void *stream; /* on a GPU, the cudaStream_t for your work; its context is current. NULL on the CPU */
    void *user;
} wick_layer_call;

/* It is called on the thread that uses the model, so by several at once if several models have the layer, and must not
 * call wick on that model. A failure ends the pass before any update, and comes back with the layer's name. */
typedef wick_status (*wick_layer_function)(const wick_layer_call *call);

/* Sets the message for a failure in one of your functions, and returns the status. */
WICK_API wick_status wick_fail(wick_status status, const char *message);

/* A question to a shape rule. The answers start as the first input's shape, and its last dimension for each parameter.
 * An input's dimension may be WICK_VARIABLE while the graph is built; the rule is asked again with the real one. */
typedef struct wick_layer_shapes {
    const wick_shape *inputs;
    const double *settings;
    void *user;
    wick_shape output, parameters[WICK_MAX_LAYER_PARAMETERS];
} wick_layer_shapes;

typedef struct wick_layer_parameter {
    const char *name; /* a model calls it "LAYER.name" */
    wick_init init;   /* default: uniform within 1 / sqrt(its values / its first dimension), as in a dense layer */
} wick_layer_parameter;

typedef struct wick_layer_definition {
    int32_t inputs;                                             /* default 1 */
    wick_layer_parameter parameters[WICK_MAX_LAYER_PARAMETERS]; /* up to the first without a name */
    const char *settings[WICK_MAX_LAYER_SETTINGS];              /* names for numbers that each use of it gives */
    wick_status (*shapes)(wick_layer_shapes *shapes);           /* default: the inputs must all have one shape */
    wick_layer_function cpu_forward, cpu_backward;
    /* On a GPU, either functions that are given device pointers and queue work on the stream, */
    wick_layer_function gpu_forward, gpu_backward;
    /* or CUDA source with the device functions `forward` and `backward`, whose launches are replayed like wick's own.
     * It is compiled when a model first runs it on a shape. */
    const char *source;
    const char *const *options; /* NVRTC's; the list ends with NULL */
    /* May change a launch of the source, which starts as blocks of 256 with a thread for each value of the largest
     * result. The answer must depend on the call's sizes alone, and its stream is ignored. */
    void (*choose_launch)(const wick_layer_call *call, wick_launch_options *launch);
    bool has_a_kink; /* its slope jumps, as a ReLU's does, which wick_gradcheck then allows for */
    void *user;      /* handed to all of your functions; it must outlive the graphs and models that have the layer */
} wick_layer_definition;

/* The definition and its texts are copied. On a device that it has no code for, wick_model_new and any run are refused.
 */
WICK_API wick_status wick_register_layer_sized(const char *type, const wick_layer_definition *definition, size_t size);
static inline wick_status wick_register_layer(const char *type, const wick_layer_definition *definition) {
    return wick_register_layer_sized(type, definition, sizeof *definition);
}

typedef struct wick_custom_options {
    const char *name;
    bool frozen;                              /* training leaves the parameters as they are */
    double settings[WICK_MAX_LAYER_SETTINGS]; /* in the definition's order */
} wick_custom_options;

/* Adds a node of a registered type. */
WICK_API wick_node wick_custom_sized(wick_graph *graph, const char *type, const wick_node *inputs, int count,
                                     const wick_custom_options *options, size_t size);
static inline wick_node wick_custom(wick_graph *graph, const char *type, const wick_node *inputs, int count,
                                    const wick_custom_options *options) {
    return wick_custom_sized(graph, type, inputs, count, options, sizeof *options);
}

#endif
