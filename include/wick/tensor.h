/* The layers' kernels as single calls on tensors, without a model.
 *
 * A tensor is a dense array whose last axis varies fastest. It belongs to a context, which stands for a device and a
 * stream. One thread at a time may use a context and its tensors; different contexts may be used from different
 * threads. Rules for the calls that compute:
 *
 * - The results come first, and you make them beforehand. A result must have the shape that the call gives, except that
 *   dimensions of 1 do not count and that a flat shape fits any of its size. It may share memory with an operand.
 * - Each tensor may have any type. Arithmetic is in float32, or in float64 if a tensor is that or has integers of 32
 *   bits or more. Integer results are rounded to the nearest and saturate, and NaN becomes 0.
 * - A product whose factors are all float16, or all bfloat16, runs on a GPU's tensor cores, with sums in float32.
 * - A call queues its work on the context's stream and does not wait. It keeps no pointer to a tensor.
 * - A refused call changes nothing. After a failure of memory or of the device, only its results may have changed. */
#ifndef WICK_TENSOR_H
#define WICK_TENSOR_H

#include <wick/model.h>

typedef struct wick_context wick_context;
typedef struct wick_tensor wick_tensor;

/* Each is as in wick_model_options. WICK_GUARD_MEMORY only fills scratch with NaN before each call. */
typedef struct wick_context_options {
    const char *device;
    void *stream; /* it must outlive the context and its tensors */
    int64_t threads;
    uint64_t debug;
    wick_allocator allocator;
} wick_context_options;

/* You own *context. */
WICK_API wick_status wick_context_new_sized(wick_context **context, const wick_context_options *options, size_t size);
static inline wick_status wick_context_new(wick_context **context, const wick_context_options *options) {
    return wick_context_new_sized(context, options, sizeof *options);
}

/* The context lasts until its last tensor is freed too, and then waits for its work. Accepts NULL. */
WICK_API void wick_context_free(wick_context *context);

/* Waits for the context's work. */
WICK_API wick_status wick_context_sync(wick_context *context);

/* "cpu" or "cuda:N". The text belongs to the context. NULL for NULL. */
WICK_API const char *wick_context_device(const wick_context *context);

/* From now on, products on a GPU may round float32 factors to 11 bits, which is much faster. At first they may not. */
WICK_API wick_status wick_context_allow_tf32(wick_context *context, bool allow);

/* A tensor of zeros, with 0 to WICK_MAX_RANK dimensions and 1 to 2^31 - 1 values. You own *tensor. */
WICK_API wick_status wick_tensor_new(wick_tensor **tensor, wick_context *context, wick_shape shape, wick_type type);

/* A tensor over your memory on the context's device, which must last until the work on it is done. The address need
 * only be a multiple of an element's size, but one that is no multiple of 256 may cost each call a copy. You own
 * *tensor, and freeing it leaves the memory alone. */
WICK_API wick_status wick_tensor_wrap(wick_tensor **tensor, wick_context *context, void *data, wick_shape shape,
                                      wick_type type);

/* The same memory in another shape. One dimension may be WICK_VARIABLE; it takes what is left. You own *view, which
 * keeps the memory of a tensor from wick_tensor_new alive. */
WICK_API wick_status wick_tensor_reshape(wick_tensor **view, wick_tensor *tensor, wick_shape shape);

/* Work that is already queued on the tensor is not disturbed. Accepts NULL. */
WICK_API void wick_tensor_free(wick_tensor *tensor);

typedef struct wick_tensor_info {
    void *data; /* on the context's device; read and written in the order of its stream */
    wick_shape shape;
    wick_type type;
    int64_t bytes;
} wick_tensor_info;

WICK_API wick_status wick_get_tensor_info_sized(const wick_tensor *tensor, wick_tensor_info *info, size_t size);
static inline wick_status wick_get_tensor_info(const wick_tensor *tensor, wick_tensor_info *info) {
    return wick_get_tensor_info_sized(tensor, info, sizeof *info);
}

/* Copy all of a tensor from and to host memory of its type, whose `bytes` must be the tensor's. The memory may be
 * reused, or read, on return. Reading waits. */
WICK_API wick_status wick_tensor_write(wick_tensor *tensor, const void *from, size_t bytes);
WICK_API wick_status wick_tensor_read(const wick_tensor *tensor, void *to, size_t bytes);

/* x in the result's type. Between tensors of one type it is a copy of the bits. */
WICK_API wick_status wick_tensor_convert(wick_tensor *result, const wick_tensor *x);

/* Element by element, on shapes that broadcast as NumPy's do. */
WICK_API wick_status wick_tensor_add(wick_tensor *result, const wick_tensor *a, const wick_tensor *b);
WICK_API wick_status wick_tensor_subtract(wick_tensor *result, const wick_tensor *a, const wick_tensor *b);
WICK_API wick_status wick_tensor_multiply(wick_tensor *result, const wick_tensor *a, const wick_tensor *b);
WICK_API wick_status wick_tensor_divide(wick_tensor *result, const wick_tensor *a, const wick_tensor *b);
/* x * scale + shift. */
WICK_API wick_status wick_tensor_scale(wick_tensor *result, const wick_tensor *x, double scale, double shift);

/* As the axis of a sum, mean or maximum: all values, which leaves one. */
#define WICK_ALL_AXES INT32_MAX

/* An axis counts from the first, or with -1 from the last. A maximum keeps NaN. */
WICK_API wick_status wick_tensor_sum(wick_tensor *result, const wick_tensor *x, int axis);
WICK_API wick_status wick_tensor_mean(wick_tensor *result, const wick_tensor *x, int axis);
WICK_API wick_status wick_tensor_max(wick_tensor *result, const wick_tensor *x, int axis);

typedef struct wick_matmul_options {
    bool transpose_a, transpose_b; /* its last two axes are stored the other way round */
} wick_matmul_options;

/* The matrix product of [..., m, k] and [..., k, n], whose leading dimensions broadcast; `a` may also be [k]. Factors
 * of int8 give an exact result of int32, with k up to 131,071. */
WICK_API wick_status wick_tensor_matmul_sized(wick_tensor *result, const wick_tensor *a, const wick_tensor *b,
                                              const wick_matmul_options *options, size_t size);
static inline wick_status wick_tensor_matmul(wick_tensor *result, const wick_tensor *a, const wick_tensor *b,
                                             const wick_matmul_options *options) {
    return wick_tensor_matmul_sized(result, a, b, options, sizeof *options);
}

/* The layers of these names. A call's `parameter` is a leaky ReLU's slope, an ELU's alpha or a sine's frequency; the
 * others ignore it. */
typedef enum wick_function {
    WICK_IDENTITY,
    WICK_RELU,
    WICK_LEAKY_RELU,
    WICK_SIGMOID,
    WICK_TANH,
    WICK_SWISH,
    WICK_GELU,
    WICK_GELU_TANH,
    WICK_SOFTPLUS,
    WICK_ELU,
    WICK_SINE
} wick_function;

WICK_API wick_status wick_tensor_activate(wick_tensor *result, const wick_tensor *x, wick_function function,
                                          double parameter);
/* The function's derivative at x, times `gradient`, which has x's shape or is NULL. */
WICK_API wick_status wick_tensor_derivative(wick_tensor *result, const wick_tensor *x, const wick_tensor *gradient,
                                            wick_function function, double parameter);

/* sums = x * weight^T + bias, and result = function(sums). x is [..., inputs], the weight [units, inputs] and the bias
 * [units]. `sums` and `bias` may be NULL. */
WICK_API wick_status wick_tensor_dense(wick_tensor *result, wick_tensor *sums, const wick_tensor *x,
                                       const wick_tensor *weight, const wick_tensor *bias, wick_function function,
                                       double parameter);
/* The gradients of that call's operands, from the gradient of its result and from its sums. Any of the three may be
 * NULL, and so may `sums` with WICK_IDENTITY. */
WICK_API wick_status wick_tensor_dense_backward(wick_tensor *x_gradient, wick_tensor *weight_gradient,
                                                wick_tensor *bias_gradient, const wick_tensor *gradient,
                                                const wick_tensor *sums, const wick_tensor *x,
                                                const wick_tensor *weight, wick_function function, double parameter);

/* Both work along the last axis. `weight` and `bias` are as long as that, or NULL. An epsilon of 0 means 1e-5. */
WICK_API wick_status wick_tensor_softmax(wick_tensor *result, const wick_tensor *x);
WICK_API wick_status wick_tensor_layernorm(wick_tensor *result, const wick_tensor *x, const wick_tensor *weight,
                                           const wick_tensor *bias, double epsilon);

/* Pairs are for the height and the width. */
typedef struct wick_tensor_conv_options {
    int64_t stride[2], padding[2], dilation[2]; /* default: 1, 0 and 1; a padding may be WICK_SAME */
    int64_t groups;                             /* default 1 */
} wick_tensor_conv_options;

/* x is [batch, height, width, channels], the weight [filters, kernel height, kernel width, channels / groups], and the
 * bias [filters] or NULL. */
WICK_API wick_status wick_tensor_conv2d_sized(wick_tensor *result, const wick_tensor *x, const wick_tensor *weight,
                                              const wick_tensor *bias, const wick_tensor_conv_options *options,
                                              size_t size);
static inline wick_status wick_tensor_conv2d(wick_tensor *result, const wick_tensor *x, const wick_tensor *weight,
                                             const wick_tensor *bias, const wick_tensor_conv_options *options) {
    return wick_tensor_conv2d_sized(result, x, weight, bias, options, sizeof *options);
}

/* As in wick_attention_options. */
typedef struct wick_tensor_attention_options {
    bool causal;
    int64_t key_heads;
} wick_tensor_attention_options;

/* Scaled dot-product attention. Each tensor is [batch, length, heads side by side], with up to 128 values in a head.
 * If `keys` and `values` are NULL, each row of `queries` holds queries, then keys, then values, which saves a copy. */
WICK_API wick_status wick_tensor_attention_sized(wick_tensor *result, const wick_tensor *queries,
                                                 const wick_tensor *keys, const wick_tensor *values, int64_t heads,
                                                 const wick_tensor_attention_options *options, size_t size);
static inline wick_status wick_tensor_attention(wick_tensor *result, const wick_tensor *queries,
                                                const wick_tensor *keys, const wick_tensor *values, int64_t heads,
                                                const wick_tensor_attention_options *options) {
    return wick_tensor_attention_sized(result, queries, keys, values, heads, options, sizeof *options);
}

#endif
