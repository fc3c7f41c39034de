/* A layer type whose code is the user's. */
#pragma once

#include "custom/registry.h"

typedef struct {
    registered_type entry;
    wick_layer_definition definition; /* its texts are the copies below, and those after the struct */
    int parameter_count;
    identifier parameter_names[WICK_MAX_LAYER_PARAMETERS], setting_names[WICK_MAX_LAYER_SETTINGS];
    field fields[WICK_MAX_LAYER_SETTINGS + 2];
} custom_type;

/* The places of a call's operands. The first ones are those of an OP_CALL's inputs. */
enum {
    FIRST_PARAMETER = WICK_MAX_LAYER_INPUTS,
    LAYER_OUTPUT = FIRST_PARAMETER + WICK_MAX_LAYER_PARAMETERS,
    LAYER_OUTPUT_GRADIENT,
    FIRST_GRADIENT,
    LAYER_OPERANDS = FIRST_GRADIENT + LAYER_OUTPUT
};

/* What a node's code is specialised to. The batch is no part of it. */
typedef struct {
    wick_shape shapes[LAYER_OUTPUT + 1];
    wick_type real;
} layer_form;

/* The shape of any of the operands. */
static inline const wick_shape *operand_shape(const layer_form *form, int place) {
    return &form->shapes[place >= FIRST_GRADIENT ? place - FIRST_GRADIENT : smaller(place, LAYER_OUTPUT)];
}

/* layer_calls.c. The node keeps what its ops refer to in its memo. */
value_id custom_emit(const layer_call *call, const layer_form *form);
void custom_forget(void *memo);

/* layer_source.c. The one argument of a layer's kernels, and the whole source for a form, which the caller frees. */
typedef struct {
    struct {
        void *data;
        int64_t rows;
    } operands[LAYER_OPERANDS];
    int64_t batch, training;
} layer_argument;

wick_status custom_source(const custom_type *type, const layer_form *form, const double *settings, char **source);
