#include "optim/muon.h"

#include <float.h>
#include <math.h>

/* Each round of Newton-Schulz takes a singular value s to A s + B s^3 + C s^5. The numbers are PyTorch's. */
enum { ROUNDS = 5 };
static const double A = 3.4445, B = -4.7750, C = 2.0315, LEAST_NORM = 1e-7;
/* Below this, the squares of any matrix have a finite sum. */
static const double LARGEST_VALUE = 1e12;

static int64_t cols_of(const program *p, const muon_matrix *m) {
    return value_of(p, m->result)->rows * value_of(p, m->result)->cols / m->rows;
}

/* Its singular values are then at most 1. */
static value_id normalized(program *p, value_id x) {
    int32_t cols = (int32_t)value_of(p, x)->cols;
    x = program_exact_map(p, FN_CLAMP, x, 0, -LARGEST_VALUE, LARGEST_VALUE);
    value_id rows = program_along(p, program_exact_map(p, FN_MULTIPLY, x, x, 0, 0), ALONG_SUM, (axis_form){cols, 1});
    value_id norm = program_exact_map(p, FN_SQRT, program_column_sums(p, program_keep_exact(p, rows)), 0, 0, 0);
    norm = program_along(p, program_exact_map(p, FN_CLAMP, norm, 0, LEAST_NORM, FLT_MAX), ALONG_REPEAT,
                         (axis_form){1, cols});
    return program_map(p, FN_DIVIDE, x, program_keep_exact(p, norm));
}

/* left * right + share * addend */
static value_id product_plus(program *p, value_id left, value_id right, double share, value_id addend) {
    value_id scaled = program_affine(p, addend, share, 0);
    value_id product = program_emit(p, (op){OP_PRODUCT, {left, right}, .out = {program_value_like(p, addend)}});
    return program_map(p, FN_ADD, product, scaled);
}

/* All matrices go through a round together, so that their Gram matrices share a launch. */
static void emit_round(program *p, muon_matrix *matrices, int count) {
    int first_gram = p->ops.count;
    for (const muon_matrix *m = matrices; m < matrices + count; m++) {
        int64_t side = value_of(p, m->direction)->cols;
        program_emit(p, (op){OP_OUTER, {m->direction, m->direction}, .out = {program_exact_value(p, side, side)}});
    }
    for (int i = 0; i < count && !p->failed; i++) {
        value_id gram = p->ops.items[first_gram + i].out[0], x = matrices[i].direction;
        matrices[i].direction = product_plus(p, x, product_plus(p, program_affine(p, gram, C, 0), gram, B, gram), A, x);
    }
}

/* A wide matrix is worked on as its transpose, whose Gram matrix is the smaller. */
void emit_orthogonal_directions(program *p, muon_matrix *matrices, int count) {
    for (muon_matrix *m = matrices; m < matrices + count && !p->failed; m++) {
        m->direction = program_reshape(p, normalized(p, m->direction), m->rows, cols_of(p, m));
        if (m->rows < cols_of(p, m)) m->direction = program_transpose_each(p, m->direction, m->rows);
    }
    for (int round = 0; round < ROUNDS; round++) emit_round(p, matrices, count);
    for (const muon_matrix *m = matrices; m < matrices + count && !p->failed; m++) {
        int64_t cols = cols_of(p, m);
        value_id x = m->rows < cols ? program_transpose_each(p, m->direction, cols) : m->direction;
        x = program_reshape(p, x, value_of(p, m->result)->rows, value_of(p, m->result)->cols);
        x = program_exact_map(p, FN_AFFINE, x, 0, sqrt(fmax(1, (double)m->rows / (double)cols)), 0);
        program_emit(p, (op){OP_COLLECT, {x}, {m->result}, .variant = COLLECT_UNCHECKED}); /* it clears the padding */
    }
}
