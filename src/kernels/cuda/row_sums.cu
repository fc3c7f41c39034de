// The gradient of a long table. A block goes through all indices, and adds up the rows that are its own in their order.
#include "kernels/cuda/places.cuh"
#include "kernels/cuda/sequence_arguments.h"

// The rows whose indices a block sifts at once. A warp has neighbouring ones.
constexpr int SIFTED = 8, WARP_ROWS = 32 * SIFTED, BATCH_ROWS = BLOCK_THREADS * SIFTED;

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS) row_sums_kernel(const __grid_constant__ row_sums_args args) {
    using E = Real<T>;
    constexpr int AT_ONCE = 16;
    __shared__ int counts[BLOCK_THREADS / 32];
    __shared__ uint16_t list[BATCH_ROWS]; // a row of the batch, and which of the block's rows it goes to
    static_assert(BATCH_ROWS * ROW_SUM_ROWS <= 1 << 16);
    begin_kernel(args.run);
    int set = blockIdx.x % args.row_sets, col = blockIdx.x / args.row_sets * BLOCK_THREADS + threadIdx.x;
    int own_row = warp_index() * WARP_ROWS + lane_index();
    E *sums = reinterpret_cast<E *>(shared_memory) + threadIdx.x;
    for (int i = 0; i < ROW_SUM_ROWS; i++) sums[i * BLOCK_THREADS] = 0;
    uint32_t indices[SIFTED];
    auto fetch_indices = [&](int64_t first) {
        UNROLLED_FOR (int i = 0; i < SIFTED; i++) {
            int64_t row = first + own_row + i * 32;
            indices[i] = row < args.rows ? uint32_t(args.indices[row * ROW_ALIGNMENT]) : ~0u;
        }
    };
    if (args.has_early_indices) fetch_indices(0);
    wait_for_previous(args.run);
    if (!args.has_early_indices) fetch_indices(0);
#pragma unroll 1
    for (int64_t first = 0; first < args.rows; first += BATCH_ROWS) {
        int targets[SIFTED], places[SIFTED], in_warp = 0, before = 0, found = 0;
        UNROLLED_FOR (int i = 0; i < SIFTED; i++) {
            targets[i] = quotient(min(indices[i], uint32_t(args.out_rows)), args.row_sets);
            bool is_own = indices[i] < uint32_t(args.out_rows) && int(indices[i]) - targets[i] * args.row_sets == set;
            uint32_t own_lanes = __ballot_sync(~0u, is_own);
            places[i] = is_own ? in_warp + __popc(own_lanes & ((1u << lane_index()) - 1)) : -1;
            in_warp += __popc(own_lanes);
        }
        fetch_indices(first + BATCH_ROWS);
        if (lane_index() == 0) counts[warp_index()] = in_warp;
        __syncthreads();
        UNROLLED_FOR (int warp = 0; warp < BLOCK_THREADS / 32; warp++) {
            before += warp < warp_index() ? counts[warp] : 0;
            found += counts[warp];
        }
        UNROLLED_FOR (int i = 0; i < SIFTED; i++)
            if (places[i] >= 0) list[before + places[i]] = (own_row + i * 32) * ROW_SUM_ROWS + targets[i];
        __syncthreads();
#pragma unroll 1
        for (int done = 0; done < found && col < args.cols; done += AT_ONCE) {
            E terms[AT_ONCE];
            uint32_t entries[AT_ONCE];
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) entries[i] = list[min(done + i, found - 1)];
            auto read_all = [&](bool is_narrow) {
                UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                    terms[i] = read_row<T, 1>(args.in.data + (first + entries[i] / ROW_SUM_ROWS) * args.in.row_bytes,
                                              is_narrow, col)[0];
            };
            args.in.is_narrow ? read_all(true) : read_all(false);
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                sums[entries[i] % ROW_SUM_ROWS * BLOCK_THREADS] += done + i < found ? terms[i] : 0;
        }
    }
    for (int row = set; row < args.out_rows && col < args.cols; row += args.row_sets, sums += BLOCK_THREADS)
        reinterpret_cast<E *>(args.out.data + int64_t(row) * args.out.row_bytes)[col] = *sums;
}

kernel_choice CHOOSER(row_sums)() {
    return choose(row_sums_kernel<Narrow>, ROW_SUM_ROWS * BLOCK_THREADS * sizeof(Real<Narrow>));
}
