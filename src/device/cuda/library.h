/* cuBLASLt for more than a layer's products. The op is an OP_CALL whose operands and result each hold `index` matrices.
 * Those of in0 are transposed if `variant` is set, and those of in1 with `transposed`. int8 gives int32. */
#pragma once

#include "device/device.h"

/* Also gets everything ready that the op needs. */
wick_status library_has_kernel(device *d, const program *p, const op *o, bool *has_kernel);
/* The device's context must be current. */
wick_status library_multiply_stacks(device *d, const program *p, const op *o, const run_context *run);
