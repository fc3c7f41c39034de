/* The arguments of the kernels for sequences. */
#pragma once

#include "kernels/cuda/arguments.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A warp has 16 positions of one head. */
enum { MAX_ATTENTION_WARPS = 4 };

typedef struct {
    run_args run;
    attention_form form;
    int32_t stream, query_tiles, key_tiles; /* the blocks for a head; forwards there are none for the keys */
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
    int32_t rows, cols, out_rows, row_sets;
} row_sums_args;

/* Each pointer may be NULL. */
typedef struct {
    run_args run;
    int32_t rows, cols, tile_rows, centres, stream;
    float epsilon, rate, kept_scale;
    const char *x, *gradient, *addend;
    const float *first_bias, *weight, *bias;
    char *out, *second_out; /* the second is what is normalised, or the gradient after dropout */
    float *statistics, *bias_parts, *weight_parts;
} norm_pass_args;

kernel_choice norm_pass_kernel_for(wick_type narrow, int cols, bool backwards);
kernel_choice attention_kernel_for(wick_type narrow, int size, bool backwards, int warps);
kernel_choice row_sums_kernel_for(wick_type narrow);

#ifdef __cplusplus
}
#endif
