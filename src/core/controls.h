/* What steers a run, and what it leaves behind besides tensors. The host and the kernels of both back ends share it. */
#pragma once

#include <stdint.h>
#include <wick/optimizer.h>

enum { MAX_OPTIMIZERS = 8, MAX_LOSSES = 16, SQUARE_PARTS = 256 };

/* Where a run stands. A replay of several steps adds its own offset to each count. */
typedef struct {
    uint64_t seed;
    uint64_t run;   /* every run of a plan has a new number, from 1, which tags its alarm */
    uint64_t step;  /* updates attempted before this one */
    uint64_t draws; /* forward passes in training before this one: the random counter */
    uint64_t epoch;
    uint64_t position; /* samples before this batch, from the start of that epoch; it may reach into later ones */
} run_clock;

/* Where an op's random numbers are: its elements count from `first`, which is not 0 in a later part of a batch. */
typedef struct {
    int32_t stream;
    uint32_t first;
} draw_origin;

/* How a batch is picked from bound arrays. */
typedef struct {
    uint32_t samples; /* in the data set; 0: the arrays are the batch */
    uint32_t batch;
    uint32_t shuffle;
} sample_order;

/* The highest level raised in a run decides about its update. */
typedef enum {
    ALARM_NONE,
    ALARM_LARGE, /* an operand of a weight gradient is large enough that the gradient might overflow */
    ALARM_NOT_FINITE,
    ALARM_BAD_LABEL
} alarm_level;

typedef struct {
    wick_optimizer settings;
    double log_beta1, log_beta2;
} optimizer_controls;

typedef struct {
    double loss, weight; /* the sum of each batch's loss times its weight: the rows that count in its first loss */
    double samples, hits, labels;
} tally;

/* Training keeps both its latest batch and a running sum. */
typedef enum { TALLY_LAST, TALLY_TRAINING, TALLY_EVALUATION, TALLY_COUNT } tally_slot;

typedef struct {
    uint64_t level;   /* an alarm_level; 0 while there is nothing to report */
    uint64_t step;    /* from 1; 0: in an evaluation */
    uint64_t label;   /* the loss's node in the high half, the label in the low */
    uint64_t skipped; /* whether the run had an update to skip */
} fault_record;

/* A number that ops can read and write as a value of one row and column. */
typedef union __attribute__((aligned(64))) {
    float f32[8];
    double f64[8];
} state_number;

/* Under f16, gradients are multiplied by a power of two. It is halved when one overflows, and doubled after a stretch
 * without that. */
enum { FIRST_LOSS_SCALE = 1 << 10, MAX_LOSS_SCALE = 1 << 24, LOSS_SCALE_PATIENCE = 1000 };

typedef struct {
    state_number inverse; /* in float32 */
    uint64_t sound_steps; /* since it last changed */
} loss_scale;

/* Lives in the device's memory. */
typedef struct {
    uint64_t alarm; /* run * 4 + level, so that it never needs clearing */
    uint64_t bad_label;
    run_clock replay_clock;
    uint64_t missed[MAX_OPTIMIZERS]; /* steps in which an optimizer did not update */
    optimizer_controls optimizers[MAX_OPTIMIZERS];
    tally tallies[TALLY_COUNT];
    fault_record fault;
    loss_scale loss_scale;
    state_number accumulated;     /* the rows that count in the gradients which wick_accumulate has added up */
    double squares[SQUARE_PARTS]; /* their sum is the square of the norm that is clipped */
} device_state;

/* What the end of a run has to record. */
typedef struct {
    uint32_t tally;                       /* the tally_slot that the losses add to */
    uint32_t samples;                     /* 0: the run has no losses */
    uint32_t scales_loss;                 /* a step adapts the loss scale */
    uint32_t is_step;                     /* the run counts as a step */
    uint32_t optimizers, idle_optimizers; /* in a step, a bit for each that updates, and for each that does not */
} run_summary;
