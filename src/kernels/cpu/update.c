/* Collects gradients, applies them, and records the run. */
#include "kernels/cpu/variant.h"
#include "kernels/formulas/updates.h"

#include <string.h>

/* A piece is a band of rows, so that its transpose fills whole cache lines. */
enum { BAND_ROWS = 16, VALUE_COST = 32 };

static int64_t count_bands(const cpu_launch *work, const op *o) {
    return o->out[0] ? divide_up(matrix_of(work, o->out[0]).rows, BAND_ROWS) : 0;
}

static int64_t total_cost(const cpu_launch *work) {
    int64_t cost = 0;
    FOR_OPS (o, work->plan, work->launch)
        cost += matrix_of(work, o->out[0]).rows * matrix_of(work, o->out[0]).cols * VALUE_COST;
    return cost;
}

static void collect_band(const cpu_launch *work, const op *o, int64_t band) {
    const value *terms = value_of(&work->plan->program, o->in[0]);
    matrix in = matrix_of(work, o->in[0]), before = matrix_of(work, o->in[1]), out = matrix_of(work, o->out[0]);
    span rows = span_of(band, BAND_ROWS, out.rows);
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        real *sum = row_of(out, row);
        const real *so_far = row_of(before, row);
        for (int64_t part = 0; part < terms->parts; part++, so_far = sum) {
            const real *term = row_of(in, row) + part * terms->rows * terms->stride;
            if (!so_far)
                // NOLINTNEXTLINE(clang-analyzer-core.*): this op always has the operand
                memmove(sum, term, (size_t)out.cols * sizeof(real));
            else
                for (int64_t col = 0; col < out.cols; col++) sum[col] = so_far[col] + term[col];
        }
        check_finite(work, sum, out.cols);
    }
}

void run_collect(const cpu_launch *work) { for_each_piece(work, count_bands, collect_band, total_cost(work)); }

FORMULA void apply_to_span(wick_optimizer_kind kind, const real *restrict rule, const real *restrict gradient,
                           real *restrict weights, real *restrict first, real *restrict second, int64_t count) {
    for (int64_t i = 0; i < count; i++) apply_rule(kind, rule, gradient[i], &weights[i], &first[i], &second[i]);
}

static void pack_band(const cpu_launch *work, const value *weights, span rows) {
    const real *from =
        (const real *)(work->run->spaces[SPACE_WEIGHTS] + weights->offset) + rows.first * weights->stride;
    real *packed = (real *)(work->run->spaces[SPACE_PACKED] + weights->packed_offset), *to[BAND_ROWS];
    int64_t stride = transposed_form(*weights).stride, taps = larger(weights->taps, 1);
    for (int64_t row = 0; row < rows.count; row++)
        to[row] = packed + (rows.first + row) % taps * weights->stride * stride + (rows.first + row) / taps;
    for (int64_t col = 0; col < weights->cols; col++)
        for (int64_t row = 0; row < rows.count; row++) to[row][col * stride] = from[row * weights->stride + col];
}

static void update_band(const cpu_launch *work, const op *o, int64_t band) {
    const value *weights = value_of(&work->plan->program, o->out[0]);
    span rows = span_of(band, BAND_ROWS, weights->rows);
    if (o->kind == OP_BLEND) {
        real *running = matrix_of(work, o->out[0]).data;
        const real *latest = matrix_of(work, o->in[0]).data;
        for (int64_t col = 0; running && latest && col < weights->cols; col++)
            blend(&running[col], latest[col], R(o->scalar[0]));
    }
    if (o->kind == OP_UPDATE) {
        const device_state *state = run_state(work->run);
        real rule[RULE_COEFFICIENTS];
        prepare_rule(state, o->index, work->run->clock.step, rule);
        /* Padding is zero in all four arrays and stays so. */
        int64_t offset = weights->offset + rows.first * value_row_bytes(weights), count = rows.count * weights->stride;
        real *at[SPACE_COUNT];
        for (int s = SPACE_WEIGHTS; s <= SPACE_MOMENT2; s++)
            if (s != SPACE_PACKED) at[s] = (real *)(work->run->spaces[s] + offset);
        switch (state->optimizers[o->index].settings.kind) {
#define RULE_CASE(kind)                                                                                         \
    case kind:                                                                                                  \
        apply_to_span(kind, rule, at[SPACE_GRADIENTS], at[SPACE_WEIGHTS], at[SPACE_MOMENT1], at[SPACE_MOMENT2], \
                      count);                                                                                   \
        break;
            RULE_CASE(WICK_SGD)
            RULE_CASE(WICK_ADAM)
            RULE_CASE(WICK_ADAMW)
#undef RULE_CASE
        }
    }
    if (weights->packed_offset >= 0) pack_band(work, weights, rows);
}

static double sum_rows(const cpu_launch *work, value_id x) {
    const value *v = value_of(&work->plan->program, x);
    const real *rows = matrix_of(work, x).data;
    double total = 0;
    for (int64_t row = 0; rows && row < v->parts * v->rows; row++) total += rows[row * v->stride];
    return total;
}

void run_update(const cpu_launch *work) {
    device_state *state = run_state(work->run);
    alarm_level level = alarm_in(state->alarm, work->run->clock.run);
    if (level < ALARM_NOT_FINITE) for_each_piece(work, count_bands, update_band, total_cost(work));
    tally batch = {0};
    run_summary summary = work->plan->program.summary;
    FOR_OPS (o, work->plan, work->launch) {
        if (o->kind == OP_FINISH)
            record_run(state, summary, work->run->clock.step, level, batch, state->tallies[summary.tally]);
        if (o->kind != OP_TALLY) continue;
        batch.loss += o->scalar[0] * sum_rows(work, o->in[0]);
        batch.hits += sum_rows(work, o->in[1]);
        batch.labels += o->scalar[1];
    }
}
