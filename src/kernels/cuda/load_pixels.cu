// Loads and scales images of up to eight channels. A thread has several pixels in flight, and a block one sample.
#include "kernels/cuda/buffers.cuh"
#include "kernels/cuda/image_arguments.h"
#include "kernels/cuda/places.cuh"

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS) load_pixels_kernel(const __grid_constant__ load_pixels_args args) {
    using E = Real<T>;
    const buffer_args &buffer = args.buffer;
    begin_kernel(args.run);
    run_clock clock = clock_of(args.run);
    int sample = blockIdx.x / args.blocks_per_sample,
        first = blockIdx.x % args.blocks_per_sample * BLOCK_THREADS * PIXELS_PER_THREAD + threadIdx.x;
    const char *image = buffer.data + sample_place(args.order, &clock, sample) * buffer.stride;
    if (!args.reads_early) wait_for_previous(args.run);
    Reals<T, 8> pixels[PIXELS_PER_THREAD];
    auto read_all = [&](auto read_pixel) {
        UNROLLED_FOR (int i = 0; i < PIXELS_PER_THREAD; i++) {
            int64_t pixel = min(first + i * BLOCK_THREADS, buffer.rows_per_sample - 1);
            pixels[i] = read_pixel(image + pixel * args.channels * buffer.element_bytes);
        }
    };
    if (buffer.type == WICK_UINT8)
        read_all([&](const char *at) { return read_typed<E, uint8_t>(at, 0, args.channels, false); });
    else if (buffer.type == WICK_BFLOAT16)
        read_all([&](const char *at) { return convert<E>(read_typed<float, bf16>(at, 0, args.channels, false)); });
    else
        read_all([&](const char *at) { return read_typed<E, float>(at, 0, args.channels, false); });
    if (args.reads_early) wait_for_previous(args.run);
    UNROLLED_FOR (int i = 0; i < PIXELS_PER_THREAD; i++) {
        int pixel = first + i * BLOCK_THREADS;
        if (pixel >= buffer.rows_per_sample) break;
        write<T>(
            args.run, args.out, sample * buffer.rows_per_sample + pixel, 0, args.channels,
            apply_each<FN_AFFINE>(pixels[i], pixels[i], scalar_of<E>(args.scaling, 0), scalar_of<E>(args.scaling, 1)));
    }
}

kernel_choice CHOOSER(load_pixels)() { return choose(load_pixels_kernel<Narrow>); }
