#include "layers/axes.h"

static wick_shape with_matrix(wick_shape shape, int64_t rows, int64_t cols) {
    shape.dims[shape.rank - 2] = rows;
    shape.dims[shape.rank - 1] = cols;
    return shape;
}

static int64_t matrix_height(const wick_shape *shape) { return shape->rank > 1 ? shape->dims[shape->rank - 2] : 1; }

static wick_status infer(const layer_query *query, wick_shape *output) {
    const wick_shape *a = &query->inputs[0], *b = &query->inputs[1];
    if (a->rank && b->rank > 1 && (a->rank > 1 || b->rank == 2) &&
        shapes_agree(&WICK_SHAPE(shape_last(a)), &WICK_SHAPE(matrix_height(b)))) {
        wick_shape stacks[] = {with_matrix(shape_of_rank(a, 2), matrix_height(a), 1),
                               with_matrix(*b, 1, shape_last(b))};
        bool broadcasts = !infer_broadcast(&(layer_query){.inputs = stacks, .input_count = 2}, output);
        if (a->rank == 1) *output = shape_without_batch(output);
        if (broadcasts) return WICK_OK;
    }
    return REFUSE("%s cannot be multiplied by %s", SHAPE_TEXT(*a), SHAPE_TEXT(*b));
}

/* The weights, if an input is one matrix of them that has been repeated for the batch; else 0. */
static value_id weights_behind(const layer_call *call, int input) {
    const op *source = program_producer(call->program, call->inputs[input]);
    bool is_repeated = source && source->kind == OP_ALONG_ROWS && source->variant == ALONG_BATCH;
    if (!is_repeated || call->query.inputs[input].rank != 2) return 0;
    return value_of(call->program, source->in[1])->space == SPACE_WEIGHTS ? source->in[1] : 0;
}

static value_id product(program *p, value_id x, value_id weights, int64_t cols, bool transposed) {
    value_id result = program_value(p, value_of(p, x)->rows, cols);
    return program_emit(p, (op){OP_PRODUCT, {x, weights}, {result}, .transposed = transposed});
}

static value_id lower(const layer_call *call) {
    program *p = call->program;
    const wick_shape *a = &call->query.inputs[0], *b = &call->query.inputs[1];
    int64_t rows = matrix_height(a), inner = shape_last(a), cols = shape_last(b);
    if (weights_behind(call, 1)) return product(p, call->inputs[0], weights_behind(call, 1), cols, false);
    if (weights_behind(call, 0)) {
        value_id turned = program_transpose_each(p, call->inputs[1], inner);
        return program_transpose_each(p, product(p, turned, weights_behind(call, 0), rows, true), cols);
    }
    if (b->rank == 2) return program_matmul(p, call->inputs[0], call->inputs[1], matrix_rows(a, 1));
    wick_shape left = with_matrix(call->shape, rows, inner), right = with_matrix(call->shape, inner, cols);
    value_id stacked = broadcast(p, call->inputs[0], a, &left);
    return program_matmul(p, stacked, broadcast(p, call->inputs[1], b, &right), rows);
}

const layer_type matmul_layer = {"matmul", ROLE_LAYER, 2, 2, .has_derivative = true, .infer = infer, .lower = lower};

wick_node wick_matmul(wick_graph *graph, wick_node a, wick_node b) {
    return graph_add(graph, &matmul_layer, NULL, (wick_node[]){a, b}, 2, NULL);
}
