/* Normalisation: the coefficients of one group of channels, and their use. On a GPU a warp works on a group together.
 */
#pragma once

#include "core/norms.h"
#include "kernels/formulas/formula.h"

#include <string.h>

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
#define NORM_LANES 32
#define NORM_LANE lane_index()
#define SUM_OVER_LANES(x) sum_across_lanes(x, 5)
#define READ_MOMENTS(to, from) copy_words<Vector<real, MOMENT_SIZE>>(to, from)
#else
#define UNROLLED_FOR for
#define NORM_LANES 1
#define NORM_LANE 0
#define SUM_OVER_LANES(x) (x)
#define READ_MOMENTS(to, from) memcpy(to, from, MOMENT_SIZE * sizeof(real))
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
    int lanes = NORM_LANES;
    norm_group g = {job,
                    index / job->groups,
                    index % job->groups * size,
                    size,
                    (job->channels + 7) / 8 * 8,
                    alone ? 0 : lane,
                    alone ? 1 : lanes,
                    alone ? lane : 0,
                    alone ? lanes : 1};
    return g;
}

#define FOR_CHANNELS(c, g) \
    for (int c = (g)->first + (g)->own_channel; (c) < (g)->first + (g)->size; (c) += (g)->channel_step)
#define INPUT(operand, row, c) ((const real *)g->job->in[operand])[(row)*g->stride + (c)]
#define MOMENTS(c)                              \
    (((const real *)g->job->in[NORM_MOMENTS]) + \
     ((int64_t)g->set * g->job->channels + (c)) * g->job->parts * MOMENT_SIZE)
#define FORWARD(row, c) INPUT(NORM_FORWARD, (int64_t)g->set *COEFFICIENT_ROWS + (row), c)

/* Adds this lane's parts of a channel to `sums`: as they are, or with `merges` as sums about the pivot. Parts are
 * read several at a time, so that a GPU waits for memory once. */
FORMULA void add_parts(const norm_group *g, int c, bool merges, real pivot, real *sums) {
    enum { AT_ONCE = NORM_LANES > 1 ? 8 : 1 };
    for (int first = g->own_part; first < g->job->parts; first += AT_ONCE * g->part_step) {
        __attribute__((aligned(16))) real parts[AT_ONCE][MOMENT_SIZE] = {{0}};
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
            if (first + i * g->part_step < g->job->parts)
                READ_MOMENTS(parts[i], MOMENTS(c) + (first + i * g->part_step) * MOMENT_SIZE);
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
            real count = parts[i][MOMENT_COUNT], offset = parts[i][MOMENT_MEAN] - pivot;
            sums[MOMENT_COUNT] += count;
            sums[MOMENT_MEAN] += merges ? count * offset : offset;
            sums[MOMENT_SQUARES] +=
                merges ? parts[i][MOMENT_SQUARES] + count * offset * offset : parts[i][MOMENT_SQUARES];
        }
    }
}

/* Returns whether it is finite. */
FORMULA bool put_row(const norm_group *g, int output, int c, real value) {
    if (g->job->out[output] && !g->own_part) ((real *)g->job->out[output])[g->set * g->stride + c] = value;
    return isfinite(value);
}

FORMULA void put_coefficients(const norm_group *g, int c, real centre, real scale, real shift, real weight,
                              real inverse_deviation) {
    real rows[COEFFICIENT_ROWS] = {centre, scale, shift, weight, inverse_deviation};
    real *out = (real *)g->job->out[0] + (int64_t)g->set * COEFFICIENT_ROWS * g->stride + c;
    UNROLLED_FOR (int row = 0; row < COEFFICIENT_ROWS; row++)
        if (!g->own_part) out[row * g->stride] = rows[row];
}

FORMULA bool forward_coefficients(const norm_group *g, real mean) {
    /* The first channel's parameters are asked for ahead of the moments, not after them. */
    bool affine = g->job->in[NORM_WEIGHT] && g->own_channel < g->size;
    int own = g->first + g->own_channel;
    real variance = 0, count = 0, weight = affine ? INPUT(NORM_WEIGHT, 0, own) : R(1),
         bias = affine ? INPUT(NORM_BIAS, 0, own) : R(0);
    if (g->job->form == NORM_GIVEN) {
        mean = INPUT(NORM_MEAN, 0, g->first);
        variance = INPUT(NORM_VARIANCE, 0, g->first);
    } else {
        real pivot = MOMENTS(g->first)[MOMENT_MEAN], sums[MOMENT_SIZE] = {0};
        FOR_CHANNELS (c, g) add_parts(g, c, true, pivot, sums);
        count = SUM_OVER_LANES(sums[MOMENT_COUNT]);
        mean = SUM_OVER_LANES(sums[MOMENT_MEAN]);
        variance = SUM_OVER_LANES(sums[MOMENT_SQUARES]);
        centre_moments(count, pivot, &mean, &variance);
        variance = variance < 0 ? 0 : variance / count;
    }
    real inverse = R(1) / sqrt(variance + R(g->job->epsilon));
    FOR_CHANNELS (c, g) {
        if (affine && c != own) weight = INPUT(NORM_WEIGHT, 0, c), bias = INPUT(NORM_BIAS, 0, c);
        put_coefficients(g, c, mean, inverse * weight, bias, R(1), inverse);
    }
    return !g->job->out[1] ||
           (put_row(g, 1, g->first, mean) && put_row(g, 2, g->first, variance * (count / (count - 1))));
}

/* dx = scale * g - mean(scale * g) - (x - centre) * inverse^2 * mean(scale * g * (x - centre)), over the group. */
FORMULA bool backward_coefficients(const norm_group *g, real count) {
    real plain = 0, weighted = 0, scale = 0, centre = FORWARD(COEFFICIENT_CENTRE, g->first),
         inverse = FORWARD(COEFFICIENT_INVERSE_DEVIATION, g->first);
    bool finite = true, alone = g->size == 1;
    FOR_CHANNELS (c, g) {
        real sums[MOMENT_SIZE] = {0};
        scale = FORWARD(COEFFICIENT_SCALE, c);
        add_parts(g, c, false, R(0), sums);
        real sum = sums[MOMENT_MEAN], products = sums[MOMENT_SQUARES];
        count += sums[MOMENT_COUNT];
        if (alone) sum = SUM_OVER_LANES(sum), products = SUM_OVER_LANES(products);
        finite &= put_row(g, 1, c, sum) || !g->job->out[1];
        finite &= put_row(g, 2, c, products * inverse) || !g->job->out[2];
        plain += scale * sum;
        weighted += scale * products;
    }
    if (!alone) plain = SUM_OVER_LANES(plain), weighted = SUM_OVER_LANES(weighted);
    count = SUM_OVER_LANES(count);
    if (g->job->form == NORM_GIVEN_SLOPE) plain = weighted = 0;
    FOR_CHANNELS (c, g)
        put_coefficients(g, c, centre, -weighted / count * inverse * inverse, -plain / count,
                         alone ? scale : FORWARD(COEFFICIENT_SCALE, c), inverse);
    return finite;
}

/* `zero` only gives the type. Returns false if a statistic or a parameter's gradient is not finite. */
FORMULA bool compute_coefficients(const norm_group *g, real zero) {
    return g->job->form <= NORM_GIVEN ? forward_coefficients(g, zero) : backward_coefficients(g, zero);
}

#undef INPUT
#undef MOMENTS
#undef FORWARD
