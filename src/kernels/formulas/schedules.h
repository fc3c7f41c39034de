/* The learning rate at each update. */
#pragma once

#include "kernels/formulas/formula.h"

#include <wick/optimizer.h>

/* From `first` at 0 to `last` at 1, along half a cosine. */
FORMULA real eased(real first, real last, real share) {
    return last + (first - last) * R(0.5) * (R(1) + COS_PI(share < 1 ? share : R(1)));
}

/* `done` counts the optimizer's updates before this one. */
FORMULA real scheduled_rate(const wick_optimizer *s, real done) {
    real peak = R(s->lr), last = R(s->final_lr), warmup = R(s->warmup_steps), end = R(s->schedule_steps);
    if (done < warmup) return peak * (done + 1) / (warmup + 1);
    if (s->schedule == WICK_CONSTANT) return peak;
    real share = (done - warmup) / (end - warmup), top = R(0.3) * end - 1;
    switch (s->schedule) {
    case WICK_COSINE: return eased(peak, last, share);
    case WICK_LINEAR: return share < 1 ? peak + (last - peak) * share : last;
    case WICK_STEP: return peak * exp(floor((done - warmup + R(0.5)) / end) * log(R(s->gamma)));
    default: return done < top ? eased(peak / 25, peak, done / top) : eased(peak, last, (done - top) / (end - 1 - top));
    }
}
