/* Runs of narrow products on many rows, whose weights stay in shared memory and whose activations in registers. */
#pragma once

#include "plan/plan.h"

enum { TALL_TILE_ROWS = 64, MAX_TALL_WIDTH = 128, MAX_TALL_LAYERS = 16, TALL_BIASES_TOGETHER = 4 };

static inline bool is_tall(int64_t rows, const target *t) { return rows >= TALL_TILE_ROWS * (int64_t)t->processors; }

/* Whether some weight gradients are of so many rows of float32 that their tiles should sum the biases' on the way. */
bool gradients_are_tall(const program *p, const op *first, int count, const target *t);
/* The ops of the LAUNCH_TALL_CHAIN that begins at this one, or 0. */
int count_tall_chain_ops(const program *p, int first_op, const target *t);
/* The width that all products among some ops are padded to: MAX_TALL_WIDTH or half of it. */
int tall_chain_width(const program *p, const op *first, int count);
/* What a product takes of shared memory. The biases of a few layers share their panels, and the first has them. */
int tall_weight_bytes(const program *p, const op *o, int width);
int tall_bias_bytes(const op *o, int layer, int width);
