// Rounds rows to int8, each with the scale that takes its largest value to 127. A warp has a row.
#include "kernels/cuda/places.cuh"
#include "kernels/formulas/axes.h"

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS) quantize_kernel(const __grid_constant__ row_pass_args args) {
    constexpr int AT_ONCE = 4, STEP = 32 * 8;
    begin_kernel(args.run);
    int row = blockIdx.x * (BLOCK_THREADS / 32) + warp_index(), padded = round_to(args.cols, 16);
    wait_for_previous(args.run);
    if (row >= args.rows) return;
    // Calls visit(col, eight values), with zeros in the padding.
    auto for_groups = [&](auto visit) {
#pragma unroll 1
        for (int first = lane_index() * 8; first < padded; first += AT_ONCE * STEP) {
            Vector<float, 8> groups[AT_ONCE];
            auto read_all = [&](bool is_narrow) {
                UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                    groups[i] = read_row<T, 8>(args.in.data + int64_t(row) * args.in.row_bytes, is_narrow,
                                               min(first + i * STEP, (args.cols - 1) & -8));
            };
            args.in.is_narrow ? read_all(true) : read_all(false);
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
                int col = first + i * STEP;
                clear_from(groups[i], args.cols - col);
                if (col < padded) visit(col, groups[i]);
            }
        }
    };
    auto keep_larger = [](float a, float b) { return combine_along(ALONG_MAX, a, b); };
    float largest = 0;
    for_groups([&](int, const auto &x) {
        UNROLLED_FOR (int i = 0; i < 8; i++) largest = keep_larger(largest, fabsf(x[i]));
    });
    largest = across_lanes(largest, 5, keep_larger);
    // A row with an Inf or a NaN becomes zeros, whose scale makes every result NaN.
    bool has_size = largest >= 0x1p-120f && isfinite(largest);
    float factor = float(127.0 / largest);
    for_groups([&](int col, const auto &x) {
        Vector<int8_t, 8> rounded;
        UNROLLED_FOR (int i = 0; i < 8; i++) rounded[i] = has_size ? int8_t(rintf(x[i] * factor)) : 0;
        store(args.out.data + int64_t(row) * args.out.row_bytes + col, rounded);
    });
    if (lane_index() == 0) reinterpret_cast<float *>(args.statistics.data)[row] = largest * (1.0f / 127);
    stamp(args.run, 3);
}

kernel_choice choose_quantize() { return choose(quantize_kernel<bf16>); }
