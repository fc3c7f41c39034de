#include "model/launch_work.h"

#include <math.h>

enum { OPERANDS = OP_INPUTS + OP_OUTPUTS };

static value_id operand(const op *o, int index) { return index < OP_INPUTS ? o->in[index] : o->out[index - OP_INPUTS]; }

static double elements(const program *p, value_id x) {
    return x ? (double)value_of(p, x)->rows * (double)value_of(p, x)->cols : 0;
}

/* Each pixel of the small image meets each weight. Only in0 has its plain size: a result may be pooled, and weights
 * padded. */
static double convolution_products(const program *p, const op *o) {
    bool goes_forward = o->kind == OP_CONV && !o->transposed;
    int64_t samples = value_of(p, o->in[0])->rows / window_pixels(&o->window, goes_forward);
    int64_t channels = value_of(p, o->in[0])->cols / o->window.groups,
            others = value_of(p, o->kind == OP_CONV ? o->out[0] : o->in[1])->cols;
    return (double)(samples * window_pixels(&o->window, false)) * (double)(window_taps(&o->window) * channels * others);
}

/* Two products forward and four back, over the pairs of positions that see each other. */
static double attention_products(const op *o) {
    const attention_form *a = &o->attention;
    double seen = a->is_causal && a->queries == a->keys ? (a->keys + 1) / 2.0 : a->keys;
    return (op_multiplies(o, ATTENTION_GRADIENT) ? 4 : 2) * seen * a->queries * a->size * a->heads * a->samples;
}

static double count_flops(const program *p, const op *o) {
    if (!op_multiplies(o, 0)) {
        double most = 0;
        for (int i = 0; i < OPERANDS; i++)
            if (!op_reaches_across(o, i)) most = fmax(most, elements(p, operand(o, i)));
        return most;
    }
    if (o->attention.heads) return 2 * attention_products(o);
    if (window_taps(&o->window)) return 2 * convolution_products(p, o);
    /* The three matrices have mk, kn and mn elements, whichever are transposed. */
    return 2 * sqrt(elements(p, o->in[0]) * elements(p, o->in[1]) * elements(p, o->out[o->out[0] ? 0 : 1]));
}

/* Whether an earlier op of the launch, or an earlier operand, has the same memory. */
static bool is_repeated(const plan *pl, const launch *l, const op *o, int index) {
    value_id root = value_root(&pl->program, operand(o, index));
    for (const op *earlier = launch_op(pl, l); earlier <= o; earlier++)
        for (int i = 0; i < (earlier == o ? index : OPERANDS); i++)
            if (operand(earlier, i) && value_root(&pl->program, operand(earlier, i)) == root) return true;
    return false;
}

static double operand_bytes(const plan *pl, const op *o, int index, const target *t) {
    const program *p = &pl->program;
    const value *v = value_of(p, operand(o, index));
    double count = elements(p, operand(o, index)) * (double)v->parts, size = (double)wick_type_size(v->type);
    if (v->space == SPACE_ARENA && !v->stored) return 0;
    if (op_reaches_across(o, index)) count = fmin(count, count_flops(p, o)); /* only some rows of a table */
    if (v->space != SPACE_WEIGHTS || index < OP_INPUTS) return count * size;
    /* Weights that change are read and written, and so are their moments. Their packed form is written. */
    double packed_size = v->packed_offset >= 0 ? (double)wick_type_size(t->narrow) : 0;
    int arrays = 1 + (int)(pl->used_spaces >> SPACE_MOMENT1 & 1) + (int)(pl->used_spaces >> SPACE_MOMENT2 & 1);
    return count * (2 * arrays * size + packed_size);
}

launch_work work_of(const plan *pl, const launch *l, const target *t) {
    const program *p = &pl->program;
    launch_work work = {0};
    FOR_OPS (o, pl, l) {
        work.flops += count_flops(p, o);
        work.multiplies |= op_multiplies(o, 0);
        if (o->kind == OP_LOAD || o->kind == OP_STORE) work.bytes += count_flops(p, o) * sizeof(float);
        for (int i = 0; i < OPERANDS; i++)
            if (operand(o, i) && !is_repeated(pl, l, o, i)) work.bytes += operand_bytes(pl, o, i, t);
    }
    return work;
}

void name_launch(const plan *pl, const launch *l, text_builder *text) {
    FOR_OPS (o, pl, l) {
        int alike = 0, earlier = 0;
        FOR_OPS (other, pl, l) {
            alike += other->kind == o->kind;
            earlier += other->kind == o->kind && other < o;
        }
        if (earlier) continue;
        if (o != launch_op(pl, l)) text_append(text, ", ");
        if (alike > 1) text_append(text, "%d ", alike);
        text_append(text, "%s", op_name(o));
    }
}
