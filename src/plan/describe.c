/* A plan as text. */
#include "core/shape.h"
#include "plan/plan.h"

#include <inttypes.h>

static void describe_function(function f, text_builder *text) {
    static const char *const names[] = {
#define X(name) #name,
        ARITHMETIC(X)
#undef X
#define X(name, source) #name, #name "_SLOPE",
            ACTIVATIONS(X)
#undef X
    };
    for (const char *c = names[f]; *c; c++) text_append(text, "%c", *c >= 'A' && *c <= 'Z' ? *c - 'A' + 'a' : *c);
}

static void describe_op(const program *p, const op *o, text_builder *text) {
    text_append(text, "       %s", o->kind == OP_MAP ? "" : op_name(o));
    if (o->kind == OP_PRODUCT && o->in[2]) text_append(text, " + bias");
    if (o->kind == OP_PRODUCT && o->variant != FN_COPY) text_append(text, " + ");
    if (o->kind == OP_MAP || (o->kind == OP_PRODUCT && o->variant != FN_COPY))
        describe_function((function)o->variant, text);
    const char *separator = " -> ";
    for (int i = 0; i < OP_OUTPUTS; i++) {
        const value *v = value_of(p, o->out[i]);
        if (!o->out[i]) continue;
        text_append(text, "%s%" PRId64 "x%" PRId64 " %s", separator, v->rows, v->cols, type_name(v->type));
        if (v->parts > 1) text_append(text, " in %" PRId64 " parts", v->parts);
        if (!v->stored) text_append(text, " (on chip)");
        separator = ", ";
    }
    text_append(text, "\n");
}

void plan_describe(const plan *pl, text_builder *text) {
    static const char *const kinds[] = {
        [LAUNCH_CHAIN] = "chain",     [LAUNCH_PRODUCT] = "product",     [LAUNCH_LIBRARY] = "cuBLASLt",
        [LAUNCH_RESHAPE] = "reshape", [LAUNCH_GRADIENTS] = "gradients", [LAUNCH_COLLECT] = "collect",
        [LAUNCH_UPDATE] = "update"};
    text_append(text, "%d launches:\n", pl->launches.count);
    FOR_EACH (l, pl->launches) {
        text_append(text, "%4d %s", (int)(l - pl->launches.items) + 1, kinds[l->kind]);
        if (l->tile_rows)
            text_append(text, ", %" PRId64 " blocks of %d rows, %d bytes of shared memory",
                        divide_up(op_rows(&pl->program, launch_op(pl, l)), l->tile_rows), l->tile_rows,
                        l->shared_bytes);
        text_append(text, "\n");
        FOR_OPS (o, pl, l) describe_op(&pl->program, o, text);
    }
}
