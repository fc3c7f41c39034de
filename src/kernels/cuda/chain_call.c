/* A chain's arguments: a table of places, and steps that refer to them. */
#include "kernels/cuda/calls.h"

typedef struct {
    const call_source *from;
    const program *program;
    chain_args *args;
    int threads, buffer_count;
    value_id values[MAX_CHAIN_PLACES + 1]; /* of the places */
} chain_builder;

static int shift_for(int64_t count) {
    int shift = 0;
    while ((int64_t)1 << shift < count) shift++;
    return shift;
}

static move_kind move_of(const chain_builder *b, const slot *s) {
    if (!s) return MOVE_NONE;
    if (s->fetched) return s->early ? MOVE_FETCH_EARLY : MOVE_FETCH;
    return s->early && value_of(b->program, s->value)->stored ? MOVE_SPILL : MOVE_NONE;
}

static uint8_t place_index(chain_builder *b, value_id x) {
    for (int i = 0; i < b->args->place_count; i++)
        if (b->values[i] == x) return (uint8_t)i;
    const slot *s = plan_slot(b->from->plan, b->from->launch, x);
    place p = memory_place(b->from, x);
    p.move = (uint8_t)move_of(b, s);
    if (s) {
        p.slot = s->offset;
        p.slot_row_bytes = s->row_bytes;
        p.whole_rows = s->whole ? (int32_t)value_of(b->program, x)->rows : 0;
        p.pads_rows = s->is_weight;
    }
    b->values[b->args->place_count] = x;
    b->args->places[b->args->place_count] = p;
    return (uint8_t)b->args->place_count++;
}

static void add_moving_places(chain_builder *b) {
    const launch *l = b->from->launch;
    place_index(b, 0);
    b->args->move_ends[MOVE_NONE] = b->args->place_count;
    for (move_kind move = MOVE_FETCH_EARLY; move <= MOVE_SPILL; move++) {
        for (int i = l->first_slot; i < l->first_slot + l->slot_count; i++)
            if (move_of(b, &b->from->plan->slots.items[i]) == move) place_index(b, b->from->plan->slots.items[i].value);
        b->args->move_ends[move] = b->args->place_count;
    }
}

static int add_buffer(chain_builder *b, const op *o, int64_t cols) {
    const binding *bound = &b->from->run->bindings[o->index];
    int64_t element = (int64_t)wick_type_size(bound->type), rows_per_sample = bound->sample_size / cols;
    int64_t offsets = (int64_t)(uintptr_t)bound->data | bound->stride | (rows_per_sample > 1 ? cols * element : 0);
    b->args->buffers[b->buffer_count] =
        (buffer_args){bound->data,          bound->stride,    (int32_t)rows_per_sample,
                      (uint8_t)bound->type, (uint8_t)element, offsets % smaller(16, 8 * element) == 0};
    if (o->kind == OP_LOAD) b->args->rows_per_sample = (int32_t)rows_per_sample;
    return b->buffer_count++;
}

static int lane_shift_for(const chain_builder *b, const op *o, int64_t in_cols, int64_t out_cols) {
    if (o->kind == OP_PRODUCT) return shift_for(b->args->tile_rows / 16);
    if (o->kind >= OP_SOFTMAX) return shift_for(smaller(round_up(in_cols, 16) / 2, 32));
    return shift_for(smaller(round_up(o->kind == OP_STORE ? in_cols : out_cols, 16) / 8, b->threads));
}

static void add_step(chain_builder *b, const op *o) {
    const value *in = value_of(b->program, o->in[0]), *out = value_of(b->program, o->out[0]);
    chain_step step = {
        (uint8_t)o->kind, (uint8_t)o->variant, o->transposed,      (uint8_t)lane_shift_for(b, o, in->cols, out->cols),
        o->index,         (int32_t)in->cols,   (int32_t)out->cols, .scalar = scalars_of(b->from, o)};
    if (o->kind == OP_LOAD || o->kind == OP_STORE) {
        const value *moved = o->kind == OP_LOAD ? out : in;
        step.index = add_buffer(b, o, moved->cols);
        step.holds_integers = moved->type == WICK_INT32;
    }
    for (int i = 0; i < OP_INPUTS; i++) step.in[i] = place_index(b, o->in[i]);
    for (int i = 0; i < OP_OUTPUTS; i++) step.out[i] = place_index(b, o->out[i]);
    b->args->steps[b->args->step_count++] = step;
}

/* A warp for each tile of the widest product, as far as that goes. */
static int threads_for(const call_source *from, bool *has_products) {
    int64_t tiles = 0;
    FOR_OPS (o, from->plan, from->launch)
        if (o->kind == OP_PRODUCT)
            tiles = larger(tiles, divide_up(value_of(&from->plan->program, o->out[0])->cols, 16) *
                                      from->launch->tile_rows / 16);
    *has_products = tiles > 0;
    return tiles > BLOCK_THREADS / 32 ? MAX_CHAIN_THREADS : BLOCK_THREADS;
}

void describe_chain(const call_source *from, kernel_call *call) {
    const launch *l = from->launch;
    const op *ops = launch_op(from->plan, l);
    chain_args *args = &call->args.chain;
    bool has_products;
    chain_builder b = {from, &from->plan->program, args, .threads = threads_for(from, &has_products)};
    args->order = from->run->order;
    args->rows = (int32_t)op_rows(b.program, ops);
    args->tile_rows = l->tile_rows;
    args->rows_per_sample = args->step_count = args->place_count = 0;
    add_moving_places(&b);
    for (int i = 0; i < l->op_count; i++)
        if (l->early_ops >> i & 1) add_step(&b, &ops[i]);
    args->early_steps = args->step_count;
    for (int i = 0; i < l->op_count; i++)
        if (!(l->early_ops >> i & 1)) add_step(&b, &ops[i]);
    /* Early results share no slot, so loads need no barrier between them. */
    for (int i = 0; i + 1 < args->early_steps; i++)
        args->steps[i].next_is_independent = args->steps[i + 1].kind == OP_LOAD && args->steps[i].kind == OP_LOAD;
    if (args->step_count > args->early_steps) args->steps[args->step_count - 1].next_is_independent = true;
    call->kernel = chain_kernel_for(from->target->narrow, has_products);
    call->kernel.shared_bytes = l->shared_bytes;
    call->blocks = divide_up(args->rows, l->tile_rows);
    call->threads = b.threads;
}
