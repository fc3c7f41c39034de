#include "timing.h"

#include <math.h>
#include <stdlib.h>

enum { SAMPLES = 7, WARM_ROUNDS = 3 };
#define SECONDS_PER_SAMPLE 0.05

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

json_t *rounded(double number, double scale) { return json_measure(round(number * scale) / scale); }

/* The first rounds only settle the repeats in a sample, unless there is no time for more. */
double median_microseconds(repeated run, const void *subject, double limit) {
    double times[SAMPLES], deadline = seconds() + limit;
    int64_t repeats = 1;
    int count = -WARM_ROUNDS;
    do {
        double start = seconds();
        run(subject, repeats);
        double each = times[count < 0 ? 0 : count] = (seconds() - start) / (double)repeats;
        if (count < 0) repeats = (int64_t)fmax(1, SECONDS_PER_SAMPLE / each);
    } while (++count < SAMPLES && seconds() < deadline);
    if (count < 1) count = 1;
    qsort(times, (size_t)count, sizeof *times, by_size);
    return 1e6 * times[count / 2];
}
