/* Attention, a square of keys by queries at a time. Keys are its rows, so that loops run along the queries. */
#include "kernels/formulas/attention.h"

#include "kernels/cpu/variant.h"

#include <string.h>

enum { SIDE = 32 };

typedef real square[SIDE][SIDE];

/* Some positions of one head. */
typedef struct {
    real *data;
    int32_t stride;
} head_rows;

typedef struct {
    const cpu_launch *work;
    const op *op;
    const attention_form *form;
    int sample, head, length;
    span queries, keys;
} attention_tile;

static head_rows query_side(const attention_tile *t, value_id x, int size) {
    int64_t stride = stride_of(t->work, x), row = (int64_t)t->sample * t->form->queries + t->queries.first;
    return (head_rows){(real *)data_of(t->work, x) + row * stride + (int64_t)t->head * size, (int32_t)stride};
}

static head_rows key_side(const attention_tile *t, value_id x, bool values) {
    const attention_form *f = t->form;
    int64_t stride = stride_of(t->work, x), row = (int64_t)t->sample * f->keys + t->keys.first,
            head = t->head / (f->heads / f->key_heads) + values * f->key_heads;
    return (head_rows){(real *)data_of(t->work, x) + row * stride + f->key_column + head * f->size, (int32_t)stride};
}

static real *at(head_rows rows, int64_t row) { return rows.data + row * rows.stride; }

static void clear_rows(head_rows rows, int64_t count, int size) {
    for (int64_t row = 0; row < count; row++) memset(at(rows, row), 0, (size_t)size * sizeof(real));
}

/* Missing queries become zeros. */
static void transpose(const attention_tile *t, head_rows from, real (*to)[SIDE], real scale) {
    for (int i = 0; i < t->form->size; i++)
        for (int q = 0; q < SIDE; q++) to[i][q] = q < t->queries.count ? at(from, q)[i] * scale : 0;
}

static void multiply_sides(const attention_tile *t, head_rows keys, real (*queries)[SIDE], square result) {
    multiply(t->work, (gemm_shape){(int32_t)t->keys.count, SIDE, t->form->size, keys.stride, SIDE, SIDE}, keys.data,
             queries[0], result[0]);
}

/* Adds the square times the other side's rows, to the queries' rows or to the keys'. */
static void add_weighted(const attention_tile *t, square weights, head_rows other, head_rows sums, bool to_queries) {
    int32_t queries = (int32_t)t->queries.count, keys = (int32_t)t->keys.count;
    multiply(t->work,
             (gemm_shape){to_queries ? queries : keys, t->form->size, to_queries ? keys : queries, SIDE, other.stride,
                          sums.stride, to_queries, .adds = true},
             weights[0], other.data, sums.data);
}

static void score(const attention_tile *t, real (*queries)[SIDE], square scores) {
    multiply_sides(t, key_side(t, t->op->in[ATTENTION_KEYS], false), queries, scores);
    for (int q = 0; q < SIDE; q++)
        for (int64_t k = larger(0, visible_keys(t->form, t->length, (int)t->queries.first + q) - t->keys.first);
             k < t->keys.count; k++)
            scores[k][q] = -INFINITY;
}

static void draw_factors(const attention_tile *t, square factors) {
    const run_clock *clock = &t->work->run->clock;
    for (int k = 0; k < SIDE; k++)
        for (int q = 0; q < SIDE; q++) factors[k][q] = 1;
    for (int k = 0; t->op->scalar[0] > 0 && k < t->keys.count; k += 16)
        for (int q = 0; q < t->queries.count; q += 16)
            for (int draw = 0; draw < 32; draw++) {
                uint32_t element = square_element(t->form, t->sample * t->form->heads + t->head,
                                                  (int)t->queries.first + q, (int)t->keys.first + k);
                random_bits bits = draw_from(clock, op_draws(t->op), element + draw);
                for (int place = 0; place < 8; place++)
                    factors[k + square_key(draw, place)][q + square_query(draw, place)] =
                        dropout_value(R(1), bits, place, R(t->op->scalar[0]), R(t->op->scalar[1]));
            }
}

/* Moves on to the next keys that some query sees. */
static bool next_keys(attention_tile *t) {
    int64_t first = t->keys.first + t->keys.count;
    t->keys = (span){
        first, smaller(SIDE, visible_keys(t->form, t->length, (int)(t->queries.first + t->queries.count - 1)) - first)};
    return t->keys.count > 0;
}

static void attend(attention_tile t, bool valid) {
    int size = t.form->size;
    real queries[MAX_HEAD_SIZE][SIDE], peaks[SIDE], totals[SIDE] = {0};
    square scores, factors;
    head_rows out = query_side(&t, t.op->out[0], size);
    transpose(&t, query_side(&t, t.op->in[ATTENTION_QUERIES], size), queries, 1 / sqrt(R(size)));
    clear_rows(out, t.queries.count, size);
    for (int q = 0; q < SIDE; q++) peaks[q] = -INFINITY;
    while (next_keys(&t)) {
        score(&t, queries, scores);
        draw_factors(&t, factors);
        for (int q = 0; q < t.queries.count; q++) {
            real before = peaks[q];
            for (int k = 0; k < t.keys.count; k++) peaks[q] = scores[k][q] > peaks[q] ? scores[k][q] : peaks[q];
            real peak = peaks[q] == -INFINITY ? 0 : peaks[q], fading = QUICK(exp, before - peak), total = 0;
            for (int i = 0; i < size; i++) at(out, q)[i] *= fading;
            for (int k = 0; k < t.keys.count; k++) {
                real term = QUICK(exp, scores[k][q] - peak);
                total += term;
                scores[k][q] = term * factors[k][q];
            }
            totals[q] = totals[q] * fading + total;
        }
        add_weighted(&t, scores, key_side(&t, t.op->in[ATTENTION_KEYS], true), out, true);
    }
    for (int q = 0; q < t.queries.count; q++) {
        real total = valid ? totals[q] : R(NAN);
        for (int i = 0; i < size && total != 0; i++) at(out, q)[i] /= total;
        *at(query_side(&t, t.op->out[1], 1), q) = total != 0 ? peaks[q] + log(total) : R(INFINITY);
    }
}

static void go_back(attention_tile t, value_id key_gradients) {
    const op *o = t.op;
    int size = t.form->size;
    real queries[MAX_HEAD_SIZE][SIDE], gradients[MAX_HEAD_SIZE][SIDE], scale = 1 / sqrt(R(size));
    square weights, slopes, factors;
    head_rows own = query_side(&t, o->in[ATTENTION_QUERIES], size),
              gradient = query_side(&t, o->in[ATTENTION_GRADIENT], size), out = query_side(&t, o->out[0], size);
    head_rows totals = query_side(&t, o->in[ATTENTION_TOTALS], 1), dots = query_side(&t, o->in[ATTENTION_DOTS], 1);
    transpose(&t, own, queries, scale);
    transpose(&t, gradient, gradients, 1);
    clear_rows(out, t.queries.count, size);
    while (next_keys(&t)) {
        score(&t, queries, weights);
        multiply_sides(&t, key_side(&t, o->in[ATTENTION_KEYS], true), gradients, slopes);
        draw_factors(&t, factors);
        for (int k = 0; k < t.keys.count; k++)
            for (int q = 0; q < t.queries.count; q++) {
                real probability = QUICK(exp, weights[k][q] - *at(totals, q));
                slopes[k][q] = scale * score_slope(probability, slopes[k][q], factors[k][q], *at(dots, q));
                weights[k][q] = probability * factors[k][q];
            }
        add_weighted(&t, slopes, key_side(&t, o->in[ATTENTION_KEYS], false), out, true);
        add_weighted(&t, slopes, own, key_side(&t, key_gradients, false), false);
        add_weighted(&t, weights, gradient, key_side(&t, key_gradients, true), false);
    }
}

/* One sample's heads that share their keys. */
static void attention_task(const void *context, int64_t task) {
    const cpu_launch *work = context;
    const op *o = launch_op(work->plan, work->launch);
    const attention_form *f = &o->attention;
    int group = f->heads / f->key_heads;
    attention_tile t = {work, o, f, (int)(task / f->key_heads), (int)(task % f->key_heads) * group, f->keys};
    if (o->in[ATTENTION_LENGTHS]) t.length = *integer_at(work, o->in[ATTENTION_LENGTHS], t.sample);
    bool valid = t.length >= 0 && t.length <= f->keys;
    if (!valid) report_label(work, o->index, t.length);
    if (!valid) t.length = f->keys;
    value_id key_gradients = o->out[o->out[1] != 0];
    for (int values = 0; o->kind == OP_ATTENTION_SLOPE && values < 2; values++)
        clear_rows(key_side(&t, key_gradients, values), f->keys, f->size);
    for (int end = t.head + group; t.head < end; t.head++)
        for (int64_t i = 0; i * SIDE < f->queries; i++) {
            t.queries = span_of(i, SIDE, f->queries);
            if (o->kind == OP_ATTENTION)
                attend(t, valid);
            else
                go_back(t, key_gradients);
        }
}

void run_attention(const cpu_launch *work) {
    const attention_form *f = &launch_op(work->plan, work->launch)->attention;
    pool_run(work->pool, attention_task, work, (int64_t)f->samples * f->key_heads,
             (int64_t)f->samples * f->queries * f->heads * f->keys * (2 * f->size + 32));
}
