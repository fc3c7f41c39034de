/* Sums, means and maxima. One thread takes a whole axis of an op, so a long axis is folded in stages, each of which
 * has results enough for all threads. That also keeps a long sum's rounding small. */
#include "layers/axes.h"
#include "tensor/builder.h"

enum { RESULT, X };

/* The lengths that need no stage: of the last axis, which a warp shares, and of another. */
enum { SHORT_LAST_AXIS = 512, SHORT_AXIS = 16 };
/* A stage shortens the axis by up to these factors, the larger where that leaves so many results. */
enum { LEAST_FOLD = 8, MOST_FOLD = 128, RESULTS_TO_FILL_A_GPU = 1 << 20 };
/* The row that gives each thread of a block one group. */
enum { BLOCK_ROW = 2048 };
/* A long axis is split into a multiple of a power of two with a factor of this many bits, and the rest. */
enum { ODD_FACTOR_BITS = 6, UNSPLIT_AXIS = 4096 };

/* Values as (outer, length, inner). They are still the operand's, from `first` on, while `folded` is 0. */
typedef struct {
    int64_t outer, length, inner, first;
    value_id folded;
} stretch;

/* The factor for the next stage, which has to leave whole groups of columns; 1: there is no stage. */
static int64_t choose_fold(const stretch *s) {
    if (s->length <= (s->inner == 1 ? SHORT_LAST_AXIS : SHORT_AXIS)) return 1;
    int64_t wanted = smaller(larger(s->outer * s->length * s->inner / RESULTS_TO_FILL_A_GPU, LEAST_FOLD), MOST_FOLD);
    int64_t best = 1;
    for (int64_t fold = 2; fold <= MOST_FOLD && (fold <= wanted || best == 1); fold++)
        if (s->length % fold == 0 && s->length / fold * s->inner % ROW_ALIGNMENT == 0) best = fold;
    return best;
}

/* The most columns, up to BLOCK_ROW, into which `count` neighbours can be cut. */
static int64_t row_for(int64_t count) {
    for (int64_t cols = BLOCK_ROW; count > BLOCK_ROW && cols > 0; cols -= ROW_ALIGNMENT)
        if (count % cols == 0) return cols;
    return count;
}

/* Takes the stretch as (outer, places, the rest), and reduces the places. */
static wick_status reduce_places(builder *b, const layer_type *type, stretch *s, int64_t places) {
    int64_t rest = s->length / places * s->inner, cols = row_for(rest);
    wick_shape shape = rest == 1 ? WICK_SHAPE(s->outer, places) : WICK_SHAPE(s->outer, places, rest / cols, cols);
    value_id x = s->folded ? program_reshape(b->program, s->folded, matrix_rows(&shape, 1), shape_last(&shape))
                           : read_part(b, X, s->first, &shape);
    lone_layer l;
    TRY(layer_begin(&l, type, SETTINGS({"axis", {1}}), &shape, 1, 1));
    s->folded = layer_emit(b, &l, &x, NULL);
    s->length /= places;
    return WICK_OK;
}

static wick_status reduce_stretch(builder *b, const layer_type *type, stretch s, value_id *result) {
    int64_t unit = 1;
    while (s.outer == 1 && s.length > UNSPLIT_AXIS && s.length / unit >> ODD_FACTOR_BITS) unit *= 2;
    stretch rest = {1, s.length % unit, s.inner, s.first + s.length / unit * unit * s.inner};
    s.length -= rest.length;
    for (int64_t fold; !b->program->failed && (fold = choose_fold(&s)) > 1 && fold < s.length;)
        TRY(reduce_places(b, type, &s, fold));
    TRY(reduce_places(b, type, &s, s.length));
    *result = s.folded;
    if (!rest.length) return WICK_OK;
    TRY(reduce_stretch(b, type, rest, result));
    *result = program_map(b->program, type == &max_layer ? FN_MAX : FN_ADD, s.folded, *result);
    return WICK_OK;
}

static wick_status build_reduction(builder *b) {
    const layer_type *type = b->call->operation->layer;
    int64_t axis = b->call->settings.whole[0];
    wick_shape shape = axis == WICK_ALL_AXES ? WICK_SHAPE(shape_size(shape_of(b, X))) : *shape_of(b, X);
    if (axis == WICK_ALL_AXES) axis = 0;
    TRY(check_axis(&shape, axis));
    lone_layer l;
    TRY(layer_begin(&l, type, SETTINGS({"axis", {axis}}), &shape, 1, 1));
    TRY(check_operand(b, RESULT, &l.output));
    axis = from_start(axis, shape.rank);
    stretch all = {shape_size(&shape) / shape_size_from(&shape, axis), shape.dims[axis],
                   shape_size_from(&shape, axis + 1)};
    value_id result;
    TRY(reduce_stretch(b, type == &mean_layer ? &sum_layer : type, all, &result));
    if (type == &mean_layer) result = program_affine(b->program, result, 1.0 / (double)all.length, 0);
    write_result(b, RESULT, result);
    return WICK_OK;
}

#define REDUCTION_CALL(name)                                                                    \
    wick_status wick_tensor_##name(wick_tensor *result, const wick_tensor *x, int axis) {       \
        static const operation o = {                                                            \
            "wick_tensor_" #name, {"result", "x"}, build_reduction, 1, .layer = &name##_layer}; \
        return run_call(&o, OPERANDS(result, x), (call_settings){{axis}});                      \
    }

REDUCTION_CALL(sum)
REDUCTION_CALL(mean)
REDUCTION_CALL(max)
