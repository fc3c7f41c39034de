/* What wick's own programs share: ending on a failure, options, and the time. */
#pragma once

#include <jansson.h>
#include <wick/wick.h>

enum { EXIT_USAGE = 2 };

/* Prints "PROGRAM: message" on standard error and exits. */
_Noreturn void quit(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Quits with wick's message unless the status is WICK_OK. */
void must(wick_status status);
void *allocate(int64_t count, size_t size);

double seconds(void);

/* Exactly one of the pointers is set. A table ends with an option that has no name. */
typedef struct {
    const char *name; /* without the dashes */
    bool *flag;
    const char **text;
    int64_t *count; /* from 1 */
    uint64_t *number;
    wick_precision *precision;
    double *real; /* finite, from 0 */
} option;

/* Takes the options out of argv, wherever they stand, and returns how many words are left. */
int parse_options(int argc, char **argv, const option *options);

/* Prints an object on one line, and frees it. */
void print_json(json_t *object);
/* JSON has no NaN or Inf; they become null. */
json_t *json_measure(double number);
