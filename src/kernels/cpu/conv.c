/* Convolutions, in both directions, and their weights' gradients. */
#include "kernels/cpu/blocks.h"
#include "kernels/cpu/multiply.h"
#include "kernels/cpu/patches.h"

/* A task has enough pixels to pay for finding its weights, and few enough that its results stay in the cache. */
static int64_t pixels_in_task(int64_t total) {
    enum { TASKS = 32, MOST_TILES = 8 };
    return TILE_PIXELS * larger(1, smaller(total / TASKS / TILE_PIXELS, MOST_TILES));
}

static convolution convolution_in(const cpu_launch *work, const op *o) {
    value_id sums = o->out[o->out[1] != 0];
    if (o->kind == OP_CONV_OUTER) return convolution_of(work, o, o->in[0], o->in[1]);
    return o->transposed ? convolution_of(work, o, o->in[0], sums) : convolution_of(work, o, sums, o->in[0]);
}

/* The block's own numbering of a group's outputs. */
static span within_block(const weight_block *b, int64_t group) {
    return (span){group * b->outputs.count, b->outputs.count};
}

static int64_t count_forward_tasks(const cpu_launch *work, const op *o) {
    int64_t pixels = matrix_of(work, o->out[0]).rows;
    return divide_up(pixels, pixels_in_task(pixels));
}

static void forward_task(const cpu_launch *work, const op *o, int64_t task) {
    convolution c = convolution_in(work, o);
    span pixels = span_of(task, pixels_in_task(c.small.rows), c.small.rows);
    weight_block b;
    pixel_tile t;
    for (int64_t block = 0, blocks = count_weight_blocks(&c); block < blocks; block++) {
        find_weight_block(work, &c, block, &b);
        matrix weights = packed_block_weights(&b, data_of(work, o->in[1]));
        for (int64_t tile = 0; find_tile(&c, pixels, tile, &t); tile++) {
            if (is_depthwise(&c)) {
                if (b.starts_sum) clear_block(block_of(c.small, t.pixels, b.channels));
                depthwise_tile(&b, &t, weights, ADD_TO_SMALL);
                continue;
            }
            for (int64_t group = 0; group < b.groups.count; group++) {
                matrix patch = gather_patch(&b, &t, group);
                if (!group) prefetch_next_tile(&b, &t);
                multiply(work, patch, block_of(weights, (span){0, weights.rows}, within_block(&b, group)),
                         block_of(c.small, t.pixels, outputs_of(&b, group)), b.starts_sum ? PRODUCT_SETS : PRODUCT_ADDS,
                         NULL);
            }
        }
    }
    finish_product(work, o, pixels, (span){0, c.small.cols});
}

/* Backwards, a task owns lines of the large images. Windows that cross its borders are computed on both sides, so it
 * has whole images or lines for several windows. */
static int64_t lines_in_task(const convolution *c) {
    window_axis down = c->window->axis[0];
    int64_t lines = larger(divide_up(pixels_in_task(c->small.rows), c->window->axis[1].small) * down.stride,
                           8 * (int64_t)(down.kernel - 1) * down.dilation);
    return 2 * lines > down.large ? round_up(lines, down.large) : lines;
}

static int64_t count_lines(const convolution *c) { return c->large.rows / c->window->axis[1].large; }

static int64_t count_backward_tasks(const cpu_launch *work, const op *o) {
    convolution c = convolution_in(work, o);
    return divide_up(count_lines(&c), lines_in_task(&c));
}

/* The small images' pixels whose windows may touch some lines of the large ones. */
static span pixels_reaching(const window *w, span lines) {
    window_axis down = w->axis[0];
    int64_t last = end_of(lines) - 1;
    down.kernel = (down.kernel - 1) * down.dilation + 1;
    int64_t first = lines.first / down.large * down.small +
                    smaller(windows_holding(down, (int)(lines.first % down.large)).first, down.small),
            end = last / down.large * down.small + windows_holding(down, (int)(last % down.large)).end;
    return (span){first * w->axis[1].small, (end - first) * w->axis[1].small};
}

static void backward_task(const cpu_launch *work, const op *o, int64_t task) {
    convolution c = convolution_in(work, o);
    span lines = span_of(task, lines_in_task(&c), count_lines(&c)), pixels = pixels_reaching(c.window, lines),
         results = {lines.first * c.window->axis[1].large, lines.count * c.window->axis[1].large};
    weight_block b;
    pixel_tile t;
    clear_block(rows_of(c.large, results));
    for (int64_t block = 0, blocks = count_weight_blocks(&c); block < blocks; block++) {
        find_weight_block(work, &c, block, &b);
        move_block_weights(&b, data_of(work, o->in[1]), true);
        matrix weights = block_weights(&b, data_of(work, o->in[1]));
        for (int64_t tile = 0; find_tile(&c, pixels, tile, &t); tile++) {
            t.reachable = lines;
            if (is_depthwise(&c)) {
                depthwise_tile(&b, &t, weights, ADD_TO_LARGE);
                continue;
            }
            prefetch_next_tile(&b, &t);
            for (int64_t group = 0; group < b.groups.count; group++) {
                multiply(work, block_of(c.small, t.pixels, outputs_of(&b, group)),
                         rows_of(weights, within_block(&b, group)), empty_patch(&b, &t), PRODUCT_SETS, NULL);
                scatter_patch(&b, &t, group);
            }
        }
    }
    finish_product(work, o, results, (span){0, c.large.cols});
}

static int64_t launch_cost(const cpu_launch *work) {
    int64_t cost = 0;
    FOR_OPS (o, work->plan, work->launch) {
        convolution c = convolution_in(work, o);
        cost += c.small.rows * c.small.cols * larger(c.inputs, ELEMENT_COST / 4) * window_taps(c.window);
    }
    return cost;
}

void run_conv(const cpu_launch *work) {
    if (launch_op(work->plan, work->launch)->transposed)
        for_each_piece(work, count_backward_tasks, backward_task, launch_cost(work));
    else
        for_each_piece(work, count_forward_tasks, forward_task, launch_cost(work));
}

static int64_t count_gradient_tasks(const cpu_launch *work, const op *o) {
    convolution c = convolution_in(work, o);
    return value_of(&work->plan->program, o->out[0])->parts * count_weight_blocks(&c);
}

static void gradient_task(const cpu_launch *work, const op *o, int64_t task) {
    convolution c = convolution_in(work, o);
    int64_t blocks = count_weight_blocks(&c), part = task / blocks;
    span pixels = share_of(part, value_of(&work->plan->program, o->out[0])->parts, c.small.rows);
    weight_block b;
    pixel_tile t;
    find_weight_block(work, &c, task % blocks, &b);
    matrix sums = block_weights(&b, part_of(work, o->out[0], part));
    bool sums_bias = o->out[1] && b.starts_sum;
    double totals[BLOCK_OUTPUTS] = {0};
    clear_block(sums);
    for (int64_t tile = 0; find_tile(&c, pixels, tile, &t); tile++) {
        if (is_depthwise(&c)) depthwise_tile(&b, &t, sums, ADD_TO_WEIGHTS);
        for (int64_t group = 0; !is_depthwise(&c) && group < b.groups.count; group++) {
            matrix patch = gather_patch(&b, &t, group);
            if (!group) prefetch_next_tile(&b, &t);
            multiply(work, block_of(c.small, t.pixels, outputs_of(&b, group)), patch,
                     rows_of(sums, within_block(&b, group)), PRODUCT_OF_TRANSPOSE | PRODUCT_ADDS, NULL);
        }
        if (sums_bias) add_column_sums(block_of(c.small, t.pixels, b.channels), totals);
    }
    move_block_weights(&b, part_of(work, o->out[0], part), false);
    if (sums_bias) store_sums(work, totals, part_of(work, o->out[1], part) + b.channels.first, b.channels.count);
}

void run_conv_gradients(const cpu_launch *work) {
    for_each_piece(work, count_gradient_tasks, gradient_task, launch_cost(work));
}
