/* A chain's arguments: its steps, and the moves before and after them. */
#include "kernels/cuda/calls.h"

#include <string.h>

_Static_assert(sizeof(chain_args) + 64 <= CHAIN_HEAD_BYTES && sizeof(chain_step) == STEP_BYTES &&
                   sizeof(box_source) == SOURCE_BYTES && sizeof(map_line) <= LIST_ITEM_BYTES &&
                   sizeof(move) <= LIST_ITEM_BYTES && sizeof(buffer_args) <= LIST_ITEM_BYTES,
               "the planner miscounts a chain's arguments");

typedef struct {
    const call_source *from;
    const program *program;
    chain_args *args;
    chain_step *steps;
    int threads, line_count, move_count, buffer_count, source_count, stage_count;
    map_line lines[MAX_CHAIN_OPS];
    move moves[MAX_CHAIN_MOVES];
    buffer_args buffers[MAX_CHAIN_OPS];
    box_source sources[CHAIN_BYTES / (STEP_BYTES + SOURCE_BYTES)];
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
    move *m = &b->moves[b->move_count++];
    *m = (move){where.data, where.row_bytes, .is_watched = where.is_watched != 0};
    return m;
}

static const op *last_op(const chain_builder *b) {
    return launch_op(b->from->plan, b->from->launch) + b->from->launch->op_count - 1;
}

static bool is_early(const chain_builder *b, const op *o) {
    const slot *result = plan_slot(b->from->plan, b->from->launch, o->out[0]);
    return result && result->early && !result->fetched;
}

static bool starts_a_step(const chain_builder *b, const op *o) {
    return o == launch_op(b->from->plan, b->from->launch) || !continues_maps(b->program, o);
}

/* The number of the step before which a result is sent, or 0 if it leaves at the end. */
static int sending_step(const chain_builder *b, const slot *s) {
    const value *v = value_of(b->program, s->value);
    const op *producer = &b->program->ops.items[v->producer];
    if (!b->from->launch->stream_stages || !b->from->target->has_warpgroups || v->watched || is_early(b, producer))
        return 0;
    int before = 0, all = 0;
    for (const op *o = launch_op(b->from->plan, b->from->launch); o <= last_op(b); o++) {
        all += starts_a_step(b, o);
        before += starts_a_step(b, o) && (o <= producer || is_early(b, o));
    }
    return before < smaller(all, 64) ? before : 0;
}

static bool moves_in(const chain_builder *b, const slot *s, move_phase phase) {
    if (s->fetched) return phase == (s->early ? FETCH_EARLY : FETCH);
    return phase >= SPILL && value_of(b->program, s->value)->stored && phase == (sending_step(b, s) ? SEND : SPILL);
}

static int64_t pieces_per_warp(const chain_builder *b, const move *m) {
    return (m->whole_rows ? m->whole_rows : b->args->tile_rows) * (int64_t)m->pieces / m->warps;
}

/* Spare warps go, one by one, to the move that would take longest. */
static void share_out_warps(chain_builder *b, move_phase phase, int first) {
    move *moves = b->moves + first;
    int count = b->move_count - first, warps = b->threads / 32;
    /* The last warp first has to find the samples. */
    for (int spare = warps - count - (phase == FETCH_EARLY); count && phase != SEND && spare > 0; spare--) {
        move *slowest = moves;
        for (move *m = moves + 1; m < moves + count; m++)
            if (pieces_per_warp(b, m) > pieces_per_warp(b, slowest)) slowest = m;
        slowest->warps++;
    }
    memset(b->args->first_moves[phase], b->move_count, sizeof b->args->first_moves[phase]);
    for (int i = 0, warp = 0; i < count; warp += moves[i++].warps) {
        moves[i].first_warp = (uint8_t)(warp % warps);
        if (warp < warps) memset(&b->args->first_moves[phase][warp], first + i, moves[i].warps);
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
        m->pieces = (uint16_t)(phase >= SPILL ? value_row_bytes(v) / 16 : s->row_bytes / 16 - 1);
        m->reciprocal = reciprocal_of(m->pieces);
        m->whole_rows = (uint16_t)(s->whole ? v->rows : 0);
        m->pads_rows = s->is_weight;
        m->warps = 1;
        if (phase != SEND) continue;
        m->sent_before = (uint8_t)sending_step(b, s);
        b->args->sending_steps |= (uint64_t)1 << m->sent_before;
    }
    share_out_warps(b, phase, first);
}

static int add_buffer(chain_builder *b, const op *o) {
    b->buffers[b->buffer_count] = buffer_of(b->from, o);
    if (o->kind == OP_LOAD || o->variant) b->args->rows_per_sample = b->buffers[b->buffer_count].rows_per_sample;
    return b->buffer_count++;
}

static bool is_narrow(const chain_builder *b, value_id x) { return wick_type_size(value_of(b->program, x)->type) == 2; }

/* A value of one row repeats. */
static slot_args rows_in(const slot *s) { return s->whole ? (slot_args){slot_args_of(s).at} : slot_args_of(s); }

static void set_operand(chain_builder *b, const op *o, chain_step *step, int index, value_id x) {
    if (!x || (o->kind == OP_PRODUCT && index == 1 && b->from->launch->stream_stages)) return;
    const slot *s = op_reaches_across(o, index) ? NULL : plan_slot(b->from->plan, b->from->launch, x);
    step->present |= (uint8_t)(1 << index);
    step->narrow |= (uint8_t)(is_narrow(b, x) << index);
    step->operands[index] = !s             ? (slot_args){.at = (uint16_t)(add_move(b, x) - b->moves)}
                            : s->is_weight ? slot_args_of(s)
                                           : rows_in(s);
    if (op_reaches_across(o, index))
        b->moves[b->move_count - 1].row_bytes = (int32_t)value_row_bytes(value_of(b->program, x));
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

static void add_line(chain_builder *b, const op *o) {
    const plan *pl = b->from->plan;
    const launch *l = b->from->launch;
    value_id second = o->in[o->in[1] != 0];
    op affine = {.variant = FN_AFFINE, .scalar = {1, o->variant == FN_ADD ? 1 : o->variant == FN_SUBTRACT ? -1 : -0.0}};
    bool multiplies = o->variant == FN_MULTIPLY, adds = o->variant == FN_ADD || o->variant == FN_SUBTRACT;
    const op *form = multiplies || adds || o->variant == FN_COPY || o->variant == FN_DETACH ? &affine : o;
    b->lines[b->line_count++] =
        (map_line){rows_in(plan_slot(pl, l, o->in[0])),
                   rows_in(plan_slot(pl, l, second)),
                   rows_in(plan_slot(pl, l, o->out[0])),
                   (uint8_t)form->variant,
                   (uint8_t)(is_narrow(b, o->in[0]) | is_narrow(b, second) << 1 | is_narrow(b, o->out[0]) << 2),
                   multiplies,
                   adds,
                   scalars_of(b->from, form)};
    b->steps[b->args->step_count - 1].in_cols++;
}

static void stream_weights(chain_builder *b, const op *o, chain_step *step) {
    const value *weights = value_of(b->program, o->in[1]);
    int stages = b->from->launch->stream_stages;
    step->index = b->stage_count % stages;
    step->shift = (uint8_t)(b->stage_count / stages % 2);
    step->groups =
        (int32_t)smaller(target_has_pipes(b->from->target) ? STREAM_COLS : round_up(weights->rows, 16),
                         o->transposed ? STREAM_COLS : STREAM_INNER_BYTES / (int64_t)wick_type_size(weights->type));
    step->source = (uint32_t)b->source_count;
    bool is_usual = is_narrow(b, o->out[0]) && (!o->in[3] || is_narrow(b, o->in[3])) && (o->transposed || !o->in[2]) &&
                    (!o->out[1] || (is_narrow(b, o->out[1]) && !o->in[3] && o->variant != FN_COPY));
    step->form = is_usual ? PRODUCT_NARROW : PRODUCT_ANY;
    describe_boxes(b->from, o->in[1], step->groups, &b->sources[b->source_count++]);
    b->stage_count += (int)stream_stages_for(b->program, o);
    b->args->streams_early &= plan_can_read_early(b->from->plan, b->from->launch, o->in[1]);
}

/* As many as a row has pairs of columns, or as the block can spare. A short row leaves them all within one warp. */
static int lanes_shift(const chain_builder *b, const op *o, int64_t cols) {
    int64_t pairs = round_up(cols, 16) / 2, spare = b->threads / b->args->tile_rows;
    if (is_usual_loss(o) && pairs <= 32) return shift_for(pairs);
    return shift_for(
        larger(8, smaller(pairs, smaller(spare, pairs <= 64 || b->threads > BLOCK_THREADS ? 32 : BLOCK_THREADS))));
}

static bool is_short_norm(const chain_builder *b, const op *o) {
    if ((o->kind != OP_ROW_NORM && o->kind != OP_ROW_NORM_SLOPE) || !o->in[2] || b->args->tile_rows != 16) return false;
    const value_id activations[] = {o->in[0], o->out[0], o->in[1], o->in[SLOPE_ADDEND]};
    for (int i = 0; i < COUNT_OF(activations); i++)
        if (activations[i] && value_of(b->program, activations[i])->type != b->from->target->narrow) return false;
    return value_of(b->program, o->in[0])->cols <= 128;
}

static void add_step(chain_builder *b, const op *o) {
    const value *in = value_of(b->program, o->in[0]), *out = value_of(b->program, o->out[0]);
    chain_step *step = &b->steps[b->args->step_count++];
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
        step->first_warp = 0;
        step->shift = (uint8_t)shift_for(b->args->tile_rows / 16);
        step->groups = (int32_t)divide_up(out->cols, 16) << step->shift;
        if (b->from->launch->stream_stages) stream_weights(b, o, step);
    } else {
        step->shift = (uint8_t)lanes_shift(b, o, in->cols);
        step->groups =
            (int32_t)(o->kind == OP_STORE ? in->stride : round_up(out->cols, b->from->launch->slot_count ? 16 : 8)) / 8;
        step->reciprocal = reciprocal_of(step->groups);
        if (is_usual_loss(o) && round_up(in->cols, 16) == 2 << step->shift && step->shift <= 5) step->form = SHORT_LOSS;
        if (o->kind == OP_LOAD && step->holds_integers) step->form = LABELS;
        if (o->kind == OP_ROW_NORM || o->kind == OP_ROW_NORM_SLOPE)
            step->shift = step->groups >= 32 && b->args->tile_rows <= 8 ? 5 : step->groups > 8 ? 4 : 3;
        if (is_short_norm(b, o)) step->form = SHORT_NORM, step->shift = 4;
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
    if (o->kind == OP_MAP && b->from->launch->slot_count) {
        step->form = MAPS;
        step->index = b->line_count;
        step->in_cols = 0;
        add_line(b, o);
        return;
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

static bool is_basic_op(const program *p, const op *o) {
    int64_t cols = round_up(value_of(p, o->in[0])->cols, 16);
    if (op_is_loss(o)) return is_usual_loss(o) && (cols == 16 || cols == 32 || cols == 64);
    return o->kind == OP_PRODUCT || o->kind == OP_MAP || o->kind == OP_DROPOUT || o->kind == OP_LOAD ||
           o->kind == OP_STORE;
}

static chain_kind kind_of_chain(const call_source *from) {
    bool has_products = false, is_basic = !from->launch->stream_stages && from->target->narrow != WICK_FLOAT64;
    FOR_OPS (o, from->plan, from->launch) {
        has_products |= o->kind == OP_PRODUCT;
        is_basic &= is_basic_op(&from->plan->program, o);
    }
    return !from->launch->slot_count  ? CHAIN_IN_MEMORY
           : has_products && is_basic ? CHAIN_OF_BASIC_STEPS
                                      : CHAIN_OF_ANY_STEPS;
}

/* Products that do not need each other run side by side, on different warps. */
static void add_steps(chain_builder *b, bool early) {
    int first = b->from->launch->first_op;
    FOR_OPS (o, b->from->plan, b->from->launch) {
        first = first_of_step(b->program, first, o);
        if (early != is_early(b, o)) continue;
        (starts_a_step(b, o) ? add_step : add_line)(b, o);
        if (o->kind != OP_PRODUCT || first == o - b->program->ops.items || b->from->launch->stream_stages) continue;
        chain_step *step = &b->steps[b->args->step_count - 1];
        step->skips_barrier = true;
        step->first_warp = step[-1].first_warp + (uint32_t)step[-1].groups;
    }
}

/* Returns where the list starts. */
static int32_t append_list(chain_args *args, size_t *end, const void *items, size_t size, int count) {
    size_t first = *end = (size_t)round_up((int64_t)*end, size == SOURCE_BYTES ? 64 : 8);
    memcpy((char *)args + first, items, size * (size_t)count);
    *end += size * (size_t)count;
    return (int32_t)first;
}

/* Returns the bytes of arguments. */
static size_t describe_with_threads(const call_source *from, chain_args *args, int threads) {
    const launch *l = from->launch;
    chain_builder b; /* its lists are too long to clear for every launch */
    b.from = from, b.program = &from->plan->program, b.args = args, b.steps = (chain_step *)(args + 1),
    b.threads = threads;
    b.line_count = b.move_count = b.buffer_count = b.source_count = b.stage_count = 0;
    *args = (chain_args){.order = from->run->order,
                         .rows = (int32_t)op_rows(b.program, launch_op(from->plan, l)),
                         .tile_rows = l->tile_rows,
                         .stream_stages = l->stream_stages,
                         .stream_offset = l->stream_offset,
                         .streams_early = true};
    for (move_phase phase = 0; phase < MOVE_PHASES; phase++) add_moves(&b, phase);
    add_steps(&b, true);
    args->early_steps = args->step_count;
    add_steps(&b, false);
    for (chain_step *step = b.steps; step < b.steps + args->step_count; step++)
        if (step->form == LABELS && b.buffers[step->index].rows_per_sample != args->rows_per_sample) step->form = PLAIN;
    /* A label is loaded by the thread that found its sample. */
    if (args->early_steps) b.steps[0].skips_barrier = b.steps[0].form == LABELS;
    size_t end = sizeof *args + (size_t)args->step_count * sizeof *b.steps;
    args->lines_at = append_list(args, &end, b.lines, sizeof *b.lines, b.line_count);
    args->moves_at = append_list(args, &end, b.moves, sizeof *b.moves, b.move_count);
    args->buffers_at = append_list(args, &end, b.buffers, sizeof *b.buffers, b.buffer_count);
    args->sources_at = append_list(args, &end, b.sources, sizeof *b.sources, b.source_count);
    return end;
}

void describe_chain(const call_source *from, kernel_call *call) {
    const launch *l = from->launch;
    chain_args *args = &call->args.chain.head;
    chain_kind kind = kind_of_chain(from);
    if (kind == CHAIN_OF_BASIC_STEPS && describe_with_threads(from, args, BASIC_CHAIN_THREADS) > BASIC_CHAIN_BYTES)
        kind = CHAIN_OF_ANY_STEPS;
    if (kind != CHAIN_OF_BASIC_STEPS) describe_with_threads(from, args, BLOCK_THREADS);
    call->threads = kind == CHAIN_OF_BASIC_STEPS ? BASIC_CHAIN_THREADS
                    : l->stream_stages           ? PIPE_THREADS
                                                 : BLOCK_THREADS;
    call->kernel = kernels_for(from->target)->chain(kind);
    call->kernel.shared_bytes =
        wants_processors_to_itself(from) ? (int)from->target->shared_bytes - CHAIN_FIXED_BYTES : l->shared_bytes;
    call->blocks = divide_up(args->rows, l->tile_rows);
}
