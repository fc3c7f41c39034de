/* Ops on tokens and positions. */
#include "kernels/cpu/variant.h"
#include "kernels/formulas/attention.h"

#include <string.h>

static void fill_row(real *row, int64_t cols, real number) {
    for (int64_t col = 0; col < cols; col++) row[col] = number;
}

static void gather_row(const cpu_launch *work, const op *o, int32_t index, real *out) {
    const value *table = value_of(&work->plan->program, o->in[1]);
    if (index >= 0 && index < table->rows) {
        memcpy(out, (real *)data_of(work, o->in[1]) + index * table->stride, (size_t)table->cols * sizeof(real));
        return;
    }
    report_label(work, o->index, index);
    fill_row(out, table->cols, R(NAN));
}

static void mask_row(const cpu_launch *work, const op *o, int64_t row, const real *in, real *out, int64_t cols) {
    int64_t period = (int64_t)o->scalar[0];
    int32_t length = *integer_at(work, o->in[1], row / period);
    bool valid = length >= 0 && length <= period;
    if (!valid) report_label(work, o->index, length);
    for (int64_t col = 0; col < cols; col++)
        out[col] = !valid ? R(NAN) : row % period < length ? in[col] / R(length) : 0;
}

static void rotate_row(const op *o, int32_t position, const real *in, real *out, int cols) {
    for (int col = 0; col < cols; col++)
        out[col] = col >= o->variant ? in[col]
                                     : rotated(in[col], in[rotary_partner(col, o->index)], col, o->index,
                                               R(o->transposed ? -position : position), R(o->scalar[0]));
}

static void dot_heads(const real *a, const real *b, real *out, int64_t heads, int size) {
    for (int64_t head = 0; head < heads; head++) {
        double sum = 0;
        ADD_UP(sum, col, size, a[head * size + col] * b[head * size + col]);
        out[head] = R(sum);
    }
}

void sequence_rows(const cpu_launch *work, const op *o, span rows) {
    int64_t cols = matrix_of(work, o->out[0]).cols;
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        const real *in = (real *)data_of(work, o->in[0]) + row * stride_of(work, o->in[0]);
        real *out = (real *)data_of(work, o->out[0]) +
                    (o->kind == OP_PLACE ? *integer_at(work, o->in[1], row) : row) * stride_of(work, o->out[0]);
        switch (o->kind) {
        case OP_POSITIONS:
            *integer_at(work, o->out[0], row) = (int32_t)(row % o->index + (int64_t)o->scalar[0] +
                                                          (o->variant ? (int64_t)work->run->clock.position : 0));
            break;
        case OP_GATHER: gather_row(work, o, *integer_at(work, o->in[0], row), out); break;
        case OP_PLACE: memcpy(out, in, (size_t)cols * sizeof(real)); break;
        case OP_ONE_HOT:
            for (int64_t col = 0, index = *integer_at(work, o->in[0], row); col < cols; col++) out[col] = col == index;
            break;
        case OP_COUNTED: *out = *integer_at(work, o->in[0], row) != (int32_t)o->scalar[1]; break;
        case OP_MASK: mask_row(work, o, row, in, out, cols); break;
        case OP_ROTARY: rotate_row(o, *integer_at(work, o->in[1], row), in, out, (int)cols); break;
        default: dot_heads(in, (real *)data_of(work, o->in[1]) + row * stride_of(work, o->in[1]), out, cols, o->index);
        }
    }
}

enum { ROW_SUM_TASKS = 16 };

/* Each task has a range of the result's rows, and goes through the operand in order. */
static void row_sums_task(const void *context, int64_t task) {
    const cpu_launch *work = context;
    const op *o = launch_op(work->plan, work->launch);
    const value *result = value_of(&work->plan->program, o->out[0]);
    span own = share_of(task, ROW_SUM_TASKS, result->rows);
    real *sums = data_of(work, o->out[0]);
    const real *in = data_of(work, o->in[0]);
    fill_row(sums + own.first * result->stride, own.count * result->stride, 0);
    for (int64_t row = 0; row < matrix_of(work, o->in[0]).rows; row++) {
        int32_t index = *integer_at(work, o->in[1], row);
        if (index < own.first || index >= own.first + own.count) continue;
        for (int64_t col = 0; col < result->cols; col++)
            sums[index * result->stride + col] += in[row * result->stride + col];
    }
}

void run_row_sums(const cpu_launch *work) {
    const op *o = launch_op(work->plan, work->launch);
    pool_run(work->pool, row_sums_task, work, ROW_SUM_TASKS, value_bytes(value_of(&work->plan->program, o->out[0])));
}
