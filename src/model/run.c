/* The cache of plans, running them, and reading what they record. */
#include "model/quantized.h"
#include "model/team.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool moves_gradients(const request *r) {
    return r->kind == RUN_STEP || r->kind == RUN_BACKWARD || r->kind == RUN_UPDATE;
}

static void compiled_free(wick_model *model, compiled *c) {
    if (!c) return;
    model->device->calls->forget(model->device, &c->plan);
    plan_free(&c->plan);
    free(c);
}

void model_drop_plans(wick_model *model) {
    for (int i = 0; i < PLAN_CACHE_SIZE; i++) {
        compiled_free(model, model->plans[i]);
        model->plans[i] = NULL;
    }
}

static wick_status compile_into(wick_model *model, const request *r, compiled **entry) {
    size_t count = (size_t)parameter_count(model);
    compiled *c = calloc(1, sizeof *c + 2 * count);
    if (!c) return NO_MEMORY();
    c->request = *r;
    c->had_gradient = memcpy(c + 1, model->has_gradient, count);
    c->will_have_gradient = c->had_gradient + count;
    wick_status status = compile_request(model, c);
    compiled_free(model, status ? c : *entry);
    if (!status) *entry = c;
    return status;
}

wick_status model_plan(wick_model *model, const request *wanted, compiled **result) {
    request whole = *wanted, *r = &whole;
    whole.is_accumulating = r->kind == RUN_STEP && model->is_accumulating;
    compiled **entry = model->plans, **oldest = entry;
    for (; entry < model->plans + PLAN_CACHE_SIZE && *entry; entry++) {
        /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): unlike bits in its float only cost a plan. */
        if (!memcmp(&(*entry)->request, r, sizeof *r) &&
            (!moves_gradients(r) ||
             !memcmp((*entry)->had_gradient, model->has_gradient, (size_t)parameter_count(model))))
            break;
        if ((*entry)->last_used < (*oldest)->last_used) oldest = entry;
    }
    bool is_full = entry == model->plans + PLAN_CACHE_SIZE;
    if (is_full) entry = oldest;
    if (is_full || !*entry) TRY(compile_into(model, r, entry));
    (*entry)->last_used = ++model->plan_uses;
    *result = *entry;
    return WICK_OK;
}

static wick_status run_plan(wick_model *model, const plan *pl, run_context *context, int64_t steps) {
    device *d = model->device;
    for (int s = 0; s < SPACE_COUNT; s++) context->spaces[s] = model->spaces[s].memory;
    if (d->target.guard) TRY(guards_arm(model, pl));
    model->clock.run += (uint64_t)steps;
    TRY(d->calls->run(d, pl, context, steps));
    return d->target.guard ? guards_check(model, pl) : WICK_OK;
}

void model_clear_gradients(wick_model *model, uint32_t optimizers) {
    for (int i = 0; i < parameter_count(model); i++) model->has_gradient[i] &= !belongs_to(model, i, optimizers);
    model->is_accumulating = false;
}

static void advance(wick_model *model, const compiled *c, int64_t steps) {
    const request *r = &c->request;
    if (r->kind == RUN_BACKWARD && !has_any_gradient(model)) model->run_after_backward = model->clock.run;
    if (moves_gradients(r)) memcpy(model->has_gradient, c->will_have_gradient, (size_t)parameter_count(model));
    if (moves_gradients(r) && (r->kind != RUN_BACKWARD || r->parameter_gradients))
        model->is_accumulating = r->without_update;
    if (r->kind == RUN_FORWARD) {
        model->forward.valid = true;
        model->forward.request = *r;
        model->forward.draws = model->clock.draws;
    }
    if (r->training && r->kind != RUN_BACKWARD) model->clock.draws += (uint64_t)steps;
    if (c->plan.program.summary.is_step) {
        model->clock.step += (uint64_t)steps;
        note_weights_changed(model);
    }
}

/* One step at a time, so that all ranks learn of a failure before the next exchange. */
static wick_status run_in_team(wick_model *model, const compiled *c, run_context *context, int64_t steps) {
    TRY(team_begin_run(model, c, steps));
    context->clock.run = model->clock.run;
    for (int64_t step = 0; step < steps; step++, context->clock = clock_after(context->clock, context->order, 1)) {
        wick_status status = run_plan(model, &c->plan, context, 1);
        advance(model, c, 1);
        TRY(team_end_run(model, &c->plan, context, status));
    }
    return WICK_OK;
}

wick_status model_run(wick_model *model, const compiled *c, call *arguments, int64_t steps) {
    const request *r = &c->request;
    TRY(check_plan_may_run(model, &c->plan));
    if (c->plan.used_spaces >> SPACE_QUANTIZED & 1) TRY(quantized_refresh(model));
    TRY(space_reserve(model, SPACE_CACHE, c->cache_bytes));
    TRY(space_reserve(model, SPACE_TOTALS, c->totals_bytes));
    TRY(spaces_reserve_for(model, &c->plan, c->tape_bytes));
    if (c->plan.used_spaces >> SPACE_AVERAGE & 1) TRY(averages_begin(model));
    run_context context = {.bindings = arguments->bindings,
                           .binding_count = model->graph->inputs.count + r->output_count,
                           .order = arguments->order,
                           .clock = arguments->clock ? *arguments->clock : model->clock};
    context.clock.run = model->clock.run - (uint64_t)r->ends_backward;
    context.clock.position += (uint64_t)arguments->skipped;
    if (r->kind == RUN_BACKWARD) context.clock.draws = model->forward.draws;
    if (r->kind == RUN_FORWARD) model->forward.valid = false; /* a callback may fail with the tape half written */
    if (r->in_team) return run_in_team(model, c, &context, steps);
    TRY(run_plan(model, &c->plan, &context, steps));
    advance(model, c, steps);
    return WICK_OK;
}

wick_status model_run_program(wick_model *model, program *p, binding *bindings, int count) {
    plan once;
    wick_status status = plan_build(&once, p, &model->device->target);
    if (!status) status = check_plan_may_run(model, &once);
    if (!status) status = spaces_reserve_for(model, &once, 0);
    if (!status)
        status = run_plan(model, &once,
                          &(run_context){.bindings = bindings, .binding_count = count, .clock = model->clock}, 1);
    model->device->calls->forget(model->device, &once);
    plan_free(&once);
    return status;
}

static wick_status report_fault(const wick_model *model, const fault_record *fault) {
    wick_status status = fault->level == ALARM_BAD_LABEL ? WICK_BAD_LABEL : WICK_NOT_FINITE;
    const char *outcome = fault->skipped ? "; its update was skipped" : "";
    if (status == WICK_NOT_FINITE) {
        error_set("the loss or a gradient is Inf or NaN%s", outcome);
    } else {
        const node *reader = node_at(model->graph, (int)(fault->label >> 32));
        const char *labels = node_at(model->graph, node_labels(model->graph, reader))->name;
        int64_t limit = node_label_limit(model->graph, reader);
        int32_t label = (int32_t)(uint32_t)fault->label;
        if (label == INT32_MIN)
            error_set("a label in '%s' is no whole number of 32 bits%s", labels, outcome);
        else if (reader->type->takes_lengths)
            error_set("the length %d in '%s' is outside 0 to the sequence's own%s", label, labels, outcome);
        else if (reader->type->label_inputs == 1)
            error_set("token %d in '%s' is outside the vocabulary of %" PRId64 ", 0 to %" PRId64 "%s", label, labels,
                      limit, limit - 1, outcome);
        else if (limit == WICK_VARIABLE)
            error_set("label %d in '%s' is outside the classes of '%s'%s", label, labels, reader->name, outcome);
        else
            error_set("label %d in '%s' is outside the %" PRId64 " classes, 0 to %" PRId64 "%s", label, labels, limit,
                      limit - 1, outcome);
    }
    return fault->step ? FAIL_WITHIN(status, "step %" PRIu64, fault->step) : status;
}

/* All of the model's work has ended. */
static wick_status take_fault(wick_model *model) {
    device *d = model->device;
    char *recorded = (char *)&model_state(model)->fault;
    fault_record fault = {0};
    if (d->calls->may_have_fault(d)) TRY(d->calls->download(d, &fault, recorded, sizeof fault));
    if (!fault.level) return WICK_OK;
    TRY(d->calls->fill(d, recorded, 0, sizeof fault));
    return report_fault(model, &fault);
}

wick_status wick_sync(wick_model *model) {
    REQUIRE(model);
    TRY(model->device->calls->wait(model->device));
    return take_fault(model);
}

wick_status model_settle(wick_model *model, bool has_waited) {
    return has_waited || model->device->ordinal < 0 ? take_fault(model) : WICK_OK;
}

wick_metrics metrics_of(tally sums) {
    return (wick_metrics){sums.weight > 0    ? sums.loss / sums.weight
                          : sums.samples > 0 ? 0
                                             : NAN,
                          sums.labels > 0 ? sums.hits / sums.labels : NAN, (int64_t)sums.samples};
}

wick_status model_read_tally(wick_model *model, tally_slot slot, tally *sums) {
    return model->device->calls->download(model->device, sums, (char *)&model_state(model)->tallies[slot],
                                          sizeof *sums);
}

wick_status model_clear_tally(wick_model *model, tally_slot slot) {
    return model->device->calls->fill(model->device, (char *)&model_state(model)->tallies[slot], 0, sizeof(tally));
}
