/* Adds up the terms of each parameter's gradient, and what earlier calls have left. */
#include "model/assembly.h"

#include <stdlib.h>

value_id gradient_place(const lowering *l, int index) {
    return program_copy_value(l->program, parameter_value(l->model, index, SPACE_GRADIENTS));
}

typedef struct {
    int parameter, terms_left;
    value_id unpaired;
} gradient_sum;

/* Adds up terms in pairs, since an op cannot share a launch with one that it reads. Leaves those that need another
 * round. `sums` is indexed by the weights' value. */
static void collect_round(lowering *l, backward_walk *walk, gradient_sum *sums, value_id *totals) {
    program *p = l->program;
    int kept = 0;
    FOR_EACH (term, walk->terms) sums[term->weights] = (gradient_sum){sums[term->weights].parameter};
    FOR_EACH (term, walk->terms) sums[term->weights].terms_left++;
    FOR_EACH (term, walk->terms)
        totals[sums[term->weights].parameter] =
            sums[term->weights].terms_left > 2 ? 0 : gradient_place(l, sums[term->weights].parameter);
    FOR_EACH (term, walk->terms) {
        gradient_sum *sum = &sums[term->weights];
        value_id result = totals[sum->parameter], other = sum->unpaired;
        sum->unpaired = --sum->terms_left && !other ? term->gradient : 0;
        if (sum->unpaired) continue;
        if (!result && other) result = program_keep_exact(p, program_value_like(p, other));
        op collect = {OP_COLLECT, {other ? other : term->gradient, other ? term->gradient : 0}, .out = {result}};
        if (totals[sum->parameter]) collect.in[2] = l->inverse_scale;
        if (result) program_emit(p, collect);
        if (!totals[sum->parameter])
            walk->terms.items[kept++] = (gradient_term){term->weights, result ? result : term->gradient};
    }
    walk->terms.count = kept;
}

static value_id earlier_gradient(const lowering *l, int index) {
    if (!l->earlier_factor) return gradient_place(l, index);
    return program_emit(
        l->program,
        (op){OP_COLLECT, {gradient_place(l, index), 0, l->earlier_factor}, .out = {gradient_place(l, index)}});
}

wick_status collect_terms(lowering *l, backward_walk *walk, value_id *totals) {
    gradient_sum *sums = calloc((size_t)walk->value_count, sizeof *sums);
    if (!sums) return NO_MEMORY();
    FOR_EACH (term, walk->terms) sums[term->weights].terms_left++;
    for (int i = 0; i < parameter_count(l->model); i++) {
        sums[l->parameters[i]].parameter = i;
        if (sums[l->parameters[i]].terms_left && l->model->has_gradient[i])
            l->program->failed |= !LIST_PUSH(walk->terms, (gradient_term){l->parameters[i], earlier_gradient(l, i)});
    }
    while (walk->terms.count && !l->program->failed) collect_round(l, walk, sums, totals);
    free(sums);
    return WICK_OK;
}
