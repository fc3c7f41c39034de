/* Batch and group normalisation. */
#include "kernels/cpu/variant.h"
#include "kernels/formulas/norms.h"

enum { PIECE_ROWS = 64, PIECE_COLS = 64 };

static void moments_piece(const cpu_launch *work, const op *o, int64_t piece) {
    matrix x = matrix_of(work, o->in[0]), gradient = matrix_of(work, o->in[1]);
    int64_t set = piece % o->index, part = piece / o->index, set_rows = x.rows / o->index;
    int64_t parts = value_of(&work->plan->program, o->out[0])->parts;
    span rows = share_of(part, parts, set_rows);
    rows.first += set * set_rows;
    const real *pivots = o->in[2] ? row_of(matrix_of(work, o->in[2]), set * COEFFICIENT_ROWS + COEFFICIENT_CENTRE)
                                  : row_of(x, rows.first);

    for (int64_t first = 0; first < x.cols; first += PIECE_COLS) {
        int64_t count = smaller(PIECE_COLS, x.cols - first);
        double sums[PIECE_COLS] = {0}, products[PIECE_COLS] = {0};
        for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
            const real *values = row_of(x, row) + first, *slopes = gradient.data ? row_of(gradient, row) + first : NULL;
            for (int64_t c = 0; c < count; c++) {
                real offset = values[c] - pivots[first + c], factor = slopes ? slopes[c] : offset;
                sums[c] += factor;
                products[c] += factor * offset;
            }
        }
        for (int64_t c = 0; c < count; c++) {
            real *own = (real *)data_of(work, o->out[0]) + ((set * x.cols + first + c) * parts + part) * MOMENT_SIZE;
            real *mean = own + MOMENT_MEAN, *squares = own + MOMENT_SQUARES;
            *own = R(rows.count);
            *mean = R(sums[c]);
            *squares = R(products[c]);
            if (!gradient.data) centre_moments(*own, pivots[first + c], mean, squares);
        }
    }
}

static void normalize_piece(const cpu_launch *work, const op *o, int64_t piece) {
    matrix x = matrix_of(work, o->in[0]), coefficients = matrix_of(work, o->in[1]), addend = matrix_of(work, o->in[2]),
           out = matrix_of(work, o->out[0]);
    span rows = span_of(piece, PIECE_ROWS, x.rows);
    for (int64_t row = rows.first, stride = coefficients.stride; row < rows.first + rows.count; row++) {
        const real *k = row_of(coefficients, row / (x.rows / o->index) * COEFFICIENT_ROWS), *in = row_of(x, row),
                   *added = row_of(addend, row);
        real *result = row_of(out, row);
        for (int64_t c = 0; c < x.cols; c++)
            result[c] =
                normalized(in[c], added ? added[c] : 0, k[c], k[stride + c], k[2 * stride + c], k[3 * stride + c]);
        if (o->variant != FN_COPY) map_span(o, result, NULL, result, x.cols);
    }
}

static int64_t count_norm_pieces(const cpu_launch *work, const op *o) {
    if (o->kind == OP_NORMALIZE) return divide_up(matrix_of(work, o->in[0]).rows, PIECE_ROWS);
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
