#include "model/assembly.h"

#include <float.h>
#include <string.h>

static bool scales_loss(const lowering *l) { return l->model->device->precision == WICK_F16; }

static value_id state_value(const lowering *l, size_t offset) {
    return program_value_at(l->program, SPACE_STATE, (int64_t)offset, 1);
}

static value_id inverse_scale(const lowering *l) { return state_value(l, offsetof(device_state, loss_scale.inverse)); }

value_id loss_count(const lowering *l, const loss_term *term) {
    if (term->counted) return term->counted;
    op constant = {OP_RANDOM, .out = {program_exact_value(l->program, 1, 1)}, .scalar = {term->row_count}};
    return program_emit(l->program, constant);
}

/* There is one gradient for all losses, so one factor has to bring the earlier batches of all to their new share. */
static wick_status check_accumulation(const lowering *l) {
    static const request fixed = {0};
    const request *r = l->request;
    bool may_vary = memcmp(r->lengths, fixed.lengths, sizeof r->lengths) != 0 ||
                    memcmp(r->batches, fixed.batches, sizeof r->batches) != 0;
    for (const loss_term *term = l->losses; term < l->losses + l->loss_count; term++)
        if (term->weight != 0 &&
            (term->counted != l->losses->counted || (may_vary && term->row_count != l->losses->row_count)))
            return REFUSE("gradients cannot be accumulated over losses that each count their own labels or rows");
    return WICK_OK;
}

/* Returns the rows that count in this batch and the earlier ones together. */
static value_id accumulate_count(lowering *l, value_id own) {
    program *p = l->program;
    value_id all = own;
    if (l->request->is_accumulating) {
        value_id earlier = state_value(l, offsetof(device_state, accumulated));
        all = program_exact_map(p, FN_ADD, own, earlier, 0, 0);
        value_id never_zero = program_exact_map(p, FN_CLAMP, all, 0, FLT_MIN, FLT_MAX);
        l->earlier_factor = program_exact_map(p, FN_DIVIDE, earlier, never_zero, 0, 0);
    }
    return l->accumulated = all;
}

void emit_accumulated(lowering *l) {
    program_emit(
        l->program,
        (op){OP_MAP, {l->accumulated}, {state_value(l, offsetof(device_state, accumulated))}, .variant = FN_COPY});
}

/* The divisor has to exist before the op that reads it, so a copy takes over from the loss's op. */
static void divide_by(lowering *l, loss_term *term, value_id divisor) {
    program *p = l->program;
    if (p->failed) return;
    op loss = *program_producer(p, term->rows);
    loss.in[3] = divisor;
    term->rows = loss.out[1] = program_keep_exact(p, program_value_like(p, term->rows));
    if (term->hits) term->hits = loss.out[2] = program_keep_exact(p, program_value_like(p, term->hits));
    program_emit(p, loss);
}

/* The rows that count on all ranks. One that takes the whole batch adds only its share to the team's count. */
static value_id whole_count(const lowering *l, const loss_term *term) {
    if (!l->request->in_team) return term->counted;
    return program_keep_exact(l->program,
                              program_affine(l->program, term->counted, (double)larger(1, l->request->repeats), 0));
}

wick_status emit_divisors(lowering *l) {
    const request *r = l->request;
    bool accumulates = r->without_update || r->is_accumulating;
    if (!l->loss_count || !(accumulates || r->in_team || scales_loss(l))) return WICK_OK;
    if (accumulates) TRY(check_accumulation(l));
    if (r->in_team) emit_team_counts(l);
    value_id all = 0, divisors[MAX_LOSSES] = {0};
    if (accumulates) all = accumulate_count(l, r->in_team ? whole_count(l, l->losses) : loss_count(l, l->losses));
    for (int i = 0; i < l->loss_count; i++) {
        loss_term *term = &l->losses[i];
        if (term->weight == 0) continue;
        value_id count = accumulates ? all : whole_count(l, term);
        term->seed *= (accumulates ? l->losses->row_count : count ? term->row_count : 1) / term->row_count;
        divisors[i] = !scales_loss(l) ? count
                      : count         ? program_exact_map(l->program, FN_MULTIPLY, count, inverse_scale(l), 0, 0)
                                      : inverse_scale(l);
    }
    for (int i = 0; i < l->loss_count; i++)
        if (divisors[i]) divide_by(l, &l->losses[i], divisors[i]);
    return WICK_OK;
}

void emit_gradient_factors(lowering *l) {
    program *p = l->program;
    const request *r = l->request;
    /* Only an update adapts the scale, so a pass that leads to none could overflow for ever. */
    if (!scales_loss(l) || (r->seeded_outputs && !r->parameter_gradients)) return;
    l->inverse_scale = inverse_scale(l);
    if (!has_any_gradient(l->model)) return;
    value_id share =
        l->earlier_factor ? l->earlier_factor : program_keep_exact(p, program_filled_like(p, l->inverse_scale, 1));
    l->earlier_factor = program_exact_map(p, FN_DIVIDE, share, l->inverse_scale, 0, 0);
}

static value_id map_with_inverse_scale(const lowering *l, function f, value_id gradient) {
    program *p = l->program;
    if (!l->inverse_scale) return gradient;
    value_id row =
        program_along(p, l->inverse_scale, ALONG_REPEAT, (axis_form){1, (int32_t)value_of(p, gradient)->cols});
    return program_map(p, f, gradient, program_keep_exact(p, row));
}

value_id with_loss_scale(const lowering *l, value_id gradient) {
    return map_with_inverse_scale(l, FN_DIVIDE, gradient);
}

value_id without_loss_scale(const lowering *l, value_id gradient) {
    return map_with_inverse_scale(l, FN_MULTIPLY, gradient);
}
