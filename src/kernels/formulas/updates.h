/* Each optimizer's rule. The settings are first folded into one step's coefficients, once for many weights. */
#pragma once

#include "core/controls.h"
#include "core/program.h"
#include "kernels/formulas/schedules.h"

#include <float.h>

enum {
    RULE_RATE,       /* with Adam's first bias correction */
    RULE_SHRINK,     /* decoupled weight decay */
    RULE_PULL,       /* weight decay through the gradient */
    RULE_FIRST_KEEP, /* momentum, or beta1 */
    RULE_FIRST_GAIN,
    RULE_SECOND_KEEP, /* beta2 */
    RULE_SECOND_GAIN,
    RULE_SECOND_SCALE, /* the second bias correction */
    RULE_EPSILON,
    RULE_OF_GRADIENT,    /* SGD's direction is this much of the gradient */
    RULE_OF_MOMENTUM,    /* and this much of the new momentum */
    RULE_GRADIENT_SCALE, /* clipping by norm */
    RULE_GRADIENT_LIMIT, /* clipping by value */
    RULE_COEFFICIENTS
};

/* SGD, Adam or RMSprop: the others differ from one of these only in their coefficients. */
PLAIN_FORMULA wick_optimizer_kind rule_kind(const device_state *state, int optimizer, int flags) {
    wick_optimizer_kind kind = state->optimizers[optimizer].settings.kind;
    return flags & (UPDATE_AIMS | UPDATE_FOLLOWS)    ? WICK_SGD
           : kind == WICK_ADAMW || kind == WICK_MUON ? WICK_ADAM
                                                     : kind;
}

FORMULA void split_rule_for_muon(int flags, real *rule) {
    if (flags & UPDATE_AIMS) {
        rule[RULE_RATE] = rule[RULE_SHRINK] = 0;
        rule[RULE_FIRST_GAIN] = 1 - rule[RULE_FIRST_KEEP];
        rule[RULE_OF_GRADIENT] *= rule[RULE_FIRST_GAIN];
    } else {
        rule[RULE_FIRST_KEEP] = rule[RULE_OF_GRADIENT] = 1;
        rule[RULE_FIRST_GAIN] = rule[RULE_OF_MOMENTUM] = 0;
        rule[RULE_GRADIENT_LIMIT] = R(INFINITY);
    }
}

FORMULA void prepare_rule(const device_state *state, int optimizer, int flags, uint64_t step, real *rule) {
    const optimizer_controls *controls = &state->optimizers[optimizer];
    const wick_optimizer *settings = &controls->settings;
    real count = R(step + 1 - state->missed[optimizer]), rate = scheduled_rate(settings, count - 1);
    bool decoupled = settings->kind == WICK_ADAMW || settings->kind == WICK_MUON;
    bool is_adam = rule_kind(state, optimizer, flags) == WICK_ADAM;
    real decay = flags & UPDATE_OF_VECTOR && settings->decay_only_matrices ? R(0) : R(settings->weight_decay);
    rule[RULE_RATE] = rate / (is_adam ? -expm1(count * R(controls->log_beta1)) : R(1));
    rule[RULE_SHRINK] = decoupled ? rate * decay : R(0);
    rule[RULE_PULL] = decoupled ? R(0) : decay;
    rule[RULE_FIRST_KEEP] = R(is_adam ? settings->beta1 : settings->momentum);
    rule[RULE_FIRST_GAIN] = R(is_adam ? 1 - settings->beta1 : 1);
    rule[RULE_SECOND_KEEP] = R(settings->beta2);
    rule[RULE_SECOND_GAIN] = R(1 - settings->beta2);
    rule[RULE_SECOND_SCALE] = is_adam ? R(-1) / expm1(count * R(controls->log_beta2)) : R(1);
    rule[RULE_EPSILON] = R(settings->epsilon);
    rule[RULE_OF_GRADIENT] = settings->nesterov;
    rule[RULE_OF_MOMENTUM] = settings->nesterov ? rule[RULE_FIRST_KEEP] : R(1);
    rule[RULE_GRADIENT_SCALE] = 1;
    rule[RULE_GRADIENT_LIMIT] = settings->clip_value > 0 ? R(settings->clip_value) : R(INFINITY);
    if (flags & (UPDATE_AIMS | UPDATE_FOLLOWS)) split_rule_for_muon(flags, rule);
}

/* For an update with UPDATE_CLIPS, given the sum of the state's squares. */
FORMULA void clip_rule(const device_state *state, int optimizer, double squares, real *rule) {
    double scale = state->optimizers[optimizer].settings.clip_norm / (sqrt(squares) + 1e-6);
    rule[RULE_GRADIENT_SCALE] = R(scale < 1 ? scale : 1);
}

/* Updates the second moment, and returns what a step is divided by. */
FORMULA real typical_size(const real *rule, real gradient, real *second) {
    /* The square of a finite gradient can overflow, and an infinite moment would never decay. */
    real squares = rule[RULE_SECOND_KEEP] * *second + rule[RULE_SECOND_GAIN] * gradient * gradient;
    real largest = R(sizeof(real) == sizeof(float) ? FLT_MAX : DBL_MAX);
    *second = squares < largest ? squares : largest;
    return sqrt(*second * rule[RULE_SECOND_SCALE]) + rule[RULE_EPSILON];
}

FORMULA void apply_rule(wick_optimizer_kind kind, const real *rule, real gradient, real *weight, real *first,
                        real *second) {
    real limit = rule[RULE_GRADIENT_LIMIT], divisor = 1;
    gradient *= rule[RULE_GRADIENT_SCALE];
    gradient = gradient > limit ? limit : gradient;
    gradient = (gradient < -limit ? -limit : gradient) + rule[RULE_PULL] * *weight;
    if (kind != WICK_SGD) divisor = typical_size(rule, gradient, second);
    if (kind == WICK_RMSPROP) gradient /= divisor;
    *first = rule[RULE_FIRST_KEEP] * *first + rule[RULE_FIRST_GAIN] * gradient;
    if (kind == WICK_SGD) *second = rule[RULE_OF_GRADIENT] * gradient + rule[RULE_OF_MOMENTUM] * *first;
    real direction = kind == WICK_SGD ? *second : kind == WICK_RMSPROP ? *first : *first / divisor;
    *weight -= rule[RULE_RATE] * direction + rule[RULE_SHRINK] * *weight;
}

FORMULA void blend(real *running, real latest, real share) { *running += share * (latest - *running); }
