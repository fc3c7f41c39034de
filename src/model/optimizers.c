/* A model's named optimizers. Their settings live on the device, so that a replayed step sees a change. */
#include "core/options.h"
#include "model/model.h"
#include "optim/optimizer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int index_of(const wick_model *model, const char *name) {
    for (int i = 0; i < model->optimizer_count; i++)
        if (!name || !strcmp(name, model->optimizers[i].name)) return i;
    return -1;
}

static wick_status find_optimizer(const wick_model *model, const char *name, int *index) {
    REQUIRE(model);
    *index = index_of(model, name);
    if (*index >= 0) return WICK_OK;
    name_list known = {0};
    for (int i = 0; i < model->optimizer_count; i++) name_list_add(&known, model->optimizers[i].name);
    return REFUSE("the model has no optimizer '%.300s'; it has %s", name, known.text);
}

wick_status optimizer_mask(const wick_model *model, const char *name, uint32_t *mask) {
    int index;
    TRY(find_optimizer(model, name, &index));
    *mask = name ? 1u << index : UINT32_MAX;
    return WICK_OK;
}

static wick_status write_state(wick_model *model, void *to, const void *from, size_t bytes) {
    binding source = bytes_binding(from, (int64_t)bytes, true);
    return model->device->calls->upload(model->device, to, &source);
}

static bool needs_other_ops(const wick_optimizer *a, const wick_optimizer *b) {
    return (a->clip_norm > 0) != (b->clip_norm > 0) || (a->kind == WICK_MUON) != (b->kind == WICK_MUON) ||
           a->average_decay != b->average_decay;
}

wick_status optimizer_install(wick_model *model, int index, const wick_optimizer *settings, int64_t updates) {
    optimizer_controls controls = optimizer_controls_for(settings);
    uint64_t missed = model->clock.step - (uint64_t)updates;
    TRY(write_state(model, &model_state(model)->optimizers[index], &controls, sizeof controls));
    if (updates >= 0) TRY(write_state(model, &model_state(model)->missed[index], &missed, sizeof missed));
    if (needs_other_ops(settings, &model->optimizers[index].settings)) model_drop_plans(model);
    model->optimizers[index].settings = *settings;
    for (int i = 0; i < parameter_count(model); i++) model->places[i].has_average &= is_averaged(model, i);
    return WICK_OK;
}

wick_status optimizer_updates(wick_model *model, int index, int64_t *updates) {
    uint64_t missed;
    TRY(model->device->calls->download(model->device, &missed, (char *)&model_state(model)->missed[index],
                                       sizeof missed));
    *updates = (int64_t)(model->clock.step - missed);
    return WICK_OK;
}

wick_status training_numbers_read(wick_model *model, training_numbers *numbers) {
    device *d = model->device;
    loss_scale scale;
    state_number count;
    TRY(d->calls->download(d, &scale, (char *)&model_state(model)->loss_scale, sizeof scale));
    TRY(d->calls->download(d, &count, (char *)&model_state(model)->accumulated, sizeof count));
    *numbers = (training_numbers){1 / (double)scale.inverse.f32[0], (double)scale.sound_steps,
                                  !model->is_accumulating   ? -1
                                  : d->real == WICK_FLOAT64 ? count.f64[0]
                                                            : count.f32[0]};
    return WICK_OK;
}

wick_status training_numbers_write(wick_model *model, training_numbers numbers) {
    loss_scale scale = {.inverse.f32 = {(float)(1 / numbers.loss_scale)}, (uint64_t)numbers.sound_steps};
    state_number count = {.f64 = {numbers.accumulated}};
    if (model->device->real != WICK_FLOAT64) count = (state_number){.f32 = {(float)numbers.accumulated}};
    TRY(write_state(model, &model_state(model)->loss_scale, &scale, sizeof scale));
    model->is_accumulating = numbers.accumulated >= 0;
    return model->is_accumulating ? write_state(model, &model_state(model)->accumulated, &count, sizeof count)
                                  : WICK_OK;
}

wick_status wick_get_loss_scale(wick_model *model, double *scale) {
    REQUIRE(model);
    REQUIRE(scale);
    training_numbers numbers;
    TRY(training_numbers_read(model, &numbers));
    *scale = model->device->precision == WICK_F16 ? numbers.loss_scale : 1;
    return wick_sync(model);
}

wick_status wick_set_loss_scale(wick_model *model, double scale) {
    REQUIRE(model);
    if (!isgreaterequal(scale, 1) || scale > MAX_LOSS_SCALE || frexp(scale, &(int){0}) != 0.5)
        return REFUSE("the loss scale, %g, is no power of two from 1 to %d", scale, MAX_LOSS_SCALE);
    training_numbers numbers;
    TRY(training_numbers_read(model, &numbers));
    model->forward.valid = false; /* its tape has the old scale */
    TRY(training_numbers_write(model, (training_numbers){scale, .accumulated = numbers.accumulated}));
    return wick_sync(model);
}

static wick_status clear_moments(wick_model *model, int optimizer) {
    for (int i = 0; i < parameter_count(model); i++)
        for (space s = SPACE_MOMENT1; s <= SPACE_MOMENT2 && model->places[i].optimizer == optimizer; s++) {
            value v = parameter_value(model, i, s);
            if (model->spaces[s].memory)
                TRY(model->device->calls->fill(model->device, model->spaces[s].memory + v.offset, 0, value_bytes(&v)));
        }
    return WICK_OK;
}

wick_status wick_set_optimizer_sized(wick_model *model, const char *name, const wick_optimizer *settings, size_t size) {
    int index;
    wick_optimizer chosen;
    TRY(find_optimizer(model, name, &index));
    TRY(IMPORT(chosen, settings, size));
    TRY(optimizer_check(&chosen));
    bool restarts = chosen.kind != model->optimizers[index].settings.kind;
    TRY(optimizer_install(model, index, &chosen, restarts ? 0 : -1));
    return restarts ? clear_moments(model, index) : WICK_OK;
}

wick_status wick_get_optimizer_sized(const wick_model *model, const char *name, wick_optimizer *settings, size_t size) {
    int index;
    TRY(find_optimizer(model, name, &index));
    REQUIRE(settings);
    EXPORT(settings, size, model->optimizers[index].settings);
    return WICK_OK;
}

wick_status wick_set_lr(wick_model *model, const char *name, double lr) {
    wick_optimizer settings;
    TRY(wick_get_optimizer(model, name, &settings));
    settings.lr = lr;
    return wick_set_optimizer(model, name, settings);
}

static bool is_chosen(const wick_model *model, int index, const char *pattern) {
    const char *name = model->parameter_names[index];
    size_t length = strlen(pattern);
    if (length && pattern[length - 1] == '*') return !strncmp(name, pattern, length - 1);
    return !strcmp(name, pattern) || !strcmp(node_at(model->graph, parameter_at(model, index)->node)->name, pattern);
}

static wick_status check_patterns(const wick_model *model, const char *const *patterns, int count) {
    if (count < 1 || !patterns) return REFUSE("an optimizer needs parameters");
    for (int i = 0; i < count; i++) {
        int index = 0;
        REQUIRE(patterns[i]);
        while (index < parameter_count(model) && !is_chosen(model, index, patterns[i])) index++;
        if (index == parameter_count(model)) return REFUSE("no parameter matches '%.300s'", patterns[i]);
    }
    return WICK_OK;
}

wick_status wick_add_optimizer_sized(wick_model *model, const char *name, const wick_optimizer *settings,
                                     const char *const *parameters, int count, size_t size) {
    REQUIRE(model);
    wick_optimizer chosen;
    TRY(name_check(name));
    TRY(IMPORT(chosen, settings, size));
    TRY(optimizer_check(&chosen));
    TRY(check_patterns(model, parameters, count));
    if (index_of(model, name) >= 0) return REFUSE("the model already has an optimizer '%s'", name);
    if (model->optimizer_count == MAX_OPTIMIZERS) return REFUSE("a model may have up to %d optimizers", MAX_OPTIMIZERS);
    int added = model->optimizer_count;
    TRY(optimizer_install(model, added, &chosen, 0));
    snprintf(model->optimizers[added].name, sizeof model->optimizers[added].name, "%s", name);
    model->optimizer_count++;
    for (int index = 0; index < parameter_count(model); index++)
        for (int i = 0; i < count; i++)
            if (is_chosen(model, index, parameters[i])) {
                model->places[index].optimizer = added;
                model->places[index].has_average = false;
            }
    model_drop_plans(model);
    return clear_moments(model, added);
}
