/* The way from the host's C to the kernels of one precision. */
#pragma once

#include "kernels/cuda/image_arguments.h"
#include "kernels/cuda/row_pass_arguments.h"
#include "kernels/cuda/sequence_arguments.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    const void *symbol;
    int shared_bytes; /* for a tiled product: what it needs at this inner size */
} kernel_choice;

/* The clock's kernel copies run_args.clock to the state's replay_clock. Its limit of threads is this only in code that
 * has warpgroups. */
enum { WARPGROUP_THREADS = 128 };

#define CHOOSERS(X, narrow)                                                      \
    X(narrow, chain, chain_kind kind)                                            \
    X(narrow, product, tile_size size, bool transposed, int64_t inner)           \
    X(narrow, loading_product, int64_t inner)                                    \
    X(narrow, gradients, tile_size size, bool is_fused, int64_t inner)           \
    X(narrow, piped_product, int height, int width, bool transposed, int stages) \
    X(narrow, piped_gradients, void)                                             \
    X(narrow, tall_chain, int width, bool transposed)                            \
    X(narrow, row_pass, op_kind kind, int variant)                               \
    X(narrow, reshape, void)                                                     \
    X(narrow, collect, void)                                                     \
    X(narrow, squares, void)                                                     \
    X(narrow, update, void)                                                      \
    X(narrow, clock, void)                                                       \
    X(narrow, load_pixels, void)                                                 \
    X(narrow, conv, warp_shape shape, bool transposed)                           \
    X(narrow, conv_gradients, void)                                              \
    X(narrow, piped_conv, int width, int form)                                   \
    X(narrow, piped_conv_gradients, void)                                        \
    X(narrow, window, void)                                                      \
    X(narrow, moments, void)                                                     \
    X(narrow, normalize, void)                                                   \
    X(narrow, coefficients, void)                                                \
    X(narrow, norm_pass, int cols, bool backwards)                               \
    X(narrow, attention, const attention_shape *shape)                           \
    X(narrow, row_sums, void)

#define CHOOSER_IN(narrow, name) CHOOSER_NAME(narrow, name)
#define CHOOSER_NAME(narrow, name) choose_##name##_##narrow

#define X(narrow, name, ...) kernel_choice CHOOSER_NAME(narrow, name)(__VA_ARGS__);
CHOOSERS(X, f64)
CHOOSERS(X, f32)
CHOOSERS(X, tf32)
CHOOSERS(X, bf16)
CHOOSERS(X, f16)
#undef X

typedef struct {
#define X(narrow, name, ...) kernel_choice (*name)(__VA_ARGS__);
    CHOOSERS(X, )
#undef X
} kernel_choosers;

const kernel_choosers *kernels_for(const target *t);
/* These exist in bf16 only. The inner size of a product of int8 counts pairs. */
kernel_choice choose_quantize(void);
kernel_choice choose_int8_product(tile_size size, bool transposed, int64_t inner);
kernel_choice choose_narrow_mlp(int layers, int outputs);

#ifdef __cplusplus
}
#endif
