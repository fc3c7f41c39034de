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
    bool is_conv = o->kind == OP_CONV,
         has_function = o->variant != FN_COPY && (is_conv || o->kind == OP_PRODUCT || o->kind == OP_NORMALIZE);
    text_append(text, "       %s%s%s", is_conv && o->in[CONV_IN_COEFFICIENTS] ? "normalize + " : "",
                o->kind == OP_MAP ? "" : op_name(o), o->transposed && o->kind >= OP_CONV ? " transposed" : "");
    if ((is_conv || o->kind == OP_PRODUCT) && o->in[2]) text_append(text, " + bias");
    if (is_conv && o->in[CONV_COEFFICIENTS] && !o->in[CONV_NORMALIZED]) text_append(text, " + normalize");
    if (is_conv && o->in[CONV_ADDEND]) text_append(text, " + add");
    if (has_function) text_append(text, " + ");
    if (has_function || o->kind == OP_MAP) describe_function((function)o->variant, text);
    if (is_conv && (o->window.pool[0] || o->out[CONV_MOMENTS]))
        text_append(text, o->window.pool[0] ? " + pool" : " + moments");
    if (o->drop.scale != 0) text_append(text, " + dropout");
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
    static const char *const kinds[] = {[LAUNCH_CHAIN] = "chain",
                                        [LAUNCH_PRODUCT] = "product",
                                        [LAUNCH_LIBRARY] = "cuBLASLt",
                                        [LAUNCH_RESHAPE] = "reshape",
                                        [LAUNCH_GRADIENTS] = "gradients",
                                        [LAUNCH_COLLECT] = "collect",
                                        [LAUNCH_UPDATE] = "update",
                                        [LAUNCH_CONV] = "conv",
                                        [LAUNCH_IMAGE] = "image",
                                        [LAUNCH_COEFFICIENTS] = "coefficients",
                                        [LAUNCH_CONV_GRADIENTS] = "conv gradients",
                                        [LAUNCH_ATTENTION] = "attention",
                                        [LAUNCH_ROW_SUMS] = "row sums",
                                        [LAUNCH_QUANTIZE] = "quantize",
                                        [LAUNCH_SQUARES] = "squares",
                                        [LAUNCH_CALL] = "call",
                                        [LAUNCH_TALL_CHAIN] = "tall chain",
                                        [LAUNCH_NARROW_MLP] = "narrow network"};
    text_append(text, "%d launches:\n", pl->launches.count);
    FOR_EACH (l, pl->launches) {
        text_append(text, "%4d %s", (int)(l - pl->launches.items) + 1, kinds[l->kind]);
        if (l->tile_rows)
            text_append(text, ", %" PRId64 " blocks of %d rows, %d bytes of shared memory",
                        divide_up(op_rows(&pl->program, launch_op(pl, l)), l->tile_rows), l->tile_rows,
                        l->shared_bytes);
        if (l->stream_stages) text_append(text, ", weights streamed");
        text_append(text, "\n");
        FOR_OPS (o, pl, l) describe_op(&pl->program, o, text);
    }
}
