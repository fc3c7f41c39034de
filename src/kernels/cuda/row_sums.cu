// The gradient of a long table. A block goes through all indices, and adds up the rows that are its own in their order.
#include "kernels/cuda/places.cuh"
#include "kernels/cuda/sequence_arguments.h"

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS) row_sums_kernel(const __grid_constant__ row_sums_args args) {
    using E = Real<T>;
    constexpr int AT_ONCE = 8;
    __shared__ int counts[BLOCK_THREADS / 32], sources[BLOCK_THREADS], targets[BLOCK_THREADS];
    begin_kernel(args.run);
    int set = blockIdx.x % args.row_sets, col = blockIdx.x / args.row_sets * BLOCK_THREADS + threadIdx.x;
    E *sums = reinterpret_cast<E *>(shared_memory) + threadIdx.x;
    for (int i = 0; i < ROW_SUM_ROWS; i++) sums[i * BLOCK_THREADS] = 0;
    auto index_at = [&](int64_t row) { return row < args.rows ? uint32_t(args.indices[row * ROW_ALIGNMENT]) : ~0u; };
    wait_for_previous(args.run);
    uint32_t next = index_at(threadIdx.x);
#pragma unroll 1
    for (int first = 0; first < args.rows; first += BLOCK_THREADS) {
        uint32_t index = next, target = quotient(index, args.row_sets);
        next = index_at(int64_t(first) + BLOCK_THREADS + threadIdx.x);
        bool is_own = index < uint32_t(args.out_rows) && index - target * args.row_sets == uint32_t(set);
        if (__syncthreads_and(!is_own)) continue;
        uint32_t own_lanes = __ballot_sync(~0u, is_own);
        if (lane_index() == 0) counts[warp_index()] = __popc(own_lanes);
        __syncthreads();
        int place = __popc(own_lanes & ((1u << lane_index()) - 1)), found = 0;
        UNROLLED_FOR (int warp = 0; warp < BLOCK_THREADS / 32; warp++) {
            place += warp < warp_index() ? counts[warp] : 0;
            found += counts[warp];
        }
        if (is_own) sources[place] = first + threadIdx.x, targets[place] = target;
        __syncthreads();
#pragma unroll 1
        for (int done = 0; done < found && col < args.cols; done += AT_ONCE) {
            E terms[AT_ONCE];
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                terms[i] = read<T, 1>(args.in, sources[min(done + i, found - 1)], col)[0];
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                if (done + i < found) sums[targets[done + i] * BLOCK_THREADS] += terms[i];
        }
    }
    for (int row = set; row < args.out_rows && col < args.cols; row += args.row_sets, sums += BLOCK_THREADS)
        reinterpret_cast<E *>(args.out.data + int64_t(row) * args.out.row_bytes)[col] = *sums;
}

kernel_choice CHOOSER(row_sums)() {
    return choose(row_sums_kernel<Narrow>, ROW_SUM_ROWS * BLOCK_THREADS * sizeof(Real<Narrow>));
}
