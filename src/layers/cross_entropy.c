/* Cross-entropy against labels or probabilities. Only the plain form is an op; the others are put together. */
#include "core/options.h"
#include "layers/losses.h"

typedef struct {
    int64_t ignore;
    double smoothing;
    bool class_weights; /* they are the last input */
} entropy_config;

/* Stands for no label at all. Float32 holds every number up to it. */
enum { IGNORE_NONE = -(1 << 24) };

/* Probabilities have all but the first. */
static const field fields[] = {
    {FIELD(entropy_config, ignore, FIELD_INTEGER), IGNORE_NONE, -IGNORE_NONE, .fallback = IGNORE_NONE},
    {FIELD(entropy_config, smoothing, FIELD_NUMBER), 0, 1},
    {FIELD(entropy_config, class_weights, FIELD_FLAG)},
    {0}};

static bool has_sample_weights(const layer_query *query) {
    return query->input_count - ((const entropy_config *)query->config)->class_weights > SAMPLE_WEIGHTS;
}

static wick_status infer(const layer_query *query, wick_shape *output) {
    bool has_class_weights = ((const entropy_config *)query->config)->class_weights;
    wick_shape classes = WICK_SHAPE(shape_last(&query->inputs[0]));
    if (query->input_count == (has_class_weights ? 2 : 4))
        return REFUSE("its inputs are scores, targets, maybe sample weights and, if it has them, class_weights");
    if (has_class_weights && !shapes_agree(&classes, &query->inputs[query->input_count - 1]))
        return REFUSE("its class weights are %s, but must be %s", SHAPE_TEXT(query->inputs[query->input_count - 1]),
                      SHAPE_TEXT(classes));
    TRY(query->type->label_inputs
            ? infer_labelled(query, output)
            : infer_same_shape(&(layer_query){.inputs = query->inputs, .input_count = 2}, output));
    *output = loss_shape(output);
    return has_sample_weights(query) ? check_sample_weights(&query->inputs[SAMPLE_WEIGHTS], output) : WICK_OK;
}

/* In the scores' shape, or 0. As in PyTorch, they get no gradient. */
static value_id class_weights_of(const layer_call *call) {
    int last = call->query.input_count - 1;
    if (!((const entropy_config *)call->query.config)->class_weights) return 0;
    value_id weights = program_map(call->program, FN_DETACH, call->inputs[last], 0);
    return broadcast(call->program, weights, &call->query.inputs[last], &call->query.inputs[0]);
}

static value_id times_if_given(program *p, value_id x, value_id factor) {
    return factor ? program_map(p, FN_MULTIPLY, x, factor) : x;
}

/* -scale * the sum of each row's log-probabilities times [targets] and [weights]. */
static value_id surprise(program *p, value_id scores, value_id targets, value_id weights, double scale) {
    value_id terms = times_if_given(p, times_if_given(p, log_softmax_rows(p, scores), targets), weights);
    return program_affine(p, reduce_rows(p, program_keep_exact(p, terms), ALONG_SUM), -scale, 0);
}

static value_id finish(const layer_call *call, value_id losses, value_id total) {
    return as_loss(call, has_sample_weights(&call->query) ? weigh_samples(call, losses) : losses, total);
}

static value_id lower_labelled(const layer_call *call) {
    program *p = call->program;
    const entropy_config *config = call->query.config;
    value_id scores = call->inputs[0], labels = call->inputs[1], counted = 0;
    int64_t rows = matrix_rows(&call->shape, call->query.batch);
    value_id losses = program_exact_value(p, rows, 1), hits = program_exact_value(p, rows, 1);
    op loss = {OP_CROSS_ENTROPY,  {scores, labels},
               {0, losses, hits}, config->ignore != IGNORE_NONE,
               call->node,        .scalar = {0, (double)config->ignore}};
    if (loss.variant) {
        counted = program_emit(
            p, (op){OP_COUNTED, {labels}, {program_exact_value(p, rows, 1)}, .scalar = {0, loss.scalar[1]}});
        loss.in[3] = program_column_sums(p, counted);
    }
    program_emit(p, loss);
    if (call->query.input_count == 2 && config->smoothing == 0) return losses;

    value_id weights = class_weights_of(call), total = loss.in[3];
    if (weights) {
        value_id own = program_emit(p, (op){OP_PICK, {labels, weights}, .out = {program_exact_value(p, rows, 1)}});
        own = program_keep_exact(p, times_if_given(p, own, counted));
        losses = program_map(p, FN_MULTIPLY, losses, own);
        total = program_column_sums(p, own);
    }
    if (config->smoothing > 0) {
        value_id spread = surprise(p, scores, 0, weights, config->smoothing / (double)value_of(p, scores)->cols);
        losses = program_affine(p, losses, 1 - config->smoothing, 0);
        losses = program_map(p, FN_ADD, losses, times_if_given(p, spread, counted));
    }
    return finish(call, losses, total);
}

static value_id lower_soft(const layer_call *call) {
    program *p = call->program;
    double smoothing = ((const entropy_config *)call->query.config)->smoothing;
    value_id targets = call->inputs[1];
    if (smoothing > 0)
        targets = program_affine(p, targets, 1 - smoothing, smoothing / (double)value_of(p, targets)->cols);
    return finish(call, surprise(p, call->inputs[0], targets, class_weights_of(call), 1), 0);
}

const layer_type cross_entropy_layer = {"cross_entropy",
                                        ROLE_LOSS,
                                        2,
                                        4,
                                        .label_inputs = 2,
                                        .fields = fields,
                                        .config_size = sizeof(entropy_config),
                                        .infer = infer,
                                        .lower = lower_labelled};
const layer_type soft_cross_entropy_layer = {
    "soft_cross_entropy", ROLE_LOSS,          2, 4, .fields = fields + 1, .config_size = sizeof(entropy_config),
    .infer = infer,       .lower = lower_soft};

wick_node wick_cross_entropy_sized(wick_graph *graph, wick_node logits, wick_node labels,
                                   const wick_loss_options *options, size_t size) {
    wick_loss_options chosen;
    graph_note(graph, IMPORT(chosen, options, size));
    bool is_soft = graph_has_node(graph, labels) && node_at(graph, labels.id - 1)->type->role != ROLE_LABELS;
    if (is_soft && chosen.ignores) graph_note(graph, REFUSE("probabilities have no label to ignore"));
    if (chosen.delta != 0) graph_note(graph, REFUSE("only the Huber loss has a delta"));
    wick_node inputs[4] = {logits, labels};
    int count = 2;
    if (chosen.sample_weights.id) inputs[count++] = chosen.sample_weights;
    if (chosen.class_weights.id) inputs[count++] = chosen.class_weights;
    entropy_config config = {chosen.ignores ? chosen.ignore : IGNORE_NONE, chosen.smoothing,
                             chosen.class_weights.id != 0};
    return graph_add(graph, is_soft ? &soft_cross_entropy_layer : &cross_entropy_layer, &config, inputs, count,
                     chosen.name);
}
