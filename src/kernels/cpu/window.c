/* Pooling, upsampling, and random crops and flips. */
#include "kernels/cpu/blocks.h"
#include "kernels/formulas/random.h"
#include "kernels/formulas/windows.h"

#include <string.h>

typedef struct {
    const op *op;
    matrix in, out, taps;
    int64_t image;
    int y;
} image_row;

FORMULA void pool_columns(const image_row *r, int64_t first_pixel, bool takes_maximum, int64_t first, int count) {
    const window *w = &r->op->window;
    index_range ys = window_places(w->axis[0], r->y);
    real scale = R(r->op->scalar[0]), results[LONG_PIECE], taps[LONG_PIECE];
    for (int x = 0; x < w->axis[1].small; x++) {
        index_range xs = window_places(w->axis[1], x);
        real first_tap = tap_of(w, r->y, x, ys.first, xs.first);
        VECTORIZED for (int c = 0; c < count; c++) results[c] = takes_maximum ? -INFINITY : 0, taps[c] = first_tap;
        for (int from_y = ys.first; from_y < ys.end; from_y++)
            for (int from_x = xs.first; from_x < xs.end; from_x++) {
                int64_t row = (r->image * w->axis[0].large + from_y) * w->axis[1].large + from_x;
                const real *in = r->in.data + row * r->in.stride + first, tap = tap_of(w, r->y, x, from_y, from_x);
                VECTORIZED for (int c = 0; c < count; c++) {
                    if (takes_maximum)
                        keep_larger(&results[c], &taps[c], in[c], tap);
                    else
                        results[c] += in[c];
                }
            }
        int64_t place = (first_pixel + x) * r->out.stride + first;
        VECTORIZED for (int c = 0; c < count; c++) {
            r->out.data[place + c] = results[c] * scale;
            if (takes_maximum) r->taps.data[place + c] = taps[c];
        }
    }
}

/* Each window that reaches the row, which is clear, adds to its pixels there. */
FORMULA void spread_columns(const image_row *r, int64_t first_pixel, bool to_maximum, int64_t first, int count) {
    const window *w = &r->op->window;
    index_range ys = windows_holding(w->axis[0], r->y);
    real scale = R(r->op->scalar[0]);
    for (int from_y = ys.first; from_y < ys.end; from_y++)
        for (int from_x = 0; from_x < w->axis[1].small; from_x++) {
            int64_t place = ((r->image * w->axis[0].small + from_y) * w->axis[1].small + from_x) * r->in.stride + first;
            const real *in = r->in.data + place, *taps = to_maximum ? r->taps.data + place : in;
            index_range xs = window_places(w->axis[1], from_x);
            for (int x = xs.first; x < xs.end; x++) {
                real *out = r->out.data + (first_pixel + x) * r->out.stride + first,
                     tap = tap_of(w, from_y, from_x, r->y, x);
                VECTORIZED for (int c = 0; c < count; c++) {
                    real term = in[c] * scale;
                    out[c] += !to_maximum || taps[c] == tap ? term : 0;
                }
            }
        }
}

/* The padding goes along, which leaves no scalar remainder. */
static void pool_row(const image_row *r, span pixels) {
    int64_t cols = round_up(r->out.cols, ROW_ALIGNMENT);
    if (r->op->transposed) clear_block(block_of(r->out, pixels, (span){0, cols}));
    if (r->op->transposed && r->taps.data) FOR_PIECES(cols, spread_columns, r, pixels.first, true);
    if (r->op->transposed && !r->taps.data) FOR_PIECES(cols, spread_columns, r, pixels.first, false);
    if (!r->op->transposed && r->taps.data) FOR_PIECES(cols, pool_columns, r, pixels.first, true);
    if (!r->op->transposed && !r->taps.data) FOR_PIECES(cols, pool_columns, r, pixels.first, false);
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
    if (o->kind == OP_SHIFT)
        shift_row(&r, &work->run->clock, task * width);
    else
        pool_row(&r, (span){task * width, width});
}

void run_window_op(const cpu_launch *work) {
    const op *o = launch_op(work->plan, work->launch);
    matrix in = matrix_of(work, o->in[0]), out = matrix_of(work, o->out[0]);
    pool_run(work->pool, row_task, work, out.rows / (o->transposed ? o->window.axis[1].large : o->window.axis[1].small),
             16 * (in.rows + out.rows) * out.cols);
}
