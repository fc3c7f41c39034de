/* Attention, a square of keys by queries at a time. Keys are its rows, so that loops run along the queries. */
#include "kernels/formulas/attention.h"

#include "kernels/cpu/blocks.h"
#include "kernels/cpu/draws.h"
#include "kernels/cpu/multiply.h"

enum { SIDE = 32 };

typedef real square[SIDE][SIDE];

typedef struct {
    const cpu_launch *work;
    const op *op;
    const attention_form *form;
    int sample, head, length;
    span queries, keys;
} attention_tile;

static matrix query_side(const attention_tile *t, value_id x, int size) {
    int64_t stride = stride_of(t->work, x), row = (int64_t)t->sample * t->form->queries + t->queries.first;
    return (matrix){(real *)data_of(t->work, x) + row * stride + (int64_t)t->head * size, t->queries.count, size,
                    stride};
}

static matrix key_side(const attention_tile *t, value_id x, bool values) {
    const attention_form *f = t->form;
    int64_t stride = stride_of(t->work, x), row = (int64_t)t->sample * f->keys + t->keys.first,
            head = t->head / (f->heads / f->key_heads) + values * f->key_heads;
    return (matrix){(real *)data_of(t->work, x) + row * stride + f->key_column + head * f->size, t->keys.count, f->size,
                    stride};
}

static real *at(matrix m, int64_t row) { return m.data + row * m.stride; }

/* Missing queries become zeros. */
static void transpose(matrix from, real (*to)[SIDE], real scale) {
    if (from.rows < SIDE) clear_block((matrix){to[0], from.cols, SIDE, SIDE});
    transpose_block(from, (matrix){to[0], from.cols, from.rows, SIDE});
    for (int64_t i = 0; scale != 1 && i < from.cols; i++)
        for (int q = 0; q < SIDE; q++) to[i][q] *= scale;
}

static void multiply_sides(const attention_tile *t, matrix keys, real (*queries)[SIDE], square result) {
    multiply(t->work, keys, (matrix){queries[0], keys.cols, SIDE, SIDE}, (matrix){result[0], keys.rows, SIDE, SIDE},
             PRODUCT_SETS, NULL);
}

/* Adds the square times the other side's rows, to the queries' rows or to the keys'. */
static void add_weighted(const attention_tile *t, square weights, matrix other, matrix sums, bool to_queries) {
    multiply(t->work, (matrix){weights[0], t->keys.count, t->queries.count, SIDE}, other, sums,
             PRODUCT_ADDS | (to_queries ? PRODUCT_OF_TRANSPOSE : 0), NULL);
}

static void score(const attention_tile *t, real (*queries)[SIDE], square scores) {
    multiply_sides(t, key_side(t, t->op->in[ATTENTION_KEYS], false), queries, scores);
    int visible[SIDE];
    for (int q = 0; q < SIDE; q++)
        visible[q] = visible_keys(t->form, t->length, (int)t->queries.first + q) - (int)t->keys.first;
    for (int k = (int)larger(0, visible[0]); k < t->keys.count; k++) {
        VECTORIZED for (int q = 0; q < SIDE; q++) scores[k][q] = k < visible[q] ? scores[k][q] : -INFINITY;
    }
}

static void keep_all(square factors) {
    for (int k = 0; k < SIDE; k++)
        for (int q = 0; q < SIDE; q++) factors[k][q] = 1;
}

/* The draws of a square of 16 go in the order that puts those for eight neighbouring queries side by side. */
static void draw_factors(const attention_tile *t, square factors) {
    _Static_assert(DRAWS == 32, "one table is for one square");
    real rate = R(t->op->scalar[0]), scale = R(t->op->scalar[1]);
    for (int k = 0; rate > 0 && k < t->keys.count; k += 16)
        for (int q = 0; q < t->queries.count; q += 16) {
            uint32_t elements[DRAWS], first = square_element(t->form, t->sample * t->form->heads + t->head,
                                                             (int)t->queries.first + q, (int)t->keys.first + k);
            for (int i = 0; i < DRAWS; i++) elements[i] = first + i % 8 * 4 + i / 8;
            draw_table drawn = draw_many(&t->work->run->clock, op_draws(t->op), elements);
            for (int draw = 0; draw < 4; draw++) {
                UNROLLED for (int place = 0; place < 8; place++) {
                    real *own = &factors[k + square_key(draw, place)][q + square_query(draw, place)];
                    VECTORIZED for (int i = 0; i < 8; i++) own[i] =
                        dropped_by_word(R(1), drawn.words[place / 2][8 * draw + i], place % 2, rate, scale);
                }
            }
        }
}

/* Moves on to the next keys that some query sees. */
static bool next_keys(attention_tile *t) {
    int64_t first = t->keys.first + t->keys.count;
    t->keys = (span){
        first, smaller(SIDE, visible_keys(t->form, t->length, (int)(t->queries.first + t->queries.count - 1)) - first)};
    return t->keys.count > 0;
}

/* Turns scores into terms below the highest peak so far. `fading` is for what was added up under the peaks before. */
static void take_terms(int64_t keys, square scores, square factors, real *restrict peaks, real *restrict totals,
                       real *restrict fading) {
    real highest[SIDE], sums[SIDE] = {0};
    VECTORIZED for (int q = 0; q < SIDE; q++) highest[q] = peaks[q];
    for (int64_t k = 0; k < keys; k++) {
        VECTORIZED for (int q = 0; q < SIDE; q++) highest[q] = scores[k][q] > highest[q] ? scores[k][q] : highest[q];
    }
    VECTORIZED for (int q = 0; q < SIDE; q++) {
        real before = peaks[q];
        peaks[q] = highest[q];
        highest[q] = highest[q] == -INFINITY ? 0 : highest[q];
        fading[q] = QUICK(exp, before - highest[q]);
    }
    for (int64_t k = 0; k < keys; k++) {
        VECTORIZED for (int q = 0; q < SIDE; q++) {
            real term = QUICK(exp, scores[k][q] - highest[q]);
            sums[q] += term;
            scores[k][q] = term * factors[k][q];
        }
    }
    VECTORIZED for (int q = 0; q < SIDE; q++) totals[q] = totals[q] * fading[q] + sums[q];
}

FORMULA void scale_columns(matrix m, const real *factors, int64_t first, int count) {
    for (int64_t row = 0; row < m.rows; row++) {
        real *own = at(m, row) + first, factor = factors[row];
        VECTORIZED for (int i = 0; i < count; i++) own[i] *= factor;
    }
}

static void scale_rows(matrix m, const real *factors) { FOR_PIECES(m.cols, scale_columns, m, factors); }

static void attend(attention_tile t, bool valid) {
    int size = t.form->size;
    _Alignas(64) real queries[MAX_HEAD_SIZE][SIDE], peaks[SIDE], totals[SIDE] = {0}, scales[SIDE];
    _Alignas(64) square scores, factors;
    matrix out = query_side(&t, t.op->out[0], size), logarithms = query_side(&t, t.op->out[1], 1);
    transpose(query_side(&t, t.op->in[ATTENTION_QUERIES], size), queries, 1 / sqrt(R(size)));
    clear_block(out);
    keep_all(factors);
    for (int q = 0; q < SIDE; q++) peaks[q] = -INFINITY;
    while (next_keys(&t)) {
        score(&t, queries, scores);
        draw_factors(&t, factors);
        take_terms(t.keys.count, scores, factors, peaks, totals, scales);
        if (t.keys.first) scale_rows(out, scales);
        add_weighted(&t, scores, key_side(&t, t.op->in[ATTENTION_KEYS], true), out, true);
    }
    for (int q = 0; q < t.queries.count; q++) {
        real total = valid ? totals[q] : R(NAN);
        scales[q] = total != 0 ? 1 / total : 1;
        *at(logarithms, q) = total != 0 ? peaks[q] + log(total) : R(INFINITY);
    }
    scale_rows(out, scales);
}

static void go_back(attention_tile t, value_id key_gradients) {
    const op *o = t.op;
    int size = t.form->size;
    _Alignas(64) real queries[MAX_HEAD_SIZE][SIDE], gradients[MAX_HEAD_SIZE][SIDE], totals[1][SIDE], dots[1][SIDE];
    _Alignas(64) square weights, slopes, factors;
    real scale = 1 / sqrt(R(size));
    matrix own = query_side(&t, o->in[ATTENTION_QUERIES], size),
           gradient = query_side(&t, o->in[ATTENTION_GRADIENT], size), out = query_side(&t, o->out[0], size);
    transpose(own, queries, scale);
    transpose(gradient, gradients, 1);
    transpose(query_side(&t, o->in[ATTENTION_TOTALS], 1), totals, 1);
    transpose(query_side(&t, o->in[ATTENTION_DOTS], 1), dots, 1);
    clear_block(out);
    keep_all(factors);
    while (next_keys(&t)) {
        score(&t, queries, weights);
        multiply_sides(&t, key_side(&t, o->in[ATTENTION_KEYS], true), gradients, slopes);
        draw_factors(&t, factors);
        for (int k = 0; k < t.keys.count; k++) {
            VECTORIZED for (int q = 0; q < SIDE; q++) {
                real probability = QUICK(exp, weights[k][q] - totals[0][q]);
                slopes[k][q] = scale * score_slope(probability, slopes[k][q], factors[k][q], dots[0][q]);
                weights[k][q] = probability * factors[k][q];
            }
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
    attention_tile whole = t;
    whole.keys.count = f->keys;
    for (int values = 0; o->kind == OP_ATTENTION_SLOPE && values < 2; values++)
        clear_block(key_side(&whole, key_gradients, values));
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
