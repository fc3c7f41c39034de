/* How a GPU's blocks share a convolution.
 *
 * A block takes a tile of the result's pixels and some of its channels. It stages the patch of the source that they
 * read, once, and every tap then reads that patch at another offset. What does not fit is done in passes: over chunks
 * of the source's channels and, for huge kernels, over windows of taps. A transposed convolution with a stride has
 * phases: each residue of the result's coordinates is a convolution of its own, with some of the taps. */
#pragma once

#include "plan/plan.h"

enum { CONV_WARPS = 8 };
/* A slice is eight channels at one tap. This is its entry in a block's table. */
enum { SLICE_BYTES = 12 };
/* A weight gradient's warp holds this many tiles of 16 columns: of (tap, channel). */
enum { GRADIENT_WARP_TILES = 5 };

/* A warp's tiles of 16 pixels by 16 channels. */
typedef enum { WARP_4_BY_1, WARP_4_BY_2, WARP_2_BY_1, WARP_2_BY_2, WARP_2_BY_4 } warp_shape;
#define WARP_DOWN(shape) ((shape) <= WARP_4_BY_2 ? 4 : 2)
#define WARP_ACROSS(shape) ((shape) == WARP_2_BY_4 ? 4 : (shape) == WARP_2_BY_2 || (shape) == WARP_4_BY_2 ? 2 : 1)

/* The most that leave a warp registers enough, by the bytes of an operand's element. */
#define CONV_WARP_TILES(element) (16 / (element))

typedef struct {
    int32_t source, result; /* extents */
    int32_t tile, tiles;    /* in each phase */
    int32_t phases;
    int32_t source_step;   /* from one of the tile's pixels to the next */
    int32_t tap_step;      /* in the source, from one of a phase's taps to the next */
    int32_t window, patch; /* the taps in a pass, and the pixels that they reach */
    uint32_t tile_reciprocal, patch_reciprocal, window_reciprocal;
    int32_t kernel, padding, dilation;
} tile_axis;

typedef struct {
    tile_axis axis[2];
    int32_t images, tile_images;
    int32_t source_channels, result_channels, groups;
    int32_t chunk;       /* source channels in a pass: a multiple of 8 */
    int32_t pixel_bytes; /* in the patch */
    int32_t channels;    /* of the result, in a block: a power of two from 16 */
    int32_t warps_across;
} conv_geometry;

typedef struct {
    conv_geometry geometry;
    warp_shape shape;        /* not for a weight gradient */
    int64_t tiles;           /* of pixels, over all phases */
    int64_t blocks_per_tile; /* for the channels and, in a weight gradient, for the passes */
    int64_t cost;            /* roughly, in cycles */
    /* Shared memory, in bytes. A convolution has tables, the patch, the patch of the input's addend and the weights.
     * A weight gradient has tables and two stages, each of the patch and the tile. */
    int32_t table_bytes, patch_bytes, stage_bytes, shared_bytes;
    bool covers_source; /* every pixel of the source is in some block's patch, in one pass over the taps */
} conv_tiling;

/* The cost is INT64_MAX if what is fused into the op leaves no tiling. */
conv_tiling tile_conv(const program *p, const op *o, const target *t);
/* Its source is the large image, and its result the small. */
conv_tiling tile_conv_gradient(const program *p, const op *o, const target *t);

/* ceil(2^31 / divisor), with which a multiplication divides numbers below 2^15. */
static inline uint32_t reciprocal_of(int64_t divisor) { return (uint32_t)divide_up((int64_t)1 << 31, divisor); }
