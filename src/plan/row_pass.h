/* Ops that are bound by memory alone. As a chain's only op, each has a kernel that keeps its values in registers. */
#pragma once

#include "plan/plan.h"

/* A thread has this many pieces of 16 bytes on their way. A row is held by up to a block's threads. */
enum { PASS_PIECES = 4, MAX_PASS_ROW_BYTES = 256 * PASS_PIECES * 16 };

bool can_be_row_pass(const program *p, const op *o, const target *t);
/* A large sum or maximum leaves too little for the ops around it to be worth slowing it down for them. */
bool prefers_own_launch(const program *p, const op *o, const target *t);
