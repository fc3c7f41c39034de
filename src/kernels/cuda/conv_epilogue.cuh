// What happens to a convolution's sums once they are in shared memory. A thread keeps the same eight channels.
#pragma once

#include "kernels/cuda/conv_patch.cuh"
#include "kernels/cuda/conv_pixel.cuh"

template <class T> struct ConvEpilogue {
    using E = Real<T>;
    using Values = Reals<T, 8>;
    const conv_args &args;
    const conv_geometry &g;
    const PixelTile &tile;
    const int *rows; // of the tile's pixels in the result
    E *sums;
    int first_channel;
    int shift = log2_of(g.channels / 8), own = (threadIdx.x & ((1 << shift) - 1)) * 8, col = first_channel + own;
    PixelEpilogue<T> each{args, col};

    DEVICE E *sums_at(int pixel, int channel) const { return sums + pixel * (g.channels + 8) + channel; }

    template <class Visit> DEVICE void for_pixels(int count, Visit visit) const {
#pragma unroll 1
        for (int pixel = threadIdx.x >> shift; pixel < count && col < g.result_channels;
             pixel += BLOCK_THREADS >> shift)
            visit(pixel);
    }

    // What the backward pass reads here was written long ago, and has left the cache.
    DEVICE void prefetch() const {
        if (!args.other.data || args.pool[0]) return;
        for_pixels(PixelTile::size(g), [&](int pixel) {
            int row = rows[pixel];
            auto ask = [&](const place &p) {
                if (p.data && row >= 0)
                    prefetch_to_cache(p.data + int64_t(row) * p.row_bytes +
                                      col * (p.is_narrow ? sizeof(T) : sizeof(E)));
            };
            ask(args.other);
            ask(args.normalized);
        });
    }

    DEVICE Values biased(int pixel, const Values &bias) const {
        return each.sum_of(load<E, 8>(sums_at(pixel, own)), bias);
    }

    DEVICE void pool(const Values &bias) const {
        const tile_axis &down = g.axis[0], &across = g.axis[1];
        int height = quotient(down.tile, args.pool[0]), width = quotient(across.tile, args.pool[1]);
        int all_down = quotient(down.result, args.pool[0]), all_across = quotient(across.result, args.pool[1]);
        Pixel first = {tile.first.image, int(quotient(tile.first.y, args.pool[0])),
                       int(quotient(tile.first.x, args.pool[1]))};
        for_pixels(g.tile_images * height * width, [&](int index) {
            Pixel p = pixel_at(index, height, args.pooled_reciprocals[0], width, args.pooled_reciprocals[1]);
            if (first.image + p.image >= g.images || first.y + p.y >= all_down || first.x + p.x >= all_across) return;
            int row = ((first.image + p.image) * all_down + first.y + p.y) * all_across + first.x + p.x;
            each.template pool<false>(row, bias, [&](auto visit) {
                int corner = (p.image * down.tile + p.y * args.pool[0]) * across.tile + p.x * args.pool[1];
#pragma unroll 1
                for (int y = 0; y < args.pool[0]; y++)
#pragma unroll 2
                    for (int x = 0; x < args.pool[1]; x++)
                        visit(load<E, 8>(sums_at(corner + y * across.tile + x, own)));
            });
        });
    }

    // Calls visit(row, the sums with the bias) for the pixels that exist.
    template <class Visit> DEVICE void for_results(const Values &bias, Visit visit) const {
        for_pixels(PixelTile::size(g), [&](int pixel) {
            int row = rows[pixel];
            Values values = biased(pixel, bias);
            if (row >= 0) visit(row, values);
        });
    }

    DEVICE void run_backwards(ChannelSums<E> &moments) const {
        constexpr int AT_ONCE = 8 / sizeof(T);
        int step = BLOCK_THREADS >> shift, count = col < g.result_channels ? PixelTile::size(g) : 0;
#pragma unroll 1
        for (int base = 0; base < PixelTile::size(g); base += AT_ONCE * step) {
            int first = base + (threadIdx.x >> shift), own_rows[AT_ONCE];
            typename PixelEpilogue<T>::Operands operands[AT_ONCE];
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
                own_rows[i] = first + i * step < count ? rows[first + i * step] : -1;
                if (own_rows[i] >= 0) each.fetch(own_rows[i], true, operands[i]);
            }
            if (!base) __syncthreads();
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                if (own_rows[i] >= 0)
                    each.backwards(own_rows[i], load<E, 8>(sums_at(first + i * step, own)), operands[i], moments);
        }
    }

    DEVICE void run_others(ChannelSums<E> &moments, const Values &bias) const {
        __syncthreads();
        if (each.takes_pivot()) moments.pivot = biased(0, bias);
        if (args.form == EPILOGUE_FORWARDS)
            return for_results(bias, [&](int row, const Values &values) { each.forwards(row, values, moments); });
        if (args.pool[0]) return pool(bias);
        if (!args.coefficients || args.normalized.data)
            return for_results(bias, [&](int row, const Values &values) { each.any(row, values, moments); });
        Coefficients<E, 8> norm(args.coefficients, g.result_channels, min(col, (g.result_channels - 1) & -8));
        for_results(bias, [&](int row, const Values &values) { each.fold(row, values, norm); });
    }

    // Starts with the barrier after which the sums are there.
    DEVICE void run(int tile_index, int padded_pixels) const {
        Values bias = args.bias && col < g.result_channels ? load<E, 8>(args.bias + col * sizeof(E)) : Values{};
        ChannelSums<E> moments = each.start_moments();
        if (args.form == EPILOGUE_BACKWARDS)
            run_backwards(moments);
        else
            run_others(moments, bias);
        stamp(args.run, 6);
        if (args.moments)
            each.store_moments(moments, sums_at(padded_pixels, 0), first_channel, tile_index, tile.existing_pixels(g));
    }
};
