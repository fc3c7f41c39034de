// A product that is too large for a chain, with its bias and function.
#include "kernels/cuda/block_product.cuh"
#include "kernels/cuda/places.cuh"

template <class T, tile_size SIZE, bool TRANSPOSED>
__global__ void __launch_bounds__(BLOCK_THREADS) product_kernel(const __grid_constant__ product_args args) {
    using Block = BlockProduct<T, SIZE, false, !TRANSPOSED>;
    constexpr int GROUPS = Block::WIDTH / 8;
    stamp(args.run, 0);
    int across = (args.cols + Block::WIDTH - 1) / Block::WIDTH;
    int first_row = blockIdx.x / across * Block::WIDTH, first_col = blockIdx.x % across * Block::WIDTH;
    Block block{tile_operand<T, false>(args.a, first_row, args.rows),
                tile_operand<T, !TRANSPOSED>(args.b, first_col, args.cols), args.inner};
    block.start_early();
    wait_for_previous(args.run);
    int tile_col = threadIdx.x % GROUPS * 8, col = first_col + tile_col;
    Reals<T, 8> bias = {};
    if (args.bias.memory && col < args.cols) bias = read_row<T, 8>(args.bias.memory, false, col);
    block.run([](auto, int) {});
    stamp(args.run, 3);
    for (int tile_row = threadIdx.x / GROUPS; tile_row < Block::WIDTH; tile_row += BLOCK_THREADS / GROUPS) {
        int row = first_row + tile_row;
        if (row >= args.rows || col >= args.cols) break;
        Reals<T, 8> other = {}, sums = Block::template sums<8>(tile_row, tile_col);
        if (args.other.memory) other = read<T, 8>(args.other, row, col);
        UNROLLED for (int i = 0; i < 8; i++) sums[i] += bias[i];
        if (args.bare.memory) write<T, 8>(args.run, args.bare, row, col, args.cols, sums);
        write<T, 8>(args.run, args.out, row, col, args.cols, apply(args.function, sums, other, args.scalar));
    }
    stamp(args.run, 4);
}

template <class T, tile_size SIZE> static kernel_choice choose_product(bool transposed, int64_t inner) {
    if (transposed)
        return choose(product_kernel<T, SIZE, true>, BlockProduct<T, SIZE, false, false>::shared_bytes(inner));
    return choose(product_kernel<T, SIZE, false>, BlockProduct<T, SIZE, false, true>::shared_bytes(inner));
}

kernel_choice product_kernel_for(wick_type narrow, tile_size size, bool transposed, int64_t inner) {
    return for_type(narrow, [&](auto type) {
        using T = decltype(type);
        if (size == TILE_SMALL) return choose_product<T, TILE_SMALL>(transposed, inner);
        return size == TILE_MEDIUM ? choose_product<T, TILE_MEDIUM>(transposed, inner)
                                   : choose_product<T, TILE_LARGE>(transposed, inner);
    });
}
