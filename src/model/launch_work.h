/* What a launch has to do, by its ops' operands. */
#pragma once

#include "plan/plan.h"

typedef struct {
    double flops, bytes;
    bool multiplies; /* it has a matrix product, a convolution or attention */
} launch_work;

launch_work work_of(const plan *pl, const launch *l, const target *t);

/* Such as "load, 3 product, cross_entropy". */
void name_launch(const plan *pl, const launch *l, text_builder *text);
