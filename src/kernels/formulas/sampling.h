/* Drawing a class from scores: the largest wins after Gumbel noise has been added, so no sum is needed. */
#pragma once

#include "kernels/formulas/random.h"

#include <string.h>

FORMULA real noisy_score(real score, real inverse_temperature, const run_clock *clock, uint32_t col) {
    real uniform = unit_draw(draw_bits(clock->seed, col, STREAM_SAMPLING, clock->draws).word[0], R(0));
    return score * inverse_temperature - log(-log(uniform));
}

/* Whole numbers in the order of the scores, so that the kth largest can be found a bit at a time. */
PLAIN_FORMULA uint32_t score_rank(float score) {
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

/* Ends with no bit left, and with the top scores at a rank of `least` or more. */
typedef struct {
    uint32_t least, bit;
} rank_search;

PLAIN_FORMULA rank_search rank_search_for(int top, int cols) {
    rank_search search = {0, top < cols ? 1u << 31 : 0};
    return search;
}

/* `above` counts the ranks from least | bit on. */
PLAIN_FORMULA void narrow_search(rank_search *search, int top, int above) {
    if (above >= top) search->least |= search->bit;
    search->bit = above == top ? 0 : search->bit / 2;
}
