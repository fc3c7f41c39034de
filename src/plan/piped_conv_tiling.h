/* Convolutions on Hopper in 16 bits, without groups. conv_tiling.h explains the terms.
 *
 * A block stays, and takes tile after tile of one phase. Patches come as boxes through a pipe, with all of the source's
 * channels: the chunks lie behind each other. The weights are panels of eight slices. They stay too if there is room,
 * and otherwise stream through a ring. */
#pragma once

#include "plan/conv_tiling.h"

enum { MAX_WEIGHT_STAGES = 32, MAX_PATCH_STAGES = 4, PANEL_ALIGNMENT = 1024, CONV_GATE_BYTES = 640 };

/* The epilogues. Only the last is for a transposed convolution. */
typedef enum {
    PIPED_FORWARDS, /* [bias], [ReLU], [moments] */
    PIPED_POOLED,   /* [bias], the maximum, [ReLU], [dropout] */
    PIPED_FOLDED,   /* [bias], a given norm, [addend], [ReLU] */
    PIPED_BACKWARDS /* [addend], [ReLU's slope], [the backward moments] */
} piped_form;

/* A weight gradient's block has this many warpgroups, and each up to this many tiles of eight slices. */
enum { GRADIENT_WARPGROUPS = 3, GRADIENT_TILES_DOWN = 3 };

/* A warp's pixels at a time, and the stride of their sums, by the width of the products. */
#define WARP_PIXELS(width) ((width) == 16 ? 32 : 16)
#define SUM_STRIDE_FOR(width) ((width) + 4)
/* Such a block takes more than half of the registers. */
#define NEEDS_PROCESSOR(width, form) ((width) == 64 && (form) == PIPED_BACKWARDS)

typedef struct {
    int32_t tiles, parts;        /* a block takes every parts-th tile */
    int32_t stages, stage_bytes; /* a patch, and then the addend's or the gradient's tile */
    int32_t patch_bytes, chunks, chunk_bytes;
    int32_t joins_pixels; /* they lie in the patch as in memory, so a box takes a line of them as one row */
} patch_ring;

typedef struct {
    patch_ring ring;
    int32_t rounds;       /* in a tile; a warpgroup does one at a time */
    int32_t warp_results; /* pixels, after any pooling */
    int32_t tap_slices;   /* with padding */
    int32_t box_slices;   /* of weights that are read the other way */
    int32_t weight_stages, streams;
    int32_t patch_offset, sums_offset,
        slices_offset; /* in shared memory, after the weights; the gates end at the last */
} piped_conv_layout;

typedef struct {
    conv_geometry geometry; /* with a pooling, of the pooled result. Its channels may be 8 */
    piped_conv_layout layout;
    piped_form form;
    int32_t width, shared_bytes;
    int32_t source_skip[2]; /* a kernel of one tap reads only these pixels, and the geometry has no others */
    int64_t cost;
} piped_conv_tiling;

typedef struct {
    conv_geometry geometry;
    patch_ring ring;            /* without the parts */
    int32_t tiles_down, shares; /* warpgroups share the pixels if one can hold all slices */
    int32_t shared_bytes, source_skip[2];
    int64_t blocks_per_tile, cost;
} piped_gradient_tiling;

/* Whether a convolution has one result, and that and what its epilogue reads are narrow and of one shape. */
bool has_plain_results(const program *p, const op *o, const target *t);
/* The cost is in cycles, and INT64_MAX if there is no such tiling. */
piped_conv_tiling tile_piped_conv(const program *p, const op *o, const target *t);
/* For all of a launch's ops, or false. The cost is that of all parts together. */
bool tile_piped_gradients(const program *p, const op *first, int count, const target *t,
                          piped_gradient_tiling *tilings);
