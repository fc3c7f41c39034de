#include "graph/slopes.h"

#include <math.h>

static value_id times(program *p, value_id a, value_id b) { return program_map(p, FN_MULTIPLY, a, b); }

/* constant + factor * x^2 */
static value_id parabola(program *p, value_id x, double factor, double constant) {
    return program_affine(p, times(p, x, x), factor, constant);
}

/* The share of a minimum's or maximum's gradient for one operand: half where they tie. */
static value_id winning_share(program *p, const op *o, value_id gradient, int operand) {
    int higher = o->variant == FN_MAX ? operand : !operand;
    return times(p, gradient, program_map(p, FN_STEP, o->in[higher], o->in[!higher]));
}

value_id first_operand_gradient(program *p, const op *o, value_id gradient) {
    const value_id INPUT = o->in[0], OUTPUT = o->out[0];
    switch ((function)o->variant) {
#define X(name, source)                                                                                        \
    case FN_##name:                                                                                            \
    case FN_##name##_SLOPE:                                                                                    \
        return program_map_with(p, FN_##name##_SLOPE, gradient, o->variant == FN_##name ? (source) : o->in[1], \
                                o->scalar[0], o->scalar[1]);
        ACTIVATIONS(X)
#undef X
    case FN_AFFINE: return program_affine(p, gradient, o->scalar[0], 0);
    case FN_MULTIPLY:
    case FN_DIVIDE: return program_map(p, (function)o->variant, gradient, o->in[1]);
    case FN_MIN:
    case FN_MAX: return winning_share(p, o, gradient, 0);
    case FN_SQRT: return program_affine(p, program_map(p, FN_DIVIDE, gradient, OUTPUT), 0.5, 0);
    case FN_EXP: return times(p, gradient, OUTPUT);
    case FN_LOG: return program_map(p, FN_DIVIDE, gradient, INPUT);
    default: return gradient;
    }
}

/* Of x * sigmoid(u), with u = linear * x + cubic * x^3: sigmoid'(u) * (2u' + x * ((1 - 2 sigmoid(u)) * u'^2 + u'')). */
static value_id gated_curvature(program *p, value_id x, double linear, double cubic) {
    value_id gate = program_map(p, FN_SIGMOID, times(p, x, parabola(p, x, cubic, linear)), 0);
    value_id rise = parabola(p, x, 3 * cubic, linear), bend = times(p, times(p, rise, rise), x);
    bend = times(p, program_affine(p, gate, -2, 1), bend);
    value_id sum = program_map(p, FN_ADD, bend, parabola(p, x, 12 * cubic, 2 * linear));
    return program_map(p, FN_SIGMOID_SLOPE, sum, gate);
}

/* How a slope changes with the input or output that it is computed from; 0 for a function of straight pieces. */
static value_id curvature(program *p, const op *o) {
    value_id x = o->in[1];
    double frequency = M_PI * o->scalar[0], gelu_gain = sqrt(8 / M_PI);
    switch ((function)o->variant) {
    case FN_SIGMOID_SLOPE: return program_affine(p, x, -2, 1);
    case FN_TANH_SLOPE: return program_affine(p, x, -2, 0);
    case FN_SWISH_SLOPE: return gated_curvature(p, x, 1, 0);
    case FN_GELU_TANH_SLOPE: return gated_curvature(p, x, gelu_gain, 0.044715 * gelu_gain);
    case FN_GELU_SLOPE: {
        value_id density = program_map(p, FN_EXP, parabola(p, x, -0.5, -0.5 * log(2 * M_PI)), 0);
        return times(p, density, parabola(p, x, -1, 2));
    }
    case FN_SINE_SLOPE:
        return program_affine(p, program_map_with(p, FN_SINE, x, 0, o->scalar[0], 0), -frequency * frequency, 0);
    case FN_SOFTPLUS_SLOPE: {
        value_id gate = program_map(p, FN_SIGMOID, x, 0);
        return times(p, gate, program_affine(p, gate, -1, 1));
    }
    case FN_ELU_SLOPE: return program_affine(p, program_map(p, FN_RELU_SLOPE, program_filled_like(p, x, 1), x), -1, 1);
    default: return 0;
    }
}

value_id second_operand_gradient(program *p, const op *o, value_id gradient) {
    switch ((function)o->variant) {
    case FN_ADD: return gradient;
    case FN_SUBTRACT: return program_affine(p, gradient, -1, 0);
    case FN_MULTIPLY: return times(p, gradient, o->in[0]);
    case FN_DIVIDE: return program_affine(p, program_map(p, FN_DIVIDE, times(p, gradient, o->out[0]), o->in[1]), -1, 0);
    case FN_MIN:
    case FN_MAX: return winning_share(p, o, gradient, 1);
    default: {
        value_id change = curvature(p, o);
        /* The inner product is the same in every walk through this op. */
        return change ? times(p, gradient, times(p, o->in[0], change)) : 0;
    }
    }
}
