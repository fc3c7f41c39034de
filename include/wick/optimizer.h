/* Optimizers. Their formulas are PyTorch's. */
#ifndef WICK_OPTIMIZER_H
#define WICK_OPTIMIZER_H

#include <wick/base.h>

typedef enum wick_optimizer_kind { WICK_SGD = 1, WICK_ADAM, WICK_ADAMW } wick_optimizer_kind;

/* An optimizer's settings. Unlike in options, every number is taken as it stands, zero too.
 * Start from one of the functions below, which fill in PyTorch's defaults, and change what you need. */
typedef struct wick_optimizer {
    wick_optimizer_kind kind;
    double lr;
    double momentum;              /* SGD */
    double beta1, beta2, epsilon; /* Adam and AdamW */
    double weight_decay;          /* added to the gradient, except by AdamW, which shrinks the weights */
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
