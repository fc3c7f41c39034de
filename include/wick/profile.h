/* Where a model's time goes. */
#ifndef WICK_PROFILE_H
#define WICK_PROFILE_H

#include <wick/base.h>

/* One launch, or all of them together. */
typedef struct wick_timing {
    const char *name; /* the ops in it */
    double seconds;
    double flops; /* two for each multiply-add of a product, and one for each value in any other op */
    double bytes; /* that it has to read and write, each counted once */
    /* Of the GPU's arithmetic or its memory's bandwidth, whichever is the higher. Data in a cache can take it past 1.
     * NaN on the CPU. */
    double share_of_peak;
    bool on_tensor_cores;
} wick_timing;

typedef struct wick_profile_report {
    int64_t batch;
    bool is_training; /* else a prediction */
    /* A step as wick_fit runs it. On a GPU launches overlap then, so it is shorter than their sum. */
    const wick_timing *step;
    /* In the order of wick_describe_plan, each timed alone. On a GPU that adds a few microseconds to each. */
    const wick_timing *const *launches;
    int64_t launch_count;
    /* Lines that name a precision or a batch that was tried and takes 1.5 times the samples a second, or more. */
    const char *advice;
} wick_profile_report;

typedef struct wick_profile_options {
    int64_t batch;  /* default: wick_fit's */
    bool predict;   /* times a prediction, also where the model has a loss */
    bool no_advice; /* saves the time and the memory of trying other settings */
    double seconds; /* to spend on each of up to four measurements; default: 0.2 */
} wick_profile_options;

/* Times a copy of the model on random inputs in the device's memory, so it needs room for a second model and leaves
 * this one as it is. Tokens have their context's length, and other variable dimensions 64. You own *report. Waits. */
WICK_API wick_status wick_profile_sized(wick_profile_report **report, wick_model *model,
                                        const wick_profile_options *options, size_t size);
static inline wick_status wick_profile(wick_profile_report **report, wick_model *model,
                                       const wick_profile_options *options) {
    return wick_profile_sized(report, model, options, sizeof *options);
}

/* Accepts NULL. */
WICK_API void wick_profile_free(wick_profile_report *report);

#endif
