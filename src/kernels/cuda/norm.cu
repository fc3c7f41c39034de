// Batch and group normalisation, where no convolution does it on the way.
#include "kernels/cuda/channel_sums.cuh"
#include "kernels/cuda/image_arguments.h"
#include "kernels/cuda/places.cuh"

// A block takes up to 64 channels of one part of one set.
template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS) moments_kernel(const __grid_constant__ norm_args args) {
    using E = Real<T>;
    __shared__ Vector<E, 2 * COLUMN_SUM_WIDTH> scratch[BLOCK_THREADS / 32];
    begin_kernel(args.run);
    uint32_t across = (args.cols + COLUMN_SUM_WIDTH - 1) / COLUMN_SUM_WIDTH, index = blockIdx.x / across,
             part = index / args.sets, set = index - part * args.sets;
    int first_col = (blockIdx.x - index * across) * COLUMN_SUM_WIDTH, stride = round_to(args.cols, ROW_ALIGNMENT);
    int shift = min(32 - __clz((args.cols - 1) >> 3), 3),
        col = min(first_col + (threadIdx.x & ((1 << shift) - 1)) * 8, stride - 8);
    int first = int(int64_t(args.set_rows) * part / args.parts),
        count = int(int64_t(args.set_rows) * (part + 1) / args.parts) - first;
    first += set * args.set_rows;
    bool backwards = args.other.data;
    wait_for_previous(args.run);
    ChannelSums<E> sums{
        backwards ? load<E, 8>(args.coefficients + (int64_t(set) * COEFFICIENT_ROWS * stride + col) * sizeof(E))
                  : read<T, 8>(args.x, first, col)};
#pragma unroll 4
    for (int row = threadIdx.x >> shift; row < count; row += BLOCK_THREADS >> shift)
        sums.add(read<T, 8>(args.x, first + row, col), read<T, 8>(backwards ? args.other : args.x, first + row, col),
                 backwards);
    sums.finish(scratch->at, shift, E(count), backwards,
                reinterpret_cast<E *>(args.out.data) +
                    ((int64_t(set) * args.cols + first_col) * args.parts + part) * MOMENT_SIZE,
                args.cols - first_col, args.parts);
    stamp(args.run, 3);
}

template <class T, class E = Real<T>>
__global__ void __launch_bounds__(COEFFICIENT_THREADS)
    coefficients_kernel(const __grid_constant__ coefficients_args args) {
    begin_kernel(args.run);
    JobBlock own = find_job(args.block_ends, blockIdx.x);
    const norm_job job = args.jobs[own.job];
    int index = own.block * (COEFFICIENT_THREADS / 32) + warp_index();
    norm_group group = norm_group_at(&job, index);
    wait_for_previous(args.run);
    if (index < job.sets * job.groups && !compute_coefficients(&group, E(0))) raise_alarm(args.run, ALARM_NOT_FINITE);
    stamp(args.run, 3);
}

// The launch before it only makes the coefficients, so the values can usually be read early.
template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS) normalize_kernel(const __grid_constant__ norm_args args) {
    begin_kernel(args.run);
    uint32_t groups = (args.cols + 7) / 8, index = blockIdx.x * BLOCK_THREADS + threadIdx.x,
             row = quotient(index, groups), set = args.sets > 1 ? row / args.set_rows : 0;
    int col = (index - row * groups) * 8;
    bool exists = row < uint32_t(args.sets * args.set_rows);
    Reals<T, 8> x, addend = {};
    if (!args.reads_early) wait_for_previous(args.run);
    if (exists) x = read<T, 8>(args.x, row, col);
    if (exists && args.other.data) addend = read<T, 8>(args.other, row, col);
    if (args.reads_early) wait_for_previous(args.run);
    if (!exists) return;
    Coefficients<Real<T>, 8> norm(args.coefficients + int64_t(set) * COEFFICIENT_ROWS * groups * 8 * sizeof(Real<T>),
                                  args.cols, col);
    x = norm.apply(x, addend);
    write<T>(args.run, args.out, row, col, args.cols, apply(args.function, x, x, args.scalar));
    stamp(args.run, 3);
}

kernel_choice CHOOSER(moments)() { return choose(moments_kernel<Narrow>); }

kernel_choice CHOOSER(coefficients)() { return choose(coefficients_kernel<Narrow>); }

kernel_choice CHOOSER(normalize)() { return choose(normalize_kernel<Narrow>); }
