/* The ops that apply gradients, and that move trailing and averaged weights along. */
#include "model/assembly.h"
#include "optim/muon.h"

#include <stdlib.h>

static const wick_optimizer *settings_of(const wick_model *model, int index) {
    return &model->optimizers[model->places[index].optimizer].settings;
}

static int update_flags_for(const wick_model *model, int index) {
    return (parameter_at(model, index)->shape.rank < 2 ? UPDATE_OF_VECTOR : 0) |
           (settings_of(model, index)->clip_norm > 0 ? UPDATE_CLIPS : 0);
}

static bool takes_muon(const wick_model *model, int index) {
    return settings_of(model, index)->kind == WICK_MUON && parameter_at(model, index)->shape.rank >= 2;
}

static value_id emit_update(lowering *l, int index, value_id gradient, int flags) {
    value_id weights = program_copy_value(l->program, parameter_value(l->model, index, SPACE_WEIGHTS));
    return program_emit(l->program,
                        (op){OP_UPDATE, {gradient}, {weights}, flags, .index = l->model->places[index].optimizer});
}

/* Padding is zero in both, so the weights can be blended as rows of any length. */
static void emit_blend(program *p, value to, value from, double share, value_id after) {
    for (int64_t first = 0, all = to.rows * to.stride; first < all; first += MAX_DIMENSION) {
        int64_t count = smaller(MAX_DIMENSION, all - first), bytes = first * (int64_t)wick_type_size(p->real);
        value_id latest = program_value_at(p, from.space, from.offset + bytes, count);
        program_emit(p, (op){OP_BLEND,
                             {latest, after},
                             {program_value_at(p, to.space, to.offset + bytes, count)},
                             .scalar = {share}});
    }
}

/* `updated` is the leader after its update. */
static void emit_followers(lowering *l, int leader, value_id updated) {
    const wick_model *model = l->model;
    value weights = parameter_value(model, leader, SPACE_WEIGHTS);
    if (is_averaged(model, leader))
        emit_blend(l->program, parameter_value(model, leader, SPACE_AVERAGE), weights,
                   1 - settings_of(model, leader)->average_decay, updated);
    for (int i = leader + 1; i < parameter_count(model); i++)
        if (parameter_at(model, i)->leader == leader)
            emit_blend(l->program, parameter_value(model, i, SPACE_WEIGHTS), weights, parameter_at(model, i)->trail,
                       updated);
}

void repack_trailing(lowering *l, const value_id *totals) {
    program *p = l->program;
    value_id last = 0;
    FOR_EACH (o, p->ops)
        if (o->kind == OP_BLEND) last = o->out[0];
    for (int i = 0; i < parameter_count(l->model); i++) {
        const parameter *own = parameter_at(l->model, i);
        if (own->trail > 0 && totals[own->leader] && l->model->places[i].packed_offset >= 0)
            program_emit(
                p, (op){OP_PACK, {last}, .out = {program_copy_value(p, parameter_value(l->model, i, SPACE_WEIGHTS))}});
    }
}

/* Replaces the gradients of Muon's matrices with the directions that they are to follow. */
static wick_status emit_muon_directions(lowering *l, value_id *totals) {
    program *p = l->program;
    const wick_model *model = l->model;
    muon_matrix *matrices = calloc((size_t)parameter_count(model) + 1, sizeof *matrices);
    if (!matrices) return NO_MEMORY();
    int count = 0;
    for (int i = 0; i < parameter_count(model); i++) {
        if (!totals[i] || !takes_muon(model, i)) continue;
        emit_update(l, i, totals[i], update_flags_for(model, i) | UPDATE_AIMS);
        totals[i] = gradient_place(l, i);
        matrices[count++] = (muon_matrix){program_copy_value(p, parameter_value(model, i, SPACE_MOMENT2)), totals[i],
                                          parameter_at(model, i)->shape.dims[0]};
    }
    emit_orthogonal_directions(p, matrices, count);
    free(matrices);
    return WICK_OK;
}

wick_status emit_updates(lowering *l, uint32_t optimizers, value_id *totals, bool *has_gradient) {
    program *p = l->program;
    const wick_model *model = l->model;
    /* Gradients from earlier calls, and a team's sums, have yet to be checked, unless this run shares their alarm. */
    for (int i = 0; i < parameter_count(model); i++) {
        if (totals[i] || !has_gradient[i] || !belongs_to(model, i, optimizers)) continue;
        totals[i] = gradient_place(l, i);
        if (!l->request->ends_backward)
            totals[i] = program_emit(p, (op){OP_COLLECT, {totals[i]}, .out = {gradient_place(l, i)}});
    }
    for (int i = 0, clipped = 0; i < parameter_count(model); i++)
        if (totals[i] && update_flags_for(model, i) & UPDATE_CLIPS)
            program_emit(p, (op){OP_SQUARES, {totals[i]}, .index = clipped++});
    TRY(emit_muon_directions(l, totals));
    for (int i = 0; i < parameter_count(model); i++) {
        if (!totals[i]) continue;
        emit_followers(
            l, i, emit_update(l, i, totals[i], takes_muon(model, i) ? UPDATE_FOLLOWS : update_flags_for(model, i)));
        p->summary.optimizers |= 1u << model->places[i].optimizer;
        has_gradient[i] = false;
    }
    p->summary.is_step = true;
    p->summary.scales_loss = model->device->precision == WICK_F16;
    p->summary.idle_optimizers = ((1u << model->optimizer_count) - 1) & ~p->summary.optimizers;
    return WICK_OK;
}
