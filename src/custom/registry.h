/* The layer types that the program has added. They are never removed, so a pointer to one lasts. */
#pragma once

#include "graph/graph.h"

#include <wick/custom.h>

enum { MAX_IDENTIFIER_BYTES = 40 };

typedef struct {
    char text[MAX_IDENTIFIER_BYTES + 1];
} identifier;

wick_status identifier_set(identifier *id, const char *name);

/* The start of one allocation, which goes on with what the type's functions need. */
typedef struct registered_type {
    layer_type type;
    identifier name;
    int setting_count;
    const struct registered_type *next;
} registered_type;

/* The config of every registered type. */
typedef struct {
    double settings[WICK_MAX_LAYER_SETTINGS];
    bool frozen;
} custom_config;

/* Names the type and adds it. On failure the entry is still the caller's. */
wick_status registry_add(registered_type *entry, const char *name);
/* NULL if there is none, as for a NULL name. */
const layer_type *registry_find(const char *name);
