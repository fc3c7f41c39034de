// The weight gradients of many rows in 16 bits on Hopper. A block's two warpgroups have a huge tile each, below or
// beside one another, and share the other operand.
#include "kernels/cuda/column_sums.cuh"
#include "kernels/cuda/pipe.cuh"

// A stage has three pairs of panels. After the first, which is the right operand's, comes a panel of ones, so that
// eight more columns of the product give the bias's gradient. The second pair belongs to the second warpgroup alone.
[[maybe_unused]] constexpr int STAGES = 4, ONES = 2 * PANEL_BYTES, SECOND = 3 * PANEL_BYTES, LEFT = 5 * PANEL_BYTES,
                               STAGE_BYTES = 7 * PANEL_BYTES;

template <class T> struct PipedGradients {
    const piped_gradients_args &args;
    const gradient_job &job;
    const box_source *sources;
    Pipe pipe;
    char *shared = pinned_shared_memory(1024);
    bool is_tall = gradient_tiles_are_tall(job.a_cols, job.b_cols);
    int part, first_row, first_col, first_k, steps;

    DEVICE void move_to(int block) {
        int height = HUGE_TILE << is_tall, width = HUGE_TILE << !is_tall;
        int down = (job.a_cols + height - 1) / height, across = (job.b_cols + width - 1) / width;
        int all_steps = (job.rows + PANEL_SIDE - 1) / PANEL_SIDE;
        part = block / across / down;
        first_row = block / across % down * height;
        first_col = block % across * width;
        first_k = int(int64_t(all_steps) * part / job.parts);
        steps = int(int64_t(all_steps) * (part + 1) / job.parts) - first_k;
        first_k *= PANEL_SIDE;
    }

    DEVICE bool has_second() const {
        return is_tall ? first_row + HUGE_TILE < job.a_cols : first_col + HUGE_TILE < job.b_cols;
    }

    // Calls visit(its offset, its operand, its first column) for the panels that hold anything.
    template <class Visit> DEVICE void for_panels(Visit visit) const {
        UNROLLED_FOR (int panel = 0; panel < 6; panel++) {
            int pair = panel / 2, is_right = pair == 0 || (pair == 1 && !is_tall);
            int col = (is_right ? first_col : first_row) + (pair == 1) * HUGE_TILE + panel % 2 * PANEL_SIDE;
            if (col < (is_right ? job.b_cols : job.a_cols))
                visit((pair == 0 ? 0 : pair == 1 ? SECOND : LEFT) + panel % 2 * PANEL_BYTES, is_right, col);
        }
    }

    DEVICE void copy_operands() {
        int bytes = 0;
        for_panels([&](int, int, int) { bytes += PANEL_BYTES; });
#pragma unroll 1
        for (int k = first_k; k < first_k + steps * PANEL_SIDE; k += PANEL_SIDE, pipe.send()) {
            pipe.claim(bytes);
            for_panels([&](int offset, int operand, int col) {
                pipe.copy(shared + pipe.stage * STAGE_BYTES + offset, sources[operand], k, col * 2);
            });
        }
    }

    DEVICE void fill_with_ones() const {
        Vector<T, 8> ones;
        UNROLLED_FOR (int i = 0; i < 8; i++) ones[i] = T(1.0f);
        for (int byte = threadIdx.x * 16; byte < STAGES * PANEL_BYTES; byte += PIPE_THREADS * 16)
            store(shared + byte / PANEL_BYTES * STAGE_BYTES + ONES + byte % PANEL_BYTES, ones);
    }

    DEVICE void multiply(int group) {
        constexpr int WIDTH = HUGE_TILE + 8;
        float sums[2][WIDTH / 2] = {};
        const char *a = shared + (group && is_tall ? SECOND : LEFT), *b = shared + (group && !is_tall ? SECOND : 0);
        (is_tall ? first_row : first_col) += group * HUGE_TILE;
        pin<WIDTH>(*sums);
        pipe.multiply(steps, [&](int stage) {
            UNROLLED_FOR (int k = 0; k < PANEL_SIDE; k += 16)
                UNROLLED_FOR (int m = 0; m < 2; m++)
                    multiply_panels<T, WIDTH, true, true>(sums[m], a + stage * STAGE_BYTES + m * PANEL_BYTES,
                                                          b + stage * STAGE_BYTES, k);
        });
        pin<WIDTH>(*sums);
        stamp(args.run, 3);
        int stride = round_to(job.b_cols, ROW_ALIGNMENT), col = first_col + lane_index() % 4 * 2;
        bool finite = true;
        UNROLLED_FOR (int half = 0; half < 4; half++) {
            int row = first_row + half / 2 * PANEL_SIDE + warp_index() % 4 * 16 + half % 2 * 8 + lane_index() / 4;
            if (row >= job.a_cols) continue;
            const float *own = sums[half / 2] + half % 2 * 2;
            float *to = reinterpret_cast<float *>(job.stored) + (int64_t(part) * job.a_cols + row) * stride + col;
            UNROLLED_FOR (int piece = 0; piece < HUGE_TILE / 8; piece++) {
                Vector<float, 2> pair = {{own[piece * 4], own[piece * 4 + 1]}};
                if (!job.stored || first_col + piece * 8 >= stride) continue;
                store(to + piece * 8, pair);
                finite &= all_finite(pair);
            }
            if (!job.bias || col) continue;
            reinterpret_cast<float *>(job.bias)[part * round_to(job.a_cols, ROW_ALIGNMENT) + row] = own[HUGE_TILE / 2];
            finite &= isfinite(own[HUGE_TILE / 2]);
        }
        if (!finite) raise_alarm(args.run, ALARM_NOT_FINITE);
        stamp(args.run, 4);
    }
};

template <class T>
__global__ void __launch_bounds__(PIPE_THREADS, 1)
    piped_gradients_kernel(const __grid_constant__ piped_gradients_args args) {
    if constexpr (HAS_WARPGROUPS) {
        __shared__ PipeGates gates;
        begin_kernel(args.run);
        JobBlock own = find_job(args.block_ends, blockIdx.x);
        const gradient_job &job = args.jobs[own.job];
        if (job.b_is_wide)
            return threadIdx.x < BLOCK_THREADS ? sum_columns<T>(args.run, job, own.block) : wait_for_previous(args.run);
        PipedGradients<T> block{args, job, args.sources[own.job], {gates, STAGES}};
        int group = __shfl_sync(~0u, warp_index() / 4, 0);
        if (threadIdx.x == BLOCK_THREADS) prefetch_map(block.sources), prefetch_map(block.sources + 1);
        block.move_to(own.block);
        block.fill_with_ones();
        gates.make(4 << block.has_second());
        wait_for_previous(args.run);
        if (group <= block.has_second())
            block.multiply(group);
        else if (threadIdx.x == BLOCK_THREADS)
            block.copy_operands();
    }
}

kernel_choice CHOOSER(piped_gradients)() {
    return with_narrow([](auto type) {
        if constexpr (sizeof(type) == 2)
            return choose(piped_gradients_kernel<decltype(type)>, 1023 + STAGES * STAGE_BYTES);
        else
            return kernel_choice{};
    });
}
