/* Lays a chain's values out in a block's shared memory. */
#include "plan/passes.h"

/* Tensor cores take 16 rows at a time. */
enum { PRODUCT_ROWS = 16, MAX_PRODUCT_ROWS = 128 };

enum { MAX_SLOTS = MAX_CHAIN_MOVES + MAX_CHAIN_OPS };

typedef struct {
    const program *program;
    int first_op, op_count;
    bool has_product, has_room;
    int stream_stages;
    int count;
    slot slots[MAX_SLOTS];
    int first_use[MAX_SLOTS], last_use[MAX_SLOTS]; /* ops */
} layout;

static int find_slot(const layout *c, value_id x) {
    for (int i = 0; i < c->count; i++)
        if (c->slots[i].value == x) return i;
    return -1;
}

static bool leaves_chain(const layout *c, const value *v) {
    return v->space != SPACE_ARENA || v->last_reader >= c->first_op + c->op_count;
}

/* Values come in before the first op and go out after the last. */
static void use_slot(layout *c, value_id x, int op_index, int input) {
    const op *o = &c->program->ops.items[op_index];
    const value *v = value_of(c->program, x);
    int i = find_slot(c, x);
    bool is_weight = o->kind == OP_PRODUCT && input == 1;
    /* A slot holds all of a weight or the block's rows of a value, not both. */
    c->has_room &= i >= 0 ? c->slots[i].is_weight == is_weight : c->count < MAX_SLOTS;
    if (!x || !c->has_room) return;
    if (i < 0) {
        c->slots[i = c->count++] = (slot){.value = x, .fetched = input >= 0, .is_weight = is_weight};
        c->first_use[i] = input >= 0 ? -1 : op_index;
        c->last_use[i] = input < 0 && leaves_chain(c, v) ? INT32_MAX : op_index;
    }
    c->last_use[i] = (int)larger(c->last_use[i], op_index);
    c->slots[i].whole |= c->slots[i].is_weight || v->rows != op_rows(c->program, o);
}

static void find_slots(layout *c, const program *p, int first_op, int op_count, int stream_stages) {
    int buffers = 0, moves = 0;
    int64_t stages = 0;
    c->stream_stages = stream_stages;
    c->program = p;
    c->first_op = first_op;
    c->op_count = op_count;
    c->has_product = false;
    c->has_room = op_count <= MAX_CHAIN_OPS;
    c->count = 0;
    for (int index = first_op; index < first_op + op_count; index++) {
        const op *o = &p->ops.items[index];
        c->has_product |= o->kind == OP_PRODUCT;
        buffers += o->kind == OP_LOAD || o->kind == OP_STORE;
        if (o->kind == OP_PRODUCT)
            stages += divide_up(value_of(p, o->out[0])->cols, STREAM_COLS) *
                      divide_up(value_row_bytes(value_of(p, o->in[0])), STREAM_INNER_BYTES);
        for (int i = 0; i < ROW_OP_INPUTS + ROW_OP_OUTPUTS; i++) {
            bool is_input = i < ROW_OP_INPUTS;
            if (op_reaches_across(o, i))
                moves++;
            else if (!stream_stages || o->kind != OP_PRODUCT || i != 1)
                use_slot(c, is_input ? o->in[i] : o->out[i - ROW_OP_INPUTS], index, is_input ? i : -1);
        }
    }
    c->has_room &= !stream_stages || stages <= MAX_STREAM_STAGES;
    for (int i = 0; i < c->count; i++) moves += c->slots[i].fetched || c->last_use[i] == INT32_MAX;
    c->has_room &= moves <= MAX_CHAIN_MOVES && buffers <= MAX_CHAIN_BUFFERS;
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
        blocks[at] = (tenancy){round_up(s->rows * row_bytes, 16), 0, c->first_use[order[at]], c->last_use[order[at]]};
    }
    int64_t bytes = pack_tenancies(blocks, c->count, scratch);
    for (int at = 0; at < c->count; at++) c->slots[order[at]].offset = (int)smaller(blocks[at].offset, INT32_MAX);
    return bytes;
}

static bool fits_in(layout *c, int tile_rows, int64_t shared_bytes) {
    return c->has_room &&
           place_slots(c, tile_rows) + (int64_t)c->stream_stages * STREAM_STAGE_BYTES + CHAIN_FIXED_BYTES <=
               shared_bytes;
}

static int fewest_rows(const layout *c) { return c->has_product ? PRODUCT_ROWS : 1; }

/* Every block reads all weights, which pays if each multiprocessor has a block or two, or if there is only one. */
bool chain_may_stream(int64_t rows, const target *t) {
    if (t->narrow == WICK_FLOAT64) return false;
    return rows <= PRODUCT_ROWS ||
           (rows >= 4 * (int64_t)t->processors && rows <= (int64_t)t->processors * 2 * PRODUCT_ROWS);
}

static bool find_layout(layout *c, const program *p, int first_op, int op_count, const target *t) {
    find_slots(c, p, first_op, op_count, 0);
    if (fits_in(c, fewest_rows(c), t->shared_bytes)) return true;
    if (!c->has_product || !chain_may_stream(op_rows(p, &p->ops.items[first_op]), t)) return false;
    find_slots(c, p, first_op, op_count, t->shared_bytes > 6 * (int64_t)STREAM_STAGE_BYTES ? 3 : 2);
    return fits_in(c, PRODUCT_ROWS, t->shared_bytes);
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
        bool crowded = divide_up(rows, tile_rows) > (int64_t)t->processors * (c->has_product ? 2 : 8);
        bool wanted = c->has_product
                          ? crowded && tile_rows < MAX_PRODUCT_ROWS
                          : tile_rows * widest < (crowded ? 4096 : 512) && tile_rows < smaller(rows, MAX_CHAIN_ROWS);
        if (!wanted || !fits_in(c, 2 * tile_rows, t->shared_bytes / 2)) return tile_rows;
    }
}

static bool is_early_op(const layout *c, const op *o) {
    if (o->kind != OP_LOAD && o->kind != OP_MAP && o->kind != OP_DROPOUT && o->kind != OP_POSITIONS) return false;
    for (int i = 0; i < OP_INPUTS; i++) {
        int at = find_slot(c, o->in[i]);
        if (o->in[i] && (at < 0 || !c->slots[at].early || c->slots[at].fetched)) return false;
    }
    return true;
}

/* Reading the caller's buffers needs nothing from the launch before, so it can overlap it. The results wait in slots,
 * since nothing may be written to memory yet. */
static uint32_t hoist_early_ops(layout *c, int tile_rows, const target *t) {
    uint32_t early_ops = 0;
    for (int index = c->first_op; index < c->first_op + c->op_count; index++) {
        const op *o = &c->program->ops.items[index];
        if (!is_early_op(c, o)) continue;
        layout tried = *c;
        int at = find_slot(c, o->out[0]);
        tried.first_use[at] = -1;
        tried.slots[at].early = true;
        if (!fits_in(&tried, tile_rows, t->shared_bytes)) continue;
        *c = tried;
        early_ops |= 1u << (index - c->first_op);
    }
    return early_ops;
}

wick_status chain_lay_out(plan *pl, launch *l, const target *t) {
    layout c;
    int64_t rows = op_rows(&pl->program, launch_op(pl, l));
    l->tile_rows = 1;
    if (!find_layout(&c, &pl->program, l->first_op, l->op_count, t)) return WICK_OK;
    l->tile_rows = c.stream_stages ? PRODUCT_ROWS : choose_tile_rows(&c, rows, t);
    if (!pl->program.loads_own_stores &&
        divide_up(rows, l->tile_rows) <= (c.has_product ? 2 : 4) * (int64_t)t->processors)
        l->early_ops = hoist_early_ops(&c, l->tile_rows, t);
    l->stream_stages = c.stream_stages;
    l->stream_offset = (int)place_slots(&c, l->tile_rows);
    l->shared_bytes = l->stream_offset + c.stream_stages * STREAM_STAGE_BYTES;
    l->first_slot = pl->slots.count;
    l->slot_count = c.count;
    for (int i = 0; i < c.count; i++) {
        if (c.slots[i].fetched) c.slots[i].early = plan_can_read_early(pl, l, c.slots[i].value);
        if (!LIST_PUSH(pl->slots, c.slots[i])) return NO_MEMORY();
    }
    return WICK_OK;
}
