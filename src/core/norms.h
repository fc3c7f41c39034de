/* What the ops of batch and group normalisation pass to each other. */
#pragma once

#include <stdint.h>

/* Moments are laid out (set, channel, part, MOMENT_SIZE), so that a warp reads a channel's together. Backwards, the
 * last two are the sums of g and of g * (x - mean). */
typedef enum { MOMENT_COUNT, MOMENT_MEAN, MOMENT_SQUARES /* about that mean */, MOMENT_SIZE = 4 } moment;

/* Each set has these rows, with a value for every channel. */
typedef enum {
    COEFFICIENT_CENTRE, /* apart from the shift, since x * scale would round away the spread around a large mean */
    COEFFICIENT_SCALE,
    COEFFICIENT_SHIFT,
    COEFFICIENT_WEIGHT,
    COEFFICIENT_INVERSE_DEVIATION,
    COEFFICIENT_ROWS
} coefficient_row;

/* The variants of OP_COEFFICIENTS. Its scalar0 is epsilon, and window.groups the groups of channels. */
typedef enum {
    NORM_MEASURED,       /* from moments; [out1] and [out2] are the mean and the unbiased variance */
    NORM_GIVEN,          /* from NORM_MEAN and NORM_VARIANCE */
    NORM_MEASURED_SLOPE, /* from the backward moments and NORM_FORWARD; out1 and out2 are the gradients of the bias */
    NORM_GIVEN_SLOPE     /* and of the weight, in a part for each set */
} norm_form;

typedef enum {
    NORM_MOMENTS,
    NORM_WEIGHT,
    NORM_BIAS,
    NORM_MEAN,
    NORM_VARIANCE,
    NORM_FORWARD,
    NORM_OPERANDS
} norm_operand;

/* An OP_COEFFICIENTS with its addresses, as the kernels of both back ends take it. */
typedef struct {
    const void *in[NORM_OPERANDS];
    void *out[3];
    double epsilon;
    int32_t form, sets, parts, groups, channels;
} norm_job;
