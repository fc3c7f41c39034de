/* A chain's arguments: its steps, and the moves before and after them. */
#include "kernels/cuda/calls.h"

#include <string.h>

typedef struct {
    const call_source *from;
    const program *program;
    chain_args *args;
    int warps, buffer_count, move_count;
} chain_builder;

static int shift_for(int64_t count) {
    int shift = 0;
    while ((int64_t)1 << shift < count) shift++;
    return shift;
}

static slot_args slot_args_of(const slot *s) {
    return (slot_args){(uint16_t)(s->offset / 16), (uint16_t)(s->row_bytes / 16)};
}

static move *add_move(chain_builder *b, value_id x) {
    place where = memory_place(b->from, x);
    move *m = &b->args->moves[b->move_count++];
    *m = (move){where.data, where.row_bytes, .is_watched = where.is_watched != 0};
    return m;
}

static bool moves_in(const chain_builder *b, const slot *s, move_phase phase) {
    return s->fetched ? phase == (s->early ? FETCH_EARLY : FETCH)
                      : phase == SPILL && value_of(b->program, s->value)->stored;
}

static int64_t pieces_per_warp(const chain_builder *b, const move *m) {
    return (m->whole_rows ? m->whole_rows : b->args->tile_rows) * (int64_t)m->pieces / m->warps;
}

/* Spare warps go, one by one, to the move that would take longest. */
static void share_out_warps(chain_builder *b, move_phase phase, int first) {
    move *moves = b->args->moves + first;
    int count = b->move_count - first;
    /* The last warp first has to find the samples. */
    for (int spare = b->warps - count - (phase == FETCH_EARLY); count && spare > 0; spare--) {
        move *slowest = moves;
        for (move *m = moves + 1; m < moves + count; m++)
            if (pieces_per_warp(b, m) > pieces_per_warp(b, slowest)) slowest = m;
        slowest->warps++;
    }
    memset(b->args->first_moves[phase], b->move_count, sizeof b->args->first_moves[phase]);
    for (int i = 0, warp = 0; i < count; warp += moves[i++].warps) {
        moves[i].first_warp = (uint8_t)(warp % b->warps);
        if (warp < b->warps) memset(&b->args->first_moves[phase][warp], first + i, moves[i].warps);
    }
    b->args->move_ends[phase] = (uint8_t)b->move_count;
}

static void add_moves(chain_builder *b, move_phase phase) {
    const launch *l = b->from->launch;
    int first = b->move_count;
    for (int i = l->first_slot; i < l->first_slot + l->slot_count; i++) {
        const slot *s = &b->from->plan->slots.items[i];
        if (!moves_in(b, s, phase)) continue;
        const value *v = value_of(b->program, s->value);
        move *m = add_move(b, s->value);
        m->data_bytes = (int32_t)(v->cols * (int64_t)wick_type_size(v->type));
        m->slot = slot_args_of(s);
        m->pieces = (uint16_t)(phase == SPILL ? value_row_bytes(v) / 16 : s->row_bytes / 16 - 1);
        m->reciprocal = reciprocal_of(m->pieces);
        m->whole_rows = (uint16_t)(s->whole ? v->rows : 0);
        m->pads_rows = s->is_weight;
        m->warps = 1;
    }
    share_out_warps(b, phase, first);
}

static int add_buffer(chain_builder *b, const op *o) {
    b->args->buffers[b->buffer_count] = buffer_of(b->from, o);
    if (o->kind == OP_LOAD || o->variant) b->args->rows_per_sample = b->args->buffers[b->buffer_count].rows_per_sample;
    return b->buffer_count++;
}

static void set_operand(chain_builder *b, const op *o, chain_step *step, int index, value_id x) {
    if (!x || (o->kind == OP_PRODUCT && index == 1 && b->from->launch->stream_stages)) return;
    const slot *s = op_reaches_across(o, index) ? NULL : plan_slot(b->from->plan, b->from->launch, x);
    step->present |= (uint8_t)(1 << index);
    step->narrow |= (uint8_t)((wick_type_size(value_of(b->program, x)->type) == 2) << index);
    step->operands[index] = s ? slot_args_of(s) : (slot_args){.at = (uint16_t)(add_move(b, x) - b->args->moves)};
    if (op_reaches_across(o, index))
        b->args->moves[b->move_count - 1].row_bytes = (int32_t)value_row_bytes(value_of(b->program, x));
    if (s && s->whole && !(step->kind == OP_PRODUCT && index == 1)) step->operands[index].row_pieces = 0;
}

static step_form form_of(const chain_builder *b, const op *o) {
    wick_type narrow = b->from->target->narrow, result = value_of(b->program, o->out[0])->type;
    if (o->out[1]) return PRODUCT_ANY;
    if (o->transposed && o->variant == FN_RELU && result == narrow) return PRODUCT_RELU;
    if (o->transposed && o->variant == FN_COPY && result == b->program->real) return PRODUCT_LAST;
    bool all_narrow = result == narrow && value_of(b->program, o->in[3])->type == narrow;
    return !o->transposed && !o->in[2] && o->variant == FN_RELU_SLOPE && all_narrow ? PRODUCT_RELU_SLOPE : PRODUCT_ANY;
}

static bool is_usual_loss(const op *o) {
    return o->kind == OP_CROSS_ENTROPY || (o->kind == OP_POINT_LOSS && o->variant <= LOSS_SQUARED_ERROR && !o->in[3]);
}

static void add_step(chain_builder *b, const op *o) {
    const value *in = value_of(b->program, o->in[0]), *out = value_of(b->program, o->out[0]);
    chain_step *step = &b->args->steps[b->args->step_count++];
    *step = (chain_step){(uint8_t)o->kind,
                         (uint8_t)o->variant,
                         .transposed = o->transposed,
                         .index = o->index,
                         .first_draw = o->first_draw,
                         .in_cols = (int32_t)in->cols,
                         .out_cols = (int32_t)out->cols,
                         .scalar = scalars_of(b->from, o)};
    if (o->kind == OP_LOAD || o->kind == OP_STORE) {
        const value *moved = o->kind == OP_LOAD ? out : in;
        step->index = add_buffer(b, o);
        step->holds_integers = moved->type == WICK_INT32;
    }
    if (o->kind == OP_PRODUCT) {
        step->form = (uint8_t)form_of(b, o);
        step->shift = (uint8_t)shift_for(b->args->tile_rows / 16);
        step->groups = (int32_t)divide_up(out->cols, 16) << step->shift;
    } else {
        step->shift = (uint8_t)shift_for(smaller(round_up(in->cols, 16) / 2, 32));
        step->groups =
            (int32_t)(o->kind == OP_STORE ? in->stride : round_up(out->cols, b->from->launch->slot_count ? 16 : 8)) / 8;
        step->reciprocal = reciprocal_of(step->groups);
        if (is_usual_loss(o) && round_up(in->cols, 16) == 2 << step->shift) step->form = SHORT_LOSS;
        if (o->kind == OP_LOAD && step->holds_integers) step->form = LABELS;
        if (o->kind == OP_ROW_NORM || o->kind == OP_ROW_NORM_SLOPE)
            step->shift = step->groups >= 64 ? 5 : step->groups >= 16 ? 4 : 3;
        /* These have no other use for their operand's width. */
        if (o->kind == OP_GATHER) step->in_cols = (int32_t)value_of(b->program, o->in[1])->rows;
        if (o->kind == OP_ROTARY) step->in_cols = o->variant;
        if (o->kind == OP_MASK) step->in_cols = (int32_t)o->scalar[0];
        if (o->kind == OP_POSITIONS) step->in_cols = (int32_t)o->scalar[0];
        if (o->kind == OP_TRANSPOSE || o->kind == OP_PICK)
            step->in_cols = (int32_t)value_of(b->program, o->in[1])->cols;
        if (o->kind == OP_TRANSPOSE) memcpy(&step->scalar, &o->swap, sizeof o->swap);
        if (o->kind == OP_ALONG_COLUMNS || o->kind == OP_ALONG_ROWS) memcpy(&step->scalar, &o->axis, sizeof o->axis);
    }
    for (int i = 0; i < ROW_OP_INPUTS; i++) set_operand(b, o, step, i, i == 1 && !o->in[1] ? o->in[0] : o->in[i]);
    for (int i = 0; i < ROW_OP_OUTPUTS; i++) set_operand(b, o, step, ROW_OP_INPUTS + i, o->out[i]);
}

/* In a step of three launches, the other two get ready while the chain runs, which slows it by a quarter where they
 * share a multiprocessor. A small chain keeps them off its own, and finds those empty again in the next step. */
static bool wants_processors_to_itself(const call_source *from) {
    const launch *l = from->launch, *first = from->plan->launches.items;
    return from->plan->launches.count == 3 && l == first + 1 && first->kind == LAUNCH_PRODUCT &&
           op_rows(&from->plan->program, launch_op(from->plan, l)) <=
               (int64_t)l->tile_rows * (from->target->processors / 8);
}

static bool is_basic_step(const chain_step *step) {
    return step->form != PLAIN || step->kind == OP_MAP || step->kind == OP_DROPOUT || step->kind == OP_LOAD ||
           step->kind == OP_STORE;
}

static chain_kind kind_of_chain(const launch *l, const chain_args *args, bool has_products) {
    if (l->stream_stages) return CHAIN_STREAMING;
    if (!has_products) return l->slot_count ? CHAIN_WITHOUT_PRODUCTS : CHAIN_IN_MEMORY;
    for (int i = 0; i < args->step_count; i++)
        if (!is_basic_step(&args->steps[i])) return CHAIN_WITH_PRODUCTS;
    return CHAIN_OF_BASIC_STEPS;
}

void describe_chain(const call_source *from, kernel_call *call) {
    const launch *l = from->launch;
    const op *ops = launch_op(from->plan, l);
    chain_args *args = &call->args.chain;
    bool has_products = false;
    FOR_OPS (o, from->plan, l) has_products |= o->kind == OP_PRODUCT;
    call->threads = has_products ? MAX_CHAIN_THREADS : BLOCK_THREADS;
    chain_builder b = {from, &from->plan->program, args, .warps = call->threads / 32};
    args->order = from->run->order;
    args->rows = (int32_t)op_rows(b.program, ops);
    args->tile_rows = l->tile_rows;
    args->rows_per_sample = args->step_count = 0;
    for (move_phase phase = 0; phase < MOVE_PHASES; phase++) add_moves(&b, phase);
    for (int i = 0; i < l->op_count; i++)
        if (l->early_ops >> i & 1) add_step(&b, &ops[i]);
    args->early_steps = args->step_count;
    for (int i = 0; i < l->op_count; i++)
        if (!(l->early_ops >> i & 1)) add_step(&b, &ops[i]);
    for (chain_step *step = args->steps; step < args->steps + args->step_count; step++)
        if (step->form == LABELS && args->buffers[step->index].rows_per_sample != args->rows_per_sample)
            step->form = PLAIN;
    /* A label is loaded by the thread that found its sample. */
    if (args->early_steps) args->steps[0].skips_barrier = args->steps[0].holds_integers;
    describe_stream(from, args);
    call->kernel = kernels_for(from->target)->chain(kind_of_chain(l, args, has_products));
    call->kernel.shared_bytes =
        wants_processors_to_itself(from) ? (int)from->target->shared_bytes - CHAIN_FIXED_BYTES : l->shared_bytes;
    call->blocks = divide_up(args->rows, l->tile_rows);
}
