#include "layers/layers.h"

/* Float32 holds nothing of a coordinate's fraction beyond this. */
enum { MAX_OCTAVES = 24 };

typedef struct {
    int64_t octaves;
} frequencies_config;

static const field fields[] = {{FIELD(frequencies_config, octaves, FIELD_INTEGER), 1, MAX_OCTAVES, .required = true},
                               {0}};

static int columns_per_input(const layer_query *query) {
    return 2 * (int)((const frequencies_config *)query->config)->octaves;
}

static wick_status infer(const layer_query *query, wick_shape *output) {
    *output = shape_of_rank(&query->inputs[0], 1);
    TRY(check_fixed_width(output));
    output->dims[output->rank - 1] *= columns_per_input(query);
    return WICK_OK;
}

static value_id lower(const layer_call *call) {
    program *p = call->program;
    value_id angles = program_keep_exact(p, new_output(call));
    program_emit(
        p, (op){OP_OCTAVES, {call->inputs[0]}, {angles}, .index = columns_per_input(&call->query), .scalar = {0.5}});
    return program_map_with(p, FN_SINE, angles, 0, 1, 0);
}

const layer_type frequencies_layer = {"frequencies",
                                      ROLE_LAYER,
                                      1,
                                      1,
                                      .fields = fields,
                                      .config_size = sizeof(frequencies_config),
                                      .has_derivative = true,
                                      .infer = infer,
                                      .lower = lower};

wick_node wick_frequencies(wick_graph *graph, wick_node x, int64_t octaves) {
    return graph_add(graph, &frequencies_layer, &(frequencies_config){octaves}, &x, 1, NULL);
}
