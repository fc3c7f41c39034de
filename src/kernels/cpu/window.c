/* Pooling, upsampling, and random crops and flips. */
#include "kernels/cpu/variant.h"
#include "kernels/formulas/random.h"
#include "kernels/formulas/windows.h"

#include <string.h>

typedef struct {
    const op *op;
    matrix in, out, taps;
    int64_t image;
    int y;
} image_row;

static void pool_pixel(const image_row *r, int x, real *out, real *taps) {
    const window *w = &r->op->window;
    index_range ys = window_places(w->axis[0], r->y), xs = window_places(w->axis[1], x);
    for (int64_t c = 0; c < r->out.cols; c++) out[c] = taps ? -INFINITY : 0;
    for (int64_t c = 0; taps && c < r->out.cols; c++) taps[c] = tap_of(w, r->y, x, ys.first, xs.first);
    for (int from_y = ys.first; from_y < ys.end; from_y++)
        for (int from_x = xs.first; from_x < xs.end; from_x++) {
            const real *in = row_of(r->in, (r->image * w->axis[0].large + from_y) * w->axis[1].large + from_x);
            real tap = tap_of(w, r->y, x, from_y, from_x);
            if (taps)
                for (int64_t c = 0; c < r->out.cols; c++) keep_larger(&out[c], &taps[c], in[c], tap);
            else
                for (int64_t c = 0; c < r->out.cols; c++) out[c] += in[c];
        }
}

static void spread_pixel(const image_row *r, int x, real *out) {
    const window *w = &r->op->window;
    index_range ys = windows_holding(w->axis[0], r->y), xs = windows_holding(w->axis[1], x);
    memset(out, 0, (size_t)r->out.cols * sizeof(real));
    for (int from_y = ys.first; from_y < ys.end; from_y++)
        for (int from_x = xs.first; from_x < xs.end; from_x++) {
            int64_t row = (r->image * w->axis[0].small + from_y) * w->axis[1].small + from_x;
            const real *in = row_of(r->in, row), *taps = row_of(r->taps, row), tap = tap_of(w, from_y, from_x, r->y, x);
            for (int64_t c = 0; c < r->out.cols; c++) out[c] += !taps || taps[c] == tap ? in[c] : 0;
        }
}

static void shift_row(const image_row *r, const run_clock *clock, int64_t first) {
    window_axis down = r->op->window.axis[0], across = r->op->window.axis[1];
    image_shift shift =
        draw_shift(draw_from(clock, op_draws(r->op), (uint32_t)r->image), down.padding, across.padding, r->op->variant);
    for (int x = 0; x < across.large; x++) {
        int from = shifted_pixel(shift, r->op->transposed, down.large, across.large, r->y, x);
        size_t bytes = (size_t)r->out.cols * sizeof(real);
        if (from < 0)
            memset(row_of(r->out, first + x), 0, bytes);
        else
            memcpy(row_of(r->out, first + x), row_of(r->in, r->image * down.large * across.large + from), bytes);
    }
}

static void row_task(const void *context, int64_t task) {
    const cpu_launch *work = context;
    const op *o = launch_op(work->plan, work->launch);
    const window_axis *axes = o->window.axis;
    int height = o->transposed ? axes[0].large : axes[0].small, width = o->transposed ? axes[1].large : axes[1].small;
    image_row r = {o,
                   matrix_of(work, o->in[0]),
                   matrix_of(work, o->out[0]),
                   matrix_of(work, o->transposed ? o->in[1] : o->out[1]),
                   task / height,
                   (int)(task % height)};
    if (o->kind == OP_SHIFT) shift_row(&r, &work->run->clock, task * width);
    for (int x = 0; o->kind == OP_POOL && x < width; x++) {
        real *out = row_of(r.out, task * width + x);
        if (o->transposed)
            spread_pixel(&r, x, out);
        else
            pool_pixel(&r, x, out, row_of(r.taps, task * width + x));
        for (int64_t c = 0; c < r.out.cols; c++) out[c] *= R(o->scalar[0]);
    }
}

void run_window_op(const cpu_launch *work) {
    const op *o = launch_op(work->plan, work->launch);
    matrix in = matrix_of(work, o->in[0]), out = matrix_of(work, o->out[0]);
    pool_run(work->pool, row_task, work, out.rows / (o->transposed ? o->window.axis[1].large : o->window.axis[1].small),
             16 * (in.rows + out.rows) * out.cols);
}
