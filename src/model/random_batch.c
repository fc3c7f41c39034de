#include "model/random_batch.h"

#include <math.h>
#include <stdlib.h>

double next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (double)(*state >> 11) * 0x1p-53;
}

/* The fewest classes that any reader of some labels has. */
static int64_t classes_for(const wick_graph *graph, int labels, int64_t length) {
    int64_t classes = INT32_MAX;
    FOR_EACH (n, graph->nodes)
        if (node_labels(graph, n) == labels) classes = smaller(classes, node_label_limit(graph, n));
    return classes == WICK_VARIABLE ? length : classes;
}

wick_status draw_batch(const wick_model *model, const request *r, wick_type type, uint64_t *random, wick_data *batch) {
    const wick_graph *graph = model->graph;
    for (int position = 0; position < graph->inputs.count; position++) {
        int index = graph->inputs.items[position];
        wick_shape sample = input_shape(model, r, position), shape = shape_with_batch(&sample, r->batch);
        int64_t count = shape_size(&shape);
        void *numbers = calloc((size_t)count, wick_type_size(type));
        if (!numbers) return NO_MEMORY();
        double classes =
            node_at(graph, index)->type->role == ROLE_LABELS ? (double)classes_for(graph, index, r->lengths[0]) : 0;
        for (int64_t i = 0; i < count; i++) {
            double number = classes > 0 ? floor(next_random(random) * classes) : 4 * next_random(random) - 2;
            if (type == WICK_FLOAT64)
                ((double *)numbers)[i] = number;
            else
                ((float *)numbers)[i] = (float)number;
        }
        TRY(data_append(batch, (wick_buffer){.data = numbers, .shape = shape, .type = type}));
    }
    return WICK_OK;
}
