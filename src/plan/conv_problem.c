#include "plan/conv_problem.h"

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

conv_problem problem_for(const program *p, const op *o, value_id source, value_id result, const target *t) {
    const window *w = &o->window;
    return (conv_problem){t,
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
static int64_t extent_of(const conv_problem *q, int i) {
    return divide_up(q->base.axis[i].result, q->base.axis[i].phases) / q->pool[i] * q->pool[i];
}

static void cut_axis(const conv_problem *q, conv_geometry *g, int i, int64_t most) {
    int64_t units = extent_of(q, i) / q->pool[i], tiles = divide_up(units, larger(1, most / q->pool[i]));
    g->axis[i].tile = (int32_t)(divide_up(units, tiles) * q->pool[i]);
    g->axis[i].tiles = (int32_t)divide_up(extent_of(q, i), g->axis[i].tile);
}

int64_t tile_pixels(const conv_geometry *g) { return (int64_t)g->tile_images * g->axis[0].tile * g->axis[1].tile; }

void cut_tiles(const conv_problem *q, conv_geometry *g, int64_t pixels, int64_t across) {
    cut_axis(q, g, 1, smaller(larger(across, pixels / extent_of(q, 0)), pixels / q->pool[0]));
    cut_axis(q, g, 0, pixels / g->axis[1].tile);
    int64_t images =
        g->axis[0].tiles * g->axis[1].tiles > 1 ? 1 : larger(1, pixels / ((int64_t)g->axis[0].tile * g->axis[1].tile));
    g->tile_images = (int32_t)divide_up(g->images, divide_up(g->images, images));
}

/* An odd number of 16-byte pieces a pixel puts neighbours in different banks. */
int64_t lay_out_patch(const conv_problem *q, conv_geometry *g) {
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

bool covers_source(const conv_geometry *g, bool transposed) {
    bool covers = g->groups == 1;
    for (const tile_axis *a = g->axis; a < g->axis + 2; a++) {
        int64_t origin = transposed ? a->padding - (int64_t)(a->kernel - 1) * a->dilation : -a->padding,
                step = (int64_t)a->tile * a->source_step;
        covers &=
            a->phases == 1 && origin <= 0 && a->patch >= step && origin + (a->tiles - 1) * step + a->patch >= a->source;
    }
    return covers;
}

int64_t all_tiles(const conv_geometry *g) {
    return divide_up(g->images, g->tile_images) * g->axis[0].tiles * g->axis[0].phases * g->axis[1].tiles *
           g->axis[1].phases;
}
