#include "model/kept_weights.h"

wick_status kept_weights_open(wick_model *model, kept_weights *s) {
    int64_t bytes = model->weight_bytes + model->packed_bytes;
    return bytes ? model->device->calls->allocate(model->device, bytes, &s->memory) : WICK_OK;
}

static wick_status copy_spaces(wick_model *model, char *kept, bool restores) {
    for (space s = SPACE_WEIGHTS; kept && s <= SPACE_PACKED; s++) {
        char *live = model->spaces[s].memory;
        int64_t bytes = s == SPACE_WEIGHTS ? model->weight_bytes : model->packed_bytes;
        binding source = bytes_binding(restores ? kept : live, bytes, model->device->ordinal < 0);
        if (bytes) TRY(model->device->calls->upload(model->device, restores ? live : kept, &source));
        kept += bytes;
    }
    return WICK_OK;
}

wick_status kept_weights_take(wick_model *model, const kept_weights *s) { return copy_spaces(model, s->memory, false); }

wick_status kept_weights_restore(wick_model *model, const kept_weights *s) {
    note_weights_changed(model);
    return copy_spaces(model, s->memory, true);
}

void kept_weights_close(wick_model *model, kept_weights *s) { model->device->calls->release(model->device, s->memory); }
