/* Batch and group normalisation. */
#include "kernels/cpu/variant.h"
#include "kernels/formulas/norms.h"

enum { PIECE_ROWS = 128, PIECE_COLS = 256 };

typedef struct {
    matrix x, gradient;
    const real *pivots;
    double sums[PIECE_COLS], products[PIECE_COLS];
} moment_sums;

FORMULA void add_moments(moment_sums *m, span rows, bool backwards, int64_t first, int count) {
    real sums[LONG_PIECE], products[LONG_PIECE];
    const real *x = m->x.data + rows.first * m->x.stride + first, *pivots = m->pivots + first,
               *slopes = backwards ? m->gradient.data + rows.first * m->x.stride + first : x;
    VECTORIZED for (int c = 0; c < count; c++) sums[c] = products[c] = 0;
    for (int64_t row = 0; row < rows.count; row++, x += m->x.stride, slopes += m->x.stride) {
        VECTORIZED for (int c = 0; c < count; c++) {
            real offset = x[c] - pivots[c], factor = backwards ? slopes[c] : offset;
            sums[c] += factor;
            products[c] += factor * offset;
        }
    }
    VECTORIZED for (int c = 0; c < count; c++) {
        m->sums[first + c] += sums[c];
        m->products[first + c] += products[c];
    }
}

static void moments_piece(const cpu_launch *work, const op *o, int64_t piece) {
    matrix x = operand_of(work, o->in[0]), gradient = matrix_of(work, o->in[1]);
    int64_t set = piece % o->index, part = piece / o->index, set_rows = x.rows / o->index;
    int64_t parts = value_of(&work->plan->program, o->out[0])->parts;
    span rows = share_of(part, parts, set_rows);
    rows.first += set * set_rows;
    const real *pivots = o->in[2] ? row_of(matrix_of(work, o->in[2]), set * COEFFICIENT_ROWS + COEFFICIENT_CENTRE)
                                  : row_of(x, rows.first);

    for (int64_t first = 0; first < x.cols; first += PIECE_COLS) {
        span cols = {first, smaller(PIECE_COLS, x.cols - first)};
        moment_sums m = {block_of(x, rows, cols), block_of(gradient, rows, cols), pivots + first};
        for (int64_t i = 0; i * SHORT_SUM < rows.count; i++) {
            if (gradient.data)
                FOR_PIECES(cols.count, add_moments, &m, span_of(i, SHORT_SUM, rows.count), true);
            else
                FOR_PIECES(cols.count, add_moments, &m, span_of(i, SHORT_SUM, rows.count), false);
        }
        for (int64_t c = 0; c < cols.count; c++) {
            real *own = (real *)data_of(work, o->out[0]) + ((set * x.cols + first + c) * parts + part) * MOMENT_SIZE;
            real *mean = own + MOMENT_MEAN, *squares = own + MOMENT_SQUARES;
            *own = R(rows.count);
            *mean = R(m.sums[c]);
            *squares = R(m.products[c]);
            if (!gradient.data) centre_moments(*own, pivots[first + c], mean, squares);
        }
    }
}

FORMULA void normalize_columns(matrix x, matrix addend, matrix coefficients, matrix out, int64_t first, int count) {
    const real *k = coefficients.data + first, none[LONG_PIECE] = {0};
    const real *in = x.data + first, *added = addend.data ? addend.data + first : none;
    real *result = out.data + first;
    for (int64_t row = 0, stride = coefficients.stride; row < out.rows; row++) {
        VECTORIZED for (int c = 0; c < count; c++) result[c] =
            normalized(in[c], added[c], k[c], k[stride + c], k[2 * stride + c], k[3 * stride + c]);
        in += x.stride, added += addend.stride, result += out.stride;
    }
}

static void normalize_piece(const cpu_launch *work, const op *o, int64_t piece) {
    matrix x = operand_of(work, o->in[0]), coefficients = operand_of(work, o->in[1]),
           addend = matrix_of(work, o->in[2]), out = operand_of(work, o->out[0]);
    span all = span_of(piece, PIECE_ROWS, x.rows);
    int64_t set_rows = x.rows / o->index;
    for (span rows = {all.first}; rows.first < end_of(all); rows.first += rows.count) {
        int64_t set = rows.first / set_rows;
        rows.count = smaller(end_of(all), (set + 1) * set_rows) - rows.first;
        matrix result = rows_of(out, rows);
        FOR_PIECES(x.cols, normalize_columns, rows_of(x, rows), rows_of(addend, rows),
                   rows_of(coefficients, (span){set * COEFFICIENT_ROWS, COEFFICIENT_ROWS}), result);
        if (o->variant != FN_COPY) map_block(o, result, result, result);
    }
}

static int64_t count_norm_pieces(const cpu_launch *work, const op *o) {
    if (o->kind == OP_NORMALIZE) return divide_up(operand_of(work, o->in[0]).rows, PIECE_ROWS);
    return o->index * value_of(&work->plan->program, o->out[0])->parts;
}

static void norm_piece(const cpu_launch *work, const op *o, int64_t piece) {
    if (o->kind == OP_MOMENTS) moments_piece(work, o, piece);
    if (o->kind == OP_NORMALIZE) normalize_piece(work, o, piece);
    if (o->kind != OP_COEFFICIENTS) return;
    norm_job job = norm_job_for(&work->plan->program, work->run, o);
    for (int index = 0; index < job.groups; index++) {
        norm_group group = norm_group_at(&job, (int)piece * job.groups + index);
        if (!compute_coefficients(&group, R(0))) raise_alarm(work, ALARM_NOT_FINITE);
    }
}

void run_norm_op(const cpu_launch *work) {
    matrix x = matrix_of(work, launch_op(work->plan, work->launch)->in[0]);
    for_each_piece(work, count_norm_pieces, norm_piece, 16 * x.rows * x.cols);
}
