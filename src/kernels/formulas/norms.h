/* Normalisation: the coefficients of one group of channels, and their use. On a GPU a warp works on a group together.
 */
#pragma once

#include "core/norms.h"
#include "kernels/formulas/formula.h"

FORMULA real normalized(real x, real addend, real centre, real scale, real shift, real weight) {
    return (x - centre) * scale + (addend * weight + shift);
}

/* Turns sums of x - pivot and of its square into a part's moments. */
FORMULA void centre_moments(real count, real pivot, real *sum, real *squares) {
    real offset = *sum / count;
    *squares -= offset * *sum;
    *sum = pivot + offset;
}

#ifdef __cplusplus
#define UNROLL_BY_EIGHT _Pragma("unroll 8")
#define NORM_LANES 32
#define NORM_LANE lane_index()
#define SUM_OVER_LANES(x) sum_across_lanes(x, 5)
#else
#define UNROLL_BY_EIGHT
#define NORM_LANES 1
#define NORM_LANE 0
#define SUM_OVER_LANES(x) (x)
#endif

typedef struct {
    const norm_job *job;
    int set, first, size; /* of the group's channels */
    int64_t stride;
    /* The lanes share out the channels, or the parts if there is only one channel. */
    int own_channel, channel_step, own_part, part_step;
} norm_group;

PLAIN_FORMULA norm_group norm_group_at(const norm_job *job, int index) {
    int size = job->channels / job->groups, lane = NORM_LANE;
    bool alone = size == 1;
    norm_group g = {job,
                    index / job->groups,
                    index % job->groups * size,
                    size,
                    (job->channels + 7) / 8 * 8,
                    alone ? 0 : lane,
                    alone ? 1 : NORM_LANES,
                    alone ? lane : 0,
                    alone ? NORM_LANES : 1};
    return g;
}

#define FOR_CHANNELS(c, g) \
    for (int c = (g)->first + (g)->own_channel; (c) < (g)->first + (g)->size; (c) += (g)->channel_step)
#define FOR_PARTS(part, g) \
    UNROLL_BY_EIGHT for (int part = (g)->own_part; (part) < (g)->job->parts; (part) += (g)->part_step)
#define INPUT(operand, row, c) ((const real *)g->job->in[operand])[(row)*g->stride + (c)]
#define MOMENT(part, row, c) INPUT(NORM_MOMENTS, ((int64_t)(part)*g->job->sets + g->set) * MOMENT_ROWS + (row), c)
#define FORWARD(row, c) INPUT(NORM_FORWARD, (int64_t)g->set *COEFFICIENT_ROWS + (row), c)

/* Returns whether it is finite. */
FORMULA bool put_row(const norm_group *g, int output, int rows, int row, int c, real value) {
    if (g->job->out[output] && !g->own_part)
        ((real *)g->job->out[output])[((int64_t)g->set * rows + row) * g->stride + c] = value;
    return isfinite(value);
}

FORMULA void put_coefficients(const norm_group *g, int c, real centre, real scale, real shift, real weight,
                              real inverse_deviation) {
    real rows[COEFFICIENT_ROWS] = {centre, scale, shift, weight, inverse_deviation};
    for (int row = 0; row < COEFFICIENT_ROWS; row++) put_row(g, 0, COEFFICIENT_ROWS, row, c, rows[row]);
}

FORMULA bool forward_coefficients(const norm_group *g, real mean) {
    real variance = 0, count = 0;
    if (g->job->form == NORM_GIVEN) {
        mean = INPUT(NORM_MEAN, 0, g->first);
        variance = INPUT(NORM_VARIANCE, 0, g->first);
    } else {
        real pivot = MOMENT(0, MOMENT_MEAN, g->first);
        FOR_CHANNELS (c, g)
            FOR_PARTS (part, g) {
                real own = MOMENT(part, MOMENT_COUNT, c), offset = MOMENT(part, MOMENT_MEAN, c) - pivot;
                count += own;
                mean += own * offset;
                variance += MOMENT(part, MOMENT_SQUARES, c) + own * offset * offset;
            }
        count = SUM_OVER_LANES(count);
        mean = SUM_OVER_LANES(mean);
        variance = SUM_OVER_LANES(variance);
        centre_moments(count, pivot, &mean, &variance);
        variance = variance < 0 ? 0 : variance / count;
    }
    real inverse = R(1) / sqrt(variance + R(g->job->epsilon));
    FOR_CHANNELS (c, g) {
        bool affine = g->job->in[NORM_WEIGHT];
        put_coefficients(g, c, mean, affine ? inverse * INPUT(NORM_WEIGHT, 0, c) : inverse,
                         affine ? INPUT(NORM_BIAS, 0, c) : R(0), R(1), inverse);
    }
    return !g->job->out[1] ||
           (put_row(g, 1, 1, 0, g->first, mean) && put_row(g, 2, 1, 0, g->first, variance * (count / (count - 1))));
}

/* dx = scale * g - mean(scale * g) - (x - centre) * inverse^2 * mean(scale * g * (x - centre)), over the group. */
FORMULA bool backward_coefficients(const norm_group *g, real count) {
    real plain = 0, weighted = 0, inverse = FORWARD(COEFFICIENT_INVERSE_DEVIATION, g->first);
    bool finite = true, alone = g->size == 1;
    FOR_CHANNELS (c, g) {
        real sum = 0, products = 0, scale = FORWARD(COEFFICIENT_SCALE, c);
        FOR_PARTS (part, g) {
            count += MOMENT(part, MOMENT_COUNT, c);
            sum += MOMENT(part, MOMENT_MEAN, c);
            products += MOMENT(part, MOMENT_SQUARES, c);
        }
        if (alone) sum = SUM_OVER_LANES(sum), products = SUM_OVER_LANES(products);
        finite &= put_row(g, 1, 1, 0, c, sum) || !g->job->out[1];
        finite &= put_row(g, 2, 1, 0, c, products * inverse) || !g->job->out[2];
        plain += scale * sum;
        weighted += scale * products;
    }
    if (!alone) plain = SUM_OVER_LANES(plain), weighted = SUM_OVER_LANES(weighted);
    count = SUM_OVER_LANES(count);
    if (g->job->form == NORM_GIVEN_SLOPE) plain = weighted = 0;
    FOR_CHANNELS (c, g)
        put_coefficients(g, c, FORWARD(COEFFICIENT_CENTRE, c), -weighted / count * inverse * inverse, -plain / count,
                         FORWARD(COEFFICIENT_SCALE, c), inverse);
    return finite;
}

/* `zero` only gives the type. Returns false if a statistic or a parameter's gradient is not finite. */
FORMULA bool compute_coefficients(const norm_group *g, real zero) {
    return g->job->form <= NORM_GIVEN ? forward_coefficients(g, zero) : backward_coefficients(g, zero);
}

#undef INPUT
#undef MOMENT
#undef FORWARD
