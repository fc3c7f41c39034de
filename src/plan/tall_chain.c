#include "plan/tall_chain.h"
#include "plan/passes.h"

enum { PANEL_INNER = 64, PANEL_ALIGNMENT = 1024 };

int tall_chain_width(const program *p, const op *first, int count) {
    for (const op *o = first; o < first + count; o++)
        if (larger(value_of(p, o->in[0])->cols, value_of(p, o->out[0])->cols) > MAX_TALL_WIDTH / 2)
            return MAX_TALL_WIDTH;
    return MAX_TALL_WIDTH / 2;
}

/* A float32 is three bfloat16 there. */
int tall_weight_bytes(const program *p, const op *o, int width) {
    const value *in = value_of(p, o->in[0]);
    return (int)round_up(in->cols, PANEL_INNER) * width * (in->type == WICK_FLOAT32 ? 6 : 2);
}

int tall_bias_bytes(const op *o, int layer, int width) {
    return o->transposed && layer % TALL_BIASES_TOGETHER == 0 ? PANEL_INNER * width * 2 : 0;
}

static bool fits(const program *p, const op *first, int count, const target *t) {
    int width = tall_chain_width(p, first, count), bytes = PANEL_ALIGNMENT;
    for (int i = 0; i < count; i++)
        bytes += tall_weight_bytes(p, first + i, width) + tall_bias_bytes(first + i, i, width);
    return count <= MAX_TALL_LAYERS && bytes <= t->shared_bytes;
}

static bool is_older(const program *p, value_id x, int first_op) {
    return value_of(p, value_root(p, x))->producer < first_op;
}

/* The other operand may be an earlier result of the launch, since a thread then reads what it stored itself. */
static bool is_layer(const program *p, const op *o, int first_op, const target *t) {
    const value *in = value_of(p, o->in[0]), *out = value_of(p, o->out[0]), *bias = value_of(p, o->in[2]);
    return o->kind == OP_PRODUCT && !uses_library(o) && !op_is_quantized(o) && in->type == t->narrow &&
           larger(in->cols, out->cols) <= MAX_TALL_WIDTH && is_tall(in->rows, t) && is_older(p, o->in[1], first_op) &&
           is_older(p, o->in[2], first_op) &&
           (!o->in[2] || (o->transposed && bias->type == WICK_FLOAT32 && bias->rows == 1)) &&
           (!value_of(p, o->in[3])->base || is_older(p, o->in[3], first_op));
}

int count_tall_chain_ops(const program *p, int first_op, const target *t) {
    const op *first = p->ops.items + first_op, *end = p->ops.items + p->ops.count;
    const op *layers = first + (first->kind == OP_LOAD), *o = layers;
    if (!t->fuse || !t->has_warpgroups || t->narrow == WICK_FLOAT64 || p->loads_own_stores) return 0;
    while (o < end && is_layer(p, o, first_op, t) && o->transposed == layers->transposed &&
           (o == first || o->in[0] == o[-1].out[0]) && fits(p, layers, (int)(o - layers) + 1, t))
        o++;
    /* A single product in 16 bits has kernels that are as quick, and so has one on fewer rows. */
    bool pays_alone = o > layers && t->narrow == WICK_FLOAT32 && is_tall(op_rows(p, layers) / 4, t);
    if (o - layers < 2 && !pays_alone) return 0;
    return (int)(o - first) + (o < end && o->kind == OP_STORE && !o->variant && o->in[0] == o[-1].out[0]);
}
