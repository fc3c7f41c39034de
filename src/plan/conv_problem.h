/* What the tilings of convolutions have in common. */
#pragma once

#include "plan/conv_tiling.h"

/* Lets two blocks share a multiprocessor, so that one computes while the other waits. */
enum { SHARED_LIMIT = 113 << 10 };

typedef struct {
    const target *target;
    conv_geometry base;
    int64_t element, limit, pool[2], patches;
} conv_problem;

conv_problem problem_for(const program *p, const op *o, value_id source, value_id result, const target *t);
/* Whole images if they fit, else tiles that are up to about `across` wide. */
void cut_tiles(const conv_problem *q, conv_geometry *g, int64_t pixels, int64_t across);
int64_t tile_pixels(const conv_geometry *g);
int64_t all_tiles(const conv_geometry *g);
/* Returns the bytes of a chunk's patch. */
int64_t lay_out_patch(const conv_problem *q, conv_geometry *g);
/* Whether every pixel of the source is in some tile's patch. */
bool covers_source(const conv_geometry *g, bool transposed);
