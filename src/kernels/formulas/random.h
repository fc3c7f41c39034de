/* Random numbers from Philox4x32-10. A draw depends on (seed, element, stream, step) alone, so neither tiling, threads
 * nor the device change it. */
#pragma once

#include "core/controls.h"
#include "core/functions.h"
#include "kernels/formulas/formula.h"

#ifdef __cplusplus
#include <nv/target>

#include <curand_philox4x32_x.h>
#endif

typedef struct {
    uint32_t word[4];
} random_bits;

enum { STREAM_SHUFFLE = -1, STREAM_SAMPLING = INT32_MAX };

PLAIN_FORMULA random_bits draw_bits(uint64_t seed, uint32_t element, int32_t stream, uint64_t step) {
    random_bits bits = {{element, (uint32_t)stream, (uint32_t)step, (uint32_t)(step >> 32)}};
    uint32_t *w = bits.word, key0 = (uint32_t)seed, key1 = (uint32_t)(seed >> 32);
#ifdef __cplusplus
    uint4 drawn = curand_Philox4x32_10({w[0], w[1], w[2], w[3]}, {key0, key1});
    return {{drawn.x, drawn.y, drawn.z, drawn.w}};
#else
    for (int round = 0; round < 10; round++, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
        uint64_t low = (uint64_t)0xD2511F53u * w[0], high = (uint64_t)0xCD9E8D57u * w[2];
        bits = (random_bits){
            {(uint32_t)(high >> 32) ^ w[1] ^ key0, (uint32_t)high, (uint32_t)(low >> 32) ^ w[3] ^ key1, (uint32_t)low}};
    }
    return bits;
#endif
}

PLAIN_FORMULA random_bits draw_from(const run_clock *clock, draw_origin origin, uint32_t element) {
    return draw_bits(clock->seed, origin.first + element, origin.stream, clock->draws);
}

/* Lies in (0, 1), and is the same in float32 and float64. `zero` only gives the type. */
FORMULA real unit_draw(uint32_t word, real zero) { return zero + (R(word >> 9) + R(0.5)) * R(1.0 / (1 << 23)); }

/* Fills four values. */
FORMULA void draw_values(distribution kind, random_bits bits, real offset, real scale, real *values) {
    for (int i = 0; i < 4; i++) values[i] = unit_draw(bits.word[i], R(0));
    if (kind == RANDOM_NORMAL)
        for (int i = 0; i < 4; i += 2) { /* Box-Muller */
            real radius = sqrt(R(-2) * log(values[i])), angle = R(6.28318530717958647693) * values[i + 1];
            values[i] = radius * cos(angle);
            values[i + 1] = radius * sin(angle);
        }
    for (int i = 0; i < 4; i++) values[i] = offset + scale * values[i];
}

PLAIN_FORMULA uint32_t least_survivor(float rate) { return (uint32_t)(rate * 65536.0f + 0.5f); }

/* One draw decides about eight neighbours in a row, with 16 bits each. */
PLAIN_FORMULA bool survives(random_bits bits, int place, float rate) {
    return (bits.word[place / 2] >> (place % 2 * 16) & 0xffff) >= least_survivor(rate);
}

FORMULA real dropout_value(real x, random_bits bits, int place, real rate, real scale) {
    return x * (survives(bits, place, (float)rate) ? scale : R(0));
}

/* A shuffle that needs no table: a keyed Feistel permutation of the next power of two, repeated until it lands
 * inside the data set. */
PLAIN_FORMULA uint32_t shuffled_index(uint32_t index, uint32_t count, random_bits keys) {
    int bits = 32 - LEADING_ZEROS((count - 1) | 63);
    int low_bits = bits / 2;
    uint32_t low_mask = (1u << low_bits) - 1, high_mask = (1u << (bits - low_bits)) - 1;
    do {
        uint32_t low = index & low_mask, high = index >> low_bits;
        for (int round = 0; round < 4; round++) {
            uint32_t mixed = (low + keys.word[round]) * 0x9E3779B1u;
            high = (high + ((mixed ^ mixed >> 15) * 0x85EBCA77u >> 16)) & high_mask;
            mixed = (high - keys.word[round]) * 0xC2B2AE3Du;
            low = (low + ((mixed ^ mixed >> 15) * 0x27D4EB2Fu >> 16)) & low_mask;
        }
        index = high << low_bits | low;
    } while (index >= count);
    return index;
}

/* Where in the bound arrays the batch's sample `index` is. A batch never crosses the end of an epoch. */
PLAIN_FORMULA uint32_t sample_place(sample_order order, const run_clock *clock, uint32_t index) {
    if (!order.samples) return index;
    uint64_t later = clock->position < order.samples ? 0 : clock->position / order.samples,
             epoch = clock->epoch + later;
    index += (uint32_t)(clock->position - later * order.samples);
    if (!order.shuffle) return index;
    return shuffled_index(index, order.samples, draw_bits(clock->seed, 0, STREAM_SHUFFLE, epoch));
}

/* How OP_SHIFT moves one image: the result's (y, x) is the source's (y + down, x + right), mirrored if it `flips`. */
typedef struct {
    int32_t down, right, flips;
} image_shift;

PLAIN_FORMULA image_shift draw_shift(random_bits bits, int32_t most_down, int32_t most_right, bool may_flip) {
    image_shift shift = {(int32_t)((uint64_t)bits.word[0] * (2 * most_down + 1) >> 32) - most_down,
                         (int32_t)((uint64_t)bits.word[1] * (2 * most_right + 1) >> 32) - most_right,
                         may_flip && bits.word[2] >> 31};
    return shift;
}

/* The source's pixel for the result's (y, x), or for the gradient the other way round; -1 outside the image. */
PLAIN_FORMULA int shifted_pixel(image_shift shift, bool backwards, int height, int width, int y, int x) {
    if (backwards && shift.flips) x = width - 1 - x;
    y += backwards ? -shift.down : shift.down;
    x += backwards ? -shift.right : shift.right;
    if (y < 0 || y >= height || x < 0 || x >= width) return -1;
    return y * width + (shift.flips && !backwards ? width - 1 - x : x);
}
