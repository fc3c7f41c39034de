#include "kernels/cuda/calls.h"

static row_pass_args args_for(const call_source *from, const op *o, const value *shape) {
    return (row_pass_args){.in = memory_place(from, o->in[o->kind == OP_ALONG_ROWS]),
                           .out = memory_place(from, o->out[0]),
                           .rows = (int32_t)shape->rows,
                           .cols = (int32_t)shape->cols,
                           .variant = o->variant,
                           .scalar = scalars_of(from, o),
                           .axis = o->axis};
}

/* Here the columns are the heads, the variant is their size, and at least eight threads share one. */
static void describe_head_dots(const call_source *from, const op *o, kernel_call *call) {
    const value *out = value_in(from, o->out[0]);
    row_pass_args *args = &call->args.row_pass;
    *args = args_for(from, o, out);
    args->other = memory_place(from, o->in[1]);
    args->variant = o->index;
    for (args->shift = 3; 16 << args->shift < o->index * (int)wick_type_size(from->target->narrow);) args->shift++;
    call->blocks = divide_up(out->rows * out->cols, PASS_PIECES * BLOCK_THREADS >> args->shift);
}

bool describe_row_pass(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    if (from->launch->op_count > 1 || !can_be_row_pass(&from->plan->program, o, from->target) ||
        !value_in(from, o->out[0])->stored)
        return false;
    call->kernel = kernels_for(from->target)->row_pass(o->kind, o->variant);
    if (o->kind == OP_HEAD_DOTS) {
        describe_head_dots(from, o, call);
        return true;
    }
    bool holds_rows = o->kind != OP_MAP && o->kind != OP_ALONG_ROWS;
    const value *shape = value_in(from, holds_rows ? o->in[0] : o->out[0]);
    int64_t in_row = shape->cols * (int64_t)wick_type_size(from->target->narrow) / 16;
    row_pass_args *args = &call->args.row_pass;
    *args = args_for(from, o, shape);
    if (o->kind == OP_MAP) args->other = memory_place(from, o->in[1]);
    if (o->kind == OP_ROW_NORM) {
        args->weight = memory_place(from, o->in[2]);
        args->bias = memory_place(from, o->in[3]);
        if (value_in(from, o->out[1])->stored) args->statistics = memory_place(from, o->out[1]);
    }
    while (holds_rows && (int64_t)PASS_PIECES << args->shift < in_row) args->shift++;
    call->blocks =
        holds_rows ? divide_up(shape->rows, BLOCK_THREADS >> args->shift)
                   : divide_up(shape->rows * in_row, o->kind == OP_MAP ? BLOCK_THREADS * PASS_PIECES : BLOCK_THREADS);
    return true;
}

void describe_quantize(const call_source *from, kernel_call *call) {
    const op *o = launch_op(from->plan, from->launch);
    const value *in = value_in(from, o->in[0]);
    call->args.row_pass = args_for(from, o, in);
    call->args.row_pass.statistics = memory_place(from, o->out[1]);
    call->blocks = divide_up(in->rows, BLOCK_THREADS / 32);
    call->kernel = choose_quantize();
}
