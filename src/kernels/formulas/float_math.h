/* Float32 functions for the CPU that have no call and no branch, so that loops over them vectorise. Each is within a
 * few units in the last place, and keeps NaN. The polynomials are minimax fits over the ranges named. */
#pragma once

#include <math.h>
#include <stdint.h>

#define FLOAT_MATH static inline __attribute__((always_inline))

typedef union {
    float number;
    uint32_t bits;
} float_bits;

FLOAT_MATH float power_of_two(int32_t exponent) {
    return (float_bits){.bits = (uint32_t)(exponent + 127) << 23}.number;
}

/* exp(x) is 2^exponent * (1 + the result). Adding 1.5 * 2^23 rounds to a whole number, which the low bits then hold. */
FLOAT_MATH float exp_fraction(float x, int32_t *exponent) {
    float shifted = x * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
    float r = x - whole * 0.693359375f + whole * 2.12194440e-4f; /* within log(2) / 2 */
    *exponent = (int32_t)(((float_bits){shifted}.bits & 1023) ^ 512) - 512;
    return r + r * r * (0.5f + r * (0.16666543f + r * (0.0416662821f + r * (0.00836658918f + r * 0.00139464546f))));
}

/* The power comes in two factors, which overflow and underflow where the result does. */
FLOAT_MATH float float_exp(float x) {
    int32_t exponent;
    float fraction = exp_fraction(x < -104 ? -104 : x > 89 ? 89 : x, &exponent);
    return (1 + fraction) * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2);
}

/* For x <= 0. */
FLOAT_MATH float float_expm1(float x) {
    int32_t exponent;
    float fraction = exp_fraction(x < -20 ? -20 : x, &exponent), power = power_of_two(exponent);
    return power * fraction + (power - 1);
}

FLOAT_MATH float float_tanh(float x) {
    float less_one = float_expm1(-2 * fabsf(x));
    return copysignf(less_one / (less_one + 2), x);
}

/* From 1 to 4, the polynomial is the logarithm of 1 - erf. */
FLOAT_MATH float float_erf(float x) {
    float size = fabsf(x), s = x * x, t = size > 4 ? 3 : size - 1;
    float near =
        0.112836002f + s * (-0.0268544446f + s * (0.00518953534f + s * (-0.000802084128f + s * 7.88911953e-5f)));
    float far = -0.0413041217f + t * (0.00956705444f + t * (-0.00160284626f + t * 0.00013316213f));
    near = x + x * (0.128379166f + s * (-0.376126271f + s * near));
    far = 1 - float_exp(-1.84960556f + t * (-2.63896284f + t * (-0.843167139f + t * far)));
    return size < 1 ? near : copysignf(far, x);
}

/* For x from 0 to 1: log(u) is 2 atanh((u - 1) / (u + 1)), with u = 1 + x or half of that. */
FLOAT_MATH float float_log1p(float x) {
    float halved = x > 0.41421356f ? 1.0f : 0.0f, m = (x - halved) / (x + (2 + halved)), s = m * m;
    return halved * 0.693147181f + m * (2 + s * (0.666667764f + s * (0.399775371f + s * 0.298718572f)));
}

/* |x| less the nearest whole number. `sign` is -1 where that is odd. From 2^23 on, every float is whole. */
FLOAT_MATH float half_turn_fraction(float x, float *sign) {
    float size = fabsf(x), shift = size < 0x1p23f ? 0x1p23f : 0, shifted = size + shift;
    float parity = (float_bits){.bits = (float_bits){shifted}.bits << 31 | 0x3f800000}.number;
    *sign = size < 0x1p24f ? parity : 1;
    return size - (shifted - shift);
}

/* For |r| <= 1/2. */
FLOAT_MATH float sin_pi_near_zero(float r) {
    float s = r * r;
    return r * (3.14159264f + s * (-5.16770968f + s * (2.55006973f + s * (-0.598242126f + s * 0.0775603861f))));
}

FLOAT_MATH float float_sinpi(float x) {
    float sign, r = half_turn_fraction(x, &sign);
    return sin_pi_near_zero(r) * sign * copysignf(1, x);
}

FLOAT_MATH float float_cospi(float x) {
    float sign, r = half_turn_fraction(x, &sign);
    return sin_pi_near_zero(0.5f - fabsf(r)) * sign;
}
