/* wick inspect and wick gradcheck. */
#include "commands.h"
#include "escape.h"
#include "watchdog.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char text[160];
} shape_text;

static shape_text shape_of(const wick_item *layer) {
    shape_text shape = {""};
    for (int i = 0; i < layer->shape.rank; i++) {
        char *end = shape.text + strlen(shape.text), size[24] = "any";
        if (layer->shape.dims[i] != WICK_VARIABLE) snprintf(size, sizeof size, "%" PRId64, layer->shape.dims[i]);
        snprintf(end, (size_t)(shape.text + sizeof shape.text - end), "%s%s", i ? " x " : "", size);
    }
    return shape;
}

static wick_item layer_at(const wick_model *model, int index) {
    wick_item layer;
    must(wick_get_item(model, WICK_LAYER, index, &layer));
    return layer;
}

static void print_dot(const wick_model *model) {
    puts("digraph model {\n  node [shape=box, style=rounded, fontname=\"sans-serif\"];");
    for (int i = 0; i < info_of(model).layers; i++) {
        wick_item layer = layer_at(model, i);
        printf("  n%d [label=\"", i);
        write_dot_text(stdout, layer.name);
        printf("\\n%s%s%s", layer.type, layer.shape.rank ? ": " : "", shape_of(&layer).text);
        if (layer.weights) printf("\\n%" PRId64 " parameters", layer.weights);
        printf("\"%s];\n", layer.from_count ? "" : ", shape=ellipse");
        for (int j = 0; j < layer.from_count; j++) printf("  n%d -> n%d;\n", layer.from[j], i);
    }
    puts("}");
}

static void print_csv(const wick_model *model) {
    puts("name,type,shape,parameters");
    for (int i = 0; i < info_of(model).layers; i++) {
        wick_item layer = layer_at(model, i);
        write_csv_cell(stdout, layer.name);
        printf(",%s,%s,%" PRId64 "\n", layer.type, shape_of(&layer).text, layer.weights);
    }
}

static json_t *describe_layer(const invocation *given, const wick_item *layer, int width) {
    json_t *dims = json_array();
    for (int i = 0; i < layer->shape.rank; i++) json_array_append_new(dims, json_integer(layer->shape.dims[i]));
    say(given, "%-*s %-16s %-20s %12" PRId64 "\n", width, layer->name, layer->type, shape_of(layer).text,
        layer->weights);
    return json_pack("{ss ss so sI}", "name", layer->name, "type", layer->type, "shape", dims, "parameters",
                     (json_int_t)layer->weights);
}

static void print_table(const invocation *given, wick_model *model) {
    json_t *result = begin_result(model), *layers = json_array();
    int64_t total = 0;
    int width = 24;
    for (int i = 0; i < info_of(model).layers; i++)
        if ((int)strlen(layer_at(model, i).name) > width) width = (int)strlen(layer_at(model, i).name);
    say(given, "%-*s %-16s %-20s %12s\n", width, "name", "type", "shape", "parameters");
    for (int i = 0; i < info_of(model).layers; i++) {
        wick_item layer = layer_at(model, i);
        json_array_append_new(layers, describe_layer(given, &layer, width));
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

void command_inspect(const invocation *given, wick_model *model) {
    if (given->dot + given->csv + (given->json || given->plan) > 1)
        quit(EXIT_USAGE, "--dot and --csv go with neither each other, --json nor --plan");
    if (given->dot)
        print_dot(model);
    else if (given->csv)
        print_csv(model);
    else
        print_table(given, model);
    if (fflush(stdout) || ferror(stdout)) quit(EXIT_FAILURE, "cannot write to standard output");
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
    if (given->data) must(load_watched(&data, given->data, WICK_TRAIN_SPLIT, model));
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
