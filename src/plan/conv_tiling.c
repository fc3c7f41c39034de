#include "plan/conv_problem.h"

static int64_t count_slices(const conv_geometry *g) {
    return (int64_t)g->axis[0].window * g->axis[1].window * (g->chunk / 8);
}

/* The most source channels that a block reads: those of the groups that its own belong to, widened to multiples of 8.
 */
static int64_t source_span(const conv_geometry *g) {
    int64_t outputs = g->result_channels / g->groups, inputs = g->source_channels / g->groups;
    bool aligned = g->channels % outputs == 0 || outputs % g->channels == 0;
    int64_t span = (divide_up(g->channels, outputs) + !aligned) * inputs;
    return smaller(round_up(g->source_channels, 8), round_up(span, 8) + (aligned && span % 8 == 0 ? 0 : 8));
}

static int64_t count_windows(const conv_problem *q, const conv_geometry *g) {
    return divide_up(q->base.axis[0].window, g->axis[0].window) * divide_up(q->base.axis[1].window, g->axis[1].window);
}

/* Halves the chunk, and then the window; false when both are least. */
static bool shrink_pass(conv_geometry *g) {
    tile_axis *a = &g->axis[g->axis[0].window == 1];
    if (g->chunk > 8)
        g->chunk = (int32_t)round_up(g->chunk / 2, 8);
    else if (a->window > 1)
        a->window = (a->window + 1) / 2;
    else
        return false;
    return true;
}

static void count_tiles(conv_tiling *c) {
    const conv_geometry *g = &c->geometry;
    c->tiles = all_tiles(g);
    c->blocks_per_tile = divide_up(g->result_channels, g->channels);
}

/* In cycles of shared memory, which is what bounds it: a fragment takes four. Float32 has three products and a split.
 */
static int64_t step_cost(const conv_problem *q, int down, int across) {
    return q->element == 2 ? 4 * (down + across) : 16 * down * across + 12 * (down + across);
}

static conv_tiling try_shape(const conv_problem *q, warp_shape shape, int warps_across, int64_t pixels,
                             bool transposed) {
    conv_tiling c = {q->base, shape, .cost = INT64_MAX};
    conv_geometry *g = &c.geometry;
    g->warps_across = warps_across;
    g->channels = warps_across * WARP_ACROSS(shape) * 16;
    g->chunk = (int32_t)smaller(source_span(g), 256);
    cut_tiles(q, g, pixels, 32);
    int64_t rows = round_up(tile_pixels(g), WARP_DOWN(shape) * 16L), staged = 0;
    int64_t sums = rows * 4 + (rows + 2L * CONV_WARPS) * (g->channels + 8) * larger(q->element, 4);
    if (tile_pixels(g) > pixels || sums > q->limit) return c;
    do {
        int64_t inner = round_up(count_slices(g), 2) * 8;
        c.patch_bytes = (int32_t)lay_out_patch(q, g);
        c.table_bytes = (int32_t)smaller(
            round_up(rows * 8 + c.patch_bytes / g->pixel_bytes * 4L + inner / 8 * SLICE_BYTES, 16), q->limit);
        staged = q->patches * c.patch_bytes +
                 (transposed ? inner * (g->channels + 8) * q->element : g->channels * (inner * q->element + 16));
    } while (c.table_bytes + staged > q->limit && shrink_pass(g));
    if (c.table_bytes + staged > q->limit) return c;
    c.shared_bytes = (int32_t)larger(c.table_bytes + staged, sums);
    c.covers_source = count_windows(q, g) == 1 && covers_source(g, transposed);
    count_tiles(&c);
    int64_t passes = divide_up(source_span(g), g->chunk) * count_windows(q, g),
            warps = rows / 16 / WARP_DOWN(shape) * warps_across;
    int64_t pass = staged / 32 + divide_up(count_slices(g), 2) * larger(warps, 4) *
                                     step_cost(q, WARP_DOWN(shape), WARP_ACROSS(shape));
    int64_t block = 1000 + passes * pass + tile_pixels(g) * smaller(g->channels, g->result_channels) / 4;
    /* Two blocks on a multiprocessor take turns at its units, but wait for memory at the same time. */
    int64_t turns = divide_up(c.tiles * c.blocks_per_tile, q->target->processors);
    c.cost = turns * block + divide_up(turns, 2) * (1000 + 2000 * passes);
    return c;
}

conv_tiling tile_conv(const program *p, const op *o, const target *t) {
    static const struct {
        warp_shape shape;
        int warps_across;
    } shapes[] = {{WARP_4_BY_1, 1}, {WARP_4_BY_2, 1}, {WARP_2_BY_1, 1}, {WARP_2_BY_2, 1}, {WARP_2_BY_1, 2},
                  {WARP_2_BY_4, 1}, {WARP_2_BY_2, 2}, {WARP_2_BY_1, 4}, {WARP_2_BY_4, 2}};
    conv_problem q = problem_for(p, o, o->in[0], o->out[0], t);
    conv_tiling best = {.cost = INT64_MAX};
    /* With a long stride, even the patch of a single tap may not fit for a full tile. */
    for (int shrink = 0; shrink <= 9 && best.cost == INT64_MAX; shrink++)
        for (int i = 0; i < COUNT_OF(shapes); i++) {
            int64_t pixels = CONV_WARPS / shapes[i].warps_across * WARP_DOWN(shapes[i].shape) * 16 >> shrink;
            if (pixels < q.pool[0] * q.pool[1] ||
                WARP_DOWN(shapes[i].shape) * WARP_ACROSS(shapes[i].shape) > CONV_WARP_TILES(q.element))
                continue;
            conv_tiling tried = try_shape(&q, shapes[i].shape, shapes[i].warps_across, pixels, o->transposed);
            if (tried.cost < best.cost) best = tried;
        }
    return best;
}

conv_tiling tile_conv_gradient(const program *p, const op *o, const target *t) {
    conv_problem q = problem_for(p, o, o->in[1], o->in[0], t);
    conv_tiling c = {q.base};
    conv_geometry *g = &c.geometry;
    int64_t outputs = g->groups > 1 ? g->result_channels / g->groups : g->result_channels;
    g->channels = outputs <= 16 ? 16 : outputs <= 32 || q.element == 8 ? 32 : 64;
    g->chunk = (int32_t)smaller(source_span(g), 256);
    int down = g->channels == 16 ? 1 : 2, warps_down = g->channels / 16 / down;
    /* One slice is for the bias. */
    while (count_slices(g) >= 2L * GRADIENT_WARP_TILES * CONV_WARPS / warps_down) shrink_pass(g);
    int64_t sums = 16L * CONV_WARPS * (GRADIENT_WARP_TILES * 16 + 8) * larger(q.element, 4);
    for (int64_t pixels = 512;;) {
        cut_tiles(&q, g, pixels, 32);
        int64_t rows = round_up(tile_pixels(g), 16), patch = lay_out_patch(&q, g),
                stage = patch + rows * (g->channels + 8) * q.element;
        c.table_bytes = (int32_t)round_up(
            16 + rows * 12 + patch / g->pixel_bytes * 8 + 2L * GRADIENT_WARP_TILES * CONV_WARPS * SLICE_BYTES, 16);
        c.patch_bytes = (int32_t)patch;
        c.stage_bytes = (int32_t)stage;
        if (c.table_bytes + 2 * stage <= q.limit) break;
        if (pixels > 64 || !shrink_pass(g)) pixels = larger(1, pixels * 3 / 4);
    }
    for (g->warps_across = 1; 2L * GRADIENT_WARP_TILES * g->warps_across <= count_slices(g);) g->warps_across *= 2;
    c.shared_bytes = c.table_bytes + (int32_t)larger(2L * c.stage_bytes, sums);
    count_tiles(&c);
    c.blocks_per_tile *= divide_up(source_span(g), g->chunk) * count_windows(&q, g);
    int64_t steps = divide_up(tile_pixels(g), 16) * warps_down * g->warps_across;
    c.cost =
        c.tiles * c.blocks_per_tile * (500 + c.stage_bytes / 24 + steps * step_cost(&q, down, GRADIENT_WARP_TILES));
    return c;
}
