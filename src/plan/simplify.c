/* Rewrites that leave fewer ops. */
#include "plan/passes.h"

static bool is_needed(const program *p, value_id x) {
    return x && (value_of(p, x)->readers || value_of(p, x)->space != SPACE_ARENA);
}

void remove_dead_ops(program *p) {
    program_index(p);
    for (int index = p->ops.count - 1; index >= 0; index--) {
        op *o = &p->ops.items[index];
        bool alive = o->kind == OP_STORE || o->kind == OP_SQUARES || o->kind == OP_TALLY || o->kind == OP_FINISH ||
                     (o->kind == OP_CALL && !o->out[0]);
        for (int i = 0; i < OP_OUTPUTS; i++) alive |= is_needed(p, o->out[i]);
        if (alive) continue;
        o->kind = OP_NONE;
        for (int i = 0; i < OP_INPUTS; i++) value_of(p, o->in[i])->readers--;
    }
    program_index(p);
}

/* A loss and its gradient share most of their work, so one op computes both. */
void merge_loss_slopes(program *p) {
    FOR_EACH (slope, p->ops) {
        if (!op_is_loss(slope) || slope->out[1] || slope->in[2]) continue;
        for (op *loss = slope - 1; loss >= p->ops.items; loss--) {
            if (loss->kind != slope->kind || loss->variant != slope->variant || loss->index != slope->index ||
                loss->in[3] != slope->in[3] || loss->in[0] != slope->in[0] || loss->in[1] != slope->in[1] ||
                loss->out[0])
                continue;
            loss->out[0] = slope->out[0];
            loss->scalar[0] = slope->scalar[0];
            slope->kind = OP_NONE;
            break;
        }
    }
    program_index(p);
}

void make_views(program *p) {
    FOR_EACH (o, p->ops) {
        value *from = value_of(p, o->in[0]), *to = value_of(p, o->out[0]);
        if (o->kind != OP_RESHAPE || from->type != to->type || to->space != SPACE_ARENA) continue;
        if (from->stride != from->cols || to->stride != to->cols) continue;
        to->base = value_root(p, o->in[0]);
        o->kind = OP_NONE;
    }
    program_index(p);
}

bool is_read_only_by(const program *p, value_id x, const op *reader) {
    const value *v = value_of(p, x);
    return v->readers == 1 && v->space == SPACE_ARENA && v->last_reader == reader - p->ops.items;
}

static bool takes_function(const op *o) {
    return (o->kind == OP_PRODUCT || o->kind == OP_CONV) && o->variant == FN_COPY;
}

static bool absorb(program *p, op *map, value_id result, value_id other, const target *t) {
    op *product = program_producer(p, result);
    if (!product || !takes_function(product) || product->out[0] != result) return false;
    if (other == result || value_of(p, result)->rows != value_of(p, map->out[0])->rows || uses_library(product) ||
        inner_parts(p, product, t) > 1)
        return false;
    /* If others read the bare result, the product has to stay where it is. */
    bool shared = value_of(p, result)->readers > 1 || value_of(p, result)->space != SPACE_ARENA;
    if (shared && value_of(p, value_root(p, other))->producer > product - p->ops.items) return false;
    op fused = *product;
    fused.in[3] = other;
    fused.out[0] = map->out[0];
    fused.out[1] = shared ? result : 0;
    fused.variant = map->variant;
    fused.scalar[0] = map->scalar[0];
    fused.scalar[1] = map->scalar[1];
    product->kind = map->kind = OP_NONE;
    *(shared ? product : map) = fused;
    return true;
}

static value_id reshaped_like(program *p, value_id x, value_id shape) {
    value_id made = program_value_like(p, shape);
    if (made) value_of(p, made)->type = value_of(p, x)->type;
    return made;
}

/* Backwards through a flatten, a slope follows a view of a product. In the product's own shape it can be absorbed. */
static void map_before_view(program *p, op *map) {
    value_id result = value_of(p, map->in[0])->base, other = map->in[1], out = map->out[0];
    if (!result || !other || !is_read_only_by(p, result, map) || value_of(p, out)->space != SPACE_ARENA) return;
    const op *product = program_producer(p, result);
    if (!product || product->kind != OP_PRODUCT || value_of(p, other)->rows != value_of(p, out)->rows) return;
    value_id view = reshaped_like(p, other, result), mapped = reshaped_like(p, out, result);
    if (!view || !mapped) return;
    value_of(p, view)->base = value_root(p, other);
    FOR_EACH (v, p->values)
        if (v->base == out) v->base = mapped;
    value_of(p, out)->base = map->out[0] = mapped;
    map->in[0] = result;
    map->in[1] = view;
}

/* Moves an element-wise function into the product before it. */
void fuse_epilogues(program *p, const target *t) {
    FOR_EACH (map, p->ops)
        if (map->kind == OP_MAP && map->variant == FN_RELU_SLOPE) map_before_view(p, map);
    program_index(p);
    FOR_EACH (map, p->ops) {
        if (map->kind != OP_MAP || map->variant == FN_COPY || absorb(p, map, map->in[0], map->in[1], t)) continue;
        if (map->variant == FN_ADD || map->variant == FN_MULTIPLY) absorb(p, map, map->in[1], map->in[0], t);
    }
    program_index(p);
}
