/* How the general ops see a tensor's axes. Each form takes the 16 bytes of a chain step's scalars. */
#pragma once

#include <stdint.h>

typedef enum {
    ALONG_SLICE,  /* place i of the result is place first + i of the operand, or 0 outside it */
    ALONG_REPEAT, /* of an axis of length 1 */
    ALONG_BATCH,  /* the same, of a value without a batch for every sample */
    ALONG_SUM,
    ALONG_MAX
} along_kind;

/* An axis of length `from` becomes one of length `to`. Along rows, each of its places has `inner` rows. */
typedef struct {
    int32_t from, to, inner, first;
} axis_form;

/* The operand is (anything, first, between, second, inner), and the result has `first` and `second` swapped. */
typedef struct {
    int32_t first, between, second, inner;
} swap_form;
