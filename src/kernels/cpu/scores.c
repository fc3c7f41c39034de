/* Ops that look at a whole row: softmax, argmax and the losses. Their sums are kept in double. */
#include "kernels/cpu/blocks.h"
#include "kernels/formulas/losses.h"
#include "kernels/formulas/sampling.h"

#include <string.h>

/* The first of the largest, leaving NaN out; the last place if there is nothing else. */
static int64_t place_of_peak(const real *row, int64_t cols) {
    real peak = -INFINITY;
    int64_t best = 0;
    _Pragma("omp simd reduction(max : peak)") for (int64_t col = 0; col < cols; col++) peak =
        row[col] > peak ? row[col] : peak;
    while (best < cols - 1 && row[best] != peak) best++;
    return best;
}

/* Returns the sum of the terms, and stores them if asked. */
static real softmax_terms(const real *row, real peak, real *terms, int64_t cols) {
    enum { PIECE = 256 };
    double total = 0;
    for (int64_t first = 0; first < cols; first += PIECE) {
        real unwanted[PIECE], *piece = terms ? terms + first : unwanted;
        int64_t count = smaller(PIECE, cols - first);
        VECTORIZED for (int64_t i = 0; i < count; i++) piece[i] = softmax_term(row[first + i], peak);
        ADD_UP(total, i, count, piece[i]);
    }
    return R(total);
}

static void softmax_row(const real *in, real *out, int64_t cols) {
    real total = softmax_terms(in, in[place_of_peak(in, cols)], out, cols);
    for (int64_t col = 0; col < cols; col++) out[col] /= total;
}

static void softmax_slope_row(const real *gradient, const real *probability, real *out, int64_t cols) {
    double dot = 0;
    ADD_UP(dot, col, cols, gradient[col] * probability[col]);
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

/* A loss's operands, looked up once for many rows. */
typedef struct {
    const cpu_launch *work;
    const op *op;
    matrix predictions, targets, gradients, hits;
} loss_job;

FORMULA real cross_entropy_row(const loss_job *job, int64_t row, real scale) {
    const cpu_launch *work = job->work;
    const op *o = job->op;
    matrix logits = job->predictions;
    const real *in = logits.data + row * logits.stride;
    real *gradient = row_of(job->gradients, row), *hit = row_of(job->hits, row);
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
    for (int32_t col = 0; gradient && col < (int32_t)logits.cols; col++)
        gradient[col] = scale * cross_entropy_slope(gradient[col] / total, col == label);
    if (hit) *hit = best == label && !isnan(loss);
    return loss;
}

FORMULA void point_slopes(point_loss kind, const real *in, const real *wanted, real delta, real scale, real *gradient,
                          int64_t first, int count) {
    VECTORIZED for (int i = 0; i < count; i++) gradient[first + i] =
        scale * point_loss_slope(kind, in[first + i], wanted[first + i], delta);
}

FORMULA real point_loss_row(point_loss kind, const loss_job *job, int64_t row, real scale) {
    int64_t cols = job->predictions.cols;
    const real *in = job->predictions.data + row * job->predictions.stride,
               *wanted = job->targets.data ? row_of(job->targets, row) : in;
    real *gradient = row_of(job->gradients, row), delta = R(job->op->scalar[1]);
    double total = 0;
    ADD_UP(total, col, cols, point_loss_value(kind, in[col], wanted[col], delta));
    real loss = R(total / (double)cols);
    if (gradient)
        FOR_PIECES(cols, point_slopes, kind, in, wanted, delta, gradient_scale(loss, scale) / R(cols), gradient);
    return loss;
}

static void loss_rows(const cpu_launch *work, const op *o, span rows) {
    loss_job job = {work,
                    o,
                    operand_of(work, o->in[0]),
                    matrix_of(work, o->in[1]),
                    matrix_of(work, o->out[0]),
                    matrix_of(work, o->out[2])};
    matrix weights = matrix_of(work, o->in[2]), losses = matrix_of(work, o->out[1]);
    for (int64_t row = rows.first; row < end_of(rows); row++) {
        real scale = R(o->scalar[0]) * (weights.data ? *row_of(weights, row) : R(1));
        if (o->in[3]) scale = share_of_total(scale, *(real *)data_of(work, o->in[3]));
        /* Only a known kind's formula vectorises. */
        real loss = o->kind == OP_CROSS_ENTROPY        ? cross_entropy_row(&job, row, scale)
                    : o->variant == LOSS_SQUARED_ERROR ? point_loss_row(LOSS_SQUARED_ERROR, &job, row, scale)
                    : o->variant == LOSS_BINARY        ? point_loss_row(LOSS_BINARY, &job, row, scale)
                                                       : point_loss_row((point_loss)o->variant, &job, row, scale);
        if (losses.data) *row_of(losses, row) = loss;
    }
    if (losses.data) check_block(work, rows_of(losses, rows));
}

void score_rows(const cpu_launch *work, const op *o, span rows) {
    if (op_is_loss(o)) {
        loss_rows(work, o, rows);
        return;
    }
    matrix a = operand_of(work, o->in[0]), b = matrix_of(work, o->in[1]), out = matrix_of(work, o->out[0]);
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        switch (o->kind) {
        case OP_SOFTMAX: softmax_row(row_of(a, row), row_of(out, row), a.cols); break;
        case OP_SOFTMAX_SLOPE: softmax_slope_row(row_of(a, row), row_of(b, row), row_of(out, row), a.cols); break;
        case OP_ARGMAX: *integer_at(work, o->out[0], row) = (int32_t)place_of_peak(row_of(a, row), a.cols); break;
        default: *integer_at(work, o->out[0], row) = sample_row(work, o, row_of(a, row), (int32_t)a.cols);
        }
    }
}
