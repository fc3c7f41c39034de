// A block's moments of some channels. Each thread keeps the same eight, and 2^shift neighbours have all of them.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/formulas/norms.h"

template <class E> struct ChannelSums {
    Vector<E, 8> pivot, sums = {}, products = {};

    DEVICE void add(const Vector<E, 8> &x, const Vector<E, 8> &gradient, bool backwards) {
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            E offset = x[i] - pivot[i], factor = backwards ? gradient[i] : offset;
            sums[i] += factor;
            products[i] += factor * offset;
        }
    }

    // Writes one of `parts` moments, for `cols` channels from `out` on. `scratch` holds two values a channel and warp.
    DEVICE void finish(E *scratch, int shift, E count, bool backwards, E *out, int cols, int parts) {
        int channels = 8 << shift, col = (threadIdx.x & ((1 << shift) - 1)) * 8;
        // After the first exchange, half of the lanes carry the sums and the other half the products.
        bool upper = lane_index() >= 16;
        Vector<E, 8> carried;
        UNROLLED_FOR (int i = 0; i < 8; i++)
            carried[i] = (upper ? products[i] : sums[i]) + __shfl_xor_sync(~0u, upper ? sums[i] : products[i], 16);
#pragma unroll 1
        for (int apart = 1 << shift; apart < 16; apart *= 2)
            UNROLLED_FOR (int i = 0; i < 8; i++) carried[i] += __shfl_xor_sync(~0u, carried[i], apart);
        if (lane_index() % 16 < 1 << shift) store(scratch + (warp_index() * 2 + upper) * channels + col, carried);
        sync_first_threads<BLOCK_THREADS>();
        int own = threadIdx.x >> shift;
        if (own >= 8 || col + own >= cols) return;
        E sum = 0, product = 0, centre = 0;
        UNROLLED_FOR (int warp = 0; warp < BLOCK_THREADS / 32; warp++) {
            sum += scratch[warp * 2 * channels + col + own];
            product += scratch[(warp * 2 + 1) * channels + col + own];
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) centre = i == own ? pivot[i] : centre;
        if (!backwards) centre_moments(count, centre, &sum, &product);
        store(out + int64_t(col + own) * parts * MOMENT_SIZE, Vector<E, MOMENT_SIZE>{{count, sum, product}});
    }
};

// N channels' coefficients.
template <class E, int N> struct Coefficients {
    Vector<E, N> rows[COEFFICIENT_WEIGHT + 1];

    DEVICE Coefficients(const char *all, int cols, int col) {
        UNROLLED_FOR (int row = 0; row <= COEFFICIENT_WEIGHT; row++)
            rows[row] = load<E, N>(all + (row * round_to(cols, ROW_ALIGNMENT) + col) * sizeof(E));
    }

    DEVICE Vector<E, N> apply(Vector<E, N> x, const Vector<E, N> &addend) const {
        UNROLLED_FOR (int i = 0; i < N; i++)
            x[i] = normalized(x[i], addend[i], rows[0][i], rows[1][i], rows[2][i], rows[3][i]);
        return x;
    }
};
