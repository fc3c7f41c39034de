// A product that is too large for a chain, with its bias and function.
#include "kernels/cuda/block_product.cuh"
#include "kernels/cuda/buffers.cuh"
#include "kernels/cuda/places.cuh"

// A small tile's whole left operand, straight from the caller's buffer. That spares a first layer the launch before it.
// A warp takes two rows, and a lane every 32nd group of eight columns.
template <class T> struct OperandLoader {
    using Block = BlockProduct<T, TILE_SMALL, false, false, true>;
    static constexpr int GROUPS = 2 * MAX_LOADED_INNER / 8 / 32;
    const product_args &args;
    char *shared;
    int first_row;

    static DEVICE int row(int group) { return warp_index() + group % 2 * 8; }
    static DEVICE int col(int group) { return (lane_index() + group / 2 * 32) * 8; }
    DEVICE char *place_of(int group) const {
        return shared + col(group) / Block::STEP * Block::STAGE_BYTES + row(group) * Block::A::ROW_BYTES +
               col(group) % Block::STEP * sizeof(T);
    }

    DEVICE void put(int group, Reals<T, 8> values) const {
        if (col(group) >= round_to(args.inner, Block::STEP)) return;
        UNROLLED_FOR (int i = 0; i < 8; i++)
            values[i] = apply_function(FN_AFFINE, values[i], values[i], scalar_of<Real<T>>(args.scaling, 0),
                                       scalar_of<Real<T>>(args.scaling, 1));
        if (col(group) + 8 > args.inner) clear_from(values, args.inner - col(group));
        store(place_of(group), convert<T>(values));
    }

    // With all loads in flight together.
    template <class From> DEVICE void load_aligned(const char *const *rows) const {
        constexpr int AT_ONCE = sizeof(From) == 4 ? GROUPS / 2 : GROUPS;
#pragma unroll 1
        for (int first = 0; first < GROUPS; first += AT_ONCE) {
            Vector<From, 8> raw[AT_ONCE] = {};
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                if (col(first + i) < args.inner) raw[i] = ::load<From, 8>(rows[i % 2] + col(first + i) * sizeof(From));
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) put(first + i, convert<Real<T>>(convert<float>(raw[i])));
        }
    }

    DEVICE void load() const {
        const buffer_args &buffer = args.buffer;
        int index = min(first_row + row(lane_index()), args.rows - 1);
        const char *own =
                       buffer_row(buffer, sample_of_row(args.order, clock_of(args.run), index, buffer.rows_per_sample),
                                  index, args.inner),
                   *rows[2];
        UNROLLED_FOR (int i = 0; i < 2; i++) rows[i] = buffer.data + __shfl_sync(~0u, own - buffer.data, i);
        bool whole_groups = buffer.is_aligned && args.inner % 8 == 0;
        if (whole_groups && buffer.type == WICK_BFLOAT16) return load_aligned<bf16>(rows);
        if (whole_groups && buffer.type == WICK_UINT8) return load_aligned<uint8_t>(rows);
        if (whole_groups && buffer.type == WICK_FLOAT32) return load_aligned<float>(rows);
#pragma unroll 1
        for (int group = 0; group < GROUPS; group++)
            put(group, read_group<Real<T>>(buffer, group % 2 ? rows[1] : rows[0], col(group), args.inner - col(group)));
    }

    // The blocks along a row of tiles share the work of keeping the operand for its weight gradient.
    DEVICE void keep(int share, int shares) const {
#pragma unroll 1
        for (int group = share; group < GROUPS && args.loaded.data; group += shares)
            if (first_row + row(group) < args.rows && col(group) < args.inner)
                write<T>(args.run, args.loaded, first_row + row(group), col(group), args.inner,
                         convert<Real<T>>(::load<T, 8>(place_of(group))));
    }
};

// A huge tile's epilogue is not hidden behind another's product, so the usual functions have a loop of their
// own.
template <class T, function F, class Block, int N>
DEVICE void finish_whole_tile(const product_args &args, const Block &block, int first_row, int first_col,
                              const Reals<T, N> &bias) {
    constexpr int STEP = BLOCK_THREADS * N / HUGE_TILE, COUNT = HUGE_TILE / STEP;
    constexpr bool IS_SLOPE = F == FN_RELU_SLOPE || F == FN_GELU_SLOPE || F == FN_GELU_TANH_SLOPE;
    int row = threadIdx.x / (HUGE_TILE / N), col = threadIdx.x % (HUGE_TILE / N) * N, step = STEP * args.out.row_bytes;
    int64_t offset = int64_t(first_row + row) * args.out.row_bytes + (first_col + col) * sizeof(T);
    Vector<T, N> others[COUNT] = {};
    if (IS_SLOPE)
        UNROLLED_FOR (int i = 0; i < COUNT; i++) others[i] = load<T, N>(args.other.data + offset + i * step);
    UNROLLED_FOR (int at = 0; at < COUNT; at++, offset += step) {
        Reals<T, N> sums = block.template sums<N>(row + at * STEP, col);
        UNROLLED_FOR (int i = 0; i < N && !IS_SLOPE; i++) sums[i] += bias[i];
        if (!IS_SLOPE && args.bare.data) store(args.bare.data + offset, convert<T>(sums));
        store(args.out.data + offset,
              convert<T>(apply_each<F>(sums, convert<Real<T>>(others[at]), Real<T>(0), Real<T>(0))));
    }
}

template <class T> DEVICE bool is_plain(const product_args &args) {
    auto is_alike = [&](const place &p) {
        return !p.data || (p.is_narrow == (sizeof(T) == 2) && !p.is_watched && p.row_bytes == args.out.row_bytes);
    };
    return is_alike(args.out) && is_alike(args.bare) && is_alike(args.other) &&
           (!args.other.data || (!args.bias.data && !args.bare.data));
}

template <class T, bool TRANSPOSED, class... Arguments>
DEVICE bool finish_usual_tile(const product_args &args, const Arguments &...arguments) {
#define USUAL(F) \
    if (args.function == (F)) return finish_whole_tile<T, F>(args, arguments...), true
    USUAL(FN_COPY);
    USUAL(TRANSPOSED ? FN_RELU : FN_RELU_SLOPE);
    USUAL(TRANSPOSED ? FN_GELU : FN_GELU_SLOPE);
    USUAL(TRANSPOSED ? FN_GELU_TANH : FN_GELU_TANH_SLOPE);
#undef USUAL
    return false;
}

template <class T, tile_size SIZE, bool TRANSPOSED, bool LOADS = false, class Operand = T>
__global__ void __launch_bounds__(BLOCK_THREADS, SIZE == TILE_SMALL && sizeof(T) < 8 ? 4
                                                 : sizeof(T) > 2                     ? 1
                                                 : SIZE == TILE_HUGE                 ? 2
                                                                                     : 3)
    product_kernel(const __grid_constant__ product_args args) {
    using Block = BlockProduct<Operand, SIZE, false, !TRANSPOSED, LOADS>;
    // A thread takes N values in each of a few rows.
    constexpr int N = SIZE == TILE_HUGE ? 16 / sizeof(T) : Block::WIDTH / 8, GROUPS = Block::WIDTH / N,
                  ROW_STEP = BLOCK_THREADS / GROUPS, AT_ONCE = SIZE == TILE_HUGE ? sizeof(T) : 1;
    begin_kernel(args.run);
    int across = (args.cols + Block::WIDTH - 1) / Block::WIDTH;
    int part = SIZE == TILE_SMALL ? 0 : quotient(blockIdx.x, args.tiles), index = blockIdx.x - part * args.tiles,
        down = quotient(index, across);
    int first_row = down * Block::WIDTH, first_col = (index - down * across) * Block::WIDTH;
    int first_k = part * args.part_length, inner = min(args.part_length, args.inner - first_k);
    Block block{{args.a, first_row, args.rows, inner, first_k}, {args.b, first_col, args.cols, inner, first_k}, inner};
    OperandLoader<T> loader{args, block.shared, first_row};
    if (LOADS) block.a.is_early = false;
    block.start_early();
    if constexpr (LOADS) loader.load();
    if (LOADS) block.a.is_early = true;
    wait_for_previous(args.run);
    block.start_late();
    if constexpr (LOADS) loader.keep(first_col / Block::WIDTH, across);
    int tile_col = threadIdx.x % GROUPS * N, col = first_col + tile_col;
    Reals<T, N> bias = {};
    auto load_bias = [&] {
        if (args.bias.data && col < args.cols) bias = read_row<T, N>(args.bias.data, false, col);
    };
    auto exists = [&](int tile_row) {
        return tile_row < Block::WIDTH && first_row + tile_row < args.rows && col < args.cols;
    };
    if (SIZE != TILE_HUGE) load_bias();
    if (int half = threadIdx.x % 2 * 64;
        SIZE == TILE_HUGE && args.other.data && first_row + threadIdx.x / 2 < args.rows && first_col + half < args.cols)
        UNROLLED_FOR (int byte = 0; byte < 64 * int(sizeof(T)); byte += 128)
            prefetch_to_cache(args.other.data + int64_t(first_row + threadIdx.x / 2) * args.other.row_bytes +
                              (first_col + half) * sizeof(T) + byte);
    block.run([](const auto &) {},
              [&](int row, int col) {
                  return args.row_scales[min(first_row + row, args.rows - 1)] *
                         args.col_scales[min(first_col + col, args.cols - 1)];
              });
    stamp(args.run, 3);
    if (SIZE == TILE_HUGE) load_bias();
    if constexpr (Block::BY_WARPGROUPS)
        if (is_plain<T>(args) && first_row + HUGE_TILE <= args.rows && first_col + HUGE_TILE <= args.cols &&
            finish_usual_tile<T, TRANSPOSED>(args, block, first_row, first_col, bias))
            return stamp(args.run, 4);
#pragma unroll 1
    for (int first = threadIdx.x / GROUPS; exists(first); first += AT_ONCE * ROW_STEP) {
        Reals<T, N> others[AT_ONCE] = {};
        if (args.other.data) read_rows<T>(args.other, first_row + first, ROW_STEP, args.rows, col, others);
        UNROLLED_FOR (int at = 0; at < AT_ONCE; at++) {
            int tile_row = first + at * ROW_STEP, row = first_row + tile_row;
            if (at && !exists(tile_row)) break;
            Reals<T, N> sums = block.template sums<N>(tile_row, tile_col);
            UNROLLED_FOR (int i = 0; i < N; i++) sums[i] += bias[i];
            if (args.bare.data) write<T>(args.run, args.bare, row, col, args.cols, sums);
            write<T>(args.run, args.out, part * args.rows + row, col, args.cols,
                     apply(args.function, sums, others[at], args.scalar));
        }
    }
    stamp(args.run, 4);
}

template <class T, class Operand, tile_size SIZE> static kernel_choice choose_product(bool transposed, int64_t inner) {
    if constexpr (std::is_same_v<T, Operand>)
        if (!transposed)
            return choose(product_kernel<T, SIZE, false>, BlockProduct<T, SIZE, false, true>::shared_bytes(inner));
    return choose(product_kernel<T, SIZE, true, false, Operand>,
                  BlockProduct<Operand, SIZE, false, false>::shared_bytes(inner));
}

template <class T, class Operand = T> static kernel_choice choose_size(tile_size size, bool transposed, int64_t inner) {
    if constexpr (sizeof(T) == 4 || !std::is_same_v<T, Operand>)
        if (size == TILE_HUGE) return choose_product<T, Operand, TILE_HUGE>(transposed, inner);
    if (size == TILE_SMALL) return choose_product<T, Operand, TILE_SMALL>(transposed, inner);
    return size == TILE_MEDIUM ? choose_product<T, Operand, TILE_MEDIUM>(transposed, inner)
                               : choose_product<T, Operand, TILE_LARGE>(transposed, inner);
}

kernel_choice CHOOSER(product)(tile_size size, bool transposed, int64_t inner) {
    return choose_size<Narrow>(size, transposed, inner);
}

#ifdef WICK_NARROW_IS_bf16
kernel_choice choose_int8_product(tile_size size, bool transposed, int64_t inner) {
    return choose_size<bf16, int8_pair>(size, transposed, inner);
}
#endif

kernel_choice CHOOSER(loading_product)(int64_t inner) {
    return choose(product_kernel<Narrow, TILE_SMALL, true, true>, OperandLoader<Narrow>::Block::shared_bytes(inner));
}
