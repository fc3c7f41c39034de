/* Turns a plan's launch into a kernel, its grid and its arguments. */
#pragma once

#include "kernels/cuda/chain_arguments.h"
#include "kernels/cuda/choosers.h"
#include "kernels/cuda/narrow_mlp_arguments.h"
#include "kernels/cuda/piped_conv_arguments.h"
#include "kernels/cuda/tall_chain_arguments.h"
#include "plan/run.h"

typedef struct {
    kernel_choice kernel;
    int64_t blocks;
    int threads;
    union {
        run_args run;
        any_chain_args chain;
        product_args product;
        reshape_args reshape;
        gradients_args gradients;
        collect_args collect;
        update_args update;
        load_pixels_args load_pixels;
        conv_args conv;
        conv_gradients_args conv_gradients;
        piped_conv_args piped_conv;
        piped_conv_gradients_args piped_conv_gradients;
        window_args window;
        norm_args norm;
        coefficients_args coefficients;
        squares_args squares;
        norm_pass_args norm_pass;
        narrow_mlp_args narrow_mlp;
        tall_chain_args tall_chain;
        attention_args attention;
        row_sums_args row_sums;
        row_pass_args row_pass;
        piped_product_args piped_product;
        piped_gradients_args piped_gradients;
        char most[12288];
    } args;
} kernel_call;

_Static_assert(sizeof((kernel_call *)0)->args == sizeof((kernel_call *)0)->args.most,
               "a kernel's arguments are too large");

/* An array that is copied in boxes. Its axes are from the innermost on, which has no stride. */
typedef struct {
    const char *data;
    int element, axes;
    int64_t sizes[4], strides[3], box[4];
    bool swizzles;
} box_shape;

typedef struct {
    const plan *plan;
    const launch *launch;
    const run_context *run;
    const target *target;
    void (*encode_boxes)(const box_shape *shape, box_source *source); /* makes a tensor map */
} call_source;

/* Fills in all but args.run. */
void describe_call(const call_source *from, kernel_call *call);
void describe_chain(const call_source *from, kernel_call *call);
/* False if that kernel does not take the product. */
bool describe_piped_product(const call_source *from, kernel_call *call);
void describe_piped_gradients(const call_source *from, kernel_call *call);
void describe_boxes(const call_source *from, value_id x, int64_t box_rows, box_source *source);
void describe_tall_chain(const call_source *from, kernel_call *call);
void describe_narrow_mlp(const call_source *from, kernel_call *call);
/* False if the chain is not one op that can be a row pass. */
bool describe_row_pass(const call_source *from, kernel_call *call);
void describe_quantize(const call_source *from, kernel_call *call);
/* False if the chain is no norm_pass. */
bool describe_norm_pass(const call_source *from, kernel_call *call);
void describe_attention(const call_source *from, kernel_call *call);
void describe_row_sums(const call_source *from, kernel_call *call);
/* False if the chain does more than load and scale images of a few channels. */
bool describe_load_pixels(const call_source *from, kernel_call *call);
void describe_conv(const call_source *from, kernel_call *call);
void describe_conv_gradients(const call_source *from, kernel_call *call);
/* These two give false where the planner has no such tiling. The first starts from the filled-in args.conv. */
bool describe_piped_conv(const call_source *from, kernel_call *call);
bool describe_piped_conv_gradients(const call_source *from, kernel_call *call);
void describe_image_op(const call_source *from, kernel_call *call);
void describe_coefficients(const call_source *from, kernel_call *call);

static inline const value *value_in(const call_source *from, value_id x) { return value_of(&from->plan->program, x); }
static inline char *address_of(const call_source *from, value_id x) {
    return value_address(&from->plan->program, from->run, x);
}
operand_args operand_of(const call_source *from, value_id x);
place memory_place(const call_source *from, value_id x);
/* Of an OP_LOAD or OP_STORE. */
buffer_args buffer_of(const call_source *from, const op *o);
row_source row_source_of(const call_source *from, value_id x);
/* Whether its rows can be read as they are, 16 bytes at a time. */
static inline bool has_whole_pieces(buffer_args buffer, wick_type type, int64_t cols) {
    return buffer.type == type && buffer.is_aligned && cols * buffer.element_bytes % 16 == 0;
}
scalar_pair scalars_of(const call_source *from, const op *o);
