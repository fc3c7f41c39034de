/* Making, describing and freeing a model. */
#include "model/model.h"

#include "core/options.h"
#include "layers/layers.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 1024, ALL_DEBUG_SWITCHES = 15 };
/* Predictions go through in pieces whose nodes hold about this many values. */
enum { INFERENCE_VALUES = 1 << 26, TYPICAL_LENGTH = 64 };

const char *wick_precision_name(wick_precision precision) {
    static const char *const names[] = {[WICK_F32] = "f32", [WICK_BF16] = "bf16", [WICK_F64] = "f64"};
    return (unsigned)precision < (unsigned)COUNT_OF(names) ? names[precision] : NULL;
}

static wick_status check_options(const wick_model_options *options) {
    if (!wick_precision_name(options->precision)) return REFUSE("%d is no precision", options->precision);
    if (options->threads < 0 || options->threads > MAX_THREADS)
        return REFUSE("threads must be from 0 to %d", MAX_THREADS);
    if (options->max_batch < 0 || options->max_batch > INT32_MAX)
        return REFUSE("max_batch must be from 0 to %d", INT32_MAX);
    if (options->debug > ALL_DEBUG_SWITCHES) return REFUSE("debug has an unknown switch");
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

static int32_t typical_length(const wick_model *model) {
    return graph_context(model->graph) ? (int32_t)graph_context(model->graph) : TYPICAL_LENGTH;
}

static int64_t choose_inference_batch(const wick_model *model) {
    int64_t values = 1, length = typical_length(model);
    FOR_EACH (n, model->graph->nodes) {
        wick_shape shape = n->shape;
        for (int i = 0; i < shape.rank; i++)
            if (shape.dims[i] == WICK_VARIABLE) shape.dims[i] = length;
        values += round_up(smaller(shape_size(&shape), INFERENCE_VALUES), ROW_ALIGNMENT);
    }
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
    TRY(space_reserve(model, SPACE_STATE, sizeof(device_state)));
    TRY(space_reserve(model, SPACE_WEIGHTS, model->weight_bytes));
    TRY(space_reserve(model, SPACE_PACKED, model->packed_bytes));
    model->optimizer_count = 1;
    model->optimizers[0] = (named_optimizer){.name = "default"};
    return optimizer_install(model, 0, &graph->recipe.optimizer, -1);
}

wick_status model_create(wick_model **model, const wick_graph *graph, const wick_model_options *options) {
    *model = calloc(1, sizeof **model);
    return *model ? set_up(*model, graph, options) : NO_MEMORY();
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

wick_status model_reserve(wick_model *model) {
    if (!model->options.max_batch) return WICK_OK;
    const wick_graph *graph = model->graph;
    request r = usual_request(model, model->options.max_batch, typical_length(model));
    const run_kind kinds[] = {(run_kind)r.kind, RUN_PREDICT, RUN_FORWARD, RUN_BACKWARD};
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        compiled *c;
        r.kind = (int32_t)kinds[i];
        r.training = r.kind != RUN_PREDICT;
        r.parameter_gradients = r.kind == RUN_BACKWARD;
        r.output_count = r.kind == RUN_STEP ? 0 : graph->outputs.count;
        memcpy(r.outputs, graph->outputs.items, (size_t)r.output_count * sizeof *r.outputs);
        r.seeded_outputs = r.kind == RUN_BACKWARD ? (uint32_t)(((uint64_t)1 << r.output_count) - 1) : 0;
        TRY(model_plan(model, &r, &c));
        TRY(spaces_reserve_for(model, &c->plan, c->tape_bytes));
    }
    TRY(space_reserve(model, SPACE_MOMENT1, model->weight_bytes));
    return space_reserve(model, SPACE_MOMENT2, model->weight_bytes);
}

wick_status wick_model_new_sized(wick_model **model, const wick_graph *graph, const wick_model_options *options,
                                 size_t size) {
    REQUIRE(model);
    *model = NULL;
    wick_model_options chosen;
    TRY(IMPORT(chosen, options, size));
    wick_model *made;
    wick_status status = model_create(&made, graph, &chosen);
    if (!status) status = initialize_weights(made);
    if (!status) status = model_reserve(made);
    if (status)
        wick_model_free(made);
    else
        *model = made;
    return status;
}

void wick_model_free(wick_model *model) {
    if (!model) return;
    const struct attachment parts[] = {model->saving, model->streaming};
    for (int i = 0; i < COUNT_OF(parts); i++)
        if (parts[i].close) parts[i].close(parts[i].state);
    if (model->device) {
        model_drop_plans(model);
        for (int s = 0; s < SPACE_COUNT; s++) model->device->calls->release(model->device, model->spaces[s].memory);
        model->device->calls->close(model->device);
    }
    for (int i = 0; model->parameter_names && model->parameter_names[i]; i++) free(model->parameter_names[i]);
    free(model->parameter_names);
    free(model->places);
    free(model->has_gradient);
    free(model->feeds_output);
    free(model->plan_text);
    wick_graph_free(model->graph);
    free(model);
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
    wick_item item = {n->name, n->type->name, n->shape, .is_target = !n->input_count && !model->feeds_output[index]};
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

wick_status wick_describe_plan(wick_model *model, int64_t batch, const char **text) {
    REQUIRE(model);
    REQUIRE(text);
    if (batch < 0 || batch > INT32_MAX) return REFUSE("the batch must be from 0 to %d", INT32_MAX);
    request r = usual_request(model, batch ? batch : default_batch(model), typical_length(model));
    compiled *c;
    TRY(model_plan(model, &r, &c));
    text_builder built = {0};
    text_append(&built, "One %s of %" PRId64 " samples on %s takes ",
                r.kind == RUN_STEP ? "training step" : "prediction", r.batch, model->device->label);
    plan_describe(&c->plan, &built);
    const char *const names[] = {
        [SPACE_ARENA] = "arena",         [SPACE_WEIGHTS] = "weights",       [SPACE_PACKED] = "packed weights",
        [SPACE_GRADIENTS] = "gradients", [SPACE_MOMENT1] = "first moments", [SPACE_MOMENT2] = "second moments"};
    int64_t total = 0;
    text_append(&built, "Memory, in bytes:\n");
    for (int s = 0; s < COUNT_OF(names); s++) {
        int64_t bytes = s == SPACE_ARENA    ? c->plan.arena_bytes
                        : s == SPACE_PACKED ? model->packed_bytes
                                            : model->weight_bytes;
        if (!names[s] || !bytes || !(c->plan.used_spaces >> s & 1 || s == SPACE_WEIGHTS)) continue;
        text_append(&built, "%14" PRId64 "  %s\n", bytes, names[s]);
        total += bytes;
    }
    text_append(&built, "%14" PRId64 "  in all\n", total);
    free(model->plan_text);
    *text = model->plan_text = built.text;
    return built.failed ? NO_MEMORY() : WICK_OK;
}
