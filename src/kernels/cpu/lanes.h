/* Ways to write a loop that every variant's compiler turns into vector code. */
#pragma once

#include "kernels/formulas/formula.h"

/* The most values that one register holds on any processor. */
enum { LANES = 16, LONG_PIECE = 4 * LANES };

/* Sums down a column go on in double after this many rows. */
enum { SHORT_SUM = 32 };

/* Comes before a loop whose rounds do not depend on each other. */
#define VECTORIZED _Pragma("omp simd")
#define UNROLLED _Pragma("GCC unroll 16")

/* Calls step(..., first, size) for pieces that cover the columns from `start` to `count`. Each size is a constant, so
 * that a FORMULA's loop over it is a few vector instructions, even where rows are short. */
#define FOR_SHORT_PIECES(start, count, step, ...)                                         \
    do {                                                                                  \
        int64_t first_ = (start), end_ = (count);                                         \
        for (; first_ + LANES <= end_; first_ += LANES) step(__VA_ARGS__, first_, LANES); \
        if (end_ & 8) step(__VA_ARGS__, first_, 8), first_ += 8;                          \
        if (end_ & 4) step(__VA_ARGS__, first_, 4), first_ += 4;                          \
        for (; first_ < end_; first_++) step(__VA_ARGS__, first_, 1);                     \
    } while (0)

/* The same from column 0, with pieces of up to LONG_PIECE. */
#define FOR_PIECES(count, step, ...)                                                                    \
    do {                                                                                                \
        int64_t done_ = 0, count_ = (count);                                                            \
        for (; done_ + LONG_PIECE <= count_; done_ += LONG_PIECE) step(__VA_ARGS__, done_, LONG_PIECE); \
        FOR_SHORT_PIECES(done_, count_, step, __VA_ARGS__);                                             \
    } while (0)

/* Adds `term`, an expression of `col`, over `count` columns to the double `total`. */
#define ADD_UP(total, col, count, term)                                    \
    do {                                                                   \
        int64_t first_ = 0, count_ = (count);                              \
        if (count_ >= 8) {                                                 \
            double lanes_[8] = {0};                                        \
            for (; first_ + 8 <= count_; first_ += 8) {                    \
                VECTORIZED for (int lane_ = 0; lane_ < 8; lane_++) {       \
                    int64_t col = first_ + lane_;                          \
                    lanes_[lane_] += (term);                               \
                }                                                          \
            }                                                              \
            (total) += sum_of_eight(lanes_);                               \
        }                                                                  \
        for (int64_t col = first_; col < count_; col++) (total) += (term); \
    } while (0)

FORMULA double sum_of_eight(const double *x) {
    return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}
