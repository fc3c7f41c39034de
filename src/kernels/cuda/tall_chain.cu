// A run of narrow products on many rows, on Hopper. A block keeps all weights in shared memory, and each of its
// warpgroups takes tile after tile through them, in registers and without a barrier.
//
// The weights' rows and columns are shuffled so that a lane's sums are pieces of 16 bytes of the results' rows. Those
// then come from memory and go there directly.
#include "kernels/cuda/places.cuh"
#include "kernels/cuda/planes.cuh"
#include "kernels/cuda/row_sources.cuh"
#include "kernels/cuda/tall_chain_arguments.h"

template <int N>
static __device__ __noinline__ void write_results(buffer_args buffer, int row, int col, int cols,
                                                  Vector<float, N> values) {
    char *to = buffer_row(buffer, buffer.rows_per_sample == 1 ? row : row / buffer.rows_per_sample, row, cols);
    write_group(buffer, to, col, cols - col, values);
}

template <class T, int WIDTH, bool TRANSPOSED> struct TallChain {
    // A lane has PIECES pieces of N values in each of two rows.
    static constexpr int N = 16 / sizeof(T), PIECES = WIDTH / (4 * N), OWN_PLANES = sizeof(T) == 4 ? PLANES : 1,
                         GROUPS = tall_warpgroups(WIDTH, sizeof(T)), THREADS = GROUPS * WARPGROUP_THREADS;
    // The weights of each 64 values of k have their planes one after the other.
    static constexpr int PLANE_APART = WIDTH * BOX_BYTES, K_APART = OWN_PLANES * PLANE_APART;
    using Operand = std::conditional_t<sizeof(T) == 4, bf16, T>;
    using Piece = RowPiece;
    using Values = Vector<float, N>;
    using Pairs = Vector<uint32_t, N / 2>;

    const tall_chain_args &args;
    char *shared = pinned_shared_memory(1024);
    int warp = __shfl_sync(~0u, warp_index(), 0);
    uint32_t first_row = (warp / 4 * gridDim.x + blockIdx.x) * TALL_TILE_ROWS; // of the warpgroup
    float sums[WIDTH / 2];
    Fragment values[OWN_PLANES][WIDTH / 16];

    DEVICE int row_of(int own) const { return first_row + warp % 4 * 16 + own; }
    DEVICE int own_row(int half) const { return row_of(half * 8 + lane_index() / 4); }
    static DEVICE int own_col(int piece) { return (piece * 4 + lane_index() % 4) * N; }

    static DEVICE Piece piece_of(const Values &own) { return load<uint32_t, 4>(convert<T>(own).at); }
    static DEVICE Values values_of(const Piece &own) { return convert<float>(load<T, N>(&own)); }

    template <class Visit> static DEVICE void for_planes(const Piece &own, Visit visit) {
        if constexpr (sizeof(T) == 4) {
            Values rest = values_of(own);
            UNROLLED_FOR (int plane = 0; plane < PLANES; plane++) visit(plane, load<uint32_t, 2>(take_plane(rest).at));
        } else {
            visit(0, own);
        }
    }

    // Its planes are the first of sixteen values of k, which a product with ones adds up.
    DEVICE void stage_bias(const tall_layer &l, Vector<float, 1> rest) const {
        Vector<bf16, 8> planes = {};
        UNROLLED_FOR (int plane = 0; plane < PLANES; plane++) planes[plane] = take_plane(rest)[0];
        store(shared + l.bias_panels + panel_offset(shuffled<N>(threadIdx.x), l.bias_k / 8), planes);
        store(shared + l.bias_panels + panel_offset(shuffled<N>(threadIdx.x), l.bias_k / 8 + 1), Piece{});
    }

    DEVICE void stage_weights(const tall_layer &l) const {
        constexpr int ACROSS = WIDTH / N, ROWS_AT_ONCE = THREADS / ACROSS, TURNS = (WIDTH - 1) / ROWS_AT_ONCE + 1;
        int rows = TRANSPOSED ? l.outputs : l.inputs, cols = TRANSPOSED ? l.inputs : l.outputs;
        int first = threadIdx.x / ACROSS, col = threadIdx.x % ACROSS * N;
        float bias = l.bias && threadIdx.x < l.outputs ? l.bias[threadIdx.x] : 0;
        Piece pieces[TURNS] = {};
        UNROLLED_FOR (int turn = 0; turn < TURNS; turn++)
            if (int row = first + turn * ROWS_AT_ONCE; row < rows && col < cols)
                pieces[turn] = load<uint32_t, 4>(l.weights.data + (row * l.weights.stride + col) * sizeof(T));
        UNROLLED_FOR (int turn = 0; turn < TURNS; turn++) {
            int row = first + turn * ROWS_AT_ONCE, k = TRANSPOSED ? col : row, n = TRANSPOSED ? row : col;
            if (n >= WIDTH || k >= round_to(l.inputs, 32)) continue;
            char *panel = shared + l.weights_offset + k / PANEL_SIDE * K_APART + n / PANEL_SIDE * PANEL_BYTES;
            if (col < cols && col + N > cols) {
                Values last = values_of(pieces[turn]);
                clear_from(last, cols - col);
                pieces[turn] = piece_of(last);
            }
            for_planes(pieces[turn], [&](int plane, Pairs pairs) {
                UNROLLED_FOR (int i = 0; i < N / 2; i++)
                    *reinterpret_cast<uint32_t *>(
                        panel + plane * PLANE_APART + shuffled<N>(col) % 8 * 2 +
                        panel_offset(shuffled<N>(row % PANEL_SIDE), shuffled<N>(col) / 8 + i)) = pairs[i];
            });
        }
        if (TRANSPOSED && threadIdx.x < WIDTH) stage_bias(l, {{bias}});
    }

    // Two lanes share each of the warp's rows.
    static DEVICE void prefetch_row(const char *row, int bytes) {
#pragma unroll 1
        for (int byte = lane_index() / 16 * 128; byte < bytes; byte += 256) prefetch_to_cache(row + byte);
    }

    DEVICE const char *find_inputs(int rows_ahead) const {
        int cols = args.layers[0].inputs;
        const char *found = row_in(args.run, args.inputs, row_of(lane_index() % 16) + rows_ahead, args.rows, cols);
        if (found) prefetch_row(found, cols * args.inputs.buffer.element_bytes);
        return found;
    }

    // Makes it a part of the next product's left operand.
    DEVICE void keep(int piece, int half, const Piece &own) {
        for_planes(own, [&](int plane, Pairs pairs) {
            UNROLLED_FOR (int i = 0; i < N / 2; i++)
                values[plane][piece * N / 4 + i / 2].word[i % 2 * 2 + half] = pairs[i];
        });
    }

    DEVICE bool is_inside(int piece, int half, int cols) const {
        return own_row(half) < args.rows && own_col(piece) < round_to(cols, ROW_ALIGNMENT);
    }

    // Calls visit(its address, whether it exists, its number in either dimension) for a lane's pieces of a value.
    template <class Visit> DEVICE void for_pieces(place p, int cols, Visit visit) const {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            char *first = p.data + int64_t(own_row(half)) * p.row_bytes + own_col(0) * sizeof(T);
            int cols_left = own_row(half) < args.rows ? round_to(cols, ROW_ALIGNMENT) - own_col(0) : 0;
            UNROLLED_FOR (int piece = 0; piece < PIECES; piece++)
                visit(first + piece * 64, piece * 4 * N < cols_left, piece, half);
        }
    }

    DEVICE void store_pieces(const place &p, int cols, const Piece (&pieces)[PIECES][2]) const {
        if (!p.data) return;
        for_pieces(p, cols, [&](char *to, bool exists, int piece, int half) {
            if (exists) store(to, pieces[piece][half]);
        });
        if (!p.is_watched) return;
        bool is_small = true;
        for_pieces(p, cols, [&](char *, bool exists, int piece, int half) {
            is_small &= !exists || all_below(values_of(pieces[piece][half]), WATCH_LIMIT);
        });
        if (!is_small) raise_alarm(args.run, ALARM_LARGE);
    }

    DEVICE void load_inputs(const char *found) {
        const char *const rows[2] = {from_lane(found, lane_index() / 4), from_lane(found, lane_index() / 4 + 8)};
        int cols = args.layers[0].inputs;
        Piece pieces[PIECES][2];
        read_pieces<T>(args.inputs.buffer, args.inputs_are_whole, rows, cols, pieces);
        UNROLLED_FOR (int i = 0; i < 2 * PIECES; i++) keep(i / 2, i % 2, pieces[i / 2][i % 2]);
        store_pieces(args.loaded, cols, pieces);
    }

    // For the first OUTER columns.
    template <int OUTER, int INNER = WIDTH> DEVICE void multiply(const tall_layer &l) {
        if constexpr (INNER > 32)
            if (l.inputs <= INNER - 32) return multiply<OUTER, INNER - 32>(l);
        constexpr int FIRST = OWN_PLANES == 1 ? PLANE_PRODUCTS - 1 : 0;
        const char *weights = shared + l.weights_offset;
        Fragment ones = bf16_ones();
        discard<OUTER / 2>(sums), pin<1>(&ones);
        UNROLLED_FOR (int plane = 0; plane < OWN_PLANES; plane++) pin<INNER / 16>(values[plane]);
        begin_products();
        UNROLLED_FOR (int product = FIRST; product < PLANE_PRODUCTS; product++)
            UNROLLED_FOR (int k = 0; k < INNER; k += 16)
                multiply_fragment<Operand, OUTER, !TRANSPOSED>(sums, values[left_plane(product)][k / 16],
                                                               weights + k / PANEL_SIDE * K_APART +
                                                                   right_plane(product) * PLANE_APART,
                                                               k % PANEL_SIDE, k || product > FIRST);
        if (TRANSPOSED) multiply_fragment<bf16, OUTER, false>(sums, ones, shared + l.bias_panels, l.bias_k);
        commit_products();
        wait_for_products<0>();
        pin<OUTER / 2>(sums);
    }

    DEVICE Values sums_of(int piece, int half) const {
        Values own;
        UNROLLED_FOR (int i = 0; i < N; i++) own[i] = sums[piece * 2 * N + i / 2 * 4 + half * 2 + i % 2];
        return own;
    }

    // Backwards, its slope.
    static DEVICE Piece relu(const Values &own, const Piece &other) {
        if constexpr (sizeof(T) == 4) {
            return piece_of(apply_each<(TRANSPOSED ? FN_RELU : FN_RELU_SLOPE)>(own, values_of(other), 0.0f, 0.0f));
        } else {
            Piece pairs = piece_of(own);
            UNROLLED_FOR (int i = 0; i < N / 2; i++)
                pairs[i] =
                    TRANSPOSED ? pack_with_relu<T>(own[2 * i], own[2 * i + 1]) : pairs[i] & relu_passes<T>(other[i]);
            return pairs;
        }
    }

    DEVICE void finish_relu(const tall_layer &l) {
        Piece pieces[PIECES][2] = {};
        if (!TRANSPOSED)
            for_pieces(l.other, l.outputs, [&](const char *from, bool exists, int piece, int half) {
                if (exists) pieces[piece][half] = load<uint32_t, 4>(from);
            });
        UNROLLED_FOR (int i = 0; i < 2 * PIECES; i++)
            keep(i / 2, i % 2, pieces[i / 2][i % 2] = relu(sums_of(i / 2, i % 2), pieces[i / 2][i % 2]));
        store_pieces(l.out, l.outputs, pieces);
    }

    template <int OUTER> DEVICE void give_results(const tall_layer &l) {
        int cols = l.outputs;
        multiply<OUTER>(l);
        UNROLLED_FOR (int piece = 0; piece < OUTER / (4 * N); piece++) {
            if (piece * 4 * N >= cols) break;
            UNROLLED_FOR (int half = 0; half < 2; half++)
                if (is_inside(piece, half, cols))
                    write_results(args.results, own_row(half), own_col(piece), cols, sums_of(piece, half));
        }
    }

    DEVICE void finish_any(const tall_layer &l, bool has_results) {
        UNROLLED_FOR (int i = 0; i < 2 * PIECES; i++) {
            int piece = i / 2, half = i % 2, row = own_row(half), col = own_col(piece);
            Values own = {};
            if (is_inside(piece, half, l.outputs)) {
                auto other = l.other.data ? read<T, N>(l.other, row, col) : own;
                own = sums_of(piece, half);
                if (l.bare.data) write<T>(args.run, l.bare, row, col, l.outputs, own);
                if (l.function != FN_COPY) own = apply_any(l.function, own, other, l.scalar.f32[0], l.scalar.f32[1]);
                if (col + N > l.outputs) clear_from(own, l.outputs - col);
                if (l.out.data) write<T>(args.run, l.out, row, col, WIDTH, own);
                if (has_results) write_results(args.results, row, col, l.outputs, own);
            }
            keep(piece, half, piece_of(own));
        }
    }

    DEVICE void run() {
        const char *inputs = find_inputs(0);
        if (!args.weights_are_early) wait_for_previous(args.run);
#pragma unroll 1
        for (int layer = 0; layer < args.layer_count; layer++) stage_weights(args.layers[layer]);
        show_to_warpgroups();
        __syncthreads();
        if (args.weights_are_early) wait_for_previous(args.run);
        stamp(args.run, 3);
#pragma unroll 1
        for (int step = gridDim.x * GROUPS * TALL_TILE_ROWS; first_row < args.rows; first_row += step) {
            load_inputs(inputs);
            inputs = find_inputs(step);
#pragma unroll 1
            for (int layer = 0; layer < args.layer_count; layer++) {
                const tall_layer &l = args.layers[layer];
                if (int row = row_of(lane_index() % 16); !TRANSPOSED && l.other.data && row < args.rows)
                    prefetch_row(l.other.data + int64_t(row) * l.other.row_bytes, l.other.row_bytes);
                if (TRANSPOSED && l.ending == TALL_RESULTS && l.outputs <= 32) {
                    give_results<32>(l);
                    break;
                }
                if (l.ending == TALL_RESULTS) {
                    give_results<WIDTH>(l);
                    break;
                }
                multiply<WIDTH>(l);
                if (l.ending == TALL_RELU)
                    finish_relu(l);
                else
                    finish_any(l, args.results.data && layer == args.layer_count - 1);
            }
        }
        stamp(args.run, 4);
    }
};

template <class T, int WIDTH, bool TRANSPOSED>
__global__ void __launch_bounds__((TallChain<T, WIDTH, TRANSPOSED>::THREADS), 1)
    tall_chain_kernel(const __grid_constant__ tall_chain_args args) {
    begin_kernel(args.run);
    if constexpr (HAS_WARPGROUPS) TallChain<T, WIDTH, TRANSPOSED>{args}.run();
}

template <class T, int WIDTH> static kernel_choice choose_direction(bool transposed) {
    return choose(transposed ? tall_chain_kernel<T, WIDTH, true> : tall_chain_kernel<T, WIDTH, false>, 1023);
}

// Memory is the limit, so tf32 would gain nothing from fewer planes.
kernel_choice CHOOSER(tall_chain)(int width, bool transposed) {
    return with_narrow([&](auto type) {
        using T = std::conditional_t<sizeof(type) == 4, float, decltype(type)>;
        if constexpr (sizeof(T) == 8)
            return kernel_choice{};
        else
            return width == MAX_TALL_WIDTH ? choose_direction<T, MAX_TALL_WIDTH>(transposed)
                                           : choose_direction<T, MAX_TALL_WIDTH / 2>(transposed);
    });
}
