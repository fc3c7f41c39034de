/* Cuts a convolution into blocks and tiles, and moves their values. */
#include "kernels/cpu/patches.h"
#include "kernels/cpu/blocks.h"

_Static_assert((TILE_PIXELS + BLOCK_OUTPUTS) * PATCH_STRIDE_LIMIT <= SCRATCH_REALS, "the weights follow the patch");

/* Cuts `outer` runs of `inner` into pieces of up to `limit`: several whole runs, or a part of one. */
typedef struct {
    int64_t outer, inner, outer_size, inner_size;
} cutting;

static cutting cut(int64_t outer, int64_t inner, int64_t limit) {
    if (inner > limit) return (cutting){outer, inner, 1, even_size(inner, limit, LANES)};
    return (cutting){outer, inner, outer * inner <= limit ? outer : limit / inner, inner};
}

static int64_t count_pieces(cutting c) { return divide_up(c.outer, c.outer_size) * divide_up(c.inner, c.inner_size); }

static void find_piece(cutting c, int64_t index, span *outer, span *inner) {
    int64_t in_run = divide_up(c.inner, c.inner_size);
    *outer = span_of(index / in_run, c.outer_size, c.outer);
    *inner = span_of(index % in_run, c.inner_size, c.inner);
}

static cutting cut_channels(const convolution *c) { return cut(c->window->groups, c->outputs, BLOCK_OUTPUTS); }
static cutting cut_columns(const convolution *c) { return cut(window_taps(c->window), c->inputs, BLOCK_COLS); }

int64_t count_weight_blocks(const convolution *c) {
    return count_pieces(cut_channels(c)) * count_pieces(cut_columns(c));
}

void find_weight_block(const cpu_launch *work, const convolution *c, int64_t index, weight_block *b) {
    int64_t across = count_pieces(cut_columns(c));
    find_piece(cut_channels(c), index / across, &b->groups, &b->outputs);
    find_piece(cut_columns(c), index % across, &b->taps, &b->inputs);
    b->conv = c;
    b->channels = (span){b->groups.first * c->outputs + b->outputs.first, b->groups.count * b->outputs.count};
    b->starts_sum = index % across == 0;
    b->patch = scratch_of(work);
    b->weights = b->patch + TILE_PIXELS * PATCH_STRIDE_LIMIT;
    window_axis down = c->window->axis[0], a = c->window->axis[1];
    for (int i = 0; i < b->taps.count; i++) {
        int tap = (int)b->taps.first + i, x = tap % a.kernel * a.dilation - a.padding;
        b->reach[i].y = tap / a.kernel * down.dilation - down.padding;
        b->reach[i].x = x;
        b->reach[i].xs = clipped(-floor_divide(x, a.stride), floor_divide(a.large - 1 - x, a.stride) + 1, a.small);
    }
}

bool find_tile(const convolution *c, span pixels, int64_t index, pixel_tile *t) {
    window_axis down = c->window->axis[0], across = c->window->axis[1];
    if (index * TILE_PIXELS >= pixels.count) return false;
    t->pixels = span_of(index, TILE_PIXELS, pixels.count);
    t->pixels.first += pixels.first;
    t->reachable = (span){0, INT64_MAX};
    t->line_count = 0;
    int64_t line = t->pixels.first / across.small, top = line / down.small * down.large;
    for (int first = 0, x = (int)(t->pixels.first % across.small), y = (int)(line % down.small);
         first < t->pixels.count; first += across.small - x, x = 0) {
        t->lines[t->line_count++] =
            (tile_line){first, (int)smaller(across.small - x, t->pixels.count - first), x, y * down.stride, top};
        if (++y == down.small) y = 0, top += down.large;
    }
    return true;
}

/* Of the large image, the next tile's windows add about its share of the pixels, after this one's last. */
void prefetch_next_tile(const weight_block *b, const pixel_tile *t) {
    const convolution *c = b->conv;
    const window_axis *axes = c->window->axis;
    const tile_line *last = &t->lines[t->line_count - 1];
    int64_t small = end_of(t->pixels), tap = b->taps.count - 1,
            large = (last->top + smaller(last->y + b->reach[tap].y, axes[0].large - 1)) * axes[1].large +
                    (last->x + last->count) * axes[1].stride,
            count = divide_up(TILE_PIXELS * c->large.rows, c->small.rows);
    span inputs = {inputs_of(b, 0).first, b->groups.count * b->inputs.count};
    if (small + TILE_PIXELS <= c->small.rows)
        prefetch_block(block_of(c->small, (span){small, TILE_PIXELS}, b->channels));
    if (large >= 0 && large + count <= c->large.rows && count <= 4 * TILE_PIXELS)
        prefetch_block(block_of(c->large, (span){large, count}, inputs));
}

/* A tap's inputs move in whole vectors where that does no harm. In a patch, the next tap's overwrite the excess. */
static int64_t whole_vectors(const weight_block *b) { return round_up(b->inputs.count, b->inputs.count > 4 ? 8 : 4); }

static int64_t patch_stride(const weight_block *b) {
    return round_up(patch_cols(b) - b->inputs.count + whole_vectors(b), LANES);
}

matrix empty_patch(const weight_block *b, const pixel_tile *t) {
    return (matrix){b->patch, t->pixels.count, patch_cols(b), patch_stride(b)};
}

FORMULA void move_tap(const weight_block *b, const pixel_tile *t, int64_t tap, int64_t channel, matrix patch,
                      bool gathers, int64_t first, int count) {
    real *own = patch.data + tap * b->inputs.count + first;
    for (const tile_line *line = t->lines; line < t->lines + t->line_count; line++) {
        pixel_run run = run_of(b, t, line, tap);
        for (int64_t i = 0; i < run.pixels.count; i++) {
            real *large = run.large.data + i * run.large.stride + channel + first,
                 *row = own + (run.pixels.first + i) * patch.stride;
            VECTORIZED for (int c = 0; c < count; c++) {
                if (gathers)
                    row[c] = large[c];
                else
                    large[c] += row[c];
            }
        }
        for (int64_t i = line->first; gathers && i < run.pixels.first; i++) {
            VECTORIZED for (int c = 0; c < count; c++) own[i * patch.stride + c] = 0;
        }
        for (int64_t i = end_of(run.pixels); gathers && i < line->first + line->count; i++) {
            VECTORIZED for (int c = 0; c < count; c++) own[i * patch.stride + c] = 0;
        }
    }
}

static bool is_pointwise(window_axis a) { return a.kernel == 1 && a.stride == 1 && !a.padding && a.large == a.small; }

matrix gather_patch(const weight_block *b, const pixel_tile *t, int64_t group) {
    if (is_pointwise(b->conv->window->axis[0]) && is_pointwise(b->conv->window->axis[1]))
        return block_of(b->conv->large, t->pixels, inputs_of(b, group));
    matrix patch = empty_patch(b, t);
    int64_t channel = inputs_of(b, group).first,
            cols = smaller(whole_vectors(b), round_up(b->conv->large.cols, ROW_ALIGNMENT) - channel);
    for (int64_t tap = 0; tap < b->taps.count; tap++) FOR_PIECES(cols, move_tap, b, t, tap, channel, patch, true);
    return patch;
}

void scatter_patch(const weight_block *b, const pixel_tile *t, int64_t group) {
    matrix patch = empty_patch(b, t);
    int64_t cols = b->conv->window->groups == 1 ? whole_vectors(b) : b->inputs.count; /* the excess goes to padding */
    for (int64_t tap = 0; tap < b->taps.count; tap++)
        FOR_PIECES(cols, move_tap, b, t, tap, inputs_of(b, group).first, patch, false);
}

/* In the weights, each tap's inputs are padded. */
static int64_t tap_stride(const weight_block *b) { return round_up(b->conv->inputs, ROW_ALIGNMENT); }
static bool has_no_gaps(const weight_block *b) { return b->taps.count == 1 || b->inputs.count == tap_stride(b); }
static int64_t first_column(const weight_block *b) { return b->taps.first * tap_stride(b) + b->inputs.first; }

static matrix weights_in_place(const weight_block *b, real *weights) {
    int64_t stride = window_taps(b->conv->window) * tap_stride(b);
    return (matrix){weights + b->channels.first * stride + first_column(b), b->channels.count, patch_cols(b), stride};
}

matrix block_weights(const weight_block *b, real *weights) {
    if (is_depthwise(b->conv)) return (matrix){b->weights, b->taps.count, b->channels.count, BLOCK_OUTPUTS};
    if (has_no_gaps(b)) return weights_in_place(b, weights);
    return (matrix){b->weights, b->channels.count, patch_cols(b), patch_stride(b)};
}

void move_block_weights(const weight_block *b, real *weights, bool to_block) {
    matrix place = weights_in_place(b, weights), block = block_weights(b, weights);
    for (int64_t tap = 0; block.data != place.data && tap < b->taps.count; tap++) {
        matrix spread = {place.data + tap * tap_stride(b), place.rows, b->inputs.count, place.stride},
               compact = is_depthwise(b->conv)
                             ? (matrix){block.data + tap * block.stride, place.rows, 1, 1}
                             : (matrix){block.data + tap * spread.cols, place.rows, spread.cols, block.stride};
        copy_block(to_block ? spread : compact, to_block ? compact : spread);
    }
}

matrix packed_block_weights(const weight_block *b, real *packed) {
    int64_t stride = round_up(b->conv->small.cols, ROW_ALIGNMENT);
    matrix place = {packed + first_column(b) * stride + b->channels.first, patch_cols(b), b->channels.count, stride};
    if (has_no_gaps(b)) return place;
    matrix block = {b->weights, place.rows, place.cols, round_up(place.cols, LANES)};
    for (int64_t tap = 0; tap < b->taps.count; tap++)
        copy_block(rows_of(place, (span){tap * tap_stride(b), b->inputs.count}),
                   rows_of(block, (span){tap * b->inputs.count, b->inputs.count}));
    return block;
}
