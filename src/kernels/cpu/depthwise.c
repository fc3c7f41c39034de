/* With one channel in a group there is no product to speak of, so vectors run across the groups. */
#include "kernels/cpu/patches.h"

FORMULA void add_taps(const weight_block *b, const pixel_tile *t, matrix weights, depthwise_result result,
                      int64_t first, int count) {
    matrix pixels = block_of(b->conv->small, t->pixels, b->channels);
    for (int64_t tap = 0; tap < b->taps.count; tap++) {
        real *stored = weights.data + tap * weights.stride + first, own[LONG_PIECE];
        VECTORIZED for (int c = 0; c < count; c++) own[c] = result == ADD_TO_WEIGHTS ? 0 : stored[c];
        for (const tile_line *line = t->lines; line < t->lines + t->line_count; line++) {
            pixel_run run = run_of(b, t, line, tap);
            for (int64_t i = 0; i < run.pixels.count; i++) {
                real *small = pixels.data + (run.pixels.first + i) * pixels.stride + first,
                     *large = run.large.data + i * run.large.stride + b->channels.first + first;
                VECTORIZED for (int c = 0; c < count; c++) {
                    if (result == ADD_TO_SMALL) small[c] += own[c] * large[c];
                    if (result == ADD_TO_LARGE) large[c] += own[c] * small[c];
                    if (result == ADD_TO_WEIGHTS) own[c] += small[c] * large[c];
                }
            }
        }
        for (int c = 0; result == ADD_TO_WEIGHTS && c < count; c++) stored[c] += own[c];
    }
}

void depthwise_tile(const weight_block *b, const pixel_tile *t, matrix weights, depthwise_result result) {
    if (result == ADD_TO_SMALL) FOR_PIECES(b->channels.count, add_taps, b, t, weights, ADD_TO_SMALL);
    if (result == ADD_TO_LARGE) FOR_PIECES(b->channels.count, add_taps, b, t, weights, ADD_TO_LARGE);
    if (result == ADD_TO_WEIGHTS) FOR_PIECES(b->channels.count, add_taps, b, t, weights, ADD_TO_WEIGHTS);
}
