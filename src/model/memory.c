/* The model's spaces, the parameters' places in them, and the guard bytes between. */
#include "model/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* All bits set is NaN in every floating-point type. */
enum { GUARD_PATTERN = 0xff };

static int64_t guard_bytes(const wick_model *model) { return model->device->target.guard ? GUARD_BYTES : 0; }

value parameter_value(const wick_model *model, int index, space s) {
    const wick_shape *shape = &parameter_at(model, index)->shape;
    int64_t cols = shape_last(shape);
    return (value){.rows = shape_size(shape) / cols,
                   .cols = cols,
                   .stride = round_up(cols, ROW_ALIGNMENT),
                   .parts = 1,
                   .taps = parameter_at(model, index)->taps,
                   .type = model->device->real,
                   .type_is_fixed = true,
                   .space = s,
                   .offset = model->places[index].offset,
                   .packed_offset = s == SPACE_WEIGHTS ? model->places[index].packed_offset : -1};
}

static int64_t packed_bytes(const wick_model *model, int index) {
    const target *t = &model->device->target;
    value v = parameter_value(model, index, SPACE_WEIGHTS);
    if (!parameter_at(model, index)->packed || (t->narrow == v.type && !t->packs_transposed)) return 0;
    return (t->packs_transposed ? transposed_form(v).rows * transposed_form(v).stride : v.rows * v.stride) *
           (int64_t)wick_type_size(t->narrow);
}

void parameters_lay_out(wick_model *model) {
    model->weight_bytes = model->packed_bytes = guard_bytes(model);
    for (int i = 0; i < parameter_count(model); i++) {
        value v = parameter_value(model, i, SPACE_WEIGHTS);
        int64_t packed = packed_bytes(model, i);
        model->places[i].offset = model->weight_bytes;
        model->places[i].packed_offset = packed ? model->packed_bytes : -1;
        model->weight_bytes += round_up(value_bytes(&v), ARENA_ALIGNMENT) + guard_bytes(model);
        if (packed) model->packed_bytes += round_up(packed, ARENA_ALIGNMENT) + guard_bytes(model);
    }
}

static bool holds_parameters(space s) { return s >= SPACE_WEIGHTS && s <= SPACE_AVERAGE; }

typedef struct {
    int64_t offset, bytes;
} extent;

static extent parameter_extent(const wick_model *model, int index, space s) {
    value v = parameter_value(model, index, s);
    if (s != SPACE_PACKED) return (extent){v.offset, value_bytes(&v)};
    return (extent){larger(0, model->places[index].packed_offset), packed_bytes(model, index)};
}

static wick_status clear_space(wick_model *model, space s, char *memory, int64_t bytes) {
    device *d = model->device;
    if (!d->target.guard || !holds_parameters(s)) return d->calls->fill(d, memory, 0, bytes);
    TRY(d->calls->fill(d, memory, GUARD_PATTERN, bytes));
    for (int i = 0; i < parameter_count(model); i++) {
        extent own = parameter_extent(model, i, s);
        TRY(d->calls->fill(d, memory + own.offset, 0, own.bytes));
    }
    return WICK_OK;
}

wick_status space_reserve(wick_model *model, space s, int64_t bytes) {
    if (bytes <= model->spaces[s].bytes) return WICK_OK;
    device *d = model->device;
    if (s == SPACE_ARENA) { /* It holds nothing between runs, so it can make room for its successor. */
        d->calls->release(d, model->spaces[s].memory);
        model->spaces[s].memory = NULL;
        model->spaces[s].bytes = 0;
    }
    char *memory = NULL;
    TRY(d->calls->allocate(d, bytes, &memory));
    wick_status status = s == SPACE_ARENA || s == SPACE_TAPE ? WICK_OK : clear_space(model, s, memory, bytes);
    d->calls->release(d, status ? memory : model->spaces[s].memory);
    if (status) return status;
    model->spaces[s].memory = memory;
    model->spaces[s].bytes = bytes;
    if (s == SPACE_TAPE) model->forward.valid = false;
    return WICK_OK;
}

wick_status spaces_reserve_for(wick_model *model, const plan *pl, int64_t tape_bytes) {
    for (space s = SPACE_GRADIENTS; s <= SPACE_AVERAGE; s++)
        if (pl->used_spaces >> s & 1) TRY(space_reserve(model, s, model->weight_bytes));
    TRY(space_reserve(model, SPACE_ARENA, pl->arena_bytes));
    return space_reserve(model, SPACE_TAPE, tape_bytes); /* last, since it ends the forward pass before */
}

static bool writes_space(const plan *pl, space s) {
    FOR_EACH (l, pl->launches)
        if (l->written_spaces >> s & 1) return true;
    return false;
}

wick_status guards_arm(wick_model *model, const plan *pl) {
    for (space s = SPACE_ARENA; s <= SPACE_TAPE; s++)
        if (model->spaces[s].bytes && writes_space(pl, s))
            TRY(model->device->calls->fill(model->device, model->spaces[s].memory, GUARD_PATTERN,
                                           model->spaces[s].bytes));
    return WICK_OK;
}

/* Covers all that may be written with the pattern, so that any other byte is one that should not have been. */
static wick_status check_space(wick_model *model, const plan *pl, space s, char *copy) {
    TRY(model->device->calls->download(model->device, copy, model->spaces[s].memory, model->spaces[s].bytes));
    for (int i = 0; holds_parameters(s) && i < parameter_count(model); i++) {
        extent own = parameter_extent(model, i, s);
        memset(copy + own.offset, GUARD_PATTERN, (size_t)own.bytes);
    }
    FOR_EACH (v, pl->program.values)
        if (!holds_parameters(s) && v->space == s && v->stored)
            memset(copy + v->offset, GUARD_PATTERN, (size_t)value_bytes(v));
    for (int64_t i = 0; i < model->spaces[s].bytes; i++)
        if ((unsigned char)copy[i] != GUARD_PATTERN)
            return FAIL(WICK_CHECK_FAILED, "a kernel wrote to guard byte %" PRId64 " of memory block %d", i, s);
    return WICK_OK;
}

wick_status guards_check(wick_model *model, const plan *pl) {
    for (space s = SPACE_ARENA; s < SPACE_STATE; s++) {
        if (!model->spaces[s].bytes || !writes_space(pl, s)) continue;
        char *copy = malloc((size_t)model->spaces[s].bytes);
        wick_status status = copy ? check_space(model, pl, s, copy) : NO_MEMORY();
        free(copy);
        TRY(status);
    }
    return WICK_OK;
}
