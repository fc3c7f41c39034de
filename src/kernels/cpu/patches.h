/* A convolution goes a block of weights and a tile of the small image's pixels at a time. For those, the large image's
 * values form a patch, with a row for each pixel and a column for each tap and input. The rest is a product.
 *
 * In either direction, "outputs" are the small image's channels and "inputs" the large one's. */
#pragma once

#include "kernels/cpu/variant.h"
#include "kernels/formulas/windows.h"

enum { TILE_PIXELS = 64, BLOCK_OUTPUTS = 256, BLOCK_COLS = 288, PATCH_STRIDE_LIMIT = BLOCK_COLS + LANES };

typedef struct {
    const window *window;
    matrix small, large;
    int64_t outputs, inputs; /* in a group */
} convolution;

static inline convolution convolution_of(const cpu_launch *work, const op *o, value_id small, value_id large) {
    convolution c = {&o->window, operand_of(work, small), operand_of(work, large)};
    c.outputs = c.small.cols / o->window.groups;
    c.inputs = c.large.cols / o->window.groups;
    return c;
}

static inline bool is_depthwise(const convolution *c) { return c->outputs == 1 && c->inputs == 1; }

/* Several groups have all their outputs, and several taps all their inputs. */
typedef struct {
    const convolution *conv;
    span groups, outputs, taps, inputs;
    span channels;         /* the small image's */
    bool starts_sum;       /* it has the first tap's first input */
    real *patch, *weights; /* in the thread's scratch */
    struct {
        int y, x;       /* from a window's place in the large image */
        index_range xs; /* the small image's places for which that is inside */
    } reach[BLOCK_COLS];
} weight_block;

static inline int64_t patch_cols(const weight_block *b) { return b->taps.count * b->inputs.count; }

/* The small image's channels for the block's group `group`, and the large one's. */
static inline span outputs_of(const weight_block *b, int64_t group) {
    return (span){b->channels.first + group * b->outputs.count, b->outputs.count};
}

static inline span inputs_of(const weight_block *b, int64_t group) {
    return (span){(b->groups.first + group) * b->conv->inputs + b->inputs.first, b->inputs.count};
}

/* The part of a tile that lies in one line of one image. */
typedef struct {
    int first, count; /* in the tile */
    int x, y;         /* in the small image; y is times the stride */
    int64_t top;      /* the large image's first line, counted over the batch */
} tile_line;

typedef struct {
    span pixels;
    span reachable; /* lines of the large images, counted over the batch */
    int line_count;
    tile_line lines[TILE_PIXELS];
} pixel_tile;

/* The pixels of a line that a tap connects with the large image. */
typedef struct {
    span pixels;  /* in the tile */
    matrix large; /* their counterparts, with all channels */
} pixel_run;

static inline pixel_run run_of(const weight_block *b, const pixel_tile *t, const tile_line *line, int64_t tap) {
    const window_axis *axes = b->conv->window->axis;
    int64_t y = line->y + b->reach[tap].y, first = larger(line->x, b->reach[tap].xs.first),
            count = smaller(line->x + line->count, b->reach[tap].xs.end) - first;
    if (count <= 0 || y < 0 || y >= axes[0].large || line->top + y < t->reachable.first ||
        line->top + y >= end_of(t->reachable))
        return (pixel_run){{line->first}};
    matrix large = b->conv->large;
    large.data += ((line->top + y) * axes[1].large + first * axes[1].stride + b->reach[tap].x) * large.stride;
    return (pixel_run){{line->first + first - line->x, count},
                       {large.data, count, large.cols, large.stride * axes[1].stride}};
}

#define count_weight_blocks VARIANT(count_weight_blocks)
#define find_weight_block VARIANT(find_weight_block)
#define find_tile VARIANT(find_tile)
#define prefetch_next_tile VARIANT(prefetch_next_tile)
#define empty_patch VARIANT(empty_patch)
#define gather_patch VARIANT(gather_patch)
#define scatter_patch VARIANT(scatter_patch)
#define block_weights VARIANT(block_weights)
#define move_block_weights VARIANT(move_block_weights)
#define packed_block_weights VARIANT(packed_block_weights)
#define depthwise_tile VARIANT(depthwise_tile)

/* patches.c */
int64_t count_weight_blocks(const convolution *c);
void find_weight_block(const cpu_launch *work, const convolution *c, int64_t index, weight_block *b);
/* Tile `index` of some pixels. False if there is none. */
bool find_tile(const convolution *c, span pixels, int64_t index, pixel_tile *t);
void prefetch_next_tile(const weight_block *b, const pixel_tile *t);
matrix empty_patch(const weight_block *b, const pixel_tile *t);
matrix gather_patch(const weight_block *b, const pixel_tile *t, int64_t group);
/* Adds the patch to the large image. */
void scatter_patch(const weight_block *b, const pixel_tile *t, int64_t group);
/* Where products find the block of some weights or their gradient, with a row for each channel and a patch's columns;
 * transposed if it is depthwise. Unless that is in place, move_block_weights copies to or from there. */
matrix block_weights(const weight_block *b, real *weights);
void move_block_weights(const weight_block *b, real *weights, bool to_block);
/* The block's transpose, from the packed form. */
matrix packed_block_weights(const weight_block *b, real *packed);

/* depthwise.c. Adds to one of the three operands the product of the other two. Weights have a row for each tap. */
typedef enum { ADD_TO_SMALL, ADD_TO_LARGE, ADD_TO_WEIGHTS } depthwise_result;
void depthwise_tile(const weight_block *b, const pixel_tile *t, matrix weights, depthwise_result result);
