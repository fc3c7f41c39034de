// Pooling, upsampling, and random crops and flips. A thread makes eight channels of one pixel.
#include "kernels/cuda/image_arguments.h"
#include "kernels/cuda/places.cuh"
#include "kernels/formulas/random.h"
#include "kernels/formulas/windows.h"

template <class T> struct WindowPixel {
    using E = Real<T>;
    using Values = Reals<T, 8>;
    const window_args &args;
    int row, col, image, y, x, lane;

    // Calls visit(y, x, the source's row) over a rectangle of the source, whose pixels the lanes share.
    template <class Visit>
    DEVICE void for_sources(index_range ys, index_range xs, int height, int width, Visit visit) const {
        int across = max(xs.end - xs.first, 0), count = (ys.end - ys.first) * across;
#pragma unroll 4
        for (int index = lane; index < count; index += args.lanes) {
            int below = quotient(index, across), from_y = ys.first + below, from_x = xs.first + index - below * across;
            visit(from_y, from_x, (image * height + from_y) * width + from_x);
        }
    }

    DEVICE Values pool() const {
        const window &w = args.window;
        index_range ys = window_places(w.axis[0], y), xs = window_places(w.axis[1], x);
        Values result = {}, taps;
        if (args.variant == POOL_SUM) {
            for_sources(ys, xs, w.axis[0].large, w.axis[1].large, [&](int, int, int from) {
                Values in = read<T, 8>(args.in, from, col);
                UNROLLED_FOR (int i = 0; i < 8; i++) result[i] += in[i];
            });
            return result;
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            result[i] = -INFINITY;
            taps[i] = E(tap_of(&w, y, x, ys.first, xs.first));
        }
        for_sources(ys, xs, w.axis[0].large, w.axis[1].large, [&](int from_y, int from_x, int from) {
            Values in = read<T, 8>(args.in, from, col);
            UNROLLED_FOR (int i = 0; i < 8; i++)
                keep_larger(&result[i], &taps[i], in[i], E(tap_of(&w, y, x, from_y, from_x)));
        });
        write<T>(args.run, args.taps, row, col, args.cols, taps);
        return result;
    }

    DEVICE Values spread() const {
        const window &w = args.window;
        Values result = {};
        for_sources(windows_holding(w.axis[0], y), windows_holding(w.axis[1], x), w.axis[0].small, w.axis[1].small,
                    [&](int from_y, int from_x, int from) {
                        Values in = read<T, 8>(args.in, from, col),
                               taps = args.taps.data ? read<T, 8>(args.taps, from, col) : in;
                        E tap = E(tap_of(&w, from_y, from_x, y, x));
                        UNROLLED_FOR (int i = 0; i < 8; i++) result[i] += !args.taps.data || taps[i] == tap ? in[i] : 0;
                    });
        return result;
    }

    // For windows that tile the large image. The last ones also clear what is left over.
    DEVICE void scatter() const {
        const window_axis &down = args.window.axis[0], &across = args.window.axis[1];
        Values in = read<T, 8>(args.in, row, col), taps = args.taps.data ? read<T, 8>(args.taps, row, col) : Values{};
        int first = (image * down.large + y * down.kernel) * across.large + x * across.kernel;
        int height = y + 1 < down.small ? down.kernel : down.large - y * down.kernel,
            width = x + 1 < across.small ? across.kernel : across.large - x * across.kernel;
        UNROLLED_FOR (int i = 0; i < 8; i++) in[i] *= scalar_of<E>(args.scalar, 0);
#pragma unroll 1
        for (int below = 0; below < height; below++)
#pragma unroll 2
            for (int beside = 0; beside < width; beside++) {
                E tap = below >= down.kernel || beside >= across.kernel ? -2
                        : args.taps.data                                ? below * across.kernel + beside
                                                                        : 0;
                Values out;
                UNROLLED_FOR (int i = 0; i < 8; i++) out[i] = taps[i] == tap ? in[i] : 0;
                write_row<T, 8>(args.out.data + int64_t(first + below * across.large + beside) * args.out.row_bytes,
                                args.out.is_narrow, col, out);
            }
    }

    DEVICE Values shift() const {
        const window_axis &down = args.window.axis[0], &across = args.window.axis[1];
        run_clock clock = clock_of(args.run);
        image_shift moved =
            draw_shift(draw_from(&clock, args.draws, image), down.padding, across.padding, args.variant);
        int from = shifted_pixel(moved, args.transposed, down.large, across.large, y, x);
        return from < 0 ? Values{} : read<T, 8>(args.in, image * down.large * across.large + from, col);
    }
};

// All threads call it. The first of each `lanes` gets their sum.
template <class E> DEVICE void add_lanes(Vector<E, 8> &values, int lanes) {
    __shared__ Vector<E, 8> of_warps[BLOCK_THREADS / 32];
    UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = sum_across_lanes(values[i], min(log2_of(lanes), 5));
    if (lanes <= 32) return;
    if (lane_index() == 0) of_warps[warp_index()] = values;
    __syncthreads();
    for (int warp = 1; !(threadIdx.x & (lanes - 1)) && warp < lanes / 32; warp++)
        UNROLLED_FOR (int i = 0; i < 8; i++) values[i] += of_warps[warp_index() + warp][i];
}

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS) window_kernel(const __grid_constant__ window_args args) {
    begin_kernel(args.run);
    const window_axis *axes = args.window.axis;
    uint32_t height = args.transposed && !args.scatters ? axes[0].large : axes[0].small,
             width = args.transposed && !args.scatters ? axes[1].large : axes[1].small;
    uint32_t thread = blockIdx.x * BLOCK_THREADS + threadIdx.x, index = thread >> log2_of(args.lanes),
             groups = (args.cols + 7) / 8;
    uint32_t row = quotient(index, groups), line = quotient(row, width), image = quotient(line, height);
    WindowPixel<T> pixel{args,
                         int(row),
                         int(index - row * groups) * 8,
                         int(image),
                         int(line - image * height),
                         int(row - line * width),
                         int(thread) & (args.lanes - 1)};
    wait_for_previous(args.run);
    if (args.scatters) return row < args.rows ? pixel.scatter() : void();
    Reals<T, 8> result = {};
    if (row < args.rows)
        result = args.kind == OP_SHIFT ? pixel.shift() : args.transposed ? pixel.spread() : pixel.pool();
    if (args.lanes > 1) add_lanes(result, args.lanes);
    UNROLLED_FOR (int i = 0; i < 8; i++) result[i] *= scalar_of<Real<T>>(args.scalar, 0);
    if (row < args.rows && !pixel.lane) write<T>(args.run, args.out, row, pixel.col, args.cols, result);
    stamp(args.run, 3);
}

kernel_choice CHOOSER(window)() { return choose(window_kernel<Narrow>); }
