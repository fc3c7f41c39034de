// A large product in 16 bits on Hopper. A block stays for many tiles, and its two warpgroups take turns: one multiplies
// while the other applies its function and stores.
#include "kernels/cuda/pipe.cuh"
#include "kernels/cuda/places.cuh"

template <class T, int HEIGHT, int WIDTH, bool TRANSPOSED> struct PipedProduct {
    static constexpr int DOWN = HEIGHT / PANEL_SIDE, A_BYTES = HEIGHT * BOX_BYTES,
                         STAGE_BYTES = A_BYTES + WIDTH * BOX_BYTES;
    // A warp's results pass through its own rows of shared memory, to leave in whole rows of the tile.
    static constexpr int ROW_BYTES = WIDTH * 2, WARP_BYTES = 16 * DOWN * ROW_BYTES, RESULT_BYTES = 8 * WARP_BYTES;
    static constexpr int PIECES = WIDTH / 8, ROWS_AT_ONCE = 32 / PIECES;
    using Piece = Vector<T, 8>;

    const piped_product_args &args;
    Pipe pipe;
    char *shared = pinned_shared_memory(1024);
    int warp = __shfl_sync(~0u, warp_index(), 0), first_row = 0, first_col = 0;

    DEVICE char *stage_at(int stage) const { return shared + RESULT_BYTES + stage * STAGE_BYTES; }
    DEVICE char *result(int row, int piece) const {
        return shared + warp * WARP_BYTES + row * ROW_BYTES + (piece ^ (row & 7)) * 16;
    }
    // Of the whole result, for one of the warp's.
    DEVICE int row_of(int own) const { return first_row + own / 16 * PANEL_SIDE + warp % 4 * 16 + own % 16; }

    DEVICE void move_to(int tile) {
        int down = quotient(tile, args.across);
        first_row = down * HEIGHT;
        first_col = (tile - down * args.across) * WIDTH;
    }

    DEVICE void copy_operands() {
#pragma unroll 1
        for (int tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
            move_to(tile);
#pragma unroll 1
            for (int k = 0; k < args.steps * PANEL_SIDE; k += PANEL_SIDE, pipe.send()) {
                char *to = stage_at(pipe.stage);
                pipe.claim(STAGE_BYTES);
                pipe.copy(to, args.a, first_row, k * 2);
                if (TRANSPOSED) pipe.copy(to + A_BYTES, args.b, first_col, k * 2);
                UNROLLED_FOR (int col = 0; col < WIDTH && !TRANSPOSED; col += PANEL_SIDE)
                    pipe.copy(to + A_BYTES + col * BOX_BYTES, args.b, k, (first_col + col) * 2);
            }
        }
    }

    DEVICE void start_from_bias(float (&sums)[DOWN][WIDTH / 2]) const {
        UNROLLED_FOR (int piece = 0; piece < PIECES; piece++) {
            int col = first_col + piece * 8 + lane_index() % 4 * 2;
            Vector<float, 2> bias = args.bias && col < args.cols ? load<float, 2>(args.bias + col) : Vector<float, 2>{};
            UNROLLED_FOR (int i = 0; i < 4 * DOWN; i++) sums[i / 4][piece * 4 + i % 4] = bias[i % 2];
        }
    }

    DEVICE void prefetch_other() const {
        int row = row_of(lane_index() % (16 * DOWN));
        UNROLLED_FOR (int col = 0; col < WIDTH; col += 64)
            if (args.other.data && row < args.rows && first_col + col < args.cols)
                prefetch_to_cache(args.other.data + int64_t(row) * args.other.row_bytes + (first_col + col) * 2);
    }

    DEVICE void store_in_float32(float (&sums)[DOWN][WIDTH / 2]) const {
        UNROLLED_FOR (int half = 0; half < 2 * DOWN; half++) {
            int row = row_of(half * 8 + lane_index() / 4), col = first_col + lane_index() % 4 * 2;
            char *to = args.out.data + int64_t(row) * args.out.row_bytes + col * sizeof(float);
            UNROLLED_FOR (int piece = 0; piece < PIECES; piece++) {
                const float *pair = sums[half / 2] + piece * 4 + half % 2 * 2;
                if (row < args.rows && col + piece * 8 < args.cols)
                    store(to + piece * 32, Vector<float, 2>{{pair[0], pair[1]}});
            }
        }
    }

    DEVICE void set_aside(float (&sums)[DOWN][WIDTH / 2]) const {
        __syncwarp();
        UNROLLED_FOR (int m = 0; m < DOWN; m++)
            UNROLLED_FOR (int n = 0; n < WIDTH / 16; n++)
                store_matrices(result(m * 16 + lane_index() % 16, 2 * n + lane_index() / 16),
                               fragment_of<T>(sums[m] + 8 * n));
        __syncwarp();
    }

    // A lone warp pays dearly for branches, so the usual functions have loops of their own.
    template <function F> DEVICE void finish_plainly() const {
        constexpr bool HAS_OTHER = F == FN_ADD || F == FN_RELU_SLOPE || F == FN_GELU_SLOPE || F == FN_GELU_TANH_SLOPE;
        constexpr int AT_ONCE = 4, STEP = AT_ONCE * ROWS_AT_ONCE;
        int piece = lane_index() % PIECES, col = first_col + piece * 8, rows = col < args.cols ? args.rows : 0;
        Piece others[AT_ONCE] = {}, later[AT_ONCE] = {};
        auto fetch_others = [&](int own) {
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                if (int row = row_of(own) + i * ROWS_AT_ONCE; HAS_OTHER && own < 16 * DOWN && row < rows)
                    later[i] = load<T, 8>(args.other.data + int64_t(row) * args.other.row_bytes + col * 2);
        };
        fetch_others(lane_index() / PIECES);
#pragma unroll 1
        for (int own = lane_index() / PIECES; own < 16 * DOWN; own += STEP) {
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) others[i] = later[i];
            fetch_others(own + STEP);
            Piece bare[AT_ONCE], done[AT_ONCE];
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
                bare[i] = done[i] = load<T, 8>(result(own + i * ROWS_AT_ONCE, piece));
                if (F != FN_COPY)
                    done[i] = convert<T>(apply_each<F>(convert<float>(bare[i]), convert<float>(others[i]), 0.0f, 0.0f));
            }
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
                int row = row_of(own) + i * ROWS_AT_ONCE;
                int64_t offset = int64_t(row) * args.out.row_bytes + col * 2;
                if (args.bare.data && row < rows) store(args.bare.data + offset, bare[i]);
                if (row < rows) store(args.out.data + offset, done[i]);
            }
        }
    }

    DEVICE void finish() const {
#define USUAL(F) \
    if (args.is_plain && args.function == (F)) return finish_plainly<F>()
        USUAL(FN_COPY);
        USUAL(FN_ADD);
        USUAL(TRANSPOSED ? FN_RELU : FN_RELU_SLOPE);
        USUAL(TRANSPOSED ? FN_GELU : FN_GELU_SLOPE);
        USUAL(TRANSPOSED ? FN_GELU_TANH : FN_GELU_TANH_SLOPE);
#undef USUAL
        constexpr int AT_ONCE = 2;
        int piece = lane_index() % PIECES, col = first_col + piece * 8;
#pragma unroll 1
        for (int own = lane_index() / PIECES; own < 16 * DOWN && col < args.cols; own += AT_ONCE * ROWS_AT_ONCE) {
            Reals<T, 8> others[AT_ONCE] = {};
            if (args.other.data) read_rows<T>(args.other, row_of(own), ROWS_AT_ONCE, args.rows, col, others);
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
                int row = row_of(own) + i * ROWS_AT_ONCE;
                if (row >= args.rows) break;
                auto sums = convert<float>(load<T, 8>(result(own + i * ROWS_AT_ONCE, piece)));
                if (args.bare.data) write<T>(args.run, args.bare, row, col, args.cols, sums);
                write<T>(args.run, args.out, row, col, args.cols, apply(args.function, sums, others[i], args.scalar));
            }
        }
    }

    DEVICE void skip_a_tile() {
        int rounds = quotient(pipe.stage += args.steps, pipe.stages);
        pipe.stage -= rounds * pipe.stages;
        pipe.parity ^= rounds & 1;
    }

    // A warpgroup may wait for its stages only once the other has had all of its own, or it would take one for the
    // other.
    DEVICE void take_turns(uint64_t *turns) {
        int group = warp / 4;
        if (group) skip_a_tile();
#pragma unroll 1
        for (int tile = blockIdx.x + group * gridDim.x, parity = !group; tile < args.tiles;
             tile += 2 * gridDim.x, parity ^= 1) {
            float sums[DOWN][WIDTH / 2];
            move_to(tile);
            start_from_bias(sums);
            prefetch_other();
            wait_at(turns + group, parity);
            pin<HEIGHT * WIDTH / 128>(*sums);
            pipe.multiply(
                args.steps,
                [&](int stage) {
                    const char *a = stage_at(stage);
                    UNROLLED_FOR (int k = 0; k < PANEL_SIDE; k += 16)
                        UNROLLED_FOR (int m = 0; m < DOWN; m++)
                            multiply_panels<T, WIDTH, false, !TRANSPOSED>(sums[m], a + m * PANEL_BYTES, a + A_BYTES, k);
                },
                turns + !group);
            pin<HEIGHT * WIDTH / 128>(*sums);
            stamp(args.run, 3);
            skip_a_tile();
            if (args.out.is_narrow) {
                set_aside(sums);
                finish();
            } else {
                store_in_float32(sums);
            }
        }
        stamp(args.run, 4);
    }
};

template <class T, int HEIGHT, int WIDTH, bool TRANSPOSED>
__global__ void __launch_bounds__(PIPE_THREADS, WIDTH == HUGE_TILE ? 1 : 2)
    piped_product_kernel(const __grid_constant__ piped_product_args args) {
    if constexpr (HAS_WARPGROUPS) {
        __shared__ PipeGates gates;
        __shared__ uint64_t turns[2];
        begin_kernel(args.run);
        PipedProduct<T, HEIGHT, WIDTH, TRANSPOSED> product{args, {gates, args.stages}};
        if (threadIdx.x < 2) make_gate(turns + threadIdx.x, 4);
        if (threadIdx.x == BLOCK_THREADS) prefetch_map(&args.a), prefetch_map(&args.b);
        gates.make(4);
        wait_for_previous(args.run);
        if (product.warp < BLOCK_THREADS / 32)
            product.take_turns(turns);
        else if (Pipe::copies())
            product.copy_operands();
    }
}

template <class T, int HEIGHT, int WIDTH> static kernel_choice choose_tile(bool transposed, int stages) {
    using Product = PipedProduct<T, HEIGHT, WIDTH, true>;
    return choose(transposed ? piped_product_kernel<T, HEIGHT, WIDTH, true>
                             : piped_product_kernel<T, HEIGHT, WIDTH, false>,
                  1023 + Product::RESULT_BYTES + stages * Product::STAGE_BYTES);
}

kernel_choice CHOOSER(piped_product)(int height, int width, bool transposed, int stages) {
    return with_narrow([&](auto type) {
        using T = decltype(type);
        if constexpr (sizeof(T) == 2)
            return height == HUGE_TILE  ? choose_tile<T, HUGE_TILE, HUGE_TILE>(transposed, stages)
                   : width == HUGE_TILE ? choose_tile<T, PANEL_SIDE, HUGE_TILE>(transposed, stages)
                                        : choose_tile<T, PANEL_SIDE, PANEL_SIDE>(transposed, stages);
        else
            return kernel_choice{};
    });
}
