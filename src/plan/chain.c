/* Lays a chain's values out in a block's shared memory. */
#include "plan/passes.h"

/* Tensor cores take 16 rows at a time. */
enum { PRODUCT_ROWS = 16, MAX_PRODUCT_ROWS = 128 };

/* More than SHARING_STAGES would keep a block from getting ready beside one of the launch before. */
enum { MAX_SLOTS = MAX_CHAIN_MOVES + MAX_CHAIN_OPS, FEWEST_STAGES = 2, SHARING_STAGES = 3, MOST_STAGES = 5 };

typedef struct {
    const program *program;
    int first_op, op_count;
    bool has_product, has_room;
    int stream_stages;
    int64_t all_stages, panel_bytes; /* of all products; and what warpgroups need for the widest left operand */
    int count;
    slot slots[MAX_SLOTS];
    int first_use[MAX_SLOTS], last_use[MAX_SLOTS]; /* the first ops of steps */
    int heir[MAX_SLOTS];                           /* a later slot that takes over its memory, or 0 */
    bool inherits[MAX_SLOTS];
} layout;

static int find_slot(const layout *c, value_id x) {
    for (int i = 0; i < c->count; i++)
        if (c->slots[i].value == x) return i;
    return -1;
}

static bool leaves_chain(const layout *c, const value *v) {
    return v->space != SPACE_ARENA || v->last_reader >= c->first_op + c->op_count;
}

/* Within a step of maps, a thread is safe from the others only in its own part of a slot. So a result may replace an
 * earlier one that is laid out alike, and nothing else. */
static void inherit_within_maps(layout *c, int own, int op_index) {
    wick_type type = value_of(c->program, c->slots[own].value)->type;
    for (int i = own - 1; i >= 0 && !c->inherits[own]; i--) {
        const value *v = value_of(c->program, c->slots[i].value);
        if (c->first_use[i] != c->first_use[own] || c->heir[i] || v->type != type || v->last_reader > op_index ||
            leaves_chain(c, v))
            continue;
        c->heir[i] = own;
        c->inherits[own] = true;
    }
}

/* Values come in before the first op and go out after the last. */
static void use_slot(layout *c, value_id x, int op_index, int step, int input) {
    if (!x) return;
    const op *o = &c->program->ops.items[op_index];
    const value *v = value_of(c->program, x);
    int i = find_slot(c, x);
    bool is_weight = o->kind == OP_PRODUCT && input == 1;
    /* A slot holds all of a weight or the block's rows of a value, not both. */
    c->has_room &= i >= 0 ? c->slots[i].is_weight == is_weight : c->count < MAX_SLOTS;
    if (!c->has_room) return;
    if (i < 0) {
        c->slots[i = c->count++] = (slot){.value = x, .fetched = input >= 0, .is_weight = is_weight};
        c->first_use[i] = input >= 0 ? -1 : step;
        c->last_use[i] = input < 0 && leaves_chain(c, v) ? INT32_MAX : step;
        c->heir[i] = c->inherits[i] = 0;
        if (input < 0 && o->kind == OP_MAP) inherit_within_maps(c, i, op_index);
    }
    c->last_use[i] = (int)larger(c->last_use[i], step);
    c->slots[i].whole |= c->slots[i].is_weight || v->rows != op_rows(c->program, o);
}

int64_t stream_stages_for(const program *p, const op *o) {
    return divide_up(value_of(p, o->out[0])->cols, STREAM_COLS) *
           divide_up(value_row_bytes(value_of(p, o->in[0])), STREAM_INNER_BYTES);
}

static void find_slots(layout *c, const program *p, int first_op, int op_count, int stream_stages) {
    int moves = 0, bytes = CHAIN_HEAD_BYTES;
    c->stream_stages = stream_stages;
    c->program = p;
    c->first_op = first_op;
    c->op_count = op_count;
    c->has_product = false;
    c->has_room = op_count <= MAX_CHAIN_OPS;
    c->count = 0;
    c->all_stages = c->panel_bytes = 0;
    for (int index = first_op, step = index; index < first_op + op_count; index++) {
        const op *o = &p->ops.items[index];
        bool streams = stream_stages && o->kind == OP_PRODUCT;
        step = streams ? index : first_of_step(p, step, o);
        if (step == index || o->kind != OP_MAP) bytes += STEP_BYTES;
        bytes += streams                                                          ? SOURCE_BYTES
                 : o->kind == OP_MAP || o->kind == OP_LOAD || o->kind == OP_STORE ? LIST_ITEM_BYTES
                                                                                  : 0;
        c->has_product |= o->kind == OP_PRODUCT;
        if (o->kind == OP_PRODUCT) c->all_stages += stream_stages_for(p, o);
        if (streams && wick_type_size(value_of(p, o->in[0])->type) == 2)
            c->panel_bytes = larger(c->panel_bytes, round_up(value_of(p, o->in[0])->cols, 128) * 2 * PRODUCT_ROWS);
        for (int i = 0; i < ROW_OP_INPUTS + ROW_OP_OUTPUTS; i++) {
            bool is_input = i < ROW_OP_INPUTS;
            if (op_reaches_across(o, i))
                moves++;
            else if (!streams || i != 1)
                use_slot(c, is_input ? o->in[i] : o->out[i - ROW_OP_INPUTS], index, step, is_input ? i : -1);
        }
    }
    for (int i = 0; i < c->count; i++) moves += c->slots[i].fetched || c->last_use[i] == INT32_MAX;
    c->has_room &= moves <= MAX_CHAIN_MOVES && bytes + moves * LIST_ITEM_BYTES <= CHAIN_BYTES;
}

/* Returns the bytes that the slots need for a tile of rows. */
static int64_t place_slots(layout *c, int tile_rows) {
    tenancy blocks[MAX_SLOTS];
    int order[MAX_SLOTS], scratch[MAX_SLOTS];
    for (int i = 0; i < c->count; i++) {
        int at = i;
        for (; at > 0 && c->first_use[order[at - 1]] > c->first_use[i]; at--) order[at] = order[at - 1];
        order[at] = i;
    }
    for (int at = 0; at < c->count; at++) {
        slot *s = &c->slots[order[at]];
        const value *v = value_of(c->program, s->value);
        /* The extra 16 bytes put neighbouring rows in different banks. */
        int64_t row_bytes = round_up(v->cols, 16) * (int64_t)wick_type_size(v->type) + 16;
        s->rows = s->whole ? (int)round_up(v->rows, s->is_weight ? 16 : 1) : tile_rows;
        s->row_bytes = (int)smaller(row_bytes, INT32_MAX);
        int last = order[at];
        while (c->heir[last]) last = c->heir[last];
        blocks[at] = (tenancy){c->inherits[order[at]] ? 0 : round_up(s->rows * row_bytes, 16), 0,
                               c->first_use[order[at]], c->last_use[last]};
    }
    int64_t bytes = pack_tenancies(blocks, c->count, scratch);
    for (int at = 0; at < c->count; at++) c->slots[order[at]].offset = (int)smaller(blocks[at].offset, INT32_MAX);
    for (int i = 0; i < c->count; i++)
        if (c->heir[i]) c->slots[c->heir[i]].offset = c->slots[i].offset;
    return bytes;
}

static int64_t stream_bytes(const layout *c, int stages) {
    return stages ? stages * STREAM_STAGE_BYTES + STREAM_ALIGNMENT + c->panel_bytes : 0;
}

static bool fits_in(layout *c, int tile_rows, int64_t shared_bytes) {
    return c->has_room &&
           place_slots(c, tile_rows) + stream_bytes(c, c->stream_stages) + CHAIN_FIXED_BYTES <= shared_bytes;
}

static int fewest_rows(const layout *c) { return c->has_product ? PRODUCT_ROWS : 1; }

/* Every block reads all weights, which pays if all blocks run at once. */
bool chain_may_stream(int64_t rows, const target *t) {
    return t->narrow != WICK_FLOAT64 && rows <= (int64_t)t->processors * PRODUCT_ROWS;
}

static bool fits_streamed(layout *c, const program *p, int first_op, int op_count, const target *t) {
    if (!chain_may_stream(op_rows(p, &p->ops.items[first_op]), t)) return false;
    find_slots(c, p, first_op, op_count, FEWEST_STAGES);
    return c->has_product && fits_in(c, PRODUCT_ROWS, t->shared_bytes);
}

static bool find_layout(layout *c, const program *p, int first_op, int op_count, const target *t) {
    find_slots(c, p, first_op, op_count, 0);
    return fits_in(c, fewest_rows(c), t->shared_bytes) ||
           (c->has_product && fits_streamed(c, p, first_op, op_count, t));
}

/* Warpgroups are quicker than warps if the stages are half full, unless the chain has the kernel for plain networks. */
static bool is_better_streamed(const layout *c, const target *t) {
    int64_t weight_bytes = 0;
    bool has_norm = false;
    for (int i = 0; i < c->count; i++)
        weight_bytes += c->slots[i].is_weight ? value_bytes(value_of(c->program, c->slots[i].value)) : 0;
    for (const op *o = c->program->ops.items + c->first_op, *end = o + c->op_count; o < end; o++)
        has_norm |= o->kind == OP_ROW_NORM || o->kind == OP_ROW_NORM_SLOPE;
    return target_has_pipes(t) && has_norm && weight_bytes * 2 >= c->all_stages * STREAM_STAGE_BYTES;
}

bool chain_fits(const program *p, int first_op, int op_count, const target *t) {
    layout c;
    return !target_is_gpu(t) || find_layout(&c, p, first_op, op_count, t);
}

/* Small tiles spread a small batch over the GPU. Large ones share fetched weights and give every thread work. */
static int choose_tile_rows(layout *c, int64_t rows, const target *t) {
    int64_t widest = 1;
    for (int index = c->first_op; index < c->first_op + c->op_count; index++) {
        const op *o = &c->program->ops.items[index];
        widest = larger(widest, larger(value_of(c->program, o->in[0])->cols, value_of(c->program, o->out[0])->cols));
    }
    int tile_rows = fewest_rows(c);
    for (;; tile_rows *= 2) {
        bool crowded = divide_up(rows, tile_rows) > 2 * (int64_t)t->processors;
        bool wanted = c->has_product
                          ? crowded && tile_rows < MAX_PRODUCT_ROWS
                          : (crowded || tile_rows * widest < 512) && tile_rows < smaller(rows, MAX_CHAIN_ROWS);
        if (!wanted || !fits_in(c, 2 * tile_rows, t->shared_bytes / 2)) return tile_rows;
    }
}

bool continues_maps(const program *p, const op *o) {
    return o->kind == OP_MAP && first_of_step(p, (int)(o - 1 - p->ops.items), o) < o - p->ops.items;
}

static bool is_early_op(const layout *c, const op *o) {
    if (o->kind != OP_LOAD && o->kind != OP_MAP && o->kind != OP_DROPOUT && o->kind != OP_POSITIONS &&
        o->kind != OP_RANDOM)
        return false;
    /* Maps that are one step stay together. */
    const op *first = c->program->ops.items + c->first_op;
    if ((o > first && continues_maps(c->program, o)) ||
        (o + 1 < first + c->op_count && continues_maps(c->program, o + 1)))
        return false;
    for (int i = 0; i < OP_INPUTS; i++) {
        int at = find_slot(c, o->in[i]);
        if (o->in[i] && (at < 0 || !c->slots[at].early || c->slots[at].fetched)) return false;
    }
    return true;
}

/* Reading the caller's buffers needs nothing from the launch before, so it can overlap it. The results wait in slots,
 * since nothing may be written to memory yet. */
static void hoist_early_ops(layout *c, int tile_rows, const target *t) {
    const op *first = c->program->ops.items + c->first_op, *end = first + c->op_count;
    for (const op *o = first; o < end; o++) {
        int at = find_slot(c, o->out[0]);
        if (at < 0 || !is_early_op(c, o)) continue;
        int first_use = c->first_use[at];
        c->first_use[at] = -1;
        c->slots[at].early = fits_in(c, tile_rows, t->shared_bytes);
        if (!c->slots[at].early) c->first_use[at] = first_use;
    }
}

wick_status chain_lay_out(plan *pl, launch *l, const target *t) {
    layout c;
    int64_t rows = op_rows(&pl->program, launch_op(pl, l));
    l->tile_rows = 1;
    if (!find_layout(&c, &pl->program, l->first_op, l->op_count, t)) return WICK_OK;
    if (!c.stream_stages && is_better_streamed(&c, t) && !fits_streamed(&c, &pl->program, l->first_op, l->op_count, t))
        find_slots(&c, &pl->program, l->first_op, l->op_count, 0);
    l->tile_rows = c.stream_stages ? PRODUCT_ROWS : choose_tile_rows(&c, rows, t);
    if (!pl->program.loads_own_stores && divide_up(rows, l->tile_rows) <= 2 * (int64_t)t->processors)
        hoist_early_ops(&c, l->tile_rows, t);
    l->stream_offset = (int)place_slots(&c, l->tile_rows);
    l->stream_stages = c.stream_stages;
    while (c.stream_stages &&
           l->stream_stages < smaller(c.all_stages, 2 * divide_up(rows, PRODUCT_ROWS) > t->processors ? SHARING_STAGES
                                                                                                      : MOST_STAGES) &&
           l->stream_offset + stream_bytes(&c, l->stream_stages + 1) + CHAIN_FIXED_BYTES <= t->shared_bytes)
        l->stream_stages++;
    l->shared_bytes = l->stream_offset + (int)stream_bytes(&c, l->stream_stages);
    l->first_slot = pl->slots.count;
    l->slot_count = c.count;
    for (int i = 0; i < c.count; i++) {
        if (c.slots[i].fetched) c.slots[i].early = plan_can_read_early(pl, l, c.slots[i].value);
        if (!LIST_PUSH(pl->slots, c.slots[i])) return NO_MEMORY();
    }
    return WICK_OK;
}
