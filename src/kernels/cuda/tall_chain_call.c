/* The arguments of the kernel for runs of narrow products on many rows. */
#include "kernels/cuda/calls.h"

static place stored_place(const call_source *from, value_id x) {
    return x && value_in(from, x)->stored ? memory_place(from, x) : (place){0};
}

static bool is_narrow(const call_source *from, value_id x) { return value_in(from, x)->type == from->target->narrow; }

static bool is_relu(const call_source *from, const op *o) {
    if (o->out[1] || !is_narrow(from, o->out[0])) return false;
    return o->transposed ? o->variant == FN_RELU : o->variant == FN_RELU_SLOPE && is_narrow(from, o->in[3]);
}

static void describe_ending(tall_chain_args *args) {
    tall_layer *last = &args->layers[args->layer_count - 1];
    bool is_bare = last->function == FN_COPY && !last->bare.data;
    if (is_bare && !args->results.data && !last->out.is_narrow && !last->out.is_watched) {
        args->results = (buffer_args){last->out.data, last->out.row_bytes, 1, WICK_FLOAT32, sizeof(float), true};
        last->out.data = NULL;
    }
    if (args->results.data) last->ending = is_bare && !last->out.data ? TALL_RESULTS : TALL_ANY;
}

void describe_tall_chain(const call_source *from, kernel_call *call) {
    tall_chain_args *args = &call->args.tall_chain;
    const program *p = &from->plan->program;
    const op *first = launch_op(from->plan, from->launch), *product = first + (first->kind == OP_LOAD);
    const value *in = value_in(from, product->in[0]);
    int width = tall_chain_width(p, first, from->launch->op_count), bytes = 0, biases = 0;
    *args = (tall_chain_args){.rows = (int32_t)in->rows,
                              .weights_are_early = true,
                              .inputs = row_source_of(from, product->in[0]),
                              .loaded = stored_place(from, first == product ? 0 : product->in[0])};
    args->inputs_are_whole = has_whole_pieces(args->inputs.buffer, in->type, in->cols);
    FOR_OPS (o, from->plan, from->launch) {
        if (o->kind == OP_STORE) args->results = buffer_of(from, o);
        if (o->kind != OP_PRODUCT) continue;
        int index = args->layer_count++;
        tall_layer *l = &args->layers[index];
        if (index % TALL_BIASES_TOGETHER == 0) biases = bytes;
        bytes += tall_bias_bytes(o, index, width);
        *l = (tall_layer){.weights = operand_of(from, o->in[1]),
                          .bias = (const float *)address_of(from, o->in[2]),
                          .inputs = (int32_t)value_in(from, o->in[0])->cols,
                          .outputs = (int32_t)value_in(from, o->out[0])->cols,
                          .function = o->variant,
                          .weights_offset = bytes,
                          .bias_panels = biases,
                          .bias_k = index % TALL_BIASES_TOGETHER * 16,
                          .ending = is_relu(from, o) ? TALL_RELU : TALL_ANY,
                          .scalar = scalars_of(from, o),
                          .other = memory_place(from, o->in[3]),
                          .out = stored_place(from, o->out[0]),
                          .bare = stored_place(from, o->out[1])};
        bytes += tall_weight_bytes(p, o, width);
        args->weights_are_early &=
            l->weights.is_early && (!l->bias || plan_can_read_early(from->plan, from->launch, o->in[2]));
    }
    describe_ending(args);
    call->kernel = kernels_for(from->target)->tall_chain(width, product->transposed);
    call->kernel.shared_bytes += bytes;
    call->blocks = smaller(divide_up(in->rows, TALL_TILE_ROWS), from->target->processors);
    call->threads = tall_warpgroups(width, wick_type_size(in->type)) * WARPGROUP_THREADS;
}
