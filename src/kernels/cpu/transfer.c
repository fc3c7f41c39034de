/* Reads and writes callers' buffers. */
#include "kernels/cpu/variant.h"
#include "kernels/formulas/convert.h"
#include "kernels/formulas/losses.h"
#include "kernels/formulas/random.h"

/* Not every supported compiler has _Float16 or __bf16. */
static float from_bfloat16(uint16_t bits) { return (float_bits){.bits = (uint32_t)bits << 16}.number; }

static uint16_t to_bfloat16(float x) {
    uint32_t bits = (float_bits){x}.bits;
    return isnan(x) ? 0x7fff : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static float from_float16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                : ldexpf((float)(exponent ? fraction + 1024 : 2 * fraction), exponent - 25);
    return bits >> 15 ? -size : size;
}

static uint16_t to_float16(float x) {
    if (isnan(x)) return 0x7fff;
    float size = fabsf(x);
    int exponent = size < 0x1p-14f || size >= 65520 ? -14 : ilogbf(size);
    int bits = size >= 65520 ? 0x7c00 : (exponent + 14) * 1024 + (int)rintf(ldexpf(size, 10 - exponent));
    return (uint16_t)(signbit(x) ? bits | 0x8000 : bits);
}

#define READ_ALL(type, convert)                                                   \
    for (int64_t i = 0; i < count; i++) to[i] = convert(((const type *)from)[i]); \
    break;
#define READ_INTEGERS(name, type, least, most) \
    case name:                                 \
        READ_ALL(type, )
#define READ_ANY_TYPE                                                                  \
    switch (type) {                                                                    \
    case WICK_FLOAT32: READ_ALL(float, )                                               \
    case WICK_FLOAT64: READ_ALL(double, )                                              \
    case WICK_FLOAT16: READ_ALL(uint16_t, from_float16)                                \
    case WICK_BFLOAT16: READ_ALL(uint16_t, from_bfloat16) INTEGER_TYPES(READ_INTEGERS) \
    }

static void read_reals(wick_type type, const void *from, real *to, int64_t count) { READ_ANY_TYPE }
static void read_doubles(wick_type type, const void *from, double *to, int64_t count) { READ_ANY_TYPE }

#define WRITE_ALL(type, expression)                                     \
    for (int64_t i = 0; i < count; i++) ((type *)to)[i] = (expression); \
    break;
#define WRITE_INTEGERS(name, type, least, most) \
    case name:                                  \
        WRITE_ALL(type, TO_INTEGER(type, least, most, (double)from[i]))
#define WRITE_ANY_TYPE                                                                                 \
    switch (type) {                                                                                    \
    case WICK_FLOAT32: WRITE_ALL(float, (float)from[i])                                                \
    case WICK_FLOAT64: WRITE_ALL(double, (double)from[i])                                              \
    case WICK_FLOAT16: WRITE_ALL(uint16_t, to_float16((float)from[i]))                                 \
    case WICK_BFLOAT16: WRITE_ALL(uint16_t, to_bfloat16((float)from[i])) INTEGER_TYPES(WRITE_INTEGERS) \
    }

static void write_reals(wick_type type, const real *from, void *to, int64_t count) { WRITE_ANY_TYPE }
static void write_integers(wick_type type, const int32_t *from, void *to, int64_t count) { WRITE_ANY_TYPE }

static value_id transferred(const op *o) { return o->kind == OP_LOAD ? o->out[0] : o->in[0]; }
static bool follows_order(const op *o) { return o->kind == OP_LOAD || (o->kind == OP_STORE && o->variant); }

bool is_shuffled_by_row(const cpu_launch *work, const op *o) {
    return follows_order(o) && work->run->order.samples && work->run->order.shuffle &&
           work->run->bindings[o->index].sample_size == value_of(&work->plan->program, transferred(o))->cols;
}

void find_places(const cpu_launch *work, span samples, uint32_t *restrict places) {
    const sample_order order = work->run->order;
    run_clock clock = work->run->clock;
    /* With the position inside its epoch, the compiler sees that the shuffle's keys need drawing only once. */
    clock.epoch += clock.position / order.samples;
    clock.position %= order.samples;
    if (clock.position >= order.samples) __builtin_unreachable();
    for (int64_t i = 0; i < samples.count; i++) places[i] = sample_place(order, &clock, (uint32_t)(samples.first + i));
}

void prefetch_samples(const cpu_launch *work, const op *o, const uint32_t *places, int64_t count) {
    enum { MOST_BYTES = 4096 };
    const binding *buffer = &work->run->bindings[o->index];
    int64_t bytes = smaller(binding_sample_bytes(buffer), MOST_BYTES);
    for (int64_t i = 0; i < count; i++) prefetch_bytes(buffer->data + places[i] * buffer->stride, bytes);
}

/* Finds each row in the caller's buffer. */
static void find_rows(const cpu_launch *work, const op *o, int64_t cols, span rows, char **found) {
    const binding *buffer = &work->run->bindings[o->index];
    int64_t rows_per_sample = buffer->sample_size / cols, row_bytes = cols * (int64_t)wick_type_size(buffer->type);
    for (int64_t i = 0, sample = rows.first / rows_per_sample, within = rows.first % rows_per_sample; i < rows.count;
         sample++, within = 0) {
        uint32_t place = (uint32_t)sample;
        if (follows_order(o) && work->run->order.samples) find_places(work, (span){sample, 1}, &place);
        for (; within < rows_per_sample && i < rows.count; within++)
            found[i++] = buffer->data + place * buffer->stride + within * row_bytes;
    }
}

void transfer_rows(const cpu_launch *work, const op *o, span rows, const uint32_t *places) {
    const binding *buffer = &work->run->bindings[o->index];
    const value *v = value_of(&work->plan->program, transferred(o));
    wick_type type = buffer->type;
    int64_t row_bytes = value_row_bytes(v);
    char *inside = (char *)data_of(work, transferred(o)) + rows.first * row_bytes, *outside[TILE_ROWS];
    if (places && is_shuffled_by_row(work, o))
        for (int64_t i = 0; i < rows.count; i++) outside[i] = buffer->data + places[i] * buffer->stride;
    else
        find_rows(work, o, v->cols, rows, outside);
    for (int64_t i = 0; i < rows.count; i++, inside += row_bytes) {
        if (v->type != WICK_INT32) {
            if (o->kind == OP_LOAD)
                read_reals(type, outside[i], (real *)inside, v->cols);
            else
                write_reals(type, (real *)inside, outside[i], v->cols);
        } else if (o->kind == OP_LOAD) {
            double number = 0;
            read_doubles(type, outside[i], &number, 1);
            *(int32_t *)inside = label_from(number);
        } else {
            write_integers(type, (int32_t *)inside, outside[i], 1);
        }
    }
}
