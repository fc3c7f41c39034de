#include "core/options.h"
#include "layers/layers.h"

typedef struct {
    int64_t ignore;
} entropy_config;

/* Stands for no label at all. Float32 holds every number up to it. */
enum { IGNORE_NONE = -(1 << 24) };

static const field fields[] = {
    {FIELD(entropy_config, ignore, FIELD_INTEGER), IGNORE_NONE, -IGNORE_NONE, .fallback = IGNORE_NONE}, {0}};

static wick_status infer(const layer_query *query, wick_shape *output) {
    wick_shape leading = query->inputs[0];
    *output = loss_shape(&leading);
    leading.rank--;
    if (shapes_agree(&leading, &query->inputs[1])) return WICK_OK;
    return REFUSE("scores of %s need one label for each vector along the last axis, but the labels are %s",
                  SHAPE_TEXT(query->inputs[0]), SHAPE_TEXT(query->inputs[1]));
}

static value_id lower(const layer_call *call) {
    program *p = call->program;
    int64_t rows = matrix_rows(&call->shape, call->query.batch);
    value_id losses = program_exact_value(p, rows, 1), hits = program_exact_value(p, rows, 1);
    int64_t ignore = ((const entropy_config *)call->query.config)->ignore;
    op loss = {OP_CROSS_ENTROPY, {call->inputs[0], call->inputs[1]}, {0, losses, hits}, ignore != IGNORE_NONE,
               call->node,       .scalar = {0, (double)ignore}};
    if (loss.variant) {
        op counted = {OP_COUNTED, {call->inputs[1]}, {program_exact_value(p, rows, 1)}, .scalar = {0, (double)ignore}};
        loss.in[3] = program_column_sums(p, program_emit(p, counted));
    }
    program_emit(p, loss);
    return losses;
}

const layer_type cross_entropy_layer = {
    "cross_entropy", ROLE_LOSS,     2, 2, .label_inputs = 2, .fields = fields, .config_size = sizeof(entropy_config),
    .infer = infer,  .lower = lower};

wick_node wick_cross_entropy_sized(wick_graph *graph, wick_node logits, wick_node labels,
                                   const wick_loss_options *options, size_t size) {
    wick_loss_options chosen;
    graph_note(graph, IMPORT(chosen, options, size));
    return graph_add(graph, &cross_entropy_layer, &(entropy_config){chosen.ignores ? chosen.ignore : IGNORE_NONE},
                     (wick_node[]){logits, labels}, 2, chosen.name);
}
