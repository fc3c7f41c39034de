/* Model descriptions: graphs to and from JSON. */
#pragma once

#include "graph/graph.h"

wick_status graph_from_text(wick_graph **graph, const char *text, size_t length);
/* A description that spells out every name, edge and option, so that no later default can change it.
 * The caller frees *text. */
wick_status graph_to_text(const wick_graph *graph, char **text);

/* Whether a description gives a name a meaning of its own: as a "type", and as a key that any layer may have. */
bool is_built_in_type(const char *name);
bool is_common_key(const char *name);
