/* Turns the part of a graph that a request needs into forward ops. */
#pragma once

#include "model/model.h"

typedef struct {
    value_id rows;    /* written by a loss op */
    value_id hits;    /* 0 without labels */
    value_id counted; /* how many rows count; 0: all */
    double weight;    /* of each row */
    double seed;      /* the same, for the backward pass */
    double row_count;
} loss_term;

typedef struct {
    const wick_model *model;
    const request *request;
    program *program;
    wick_shape *shapes;   /* for each node */
    value_id *nodes;      /* for each node */
    value_id *parameters; /* for each parameter; 0 if no op reads it */
    bool *needed;         /* for each node */
    value_id outputs[MAX_OUTPUTS];
    loss_term losses[MAX_LOSSES];
    int loss_count;
    token_cache cache;
    /* For the parts in assembly.h. */
    value_id inverse_scale;  /* 0: gradients are not scaled */
    value_id earlier_factor; /* for the gradients of earlier calls; 0: they stay as they are */
    value_id accumulated;    /* the rows that count in this batch and those */
    int first_collect;
    int64_t totals_bytes;
} lowering;

/* Call lowering_end afterwards, also on failure. */
wick_status lower_forward(lowering *l, const wick_model *model, const request *r, program *p);
void lowering_end(lowering *l);
