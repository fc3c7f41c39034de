/* Training, at three levels: wick_fit; wick_step; and wick_forward, wick_backward and wick_update.
 *
 * A bad label or a non-finite loss or gradient never reaches the weights or the optimizer's state. That step's update
 * is skipped, and the next call that waits reports it. On the CPU every call waits. Under WICK_F16, a
 * non-finite number first only lowers the loss scale, and is reported once that has reached 1. */
#ifndef WICK_TRAIN_H
#define WICK_TRAIN_H

#include <signal.h>
#include <wick/base.h>
#include <wick/device.h>

typedef struct wick_metrics {
    double loss;     /* the weighted sum of the losses, averaged over the samples */
    double accuracy; /* from 0 to 1, over the labels of all cross-entropy losses; NaN without one */
    int64_t samples;
} wick_metrics;

typedef struct wick_progress {
    int64_t step, epoch; /* finished so far, since the model was new */
    int64_t last_step;   /* where this call will end */
    bool end_of_epoch;
    const wick_metrics *metrics;    /* of the training batches since the previous report */
    const wick_metrics *validation; /* NULL unless this step was validated */
    int64_t best_step;              /* of the lowest validation loss in this call; -1 before the first */
} wick_progress;

typedef struct wick_fit_options {
    /* How long to train; with both, whichever ends first. Default: the model's description, else one epoch. */
    int64_t epochs, steps;
    int64_t batch; /* default: the description's, else 32; an epoch's last batch may be short */
    bool resume;   /* count epochs and steps from when the model was new, not from this call */
    bool no_shuffle;
    /* Called after each epoch, each `report_every` steps, each validation and the last step. It may use the model, but
     * not train it. Returning nonzero ends wick_fit early, with success. */
    int (*on_progress)(const wick_progress *progress, void *user);
    void *user;
    int64_t report_every;
    /* A data set to validate on, or else the share of the samples to hold out for that, from their end. */
    const wick_data *validation;
    double validation_share;
    int64_t validate_every; /* in steps; default: after each epoch. The last step is always validated */
    /* Stops after this many validations in a row without a lower loss. However the call ends, it then leaves the
     * weights and running statistics that had the lowest. Default: neither. */
    int64_t patience;
    /* The bytes of device memory that host data may take; what does not fit is streamed (docs/data.md).
     * Default: three quarters of what is free on the GPU and within wick_limit_memory. */
    int64_t memory_budget;
    /* Once this is nonzero, as a signal handler may make it, a step within a fraction of a second is the last. */
    const volatile sig_atomic_t *stop;
    /* The batches in each step, which has the gradient of one batch of them all but needs only the memory of one.
     * Default: 1. See wick_accumulate. */
    int64_t accumulate;
} wick_fit_options;

/* Trains on a data set, going on from where the previous call stopped in its epoch, and waits. A host data set is
 * copied to the GPU for the length of the call, or streamed; wick_data_upload copies it once. After a fault it returns
 * at its next report, or within 4096 steps. */
WICK_API wick_status wick_fit_sized(wick_model *model, const wick_data *data, const wick_fit_options *options,
                                    size_t size);
static inline wick_status wick_fit(wick_model *model, const wick_data *data, const wick_fit_options *options) {
    return wick_fit_sized(model, data, options, sizeof *options);
}

/* The loss and accuracy over a whole data set, in eval mode. Waits. */
WICK_API wick_status wick_evaluate_sized(wick_model *model, const wick_data *data, wick_metrics *metrics, size_t size);
static inline wick_status wick_evaluate(wick_model *model, const wick_data *data, wick_metrics *metrics) {
    return wick_evaluate_sized(model, data, metrics, sizeof *metrics);
}

typedef struct wick_errors {
    double rmse, mae; /* NaN for a model without a regression loss */
} wick_errors;

/* The root mean square and the mean absolute error over all values that regression losses compare, in eval mode.
 * Where a target passes through a standardize layer, they are in its raw units. Waits. */
WICK_API wick_status wick_evaluate_errors_sized(wick_model *model, const wick_data *data, wick_errors *errors,
                                                size_t size);
static inline wick_status wick_evaluate_errors(wick_model *model, const wick_data *data, wick_errors *errors) {
    return wick_evaluate_errors_sized(model, data, errors, sizeof *errors);
}

/* Forward, backward and every optimizer's update on one batch of inputs and targets. Does not wait. */
WICK_API wick_status wick_step(wick_model *model, const wick_buffer *inputs, int count);

/* The same without the update. The gradients become those of one batch of all samples since the last update, however
 * many labels count in each. A wick_step adds the last batch and updates; wick_update only updates. It is refused for
 * several losses that each count their own labels or rows. */
WICK_API wick_status wick_accumulate(wick_model *model, const wick_buffer *inputs, int count);

/* What gradients are multiplied by on their way back under WICK_F16, else 1. Waits. */
WICK_API wick_status wick_get_loss_scale(wick_model *model, double *scale);
/* Sets it to a power of two from 1 to 2^24, from where it adapts as before. It ends a wick_forward, and waits. */
WICK_API wick_status wick_set_loss_scale(wick_model *model, double scale);

/* The metrics of the latest batch that a step, or wick_forward with targets, has seen. Waits. */
WICK_API wick_status wick_last_metrics_sized(wick_model *model, wick_metrics *metrics, size_t size);
static inline wick_status wick_last_metrics(wick_model *model, wick_metrics *metrics) {
    return wick_last_metrics_sized(model, metrics, sizeof *metrics);
}

typedef enum wick_mode { WICK_TRAIN, WICK_EVAL } wick_mode;

/* Computes the outputs, which may be any named nodes, and each loss whose inputs are all given. It keeps what
 * wick_backward needs. It waits if an output is in host memory. */
WICK_API wick_status wick_forward(wick_model *model, wick_mode mode, const wick_buffer *inputs, int input_count,
                                  const wick_buffer *outputs, int output_count);

typedef enum wick_backward_mode {
    WICK_ALL_GRADIENTS, /* adds to the parameters' gradients */
    WICK_INPUT_GRADIENTS_ONLY
} wick_backward_mode;

/* Goes back through the latest wick_forward: from your gradients for some of its outputs or, if you give none, from
 * the losses that it computed. It also writes the gradients of the inputs that `input_gradients` name. It may be
 * repeated until a weight changes. */
WICK_API wick_status wick_backward(wick_model *model, wick_backward_mode mode, const wick_buffer *output_gradients,
                                   int output_count, const wick_buffer *input_gradients, int input_count);

/* Applies one optimizer (NULL: all) to those of its parameters that have a gradient, and clears those gradients. */
WICK_API wick_status wick_update(wick_model *model, const char *optimizer);

/* Clears the gradients of one optimizer's parameters (NULL: of all) without an update. */
WICK_API wick_status wick_clear_gradients(wick_model *model, const char *optimizer);

/* Replaces the gradient of the trainable parameter that the buffer names, for the next update to use. */
WICK_API wick_status wick_write_gradient(wick_model *model, const wick_buffer *buffer);

/* Copies parameters, running statistics too, to those of the same name in another model, on any device and in any
 * precision. One of the two must have all of the other's. Within one GPU it does not wait, and is in order with both
 * models' streams. */
WICK_API wick_status wick_copy_weights(wick_model *to, wick_model *from);

/* The same, but moves them only a share of the way, from 0 to 1, as for a target network: to += share * (from - to). */
WICK_API wick_status wick_track_weights(wick_model *to, wick_model *from, double share);

/* As wick_copy_weights, but a parameter whose optimizer has an average_decay gives its moving average. `to` may be
 * `from`. */
WICK_API wick_status wick_copy_average(wick_model *to, wick_model *from);

#endif
