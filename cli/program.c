#include "program.h"

#include "../src/core/spelling.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void quit(int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fflush(stdout);
    fprintf(stderr, "%s: ", program_invocation_short_name);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(code);
}

void must(wick_status status) {
    if (status) quit(EXIT_FAILURE, "%s", wick_error());
}

void *allocate(int64_t count, size_t size) {
    void *memory = calloc((size_t)count, size);
    if (!memory) quit(EXIT_FAILURE, "out of memory");
    return memory;
}

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static uint64_t parse_number(const option *o, const char *text, uint64_t least, uint64_t most) {
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, 10);
    if (*text < '0' || *text > '9' || *end || errno || number < least || number > most)
        quit(EXIT_USAGE, "--%s takes a whole number from %d, not '%s'", o->name, (int)least, text);
    return number;
}

static double parse_real(const option *o, const char *text) {
    char *end;
    double number = strtod(text, &end);
    if (end == text || *end || !isfinite(number) || number < 0)
        quit(EXIT_USAGE, "--%s takes a number from 0, not '%s'", o->name, text);
    return number;
}

static wick_precision parse_precision(const char *text) {
    char known[64] = "";
    for (wick_precision p = 0; wick_precision_name(p); p++) {
        if (!strcmp(text, wick_precision_name(p))) return p;
        snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s", p ? ", " : "", wick_precision_name(p));
    }
    quit(EXIT_USAGE, "the precision '%s' is none of %s", text, known);
}

static void set_option(const option *o, const char *text) {
    if (o->text) *o->text = text;
    if (o->count) *o->count = (int64_t)parse_number(o, text, 1, INT64_MAX);
    if (o->number) *o->number = parse_number(o, text, 0, UINT64_MAX);
    if (o->real) *o->real = parse_real(o, text);
    if (o->precision) *o->precision = parse_precision(text);
}

static _Noreturn void refuse_option(const char *word, const option *options) {
    char name[MAX_SPELLED + 2];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
    spelling typed = {name};
    for (const option *o = options; o->name; o++) spelling_consider(&typed, "--", o->name);
    quit(EXIT_USAGE, "there is no option --%s here%s", name, *typed.hint ? typed.hint : "; see --help");
}

int parse_options(int argc, char **argv, const option *options) {
    int kept = 0;
    for (int i = 0; i < argc; i++) {
        if (strncmp(argv[i], "--", 2) != 0) {
            argv[kept++] = argv[i];
            continue;
        }
        const char *name = argv[i] + 2, *end = strchrnul(name, '=');
        const option *o = options;
        while (o->name && (strlen(o->name) != (size_t)(end - name) || strncmp(o->name, name, strlen(o->name)) != 0))
            o++;
        if (!o->name) refuse_option(name, options);
        if (o->flag && *end) quit(EXIT_USAGE, "--%s takes no value", o->name);
        if (!o->flag && !*end && i + 1 == argc) quit(EXIT_USAGE, "--%s needs a value", o->name);
        if (o->flag)
            *o->flag = true;
        else
            set_option(o, *end ? end + 1 : argv[++i]);
    }
    return kept;
}

void print_json(json_t *object) {
    if (json_dumpf(object, stdout, JSON_REAL_PRECISION(9)) || putchar('\n') == EOF || fflush(stdout))
        quit(EXIT_FAILURE, "cannot write to standard output");
    json_decref(object);
}

json_t *json_measure(double number) { return isfinite(number) ? json_real(number) : json_null(); }
