/* Optimizers. Their formulas are PyTorch's. */
#ifndef WICK_OPTIMIZER_H
#define WICK_OPTIMIZER_H

#include <wick/base.h>

typedef enum wick_optimizer_kind {
    WICK_SGD = 1,
    WICK_ADAM,
    WICK_ADAMW,
    WICK_RMSPROP,
    WICK_MUON /* for parameters of two dimensions or more; it gives the others AdamW */
} wick_optimizer_kind;

/* How the rate changes after the warm-up. Steps are the optimizer's own updates. */
typedef enum wick_schedule {
    WICK_CONSTANT,
    WICK_COSINE,   /* to final_lr at schedule_steps, where it stays */
    WICK_LINEAR,   /* the same in a straight line */
    WICK_STEP,     /* times gamma every schedule_steps */
    WICK_ONE_CYCLE /* from lr / 25 up to lr over 30% of schedule_steps, then down to final_lr; it has no warm-up */
} wick_schedule;

/* An optimizer's settings. Unlike in options, every number is taken as it stands, zero too.
 * Start from one of the functions below, which fill in PyTorch's defaults, and change what you need. */
typedef struct wick_optimizer {
    wick_optimizer_kind kind;
    double lr;
    double momentum;              /* SGD, RMSprop and Muon */
    double beta1, beta2, epsilon; /* Adam and AdamW; RMSprop has the last two, with beta2 as its alpha */
    double weight_decay;          /* added to the gradient, except by AdamW and Muon, which shrink the weights */
    bool decay_only_matrices;     /* spares parameters of one dimension: biases and norms' weights */
    bool nesterov;                /* SGD and Muon */
    wick_schedule schedule;
    int64_t warmup_steps; /* update n, from 1, has n / (warmup_steps + 1) of the rate */
    int64_t schedule_steps;
    double final_lr, gamma;
    /* Above 0, scales gradients down to this norm. It is taken over all parameters in the update whose optimizers
     * have such a limit. */
    double clip_norm;
    double clip_value; /* above 0, limits each value of a gradient after that */
    /* Above 0, keeps a moving average of the parameters, for wick_copy_average. Each update leaves this share of it. */
    double average_decay;
} wick_optimizer;

WICK_API void wick_optimizer_defaults_sized(wick_optimizer_kind kind, wick_optimizer *settings, size_t size);
static inline wick_optimizer wick_make_optimizer(wick_optimizer_kind kind, double lr) {
    wick_optimizer settings;
    wick_optimizer_defaults_sized(kind, &settings, sizeof settings);
    settings.lr = lr;
    return settings;
}
static inline wick_optimizer wick_adam(double lr) { return wick_make_optimizer(WICK_ADAM, lr); }
static inline wick_optimizer wick_adamw(double lr) { return wick_make_optimizer(WICK_ADAMW, lr); }
static inline wick_optimizer wick_rmsprop(double lr) { return wick_make_optimizer(WICK_RMSPROP, lr); }
static inline wick_optimizer wick_muon(double lr) { return wick_make_optimizer(WICK_MUON, lr); }

static inline wick_optimizer wick_sgd(double lr, double momentum) {
    wick_optimizer settings = wick_make_optimizer(WICK_SGD, lr);
    settings.momentum = momentum;
    return settings;
}

/* A model starts with one optimizer, named "default", over all its trainable parameters: the one in its description,
 * or wick_adamw(1e-3). Below, a NULL name means that one. */

/* Adds an optimizer and moves parameters to it, with fresh state. Each of `parameters` names a parameter or a layer,
 * or is a prefix followed by '*'. A model may have 8 optimizers. */
WICK_API wick_status wick_add_optimizer_sized(wick_model *model, const char *name, const wick_optimizer *settings,
                                              const char *const *parameters, int count, size_t size);
static inline wick_status wick_add_optimizer(wick_model *model, const char *name, wick_optimizer settings,
                                             const char *const *parameters, int count) {
    return wick_add_optimizer_sized(model, name, &settings, parameters, count, sizeof settings);
}

/* Changes an optimizer's settings from the next step on, without waiting. Another kind starts with fresh state. */
WICK_API wick_status wick_set_optimizer_sized(wick_model *model, const char *name, const wick_optimizer *settings,
                                              size_t size);
static inline wick_status wick_set_optimizer(wick_model *model, const char *name, wick_optimizer settings) {
    return wick_set_optimizer_sized(model, name, &settings, sizeof settings);
}

WICK_API wick_status wick_get_optimizer_sized(const wick_model *model, const char *name, wick_optimizer *settings,
                                              size_t size);
static inline wick_status wick_get_optimizer(const wick_model *model, const char *name, wick_optimizer *settings) {
    return wick_get_optimizer_sized(model, name, settings, sizeof *settings);
}

/* Changes the learning rate alone. */
WICK_API wick_status wick_set_lr(wick_model *model, const char *name, double lr);

#endif
