/* Making, describing and freeing a model. */
#include "model/model.h"

#include "core/options.h"
#include "layers/layers.h"
#include "model/needs.h"
#include "model/team.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Predictions go through in pieces whose nodes hold about this many values. */
enum { INFERENCE_VALUES = 1 << 27, LIVE_NODES = 4, TYPICAL_LENGTH = 64 };

const char *wick_precision_name(wick_precision precision) {
    static const char *const names[] = {[WICK_F32] = "f32",   [WICK_BF16] = "bf16", [WICK_F64] = "f64",
                                        [WICK_TF32] = "tf32", [WICK_F16] = "f16",   [WICK_I8] = "int8"};
    return (unsigned)precision < (unsigned)COUNT_OF(names) ? names[precision] : NULL;
}

static wick_status check_options(const wick_model_options *options) {
    if (!wick_precision_name(options->precision)) return REFUSE("%d is no precision", options->precision);
    if (options->max_batch < 0 || options->max_batch > INT32_MAX)
        return REFUSE("max_batch must be from 0 to %d", INT32_MAX);
    return WICK_OK;
}

static wick_status check_limits(const wick_graph *graph) {
    int variable = 0;
    FOR_EACH (input, graph->inputs)
        for (int i = 0; i < node_at(graph, *input)->shape.rank; i++)
            variable += node_at(graph, *input)->shape.dims[i] == WICK_VARIABLE;
    if (graph->inputs.count > MAX_INPUTS) return REFUSE("a model may have up to %d inputs", MAX_INPUTS);
    if (graph->outputs.count > MAX_OUTPUTS) return REFUSE("a model may have up to %d outputs", MAX_OUTPUTS);
    if (variable > MAX_VARIABLE_DIMENSIONS)
        return REFUSE("a model's inputs may have up to %d variable dimensions", MAX_VARIABLE_DIMENSIONS);
    return WICK_OK;
}

int32_t typical_length(const wick_model *model) {
    return graph_context(model->graph) ? (int32_t)graph_context(model->graph) : TYPICAL_LENGTH;
}

static int64_t choose_inference_batch(const wick_model *model) {
    int64_t values = 1, largest = 1, length = typical_length(model);
    FOR_EACH (n, model->graph->nodes) {
        wick_shape shape = n->shape;
        for (int i = 0; i < shape.rank; i++)
            if (shape.dims[i] == WICK_VARIABLE) shape.dims[i] = length;
        int64_t size = round_up(smaller(shape_size(&shape), INFERENCE_VALUES), ROW_ALIGNMENT);
        values += size;
        largest = larger(largest, size);
    }
    /* Few of these values are alive at once, so a deep model can take more samples than their sum would suggest. */
    values = smaller(values, LIVE_NODES * largest);
    return model->options.max_batch ? model->options.max_batch : larger(1, INFERENCE_VALUES / values);
}

static wick_status make_tables(wick_model *model) {
    const wick_graph *graph = model->graph;
    size_t count = (size_t)parameter_count(model) + 1;
    model->places = calloc(count, sizeof *model->places);
    model->has_gradient = calloc(count, sizeof *model->has_gradient);
    model->parameter_names = calloc(count, sizeof *model->parameter_names);
    model->feeds_output = calloc((size_t)graph->nodes.count, sizeof *model->feeds_output);
    if (!model->places || !model->has_gradient || !model->parameter_names || !model->feeds_output) return NO_MEMORY();
    for (int i = 0; i < parameter_count(model); i++) {
        char name[2 * MAX_NAME_BYTES];
        snprintf(name, sizeof name, "%s.%s", node_at(graph, parameter_at(model, i)->node)->name,
                 parameter_at(model, i)->role);
        model->parameter_names[i] = strdup(name);
        if (!model->parameter_names[i]) return NO_MEMORY();
    }
    FOR_EACH (output, graph->outputs) model->feeds_output[*output] = true;
    graph_mark_ancestors(graph, model->feeds_output);
    model->inference_batch = choose_inference_batch(model);
    return WICK_OK;
}

static wick_status set_up(wick_model *model, const wick_graph *graph, const wick_model_options *options) {
    model->options = *options;
    model->options.device = NULL;
    model->clock = (run_clock){.seed = options->seed, .run = 1};
    TRY(check_options(options));
    TRY(graph_seal(&model->graph, graph));
    TRY(check_limits(model->graph));
    TRY(make_tables(model));
    TRY(device_open(&model->device, options));
    parameters_lay_out(model);
    model->optimizer_count = 1;
    model->optimizers[0] = (named_optimizer){.name = "default", .settings = graph->recipe.optimizer};
    return WICK_OK;
}

wick_status model_outline(wick_model **model, const wick_graph *graph, const wick_model_options *options) {
    *model = calloc(1, sizeof **model);
    return *model ? set_up(*model, graph, options) : NO_MEMORY();
}

wick_status model_create(wick_model **result, const wick_graph *graph, const wick_model_options *options) {
    TRY(model_outline(result, graph, options));
    wick_model *model = *result;
    TRY(space_reserve(model, SPACE_STATE, sizeof(device_state)));
    TRY(space_reserve(model, SPACE_WEIGHTS, model->weight_bytes));
    TRY(space_reserve(model, SPACE_PACKED, model->packed_bytes));
    TRY(training_numbers_write(model, FIRST_TRAINING_NUMBERS));
    return optimizer_install(model, 0, &graph->recipe.optimizer, -1);
}

int64_t default_batch(const wick_model *model) {
    int64_t batch = model->graph->recipe.batch ? model->graph->recipe.batch : DEFAULT_BATCH;
    return model->options.max_batch ? smaller(batch, model->options.max_batch) : batch;
}

request usual_request(const wick_model *model, int64_t batch, int32_t length) {
    const wick_graph *graph = model->graph;
    request r = {
        .batch = batch, .kind = graph->losses.count ? RUN_STEP : RUN_PREDICT, .training = graph->losses.count > 0};
    r.inputs = (uint32_t)(((uint64_t)1 << graph->inputs.count) - 1);
    for (int i = 0; r.kind == RUN_PREDICT && i < graph->outputs.count; i++)
        r.outputs[r.output_count++] = graph->outputs.items[i];
    if (graph_context(graph)) length = (int32_t)smaller(length, graph_context(graph));
    for (int i = 0; i < MAX_VARIABLE_DIMENSIONS; i++) r.lengths[i] = length;
    return r;
}

wick_status wick_model_new_sized(wick_model **model, const wick_graph *graph, const wick_model_options *options,
                                 size_t size) {
    REQUIRE(model);
    *model = NULL;
    wick_model_options chosen;
    TRY(IMPORT(chosen, options, size));
    wick_model *made;
    wick_status status = model_create(&made, graph, &chosen);
    if (!status) status = graph_check_device(graph, made->device->ordinal >= 0);
    if (!status) status = initialize_weights(made);
    if (!status) status = model_reserve(made);
    if (status)
        wick_model_free(made);
    else
        *model = made;
    return status;
}

/* A lender lasts until its last borrower has gone too. */
static void let_go(wick_model *model) {
    if (!model || model->borrowers-- > 0) return;
    if (model->device) {
        model_drop_plans(model);
        for (int s = 0; s < SPACE_COUNT; s++)
            if (!model->lender || (s != SPACE_WEIGHTS && s != SPACE_PACKED))
                model->device->calls->release(model->device, model->spaces[s].memory);
        model->device->calls->close(model->device);
    }
    let_go(model->lender);
    for (int i = 0; model->parameter_names && model->parameter_names[i]; i++) free(model->parameter_names[i]);
    free(model->parameter_names);
    free(model->places);
    free(model->has_gradient);
    free(model->feeds_output);
    free(model->plan_text);
    wick_graph_free(model->graph);
    free(model);
}

void wick_model_free(wick_model *model) {
    if (!model) return;
    const struct attachment parts[] = {model->saving, model->streaming};
    for (int i = 0; i < COUNT_OF(parts); i++)
        if (parts[i].close) parts[i].close(parts[i].state);
    team_leave(model);
    if (model->borrowers) model->device->calls->wait(model->device);
    let_go(model);
}

wick_status wick_get_info_sized(const wick_model *model, wick_model_info *info, size_t size) {
    REQUIRE(model);
    REQUIRE(info);
    const wick_graph *graph = model->graph;
    wick_model_info whole = {model->device->label,    model->device->name,        model->device->precision,
                             graph->inputs.count,     graph->outputs.count,       graph->nodes.count,
                             graph->parameters.count, (int64_t)model->clock.step, model->epoch};
    EXPORT(info, size, whole);
    return WICK_OK;
}

static wick_item node_item(const wick_model *model, int index) {
    const node *n = node_at(model->graph, index);
    wick_item item = {n->name,           n->type->name,
                      n->shape,          .is_target = !n->input_count && n->sources && !model->feeds_output[index],
                      .from = n->inputs, .from_count = n->input_count};
    for (int i = n->first_parameter; i < n->first_parameter + n->parameter_count; i++) {
        item.is_trainable |= parameter_at(model, i)->trainable;
        if (n->owner == index) item.weights += shape_size(&parameter_at(model, i)->shape);
    }
    return item;
}

wick_status wick_get_item_sized(const wick_model *model, wick_item_kind kind, int index, wick_item *item, size_t size) {
    REQUIRE(model);
    REQUIRE(item);
    const wick_graph *graph = model->graph;
    const int counts[] = {graph->inputs.count, graph->outputs.count, graph->nodes.count, graph->parameters.count};
    if ((unsigned)kind > WICK_PARAMETER) return REFUSE("%d is no kind of item", kind);
    if (index < 0 || index >= counts[kind])
        return REFUSE("there are %d such items, so none at %d", counts[kind], index);
    wick_item whole;
    if (kind == WICK_PARAMETER) {
        const parameter *found = parameter_at(model, index);
        whole = (wick_item){model->parameter_names[index],
                            node_at(graph, found->node)->type->name,
                            found->shape,
                            false,
                            found->trainable,
                            shape_size(&found->shape)};
    } else {
        whole = node_item(
            model, kind == WICK_LAYER ? index : (kind == WICK_INPUT ? &graph->inputs : &graph->outputs)->items[index]);
    }
    EXPORT(item, size, whole);
    return WICK_OK;
}
