#include "model/quantized.h"

#include "plan/passes.h"

/* Beyond this many inputs, a sum could leave int32. */
enum { MAX_INPUTS_OF_UNIT = INT32_MAX / (127 * 127) };

/* The weights lie where their packed form would, and their scales behind all of those, four times as densely. */
int64_t quantized_bytes(const wick_model *model) { return model->packed_bytes + model->packed_bytes / 4; }

static bool has_int8_form(const value *weights) {
    return weights->space == SPACE_WEIGHTS && weights->packed_offset >= 0 && !weights->taps &&
           weights->cols <= MAX_INPUTS_OF_UNIT;
}

/* Tensor cores read rows of 16 bytes. */
static value_id int8_like(program *p, value other, space s, int64_t offset) {
    return program_copy_value(p,
                              (value){other.rows, other.cols, round_up(other.cols, 16), .parts = 1, .type = WICK_INT8,
                                      .type_is_fixed = true, .space = s, .offset = offset, .packed_offset = -1});
}

static value_id scales_of(const wick_model *model, program *p, value weights) {
    return program_value_at(p, SPACE_QUANTIZED, model->packed_bytes + weights.packed_offset / 4, weights.rows);
}

void quantize_products(const wick_model *model, program *p) {
    op_list old = rewrite_begin(p);
    FOR_EACH (o, old) {
        value x = *value_of(p, o->in[0]), weights = *value_of(p, o->in[1]);
        if (o->kind == OP_PRODUCT && o->transposed && has_int8_form(&weights)) {
            o->in[PRODUCT_SCALES] = program_exact_value(p, 1, x.rows);
            o->in[0] = program_emit(
                p, (op){OP_QUANTIZE, {o->in[0]}, .out = {int8_like(p, x, SPACE_ARENA, 0), o->in[PRODUCT_SCALES]}});
            o->in[1] = int8_like(p, weights, SPACE_QUANTIZED, weights.packed_offset);
            o->in[PRODUCT_WEIGHT_SCALES] = scales_of(model, p, weights);
        }
        program_emit(p, *o);
    }
    rewrite_end(p, &old);
}

wick_status quantized_refresh(wick_model *model) {
    if (model->has_fresh_int8) return WICK_OK;
    program p;
    TRY(space_reserve(model, SPACE_QUANTIZED, quantized_bytes(model)));
    TRY(program_init(&p, model->device->real));
    for (int i = 0; i < parameter_count(model); i++) {
        value weights = parameter_value(model, i, SPACE_WEIGHTS);
        if (!has_int8_form(&weights)) continue;
        op quantize = {OP_QUANTIZE, .in = {program_copy_value(&p, weights)}};
        quantize.out[0] = int8_like(&p, weights, SPACE_QUANTIZED, weights.packed_offset);
        quantize.out[1] = scales_of(model, &p, weights);
        program_emit(&p, quantize);
    }
    TRY(model_run_program(model, &p, NULL, 0));
    model->has_fresh_int8 = true;
    return WICK_OK;
}
