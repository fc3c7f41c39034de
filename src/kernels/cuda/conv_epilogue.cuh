// What happens to a convolution's sums once they are in shared memory. A thread keeps the same eight channels.
#pragma once

#include "kernels/cuda/channel_sums.cuh"
#include "kernels/cuda/conv_patch.cuh"
#include "kernels/cuda/places.cuh"
#include "kernels/formulas/windows.h"

template <class T> struct ConvEpilogue {
    using E = Real<T>;
    using Values = Reals<T, 8>;
    const conv_args &args;
    const conv_geometry &g;
    const PixelTile &tile;
    char *shared;
    int first_channel;
    int shift = log2_of(g.channels / 8), own = (threadIdx.x & ((1 << shift) - 1)) * 8, col = first_channel + own;

    DEVICE E *sums_at(int pixel, int channel) const {
        return reinterpret_cast<E *>(shared) + pixel * (g.channels + 8) + channel;
    }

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
            int row = tile.row(g, pixel);
            auto ask = [&](const place &p) {
                if (p.data && row >= 0)
                    prefetch_to_cache(p.data + int64_t(row) * p.row_bytes +
                                      col * (p.is_narrow ? sizeof(T) : sizeof(E)));
            };
            ask(args.other);
            ask(args.normalized);
        });
    }

    DEVICE Values read_if_given(const place &p, int row) const { return p.data ? read<T, 8>(p, row, col) : Values{}; }

    DEVICE Values biased(Values sums, const Values &bias) const {
        UNROLLED_FOR (int i = 0; i < 8; i++) sums[i] += bias[i];
        return sums;
    }

    DEVICE Values finish_pixel(int row, Values values, const Values &other) const {
        if (args.bare.data) write<T>(args.run, args.bare, row, col, g.result_channels, values);
        values = apply(args.function, values, other, args.scalar);
        write<T>(args.run, args.out, row, col, g.result_channels, values);
        return values;
    }

    DEVICE void pool(const Values &bias) const {
        const tile_axis &down = g.axis[0], &across = g.axis[1];
        uint32_t height = down.tile / args.pool[0], width = across.tile / args.pool[1];
        uint32_t by_height = (0x7fffffffu + height) / height, by_width = (0x7fffffffu + width) / width;
        int all_down = down.result / args.pool[0], all_across = across.result / args.pool[1];
        Pixel first = {tile.first.image, tile.first.y / args.pool[0], tile.first.x / args.pool[1]};
        for_pixels(g.tile_images * height * width, [&](int index) {
            Pixel p = pixel_at(index, height, by_height, width, by_width);
            if (first.image + p.image >= g.images || first.y + p.y >= all_down || first.x + p.x >= all_across) return;
            int row = ((first.image + p.image) * all_down + first.y + p.y) * all_across + first.x + p.x;
            Values best, taps = {}, other = read_if_given(args.other, row);
            UNROLLED_FOR (int i = 0; i < 8; i++) best[i] = -INFINITY;
            E tap = 0;
#pragma unroll 1
            for (int y = 0; y < args.pool[0]; y++)
#pragma unroll 2
                for (int x = 0; x < args.pool[1]; x++, tap++) {
                    Values sums = load<E, 8>(sums_at(
                        (p.image * down.tile + p.y * args.pool[0] + y) * across.tile + p.x * args.pool[1] + x, own));
                    UNROLLED_FOR (int i = 0; i < 8; i++) keep_larger(&best[i], &taps[i], sums[i], tap);
                }
            if (args.pooled_taps.data) write<T>(args.run, args.pooled_taps, row, col, g.result_channels, taps);
            finish_pixel(row, biased(best, bias), other);
        });
    }

    DEVICE void fold_norm(const Values &bias) const {
        Coefficients<E, 8> norm(args.coefficients, g.result_channels, min(col, (g.result_channels - 1) & -8));
        for_pixels(PixelTile::size(g), [&](int pixel) {
            int row = tile.row(g, pixel);
            if (row >= 0)
                finish_pixel(row,
                             norm.apply(biased(load<E, 8>(sums_at(pixel, own)), bias), read_if_given(args.addend, row)),
                             read_if_given(args.other, row));
        });
    }

    DEVICE int existing_pixels() const {
        auto along = [&](int i, int first) {
            return max(0, min(g.axis[i].tile,
                              (g.axis[i].result - tile.phase[i] + g.axis[i].phases - 1) / g.axis[i].phases - first));
        };
        return min(g.tile_images, g.images - tile.first.image) * along(0, tile.first.y) * along(1, tile.first.x);
    }

    DEVICE void run(int tile_index, int rows) const {
        bool has_channels = col < g.result_channels, backwards = args.normalized.data;
        Values bias = args.bias && has_channels ? load<E, 8>(args.bias + col * sizeof(E)) : Values{};
        if (args.pool[0]) return pool(bias);
        if (args.coefficients && !backwards) return fold_norm(bias);
        ChannelSums<E> moments{};
        if (backwards && has_channels) moments.pivot = load<E, 8>(args.coefficients + col * sizeof(E));
        if (!backwards && args.function == FN_COPY) moments.pivot = biased(load<E, 8>(sums_at(0, own)), bias);
        for_pixels(PixelTile::size(g), [&](int pixel) {
            int row = tile.row(g, pixel);
            if (row < 0) return;
            Values addend = read_if_given(args.addend, row), other = read_if_given(args.other, row),
                   x = read_if_given(args.normalized, row);
            Values result = finish_pixel(row, biased(biased(load<E, 8>(sums_at(pixel, own)), bias), addend), other);
            if (args.moments) moments.add(backwards ? x : result, result, backwards);
        });
        if (!args.moments) return;
        int stride = round_to(g.result_channels, ROW_ALIGNMENT);
        moments.finish(sums_at(rows, 0), shift, E(existing_pixels()), backwards,
                       reinterpret_cast<E *>(args.moments) + int64_t(tile_index) * MOMENT_ROWS * stride + first_channel,
                       g.result_channels - first_channel, stride);
    }
};
