/* Chooses each value's type, and points products at the packed weights.
 *
 * In mixed precision a value is narrow unless its digits matter: on its way to a loss or to the caller, or as raw
 * input that has yet to be scaled. */
#include "plan/passes.h"

#include <stdlib.h>

typedef struct {
    bool raw, precise;
    value_id narrowed; /* its copy for products */
} type_need;

static bool needs_precise_inputs(const op *o, const type_need *needs) {
    switch (o->kind) {
    case OP_STORE:
    case OP_CALL:
    case OP_SOFTMAX:
    case OP_ARGMAX:
    case OP_SAMPLE:
    case OP_OCTAVES:
    case OP_CROSS_ENTROPY:
    case OP_POINT_LOSS: return true;
    case OP_MAP:
    case OP_DROPOUT:
    case OP_GATHER:
    case OP_MASK:
    case OP_COLUMNS:
    case OP_ALONG_COLUMNS:
    case OP_ALONG_ROWS:
    case OP_TRANSPOSE:
    case OP_MATMUL:
    case OP_PICK:
    case OP_POOL:
    case OP_SHIFT:
    case OP_RESHAPE: return needs[o->out[0]].precise;
    default: return false;
    }
}

static void narrow_values(program *p, wick_type narrow, type_need *needs) {
    FOR_EACH (o, p->ops) {
        bool passes_on = o->kind == OP_MAP || o->kind == OP_COLUMNS || o->kind == OP_RESHAPE || o->kind == OP_SHIFT ||
                         o->kind == OP_ALONG_COLUMNS;
        bool raw = needs[o->in[0]].raw && (o->kind != OP_COLUMNS || !o->in[1] || needs[o->in[1]].raw);
        if (o->kind == OP_LOAD || (passes_on && raw)) needs[o->out[0]].raw = true;
    }
    for (int index = p->ops.count - 1; index >= 0; index--) {
        const op *o = &p->ops.items[index];
        for (int i = 0; i < OP_INPUTS; i++)
            needs[o->in[i]].precise |=
                needs_precise_inputs(o, needs) ||
                ((o->kind == OP_MAP || o->kind == OP_NORMALIZE || o->kind == OP_ROW_NORM) && needs[o->in[i]].raw);
        for (int i = 0; i < OP_OUTPUTS; i++)
            if (!value_of(p, o->out[i])->type_is_fixed && !needs[o->out[i]].precise && o->kind != OP_CALL)
                value_of(p, o->out[i])->type = narrow;
    }
}

static value_id packed_form(program *p, value_id weights, wick_type type, bool transposed) {
    value packed = transposed ? transposed_form(*value_of(p, weights)) : *value_of(p, weights);
    packed.space = SPACE_PACKED;
    packed.offset = packed.packed_offset;
    packed.type = type;
    return program_copy_value(p, packed);
}

static value_id narrowed(program *p, value_id x, wick_type narrow, type_need *needs) {
    if (value_of(p, x)->type == narrow || value_of(p, x)->type == WICK_INT8) return x;
    if (needs[x].narrowed) return needs[x].narrowed;
    if (value_of(p, x)->packed_offset >= 0) return needs[x].narrowed = packed_form(p, x, narrow, false);
    value_id copy = program_map(p, FN_COPY, x, 0);
    if (copy) value_of(p, copy)->type = narrow;
    return needs[x].narrowed = copy;
}

void choose_types(program *p, const target *t) {
    FOR_EACH (o, p->ops) {
        if (!t->packs_transposed || o->kind != (o->transposed ? OP_PRODUCT : OP_CONV)) continue;
        o->in[1] = packed_form(p, o->in[1], p->real, true);
        o->transposed = false;
    }
    type_need *needs = t->narrow == p->real ? NULL : calloc((size_t)p->values.count, sizeof *needs);
    p->failed |= t->narrow != p->real && !needs;
    if (!needs) {
        program_index(p);
        return;
    }
    narrow_values(p, t->narrow, needs);
    op_list old = rewrite_begin(p);
    FOR_EACH (o, old) {
        for (int i = 0; op_multiplies(o, i); i++) o->in[i] = narrowed(p, o->in[i], t->narrow, needs);
        program_emit(p, *o);
    }
    rewrite_end(p, &old);
    free(needs);
}
