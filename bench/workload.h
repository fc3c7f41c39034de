/* A workload of workloads.json as a graph and data that can be learned. */
#pragma once

#include "program.h"

typedef struct {
    wick_graph *graph;
    wick_buffer arrays[2]; /* inputs and targets, on the host */
    int64_t batch;
    wick_optimizer optimizer;
} workload;

/* False for an unknown family. Real inputs are made in `input_type`, float32 or bfloat16. */
bool workload_make(workload *w, json_t *spec, wick_type input_type);
void workload_free(workload *w);
