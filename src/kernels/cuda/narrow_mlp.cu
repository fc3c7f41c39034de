// A whole training step of a narrow ReLU network but the update. A block is one warpgroup: it keeps the weights in
// shared memory and their gradients in registers, and takes tile after tile of 64 rows forwards and backwards.
#include "kernels/cuda/buffers.cuh"
#include "kernels/cuda/narrow_mlp_arguments.h"
#include "kernels/cuda/pipe.cuh"
#include "kernels/cuda/places.cuh"
#include "kernels/formulas/losses.h"

// Every matrix is padded with zeros to a square panel, as warpgroups read it.
constexpr int GROUPS = NARROW_WIDTH / 8;
// One panel of gradients is being written while the products of the two before it may still read theirs.
constexpr int GRADIENT_PANELS = 3;

// With a SHORT_END the last layer has up to eight outputs, and its gradient is computed transposed, in few registers.
template <int LAYERS, bool SHORT_END> struct NarrowMlp {
    static DEVICE constexpr bool is_short(int layer) { return SHORT_END && layer == LAYERS - 1; }
    // For each layer: its weights, its input, eight rows of which its own is all ones, and its bias.
    static constexpr int SELECTORS = (2 * LAYERS + GRADIENT_PANELS) * PANEL_BYTES, BIASES = SELECTORS + LAYERS * 1024,
                         BYTES = BIASES + LAYERS * NARROW_WIDTH * 8;

    static constexpr int LAST_INPUT = (LAYERS - 1) * PANEL_BYTES;

    const narrow_mlp_args &args;
    int swapped = 0;
    const char *rows; // see find_rows
    char *shared = pinned_shared_memory(1024);
    // A lane's value i is in row i / 2 % 2 * 8 and column i / 4 * 8 + i % 2 after these.
    int row = warp_index() * 16 + lane_index() / 4, col = lane_index() % 4 * 2;
    int matrix_offset = panel_offset(warp_index() * 16 + lane_index() % 16, lane_index() / 16);
    float sums[32], weight_sums[LAYERS][32] = {}, bias_sums[4] = {}, loss = 0;
    Fragment values[4]; // the warp's rows, as the next product's left operand

    DEVICE char *weights(int layer) const { return shared + layer * PANEL_BYTES; }
    // The first and the last layer's change places after each tile, so that the next rows can come in early. What the
    // last leaves in the first's padding meets only weights of zero.
    DEVICE char *input(int layer) const {
        return shared + LAYERS * PANEL_BYTES +
               (layer == 0            ? swapped
                : layer == LAYERS - 1 ? LAST_INPUT - swapped
                                      : layer * PANEL_BYTES);
    }
    DEVICE char *gradient(int layer) const { return shared + (2 * LAYERS + layer % GRADIENT_PANELS) * PANEL_BYTES; }
    DEVICE char *selector(int layer) const { return shared + SELECTORS + layer * 1024; }
    // Each pair twice, as a lane holds it for its two rows.
    DEVICE float *bias(int layer) const {
        return reinterpret_cast<float *>(shared + BIASES) + layer * 2 * NARROW_WIDTH;
    }
    DEVICE char *own_matrices(char *panel, int k) const { return panel + (matrix_offset ^ k * 32); }

    DEVICE void stage_weights() const {
        UNROLLED_FOR (int layer = 0; layer < LAYERS; layer++) {
            const narrow_layer &l = args.layers[layer];
            for (int index = threadIdx.x; index < NARROW_WIDTH * GROUPS; index += WARPGROUP_THREADS) {
                int own = index / GROUPS, group = index % GROUPS;
                copy_async(weights(layer) + panel_offset(own, group),
                           l.weights + (own * round_to(l.inputs, ROW_ALIGNMENT) + group * 8) * 2,
                           own < l.outputs && group * 8 < l.inputs ? 16 : 0);
            }
            int own = threadIdx.x / 4 * 2 + threadIdx.x % 2;
            bias(layer)[threadIdx.x] = l.bias && own < l.outputs ? l.bias[own] : 0;
            uint32_t ones = threadIdx.x / 16 == layer ? 0x3f803f80 : 0;
            store(selector(layer) + threadIdx.x * 8, Vector<uint32_t, 2>{{ones, ones}});
        }
        for (int byte = threadIdx.x * 16; byte < PANEL_BYTES; byte += WARPGROUP_THREADS * 16)
            store(input(0) + byte, Vector<uint32_t, 4>{});
        commit_copies();
    }

    // NULL beyond the batch.
    DEVICE const char *row_in(const row_source &from, int64_t index, int cols) const {
        if (index >= args.rows) return nullptr;
        uint32_t sample = from.buffer.rows_per_sample == 1 ? index : uint32_t(index) / from.buffer.rows_per_sample;
        return buffer_row(from.buffer, from.order.samples ? find_sample(args.run, from.order, sample) : sample,
                          int(index), cols);
    }

    static __device__ __noinline__ uint32_t find_sample(const run_args &run, sample_order order, uint32_t sample) {
        run_clock clock = clock_of(run);
        return sample_place(order, &clock, sample);
    }

    // Each lane finds one row: even lanes their warp's inputs, odd ones the targets. They are fetched into the cache.
    DEVICE const char *find_rows(int64_t first) const {
        bool is_target = lane_index() % 2;
        const char *found = row_in(is_target ? args.targets : args.inputs, first + threadIdx.x / 2,
                                   is_target ? args.layers[LAYERS - 1].outputs : args.layers[0].inputs);
        if (found) prefetch_to_cache(found);
        return found;
    }

    DEVICE bool copies_inputs() const {
        return args.inputs.buffer.type == WICK_BFLOAT16 && args.inputs.buffer.is_aligned;
    }

    static DEVICE const char *from_lane(const char *rows, int lane) {
        return reinterpret_cast<const char *>(__shfl_sync(~0u, uint64_t(uintptr_t(rows)), lane));
    }

    DEVICE void load_inputs(char *panel) const {
        const buffer_args &buffer = args.inputs.buffer;
        const char *from = from_lane(rows, lane_index() & ~1);
        int cols = args.layers[0].inputs, own = threadIdx.x / 2;
        if (copies_inputs()) {
            for (int group = threadIdx.x % 2; group * 8 < cols; group += 2)
                copy_async(panel + panel_offset(own, group), from ? from + group * 16 : buffer.data,
                           from ? min(cols - group * 8, 8) * 2 : 0);
        } else {
#pragma unroll 1
            for (int group = threadIdx.x % 2; group * 8 < cols; group += 2)
                store(panel + panel_offset(own, group),
                      convert<bf16>(from ? read_group<float>(buffer, from, group * 8, cols - group * 8)
                                         : Vector<float, 8>{}));
        }
        commit_copies();
    }

    DEVICE void keep_values(char *panel) const {
        UNROLLED_FOR (int k = 0; k < 4; k++) store_matrices(own_matrices(panel, k), values[k]);
    }

    DEVICE void forwards() {
        UNROLLED_FOR (int k = 0; k < 4; k++) values[k] = load_matrices<false>(own_matrices(input(0), k));
        UNROLLED_FOR (int layer = 0; layer < LAYERS; layer++) {
            UNROLLED_FOR (int group = 0; group < (is_short(layer) ? 1 : GROUPS); group++) {
                auto pairs = load<float, 4>(bias(layer) + group * 16 + col * 2);
                UNROLLED_FOR (int i = 0; i < 4; i++) sums[group * 4 + i] = pairs[i];
            }
            if (is_short(layer))
                start_short_product(sums, values, weights(layer));
            else
                start_square_product<false, true>(sums, values, weights(layer));
            if (layer == 1) __syncthreads(); // every warp is then done with the tile before
            if (layer) keep_values(input(layer));
            if (is_short(layer))
                finish_short_product(sums, values);
            else
                finish_square_product<0>(sums, values);
            if (layer == LAYERS - 1) break;
            UNROLLED_FOR (int i = 0; i < 16; i++)
                values[i / 4].word[i % 4] = pack_with_relu(sums[2 * i], sums[2 * i + 1]);
        }
    }

    static DEVICE uint32_t pack(float first, float second) {
        return load<uint32_t, 1>(convert<bf16>(Vector<float, 2>{{first, second}}).at)[0];
    }

    DEVICE float target_at(const char *from, int column) const {
        if (!from || column >= args.layers[LAYERS - 1].outputs) return 0;
        return args.targets.buffer.type == WICK_FLOAT32 ? reinterpret_cast<const float *>(from)[column]
                                                        : read_element<float>(from, args.targets.buffer.type, column);
    }

    // `first` has the targets of the first group, which were asked for before the forward pass.
    DEVICE void compare(const char *const *targets, const float *first) {
        UNROLLED_FOR (int group = 0; group < GROUPS; group++) {
            float slopes[4] = {};
            if (!group || (!SHORT_END && group * 8 < args.layers[LAYERS - 1].outputs))
                UNROLLED_FOR (int i = 0; i < 4; i++) {
                    float target = group ? target_at(targets[i / 2], group * 8 + col + i % 2) : first[i],
                          predicted = targets[i / 2] ? sums[group * 4 + i] : 0;
                    loss += point_loss_value(LOSS_SQUARED_ERROR, predicted, target, 0.0f);
                    slopes[i] = args.scale * point_loss_slope(LOSS_SQUARED_ERROR, predicted, target, 0.0f);
                }
            UNROLLED_FOR (int half = 0; half < 2; half++)
                values[group / 2].word[group % 2 * 2 + half] = pack(slopes[2 * half], slopes[2 * half + 1]);
        }
    }

    DEVICE void backwards() {
        UNROLLED_FOR (int layer = LAYERS - 1; layer >= 0; layer--) {
            if (layer) start_square_product<true, false>(sums, values, weights(layer), is_short(layer) ? 1 : 4);
            keep_values(gradient(layer));
            show_to_warpgroups();
            __syncthreads();
            begin_gradients();
            if (is_short(layer))
                add_short_gradient<true>(weight_sums[layer], input(layer), gradient(layer));
            else
                add_square_gradient(weight_sums[layer], gradient(layer), input(layer));
            add_short_gradient<false>(bias_sums, gradient(layer), selector(layer));
            commit_products();
            if (!layer) break;
            if (LAYERS >= 4 && layer == LAYERS - 3 && copies_inputs()) load_inputs(input(LAYERS - 1));
            finish_square_product<1>(sums, values);
            UNROLLED_FOR (int k = 0; k < 4; k++) {
                Fragment results = load_matrices<false>(own_matrices(input(layer), k));
                UNROLLED_FOR (int i = 0; i < 4; i++)
                    values[k].word[i] =
                        pack(sums[8 * k + 2 * i], sums[8 * k + 2 * i + 1]) & relu_passes(results.word[i]);
            }
        }
    }

    DEVICE void finish_gradients() {
        finish_sums<4>(bias_sums);
        UNROLLED_FOR (int layer = 0; layer < LAYERS; layer++) {
            if (is_short(layer))
                finish_sums<4>(weight_sums[layer]);
            else
                finish_sums<32>(weight_sums[layer]);
        }
    }

    DEVICE void store_parts() const {
        UNROLLED_FOR (int layer = 0; layer < LAYERS; layer++) {
            const narrow_layer &l = args.layers[layer];
            int stride = round_to(l.inputs, ROW_ALIGNMENT);
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                int own = row + half * 8;
                UNROLLED_FOR (int i = 0; i < 2; i++)
                    if (is_short(layer) && own < stride && col + i < l.outputs)
                        l.weight_parts[(blockIdx.x * l.outputs + col + i) * stride + own] =
                            weight_sums[layer][half * 2 + i];
                if (own >= l.outputs) continue;
                float *to = l.weight_parts + (blockIdx.x * l.outputs + own) * stride + col;
                UNROLLED_FOR (int group = 0; group < GROUPS; group++)
                    if (!is_short(layer) && group * 8 < stride)
                        store(to + group * 8, Vector<float, 2>{{weight_sums[layer][group * 4 + half * 2],
                                                                weight_sums[layer][group * 4 + half * 2 + 1]}});
                if (l.bias_parts && col == (layer & ~1))
                    l.bias_parts[blockIdx.x * round_to(l.outputs, ROW_ALIGNMENT) + own] =
                        bias_sums[half * 2 + layer % 2];
            }
        }
        float *warps = bias(0), total = sum_across_lanes(loss, 5);
        if (lane_index() == 0) warps[warp_index()] = total;
        __syncthreads();
        total = (warps[0] + warps[1] + warps[2] + warps[3]) / args.layers[LAYERS - 1].outputs;
        if (threadIdx.x) return;
        args.loss_parts[blockIdx.x * ROW_ALIGNMENT] = total;
        if (!isfinite(total)) raise_alarm(args.run, ALARM_NOT_FINITE);
    }

    DEVICE void run() {
        int64_t first = blockIdx.x * NARROW_WIDTH;
        rows = find_rows(first);
        wait_for_previous(args.run);
        stage_weights();
        __syncthreads();
        load_inputs(input(0));
        wait_for_copies<0>();
        show_to_warpgroups();
        __syncthreads();
        stamp(args.run, 3);
#pragma unroll 1
        while (first < args.rows) {
            const char *targets[2] = {from_lane(rows, lane_index() / 4 * 2 + 1),
                                      from_lane(rows, lane_index() / 4 * 2 + 17)};
            float first_targets[4];
            UNROLLED_FOR (int i = 0; i < 4; i++) first_targets[i] = target_at(targets[i / 2], col + i % 2);
            rows = find_rows(first += gridDim.x * NARROW_WIDTH);
            forwards();
            compare(targets, first_targets);
            backwards();
            finish_gradients();
            if (LAYERS < 4 || !copies_inputs()) {
                __syncthreads();
                load_inputs(input(LAYERS - 1));
            }
            swapped = LAST_INPUT - swapped;
            wait_for_copies<0>();
            __syncwarp();
        }
        __syncthreads();
        stamp(args.run, 4);
        store_parts();
        stamp(args.run, 5);
    }
};

template <int LAYERS, bool SHORT_END>
__global__ void __launch_bounds__(WARPGROUP_THREADS, 2)
    narrow_mlp_kernel(const __grid_constant__ narrow_mlp_args args) {
    begin_kernel(args.run);
    if constexpr (HAS_WARPGROUPS) NarrowMlp<LAYERS, SHORT_END>{args}.run();
}

template <int LAYERS, bool SHORT_END> static kernel_choice choose_layers(int layers) {
    if constexpr (LAYERS > 2)
        if (layers < LAYERS) return choose_layers<LAYERS - 1, SHORT_END>(layers);
    return choose(narrow_mlp_kernel<LAYERS, SHORT_END>, NarrowMlp<LAYERS, SHORT_END>::BYTES + 1023);
}

kernel_choice choose_narrow_mlp(int layers, int outputs) {
    return outputs <= NARROW_SHORT_END ? choose_layers<MAX_NARROW_LAYERS, true>(layers)
                                       : choose_layers<MAX_NARROW_LAYERS - 1, false>(layers);
}
