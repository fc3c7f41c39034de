/* A copy of a model with random inputs on its device, which can run the same step over and over to be timed. */
#pragma once

#include "model/model.h"

typedef struct {
    wick_model *model;
    call call;
    compiled *plan;
} trial;

/* Close it also on failure. */
wick_status trial_open(trial *t, wick_model *original, wick_precision precision, int64_t batch, bool predicts);
void trial_close(trial *t);

/* Both take about `seconds`, and at least two steps. */
wick_status trial_time_step(trial *t, double seconds, double *step_seconds);
/* `launch_seconds` starts as a zero for each launch. */
wick_status trial_time_launches(trial *t, double seconds, double step_seconds, double *launch_seconds);
