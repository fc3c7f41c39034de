/* Parameters by name. They move through the same load and store ops as batches do, which see to types and padding. */
#include "model/model.h"

#include <string.h>

int find_parameter(const wick_model *model, const char *name) {
    const char *dot = strrchr(name, '.');
    char layer[MAX_NAME_BYTES + 1] = {0};
    if (!dot || dot - name > MAX_NAME_BYTES) return -1;
    int index = graph_find(model->graph, memcpy(layer, name, (size_t)(dot - name)));
    if (index < 0) return -1;
    const node *n = node_at(model->graph, index);
    for (int i = n->first_parameter; i < n->first_parameter + n->parameter_count; i++)
        if (!strcmp(parameter_at(model, i)->role, dot + 1)) return i;
    return -1;
}

/* Reads or writes, as the binding says. */
static wick_status parameter_transfer(wick_model *model, int index, space s, binding buffer) {
    program p;
    TRY(program_init(&p, model->device->real));
    value place = parameter_value(model, index, s);
    value_id x = program_copy_value(&p, place);
    if (s == SPACE_GRADIENTS && buffer.is_output && !model->has_gradient[index])
        x = program_emit(&p, (op){OP_RANDOM, .out = {program_value_like(&p, x)}}); /* with a scale of 0 */
    program_emit(&p, buffer.is_output ? (op){OP_STORE, .in = {x}} : (op){OP_LOAD, .out = {x}});
    if (!buffer.is_output && place.packed_offset >= 0)
        program_emit(&p, (op){OP_PACK, {x}, .out = {program_copy_value(&p, place)}});
    TRY(model_run_program(model, &p, &buffer, 1));
    if (!buffer.is_output && s == SPACE_WEIGHTS) note_weights_changed(model);
    if (!buffer.is_output && s == SPACE_GRADIENTS) model->has_gradient[index] = true;
    if (!buffer.is_output && s == SPACE_AVERAGE) model->places[index].has_average = true;
    return WICK_OK;
}

static wick_status transfer_on_host(wick_model *model, int index, space s, wick_type type, const void *data,
                                    bool is_output) {
    binding buffer =
        buffer_binding(&(wick_buffer){.data = data, .shape = parameter_at(model, index)->shape, .type = type}, false);
    buffer.is_output = is_output;
    return parameter_transfer(model, index, s, buffer);
}

wick_status parameter_read(wick_model *model, int index, space s, wick_type type, void *to) {
    return transfer_on_host(model, index, s, type, to, true);
}

wick_status parameter_write(wick_model *model, int index, space s, wick_type type, const void *from) {
    return transfer_on_host(model, index, s, type, from, false);
}

static wick_status bind_parameter(wick_model *model, int index, const wick_buffer *buffer, binding *bound) {
    const wick_shape *shape = &parameter_at(model, index)->shape;
    TRY(buffer_check(buffer));
    if (!shape_fits(&buffer->shape, shape))
        return REFUSE("its shape is %s, but the model's is %s", SHAPE_TEXT(buffer->shape), SHAPE_TEXT(*shape));
    if (buffer->row_stride && (shape->rank < 2 || !shapes_agree(&buffer->shape, shape)))
        return REFUSE("a row stride needs the parameter's own shape, of two dimensions or more");
    *bound = buffer_binding(buffer, buffer->row_stride != 0);
    TRY(check_no_overlap(bound));
    return model->device->calls->check_buffer(model->device, bound);
}

static wick_status transfer_named(wick_model *model, const wick_buffer *buffer, space s, bool is_output) {
    REQUIRE(model);
    REQUIRE(buffer);
    REQUIRE(buffer->name);
    int index = find_parameter(model, buffer->name);
    if (index < 0) {
        name_list known = {0};
        for (int i = 0; i < parameter_count(model); i++) name_list_add(&known, model->parameter_names[i]);
        return REFUSE("the model has no parameter '%.300s'; it has %s", buffer->name, known.text);
    }
    if (s == SPACE_GRADIENTS && !is_output && !parameter_at(model, index)->trainable)
        return REFUSE("'%s' is not trained, so it takes no gradient", buffer->name);
    binding bound;
    wick_status status = bind_parameter(model, index, buffer, &bound);
    if (status) return FAIL_WITHIN(status, "the buffer for '%s'", buffer->name);
    bound.is_output = is_output;
    TRY(parameter_transfer(model, index, s, bound));
    return model_settle(model, is_output && bound.on_host);
}

wick_status wick_read_parameter(wick_model *model, const wick_buffer *buffer) {
    return transfer_named(model, buffer, SPACE_WEIGHTS, true);
}

wick_status wick_read_gradient(wick_model *model, const wick_buffer *buffer) {
    return transfer_named(model, buffer, SPACE_GRADIENTS, true);
}

wick_status wick_write_parameter(wick_model *model, const wick_buffer *buffer) {
    return transfer_named(model, buffer, SPACE_WEIGHTS, false);
}

wick_status wick_write_gradient(wick_model *model, const wick_buffer *buffer) {
    return transfer_named(model, buffer, SPACE_GRADIENTS, false);
}
