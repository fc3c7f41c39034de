/* Each optimizer's rule. The settings are first folded into one step's coefficients, once for many weights. */
#pragma once

#include "core/controls.h"
#include "kernels/formulas/formula.h"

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
    RULE_COEFFICIENTS
};

FORMULA void prepare_rule(const device_state *state, int optimizer, uint64_t step, real *rule) {
    const optimizer_controls *controls = &state->optimizers[optimizer];
    const wick_optimizer *settings = &controls->settings;
    real count = R(step + 1 - state->missed[optimizer]);
    bool adaptive = settings->kind != WICK_SGD, decoupled = settings->kind == WICK_ADAMW;
    rule[RULE_RATE] = R(settings->lr) / (adaptive ? -expm1(count * R(controls->log_beta1)) : R(1));
    rule[RULE_SHRINK] = R(decoupled ? settings->lr * settings->weight_decay : 0);
    rule[RULE_PULL] = R(decoupled ? 0 : settings->weight_decay);
    rule[RULE_FIRST_KEEP] = R(adaptive ? settings->beta1 : settings->momentum);
    rule[RULE_FIRST_GAIN] = R(adaptive ? 1 - settings->beta1 : 1);
    rule[RULE_SECOND_KEEP] = R(settings->beta2);
    rule[RULE_SECOND_GAIN] = R(1 - settings->beta2);
    rule[RULE_SECOND_SCALE] = R(-1) / expm1(count * R(controls->log_beta2));
    rule[RULE_EPSILON] = R(settings->epsilon);
}

FORMULA void apply_rule(wick_optimizer_kind kind, const real *rule, real gradient, real *weight, real *first,
                        real *second) {
    gradient += rule[RULE_PULL] * *weight;
    *first = rule[RULE_FIRST_KEEP] * *first + rule[RULE_FIRST_GAIN] * gradient;
    real direction = *first;
    if (kind != WICK_SGD) {
        /* The square of a finite gradient can overflow, and an infinite moment would never decay. */
        real squares = rule[RULE_SECOND_KEEP] * *second + rule[RULE_SECOND_GAIN] * gradient * gradient;
        real largest = R(sizeof(real) == sizeof(float) ? FLT_MAX : DBL_MAX);
        *second = squares < largest ? squares : largest;
        direction /= sqrt(*second * rule[RULE_SECOND_SCALE]) + rule[RULE_EPSILON];
    }
    *weight -= rule[RULE_RATE] * direction + rule[RULE_SHRINK] * *weight;
}

FORMULA void blend(real *running, real latest, real share) { *running += share * (latest - *running); }
