// A tile of pixels and the patch of the source that it reads. plan/conv_tiling.h explains the terms.
#pragma once

#include "kernels/cuda/image_arguments.h"
#include "kernels/cuda/warp_product.cuh"

struct Pixel {
    int image, y, x;
};

// The pixel at an index into images of a height and a width, given their reciprocals.
DEVICE Pixel pixel_at(int index, int height, uint32_t by_height, int width, uint32_t by_width) {
    int row = divide(index, by_width), image = divide(row, by_height);
    return {image, row - image * height, index - row * width};
}

struct PixelTile {
    Pixel first; // within its phase
    int phase[2];

    DEVICE PixelTile(const conv_geometry &g, uint32_t index) {
        auto take = [&](uint32_t count) {
            uint32_t rest = count > 1 ? quotient(index, count) : index, digit = index - rest * count;
            index = rest;
            return int(digit);
        };
        phase[1] = take(g.axis[1].phases);
        phase[0] = take(g.axis[0].phases);
        first.x = take(g.axis[1].tiles) * g.axis[1].tile;
        first.y = take(g.axis[0].tiles) * g.axis[0].tile;
        first.image = index * g.tile_images;
    }

    static DEVICE int size(const conv_geometry &g) { return g.tile_images * g.axis[0].tile * g.axis[1].tile; }

    static DEVICE Pixel within(const conv_geometry &g, int index) {
        return pixel_at(index, g.axis[0].tile, g.axis[0].tile_reciprocal, g.axis[1].tile, g.axis[1].tile_reciprocal);
    }

    // A pixel's row in the result, or -1 if it has none.
    DEVICE int row(const conv_geometry &g, Pixel p) const {
        int image = first.image + p.image, y = (first.y + p.y) * g.axis[0].phases + phase[0],
            x = (first.x + p.x) * g.axis[1].phases + phase[1];
        bool exists = p.image < g.tile_images && image < g.images && y < g.axis[0].result && x < g.axis[1].result;
        return exists ? (image * g.axis[0].result + y) * g.axis[1].result + x : -1;
    }

    DEVICE int existing_pixels(const conv_geometry &g) const {
        auto along = [](const tile_axis &a, int residue, int start) {
            int extent = a.phases == 1 ? a.result : int(quotient(a.result - residue + a.phases - 1, a.phases));
            return max(0, min(a.tile, extent - start));
        };
        return min(g.tile_images, g.images - first.image) * along(g.axis[0], phase[0], first.y) *
               along(g.axis[1], phase[1], first.x);
    }
};

// Pixels that only fill up the last warp's share read the first's.
DEVICE int place_in_patch(const conv_geometry &g, Pixel p) {
    int place =
        (p.image * g.axis[0].patch + p.y * g.axis[0].source_step) * g.axis[1].patch + p.x * g.axis[1].source_step;
    return p.image < g.tile_images ? place * g.pixel_bytes : 0;
}

DEVICE void list_pixels(const conv_geometry &g, int *offsets, int count, int threads = BLOCK_THREADS) {
    for (int index = threadIdx.x; index < count; index += threads)
        offsets[index] = place_in_patch(g, PixelTile::within(g, index));
}

// The taps of one phase along one axis, from the `skipped`th on, in the order in which they read the source.
struct TapRange {
    int first, step, count;
    int origin; // where in the source the first reads for the phase's pixel 0

    template <bool TRANSPOSED> static DEVICE TapRange of(const tile_axis &a, int phase, int skipped) {
        if (!TRANSPOSED) return {skipped, 1, a.kernel - skipped, skipped * a.dilation - a.padding};
        int last = a.kernel - 1;
        if (a.phases == 1) return {last - skipped, -1, a.kernel - skipped, a.padding - (last - skipped) * a.dilation};
        int step = a.tap_step * a.phases / a.dilation;
        while (last >= 0 && (phase + a.padding - last * a.dilation) % a.phases) last--;
        int first = last - skipped * step;
        return {first, -step, first < 0 ? 0 : first / step + 1, (phase + a.padding - first * a.dilation) / a.phases};
    }
};

// Eight channels at one tap.
struct Slice {
    int offset; // in the patch, from a pixel's place
    int tap, channel;
};

static_assert(sizeof(Slice) == SLICE_BYTES, "the planner leaves other room");

constexpr int NO_CHANNEL = 1 << 30;

// The source channels that a block's own result channels read.
struct ChannelRange {
    int first, end;

    DEVICE ChannelRange(const conv_geometry &g, int first_result) : first(0), end(g.source_channels) {
        if (g.groups == 1) return;
        int outputs = g.result_channels / g.groups, inputs = g.source_channels / g.groups;
        first = first_result / outputs * inputs & -8;
        end = min((first_result + g.channels - 1) / outputs + 1, g.groups) * inputs;
    }
};

// A source channel's number within the group of a result channel, or -1 if it is in another.
DEVICE int channel_in_group(const conv_geometry &g, int source, int result) {
    int inputs = g.source_channels / g.groups, within = source - result / (g.result_channels / g.groups) * inputs;
    return result < g.result_channels && within >= 0 && within < inputs ? within : -1;
}

template <class T> struct Pass {
    TapRange taps[2];
    int first_channel, channels;

    DEVICE int down(const conv_geometry &g) const { return min(taps[0].count, g.axis[0].window); }
    DEVICE int across(const conv_geometry &g) const { return min(taps[1].count, g.axis[1].window); }
    DEVICE int slices(const conv_geometry &g) const { return down(g) * across(g) * ((channels + 7) / 8); }

    DEVICE void list_slices(const conv_geometry &g, Slice *table, int count) const {
        for (uint32_t index = threadIdx.x; index < count; index += BLOCK_THREADS) {
            uint32_t groups = (channels + 7) / 8, tap = quotient(index, groups), channel = (index - tap * groups) * 8;
            int y = quotient(tap, across(g)), x = tap - y * across(g);
            table[index] =
                y >= down(g)
                    ? Slice{0, 0, NO_CHANNEL}
                    : Slice{(y * g.axis[0].tap_step * g.axis[1].patch + x * g.axis[1].tap_step) * g.pixel_bytes +
                                int(channel * sizeof(T)),
                            (taps[0].first + y * taps[0].step) * g.axis[1].kernel + taps[1].first + x * taps[1].step,
                            first_channel + int(channel)};
        }
    }
};

DEVICE int patch_size(const conv_geometry &g) { return g.tile_images * g.axis[0].patch * g.axis[1].patch; }

// In a table of a patch's rows: this tile is the one that stores the pixel. It has those up to where the next starts.
constexpr int OWN_PIXEL = 1 << 30;

// Where a tile's patch lies in the source.
struct PatchPlace {
    Pixel first;
    int owned_down, owned_across;

    DEVICE PatchPlace(const conv_geometry &g, const PixelTile &tile, const TapRange *taps, bool marks_own) {
        auto owned = [](const tile_axis &a, int start) {
            return start + a.tile < a.tiles * a.tile ? a.tile * a.source_step : a.patch;
        };
        first = {tile.first.image, tile.first.y * g.axis[0].source_step + taps[0].origin,
                 tile.first.x * g.axis[1].source_step + taps[1].origin};
        owned_down = marks_own ? owned(g.axis[0], tile.first.y) : 0;
        owned_across = owned(g.axis[1], tile.first.x);
    }

    // A pixel's row in the source, or -1 outside the image.
    DEVICE int entry(const conv_geometry &g, int index) const {
        const tile_axis &down = g.axis[0], &across = g.axis[1];
        Pixel p = pixel_at(index, down.patch, down.patch_reciprocal, across.patch, across.patch_reciprocal);
        uint32_t image = first.image + p.image, y = first.y + p.y, x = first.x + p.x,
                 row = (image * down.source + y) * across.source + x;
        bool inside = image < g.images && y < down.source && x < across.source;
        return inside ? int(row) | (p.y < owned_down && p.x < owned_across ? OWN_PIXEL : 0) : -1;
    }
};

// A table spares each 16 bytes of a pixel that arithmetic.
template <class T>
DEVICE void list_patch_rows(const conv_geometry &g, const PixelTile &tile, const Pass<T> &pass, bool marks_own,
                            int *rows) {
    PatchPlace place(g, tile, pass.taps, marks_own);
#pragma unroll 1
    for (int index = threadIdx.x; index < patch_size(g); index += BLOCK_THREADS) rows[index] = place.entry(g, index);
}

DEVICE void list_tile_rows(const conv_geometry &g, const PixelTile &tile, int *rows, int count) {
#pragma unroll 1
    for (int index = threadIdx.x; index < count; index += BLOCK_THREADS)
        rows[index] = tile.row(g, PixelTile::within(g, index));
}

// A thread's share of a patch: the same 16 bytes of every few pixels.
template <class T> struct PatchShare {
    static constexpr int WIDTH = 16 / sizeof(T);
    int first_pixel, pixel_step, byte;
    int channel, bytes; // the first of its own in the source, and how much of them exists

    DEVICE PatchShare(const Pass<T> &pass) {
        uint32_t pieces = round_to(pass.channels, 8) / WIDTH;
        pixel_step = quotient(BLOCK_THREADS, pieces);
        first_pixel = quotient(threadIdx.x % BLOCK_THREADS, pieces);
        byte = (threadIdx.x - first_pixel * pieces) * 16;
        if (first_pixel >= pixel_step) first_pixel = 1 << 15;
        channel = pass.first_channel + byte / int(sizeof(T));
        bytes = min(max(pass.channels * int(sizeof(T)) - byte, 0), 16);
    }

    // Calls visit(offset in the patch, the pixel's entry in the table of rows).
    template <class Visit> DEVICE void for_pixels(const conv_geometry &g, const int *rows, Visit visit) const {
        int count = patch_size(g), offset = first_pixel * g.pixel_bytes + byte;
#pragma unroll 1
        for (int index = first_pixel, entry = index < count ? rows[index] : 0; index < count;
             offset += pixel_step * g.pixel_bytes) {
            int current = entry;
            if ((index += pixel_step) < count) entry = rows[index];
            visit(offset, current);
        }
    }

    DEVICE int64_t offset_in(const operand_args &value, int entry) const {
        return int64_t(uint32_t((entry & (OWN_PIXEL - 1)) * value.stride + channel)) * sizeof(T);
    }

    DEVICE void copy(char *to, const operand_args &from, int entry) const {
        copy_async(to, from.data + offset_in(from, max(entry, 0)), entry < 0 ? 0 : bytes);
    }
};
