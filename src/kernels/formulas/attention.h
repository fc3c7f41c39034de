/* Attention's masks, and rotary positions. */
#pragma once

#include "core/attention.h"
#include "kernels/formulas/random.h"

/* How many of a sample's `length` keys a query sees. */
PLAIN_FORMULA int visible_keys(const attention_form *form, int length, int query) {
    return form->is_causal && query < length ? query + 1 : length;
}

/* The other way round: the queries from this one on see a key. */
PLAIN_FORMULA int first_viewer(const attention_form *form, int length, int key) {
    return key >= length ? INT32_MAX : form->is_causal ? key : 0;
}

/* Dropout draws 32 times for a square of 16 queries by 16 keys, in the pattern in which tensor cores hold it. Draw
 * 4 * q + k decides about the queries q and q + 8, and the keys 2k, 2k + 1, 2k + 8 and 2k + 9. `head` counts over all
 * samples. */
PLAIN_FORMULA uint32_t square_element(const attention_form *form, uint32_t head, int query, int key) {
    uint32_t down = ((uint32_t)form->queries + 15) / 16, across = ((uint32_t)form->keys + 15) / 16;
    return ((head * down + (uint32_t)query / 16) * across + (uint32_t)key / 16) * 32;
}

PLAIN_FORMULA int square_query(int draw, int place) { return draw / 4 + place / 2 % 2 * 8; }
PLAIN_FORMULA int square_key(int draw, int place) { return draw % 4 * 2 + place % 2 + place / 4 * 8; }

/* The gradient of a score, before its scaling. `kept` is dropout's factor. */
FORMULA real score_slope(real probability, real gradient, real kept, real dot) {
    return probability * (gradient * kept - dot);
}

/* A value in the first half of a head turns together with the one half a head further on. */
PLAIN_FORMULA int rotary_partner(int col, int size) { return col % size < size / 2 ? col + size / 2 : col - size / 2; }

FORMULA real rotated(real x, real partner, int col, int size, real position, real log_base) {
    int within = col % size, half = size / 2;
    real turns = position * exp(-log_base * R(within % half) / R(half)) * R(0.31830988618379067154);
    return x * COS_PI(turns) + (within < half ? -partner : partner) * SIN_PI(turns);
}
