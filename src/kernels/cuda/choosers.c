#include "kernels/cuda/choosers.h"

const kernel_choosers *kernels_for(const target *t) {
#define X(narrow, name, ...) CHOOSER_NAME(narrow, name),
    static const kernel_choosers tf32 = { CHOOSERS(X, tf32) };
    static const kernel_choosers by_type[] = {[WICK_FLOAT32] = {CHOOSERS(X, f32)},
                                              [WICK_FLOAT64] = {CHOOSERS(X, f64)},
                                              [WICK_FLOAT16] = {CHOOSERS(X, f16)},
                                              [WICK_BFLOAT16] = {CHOOSERS(X, bf16)}};
#undef X
    return t->rounds_to_tf32 ? &tf32 : &by_type[t->narrow];
}
