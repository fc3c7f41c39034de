#include "plan/piped_conv_tiling.h"
#include "plan/conv_problem.h"

/* A box has up to this many elements along an axis. A pixel's take one piece of padding. */
enum { BOX_LIMIT = 256, MOST_IN_CHUNK = BOX_LIMIT - 16, MOST_CHANNELS = 2048 };
/* A block's gates, and the way to an aligned address. */
enum { FIXED_BYTES = PANEL_ALIGNMENT + CONV_GATE_BYTES };
enum { LEAST_STREAMED_STAGES = 8 };

static bool can_be_piped(const op *o, const target *t) { return target_has_pipes(t) && o->window.groups == 1; }

bool has_plain_results(const program *p, const op *o, const target *t) {
    const value_id used[] = {o->out[0], o->in[3], o->in[CONV_ADDEND], o->in[CONV_NORMALIZED]};
    for (int i = 0; i < COUNT_OF(used); i++)
        if (used[i] &&
            (value_of(p, used[i])->type != t->narrow || value_of(p, used[i])->rows != value_of(p, used[0])->rows))
            return false;
    return !o->out[1];
}

static bool find_form(const op *o, piped_form *form) {
    *form = o->transposed              ? PIPED_BACKWARDS
            : o->window.pool[0]        ? PIPED_POOLED
            : o->in[CONV_COEFFICIENTS] ? PIPED_FOLDED
                                       : PIPED_FORWARDS;
    if (o->transposed)
        return (o->variant == FN_COPY || o->variant == FN_RELU_SLOPE) && !o->in[2] &&
               !o->out[CONV_MOMENTS] == !o->in[CONV_COEFFICIENTS];
    return (o->variant == FN_COPY || o->variant == FN_RELU) && !o->in[CONV_NORMALIZED] &&
           !o->in[*form == PIPED_FOLDED ? CONV_IN_COEFFICIENTS : CONV_ADDEND];
}

static void skip_unread_pixels(conv_problem *q, int32_t *skip) {
    for (int i = 0; i < 2; i++) {
        tile_axis *a = q->base.axis + i;
        skip[i] = a->kernel == 1 && !a->padding ? a->source_step : 1;
        a->source_step /= skip[i];
        a->source = (int32_t)divide_up(a->source, skip[i]);
    }
}

/* False if no box is that large. */
static bool lay_out_ring(const conv_problem *q, conv_geometry *g, const int32_t *skip, int64_t alignment,
                         patch_ring *ring) {
    int64_t bytes = round_up(lay_out_patch(q, g), alignment);
    if (larger(larger(g->axis[0].patch, g->axis[1].patch), g->tile_images) > BOX_LIMIT ||
        bytes > q->target->shared_bytes)
        return false;
    ring->tiles = (int32_t)all_tiles(g);
    ring->chunk_bytes = (int32_t)bytes;
    ring->patch_bytes = ring->chunks * ring->chunk_bytes;
    ring->joins_pixels = g->pixel_bytes == round_up(g->source_channels, 8) * q->element &&
                         g->chunk >= g->source_channels && skip[1] == 1 &&
                         g->pixel_bytes / 8 * g->axis[1].patch <= BOX_LIMIT;
    return true;
}

/* However short a box's row is, it takes some cycles. */
static int64_t copying_cycles(int64_t rows, int64_t row_bytes) { return rows * larger(row_bytes, 112) / 32; }

static int64_t patch_cycles(const conv_geometry *g, const patch_ring *ring) {
    int64_t lines = (int64_t)ring->chunks * g->tile_images * g->axis[0].patch, line = g->axis[1].patch;
    return ring->joins_pixels ? copying_cycles(lines, line * g->pixel_bytes)
                              : copying_cycles(lines * line, g->pixel_bytes);
}

/* Shared memory bounds a product of 64 rows and 16 values of k. */
static int64_t product_cycles(int64_t width) { return 16 + width / 4; }

static int64_t count_slices(const piped_conv_tiling *c) {
    return (int64_t)c->geometry.axis[0].window * c->geometry.axis[1].window * c->layout.tap_slices;
}

/* A round's latency shows where a multiprocessor has few warpgroups, and its work where it has many. */
static int64_t estimate(const piped_conv_tiling *c, const op *o, int64_t blocks, int64_t processors) {
    const conv_geometry *g = &c->geometry;
    const piped_conv_layout *l = &c->layout;
    int64_t steps = divide_up(count_slices(c), 4), down = WARP_PIXELS(c->width) / 16,
            turns = larger(1, l->warp_results * g->channels / 256), step = 2 * down * product_cycles(c->width);
    int64_t weights = steps * c->width * 64, loading = (o->in[CONV_IN_ADDEND] ? 2 : 1) * patch_cycles(g, &l->ring),
            normalizing = o->in[CONV_IN_COEFFICIENTS] ? 300 + l->ring.patch_bytes / 20 : 0;
    int64_t latency = 300 + normalizing + (l->ring.stages > 1 ? 0 : 1000 + loading) +
                      divide_up(l->rounds, 2) *
                          (steps * larger(60 + step / 2, smaller(l->rounds, 2) * step) + 700 + 300 * turns),
            work = larger(loading + (l->streams ? weights / 32 : 0),
                          100 + normalizing * 2 / 3 + l->rounds * (steps * step * 5 / 4 + 250 + 130 * turns));
    int64_t together = divide_up(blocks, processors);
    return 2000 + (l->ring.stages > 1 ? 1000 + together * loading : 0) +
           together * (300 + smaller(weights, 64 << 10) / 100) +
           divide_up(l->ring.tiles, l->ring.parts) * larger(latency + (together - 1) * work / 3, together * work);
}

/* Shares out the tiles and the shared memory, for `together` blocks on a multiprocessor. */
static void lay_out_blocks(piped_conv_tiling *c, const op *o, const target *t, int together) {
    const conv_geometry *g = &c->geometry;
    piped_conv_layout *l = &c->layout;
    patch_ring *ring = &l->ring;
    int64_t phases = (int64_t)g->axis[0].phases * g->axis[1].phases,
            across = divide_up(g->result_channels, g->channels);
    int64_t each = divide_up(ring->tiles / phases, larger(1, (int64_t)together * t->processors / (phases * across)));
    ring->parts = (int32_t)(divide_up(ring->tiles / phases, each) * phases);
    int64_t panels = divide_up(count_slices(c), 8), panel = c->width * 128L, table = panels * 32 + 32,
            sums =
                (CONV_WARPS * WARP_PIXELS(c->width) * SUM_STRIDE_FOR(c->width) + (6 + 2L * CONV_WARPS) * c->width) * 4L,
            room = (together > 1 ? SHARED_LIMIT : t->shared_bytes) - FIXED_BYTES - table - sums;
    l->streams = panels * panel + ring->stage_bytes > room;
    if (l->streams && (together > 1 || l->rounds > 2)) return;
    int64_t stages = (room - (l->streams ? LEAST_STREAMED_STAGES : panels) * panel) / ring->stage_bytes;
    if (stages < 1) return;
    ring->stages = (int32_t)smaller(smaller(stages, each), l->streams ? 2 : 3);
    int64_t patches = (int64_t)ring->stages * ring->stage_bytes;
    l->weight_stages = (int32_t)(l->streams ? smaller((room - patches) / panel, MAX_WEIGHT_STAGES) : panels);
    l->patch_offset = (int32_t)(l->weight_stages * panel);
    l->sums_offset = (int32_t)(l->patch_offset + patches);
    l->slices_offset = (int32_t)(l->sums_offset + sums + CONV_GATE_BYTES);
    c->shared_bytes = (int32_t)(l->slices_offset + table + PANEL_ALIGNMENT);
    c->cost = estimate(c, o, ring->parts * across, t->processors);
}

static void cut_slices(piped_conv_tiling *c, bool transposed) {
    conv_geometry *g = &c->geometry;
    piped_conv_layout *l = &c->layout;
    int64_t pieces = divide_up(g->source_channels, 8);
    l->ring.chunks = (int32_t)divide_up(g->source_channels, MOST_IN_CHUNK);
    g->chunk = (int32_t)divide_up(pieces, l->ring.chunks) * 8;
    /* Small boxes are slow. */
    l->tap_slices = (int32_t)round_up(pieces, !transposed || pieces < 7 ? 1 : pieces < 14 ? 2 : 4);
    l->box_slices = (int32_t)smaller(l->tap_slices & -l->tap_slices, 8);
}

static void count_pooled_pixels(const conv_problem *q, conv_geometry *g) {
    for (int i = 0; i < 2; i++) {
        tile_axis *a = g->axis + i;
        a->result /= (int32_t)q->pool[i];
        a->tile /= (int32_t)q->pool[i];
        a->source_step *= (int32_t)q->pool[i];
        a->tile_reciprocal = reciprocal_of(a->tile);
    }
}

/* False if there are no such tiles. */
static bool cut_rounds(const conv_problem *q, piped_conv_tiling *c, const op *o, int64_t quarter_rounds, int across) {
    conv_geometry *g = &c->geometry;
    piped_conv_layout *l = &c->layout;
    int64_t pooled = q->pool[0] * q->pool[1];
    l->warp_results = (int32_t)(WARP_PIXELS(c->width) / pooled);
    if (!l->warp_results) return false;
    g->channels = g->result_channels <= 8 ? 8 : c->width;
    cut_tiles(q, g, pooled * quarter_rounds * l->warp_results, across);
    l->rounds = (int32_t)divide_up(tile_pixels(g), 4 * pooled * l->warp_results);
    if (!lay_out_ring(q, g, c->source_skip, 128, &l->ring)) return false;
    l->ring.stage_bytes = (int32_t)q->patches * l->ring.patch_bytes;
    if (o->in[CONV_IN_COEFFICIENTS] && (c->source_skip[0] * c->source_skip[1] > 1 || !covers_source(g, o->transposed)))
        return false;
    count_pooled_pixels(q, g);
    return true;
}

/* With few channels, boxes and rounds are short. Blocks of one tile are then faster if they fill the device just once,
 * and so they are where a pooling would leave most of a warp's lanes without a result. */
static bool suits_single_tiles(const program *p, const op *o, const conv_problem *q) {
    if (q->base.source_channels > 32) return false;
    conv_tiling single = tile_conv(p, o, q->target);
    if (single.cost == INT64_MAX || single.geometry.chunk < q->base.source_channels ||
        (o->in[CONV_IN_COEFFICIENTS] && !single.covers_source))
        return false;
    int64_t blocks = single.tiles * single.blocks_per_tile, processors = q->target->processors;
    return blocks > processors && (blocks <= 2 * processors || q->pool[0] * q->pool[1] > 4);
}

piped_conv_tiling tile_piped_conv(const program *p, const op *o, const target *t) {
    conv_problem q = problem_for(p, o, o->in[0], o->out[0], t);
    piped_conv_tiling best = {.cost = INT64_MAX};
    if (!can_be_piped(o, t) || !has_plain_results(p, o, t) || !find_form(o, &best.form) ||
        q.base.source_channels > MOST_CHANNELS || suits_single_tiles(p, o, &q))
        return best;
    skip_unread_pixels(&q, best.source_skip);
    best.geometry = q.base;
    cut_slices(&best, o->transposed);
    piped_conv_tiling plain = best;
    for (int width = 16; width <= 64 && (width == 16 || width < 2 * q.base.result_channels); width *= 2) {
        plain.width = width;
        int64_t least = INT64_MAX;
        /* Less than a round is for patches that do not fit otherwise. */
        for (int quarters = 32; quarters >= 4 || (quarters && least == INT64_MAX); quarters /= 2)
            for (int across = quarters > 8 ? 16 : 8; across <= (quarters > 8 ? 64 : 32); across *= 2) {
                piped_conv_tiling cut = plain;
                if (!cut_rounds(&q, &cut, o, quarters, across)) continue;
                for (int together = 1; together <= (NEEDS_PROCESSOR(width, cut.form) ? 1 : 2); together++) {
                    piped_conv_tiling tried = cut;
                    lay_out_blocks(&tried, o, t, together);
                    least = smaller(least, tried.cost);
                    if (tried.cost < best.cost) best = tried;
                }
            }
    }
    return best;
}

static void cut_gradient(const conv_problem *q, piped_gradient_tiling *c, int64_t pixels, int64_t across) {
    conv_geometry *g = &c->geometry;
    patch_ring *ring = &c->ring;
    cut_tiles(q, g, pixels, across);
    if (!lay_out_ring(q, g, c->source_skip, PANEL_ALIGNMENT, ring)) return;
    int64_t rows = round_up(tile_pixels(g), 16), tables = 16 + 4 * (rows + 32L * GRADIENT_WARPGROUPS),
            sums = c->shares > 1 ? (GRADIENT_WARPGROUPS - 1) * 64L * c->tiles_down * g->channels * 4 : 0;
    ring->stage_bytes = (int32_t)(ring->patch_bytes + round_up(rows * g->channels * q->element, PANEL_ALIGNMENT));
    ring->stages =
        (int32_t)smaller((q->target->shared_bytes - FIXED_BYTES - tables) / ring->stage_bytes, MAX_PATCH_STAGES);
    if (ring->stages < 2) return;
    c->shared_bytes = (int32_t)(larger((int64_t)ring->stages * ring->stage_bytes + tables, sums) + PANEL_ALIGNMENT);
    int64_t step = larger(80, GRADIENT_WARPGROUPS * c->tiles_down * larger(product_cycles(g->channels), 24)),
            copying = ring->stage_bytes / 32 + rows;
    c->cost = ring->tiles * c->blocks_per_tile * (400 + larger(divide_up(rows / 16, c->shares) * step, copying));
}

static piped_gradient_tiling tile_gradient(const program *p, const op *o, const target *t) {
    conv_problem q = problem_for(p, o, o->in[1], o->in[0], t);
    piped_gradient_tiling best = {.ring.chunks = 1, .cost = INT64_MAX};
    int64_t taps = window_taps(&o->window), bias = o->out[1] != 0, pieces = divide_up(q.base.source_channels, 8),
            most = smaller((8L * GRADIENT_WARPGROUPS * GRADIENT_TILES_DOWN - bias) / taps, MOST_IN_CHUNK / 8);
    if (!can_be_piped(o, t) || !most) return best;
    skip_unread_pixels(&q, best.source_skip);
    conv_geometry *g = &best.geometry;
    *g = q.base;
    g->channels = g->result_channels <= 16 ? 16 : g->result_channels <= 32 ? 32 : 64;
    g->chunk = (int32_t)divide_up(pieces, divide_up(pieces, most)) * 8;
    int64_t tiles_down = divide_up(taps * g->chunk / 8 + bias, 8);
    best.shares = tiles_down <= GRADIENT_TILES_DOWN ? GRADIENT_WARPGROUPS : 1;
    best.tiles_down = (int32_t)divide_up(tiles_down, GRADIENT_WARPGROUPS / best.shares);
    best.blocks_per_tile = divide_up(g->result_channels, g->channels) * divide_up(g->source_channels, g->chunk);
    const piped_gradient_tiling plain = best;
    /* Tiles stay small where there are few, so that blocks can share them. */
    int64_t all = value_of(p, o->in[0])->rows, largest = all >= 1 << 18 ? 1024 : all >= 1 << 15 ? 512 : 256;
    for (int64_t pixels = largest; pixels >= 16 && (pixels >= largest / 2 || best.cost == INT64_MAX);
         pixels = pixels * 3 / 4)
        for (int64_t across = 16; across <= 32; across *= 2) {
            piped_gradient_tiling tried = plain;
            cut_gradient(&q, &tried, pixels, across);
            if (tried.cost < best.cost) best = tried;
        }
    return best;
}

bool tile_piped_gradients(const program *p, const op *first, int count, const target *t,
                          piped_gradient_tiling *tilings) {
    for (int i = 0; i < count; i++)
        if ((tilings[i] = tile_gradient(p, first + i, t)).cost == INT64_MAX) return false;
    return true;
}
