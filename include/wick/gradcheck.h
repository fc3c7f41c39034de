/* Checks a model's gradients. */
#ifndef WICK_GRADCHECK_H
#define WICK_GRADCHECK_H

#include <wick/base.h>

/* One parameter's errors, each as a share of the size of its gradient. */
typedef struct wick_gradcheck_result {
    const char *name;
    double difference_error, difference_limit; /* the worst value, in float64, against finite differences */
    double device_error, device_limit;         /* the model's own training step against float64, in the L2 norm */
} wick_gradcheck_result;

typedef struct wick_gradcheck_options {
    int64_t batch;  /* the data set's first samples to use; default: the description's batch, else 32 */
    int64_t probes; /* values of each parameter to check by finite differences; default 8 */
    void (*on_result)(const wick_gradcheck_result *result, void *user); /* for each trainable parameter */
    void *user;
} wick_gradcheck_options;

/* Checks float64 gradients on the CPU against finite differences, then the gradients of the fused training step, on the
 * model's device and in its precision, against those. A mismatch is WICK_CHECK_FAILED. With NULL data it draws a
 * random batch. The model does not change.
 *
 * A parameter whose gradient is partly stopped or detached cannot agree with finite differences. It skips them, and
 * its difference_limit is Inf. If a registered layer has no code for the CPU, float64 runs on the GPU too. */
WICK_API wick_status wick_gradcheck_sized(wick_model *model, const wick_data *data,
                                          const wick_gradcheck_options *options, size_t size);
static inline wick_status wick_gradcheck(wick_model *model, const wick_data *data,
                                         const wick_gradcheck_options *options) {
    return wick_gradcheck_sized(model, data, options, sizeof *options);
}

#endif
