/* Finds a training step of a narrow network on a large batch, which one kernel can take from its input to its weight
 * gradients without an activation ever leaving the chip. */
#include "plan/narrow_mlp.h"
#include "plan/passes.h"

typedef struct {
    op *ops[3 * MAX_NARROW_LAYERS + 2];
    int count;
} members;

static bool is_inner(const program *p, value_id x, int readers) {
    return value_of(p, x)->readers == readers && value_of(p, x)->space == SPACE_ARENA && !value_of(p, x)->base;
}

static bool is_layer(const program *p, const op *o, function f) {
    return o && o->kind == OP_PRODUCT && o->transposed && o->variant == (int)f && !o->out[1] &&
           value_of(p, o->in[1])->space == SPACE_PACKED &&
           (!o->in[2] || value_of(p, o->in[2])->space == SPACE_WEIGHTS) &&
           larger(value_of(p, o->in[0])->cols, value_of(p, o->out[0])->cols) <= NARROW_WIDTH;
}

static op *find_reader(const program *p, op_kind kind, value_id first, int input, value_id other) {
    FOR_EACH (o, p->ops)
        if (o->kind == kind && o->in[0] == first && o->in[input] == other) return o;
    return NULL;
}

static void add_own_load(const program *p, members *m, value_id x, int readers) {
    op *source = program_producer(p, x);
    if (source && source->kind == OP_LOAD && is_inner(p, x, readers)) m->ops[m->count++] = source;
}

/* Returns the layers, or 0. The members are: the loads, the layers, the loss, and the way back. */
static int match(const program *p, op *loss, members *m) {
    op *layers[MAX_NARROW_LAYERS] = {program_producer(p, loss->in[0])}; /* the last first */
    int count = 1, most = MAX_NARROW_LAYERS - (value_of(p, loss->in[0])->cols > NARROW_SHORT_END);
    if (!is_layer(p, layers[0], FN_COPY) || !is_inner(p, loss->in[0], 1)) return 0;
    for (op *o; count < most && is_layer(p, o = program_producer(p, layers[count - 1]->in[0]), FN_RELU) &&
                is_inner(p, o->out[0], 3);)
        layers[count++] = o;
    add_own_load(p, m, layers[count - 1]->in[0], 2);
    add_own_load(p, m, loss->in[1], 1);
    for (int i = count - 1; i >= 0; i--) m->ops[m->count++] = layers[i];
    m->ops[m->count++] = loss;
    value_id gradient = loss->out[0];
    for (int i = 0; i < count; i++) {
        bool is_first = i == count - 1;
        op *outer = find_reader(p, OP_OUTER, gradient, 1, layers[i]->in[0]),
           *back = find_reader(p, OP_PRODUCT, gradient, 3, layers[i]->in[0]);
        if (!outer || !is_inner(p, gradient, is_first ? 1 : 2) || !readers_add_parts(p, outer->out[0]) ||
            !readers_add_parts(p, outer->out[1]))
            return 0;
        m->ops[m->count++] = outer;
        if (is_first) break;
        if (!back || back->variant != FN_RELU_SLOPE || back->in[1] != layers[i]->in[1] || back->in[2] || back->out[1])
            return 0;
        m->ops[m->count++] = back;
        gradient = back->out[0];
    }
    return count > 1 ? count : 0;
}

static bool is_member(const members *m, const op *o) {
    for (int i = 0; i < m->count; i++)
        if (m->ops[i] == o) return true;
    return false;
}

static op *only_loss(const program *p) {
    op *found = NULL;
    FOR_EACH (o, p->ops) {
        if (op_is_loss(o) && found) return NULL;
        if (op_is_loss(o)) found = o;
    }
    return found && found->kind == OP_POINT_LOSS && found->variant == LOSS_SQUARED_ERROR && found->out[0] &&
                   found->out[1] && !found->in[2] && !found->in[3]
               ? found
               : NULL;
}

void fuse_narrow_mlp(plan *pl, const target *t) {
    program *p = &pl->program;
    op *loss = t->has_warpgroups && t->narrow == WICK_BFLOAT16 && p->summary.is_step ? only_loss(p) : NULL;
    members m = {0};
    if (!loss || op_rows(p, loss) < 32 * (int64_t)t->processors || !readers_add_parts(p, loss->out[1])) return;
    int layers = value_of(p, loss->in[1])->rows == op_rows(p, loss) ? match(p, loss, &m) : 0;
    FOR_EACH (o, p->ops)
        if (!is_member(&m, o) && o->kind < OP_COLLECT && (!op_is_row_wise(o) || o->kind == OP_PRODUCT)) return;
    if (!layers) return;
    int64_t blocks = smaller(divide_up(op_rows(p, loss), NARROW_WIDTH), t->processors);
    value_of(p, loss->out[1])->rows = 1;
    value_of(p, loss->out[1])->parts = blocks;
    op_list old = rewrite_begin(p);
    FOR_EACH (o, old)
        if (o->kind < OP_COLLECT && !is_member(&m, o)) program_emit(p, *o);
    pl->narrow = (launch){LAUNCH_NARROW_MLP, p->ops.count, m.count};
    for (int i = 0; i < m.count; i++) {
        for (int j = 0; m.ops[i]->kind == OP_OUTER && j < 2 && m.ops[i]->out[j]; j++)
            value_of(p, m.ops[i]->out[j])->parts = blocks;
        program_emit(p, *m.ops[i]);
    }
    FOR_EACH (o, old)
        if (o->kind >= OP_COLLECT) program_emit(p, *o);
    rewrite_end(p, &old);
}
