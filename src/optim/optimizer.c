#include "optim/optimizer.h"

#include "core/basics.h"
#include "core/error.h"
#include "core/options.h"
#include "graph/fields.h"

#include <float.h>
#include <math.h>

#define SETTING(member, least, most, otherwise) \
    { FIELD(wick_optimizer, member, FIELD_NUMBER), least, most, .fallback = (otherwise) }
#define BELOW_ONE 0.9999999
#define COMMON_SETTINGS(decay)                                                                                  \
    SETTING(lr, 0, FLT_MAX, 1e-3), SETTING(weight_decay, 0, FLT_MAX, decay),                                    \
        {FIELD(wick_optimizer, decay_only_matrices, FIELD_FLAG)},                                               \
        {FIELD(wick_optimizer, schedule, FIELD_CHOICE), .choices = schedule_names},                             \
        {FIELD(wick_optimizer, warmup_steps, FIELD_INTEGER), 0, INT32_MAX},                                     \
        {FIELD(wick_optimizer, schedule_steps, FIELD_INTEGER), 0, INT32_MAX}, SETTING(final_lr, 0, FLT_MAX, 0), \
        SETTING(gamma, 0, 1, 0.1), SETTING(clip_norm, 0, FLT_MAX, 0), SETTING(clip_value, 0, FLT_MAX, 0),       \
        SETTING(average_decay, 0, BELOW_ONE, 0)
#define ADAM_SETTINGS \
    SETTING(beta1, 0, BELOW_ONE, 0.9), SETTING(beta2, 0, BELOW_ONE, 0.999), SETTING(epsilon, 0, FLT_MAX, 1e-8)

static const char *const schedule_names[] = {"constant", "cosine", "linear", "step", "one_cycle", NULL};

static const field sgd_fields[] = {
    COMMON_SETTINGS(0), SETTING(momentum, 0, 1, 0), {FIELD(wick_optimizer, nesterov, FIELD_FLAG)}, {0}};
static const field adam_fields[] = {COMMON_SETTINGS(0), ADAM_SETTINGS, {0}};
static const field adamw_fields[] = {COMMON_SETTINGS(0.01), ADAM_SETTINGS, {0}};
static const field rmsprop_fields[] = {COMMON_SETTINGS(0),
                                       SETTING(momentum, 0, 1, 0),
                                       SETTING(beta2, 0, BELOW_ONE, 0.99),
                                       SETTING(epsilon, 0, FLT_MAX, 1e-8),
                                       {0}};
static const field muon_fields[] = {COMMON_SETTINGS(0.1),
                                    ADAM_SETTINGS,
                                    SETTING(momentum, 0, BELOW_ONE, 0.95),
                                    {FIELD(wick_optimizer, nesterov, FIELD_FLAG), .fallback = true},
                                    {0}};

/* Both in the order of wick_optimizer_kind, from WICK_SGD. */
static const char *const names[] = {"sgd", "adam", "adamw", "rmsprop", "muon", NULL};
static const field *const tables[] = {sgd_fields, adam_fields, adamw_fields, rmsprop_fields, muon_fields};

static const field *fields_of(wick_optimizer_kind kind) {
    return kind >= WICK_SGD && (int)kind - WICK_SGD < COUNT_OF(names) - 1 ? tables[kind - WICK_SGD] : NULL;
}

void wick_optimizer_defaults_sized(wick_optimizer_kind kind, wick_optimizer *settings, size_t size) {
    wick_optimizer defaults = {.kind = kind};
    fields_set_fallbacks(fields_of(kind), &defaults);
    if (settings) EXPORT(settings, size, defaults);
}

static wick_status check_schedule(const wick_optimizer *s) {
    if ((unsigned)s->schedule > WICK_ONE_CYCLE) return REFUSE("%d is no wick_schedule", s->schedule);
    if (s->schedule == WICK_CONSTANT) return s->schedule_steps ? REFUSE("schedule_steps needs a schedule") : WICK_OK;
    if (s->schedule == WICK_ONE_CYCLE && s->warmup_steps) return REFUSE("one_cycle has a warm-up of its own");
    if (s->schedule == WICK_STEP && s->gamma < FLT_MIN) return REFUSE("the step schedule needs a gamma above 0");
    int least = s->schedule == WICK_STEP ? 0 : (int)s->warmup_steps;
    return s->schedule_steps > least
               ? WICK_OK
               : REFUSE("the %s schedule needs schedule_steps above %d", schedule_names[s->schedule], least);
}

wick_status optimizer_check(const wick_optimizer *settings) {
    if (!fields_of(settings->kind))
        return REFUSE("%d is no kind of optimizer; start from wick_sgd(), wick_adam() or wick_adamw()", settings->kind);
    wick_status status = fields_check(fields_of(settings->kind), settings);
    if (status) return FAIL_WITHIN(status, "the optimizer");
    if (settings->kind != WICK_SGD && settings->epsilon < FLT_MIN)
        return REFUSE("the optimizer divides 0 by 0 with an epsilon of %g; wick_adam() and the like fill in 1e-8",
                      settings->epsilon);
    if ((settings->kind == WICK_ADAM || settings->kind == WICK_ADAMW) && settings->momentum != 0)
        return REFUSE("Adam has no momentum; set beta1");
    if (settings->nesterov && settings->kind != WICK_MUON && (settings->kind != WICK_SGD || settings->momentum == 0))
        return REFUSE("nesterov needs Muon, or SGD with a momentum");
    return check_schedule(settings);
}

/* Spelled out for 0, where log would raise a floating-point exception that the host may trap. */
static double log_or_minus_infinity(double x) { return x > 0 ? log(x) : -INFINITY; }

optimizer_controls optimizer_controls_for(const wick_optimizer *settings) {
    return (optimizer_controls){*settings, log_or_minus_infinity(settings->beta1),
                                log_or_minus_infinity(settings->beta2)};
}

wick_status optimizer_from_json(json_t *object, const char *const *other_keys, wick_optimizer *settings) {
    int index = WICK_ADAMW - WICK_SGD;
    json_t *name = json_object_get(object, "optimizer");
    wick_status status = name ? json_choice(name, names, &index) : WICK_OK;
    if (status) return FAIL_WITHIN(status, "optimizer");
    const char *keys[9] = {"optimizer"};
    for (int i = 0; other_keys[i]; i++) keys[i + 1] = other_keys[i];
    wick_optimizer_defaults_sized((wick_optimizer_kind)(WICK_SGD + index), settings, sizeof *settings);
    TRY(fields_from_json(fields_of(settings->kind), object, keys, settings));
    return optimizer_check(settings);
}

bool optimizer_to_json(const wick_optimizer *settings, json_t *object) {
    return !json_object_set_new(object, "optimizer", json_string(names[settings->kind - WICK_SGD])) &&
           fields_to_json(fields_of(settings->kind), settings, object);
}
