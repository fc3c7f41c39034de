/* Timing a call that can be repeated. */
#pragma once

#include "program.h"

typedef void (*repeated)(const void *subject, int64_t times);

/* The median of seven samples of 50 ms, or of as many as `limit` seconds allow. */
double median_microseconds(repeated run, const void *subject, double limit);
json_t *rounded(double number, double scale);
