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

void transfer_rows(const cpu_launch *work, const op *o, span rows) {
    const program *p = &work->plan->program;
    const binding *buffer = &work->run->bindings[o->index];
    value_id id = o->kind == OP_LOAD ? o->out[0] : o->in[0];
    const value *v = value_of(p, id);
    int64_t rows_per_sample = buffer->sample_size / v->cols,
            row_bytes = v->cols * (int64_t)wick_type_size(buffer->type);
    char *inside = (char *)value_address(p, work->run, id) + rows.first * value_row_bytes(v), *sample = buffer->data;
    for (int64_t row = rows.first; row < rows.first + rows.count; row++, inside += value_row_bytes(v)) {
        if (row == rows.first || row % rows_per_sample == 0) {
            uint32_t index = (uint32_t)(row / rows_per_sample);
            if (o->kind == OP_LOAD || o->variant) index = sample_place(work->run->order, &work->run->clock, index);
            sample = buffer->data + index * buffer->stride;
        }
        char *outside = sample + row % rows_per_sample * row_bytes;
        if (v->type != WICK_INT32) {
            if (o->kind == OP_LOAD)
                read_reals(buffer->type, outside, (real *)inside, v->cols);
            else
                write_reals(buffer->type, (real *)inside, outside, v->cols);
        } else if (o->kind == OP_LOAD) {
            double number = 0;
            read_doubles(buffer->type, outside, &number, 1);
            *(int32_t *)inside = label_from(number);
        } else {
            write_integers(buffer->type, (int32_t *)inside, outside, 1);
        }
    }
}
