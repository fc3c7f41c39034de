/* Layer norm and RMS norm, which is the same with a mean of 0. */
#pragma once

#include "kernels/formulas/formula.h"

/* From the sums of x - pivot and of its square, fills in an OP_ROW_NORM's statistics. */
FORMULA void row_statistics(bool centres, real count, real pivot, real sum, real squares, real epsilon, real *mean,
                            real *inverse_deviation) {
    real offset = centres ? sum / count : R(0), variance = squares / count - offset * offset;
    *mean = pivot + offset;
    *inverse_deviation = R(1) / sqrt((variance < 0 ? R(0) : variance) + epsilon);
}

FORMULA real standardized(real x, real mean, real inverse_deviation) { return (x - mean) * inverse_deviation; }

/* `weighted` is the result's gradient times the weight. The means are of it, and of it times the standardised value. */
FORMULA real row_norm_slope(real weighted, real standard, real inverse_deviation, real plain_mean, real product_mean) {
    return inverse_deviation * (weighted - plain_mean - standard * product_mean);
}
