// A whole training step of a narrow ReLU network but the update. A block keeps the weights in shared memory. Three of
// its warpgroups, the workers, each take tile after tile of 64 rows forwards and backwards, and leave every layer's
// input and gradient in panels. The fourth multiplies those, and keeps the weights' gradients in its registers.
#include "kernels/cuda/narrow_mlp_arguments.h"
#include "kernels/cuda/planes.cuh"
#include "kernels/cuda/row_sources.cuh"
#include "kernels/formulas/losses.h"

// Every matrix is padded with zeros to a square panel, as warpgroups read it.
[[maybe_unused]] constexpr int GROUPS = NARROW_WIDTH / 8, WORKER_THREADS = NARROW_WORKERS * WARPGROUP_THREADS,
                               THREADS = WORKER_THREADS + WARPGROUP_THREADS;
// A strip is the sixteen rows of a panel that one product takes.
[[maybe_unused]] constexpr int STRIP_BYTES = 16 * BOX_BYTES;

// For each worker and layer: its panels have been written, and have been multiplied.
struct NarrowGates {
    uint64_t filled[NARROW_WORKERS][MAX_NARROW_LAYERS], emptied[NARROW_WORKERS][MAX_NARROW_LAYERS];
    float losses[WORKER_THREADS / 32];
};

// With a SHORT_END the last layer has up to eight outputs, and its gradients are computed transposed, in few registers.
template <int LAYERS, bool SHORT_END> struct NarrowBlock {
    static constexpr int LAST = LAYERS - 1, WORKER_BYTES = (LAYERS + 2) * PANEL_BYTES,
                         BIASES = LAYERS * PANEL_BYTES + NARROW_WORKERS * WORKER_BYTES,
                         ONES = BIASES + LAYERS * STRIP_BYTES, BYTES = ONES + STRIP_BYTES;

    const narrow_mlp_args &args;
    NarrowGates &gates;
    char *shared = pinned_shared_memory(1024);

    static DEVICE constexpr bool is_short(int layer) { return SHORT_END && layer == LAST; }
    DEVICE char *weights(int layer) const { return shared + layer * PANEL_BYTES; }
    // Its planes are the first rows of a strip, which a product with ones adds up.
    DEVICE char *bias(int layer) const { return shared + BIASES + layer * STRIP_BYTES; }
    DEVICE char *input(int worker, int layer) const { return weights(LAYERS + layer) + worker * WORKER_BYTES; }
    // The last two layers' have panels of their own. Each of the others takes one that a later layer is done with.
    DEVICE char *gradient(int worker, int layer) const {
        return input(worker, LAST - layer == 2 ? LAST : LAYERS + (LAST - layer) % 3);
    }

    static DEVICE void arrive_as_warp(uint64_t *gate) {
        __syncwarp();
        if (lane_index() == 0) arrive_at(gate);
    }

    DEVICE void prepare() const {
        if (int worker = threadIdx.x / LAYERS; worker < NARROW_WORKERS) {
            make_gate(gates.filled[worker] + threadIdx.x % LAYERS, 4);
            make_gate(gates.emptied[worker] + threadIdx.x % LAYERS, 4);
        }
        for (int byte = BIASES + threadIdx.x * 4; byte < BYTES; byte += THREADS * 4)
            *reinterpret_cast<uint32_t *>(shared + byte) = byte < ONES ? 0 : bf16_ones().word[0];
        __syncthreads();
    }

    // The first layer's inputs are shuffled, since they come from memory straight into fragments.
    DEVICE void stage_weights() const {
        int own = threadIdx.x / GROUPS, group = threadIdx.x % GROUPS, biased = threadIdx.x / NARROW_WIDTH,
            unit = threadIdx.x % NARROW_WIDTH;
        RowPiece first = {};
        UNROLLED_FOR (int layer = 0; layer < LAYERS; layer++) {
            const narrow_layer &l = args.layers[layer];
            const char *from = l.weights + (own * round_to(l.inputs, ROW_ALIGNMENT) + group * 8) * 2;
            bool exists = own < l.outputs && group * 8 < l.inputs;
            if (layer) copy_async(weights(layer) + panel_offset(own, group), from, exists ? 16 : 0);
            if (!layer && exists) first = load<uint32_t, 4>(from);
        }
        commit_copies();
        if (biased < LAYERS && args.layers[biased].bias && unit < args.layers[biased].outputs) {
            Vector<float, 1> rest = {{args.layers[biased].bias[unit]}};
            UNROLLED_FOR (int plane = 0; plane < PLANES; plane++)
                store(bias(biased) + panel_offset(plane, unit / 8) + unit % 8 * 2, take_plane(rest));
        }
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            int col = shuffled<8>(group * 8 + 2 * i);
            *reinterpret_cast<uint32_t *>(weights(0) + panel_offset(own, col / 8) + col % 8 * 2) = first[i];
        }
        wait_for_copies<0>();
        show_to_warpgroups();
        __syncthreads();
    }

    // The first half of a warp finds its rows' inputs, and the second their targets. They are fetched into the cache.
    DEVICE const char *find_rows(uint32_t first) const {
        bool is_target = lane_index() >= 16;
        const char *found =
            row_in(args.run, is_target ? args.targets : args.inputs, first + warp_index() % 4 * 16 + lane_index() % 16,
                   args.rows, is_target ? args.layers[LAST].outputs : args.layers[0].inputs);
        if (found) prefetch_to_cache(found);
        return found;
    }

    // A strip of ones beside each input gives the bias's gradient as eight more columns. A short layer's is the product
    // of ones with its gradient.
    DEVICE void start_gradients(float *sums, const Fragment &ones, int worker, int layer) const {
        const char *in = input(worker, layer), *out = gradient(worker, layer);
        UNROLLED_FOR (int k = 0; k < NARROW_WIDTH; k += 16) {
            if (is_short(layer)) {
                multiply_panels<bf16, NARROW_SHORT_END, true, true>(sums, in, out, k);
                multiply_fragment<bf16, NARROW_SHORT_END, true>(sums + 4, ones, out, k);
            } else {
                multiply_panels<bf16, NARROW_WIDTH + 8, true, true>(sums, out, in, k, true,
                                                                    int(shared + ONES - in) - k * BOX_BYTES);
            }
        }
    }

    DEVICE void store_gradients(const float *sums, int layer) const {
        const narrow_layer &l = args.layers[layer];
        int stride = round_to(l.inputs, ROW_ALIGNMENT), col = lane_index() % 4 * 2;
        float *to = l.weight_parts + blockIdx.x * l.outputs * stride,
              *bias_to = l.bias_parts + blockIdx.x * round_to(l.outputs, ROW_ALIGNMENT);
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const float *own = sums + half * 2;
            int row = warp_index() % 4 * 16 + half * 8 + lane_index() / 4;
            if (is_short(layer)) {
                UNROLLED_FOR (int i = 0; i < 2; i++) {
                    if (row < stride && col + i < l.outputs) to[(col + i) * stride + row] = own[i];
                    if (l.bias_parts && row == 0) bias_to[col + i] = own[4 + i];
                }
            } else if (row < l.outputs) {
                UNROLLED_FOR (int group = 0; group < GROUPS; group++)
                    if (group * 8 < stride)
                        store(to + row * stride + group * 8 + col,
                              Vector<float, 2>{{own[group * 4], own[group * 4 + 1]}});
                if (l.bias_parts && col == 0) bias_to[row] = own[GROUPS * 4];
            }
        }
    }

    DEVICE void sum_gradients() const {
        constexpr int LAYER_SUMS = (NARROW_WIDTH + 8) / 2, SUMS = LAST * LAYER_SUMS + (SHORT_END ? 8 : LAYER_SUMS);
        Fragment ones = bf16_ones();
        float sums[LAYERS * LAYER_SUMS] = {};
        int worker = 0, parity = 0;
#pragma unroll 1
        for (uint32_t first = blockIdx.x * NARROW_WIDTH; first < args.rows; first += gridDim.x * NARROW_WIDTH) {
            pin<SUMS>(sums), pin<1>(&ones);
            UNROLLED_FOR (int layer = LAST; layer >= 0; layer--) {
                wait_at(gates.filled[worker] + layer, parity);
                begin_products();
                start_gradients(sums + layer * LAYER_SUMS, ones, worker, layer);
                commit_products();
                if (layer == LAST) continue;
                wait_for_products<1>();
                arrive_as_warp(gates.emptied[worker] + layer + 1);
            }
            wait_for_products<0>();
            pin<SUMS>(sums);
            arrive_as_warp(gates.emptied[worker]);
            if (++worker == NARROW_WORKERS) worker = 0, parity ^= 1;
        }
        UNROLLED_FOR (int layer = 0; layer < LAYERS; layer++) store_gradients(sums + layer * LAYER_SUMS, layer);
    }
};

template <int LAYERS, bool SHORT_END> struct NarrowWorker : NarrowBlock<LAYERS, SHORT_END> {
    using Block = NarrowBlock<LAYERS, SHORT_END>;
    using Block::args, Block::gates, Block::is_short, Block::LAST;

    int worker, parity = 0;
    int matrix_offset = panel_offset(warp_index() % 4 * 16 + lane_index() % 16, lane_index() / 16);
    // A lane's value i is in row i / 2 % 2 * 8 + lane / 4 and column i / 4 * 8 + lane % 4 * 2 + i % 2 of its warp's.
    float sums[32], first_targets[4], loss = 0;
    Fragment values[4]; // the warp's rows, as the next product's left operand

    DEVICE char *own_matrices(char *panel, int k) const { return panel + (matrix_offset ^ k * 32); }

    DEVICE void keep_values(char *panel, int count = 4) const {
        UNROLLED_FOR (int k = 0; k < count; k++) store_matrices(own_matrices(panel, k), values[k]);
    }

    DEVICE void keep_inputs(const RowPiece (&inputs)[2][2]) const {
        int offset = panel_offset(warp_index() % 4 * 16 + lane_index() / 4, lane_index() % 4);
        UNROLLED_FOR (int i = 0; i < 4; i++)
            if (i < 2 || args.layers[0].inputs > 32)
                store(this->input(worker, 0) + (offset ^ i / 2 * 64) + i % 2 * 8 * BOX_BYTES, inputs[i / 2][i % 2]);
    }

    template <int WIDTH, int STEPS, class Work> DEVICE void multiply_forwards(int layer, Work meanwhile) {
        Fragment ones = bf16_ones();
        discard<WIDTH / 2>(sums), pin<STEPS>(values), pin<1>(&ones);
        begin_products();
        multiply_fragment<bf16, WIDTH, true>(sums, ones, this->bias(layer), 0, false);
        UNROLLED_FOR (int k = 0; k < STEPS; k++)
            multiply_fragment<bf16, WIDTH, false>(sums, values[k], this->weights(layer), 16 * k);
        commit_products();
        meanwhile();
        wait_for_products<0>();
        pin<WIDTH / 2>(sums), pin<STEPS>(values);
    }

    // The inputs go to their panel last, since the tile before needs it longest.
    DEVICE void forwards(const char *found) {
        const char *const rows[2] = {from_lane(found, lane_index() / 4), from_lane(found, lane_index() / 4 + 8)};
        RowPiece inputs[2][2];
        read_pieces<bf16>(args.inputs.buffer, args.inputs_are_whole, rows, args.layers[0].inputs, inputs);
        fetch_first_targets(found);
        UNROLLED_FOR (int i = 0; i < 16; i++) values[i / 4].word[i % 4] = inputs[i / 8][i % 2][i / 2 % 4];
        if (args.layers[0].inputs > 32)
            multiply_forwards<NARROW_WIDTH, 4>(0, [] {});
        else
            multiply_forwards<NARROW_WIDTH, 2>(0, [] {});
        UNROLLED_FOR (int layer = 1; layer < LAYERS; layer++) {
            auto keep_panels = [&] {
                if (layer == 1 || layer == LAST) wait_at(gates.emptied[worker] + (layer < LAST), parity ^ 1);
                if (layer == LAST) keep_inputs(inputs);
                keep_values(this->input(worker, layer));
            };
            UNROLLED_FOR (int i = 0; i < 16; i++)
                values[i / 4].word[i % 4] = pack_with_relu<bf16>(sums[2 * i], sums[2 * i + 1]);
            if (is_short(layer))
                multiply_forwards<NARROW_SHORT_END, 4>(layer, keep_panels);
            else
                multiply_forwards<NARROW_WIDTH, 4>(layer, keep_panels);
        }
    }

    static DEVICE uint32_t pack(float first, float second) {
        return load<uint32_t, 1>(convert<bf16>(Vector<float, 2>{{first, second}}).at)[0];
    }

    DEVICE bool has_float_targets() const { return args.targets.buffer.type == WICK_FLOAT32; }
    static DEVICE const char *target_row(const char *found, int half) {
        return from_lane(found, 16 + half * 8 + lane_index() / 4);
    }

    DEVICE float target_at(const char *row, int group, int i, bool is_float) const {
        int column = group * 8 + lane_index() % 4 * 2 + i % 2;
        if (!row || column >= args.layers[LAST].outputs) return 0;
        return is_float ? reinterpret_cast<const float *>(row)[column]
                        : read_element<float>(row, args.targets.buffer.type, column);
    }

    DEVICE void fetch_first_targets(const char *found) {
        const char *const rows[2] = {target_row(found, 0), target_row(found, 1)};
        UNROLLED_FOR (int i = 0; i < 4; i++)
            first_targets[i] = target_at(has_float_targets() ? rows[i / 2] : nullptr, 0, i, true);
    }

    DEVICE void compare(const char *found) {
        const char *const rows[2] = {target_row(found, 0), target_row(found, 1)};
        if (!has_float_targets())
            UNROLLED_FOR (int i = 0; i < 4; i++) first_targets[i] = target_at(rows[i / 2], 0, i, false);
        UNROLLED_FOR (int group = 0; group < GROUPS; group++) {
            float slopes[4] = {};
            if (!group || (!SHORT_END && group * 8 < args.layers[LAST].outputs))
                UNROLLED_FOR (int i = 0; i < 4; i++) {
                    float target = group ? target_at(rows[i / 2], group, i, has_float_targets()) : first_targets[i],
                          predicted = rows[i / 2] ? sums[group * 4 + i] : 0;
                    loss += point_loss_value(LOSS_SQUARED_ERROR, predicted, target, 0.0f);
                    slopes[i] = args.scale * point_loss_slope(LOSS_SQUARED_ERROR, predicted, target, 0.0f);
                }
            UNROLLED_FOR (int half = 0; half < 2; half++)
                values[group / 2].word[group % 2 * 2 + half] = pack(slopes[2 * half], slopes[2 * half + 1]);
        }
    }

    DEVICE void backwards() {
        UNROLLED_FOR (int layer = LAST; layer >= 0; layer--) {
            int steps = is_short(layer) ? 1 : 4;
            if (layer) {
                discard<32>(sums), pin<4>(values);
                begin_products();
                UNROLLED_FOR (int k = 0; k < steps; k++)
                    multiply_fragment<bf16, NARROW_WIDTH, true>(sums, values[k], this->weights(layer), 16 * k, k);
                commit_products();
            }
            if (LAST - layer == 2) wait_at(gates.emptied[worker] + LAST, parity);
            if (LAST - layer == 4) wait_at(gates.emptied[worker] + LAST - 1, parity);
            keep_values(this->gradient(worker, layer), steps);
            show_to_warpgroups();
            this->arrive_as_warp(gates.filled[worker] + layer);
            if (!layer) break;
            Fragment results[4];
            UNROLLED_FOR (int k = 0; k < 4; k++)
                results[k] = load_matrices<false>(own_matrices(this->input(worker, layer), k));
            wait_for_products<0>();
            pin<32>(sums), pin<4>(values);
            UNROLLED_FOR (int i = 0; i < 16; i++)
                values[i / 4].word[i % 4] =
                    pack(sums[2 * i], sums[2 * i + 1]) & relu_passes<bf16>(results[i / 4].word[i % 4]);
        }
    }

    DEVICE void store_loss() const {
        float own = sum_across_lanes(loss, 5), total = 0;
        if (lane_index() == 0) gates.losses[warp_index()] = own;
        sync_first_threads<WORKER_THREADS>();
        if (threadIdx.x) return;
        for (float part : gates.losses) total += part;
        args.loss_parts[blockIdx.x * ROW_ALIGNMENT] = total / args.layers[LAST].outputs;
        if (!isfinite(total)) raise_alarm(args.run, ALARM_NOT_FINITE);
    }

    DEVICE void run(uint32_t first, const char *found) {
#pragma unroll 1
        for (; first < args.rows; parity ^= 1) {
            forwards(found);
            compare(found);
            found = this->find_rows(first += NARROW_WORKERS * gridDim.x * NARROW_WIDTH);
            backwards();
        }
        stamp(args.run, 4);
        store_loss();
    }
};

template <int LAYERS, bool SHORT_END>
__global__ void __launch_bounds__(THREADS, 1) narrow_mlp_kernel(const __grid_constant__ narrow_mlp_args args) {
    if constexpr (HAS_WARPGROUPS) {
        __shared__ NarrowGates gates;
        begin_kernel(args.run);
        NarrowBlock<LAYERS, SHORT_END> block{args, gates};
        int group = __shfl_sync(~0u, warp_index() / 4, 0);
        uint32_t first = (blockIdx.x + group * gridDim.x) * NARROW_WIDTH;
        const char *found = block.find_rows(first);
        block.prepare();
        wait_for_previous(args.run);
        block.stage_weights();
        stamp(args.run, 3);
        if (group < NARROW_WORKERS) {
            keep_registers<104>();
            NarrowWorker<LAYERS, SHORT_END>{block, group}.run(first, found);
        } else {
            take_registers<200>();
            block.sum_gradients();
        }
    }
}

template <int LAYERS, bool SHORT_END> static kernel_choice choose_layers(int layers) {
    if constexpr (LAYERS > 2)
        if (layers < LAYERS) return choose_layers<LAYERS - 1, SHORT_END>(layers);
    return choose(narrow_mlp_kernel<LAYERS, SHORT_END>, NarrowBlock<LAYERS, SHORT_END>::BYTES + 1023);
}

kernel_choice choose_narrow_mlp(int layers, int outputs) {
    return outputs <= NARROW_SHORT_END ? choose_layers<MAX_NARROW_LAYERS, true>(layers)
                                       : choose_layers<MAX_NARROW_LAYERS - 1, false>(layers);
}
