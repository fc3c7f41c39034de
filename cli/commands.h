/* The commands of `wick`. A failure ends the program with its message. */
#pragma once

#include "program.h"

/* The command line, parsed. */
typedef struct {
    char **words; /* after the command; the first is the model */
    wick_model_options model;
    const char *data, *out, *prompt, *log, *plot, *matmul;
    int64_t steps, epochs, batch, accumulate, save_every, report_every, validate_every, threads, patience, tokens,
        top_k;
    double temperature;
    double lr, validation; /* NaN: not given */
    bool json, plan, probabilities, classes, standardize, dot, csv, predict;
} invocation;

/* The library refuses what is too many. */
static inline int32_t thread_count(int64_t given) { return given > INT32_MAX ? INT32_MAX : (int32_t)given; }

void command_train(const invocation *given, wick_model *model);
void command_eval(const invocation *given, wick_model *model);
void command_predict(const invocation *given, wick_model *model);
void command_generate(const invocation *given, wick_model *model);
void command_gradcheck(const invocation *given, wick_model *model);
void command_inspect(const invocation *given, wick_model *model);
/* A command without words gets no model. */
void command_bench(const invocation *given, wick_model *model);
void command_devices(const invocation *given, wick_model *none);

/* help.c. For one command, or for all if there is none of that name. */
void print_help(FILE *to, const char *command);

/* bundled.c. The path as it is, unless no file has it and a bundled model has that name. */
const char *find_model(const char *path);
void print_bundled_models(FILE *to);

/* report.c. Prints for people, unless --json keeps standard output for the result. */
void say(const invocation *given, const char *format, ...) __attribute__((format(printf, 2, 3)));
void say_metrics(const invocation *given, const wick_metrics *metrics);
/* Starts a command's JSON result with the device, the precision and the steps. */
json_t *begin_result(const wick_model *model);
/* Prints it if --json asks for that, and frees it. */
void end_result(const invocation *given, json_t *result);
wick_model_info info_of(const wick_model *model);
