#include "plan/conv_tiling.h"

/* Lets two blocks share a multiprocessor, so that one computes while the other waits. */
enum { SHARED_LIMIT = 113 << 10 };

typedef struct {
    const target *target;
    conv_geometry base;
    int64_t element, limit, pool[2], patches;
} problem;

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

static tile_axis axis_for(window_axis a, bool transposed) {
    if (!transposed)
        return (tile_axis){a.large,
                           a.small,
                           .phases = 1,
                           .source_step = a.stride,
                           .tap_step = a.dilation,
                           .window = a.kernel,
                           .kernel = a.kernel,
                           .padding = a.padding,
                           .dilation = a.dilation};
    int32_t common = (int32_t)common_divisor(a.stride, a.dilation);
    return (tile_axis){a.small,
                       a.large,
                       .phases = a.stride,
                       .source_step = 1,
                       .tap_step = a.dilation / common,
                       .window = (int32_t)divide_up(a.kernel, a.stride / common),
                       .kernel = a.kernel,
                       .padding = a.padding,
                       .dilation = a.dilation};
}

static problem problem_for(const program *p, const op *o, value_id source, value_id result, const target *t) {
    const window *w = &o->window;
    return (problem){t,
                     {{axis_for(w->axis[0], o->transposed), axis_for(w->axis[1], o->transposed)},
                      (int32_t)(value_of(p, source)->rows / window_pixels(w, !o->transposed)),
                      .source_channels = (int32_t)value_of(p, source)->cols,
                      .result_channels = (int32_t)value_of(p, result)->cols,
                      .groups = w->groups},
                     (int64_t)wick_type_size(t->narrow),
                     smaller(t->shared_bytes - CHAIN_FIXED_BYTES, SHARED_LIMIT),
                     {larger(w->pool[0], 1), larger(w->pool[1], 1)},
                     o->in[CONV_IN_ADDEND] ? 2 : 1};
}

/* Pixels that a pooling drops are not computed. */
static int64_t extent_of(const problem *q, int i) {
    return divide_up(q->base.axis[i].result, q->base.axis[i].phases) / q->pool[i] * q->pool[i];
}

static void cut_axis(const problem *q, conv_geometry *g, int i, int64_t most) {
    int64_t units = extent_of(q, i) / q->pool[i], tiles = divide_up(units, larger(1, most / q->pool[i]));
    g->axis[i].tile = (int32_t)(divide_up(units, tiles) * q->pool[i]);
    g->axis[i].tiles = (int32_t)divide_up(extent_of(q, i), g->axis[i].tile);
}

static int64_t tile_pixels(const conv_geometry *g) {
    return (int64_t)g->tile_images * g->axis[0].tile * g->axis[1].tile;
}

/* Whole images if they fit, else nearly square tiles, which have the least border. */
static void cut_tiles(const problem *q, conv_geometry *g, int64_t pixels) {
    cut_axis(q, g, 1, smaller(larger(32, pixels / extent_of(q, 0)), pixels / q->pool[0]));
    cut_axis(q, g, 0, pixels / g->axis[1].tile);
    int64_t images =
        g->axis[0].tiles * g->axis[1].tiles > 1 ? 1 : larger(1, pixels / ((int64_t)g->axis[0].tile * g->axis[1].tile));
    g->tile_images = (int32_t)divide_up(g->images, divide_up(g->images, images));
}

static int64_t count_slices(const conv_geometry *g) {
    return (int64_t)g->axis[0].window * g->axis[1].window * (g->chunk / 8);
}

/* Returns the patch's bytes. An odd number of 16-byte pieces a pixel puts neighbours in different banks. */
static int64_t lay_out_patch(const problem *q, conv_geometry *g) {
    g->pixel_bytes = (int32_t)(g->chunk * q->element / 16 | 1) * 16;
    int64_t bytes = (int64_t)g->pixel_bytes * g->tile_images;
    for (tile_axis *a = g->axis; a < g->axis + 2; a++) {
        a->patch = (int32_t)((int64_t)(a->tile - 1) * a->source_step + (int64_t)(a->window - 1) * a->tap_step + 1);
        a->tile_reciprocal = reciprocal_of(a->tile);
        a->patch_reciprocal = reciprocal_of(a->patch);
        a->window_reciprocal = reciprocal_of(a->window);
        bytes = smaller(bytes * a->patch, INT32_MAX / 4);
    }
    return bytes;
}

/* The most source channels that a block reads: those of the groups that its own belong to, widened to multiples of 8.
 */
static int64_t source_span(const conv_geometry *g) {
    int64_t outputs = g->result_channels / g->groups, inputs = g->source_channels / g->groups;
    bool aligned = g->channels % outputs == 0 || outputs % g->channels == 0;
    int64_t span = (divide_up(g->channels, outputs) + !aligned) * inputs;
    return smaller(round_up(g->source_channels, 8), round_up(span, 8) + (aligned && span % 8 == 0 ? 0 : 8));
}

static int64_t count_windows(const problem *q, const conv_geometry *g) {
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
    c->tiles = divide_up(g->images, g->tile_images) * g->axis[0].tiles * g->axis[0].phases * g->axis[1].tiles *
               g->axis[1].phases;
    c->blocks_per_tile = divide_up(g->result_channels, g->channels);
}

static bool covers_source(const problem *q, const conv_geometry *g, bool transposed) {
    bool covers = g->groups == 1 && count_windows(q, g) == 1;
    for (const tile_axis *a = g->axis; a < g->axis + 2; a++) {
        int64_t origin = transposed ? a->padding - (int64_t)(a->kernel - 1) * a->dilation : -a->padding,
                step = (int64_t)a->tile * a->source_step;
        covers &=
            a->phases == 1 && origin <= 0 && a->patch >= step && origin + (a->tiles - 1) * step + a->patch >= a->source;
    }
    return covers;
}

/* In cycles of shared memory, which is what bounds it: a fragment takes four. Float32 has three products and a split.
 */
static int64_t step_cost(const problem *q, int down, int across) {
    return q->element == 2 ? 4 * (down + across) : 16 * down * across + 12 * (down + across);
}

static conv_tiling try_shape(const problem *q, warp_shape shape, int warps_across, int64_t pixels, bool transposed) {
    conv_tiling c = {q->base, shape, .cost = INT64_MAX};
    conv_geometry *g = &c.geometry;
    g->warps_across = warps_across;
    g->channels = warps_across * WARP_ACROSS(shape) * 16;
    g->chunk = (int32_t)smaller(source_span(g), 256);
    cut_tiles(q, g, pixels);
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
    c.covers_source = covers_source(q, g, transposed);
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
    problem q = problem_for(p, o, o->in[0], o->out[0], t);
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
    problem q = problem_for(p, o, o->in[1], o->in[0], t);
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
        cut_tiles(&q, g, pixels);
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
