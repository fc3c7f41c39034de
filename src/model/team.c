#include "model/team.h"

#define WICK_REAL float
#include "kernels/formulas/bookkeeping.h"

#include <stdio.h>
#include <string.h>
#include <zlib.h>

/* Below this many samples for each rank, all ranks take the whole batch: none may be left without, and a batch norm
 * needs two. */
enum { LEAST_SHARE = 2 };

uint64_t signature_add(uint64_t signature, const void *bytes, size_t count) { return crc32_z(signature, bytes, count); }

/* After a failed transport, nobody knows which messages have arrived. */
static wick_status note_transport(struct team *t, wick_status status) {
    t->is_broken |= status != WICK_OK;
    return status;
}

static wick_status combine(struct team *t, void *values, int64_t count, wick_type type, wick_combination how) {
    if (t->is_broken) return FAIL(WICK_TEAM_ERROR, "the team cannot go on after a failed exchange");
    return note_transport(t, transport_status(t->transport.combine(values, count, type, how, t->transport.user)));
}

static wick_status share_message(struct team *t, int failed_rank, wick_status status) {
    uint64_t words[MESSAGE_BYTES / sizeof(uint64_t)] = {0};
    if (t->transport.rank == failed_rank) snprintf((char *)words, sizeof words, "%s", wick_error());
    TRY(combine(t, words, COUNT_OF(words), WICK_UINT64, WICK_COMBINE_MAX));
    return FAIL(status, "rank %d: %s", failed_rank, (const char *)words);
}

wick_status ranks_agree(struct team *t, wick_status own, uint64_t signature, const char *what, uint64_t *most,
                        uint64_t *run) {
    enum { FAILURE, SUCCESS, SIGNATURE, OPPOSITE, MOST, RUN, WORDS };
    if (t->is_broken && own) return own;
    uint64_t words[WORDS] = {[FAILURE] = own ? (uint64_t)(WICK_MAX_RANKS - t->transport.rank) << 32 | own : 0,
                             [SUCCESS] = !own,
                             [SIGNATURE] = signature,
                             [OPPOSITE] = ~signature,
                             [MOST] = most ? *most : 0,
                             [RUN] = *run};
    TRY(combine(t, words, WORDS, WICK_UINT64, WICK_COMBINE_MAX));
    *run = words[RUN]; /* it tags the alarm that they share */
    if (most) *most = words[MOST];
    t->has_shared_failure = words[FAILURE] || words[SIGNATURE] != ~words[OPPOSITE];
    if (!words[SUCCESS]) return own;
    if (words[FAILURE])
        return share_message(t, WICK_MAX_RANKS - (int)(words[FAILURE] >> 32), (wick_status)(uint32_t)words[FAILURE]);
    return t->has_shared_failure ? REFUSE("the ranks differ in %s", what) : WICK_OK;
}

static const char calls[] = "the call that they make";

wick_status team_agree(wick_model *model, uint64_t signature, const char *what, uint64_t *most) {
    if (!is_in_team(model)) return WICK_OK;
    return ranks_agree(&model->team, WICK_OK, signature_add(signature, what, strlen(what)), what, most,
                       &model->clock.run);
}

wick_status team_conclude(wick_model *model, wick_status status) {
    struct team *t = &model->team;
    if (is_in_team(model) && !t->has_shared_failure) status = ranks_agree(t, status, 0, calls, NULL, &model->clock.run);
    t->has_shared_failure = false;
    return status;
}

wick_status wick_share_status(wick_model *model, wick_status status) {
    REQUIRE(model);
    return team_conclude(model, status);
}

wick_status team_sum(wick_model *model, double *values, int count) {
    if (!is_in_team(model)) return WICK_OK;
    TRY(team_agree(model, (uint64_t)count, calls, NULL));
    return combine(&model->team, values, count, WICK_FLOAT64, WICK_COMBINE_SUM);
}

wick_status team_join_batches(wick_model *model, request *r) {
    const wick_team *team = &model->team.transport;
    if (!is_in_team(model)) return WICK_OK;
    double batches[WICK_MAX_RANKS], before = 0, all = 0;
    for (int i = 0; i < team->size; i++) batches[i] = i == team->rank ? (double)r->batch : 0;
    TRY(team_sum(model, batches, team->size));
    for (int i = 0; i < team->size; all += batches[i++])
        if (i == team->rank) before = all;
    if (all > INT32_MAX) return REFUSE("the ranks' batches may have up to %d samples together", INT32_MAX);
    r->in_team = true;
    r->first_sample = (int32_t)before;
    r->team_batch = (int32_t)all;
    return WICK_OK;
}

void team_split_batch(const wick_model *model, request *r) {
    int64_t rank = model->team.transport.rank, size = model->team.transport.size, all = r->batch;
    if (!is_in_team(model)) return;
    r->in_team = true;
    r->team_batch = (int32_t)all;
    r->repeats = all < LEAST_SHARE * size ? (int32_t)size : 0;
    r->first_sample = r->repeats ? 0 : (int32_t)(all * rank / size);
    r->batch = r->repeats ? all : all * (rank + 1) / size - r->first_sample;
}

wick_status team_exchange(wick_model *model, exchange e) {
    struct team *t = &model->team;
    wick_type type = e.how == WICK_COMBINE_SUM ? model->device->real : WICK_UINT64;
    char *values = model->spaces[e.space].memory + e.offset;
    int64_t count = e.bytes / (int64_t)wick_type_size(type);
    t->exchanges_made++;
    if (!t->on_gpu || t->is_broken) return combine(t, values, count, type, e.how);
    return note_transport(t, gpu_exchange_combine(t->on_gpu, values, count, type, e.how, e.waits));
}

static wick_status call_exchange(const program *p, const op *o, const run_context *run, void *stream) {
    (void)p, (void)run, (void)stream;
    wick_model *model = (wick_model *)((char *)o->callee - offsetof(wick_model, team.callee));
    return team_exchange(model, (exchange){(space)o->index, (int64_t)o->scalar[0], (int64_t)o->scalar[1],
                                           (wick_combination)o->variant, o->transposed});
}

const callee exchange_callee = {.name = "all-reduce", .call = call_exchange};

op team_exchange_op(const wick_model *model, exchange e) {
    return (op){OP_CALL,
                .variant = (int)e.how,
                .index = (int)e.space,
                .transposed = e.waits,
                .scalar = {(double)e.offset, (double)e.bytes},
                .callee = &model->team.callee};
}

static bool is_exchange(const wick_model *model, const op *o) { return o->callee == &model->team.callee; }

uint64_t optimizers_signature(const wick_model *model) {
    uint64_t signature = 0;
    for (int i = 0; i < model->optimizer_count; i++) {
        const wick_optimizer *s = &model->optimizers[i].settings;
        const double numbers[] = {s->kind,
                                  s->lr,
                                  s->momentum,
                                  s->beta1,
                                  s->beta2,
                                  s->epsilon,
                                  s->weight_decay,
                                  s->decay_only_matrices,
                                  s->nesterov,
                                  s->schedule,
                                  (double)s->warmup_steps,
                                  (double)s->schedule_steps,
                                  s->final_lr,
                                  s->gamma,
                                  s->clip_norm,
                                  s->clip_value,
                                  s->average_decay};
        signature = signature_add(signature, numbers, sizeof numbers);
    }
    return signature;
}

wick_status team_begin_run(wick_model *model, const compiled *c, int64_t steps) {
    const int64_t call_made[] = {c->request.kind, c->request.without_update, steps};
    uint64_t signature = signature_add(optimizers_signature(model), call_made, sizeof call_made);
    FOR_EACH (o, c->plan.program.ops)
        if (is_exchange(model, o)) signature = signature_add(signature, o->scalar, sizeof o->scalar);
    model->team.exchanges_made = 0;
    return team_agree(model, signature, "the call that they make, its inputs or their optimizers' settings", NULL);
}

/* The last launch updates nothing under the alarm, but counts the step as the other ranks' do. */
static wick_status catch_up(wick_model *model, const plan *pl, run_context context) {
    device *d = model->device;
    int exchanges = 0, made = model->team.exchanges_made;
    uint64_t alarm = alarm_tag(context.clock.run, ALARM_NOT_FINITE);
    binding source = bytes_binding(&alarm, sizeof alarm, true);
    TRY(d->calls->upload(d, (char *)&model_state(model)->alarm, &source));
    context.binding_count = 0;
    FOR_EACH (l, pl->launches) {
        bool is_owed = is_exchange(model, launch_op(pl, l)) && exchanges++ >= made;
        FOR_OPS (o, pl, l) is_owed |= o->kind == OP_FINISH && exchanges > made;
        plan single = *pl;
        single.launches.items = l;
        single.launches.count = 1;
        if (is_owed) TRY(d->calls->run(d, &single, &context, 1));
    }
    return WICK_OK;
}

wick_status team_end_run(wick_model *model, const plan *pl, const run_context *context, wick_status status) {
    struct team *t = &model->team;
    if (status && !t->is_broken) TRY(note_transport(t, catch_up(model, pl, *context)));
    t->exchanges_made = 0;
    status = ranks_agree(t, status, 0, calls, NULL, &model->clock.run);
    if (!status) return WICK_OK;
    /* The step is lost on all ranks, and this status is its one report. */
    model_clear_gradients(model, UINT32_MAX);
    model->forward.valid = false;
    TRY(model->device->calls->fill(model->device, (char *)&model_state(model)->fault, 0, sizeof(fault_record)));
    return status;
}
