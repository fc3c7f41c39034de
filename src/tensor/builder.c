#include "tensor/builder.h"

#include <string.h>

wick_status check_operand(const builder *b, int operand, const wick_shape *shape) {
    if (!is_given(b, operand) || shape_fits(shape_of(b, operand), shape)) return WICK_OK;
    return REFUSE("'%s' is %s, but must be %s", name_of(b, operand), SHAPE_TEXT(*shape_of(b, operand)),
                  SHAPE_TEXT(*shape));
}

static int64_t bytes_before(const builder *b, int operand, int64_t element) {
    return element * (int64_t)wick_type_size(type_of(b, operand));
}

static value new_matrix(const builder *b, const wick_shape *shape) {
    return *value_of(b->program, program_value(b->program, matrix_rows(shape, 1), shape_last(shape)));
}

static bool can_be_value(const builder *b, int operand, int64_t cols) {
    wick_type type = type_of(b, operand);
    return cols % ROW_ALIGNMENT == 0 && (type == b->program->real || type == b->device->target.narrow);
}

/* The matrix, moved into an operand's memory. */
static value within_operand(builder *b, int operand, int64_t first, value matrix) {
    b->uses->in_place |= 1u << operand;
    matrix.stride = matrix.cols;
    matrix.type = type_of(b, operand);
    matrix.type_is_fixed = true;
    matrix.space = (space)(SPACE_TENSORS + operand);
    matrix.offset = bytes_before(b, operand, first);
    return matrix;
}

value_id operand_as_it_is(builder *b, int operand, const wick_shape *shape) {
    return program_copy_value(b->program, within_operand(b, operand, 0, new_matrix(b, shape)));
}

/* Returns the binding's index. */
static int add_transfer(builder *b, int operand, int64_t first, value_id x) {
    const value *v = value_of(b->program, x);
    binding whole = {.samples = 1, .sample_size = v->rows * v->cols, .type = type_of(b, operand)};
    whole.is_output = operand < b->call->operation->results;
    b->uses->transfers[b->uses->transfer_count] = (transfer){whole, operand, bytes_before(b, operand, first)};
    return b->uses->transfer_count++;
}

static value_id load(builder *b, int operand, int64_t first, const wick_shape *shape) {
    value_id x = program_value(b->program, matrix_rows(shape, 1), shape_last(shape));
    return program_emit(b->program, (op){OP_LOAD, .out = {x}, .index = add_transfer(b, operand, first, x)});
}

value_id read_part(builder *b, int operand, int64_t first, const wick_shape *shape) {
    if (can_be_value(b, operand, shape_last(shape)))
        return program_copy_value(b->program, within_operand(b, operand, first, new_matrix(b, shape)));
    value_id x = load(b, operand, first, shape);
    return type_of(b, operand) == b->device->target.narrow ? as_factor(b, x) : x;
}

value_id read_operand(builder *b, int operand) {
    return is_given(b, operand) ? read_part(b, operand, 0, shape_of(b, operand)) : 0;
}

value_id read_vector(builder *b, int operand) {
    if (!is_given(b, operand)) return 0;
    wick_shape row = WICK_SHAPE(shape_size(shape_of(b, operand)));
    return (type_of(b, operand) == b->program->real ? read_part : load)(b, operand, 0, &row);
}

/* Has the op that gives x write to `place`, if it may. Else x is copied there. */
static value_id move_value(program *p, value_id x, value place) {
    const value *v = value_of(p, x);
    if (v->space != SPACE_ARENA || (v->type_is_fixed && v->type != place.type)) x = program_map(p, FN_COPY, x, 0);
    place.producer = value_of(p, x)->producer;
    if (x) *value_of(p, x) = place;
    return x;
}

void write_part(builder *b, int operand, int64_t first, value_id x) {
    program *p = b->program;
    if (can_be_value(b, operand, value_of(p, x)->cols))
        move_value(p, x, within_operand(b, operand, first, *value_of(p, x)));
    else
        program_emit(p, (op){OP_STORE, {x}, .index = add_transfer(b, operand, first, x)});
}

void write_result(builder *b, int operand, value_id x) {
    if (is_given(b, operand)) write_part(b, operand, 0, x);
}

value_id as_factor(builder *b, value_id x) {
    if (x) value_of(b->program, program_keep_exact(b->program, x))->type = b->device->target.narrow;
    return x;
}

/* A model's updates keep the CPU's packed form fresh. Here each call has to make it. */
value_id as_weights(builder *b, value_id x, int64_t taps) {
    program *p = b->program;
    if (x) value_of(p, x)->taps = taps;
    if (!b->device->target.packs_transposed) return x;
    value weights = *value_of(p, x), packed = transposed_form(weights);
    weights.space = SPACE_WEIGHTS;
    weights.type_is_fixed = true;
    weights.offset = weights.packed_offset = 0;
    b->uses->weight_bytes = round_up(value_bytes(&weights), ARENA_ALIGNMENT);
    b->uses->packed_bytes = round_up(value_bytes(&packed), ARENA_ALIGNMENT);
    x = move_value(p, x, weights);
    return program_emit(p, (op){OP_PACK, {x}, .out = {program_copy_value(p, weights)}});
}

static void set_field(char *config, const field *f, const setting *s) {
    void *member = config + f->offset;
    if (f->kind == FIELD_NUMBER) *(double *)member = s->number;
    if (f->kind == FIELD_FLAG) *(bool *)member = s->whole[0];
    if (f->kind == FIELD_CHOICE) *(int *)member = (int)s->whole[0];
    if (f->kind == FIELD_INTEGER) *(int64_t *)member = s->whole[0];
    if (f->kind == FIELD_PAIR) memcpy(member, s->whole, sizeof s->whole);
}

static layer_query query_of(const lone_layer *l) {
    return (layer_query){l->type, l->config, l->inputs, l->input_count, l->batch};
}

wick_status layer_begin(lone_layer *l, const layer_type *type, const setting *settings, const wick_shape *inputs,
                        int count, int64_t batch) {
    *l = (lone_layer){type, .input_count = count, .batch = batch};
    if (type->config_size > sizeof l->config) return REFUSE("the layer '%s' has too many settings", type->name);
    memcpy(l->inputs, inputs, (size_t)count * sizeof *inputs);
    fields_set_fallbacks(type->fields, l->config);
    for (const setting *s = settings; s && s->key; s++)
        for (const field *f = type->fields; f->key; f++)
            if (!strcmp(f->key, s->key)) set_field(l->config, f, s);
    TRY(fields_check(type->fields, l->config));
    layer_query query = query_of(l);
    TRY(type->infer(&query, &l->output));
    if (type->declare) type->declare(&query, l->parameters);
    return WICK_OK;
}

value_id layer_emit(builder *b, const lone_layer *l, const value_id *inputs, const value_id *parameters) {
    return l->type->lower(&(layer_call){query_of(l), b->program, inputs, parameters, l->output});
}
