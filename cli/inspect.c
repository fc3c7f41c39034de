/* wick inspect and wick gradcheck. */
#include "commands.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static json_t *describe_layer(const invocation *given, const wick_item *layer) {
    char shape[128] = "";
    int length = 0;
    json_t *dims = json_array();
    for (int i = 0; i < layer->shape.rank; i++) {
        length +=
            snprintf(shape + length, sizeof shape - (size_t)length, "%s%" PRId64, i ? " x " : "", layer->shape.dims[i]);
        json_array_append_new(dims, json_integer(layer->shape.dims[i]));
    }
    say(given, "%-24s %-16s %-20s %12" PRId64 "\n", layer->name, layer->type, shape, layer->weights);
    return json_pack("{ss ss so sI}", "name", layer->name, "type", layer->type, "shape", dims, "parameters",
                     (json_int_t)layer->weights);
}

void command_inspect(const invocation *given, wick_model *model) {
    json_t *result = begin_result(model), *layers = json_array();
    int64_t total = 0;
    say(given, "%-24s %-16s %-20s %12s\n", "name", "type", "shape", "parameters");
    for (int i = 0; i < info_of(model).layers; i++) {
        wick_item layer;
        must(wick_get_item(model, WICK_LAYER, i, &layer));
        json_array_append_new(layers, describe_layer(given, &layer));
        total += layer.weights;
    }
    say(given, "%" PRId64 " parameters, trained for %" PRId64 " steps\n", total, info_of(model).steps);
    json_object_set_new(result, "parameters", json_integer(total));
    json_object_set_new(result, "layers", layers);
    if (given->plan) {
        const char *plan;
        must(wick_describe_plan(model, given->batch, &plan));
        say(given, "\n%s", plan);
        json_object_set_new(result, "plan", json_string(plan));
    }
    end_result(given, result);
}

typedef struct {
    const invocation *given;
    json_t *tensors;
} check_report;

static void report_tensor(const wick_gradcheck_result *r, void *user) {
    const check_report *report = user;
    if (!json_array_size(report->tensors))
        say(report->given, "%-32s %-28s %s\n", "parameter", "finite differences (limit)", "device (limit)");
    say(report->given, "%-32s %.1e (%.0e) %12s %.1e (%.0e)\n", r->name, r->difference_error, r->difference_limit, "",
        r->device_error, r->device_limit);
    json_array_append_new(report->tensors,
                          json_pack("{ss so so}", "name", r->name, "difference_error",
                                    json_measure(r->difference_error), "device_error", json_measure(r->device_error)));
}

void command_gradcheck(const invocation *given, wick_model *model) {
    wick_data *data = NULL;
    if (given->data) must(wick_data_load_for(&data, given->data, WICK_TRAIN_SPLIT, model));
    check_report report = {given, json_array()};
    json_t *result = begin_result(model);
    wick_status status = wick_gradcheck(
        model, data, &(wick_gradcheck_options){given->batch, .on_result = report_tensor, .user = &report});
    if (status != WICK_CHECK_FAILED) must(status);
    if (!status)
        say(given, "the gradients are right on %s in %s\n", info_of(model).device,
            wick_precision_name(info_of(model).precision));
    json_object_set_new(result, "passed", json_boolean(!status));
    json_object_set_new(result, "tensors", report.tensors);
    end_result(given, result);
    wick_data_free(data);
    must(status);
}
