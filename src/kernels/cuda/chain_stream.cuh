// A chain whose weights do not all fit in shared memory. They come through a pipe, which stays full from one product to
// the next. A stage holds the weights of 16 columns for each warp.
#pragma once

#include "kernels/cuda/chain_product.cuh"
#include "kernels/cuda/pipe.cuh"

template <class T> constexpr int STREAM_STEP = STREAM_INNER_BYTES / sizeof(T);

template <class T> constexpr bool IS_TURNED = HAS_WARPGROUPS && sizeof(T) == 2;

// A warp's part of a stage, whose boxes lie side by side.
template <class T, bool TRANSPOSED> struct StageOperand {
    static constexpr int BOX_ROWS = TRANSPOSED ? STREAM_STEP<T> : STREAM_COLS;
    const char *stage;
    int first;

    DEVICE const char *address(int row, int k) const {
        uint32_t byte = (TRANSPOSED ? first + row : k) * sizeof(T);
        return stage + byte / BOX_BYTES * (BOX_ROWS * BOX_BYTES) +
               panel_offset(TRANSPOSED ? k : first + row, byte / 16) + byte % 16;
    }
    DEVICE T element(int row, int k) const { return *reinterpret_cast<const T *>(address(row, k)); }
};

template <class Tile> DEVICE char *ring_of(const Tile &tile) {
    char *first = tile.shared + tile.args.stream_offset;
    return first + (-shared_address(first) & (STREAM_ALIGNMENT - 1));
}

// The work of the block's last warp.
template <class T, class Tile> DEVICE void copy_streams(const Tile &tile, PipeGates &gates) {
    const chain_args &args = tile.args;
    char *ring = ring_of(tile);
    Pipe pipe{gates, args.stream_stages};
    if (!Pipe::copies()) return;
    int before_wait = args.streams_early ? args.stream_stages : 0;
#pragma unroll 1
    for (int index = args.early_steps; index < args.step_count; index++) {
        const chain_step &step = step_of(args, index);
        if (step.kind != OP_PRODUCT) continue;
        const box_source &source = item_of<box_source>(args, args.sources_at, step.source);
        int side = step.transposed ? STREAM_STEP<T> : STREAM_COLS,
            box_bytes = STREAM_STAGE_BYTES / side / sizeof(T) * BOX_BYTES;
#pragma unroll 1
        for (int first = 0, k = 0; first < step.out_cols; pipe.send()) {
            if (!before_wait--) wait_for_previous(args.run);
            int col = step.transposed ? k : first,
                cols = min((step.transposed ? step.in_cols : step.out_cols) - col, side);
            int boxes = IS_TURNED<T> ? 2 : (cols * sizeof(T) + BOX_BYTES - 1) / BOX_BYTES;
            pipe.claim(boxes * step.groups * BOX_BYTES);
#pragma unroll 1
            for (int box = 0; box < boxes; box++)
                pipe.copy(ring + pipe.stage * STREAM_STAGE_BYTES + box * box_bytes, source, step.transposed ? first : k,
                          col * sizeof(T) + box * BOX_BYTES);
            if ((k += STREAM_STEP<T>) >= step.in_cols) k = 0, first += STREAM_COLS;
        }
    }
    commit_copies();
    wait_for_copies<0>();
}

template <class T, bool TRANSPOSED>
DEVICE void add_stage(WarpProduct<T> &product, SharedOperand<T, false> a, StageOperand<T, TRANSPOSED> b, int inner) {
    if (inner >= STREAM_STEP<T>) {
        WarpProduct<T> odd;
        UNROLLED_FOR (int k = 0; k < STREAM_STEP<T>; k += 32) {
            product.add(a, b, k);
            odd.add(a, b, k + 16);
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) product.sums[0][0][i] += odd.sums[0][0][i];
    } else {
#pragma unroll 2
        for (int k = 0; k < inner; k += 16) product.add(a, b, k);
    }
}

template <class T, class Tile> DEVICE void product_step_by_warps(const Tile &tile, const chain_step &step, Pipe pipe) {
    const char *ring = ring_of(tile);
    const TileValue<T> a = tile.in(step, 0);
    int cols = step.out_cols, inner = step.in_cols, own_col = tile.warp * 16;
#pragma unroll 1
    for (int first = 0; first < cols; first += STREAM_COLS) {
        ProductTile<T, Tile> own{tile, step, {0, first + own_col}};
        bool has_work = first + own_col < cols;
        if (has_work) own.begin();
#pragma unroll 1
        for (int k = 0; k < inner; k += STREAM_STEP<T>, pipe.advance()) {
            SharedOperand<T, false> left{a.at + k * sizeof(T), a.row_bytes};
            const char *stage = ring + pipe.stage * STREAM_STAGE_BYTES;
            pipe.await();
            if (has_work && step.transposed) add_stage<T, false>(own.product, left, {stage, own_col}, inner - k);
            if (has_work && !step.transposed) add_stage<T, true>(own.product, left, {stage, own_col}, inner - k);
            pipe.release(pipe.stage);
        }
        if (has_work) own.finish();
    }
}

// A lane's eight values of a tile that was computed transposed.
template <class T> struct TurnedLane {
    using Lane = WarpProduct<T>;
    int col;

    DEVICE float *wide(const TileValue<T> &value, int i) const {
        return reinterpret_cast<float *>(value.at + Lane::col_of(i) * value.row_bytes) + col + Lane::row_of(i);
    }
    DEVICE char *matrix_row(const TileValue<T> &value) const {
        return value.at + (lane_index() % 8 + lane_index() / 16 * 8) * value.row_bytes +
               (col + (lane_index() & 8)) * sizeof(T);
    }

    DEVICE Vector<float, 8> bias(char *biases) const { return gather_any({biases, 0, false}); }

    DEVICE Vector<float, 8> gather_any(const TileValue<T> &from) const {
        Vector<float, 8> values;
        if (from.is_narrow) {
            Fragment f = load_matrices<true>(matrix_row(from));
            Vector<T, 8> narrow;
            memcpy(static_cast<void *>(&narrow), &f, sizeof f);
            return convert<float>(narrow);
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = *wide(from, i);
        return values;
    }

    DEVICE void scatter_any(const TileValue<T> &to, Vector<float, 8> values, int cols) const {
        UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = col + Lane::row_of(i) < cols ? values[i] : 0;
        if (to.is_narrow) return store_transposed_matrices(matrix_row(to), fragment_of<T>(values.at));
        UNROLLED_FOR (int i = 0; i < 8; i++) *wide(to, i) = values[i];
    }
};

// Warpgroups multiply 64 rows, so the weights are their left operand and the tile's 16 rows the right one, which first
// move into panels behind the ring. That reads half as much shared memory as warps would.
template <class T, class Tile> struct TurnedProduct {
    static constexpr int STEP = STREAM_STEP<T>, ROWS_BYTES = 16 * BOX_BYTES;
    const Tile &tile;
    const chain_step &step;
    Pipe pipe;
    char *ring = ring_of(tile), *panels = ring + pipe.stages * STREAM_STAGE_BYTES;
    int cols = step.out_cols, inner = round_to(step.in_cols, 16);

    DEVICE void move_rows() const {
        const TileValue<T> a = tile.in(step, 0);
        int row = threadIdx.x / 16, piece = threadIdx.x % 16;
#pragma unroll 1
        for (int k = 0; k < inner; k += 4 * STEP)
            UNROLLED_FOR (int own = k / 8 + piece, i = 0; i < 4; i++, own += 16) {
                auto values =
                    own * 8 < inner ? load<uint32_t, 4>(a.at + row * a.row_bytes + own * 16) : Vector<uint32_t, 4>{};
                if (k + i * STEP < inner) store(panels + own / 8 * ROWS_BYTES + panel_offset(row, piece), values);
            }
        show_to_warpgroups();
        tile.sync();
    }

    // Whole stages, which the pipe fills up with zeros.
    template <bool TRANSPOSED> DEVICE void multiply(float *sums) {
        const char *rows = panels;
#pragma unroll 1
        do {
            const char *weights =
                ring + pipe.stage * STREAM_STAGE_BYTES + tile.warp / 4 * (TRANSPOSED ? 2 : 1) * PANEL_BYTES;
            pipe.await();
            pin<8>(sums);
            begin_products();
            UNROLLED_FOR (int k = 0; k < STEP; k += 16)
                multiply_panels<T, 16, TRANSPOSED, false>(sums,
                                                          weights + k / PANEL_SIDE * (TRANSPOSED ? 1 : 2) * PANEL_BYTES,
                                                          rows + k / PANEL_SIDE * ROWS_BYTES, k % PANEL_SIDE);
            commit_products();
            wait_for_products<0>();
            pin<8>(sums);
            pipe.release(pipe.stage);
            pipe.advance();
        } while ((rows += 2 * ROWS_BYTES) < panels + inner * 32);
    }

    // On narrow values, and without a branch.
    template <function F, bool TRANSPOSED> DEVICE void run_usual() {
        constexpr bool HAS_OTHER = F == FN_ADD || (TRANSPOSED && F != FN_COPY);
        TurnedLane<T> lane{tile.warp * 16};
        auto narrow = [&](int operand) { return tile.value_in(step.operands[operand], true); };
        TileValue<T> other = narrow(3), out = narrow(ROW_OP_INPUTS), bare = narrow(ROW_OP_INPUTS + 1);
        char *biases = tile.slot_address(step.operands[2]);
        bool has_bias = !TRANSPOSED && tile.has_in(step, 2),
             has_bare = !HAS_OTHER && F != FN_COPY && tile.has_out(step, 1);
#pragma unroll 1
        for (int first = 0; first < cols; first += STREAM_COLS, lane.col += STREAM_COLS) {
            bool has_work = lane.col < cols;
            Vector<float, 8> sums = has_work && has_bias ? lane.bias(biases) : Vector<float, 8>{}, others = {};
            if (HAS_OTHER) others = TurnedLane<T>{has_work ? lane.col : 0}.gather_any(other);
            multiply<TRANSPOSED>(sums.at);
            if (has_work && has_bare) lane.scatter_any(bare, sums, cols);
            sums = apply_each<F>(sums, others, 0.0f, 0.0f);
            if (has_work) lane.scatter_any(out, sums, cols);
        }
    }

    DEVICE void run() {
        move_rows();
#define USUAL(F, TRANSPOSED)                                                                   \
    if (step.form == PRODUCT_NARROW && step.variant == (F) && step.transposed != (TRANSPOSED)) \
    return run_usual<F, TRANSPOSED>()
        USUAL(FN_COPY, true);
        USUAL(FN_COPY, false);
        USUAL(FN_ADD, false);
        USUAL(FN_GELU_TANH, false);
        USUAL(FN_GELU_TANH_SLOPE, true);
        USUAL(FN_GELU, false);
        USUAL(FN_GELU_SLOPE, true);
#undef USUAL
#pragma unroll 1
        for (int first = 0; first < cols; first += STREAM_COLS) {
            ProductTile<T, Tile, TurnedLane<T>> own{tile, step, {first + tile.warp * 16}};
            if (own.lane.col < cols) own.begin();
            step.transposed ? multiply<false>(own.product.sums[0][0].at) : multiply<true>(own.product.sums[0][0].at);
            if (own.lane.col < cols) own.finish();
        }
    }
};

template <class T, class Tile>
DEVICE void streamed_product_step(const Tile &tile, const chain_step &step, PipeGates &gates) {
    Pipe pipe{gates, tile.args.stream_stages, step.index, step.shift};
    if constexpr (IS_TURNED<T>)
        TurnedProduct<T, Tile>{tile, step, pipe}.run();
    else
        product_step_by_warps<T>(tile, step, pipe);
}
