/* Models that predict with another's weights, each on its own thread. */
#include "core/options.h"
#include "model/needs.h"

static wick_status borrow(wick_model *model, wick_model *from) {
    wick_model *owner = from->lender ? from->lender : from;
    model->lender = owner;
    owner->borrowers++;
    for (space s = SPACE_WEIGHTS; s <= SPACE_PACKED; s++) model->spaces[s] = owner->spaces[s];
    TRY(space_reserve(model, SPACE_STATE, sizeof(device_state)));
    TRY(model->device->calls->follow(model->device, from->device));
    return model_reserve(model);
}

wick_status wick_model_share_sized(wick_model **model, wick_model *from, const wick_model_options *options,
                                   size_t size) {
    REQUIRE(model);
    *model = NULL;
    REQUIRE(from);
    wick_model_options chosen;
    TRY(IMPORT(chosen, options, size));
    chosen.device = from->device->label;
    chosen.precision = from->device->precision;
    chosen.debug = from->options.debug;
    wick_model *made;
    wick_status status = model_outline(&made, from->graph, &chosen);
    if (!status) status = borrow(made, from);
    if (status)
        wick_model_free(made);
    else
        *model = made;
    return status;
}

wick_status check_weights_may_change(const wick_model *model) {
    if (model->lender) return FAIL(WICK_WRONG_ORDER, "a model from wick_model_share cannot change the weights");
    if (model->borrowers)
        return FAIL(WICK_WRONG_ORDER, "the weights cannot change until the models that share them are freed");
    return WICK_OK;
}

wick_status check_plan_may_run(const wick_model *model, const plan *pl) {
    if (!model->lender && !model->borrowers) return WICK_OK;
    FOR_EACH (l, pl->launches)
        if (l->written_spaces & (1u << SPACE_WEIGHTS | 1u << SPACE_PACKED)) return check_weights_may_change(model);
    return WICK_OK;
}
