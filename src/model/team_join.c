/* Joining a team, after which all ranks hold the same bits, and leaving it. */
#include "core/options.h"
#include "graph/description.h"
#include "model/team.h"

#include <stdlib.h>
#include <string.h>

static wick_status check_team(const wick_team *team) {
    if (team->failure) return FAIL(WICK_TEAM_ERROR, "%s", team->failure);
    if (team->size < 1 || team->size > WICK_MAX_RANKS || team->rank < 0 || team->rank >= team->size)
        return REFUSE("a team has 1 to %d ranks, counted from 0, so no rank %d of %d", WICK_MAX_RANKS, team->rank,
                      team->size);
    REQUIRE(team->combine);
    return !team->open_gpu == !team->combine_on_gpu
               ? WICK_OK
               : REFUSE("a team needs both of its functions for a GPU, or neither");
}

static wick_status check_model(const wick_model *model, uint64_t *graph_signature) {
    char *text;
    if (!model) return FAIL_WITHIN(WICK_BAD_ARGUMENT, "it has no model");
    if (is_in_team(model)) return FAIL(WICK_WRONG_ORDER, "the model is in a team already");
    if (has_any_gradient(model))
        return FAIL(WICK_WRONG_ORDER, "apply or clear the model's gradients before it joins a team");
    TRY(check_weights_may_change(model));
    TRY(graph_to_text(model->graph, &text));
    *graph_signature = signature_add(0, text, strlen(text));
    free(text);
    return WICK_OK;
}

static wick_status compare_models(wick_model *model) {
    const device *d = model->device;
    const int64_t layout[] = {d->ordinal < 0, d->precision, model->weight_bytes, model->packed_bytes};
    TRY(team_agree(model, signature_add(0, layout, sizeof layout), "their precision, or in using a GPU", NULL));
    uint64_t signature = optimizers_signature(model);
    for (int i = 0; i < parameter_count(model); i++)
        signature = signature_add(signature, &model->places[i].optimizer, sizeof(int));
    return team_agree(model, signature, "their optimizers", NULL);
}

static bool is_first(const wick_model *model) { return model->team.transport.rank == 0; }

/* The others contribute zeros, so the maximum is rank 0's word. */
static wick_status take_word(wick_model *model, uint64_t *word) {
    uint64_t taken = is_first(model) ? *word : 0;
    TRY(team_agree(model, 0, "joining", &taken));
    *word = taken;
    return WICK_OK;
}

/* All that can fail for lack of memory comes before any rank gives up what it has. */
static wick_status reserve_as_first(wick_model *model) {
    for (space s = SPACE_MOMENT1; s <= SPACE_AVERAGE; s++) {
        uint64_t bytes = (uint64_t)model->spaces[s].bytes;
        TRY(team_agree(model, 0, "joining", &bytes));
        TRY(space_reserve(model, s, (int64_t)bytes));
    }
    return team_agree(model, 0, "joining", NULL);
}

static wick_status take_state(wick_model *model) {
    device *d = model->device;
    TRY(reserve_as_first(model));
    for (space s = SPACE_WEIGHTS; s <= SPACE_STATE; s++) {
        if (s == SPACE_GRADIENTS || !model->spaces[s].bytes) continue;
        if (!is_first(model)) TRY(d->calls->fill(d, model->spaces[s].memory, 0, model->spaces[s].bytes));
        TRY(team_agree(model, 0, "joining", NULL));
        TRY(team_exchange(model, (exchange){s, 0, model->spaces[s].bytes, WICK_COMBINE_MAX, true}));
    }
    uint64_t *const counters[] = {&model->clock.seed, &model->clock.step, &model->clock.draws,
                                  (uint64_t *)&model->epoch, (uint64_t *)&model->position};
    for (int i = 0; i < COUNT_OF(counters); i++) TRY(take_word(model, counters[i]));
    for (int i = 0; i < parameter_count(model); i++) {
        uint64_t has_average = model->places[i].has_average;
        if (is_averaged(model, i)) TRY(take_word(model, &has_average));
        model->places[i].has_average = has_average;
    }
    note_weights_changed(model);
    return WICK_OK;
}

static wick_status join(wick_model *model) {
    struct team *t = &model->team;
    TRY(compare_models(model));
    if (model->device->ordinal >= 0) {
        TRY(gpu_exchange_open(model->device, &t->transport, &t->on_gpu));
        TRY(team_agree(model, 0, "joining", NULL));
        TRY(gpu_exchange_connect(t->on_gpu));
    }
    return take_state(model);
}

static void close_team(struct team *t) {
    if (t->on_gpu)
        gpu_exchange_close(t->on_gpu);
    else if (t->transport.close)
        t->transport.close(t->transport.user);
    *t = (struct team){0};
}

void team_leave(wick_model *model) { close_team(&model->team); }

wick_status wick_join_team_sized(wick_model *model, const wick_team *team, size_t size) {
    REQUIRE(team);
    struct team t = {.callee = exchange_callee};
    uint64_t graph = 0;
    TRY(IMPORT(t.transport, team, size));
    wick_status status = check_team(&t.transport);
    if (!status) {
        status = check_model(model, &graph);
        status = ranks_agree(&t, status, graph, "their models' graphs", NULL, &(uint64_t){0});
    }
    if (status || !model) {
        close_team(&t);
        return status;
    }
    model->team = t;
    status = team_conclude(model, join(model));
    if (status) team_leave(model);
    return status;
}
