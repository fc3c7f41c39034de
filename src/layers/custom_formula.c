/* Users' activations and losses. */
#include "custom/formula_ops.h"
#include "custom/formula_text.h"
#include "custom/registry.h"
#include "layers/losses.h"

#include <stdlib.h>

typedef struct {
    registered_type entry;
    formula formula;
} formula_type;

static const formula *formula_of(const layer_call *call) { return &((const formula_type *)call->query.type)->formula; }

/* Generation has no backward pass, and takes row ops alone. */
static value_id lower_activation(const layer_call *call) {
    return formula_emit(call->program, formula_of(call), call->inputs[0], 0, !call->cache);
}

static value_id lower_loss(const layer_call *call) {
    value_id each = formula_emit(call->program, formula_of(call), call->inputs[0], call->inputs[1], true);
    value_id losses = as_loss(call, each, 0);
    return call->query.input_count > SAMPLE_WEIGHTS ? as_loss(call, weigh_samples(call, losses), 0) : losses;
}

static bool has_a_kink(const term_table *terms) {
    for (const term *t = terms->items; t < terms->items + terms->count; t++)
        if (t->f == FN_ABS || t->f == FN_MIN || t->f == FN_MAX || t->f == FN_RELU || t->f == FN_CLAMP ||
            t->f == FN_RELU_SLOPE || t->f == FN_CLAMP_SLOPE)
            return true;
    return false;
}

static wick_status define(formula_type *new, const char *name, const char *text, const char *derivative) {
    formula *f = &new->formula;
    bool has_target = new->entry.type.role == ROLE_LOSS;
    wick_status status = formula_parse(text, has_target, &f->terms, &f->value);
    if (status) return FAIL_WITHIN(status, "its formula");
    status = derivative ? formula_parse(derivative, has_target, &f->terms, &f->slope) : WICK_OK;
    if (status) return FAIL_WITHIN(status, "its derivative");
    new->entry.type.has_a_kink = has_a_kink(&f->terms);
    return registry_add(&new->entry, name);
}

static wick_status register_formula(const char *type, const char *formula, const char *derivative, layer_type kind) {
    REQUIRE(type);
    REQUIRE(formula);
    formula_type *new = calloc(1, sizeof *new);
    if (!new) return NO_MEMORY();
    new->entry.type = kind;
    wick_status status = define(new, type, formula, derivative);
    if (status) free(new);
    return status ? FAIL_WITHIN(status, "type '%.60s'", type) : WICK_OK;
}

wick_status wick_register_activation(const char *type, const char *formula, const char *derivative) {
    return register_formula(type, formula, derivative,
                            (layer_type){NULL, ROLE_LAYER, 1, 1, .has_derivative = true, .infer = infer_same_shape,
                                         .lower = lower_activation});
}

wick_status wick_register_loss(const char *type, const char *formula, const char *derivative) {
    return register_formula(type, formula, derivative,
                            (layer_type){NULL, ROLE_LOSS, 2, 3, .infer = infer_compared, .lower = lower_loss});
}
