/* Initial weights. They are drawn on the device, each parameter from a stream of its own. */
#include "model/model.h"

#include <math.h>
#include <stdlib.h>

/* Streams from 0 belong to nodes, and -1 to shuffling. */
static int stream_of(int index) { return -2 - index; }

static op draw_op(const parameter *p) {
    wick_init init = p->init;
    double fans = (double)(p->fan_in + p->fan_out), deviation;
    switch (init.kind) {
    case WICK_INIT_CONSTANT: return (op){OP_RANDOM, .variant = RANDOM_UNIFORM, .scalar = {init.first, 0}};
    case WICK_INIT_UNIFORM:
        return (op){OP_RANDOM, .variant = RANDOM_UNIFORM, .scalar = {init.first, init.second - init.first}};
    case WICK_INIT_NORMAL: return (op){OP_RANDOM, .variant = RANDOM_NORMAL, .scalar = {init.first, init.second}};
    case WICK_INIT_XAVIER_UNIFORM:
    case WICK_INIT_XAVIER_NORMAL: deviation = init.first * sqrt(2 / fans); break;
    case WICK_INIT_KAIMING_UNIFORM:
    case WICK_INIT_KAIMING_NORMAL: deviation = sqrt(2 / (1 + init.first * init.first) / (double)p->fan_in); break;
    default: deviation = 1;
    }
    if (init.kind != WICK_INIT_XAVIER_UNIFORM && init.kind != WICK_INIT_KAIMING_UNIFORM)
        return (op){OP_RANDOM, .variant = RANDOM_NORMAL, .scalar = {0, deviation}};
    return (op){OP_RANDOM, .variant = RANDOM_UNIFORM, .scalar = {-sqrt(3) * deviation, 2 * sqrt(3) * deviation}};
}

static wick_status draw_weights(wick_model *model) {
    program p;
    TRY(program_init(&p, model->device->real));
    for (int i = 0; i < parameter_count(model); i++) {
        op draw = draw_op(parameter_at(model, i));
        draw.index = stream_of(parameter_at(model, i)->leader);
        draw.out[0] = program_copy_value(&p, parameter_value(model, i, SPACE_WEIGHTS));
        program_emit(&p, draw);
    }
    for (int i = 0; i < parameter_count(model) && !p.failed; i++) {
        value_id drawn = p.ops.items[i].out[0];
        if (model->places[i].packed_offset >= 0)
            program_emit(&p, (op){OP_PACK, {drawn}, .out = {program_copy_value(&p, *value_of(&p, drawn))}});
    }
    return model_run_program(model, &p, NULL, 0);
}

static double dot(const double *a, const double *b, int64_t length) {
    double sums[4] = {0};
    for (int64_t i = 0; i + 4 <= length; i += 4)
        for (int j = 0; j < 4; j++) sums[j] += a[i + j] * b[i + j];
    for (int64_t i = length / 4 * 4; i < length; i++) sums[0] += a[i] * b[i];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

/* Modified Gram-Schmidt. On normal draws it gives a uniformly distributed orthogonal matrix, as QR with PyTorch's sign
 * correction does. */
static void orthonormalize(double *vectors, int64_t count, int64_t length) {
    for (double *v = vectors; v < vectors + count * length; v += length) {
        for (const double *done = vectors; done < v; done += length) {
            double overlap = dot(v, done, length);
            for (int64_t i = 0; i < length; i++) v[i] -= overlap * done[i];
        }
        double scale = 1 / sqrt(dot(v, v, length));
        for (int64_t i = 0; i < length; i++) v[i] *= scale;
    }
}

static wick_status make_orthogonal(wick_model *model, int index, double *vectors, double *weights) {
    const parameter *p = parameter_at(model, index);
    int64_t rows = p->shape.dims[0], cols = shape_size(&p->shape) / rows;
    TRY(parameter_read(model, index, SPACE_WEIGHTS, WICK_FLOAT64, vectors));
    orthonormalize(vectors, smaller(rows, cols), larger(rows, cols));
    for (int64_t row = 0; row < rows; row++)
        for (int64_t col = 0; col < cols; col++)
            weights[row * cols + col] = p->init.first * vectors[rows <= cols ? row * cols + col : col * rows + row];
    return parameter_write(model, index, SPACE_WEIGHTS, WICK_FLOAT64, weights);
}

wick_status initialize_weights(wick_model *model) {
    TRY(draw_weights(model));
    for (int i = 0; i < parameter_count(model); i++) {
        const parameter *p = parameter_at(model, i);
        if (p->values) TRY(parameter_write(model, i, SPACE_WEIGHTS, WICK_FLOAT64, p->values));
        if (p->init.kind != WICK_INIT_ORTHOGONAL) continue;
        size_t size = (size_t)shape_size(&p->shape);
        double *scratch = malloc(2 * size * sizeof *scratch);
        wick_status status = scratch ? make_orthogonal(model, i, scratch, scratch + size) : NO_MEMORY();
        free(scratch);
        TRY(status);
    }
    return WICK_OK;
}
