// A reshape that has to move elements, because rows are padded or types differ.
#include "kernels/cuda/places.cuh"

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS) reshape_kernel(const __grid_constant__ reshape_args args) {
    int groups = (args.out_cols + 7) / 8, index = blockIdx.x * BLOCK_THREADS + threadIdx.x;
    int row = index / groups, col = index % groups * 8;
    wait_for_previous(args.run);
    if (row >= args.out_rows) return;
    int flat = row * args.out_cols + col, from_row = flat / args.in_cols, from_col = flat % args.in_cols;
    Reals<T, 8> values = {};
    UNROLLED_FOR (int i = 0; i < 8; i++) {
        if (col + i < args.out_cols) values[i] = read<T, 1>(args.in, from_row, from_col)[0];
        if (++from_col < args.in_cols) continue;
        from_col = 0;
        from_row++;
    }
    write<T>(args.run, args.out, row, col, args.out_cols, values);
}

kernel_choice CHOOSER(reshape)() { return choose(reshape_kernel<Narrow>); }
