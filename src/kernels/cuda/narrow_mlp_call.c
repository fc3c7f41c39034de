/* The arguments of the kernel for narrow networks on large batches. */
#include "kernels/cuda/calls.h"

void describe_narrow_mlp(const call_source *from, kernel_call *call) {
    narrow_mlp_args *args = &call->args.narrow_mlp;
    int count = 0, left = 0;
    FOR_OPS (o, from->plan, from->launch) {
        if (o->kind == OP_PRODUCT && o->transposed) {
            if (!count) args->inputs = row_source_of(from, o->in[0]);
            args->layers[count] = (narrow_layer){address_of(from, o->in[1]), (const float *)address_of(from, o->in[2]),
                                                 .inputs = (int32_t)value_in(from, o->in[0])->cols,
                                                 .outputs = (int32_t)value_in(from, o->out[0])->cols};
            left = ++count;
        }
        if (o->kind == OP_OUTER) {
            args->layers[--left].weight_parts = (float *)address_of(from, o->out[0]);
            args->layers[left].bias_parts = (float *)address_of(from, o->out[1]);
        }
        if (!op_is_loss(o)) continue;
        args->rows = (int32_t)value_in(from, o->in[0])->rows;

        args->scale = (float)(o->scalar[0] / (double)value_in(from, o->in[0])->cols);
        args->targets = row_source_of(from, o->in[1]);
        args->loss_parts = (float *)address_of(from, o->out[1]);
        call->blocks = value_in(from, o->out[1])->parts;
    }
    call->kernel = choose_narrow_mlp(count, args->layers[count - 1].outputs);
    args->inputs_are_whole = has_whole_pieces(args->inputs.buffer, WICK_BFLOAT16, args->layers[0].inputs);
    call->threads = (NARROW_WORKERS + 1) * WARPGROUP_THREADS;
}
