/* A model is a graph with weights, optimizers and a device. */
#ifndef WICK_MODEL_H
#define WICK_MODEL_H

#include <wick/base.h>

typedef enum wick_precision {
    WICK_F32,  /* true float32 */
    WICK_BF16, /* bfloat16 products with float32 sums and weights; float32 on the CPU */
    WICK_F64,
    WICK_TF32, /* float32, but products round their operands to 11 bits; float32 on the CPU */
    WICK_F16,  /* as bf16, with float16 products and a loss scale that adapts; float32 on the CPU */
    WICK_I8    /* as bf16, but dense layers predict, evaluate and generate in int8; float32 on the CPU */
} wick_precision;

/* "f32", "bf16" and so on, or NULL for a value past the last precision. */
WICK_API const char *wick_precision_name(wick_precision precision);

/* Switches for finding faults. None changes a result by more than rounding. */
enum {
    WICK_NO_FUSION = 1,       /* one launch for each op */
    WICK_NO_EARLY_LAUNCH = 2, /* a kernel starts only when the one before has ended */
    WICK_NO_REPLAY = 4,       /* no CUDA graphs */
    WICK_GUARD_MEMORY = 8     /* fills scratch with NaN before each run; checks guard bytes around it afterwards */
};

/* Your source of GPU memory, in place of wick's pool. A model on the CPU does not use it. Both functions are called on
 * the thread that uses the model, with the primary context of GPU number `gpu` current. */
typedef struct wick_allocator {
    /* Memory that is aligned to 256 bytes and that no queued work uses, or NULL if there is none. */
    void *(*allocate)(size_t bytes, int gpu, void *user);
    /* The model's stream is idle, so the memory can be reused at once. */
    void (*release)(void *memory, int gpu, void *user);
    void *user;
} wick_allocator;

typedef struct wick_model_options {
    /* "cpu", "cuda", "cuda:N" or the default, "auto": the GPU that this thread is using, else the one with the most
     * free memory, else the CPU. */
    const char *device;
    wick_precision precision;
    int32_t threads; /* on the CPU, and to gather streamed data; 1 starts none; default: the processors available, at
                        most 16 */
    uint64_t seed;   /* for initial weights, dropout and shuffling */
    /* Allocates up front for this many samples, and refuses a larger training batch. Default: grows as needed. */
    int64_t max_batch;
    /* Your cudaStream_t, which must outlive the model. Default: a stream of the model's own, which is ordered with
     * CUDA's legacy default stream. */
    void *stream;
    uint64_t debug; /* a sum of the switches above */
    wick_allocator allocator;
    /* wick_step, wick_accumulate and wick_fit compute cheap values again in the backward pass instead of keeping them.
     * That takes longer, and changes results only by rounding. */
    bool saves_memory;
} wick_model_options;

/* Makes a model with fresh weights, or reports the graph's first mistake. The graph is copied. You own *model. */
WICK_API wick_status wick_model_new_sized(wick_model **model, const wick_graph *graph,
                                          const wick_model_options *options, size_t size);
static inline wick_status wick_model_new(wick_model **model, const wick_graph *graph,
                                         const wick_model_options *options) {
    return wick_model_new_sized(model, graph, options, sizeof *options);
}

/* Makes a model that predicts, evaluates and generates with the very weights of `from`, so that each of many threads
 * can have one. It has its own stream, threads and scratch memory, and the device, precision and debug switches of
 * `from`. Until it is freed, calls that would change the weights are refused. The two may be freed in any order and on
 * any threads; the stream and the allocator of `from` must last until both are. You own *model. */
WICK_API wick_status wick_model_share_sized(wick_model **model, wick_model *from, const wick_model_options *options,
                                            size_t size);
static inline wick_status wick_model_share(wick_model **model, wick_model *from, const wick_model_options *options) {
    return wick_model_share_sized(model, from, options, sizeof *options);
}

/* Bytes on a model's device. Each includes the weights. On a GPU, add a copy of the host buffers that a call is given,
 * and 32 MiB for a model with large products. */
typedef struct wick_memory_needs {
    int64_t weight_bytes;
    int64_t predict_bytes;
    int64_t step_bytes;     /* for wick_step and wick_fit, without the data; 0 without a loss */
    int64_t reserved_bytes; /* what a max_batch of this size allocates up front */
} wick_memory_needs;

/* What a model of this graph and these options would need for a batch (0: wick_fit's default), without allocating it.
 * Tokens count with their context, and other variable dimensions as 64. */
WICK_API wick_status wick_get_memory_needs_sized(const wick_graph *graph, const wick_model_options *options,
                                                 size_t options_size, int64_t batch, wick_memory_needs *needs,
                                                 size_t size);
static inline wick_status wick_get_memory_needs(const wick_graph *graph, const wick_model_options *options,
                                                int64_t batch, wick_memory_needs *needs) {
    return wick_get_memory_needs_sized(graph, options, sizeof *options, batch, needs, sizeof *needs);
}

/* Waits for the model's work and frees it. Accepts NULL. */
WICK_API void wick_model_free(wick_model *model);

/* Waits for the model's work. Like every call that waits, it then reports the first fault that no call has reported
 * yet (WICK_BAD_LABEL or WICK_NOT_FINITE, with the step's number). The model stays usable. */
WICK_API wick_status wick_sync(wick_model *model);

/* The strings below belong to the model. */
typedef struct wick_model_info {
    const char *device;       /* "cpu" or "cuda:N" */
    const char *device_name;  /* such as "NVIDIA H100 80GB HBM3" */
    wick_precision precision; /* the one that the device computes in */
    int32_t inputs, outputs, layers, parameters;
    int64_t steps;  /* training steps so far, skipped ones too */
    int64_t epochs; /* whole passes of wick_fit so far */
} wick_model_info;

WICK_API wick_status wick_get_info_sized(const wick_model *model, wick_model_info *info, size_t size);
static inline wick_status wick_get_info(const wick_model *model, wick_model_info *info) {
    return wick_get_info_sized(model, info, sizeof *info);
}

typedef enum wick_item_kind { WICK_INPUT, WICK_OUTPUT, WICK_LAYER, WICK_PARAMETER } wick_item_kind;

typedef struct wick_item {
    const char *name;
    const char *type; /* the layer's, as in JSON */
    wick_shape shape; /* without the batch */
    bool is_target;   /* an input that no output depends on */
    bool is_trainable;
    int64_t weights;     /* the values in this parameter, or in the layer's own parameters */
    const int32_t *from; /* the layers that it reads, by their index; they belong to the model */
    int64_t from_count;
} wick_item;

/* Describes one of a model's inputs, outputs, layers or parameters. wick_model_info has their counts. */
WICK_API wick_status wick_get_item_sized(const wick_model *model, wick_item_kind kind, int index, wick_item *item,
                                         size_t size);
static inline wick_status wick_get_item(const wick_model *model, wick_item_kind kind, int index, wick_item *item) {
    return wick_get_item_sized(model, kind, index, item, sizeof *item);
}

/* Read and write the parameter that the buffer names. The buffer has the parameter's shape, with no batch. Reading
 * into host memory waits. The gradient is what wick_backward has added up since the last update. */
WICK_API wick_status wick_read_parameter(wick_model *model, const wick_buffer *buffer);
WICK_API wick_status wick_read_gradient(wick_model *model, const wick_buffer *buffer);
WICK_API wick_status wick_write_parameter(wick_model *model, const wick_buffer *buffer);

/* The launches and the memory of one training step (of one prediction, without a loss), as lines of text. A batch of
 * 0 means wick_fit's default. The text belongs to the model and lasts until this function's next call. */
WICK_API wick_status wick_describe_plan(wick_model *model, int64_t batch, const char **text);

typedef enum wick_prediction {
    WICK_RAW,           /* the node's values */
    WICK_PROBABILITIES, /* their softmax along the last axis */
    WICK_CLASSES        /* the place of the largest along the last axis, so one dimension fewer */
} wick_prediction;

/* Runs the model in eval mode on any number of samples. It needs only the inputs that the outputs depend on, and
 * disturbs nothing in training. It waits if an output is in host memory. */
WICK_API wick_status wick_predict(wick_model *model, const wick_buffer *inputs, int input_count,
                                  const wick_buffer *outputs, int output_count, wick_prediction form);

/* The shape, batch first, that a node (NULL: the first output) has for these inputs. */
WICK_API wick_status wick_output_shape(wick_model *model, const wick_buffer *inputs, int input_count, const char *name,
                                       wick_shape *shape);

#endif
