/* Collects gradients, applies them, and records the run. */
#include "kernels/cpu/blocks.h"
#include "kernels/formulas/updates.h"

#include <string.h>

/* A piece is a band of rows, so that its transpose fills whole cache lines. */
enum { BAND_ROWS = 16, VALUE_COST = 32 };

static int64_t band_rows(const value *v) { return BAND_ROWS * larger(v->taps, 1); }

static int64_t count_bands(const cpu_launch *work, const op *o) {
    const value *out = value_of(&work->plan->program, o->out[0]);
    return o->out[0] ? divide_up(out->rows, band_rows(out)) : 0;
}

static int64_t total_cost(const cpu_launch *work) {
    int64_t cost = 0;
    FOR_OPS (o, work->plan, work->launch)
        cost += matrix_of(work, o->out[0]).rows * matrix_of(work, o->out[0]).cols * VALUE_COST;
    return cost;
}

static void collect_band(const cpu_launch *work, const op *o, int64_t band) {
    const value *out = value_of(&work->plan->program, o->out[0]);
    span rows = span_of(band, band_rows(out), out->rows);
    matrix sums = rows_of(operand_of(work, o->out[0]), rows), terms = sums;
    bool is_first = true;
    for (int i = o->in[1] != 0; i >= 0; i--) /* in1 may be the sum's own memory */
        for (int64_t part = 0; part < value_of(&work->plan->program, o->in[i])->parts; part++, is_first = false) {
            terms.data = part_of(work, o->in[i], part) + rows.first * out->stride;
            if (!is_first) add_block(terms, sums);
            if (is_first && terms.data != sums.data) copy_block(terms, sums);
        }
    if (o->in[2])
        map_block(&(op){.variant = FN_AFFINE, .scalar = {*(real *)data_of(work, o->in[2])}}, sums, sums, sums);
    if (o->variant != COLLECT_UNCHECKED) check_block(work, sums);
}

static void squares_task(const void *context, int64_t part) {
    const cpu_launch *work = context;
    double *total = &run_state(work->run)->squares[part];
    FOR_OPS (o, work->plan, work->launch) {
        const real *gradient = data_of(work, o->in[0]);
        span own = share_of(part, SQUARE_PARTS, matrix_of(work, o->in[0]).rows * stride_of(work, o->in[0]));
        double sum = o->index ? *total : 0;
        ADD_UP(sum, i, own.count, (double)gradient[own.first + i] * gradient[own.first + i]);
        *total = sum;
    }
}

void run_squares(const cpu_launch *work) {
    int64_t cost = 0;
    FOR_OPS (o, work->plan, work->launch) cost += value_bytes(value_of(&work->plan->program, o->in[0]));
    pool_run(work->pool, squares_task, work, SQUARE_PARTS, cost);
}

void run_collect(const cpu_launch *work) { for_each_piece(work, count_bands, collect_band, total_cost(work)); }

FORMULA void apply_to_span(wick_optimizer_kind kind, const real *restrict rule, const real *restrict gradient,
                           real *restrict weights, real *restrict first, real *restrict second, int64_t count) {
    for (int64_t i = 0; i < count; i++) apply_rule(kind, rule, gradient[i], &weights[i], &first[i], &second[i]);
}

static void pack_band(const cpu_launch *work, const value *weights, span rows) {
    real *from = (real *)(work->run->spaces[SPACE_WEIGHTS] + weights->offset),
         *packed = (real *)(work->run->spaces[SPACE_PACKED] + weights->packed_offset);
    int64_t stride = transposed_form(*weights).stride, taps = larger(weights->taps, 1);
    for (int64_t tap = 0; tap < taps; tap++)
        transpose_block((matrix){from + (rows.first + tap) * weights->stride, .stride = taps * weights->stride},
                        (matrix){packed + tap * weights->stride * stride + rows.first / taps, weights->cols,
                                 rows.count / taps, stride});
}

static void update_band(const cpu_launch *work, const op *o, int64_t band) {
    const value *weights = value_of(&work->plan->program, o->out[0]);
    span rows = span_of(band, band_rows(weights), weights->rows);
    if (o->kind == OP_BLEND) {
        real *running = data_of(work, o->out[0]);
        const real *latest = data_of(work, o->in[0]);
        for (int64_t col = 0; col < weights->cols; col++) blend(&running[col], latest[col], R(o->scalar[0]));
    }
    if (o->kind == OP_UPDATE) {
        const device_state *state = run_state(work->run);
        real rule[RULE_COEFFICIENTS];
        prepare_rule(state, o->index, o->variant, work->run->clock.step, rule);
        double squares = 0;
        for (int i = 0; o->variant & UPDATE_CLIPS && i < SQUARE_PARTS; i++) squares += state->squares[i];
        if (o->variant & UPDATE_CLIPS) clip_rule(state, o->index, squares, rule);
        /* Padding is zero in all four arrays and stays so. */
        int64_t offset = weights->offset + rows.first * value_row_bytes(weights), count = rows.count * weights->stride;
        real *at[SPACE_COUNT];
        for (int s = SPACE_WEIGHTS; s <= SPACE_MOMENT2; s++)
            if (s != SPACE_PACKED) at[s] = (real *)(work->run->spaces[s] + offset);
        switch (rule_kind(state, o->index, o->variant)) {
#define RULE_CASE(kind)                                                                                         \
    case kind:                                                                                                  \
        apply_to_span(kind, rule, at[SPACE_GRADIENTS], at[SPACE_WEIGHTS], at[SPACE_MOMENT1], at[SPACE_MOMENT2], \
                      count);                                                                                   \
        break;
            RULE_CASE(WICK_SGD)
            RULE_CASE(WICK_ADAM)
            RULE_CASE(WICK_RMSPROP)
#undef RULE_CASE
        default: break;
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
    int tallied = 0;
    run_summary summary = work->plan->program.summary;
    FOR_OPS (o, work->plan, work->launch) {
        if (o->kind == OP_FINISH)
            record_run(state, summary, work->run->clock.step, level, batch, state->tallies[summary.tally]);
        if (o->kind != OP_TALLY) continue;
        double factor = count_rows(&batch, !tallied++, o->in[1] != 0, o->scalar[1],
                                   o->in[2] ? sum_rows(work, o->in[2]) : o->scalar[1]);
        batch.loss += factor * o->scalar[0] * sum_rows(work, o->in[0]);
        batch.hits += sum_rows(work, o->in[1]);
    }
}
