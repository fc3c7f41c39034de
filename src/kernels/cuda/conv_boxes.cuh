// Patches that come through a pipe. plan/piped_conv_tiling.h explains the terms.
#pragma once

#include "kernels/cuda/conv_patch.cuh"
#include "kernels/cuda/pipe.cuh"
#include "kernels/cuda/piped_conv_arguments.h"

DEVICE int patch_box_bytes(const conv_geometry &g) { return patch_size(g) * g.pixel_bytes; }

// Whatever lies outside the source arrives as zeros. Joined pixels count in elements of 8 bytes.
DEVICE void copy_patch(char *to, const box_source &source, const conv_geometry &g, const patch_ring &ring, Pixel first,
                       int channel, uint64_t *gate) {
    copy_box(to, &source,
             ring.joins_pixels ? int4{g.pixel_bytes / 8 * first.x, 0, first.y, first.image}
                               : int4{channel, first.x, first.y, first.image},
             gate);
}

// Does `count` steps of a warpgroup's products, each while the next one's left operands are loaded. It calls
// load(step, fragments), also for the step after the last; multiply(step, whether it is odd, fragments); and done()
// after each pair, or a last step by itself. A product that went on into the loop's next turn would make the
// assembler keep its registers throughout the kernel.
template <int FRAGMENTS, int SUMS, class Load, class Multiply, class Done>
DEVICE void multiply_in_turns(int count, float *sums, Load load, Multiply multiply, Done done) {
    if (count <= 0) return;
    Fragment fragments[2][FRAGMENTS];
    auto start = [&](int step, int odd) {
        pin<FRAGMENTS>(fragments[odd]);
        begin_products();
        multiply(step, odd, fragments[odd]);
        commit_products();
    };
    load(0, fragments[0]);
    pin<SUMS>(sums);
    int step = 0;
#pragma unroll 1
    for (; step + 1 < count; step += 2) {
        start(step, 0);
        load(step + 1, fragments[1]);
        start(step + 1, 1);
        wait_for_products<1>();
        load(step + 2, fragments[0]);
        wait_for_products<0>();
        done();
    }
    if (step < count) {
        start(step, 0);
        wait_for_products<0>();
        done();
    }
    pin<SUMS>(sums);
}
