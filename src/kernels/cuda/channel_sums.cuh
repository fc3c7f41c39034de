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

    // Writes one part's moment_rows, for `cols` channels from `out` on. `scratch` holds two values a channel and warp.
    DEVICE void finish(E *scratch, int shift, E count, bool backwards, E *out, int cols, int stride) {
        int channels = 8 << shift, col = (threadIdx.x & ((1 << shift) - 1)) * 8;
#pragma unroll 1
        for (int apart = 1 << shift; apart < 32; apart *= 2)
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                sums[i] += __shfl_xor_sync(~0u, sums[i], apart);
                products[i] += __shfl_xor_sync(~0u, products[i], apart);
            }
        if (lane_index() < 1 << shift) {
            store(scratch + warp_index() * 2 * channels + col, sums);
            store(scratch + (warp_index() * 2 + 1) * channels + col, products);
        }
        __syncthreads();
        int own = threadIdx.x >> shift;
        if (own >= 8 || col + own >= cols) return;
        E sum = 0, product = 0, centre = 0;
        UNROLLED_FOR (int warp = 0; warp < BLOCK_THREADS / 32; warp++) {
            sum += scratch[warp * 2 * channels + col + own];
            product += scratch[(warp * 2 + 1) * channels + col + own];
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) centre = i == own ? pivot[i] : centre;
        if (!backwards) centre_moments(count, centre, &sum, &product);
        out[MOMENT_COUNT * stride + col + own] = count;
        out[MOMENT_MEAN * stride + col + own] = sum;
        out[MOMENT_SQUARES * stride + col + own] = product;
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
