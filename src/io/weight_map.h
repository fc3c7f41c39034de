/* What wick_weights_options say: which parameters go to or come from a file, under which names and in which layouts. */
#pragma once

#include "io/torch_layout.h"
#include "model/model.h"

typedef struct {
    char *name; /* in the file */
    bool is_chosen;
    file_layout layout;
} mapped_parameter;

typedef struct {
    const wick_model *model;
    wick_weights_options options;
    json_t *rules;
    node_order *orders;
    mapped_parameter *parameters;
} weight_map;

/* Close it also on failure. */
wick_status weight_map_open(weight_map *map, const wick_model *model, const wick_weights_options *options, size_t size,
                            bool for_pytorch);
void weight_map_close(weight_map *map);

/* Whether a file may hold this tensor although no parameter goes by its name. */
bool weight_map_allows_extra(const weight_map *map, const char *name);
/* Refuses an entry of `only` or `except` that matches nothing. `in_file` has the file's names as keys, or is NULL. */
wick_status weight_map_check_patterns(const weight_map *map, json_t *in_file);

/* PyTorch's batch norm has this counter beside its running statistics. */
#define BATCH_COUNTER "num_batches_tracked"
