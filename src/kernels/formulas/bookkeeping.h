/* The alarm, and what one thread records at the end of a run. */
#pragma once

#include "core/controls.h"
#include "kernels/formulas/formula.h"

PLAIN_FORMULA uint64_t alarm_tag(uint64_t run, alarm_level level) { return run * 4 + level; }

PLAIN_FORMULA alarm_level alarm_in(uint64_t tag, uint64_t run) {
    return tag / 4 == run ? (alarm_level)(tag % 4) : ALARM_NONE;
}

PLAIN_FORMULA uint64_t label_report(int node, int32_t label) { return (uint64_t)node << 32 | (uint32_t)label; }

/* `batch` holds the mean loss, and `before` the summary's tally so far. Returns whether there is a fault to report. */
PLAIN_FORMULA bool record_run(device_state *state, run_summary summary, uint64_t step, alarm_level level, tally batch,
                              tally before) {
    bool evaluating = summary.tally == TALLY_EVALUATION;
    bool faulty = level >= (evaluating ? ALARM_BAD_LABEL : ALARM_NOT_FINITE);
    if (summary.samples) {
        batch.samples = summary.samples;
        batch.loss *= batch.samples;
        if (!evaluating) state->tallies[TALLY_LAST] = batch;
        if (summary.tally != TALLY_LAST && !faulty) {
            tally sum = {before.loss + batch.loss, before.samples + batch.samples, before.hits + batch.hits,
                         before.labels + batch.labels};
            state->tallies[summary.tally] = sum;
        }
    }
    uint32_t idle = summary.idle_optimizers | (faulty ? summary.optimizers : 0);
    for (int i = 0; idle >> i; i++) state->missed[i] += idle >> i & 1;
    if (!faulty) return false;
    if (!state->fault.level) {
        fault_record fault = {(uint64_t)level, evaluating ? 0 : step + 1, state->bad_label, summary.is_step};
        state->fault = fault;
    }
    state->bad_label = 0;
    return true;
}
