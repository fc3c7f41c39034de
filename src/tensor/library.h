/* Stacks of products by the vendor's library, as an OP_CALL: see device/cuda/library.h. */
#pragma once

#include "tensor/builder.h"

/* For a context's first member. */
callee library_callee(void);
/* Emits the op if the device has a library, and that a kernel for it. */
wick_status offer_to_library(builder *b, op o, bool *is_taken);
