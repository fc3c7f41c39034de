/* The arguments of the kernels for sequences. */
#pragma once

#include "kernels/cuda/arguments.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A warp has 16 positions of one head. */
enum { MAX_ATTENTION_WARPS = 4 };

typedef struct {
    int size, warps;
    bool backwards, in_panels; /* the second: the block may be a warpgroup */
    bool owns_head;            /* backwards, one block finds all of a head's gradients */
} attention_shape;

typedef struct {
    run_args run;
    attention_form form;
    draw_origin draws;
    int32_t tiles;    /* the blocks for a head's queries, and backwards as many for its keys */
    int32_t together; /* heads whose blocks start in the order of their lengths; backwards, key heads */
    float rate;
    scalar_pair scalar; /* the scores' scale, and dropout's */
    operand_args queries, keys, gradient;
    place totals, dots, out, key_out;
    const int32_t *lengths;
} attention_args;

/* A block has this many rows of the result, which are as far apart as there are such sets. */
enum { ROW_SUM_ROWS = 32 };

typedef struct {
    run_args run;
    place in, out;
    const int32_t *indices;
    int32_t rows, cols, out_rows, row_sets, has_early_indices;
} row_sums_args;

/* Each pointer may be NULL. */
typedef struct {
    run_args run;
    int32_t rows, cols, tile_rows, centres;
    draw_origin draws;
    float epsilon, rate, kept_scale;
    const char *x, *gradient, *addend;
    const float *first_bias, *weight, *bias;
    char *out, *second_out; /* the second is what is normalised, or the gradient after dropout */
    float *statistics, *bias_parts, *weight_parts;
} norm_pass_args;

#ifdef __cplusplus
}
#endif
