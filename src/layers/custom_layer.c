/* Users' whole layers: their definitions, shape rules and parameters. */
#include "core/options.h"
#include "custom/layer.h"
#include "graph/description.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

_Static_assert((int)WICK_MAX_LAYER_PARAMETERS <= (int)MAX_LAYER_PARAMETERS, "a node has room for them");

static const custom_type *type_of(const layer_query *query) { return (const custom_type *)query->type; }

static wick_status ask_shapes(const layer_query *query, wick_layer_shapes *shapes) {
    const wick_layer_definition *own = &type_of(query)->definition;
    *shapes = (wick_layer_shapes){query->inputs, ((const custom_config *)query->config)->settings, own->user,
                                  query->inputs[0]};
    for (int i = 0; i < WICK_MAX_LAYER_PARAMETERS; i++) shapes->parameters[i] = WICK_SHAPE(shape_last(query->inputs));
    if (!own->shapes) return infer_same_shape(query, &shapes->output);
    error_set("its shape rule refused inputs such as %s", SHAPE_TEXT(query->inputs[0]));
    return own->shapes(shapes);
}

static wick_status check_fixed(const wick_shape *shape, const char *what) {
    wick_status status = shape_check(shape);
    if (!status && shape_size(shape) == WICK_VARIABLE)
        status = REFUSE("its shape, %s, must be fixed", SHAPE_TEXT(*shape));
    return status ? FAIL_WITHIN(status, "%s", what) : WICK_OK;
}

static wick_status infer(const layer_query *query, wick_shape *output) {
    wick_layer_shapes shapes;
    TRY(ask_shapes(query, &shapes));
    for (int i = 0; i < type_of(query)->parameter_count; i++) {
        const char *name = type_of(query)->parameter_names[i].text;
        TRY(check_fixed(&shapes.parameters[i], name));
        if (!shapes.parameters[i].rank) return REFUSE("%s: its shape must have a dimension", name);
    }
    *output = shapes.output;
    return query->batch ? check_fixed(output, "the output") : WICK_OK;
}

static int declare(const layer_query *query, parameter *parameters) {
    const custom_type *type = type_of(query);
    wick_layer_shapes shapes;
    ask_shapes(query, &shapes); /* infer has had the same answer */
    for (int i = 0; i < type->parameter_count; i++) {
        wick_shape shape = shapes.parameters[i];
        wick_init init = type->definition.parameters[i].init;
        int64_t fan_in = shape_size_from(&shape, 1);
        double bound = 1 / sqrt((double)fan_in);
        parameters[i] = (parameter){type->parameter_names[i].text,
                                    shape,
                                    init.kind ? init : wick_init_uniform(-bound, bound),
                                    .fan_in = fan_in,
                                    .fan_out = shape.dims[0],
                                    .trainable = !((const custom_config *)query->config)->frozen};
    }
    return type->parameter_count;
}

static value_id lower(const layer_call *call) {
    layer_form form = {{[LAYER_OUTPUT] = call->shape}, call->program->real};
    memcpy(form.shapes, call->query.inputs, (size_t)call->query.input_count * sizeof *form.shapes);
    const node *n = node_at(call->graph, call->node);
    for (int i = 0; i < n->parameter_count; i++)
        form.shapes[FIRST_PARAMETER + i] = call->graph->parameters.items[n->first_parameter + i].shape;
    return custom_emit(call, &form);
}

static wick_status check_code(const wick_layer_definition *d) {
    if (!d->cpu_forward != !d->cpu_backward || !d->gpu_forward != !d->gpu_backward)
        return REFUSE("a forward function and its backward function come together");
    if (d->gpu_forward && d->source) return REFUSE("give functions or source for the GPU, not both");
    if (!d->cpu_forward && !d->gpu_forward && !d->source) return REFUSE("it has neither functions nor source");
    if (!d->source && (d->options || d->choose_launch)) return REFUSE("options and choose_launch need source");
    return WICK_OK;
}

static wick_status set_distinct(identifier *names, int index, const char *name) {
    TRY(identifier_set(&names[index], name));
    for (int i = 0; i < index; i++)
        if (!strcmp(names[i].text, name)) return REFUSE("the name '%s' is used twice", name);
    return WICK_OK;
}

static wick_status copy_parameters(custom_type *new) {
    static const field init_field[] = {{FIELD(wick_layer_parameter, init, FIELD_INIT)}, {0}};
    for (int i = 0; i < WICK_MAX_LAYER_PARAMETERS && new->definition.parameters[i].name; i++) {
        wick_layer_parameter *own = &new->definition.parameters[i];
        TRY(set_distinct(new->parameter_names, new->parameter_count++, own->name));
        own->name = new->parameter_names[i].text;
        wick_status status = fields_check(init_field, own);
        if (status) return FAIL_WITHIN(status, "%s", own->name);
    }
    return WICK_OK;
}

static wick_status copy_settings(custom_type *new) {
    field *next = new->fields;
    *next++ = (field){FIELD(custom_config, frozen, FIELD_FLAG)};
    for (int i = 0; i < WICK_MAX_LAYER_SETTINGS && new->definition.settings[i]; i++) {
        TRY(set_distinct(new->setting_names, new->entry.setting_count++, new->definition.settings[i]));
        const char *name = new->definition.settings[i] = new->setting_names[i].text;
        if (is_common_key(name) || !strcmp(name, new->fields->key))
            return REFUSE("a setting cannot be named '%s', which has a meaning in JSON", name);
        *next++ = (field){name,     FIELD_NUMBER, offsetof(custom_config, settings) + (size_t)i * sizeof(double),
                          -FLT_MAX, FLT_MAX,      .required = true};
    }
    return WICK_OK;
}

/* The list of options, their texts and the source follow the struct. */
static custom_type *allocate_with_texts(const wick_layer_definition *given) {
    size_t count = 0, bytes = given->source ? strlen(given->source) + 1 : 0;
    while (given->options && given->options[count]) bytes += strlen(given->options[count++]) + 1;
    custom_type *new = calloc(1, sizeof *new + (count + 1) * sizeof(char *) + bytes);
    if (!new) return NULL;
    const char **options = (const char **)(new + 1);
    char *text = (char *)(options + count + 1);
    for (size_t i = 0; i < count; i++) {
        options[i] = text;
        text = stpcpy(text, given->options[i]) + 1;
    }
    new->definition = *given;
    new->definition.options = options;
    if (given->source) new->definition.source = memcpy(text, given->source, strlen(given->source) + 1);
    return new;
}

static wick_status define(custom_type *new, const char *name) {
    const wick_layer_definition *d = &new->definition;
    int inputs = d->inputs ? d->inputs : 1;
    if (inputs < 1 || inputs > WICK_MAX_LAYER_INPUTS)
        return REFUSE("it may have 1 to %d inputs, not %d", WICK_MAX_LAYER_INPUTS, inputs);
    TRY(copy_parameters(new));
    TRY(copy_settings(new));
    new->entry.type = (layer_type){NULL,
                                   ROLE_LAYER,
                                   inputs,
                                   inputs,
                                   .fields = new->fields,
                                   .has_a_kink = d->has_a_kink,
                                   .on_cpu = d->cpu_forward ? BY_CALLBACKS : NOT_AT_ALL,
                                   .on_gpu = d->source        ? BY_KERNELS
                                             : d->gpu_forward ? BY_CALLBACKS
                                                              : NOT_AT_ALL,
                                   .infer = infer,
                                   .declare = declare,
                                   .lower = lower,
                                   .forget = custom_forget};
    return registry_add(&new->entry, name);
}

static wick_status register_layer(const char *name, const wick_layer_definition *given) {
    TRY(check_code(given));
    custom_type *new = allocate_with_texts(given);
    wick_status status = new ? define(new, name) : NO_MEMORY();
    if (status) free(new);
    return status;
}

wick_status wick_register_layer_sized(const char *type, const wick_layer_definition *definition, size_t size) {
    REQUIRE(type);
    REQUIRE(definition);
    wick_layer_definition given;
    TRY(IMPORT(given, definition, size));
    wick_status status = register_layer(type, &given);
    return status ? FAIL_WITHIN(status, "type '%.60s'", type) : WICK_OK;
}
