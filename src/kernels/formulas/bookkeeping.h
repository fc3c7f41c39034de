/* The alarm, and what one thread records at the end of a run. */
#pragma once

#include "core/controls.h"
#include "kernels/formulas/formula.h"

PLAIN_FORMULA uint64_t alarm_tag(uint64_t run, alarm_level level) { return run * 4 + level; }

PLAIN_FORMULA alarm_level alarm_in(uint64_t tag, uint64_t run) {
    return tag / 4 == run ? (alarm_level)(tag % 4) : ALARM_NONE;
}

PLAIN_FORMULA uint64_t label_report(int node, int32_t label) { return (uint64_t)node << 32 | (uint32_t)label; }

/* Adds an OP_TALLY's rows, of which `counted` count, and returns the factor of their losses. */
PLAIN_FORMULA double count_rows(tally *batch, bool is_first, bool has_labels, double rows, double counted) {
    if (is_first) batch->weight = counted;
    if (has_labels) batch->labels += counted;
    return counted == rows ? 1 : counted > 0 ? rows / counted : 0;
}

/* Returns whether a lower scale is the answer to the alarm. At a scale of 1, it no longer is. */
PLAIN_FORMULA bool adapt_loss_scale(loss_scale *scale, alarm_level level) {
    float *inverse = scale->inverse.f32;
    bool lowers = level == ALARM_NOT_FINITE && *inverse < 1;
    bool raises = level < ALARM_NOT_FINITE && ++scale->sound_steps >= LOSS_SCALE_PATIENCE;
    if (lowers) *inverse *= 2;
    if (raises && *inverse > 1.0f / MAX_LOSS_SCALE) *inverse *= 0.5f;
    if (lowers || raises) scale->sound_steps = 0;
    return lowers;
}

/* `batch` holds the mean loss, and `before` the summary's tally so far. Returns whether there is a fault to report. */
PLAIN_FORMULA bool record_run(device_state *state, run_summary summary, uint64_t step, alarm_level level, tally batch,
                              tally before) {
    bool evaluating = summary.tally == TALLY_EVALUATION;
    bool faulty = level >= (evaluating ? ALARM_BAD_LABEL : ALARM_NOT_FINITE);
    if (summary.samples) {
        batch.samples = summary.samples;
        if (!evaluating) {
            tally last = {batch.loss, 1, batch.samples, batch.hits, batch.labels};
            state->tallies[TALLY_LAST] = last;
        }
        if (summary.tally != TALLY_LAST && !faulty) {
            tally sum = {before.loss + batch.loss * batch.weight, before.weight + batch.weight,
                         before.samples + batch.samples, before.hits + batch.hits, before.labels + batch.labels};
            state->tallies[summary.tally] = sum;
        }
    }
    uint32_t idle = summary.idle_optimizers | (faulty ? summary.optimizers : 0);
    for (int i = 0; idle >> i; i++) state->missed[i] += idle >> i & 1;
    if ((summary.scales_loss && adapt_loss_scale(&state->loss_scale, level)) || !faulty) return false;
    if (!state->fault.level) {
        fault_record fault = {(uint64_t)level, evaluating ? 0 : step + 1, state->bad_label, summary.is_step};
        state->fault = fault;
    }
    state->bad_label = 0;
    return true;
}
