/* Ops that look at a whole row: softmax, argmax and the losses. Their sums are kept in double. */
#include "kernels/cpu/variant.h"
#include "kernels/formulas/losses.h"
#include "kernels/formulas/sampling.h"

#include <string.h>

static int64_t place_of_peak(const real *row, int64_t cols) {
    int64_t best = 0;
    for (int64_t col = 1; col < cols; col++)
        if (row[col] > row[best] || isnan(row[best])) best = col;
    return best;
}

/* Returns the sum of the terms, and stores them if asked. */
static real softmax_terms(const real *row, real peak, real *terms, int64_t cols) {
    double total = 0;
    for (int64_t col = 0; col < cols; col++) {
        real term = softmax_term(row[col], peak);
        if (terms) terms[col] = term;
        total += term;
    }
    return R(total);
}

static void softmax_row(const real *in, real *out, int64_t cols) {
    real total = softmax_terms(in, in[place_of_peak(in, cols)], out, cols);
    for (int64_t col = 0; col < cols; col++) out[col] /= total;
}

static void softmax_slope_row(const real *gradient, const real *probability, real *out, int64_t cols) {
    double dot = 0;
    for (int64_t col = 0; col < cols; col++) dot += gradient[col] * probability[col];
    for (int64_t col = 0; col < cols; col++) out[col] = softmax_slope(gradient[col], probability[col], R(dot));
}

static int32_t sample_row(const cpu_launch *work, const op *o, const real *scores, int32_t cols) {
    rank_search search = rank_search_for(o->index, cols);
    while (search.bit) {
        int32_t above = 0;
        for (int32_t col = 0; col < cols; col++) above += score_rank((float)scores[col]) >= (search.least | search.bit);
        narrow_search(&search, o->index, above);
    }
    int32_t best = 0;
    real peak = -INFINITY;
    for (int32_t col = 0; col < cols; col++) {
        if (score_rank((float)scores[col]) < search.least) continue;
        real noisy = noisy_score(scores[col], R(o->scalar[0]), &work->run->clock, col);
        if (noisy > peak) peak = noisy, best = col;
    }
    return best;
}

static real cross_entropy_row(const cpu_launch *work, const op *o, int64_t row, real scale) {
    matrix logits = matrix_of(work, o->in[0]);
    const real *in = row_of(logits, row);
    real *gradient = row_of(matrix_of(work, o->out[0]), row), *hit = row_of(matrix_of(work, o->out[2]), row);
    int32_t label = *integer_at(work, o->in[1], row);
    if (o->variant && label == (int32_t)o->scalar[1]) {
        if (gradient) memset(gradient, 0, (size_t)logits.cols * sizeof(real));
        if (hit) *hit = 0;
        return 0;
    }
    bool valid = label >= 0 && label < logits.cols;
    if (!valid && o->out[1]) report_label(work, o->index, label);
    int64_t best = place_of_peak(in, logits.cols);
    real total = softmax_terms(in, in[best], gradient, logits.cols);
    real loss = valid ? cross_entropy_value(in[label], in[best], total) : R(NAN);
    scale = gradient_scale(loss, scale);
    for (int64_t col = 0; gradient && col < logits.cols; col++)
        gradient[col] = scale * cross_entropy_slope(gradient[col] / total, col == label);
    if (hit) *hit = best == label && !isnan(loss);
    return loss;
}

/* The terms wait in a short array, so that a known kind's formula vectorises although its sum is in order. */
FORMULA real point_loss_of_kind(point_loss kind, const cpu_launch *work, const op *o, int64_t row, real scale) {
    enum { PIECE = 64 };
    matrix predictions = matrix_of(work, o->in[0]);
    const real *in = row_of(predictions, row), *wanted = o->in[1] ? row_of(matrix_of(work, o->in[1]), row) : in;
    real *gradient = row_of(matrix_of(work, o->out[0]), row), delta = R(o->scalar[1]), terms[PIECE];
    double total = 0;
    for (int64_t first = 0; first < predictions.cols; first += PIECE) {
        int64_t count = smaller(PIECE, predictions.cols - first);
        for (int64_t i = 0; i < count; i++) terms[i] = point_loss_value(kind, in[first + i], wanted[first + i], delta);
        for (int64_t i = 0; i < count; i++) total += terms[i];
    }
    real loss = R(total / (double)predictions.cols);
    scale = gradient_scale(loss, scale) / R(predictions.cols);
    for (int64_t col = 0; gradient && col < predictions.cols; col++)
        gradient[col] = scale * point_loss_slope(kind, in[col], wanted[col], delta);
    return loss;
}

static real point_loss_row(const cpu_launch *work, const op *o, int64_t row, real scale) {
    if (o->variant == LOSS_SQUARED_ERROR) return point_loss_of_kind(LOSS_SQUARED_ERROR, work, o, row, scale);
    if (o->variant == LOSS_BINARY) return point_loss_of_kind(LOSS_BINARY, work, o, row, scale);
    return point_loss_of_kind((point_loss)o->variant, work, o, row, scale);
}

static void loss_row(const cpu_launch *work, const op *o, int64_t row) {
    real scale = R(o->scalar[0]) * (o->in[2] ? *row_of(matrix_of(work, o->in[2]), row) : R(1));
    if (o->in[3]) scale = share_of_total(scale, *(real *)data_of(work, o->in[3]));
    real loss = (o->kind == OP_CROSS_ENTROPY ? cross_entropy_row : point_loss_row)(work, o, row, scale);
    if (!o->out[1]) return;
    *row_of(matrix_of(work, o->out[1]), row) = loss;
    check_finite(work, &loss, 1);
}

void score_rows(const cpu_launch *work, const op *o, span rows) {
    matrix a = matrix_of(work, o->in[0]), b = matrix_of(work, o->in[1]), out = matrix_of(work, o->out[0]);
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        switch (o->kind) {
        case OP_SOFTMAX: softmax_row(row_of(a, row), row_of(out, row), a.cols); break;
        case OP_SOFTMAX_SLOPE: softmax_slope_row(row_of(a, row), row_of(b, row), row_of(out, row), a.cols); break;
        case OP_ARGMAX: *integer_at(work, o->out[0], row) = (int32_t)place_of_peak(row_of(a, row), a.cols); break;
        case OP_SAMPLE: *integer_at(work, o->out[0], row) = sample_row(work, o, row_of(a, row), (int32_t)a.cols); break;
        default: loss_row(work, o, row);
        }
    }
}
