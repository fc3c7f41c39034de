/* Puts standardize layers around a model. It edits the model's description, which keeps all else as it is. */
#include "graph/description.h"
#include "graph/json_text.h"
#include "layers/layers.h"
#include "model/data.h"
#include "model/predict.h"
#include "model/regression.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* What becomes of one node. */
typedef struct {
    int readers, last_reader;
    bool is_feature;    /* layers will read it scaled */
    int target;         /* of a prediction: 1 + the node whose scaling it undoes; else 0 */
    double *mean, *std; /* one allocation; NULL: it is not scaled */
} node_edit;

typedef struct {
    wick_model *model;
    const wick_data *data;
    node_edit *nodes;
} editor;

/* Sums of the distances from the first row, which keep their digits where the mean is large. */
typedef struct {
    double *sums, *squares, *origin;
    int64_t width, rows;
} column_sums;

static void add_rows(const double *values, int64_t size, void *user) {
    column_sums *c = user;
    if (!c->rows) memcpy(c->origin, values, (size_t)c->width * sizeof *values);
    for (const double *row = values; row < values + size; row += c->width)
        for (int64_t col = 0; col < c->width; col++) {
            double distance = row[col] - c->origin[col];
            c->sums[col] += distance;
            c->squares[col] += distance * distance;
        }
    c->rows += size / c->width;
}

static wick_status measure(const editor *e, int index) {
    const node *n = node_at(e->model->graph, index);
    node_edit *edit = &e->nodes[index];
    int64_t width = shape_last(&n->shape);
    if (edit->mean) return WICK_OK;
    if (width == WICK_VARIABLE) return REFUSE("'%s' cannot be standardized: its last dimension is variable", n->name);
    edit->mean = calloc(3 * (size_t)width, sizeof *edit->mean);
    if (!edit->mean) return NO_MEMORY();
    edit->std = edit->mean + width;
    column_sums c = {edit->mean, edit->std, edit->std + width, width};
    TRY(visit_values(e->model, e->data, &index, 1, add_rows, &c));
    for (int64_t col = 0; col < width; col++) {
        if (!isfinite(c.squares[col])) return REFUSE("'%s' cannot be standardized: the data holds Inf or NaN", n->name);
        double shift = c.sums[col] / (double)c.rows, variance = c.squares[col] / (double)c.rows - shift * shift;
        edit->mean[col] = c.origin[col] + shift;
        edit->std[col] = variance > 0 ? sqrt(variance) : 1;
    }
    return WICK_OK;
}

static bool only_reshapes(const node *n) { return n->type == &flatten_layer || n->type == &reshape_layer; }

/* Scaling goes after an input's own scale layer, which would undo it, and nowhere if it has a standardize layer. */
static wick_status scale_feature(const editor *e, int input) {
    int place = input;
    for (int index = input; e->nodes[index].readers == 1;) {
        index = e->nodes[index].last_reader;
        const node *n = node_at(e->model->graph, index);
        if (n->type == &standardize_layer) return WICK_OK;
        if (n->type == &scale_layer)
            place = index;
        else if (!only_reshapes(n))
            break;
    }
    e->nodes[place].is_feature = true;
    return measure(e, place);
}

/* An activation's range, such as a sigmoid's, might not hold the scaled target. */
static wick_status scale_target(const editor *e, const node *loss) {
    const wick_graph *graph = e->model->graph;
    const node *source = node_at(graph, loss->inputs[0]);
    node_edit *prediction = &e->nodes[loss->inputs[0]];
    while (only_reshapes(source)) source = node_at(graph, source->inputs[0]);
    if (node_at(graph, loss->inputs[1])->type != &input_layer || !source->parameter_count ||
        source->type == &standardize_layer || prediction->target)
        return WICK_OK;
    prediction->target = loss->inputs[1] + 1;
    return measure(e, loss->inputs[1]);
}

static wick_status choose_edits(const editor *e) {
    const wick_graph *graph = e->model->graph;
    FOR_EACH (n, graph->nodes)
        for (int i = 0; i < n->input_count && n->type->role != ROLE_LOSS; i++) {
            e->nodes[n->inputs[i]].readers++;
            e->nodes[n->inputs[i]].last_reader = (int)(n - graph->nodes.items);
        }
    FOR_EACH (input, graph->inputs)
        if (node_at(graph, *input)->type == &input_layer && e->model->feeds_output[*input])
            TRY(scale_feature(e, *input));
    FOR_EACH (loss, graph->losses)
        if (is_regression_loss(node_at(graph, *loss))) TRY(scale_target(e, node_at(graph, *loss)));
    return WICK_OK;
}

static json_t *name_with(const editor *e, int index, const char *suffix) {
    return json_sprintf("%s%s", node_at(e->model->graph, index)->name, suffix);
}

/* The layer's inverse is of the same form: y * std + mean = (y + mean / std) / (1 / std). */
static bool append_scaling(const editor *e, json_t *layers, int index, int measured, const char *suffix) {
    const node_edit *edit = &e->nodes[measured];
    json_t *entry = json_pack("{ss so so s[] s[]}", "type", standardize_layer.name, "name", name_with(e, index, suffix),
                              "from", name_with(e, index, ""), "mean", "std");
    bool whole = !json_array_append_new(layers, entry), undoes = index != measured;
    for (int64_t col = 0; whole && col < edit->std - edit->mean; col++) {
        double mean = edit->mean[col], std = edit->std[col];
        whole = !json_array_append_new(json_object_get(entry, "mean"), json_real(undoes ? -mean / std : mean)) &&
                !json_array_append_new(json_object_get(entry, "std"), json_real(undoes ? 1 / std : std));
    }
    return whole;
}

/* A regression's loss compares scaled values. Other losses, and whatever reads a prediction, get raw ones. */
static const char *suffix_for(const editor *e, const node *reader, int operand) {
    const node_edit *read = &e->nodes[reader->inputs[operand]];
    if (is_regression_loss(reader) && operand < 2 && e->nodes[reader->inputs[0]].target == reader->inputs[1] + 1)
        return operand ? "_scaled" : "";
    return read->target ? "_raw" : read->is_feature && reader->type->role != ROLE_LOSS ? "_scaled" : "";
}

static bool edit_description(const editor *e, json_t *root) {
    const wick_graph *graph = e->model->graph;
    json_t *layers = json_array();
    bool whole = true;
    for (int index = 0; whole && index < graph->nodes.count; index++) {
        const node *n = node_at(graph, index);
        json_t *entry = json_array_get(json_object_get(root, "layers"), (size_t)index);
        whole = !json_array_append(layers, entry);
        for (int i = 0; whole && i < n->input_count; i++)
            whole = !json_array_set_new(json_object_get(entry, "from"), (size_t)i,
                                        name_with(e, n->inputs[i], suffix_for(e, n, i)));
        if (whole && e->nodes[index].mean) whole = append_scaling(e, layers, index, index, "_scaled");
        if (whole && e->nodes[index].target)
            whole = append_scaling(e, layers, index, e->nodes[index].target - 1, "_raw");
    }
    for (int i = 0; whole && i < graph->outputs.count; i++)
        if (e->nodes[graph->outputs.items[i]].target)
            whole = !json_array_set_new(json_object_get(root, "outputs"), (size_t)i,
                                        name_with(e, graph->outputs.items[i], "_raw"));
    return !json_object_set_new(root, "layers", layers) && whole;
}

static wick_status edit_graph(const editor *e, wick_graph **graph) {
    char *before = NULL, *after = NULL;
    json_t *root = NULL;
    wick_status status = graph_to_text(e->model->graph, &before);
    if (!status) status = json_parse(before, strlen(before), &root);
    if (!status) status = edit_description(e, root) ? json_print(root, &after) : NO_MEMORY();
    if (!status) status = graph_from_text(graph, after, strlen(after));
    json_decref(root);
    free(before);
    free(after);
    return status;
}

wick_status wick_model_standardized(wick_model **scaled, wick_model *model, const wick_data *data) {
    REQUIRE(scaled);
    REQUIRE(model);
    *scaled = NULL;
    TRY(data_require_arrays(data));
    if (model->clock.step) return REFUSE("the model has been trained, and scaling would change what it has learned");
    editor e = {model, data, calloc((size_t)model->graph->nodes.count, sizeof *e.nodes)};
    if (!e.nodes) return NO_MEMORY();
    wick_model_options options = model->options;
    options.device = model->device->label;
    options.seed = model->clock.seed;
    wick_graph *graph = NULL;
    wick_model *made = NULL;
    wick_status status = choose_edits(&e);
    if (!status) status = edit_graph(&e, &graph);
    if (!status) status = wick_model_new(&made, graph, &options);
    if (!status) status = wick_copy_weights(made, model);
    if (status)
        wick_model_free(made);
    else
        *scaled = made;
    wick_graph_free(graph);
    for (int i = 0; i < model->graph->nodes.count; i++) free(e.nodes[i].mean);
    free(e.nodes);
    return status;
}
