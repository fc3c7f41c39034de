/* Random draws in bulk, laid out for vector code. */
#pragma once

#include "kernels/formulas/random.h"

enum { DRAWS = 32 };

typedef struct {
    uint32_t words[4][DRAWS];
} draw_table;

static inline draw_table draw_many(const run_clock *clock, draw_origin origin, const uint32_t *elements) {
    draw_table table;
    for (int i = 0; i < DRAWS; i++) {
        random_bits bits = draw_from(clock, origin, elements[i]);
        for (int word = 0; word < 4; word++) table.words[word][i] = bits.word[word];
    }
    return table;
}

/* Dropout at the place 2 * w + half of a draw, given only its word w. */
FORMULA real dropped_by_word(real x, uint32_t word, int half, real rate, real scale) {
    return dropout_value(x, (random_bits){{word}}, half, rate, scale);
}
