/* The right name that is nearest to a mistyped one. It stands alone, so that wick's programs can use it too. */
#pragma once

#include <stdio.h>
#include <string.h>

enum { MAX_SPELLED = 40 };

/* Starts with only the text set. */
typedef struct {
    const char *text;
    char hint[2 * MAX_SPELLED]; /* the end of a message; empty while no name is near */
    size_t distance;
} spelling;

/* Neither case nor the kind of dash counts, in any locale. */
static inline int plain_letter(char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c == '_' ? '-' : c; }

/* The fewest letters to add, drop, change or swap with their neighbour. */
static inline size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length) {
    size_t cost[MAX_SPELLED + 1][MAX_SPELLED + 1];
    for (size_t i = 0; i <= a_length; i++)
        for (size_t j = 0; j <= b_length; j++) {
            size_t least = i && j ? cost[i - 1][j - 1] + (plain_letter(a[i - 1]) != plain_letter(b[j - 1])) : i + j;
            if (i && cost[i - 1][j] < least) least = cost[i - 1][j] + 1;
            if (j && cost[i][j - 1] < least) least = cost[i][j - 1] + 1;
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1] && cost[i - 2][j - 2] < least)
                least = cost[i - 2][j - 2] + 1;
            cost[i][j] = least;
        }
    return cost[a_length][b_length];
}

/* A name is near if a third of its letters differ at most, or if one begins the other, as in "batch_size". The hint
 * shows it after the prefix. */
static inline void spelling_consider(spelling *typed, const char *prefix, const char *name) {
    size_t length = strlen(typed->text), right_length = strlen(name);
    if (length > MAX_SPELLED || right_length > MAX_SPELLED) return;
    size_t distance = edit_distance(typed->text, length, name, right_length),
           shorter = length < right_length ? length : right_length;
    if (distance > (right_length + 1) / 3 && (shorter < 3 || strncmp(typed->text, name, shorter) != 0)) return;
    if (*typed->hint && distance >= typed->distance) return;
    typed->distance = distance;
    snprintf(typed->hint, sizeof typed->hint, "; did you mean '%s%s'?", prefix, name);
}
