/* Each loss and its slope. */
#pragma once

#include "kernels/formulas/elementwise.h"

FORMULA real huber(real size, real delta) {
    return size < delta ? R(0.5) * size * size : delta * (size - R(0.5) * delta);
}

/* Written so that a confident, right answer loses no digits to cancelling. */
FORMULA real binary_entropy(real logit, real target) {
    return softplus(-fabs(logit)) + logit * (logit > 0 ? R(1) - target : -target);
}

FORMULA real point_loss_value(point_loss kind, real prediction, real target, real delta) {
    switch (kind) {
    case LOSS_IDENTITY: return prediction;
    case LOSS_SQUARED_ERROR: return (prediction - target) * (prediction - target);
    case LOSS_ABSOLUTE_ERROR: return fabs(prediction - target);
    case LOSS_HUBER: return huber(fabs(prediction - target), delta);
    case LOSS_BINARY:
    case LOSS_BINARY_TARGET: return binary_entropy(prediction, target);
    }
    return 0;
}

FORMULA real point_loss_slope(point_loss kind, real prediction, real target, real delta) {
    switch (kind) {
    case LOSS_IDENTITY: return 1;
    case LOSS_SQUARED_ERROR: return R(2) * (prediction - target);
    case LOSS_ABSOLUTE_ERROR: return sign_of(prediction - target);
    case LOSS_HUBER: return clamped(prediction - target, -delta, delta);
    case LOSS_BINARY: return logistic(prediction) - target;
    case LOSS_BINARY_TARGET: return -prediction;
    }
    return 0;
}

/* A mean over nothing has no gradient. */
FORMULA real share_of_total(real scale, real total) { return total == 0 ? R(0) : scale / total; }

/* `peak` is the row's largest logit, and `total` the sum of softmax_term over the row. */
FORMULA real softmax_term(real logit, real peak) { return exp(logit - peak); }

FORMULA real softmax_slope(real gradient, real probability, real row_dot) { return probability * (gradient - row_dot); }

FORMULA real cross_entropy_value(real label_logit, real peak, real total) { return log(total) - (label_logit - peak); }

FORMULA real cross_entropy_slope(real probability, bool is_label) {
    return is_label ? probability - R(1) : probability;
}

/* A row whose loss is not finite gets a gradient of NaN. The gradients alone then decide about an update, however
 * many calls later it comes. */
FORMULA real gradient_scale(real loss, real scale) { return isfinite(loss) ? scale : R(NAN); }

/* Stands for a label that is no whole number that fits 32 bits. */
#define LABEL_INVALID INT32_MIN

PLAIN_FORMULA int32_t label_from(double number) {
    return number > INT32_MIN && number <= INT32_MAX && number == (int32_t)number ? (int32_t)number : LABEL_INVALID;
}
