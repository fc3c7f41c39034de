#include "commands.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

void say(const invocation *given, const char *format, ...) {
    if (given->json) return;
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    fflush(stdout);
}

void say_metrics(const invocation *given, const wick_metrics *metrics) {
    say(given, "loss %.4g", metrics->loss);
    if (!isnan(metrics->accuracy)) say(given, ", accuracy %.2f%%", 100 * metrics->accuracy);
}

wick_model_info info_of(const wick_model *model) {
    wick_model_info info;
    must(wick_get_info(model, &info));
    return info;
}

json_t *begin_result(const wick_model *model) {
    wick_model_info info = info_of(model);
    return json_pack("{ss ss sI}", "device", info.device, "precision", wick_precision_name(info.precision), "steps",
                     (json_int_t)info.steps);
}

void end_result(const invocation *given, json_t *result) {
    if (given->json)
        print_json(result);
    else
        json_decref(result);
}
