/* Moves one model's weights or their average to another's, or part of the way. */
#include "model/model.h"

#include <math.h>
#include <stdlib.h>

/* Weights that lie one after another in both models. Padding is zero in both, so it can move along with them. */
typedef struct {
    int64_t to, from; /* bytes into each model's weights */
    int64_t count;
} stretch;

typedef LIST(stretch) stretch_list;

static int64_t padded_count(const wick_model *model, int index) {
    value v = parameter_value(model, index, SPACE_WEIGHTS);
    return v.rows * v.stride;
}

/* Two models of one graph need a single stretch, and so a single launch. */
static bool can_join(const wick_model *to, const wick_model *from, int index, int twin, int previous_twin) {
    return index && twin && previous_twin == twin - 1 && to->device->real == from->device->real &&
           !to->device->target.guard && !from->device->target.guard;
}

static const char *first_absent(const wick_model *from, const wick_model *in) {
    for (int i = 0; i < parameter_count(from); i++)
        if (find_parameter(in, from->parameter_names[i]) < 0) return from->parameter_names[i];
    return NULL;
}

static wick_status match_parameters(const wick_model *to, const wick_model *from, space s, stretch_list *stretches) {
    const char *only_to = first_absent(to, from), *only_from = first_absent(from, to);
    if (only_to && only_from)
        return REFUSE("the source has no parameter '%s', and the destination no '%s'", only_to, only_from);
    for (int i = 0, previous = -1, twin; i < parameter_count(to); i++, previous = twin) {
        twin = find_parameter(from, to->parameter_names[i]);
        if (twin >= 0 && s == SPACE_AVERAGE && !from->places[twin].has_average) twin = -1;
        if (twin < 0) continue;
        const wick_shape *wanted = &parameter_at(to, i)->shape, *given = &parameter_at(from, twin)->shape;
        if (!shapes_agree(wanted, given))
            return REFUSE("'%s' is %s in the source, but %s in the destination", to->parameter_names[i],
                          SHAPE_TEXT(*given), SHAPE_TEXT(*wanted));
        stretch next = {to->places[i].offset, from->places[twin].offset, padded_count(to, i)};
        if (stretches->count && can_join(to, from, i, twin, previous)) {
            stretch *last = &stretches->items[stretches->count - 1];
            int64_t joined = (next.to - last->to) / (int64_t)wick_type_size(to->device->real) + next.count;
            if (joined <= MAX_TENSOR_VALUES) {
                last->count = joined;
                continue;
            }
        }
        if (!LIST_PUSH(*stretches, next)) return NO_MEMORY();
    }
    return WICK_OK;
}

static value_id emit_exact(program *p, value like, op o) {
    o.out[0] = program_exact_value(p, like.rows, like.cols);
    return program_emit(p, o);
}

static value_id emit_move(program *p, value place, int index, double share) {
    op load = {OP_LOAD, .index = index};
    if (share == 1) {
        load.out[0] = program_copy_value(p, place);
        return program_emit(p, load);
    }
    value_id own = program_copy_value(p, place), other = emit_exact(p, place, load);
    value_id gap = emit_exact(p, place, (op){OP_MAP, {other, own}, .variant = FN_SUBTRACT});
    value_id move = emit_exact(p, place, (op){OP_MAP, {gap}, .variant = FN_AFFINE, .scalar = {share}});
    return program_emit(p, (op){OP_MAP, {move, own}, {program_copy_value(p, place)}, .variant = FN_ADD});
}

/* `source` holds the other model's weights. */
static wick_status move_stretches(wick_model *model, binding source, const stretch *stretches, int count,
                                  double share) {
    enum { WIDEST_ROW = 128 };
    program p;
    binding bindings[MAX_INPUTS];
    value_id moved = 0;
    TRY(program_init(&p, model->device->real));
    for (int i = 0; i < count; i++) {
        int64_t cols = WIDEST_ROW;
        while (stretches[i].count % cols) cols /= 2;
        value place = {stretches[i].count / cols,
                       cols,
                       cols,
                       .parts = 1,
                       .type = p.real,
                       .type_is_fixed = true,
                       .space = SPACE_WEIGHTS,
                       .offset = stretches[i].to,
                       .packed_offset = -1};
        bindings[i] = (binding){source.data + stretches[i].from,
                                place.rows,
                                cols,
                                cols * (int64_t)wick_type_size(source.type),
                                source.type,
                                source.on_host};
        moved = emit_move(&p, place, i, share);
    }
    for (int i = 0; i < parameter_count(model); i++)
        if (model->places[i].packed_offset >= 0)
            program_emit(
                &p, (op){OP_PACK, {moved}, .out = {program_copy_value(&p, parameter_value(model, i, SPACE_WEIGHTS))}});
    note_weights_changed(model);
    return model_run_program(model, &p, bindings, count);
}

static wick_status move_all(wick_model *to, wick_model *from, space s, const stretch_list *stretches, double share) {
    device *here = to->device, *there = from->device;
    bool is_near = here->ordinal == there->ordinal, downloads = !is_near && there->ordinal >= 0;
    char *weights = from->spaces[s].memory, *copy = downloads ? malloc((size_t)from->weight_bytes) : NULL;
    if (downloads && !copy) return NO_MEMORY();
    binding source = {copy ? copy : weights, .type = there->real, .on_host = copy || there->ordinal < 0};
    wick_status status = copy      ? there->calls->download(there, copy, weights, from->weight_bytes)
                         : is_near ? here->calls->follow(here, there)
                                   : WICK_OK;
    for (int i = 0; !status && i < stretches->count; i += MAX_INPUTS)
        status =
            move_stretches(to, source, stretches->items + i, (int)smaller(MAX_INPUTS, stretches->count - i), share);
    free(copy);
    /* The source's next update must not overtake the reading. */
    return status || !is_near ? status : there->calls->follow(there, here);
}

static wick_status move_space(wick_model *to, wick_model *from, space s, double share) {
    stretch_list stretches = {0};
    wick_status status = match_parameters(to, from, s, &stretches);
    if (!status && stretches.count && (to != from || s != SPACE_WEIGHTS) && share > 0)
        status = move_all(to, from, s, &stretches, share);
    free(stretches.items);
    return status;
}

wick_status wick_track_weights(wick_model *to, wick_model *from, double share) {
    REQUIRE(to);
    REQUIRE(from);
    if (!isgreaterequal(share, 0) || share > 1) return REFUSE("the share, %g, is not from 0 to 1", share);
    return move_space(to, from, SPACE_WEIGHTS, share);
}

wick_status wick_copy_weights(wick_model *to, wick_model *from) { return wick_track_weights(to, from, 1); }

wick_status wick_copy_average(wick_model *to, wick_model *from) {
    REQUIRE(from);
    bool has_any = false;
    for (int i = 0; i < parameter_count(from); i++) has_any |= from->places[i].has_average;
    if (!has_any)
        return FAIL(WICK_WRONG_ORDER, "there is no average before a step by an optimizer with an average_decay");
    TRY(wick_copy_weights(to, from));
    return move_space(to, from, SPACE_AVERAGE, 1);
}

wick_status averages_begin(wick_model *model) {
    for (int i = 0; i < parameter_count(model); i++) {
        if (model->places[i].has_average || !is_averaged(model, i)) continue;
        value v = parameter_value(model, i, SPACE_WEIGHTS);
        binding weights =
            bytes_binding(model->spaces[SPACE_WEIGHTS].memory + v.offset, value_bytes(&v), model->device->ordinal < 0);
        TRY(model->device->calls->upload(model->device, model->spaces[SPACE_AVERAGE].memory + v.offset, &weights));
        model->places[i].has_average = true;
    }
    return WICK_OK;
}
