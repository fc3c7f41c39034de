/* Convolutions. For one tap, a run of pixels along an image's row is a small product with strided rows. */
#include "kernels/cpu/variant.h"
#include "kernels/formulas/windows.h"

#include <string.h>

enum { RUN_PIXELS = 64, RUN_CHANNELS = 64 };

/* The pixels that one tap connects in one row of the small image. */
typedef struct {
    int64_t small, large; /* the first pixel's row in each value */
    int count;
} pixel_run;

static index_range reached_by(window_axis a, int tap) {
    int offset = tap * a.dilation - a.padding;
    return clipped(-floor_divide(offset, a.stride), floor_divide(a.large - 1 - offset, a.stride) + 1, a.small);
}

static pixel_run run_of(const window *w, int64_t image, int small_y, int large_y, int tap_x) {
    window_axis down = w->axis[0], across = w->axis[1];
    index_range xs = reached_by(across, tap_x);
    return (pixel_run){(image * down.small + small_y) * across.small + xs.first,
                       (image * down.large + large_y) * across.large + xs.first * across.stride +
                           tap_x * across.dilation - across.padding,
                       xs.end - xs.first};
}

/* out += in * weights, where a row of `weights` is an input channel within its group and `group_stride` leads to the
 * next group's. */
static void add_run(const cpu_launch *work, gemm_shape s, int groups, const real *in, const real *weights,
                    int64_t group_stride, real *out) {
    int64_t pixels = s.rows, outputs = s.cols;
    if (s.inner == 1 && outputs == 1) { /* depthwise */
        for (int64_t pixel = 0; pixel < pixels; pixel++)
            for (int c = 0; c < groups; c++)
                out[pixel * s.c_stride + c] += in[pixel * s.a_stride + c] * weights[c * group_stride];
        return;
    }
    for (int64_t group = 0; group < groups; group++)
        for (int64_t pixel = 0; pixel < pixels; pixel += RUN_PIXELS)
            for (int64_t col = 0; col < outputs; col += RUN_CHANNELS) {
                s.rows = (int32_t)smaller(RUN_PIXELS, pixels - pixel);
                s.cols = (int32_t)smaller(RUN_CHANNELS, outputs - col);
                multiply(work, s, in + pixel * s.a_stride + group * s.inner, weights + group * group_stride + col,
                         out + pixel * s.c_stride + group * outputs + col);
            }
}

static void add_taps(const cpu_launch *work, const op *o, int64_t image, int small_y, int large_y, int tap_y,
                     matrix sums) {
    const window *w = &o->window;
    const value *weights = value_of(&work->plan->program, o->in[1]);
    matrix in = matrix_of(work, o->in[0]);
    int64_t step = w->axis[1].stride, taps = window_taps(w);
    gemm_shape s = {0,
                    (int32_t)(sums.cols / w->groups),
                    (int32_t)(in.cols / w->groups),
                    (int32_t)(stride_of(work, o->in[0]) * (o->transposed ? 1 : step)),
                    (int32_t)(weights->stride * (o->transposed ? taps : 1)),
                    (int32_t)(round_up(sums.cols, ROW_ALIGNMENT) * (o->transposed ? step : 1)),
                    .adds = true};
    for (int tap_x = 0; tap_x < w->axis[1].kernel; tap_x++) {
        pixel_run run = run_of(w, image, small_y, large_y, tap_x);
        int64_t tap = (int64_t)tap_y * w->axis[1].kernel + tap_x;
        /* Forwards, the weights are packed: a row for each tap and input channel. */
        const real *own =
            matrix_of(work, o->in[1]).data + tap * weights->stride * (o->transposed ? 1 : weights->rows / taps);
        s.rows = run.count;
        if (run.count > 0)
            add_run(work, s, w->groups, row_of(in, o->transposed ? run.small : run.large), own,
                    o->transposed ? (int64_t)s.inner * s.b_stride : s.cols,
                    row_of(sums, o->transposed ? run.large : run.small));
    }
}

/* One row of one image of the result. */
static void conv_task(const void *context, int64_t task) {
    const cpu_launch *work = context;
    const op *o = launch_op(work->plan, work->launch);
    window_axis down = o->window.axis[0], across = o->window.axis[1];
    int height = o->transposed ? down.large : down.small, width = o->transposed ? across.large : across.small,
        y = (int)(task % height);
    matrix sums = matrix_of(work, o->out[o->out[1] != 0]), bias = matrix_of(work, o->in[2]);
    for (int64_t row = task * width; row < (task + 1) * width; row++) {
        if (bias.data)
            memcpy(row_of(sums, row), bias.data, (size_t)sums.cols * sizeof(real));
        else
            memset(row_of(sums, row), 0, (size_t)sums.cols * sizeof(real));
    }
    for (int tap = 0; tap < down.kernel; tap++) {
        int offset = tap * down.dilation - down.padding,
            small_y = o->transposed ? floor_divide(y - offset, down.stride) : y;
        int large_y = small_y * down.stride + offset;
        if (small_y >= 0 && small_y < down.small && large_y >= 0 && large_y < down.large &&
            (!o->transposed || large_y == y))
            add_taps(work, o, task / height, small_y, large_y, tap, sums);
    }
    for (int64_t row = task * width; o->variant != FN_COPY && row < (task + 1) * width; row++)
        map_span(o, row_of(sums, row), row_of(matrix_of(work, o->in[3]), row), row_of(matrix_of(work, o->out[0]), row),
                 sums.cols);
}

static int64_t conv_cost(const cpu_launch *work, const op *o, value_id small, value_id large) {
    return matrix_of(work, small).rows * matrix_of(work, small).cols * matrix_of(work, large).cols / o->window.groups *
           window_taps(&o->window);
}

void run_conv(const cpu_launch *work) {
    const op *o = launch_op(work->plan, work->launch);
    int64_t rows =
        matrix_of(work, o->out[0]).rows / (o->transposed ? o->window.axis[1].large : o->window.axis[1].small);
    pool_run(work->pool, conv_task, work, rows,
             o->transposed ? conv_cost(work, o, o->in[0], o->out[0]) : conv_cost(work, o, o->out[0], o->in[0]));
}

/* sums += small^T * large, for one run of pixels. */
static void add_outer(const cpu_launch *work, gemm_shape s, int groups, const real *small, const real *large,
                      real *sums) {
    int64_t outputs = s.rows, inputs = s.cols;
    if (outputs == 1 && inputs == 1) { /* depthwise */
        for (int64_t pixel = 0; pixel < s.inner; pixel++)
            for (int64_t c = 0; c < groups; c++)
                sums[c * s.c_stride] += small[pixel * s.a_stride + c] * large[pixel * s.b_stride + c];
        return;
    }
    for (int64_t group = 0; group < groups; group++)
        for (int64_t row = 0; row < outputs; row += GRADIENT_TILE)
            for (int64_t col = 0; col < inputs; col += GRADIENT_TILE) {
                s.rows = (int32_t)smaller(GRADIENT_TILE, outputs - row);
                s.cols = (int32_t)smaller(GRADIENT_TILE, inputs - col);
                multiply(work, s, small + group * outputs + row, large + group * inputs + col,
                         sums + (group * outputs + row) * s.c_stride + col);
            }
}

static int64_t count_tap_parts(const cpu_launch *work, const op *o) {
    return value_of(&work->plan->program, o->out[0])->parts * window_taps(&o->window);
}

static void tap_gradient(const cpu_launch *work, const op *o, int64_t piece) {
    const window *w = &o->window;
    const value *result = value_of(&work->plan->program, o->out[0]);
    matrix small = matrix_of(work, o->in[0]), large = matrix_of(work, o->in[1]);
    int64_t taps = window_taps(w), tap = piece % taps, part = piece / taps, pixels = window_pixels(w, false);
    span images = share_of(part, result->parts, small.rows / pixels);
    real *sums = part_of(work, o->out[0], part) + tap * result->stride;
    gemm_shape s = {(int32_t)(small.cols / w->groups),
                    (int32_t)result->cols,
                    0,
                    (int32_t)stride_of(work, o->in[0]),
                    (int32_t)(stride_of(work, o->in[1]) * w->axis[1].stride),
                    (int32_t)(taps * result->stride),
                    true,
                    .adds = true};
    for (int64_t row = 0; row < small.cols; row++)
        memset(sums + row * s.c_stride, 0, (size_t)result->cols * sizeof(real));
    int tap_y = (int)(tap / w->axis[1].kernel), tap_x = (int)(tap % w->axis[1].kernel);
    index_range ys = reached_by(w->axis[0], tap_y);
    for (int64_t image = images.first; image < images.first + images.count; image++)
        for (int y = ys.first; y < ys.end; y++) {
            pixel_run run =
                run_of(w, image, y, y * w->axis[0].stride + tap_y * w->axis[0].dilation - w->axis[0].padding, tap_x);
            s.inner = run.count;
            if (run.count > 0) add_outer(work, s, w->groups, row_of(small, run.small), row_of(large, run.large), sums);
        }
    for (int64_t i = 0; o->out[1] && !tap && i * GRADIENT_TILE < small.cols; i++)
        sum_columns(work, small, (span){images.first * pixels, images.count * pixels},
                    span_of(i, GRADIENT_TILE, small.cols), part_of(work, o->out[1], part));
}

void run_conv_gradients(const cpu_launch *work) {
    int64_t cost = 0;
    FOR_OPS (o, work->plan, work->launch) cost += conv_cost(work, o, o->in[0], o->in[1]);
    for_each_piece(work, count_tap_parts, tap_gradient, cost);
}
