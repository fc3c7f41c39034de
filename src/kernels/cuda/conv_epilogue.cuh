// What happens to a convolution's sums once they are in shared memory. A thread keeps the same eight channels.
#pragma once

#include "kernels/cuda/channel_sums.cuh"
#include "kernels/cuda/conv_patch.cuh"
#include "kernels/cuda/places.cuh"
#include "kernels/formulas/random.h"
#include "kernels/formulas/windows.h"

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

    DEVICE Values read_if_given(const place &p, int row) const { return p.data ? read<T, 8>(p, row, col) : Values{}; }

    DEVICE Values biased(Values values, const Values &bias) const {
        UNROLLED_FOR (int i = 0; i < 8; i++) values[i] += bias[i];
        return values;
    }

    DEVICE Values finish_pixel(int row, Values values, const Values &other) const {
        if (args.bare.data) write<T>(args.run, args.bare, row, col, g.result_channels, values);
        values = apply(args.function, values, other, args.scalar);
        write<T>(args.run, args.out, row, col, g.result_channels, values);
        return values;
    }

    DEVICE void finish_gated(int row, Values values, Values &taps) const {
        values = apply_each<FN_RELU>(values, values, E(0), E(0));
        if (E scale = scalar_of<E>(args.drop, 1); scale != 0) {
            run_clock clock = clock_of(args.run);
            random_bits bits = draw_from(&clock, args.draws, uint32_t(row) * ((g.result_channels + 7) / 8) + col / 8);
            UNROLLED_FOR (int i = 0; i < 8; i++)
                values[i] = dropout_value(values[i], bits, i, scalar_of<E>(args.drop, 0), scale);
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) taps[i] = values[i] <= 0 ? -1 : taps[i];
        write<T>(args.run, args.out, row, col, g.result_channels, values);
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
            Values best, taps = {}, other = read_if_given(args.other, row);
            UNROLLED_FOR (int i = 0; i < 8; i++) best[i] = -INFINITY;
            E tap = 0;
#pragma unroll 1
            for (int y = 0; y < args.pool[0]; y++)
#pragma unroll 2
                for (int x = 0; x < args.pool[1]; x++, tap++) {
                    Values candidates = load<E, 8>(sums_at(
                        (p.image * down.tile + p.y * args.pool[0] + y) * across.tile + p.x * args.pool[1] + x, own));
                    UNROLLED_FOR (int i = 0; i < 8; i++) keep_larger(&best[i], &taps[i], candidates[i], tap);
                }
            if (args.marks_dead)
                finish_gated(row, biased(best, bias), taps);
            else
                finish_pixel(row, biased(best, bias), other);
            if (args.pooled_taps.data) write<T>(args.run, args.pooled_taps, row, col, g.result_channels, taps);
        });
    }

    DEVICE void fold_norm(const Values &bias) const {
        Coefficients<E, 8> norm(args.coefficients, g.result_channels, min(col, (g.result_channels - 1) & -8));
        for_pixels(PixelTile::size(g), [&](int pixel) {
            int row = rows[pixel];
            if (row >= 0)
                finish_pixel(row,
                             norm.apply(biased(load<E, 8>(sums_at(pixel, own)), bias), read_if_given(args.addend, row)),
                             read_if_given(args.other, row));
        });
    }

    DEVICE int existing_pixels() const {
        auto along = [](const tile_axis &a, int phase, int first) {
            return max(
                0, min(a.tile,
                       (a.phases == 1 ? a.result : int(quotient(a.result - phase + a.phases - 1, a.phases))) - first));
        };
        return min(g.tile_images, g.images - tile.first.image) * along(g.axis[0], tile.phase[0], tile.first.y) *
               along(g.axis[1], tile.phase[1], tile.first.x);
    }

    DEVICE int64_t offset_of(int row) const {
        return int64_t(uint32_t(row * round_to(g.result_channels, ROW_ALIGNMENT) + col)) * sizeof(T);
    }

    DEVICE void take_pivot(ChannelSums<E> &moments, const Values &bias) const {
        if (!args.normalized.data && args.function == FN_COPY)
            moments.pivot = biased(load<E, 8>(sums_at(0, own)), bias);
    }

    // The epilogue's instructions take as long as the product, so the two usual forms have nothing else in their loops.
    DEVICE void run_forwards(ChannelSums<E> &moments, const Values &bias) const {
        __syncthreads();
        take_pivot(moments, bias);
        for_pixels(PixelTile::size(g), [&](int pixel) {
            int row = rows[pixel];
            Values values = biased(load<E, 8>(sums_at(pixel, own)), bias);
            if (row < 0) return;
            if (args.function == FN_RELU) values = apply_each<FN_RELU>(values, values, E(0), E(0));
            store(args.out.data + offset_of(row), convert<T>(values));
            if (args.moments) moments.add(values, values, false);
        });
    }

    DEVICE void run_backwards(ChannelSums<E> &moments) const {
        constexpr int AT_ONCE = 8 / sizeof(T);
        int step = BLOCK_THREADS >> shift, count = col < g.result_channels ? PixelTile::size(g) : 0;
#pragma unroll 1
        for (int base = 0; base < PixelTile::size(g); base += AT_ONCE * step) {
            int first = base + (threadIdx.x >> shift), own_rows[AT_ONCE];
            Vector<T, 8> addends[AT_ONCE], gates[AT_ONCE], xs[AT_ONCE];
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
                own_rows[i] = first + i * step < count ? rows[first + i * step] : -1;
                if (own_rows[i] >= 0) gates[i] = load<T, 8>(args.other.data + offset_of(own_rows[i]));
                if (own_rows[i] >= 0 && args.addend.data)
                    addends[i] = load<T, 8>(args.addend.data + offset_of(own_rows[i]));
                if (own_rows[i] >= 0 && args.moments) xs[i] = load<T, 8>(args.normalized.data + offset_of(own_rows[i]));
            }
            if (!base) __syncthreads();
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
                if (own_rows[i] < 0) continue;
                Values values = load<E, 8>(sums_at(first + i * step, own));
                if (args.addend.data) values = biased(values, convert<E>(addends[i]));
                values = apply_each<FN_RELU_SLOPE>(values, convert<E>(gates[i]), E(0), E(0));
                store(args.out.data + offset_of(own_rows[i]), convert<T>(values));
                if (args.moments) moments.add(convert<E>(xs[i]), values, true);
            }
        }
    }

    DEVICE void run_any(ChannelSums<E> &moments, const Values &bias) const {
        bool backwards = args.normalized.data;
        __syncthreads();
        if (args.pool[0]) return pool(bias);
        if (args.coefficients && !backwards) return fold_norm(bias);
        take_pivot(moments, bias);
        for_pixels(PixelTile::size(g), [&](int pixel) {
            int row = rows[pixel];
            if (row < 0) return;
            Values addend = read_if_given(args.addend, row), other = read_if_given(args.other, row),
                   x = read_if_given(args.normalized, row);
            Values result = finish_pixel(row, biased(biased(load<E, 8>(sums_at(pixel, own)), bias), addend), other);
            if (args.moments) moments.add(backwards ? x : result, result, backwards);
        });
    }

    // Starts with the barrier after which the sums are there.
    DEVICE void run(int tile_index, int padded_pixels) const {
        bool has_channels = col < g.result_channels, backwards = args.normalized.data;
        Values bias = args.bias && has_channels ? load<E, 8>(args.bias + col * sizeof(E)) : Values{};
        ChannelSums<E> moments{};
        if (backwards && has_channels) moments.pivot = load<E, 8>(args.coefficients + col * sizeof(E));
        if (args.form == EPILOGUE_FORWARDS)
            run_forwards(moments, bias);
        else if (args.form == EPILOGUE_BACKWARDS)
            run_backwards(moments);
        else
            run_any(moments, bias);
        stamp(args.run, 6);
        if (!args.moments) return;
        E *out = reinterpret_cast<E *>(args.moments) + (int64_t(first_channel) * args.tiles + tile_index) * MOMENT_SIZE;
        moments.finish(sums_at(padded_pixels, 0), shift, E(existing_pixels()), backwards, out,
                       g.result_channels - first_channel, args.tiles);
    }
};
