// Flash attention in both directions. Scores exist only in registers, and every result has one owner, which backwards
// means that a block has either queries or keys and computes their scores for itself.
#include "kernels/cuda/attention_tiles.cuh"

template <class E, class Combine> DEVICE E across_quad(E value, Combine combine) {
    value = combine(value, __shfl_xor_sync(~0u, value, 1));
    return combine(value, __shfl_xor_sync(~0u, value, 2));
}

// Calls start(stage, index) one tile ahead of use(stage, index). The block's own rows must be on their way.
template <class Tiles, class Start, class Use>
DEVICE void for_stages(const Tiles &tiles, int count, Start start, Use use) {
#pragma unroll 1
    for (int index = -1; index < count; index++) {
        if (index + 1 < count) start(tiles.stage(~index & 1), index + 1);
        commit_copies();
        if (index >= 0) use(tiles.stage(index & 1), index);
        wait_for_copies<0>();
        __syncthreads();
    }
}

// A lane has two rows. Its terms are about each row's largest score so far, to the base 2.
template <class T, int SIZE> struct RunningSoftmax {
    using E = Real<T>;
    WarpProduct<T, 1, SIZE / 16> sums;
    E peaks[2] = {-INFINITY, -INFINITY}, totals[2] = {};

    template <class Scores> DEVICE void turn_into_terms(Scores &scores, E scale) {
        E largest[2] = {peaks[0], peaks[1]}, offsets[2], fading[2];
        scores.for_tiles([&](int, int, auto &tile) {
            UNROLLED_FOR (int i = 0; i < 8; i++) largest[i / 2 % 2] = fmax(largest[i / 2 % 2], tile[i]);
        });
        UNROLLED_FOR (int row = 0; row < 2; row++) {
            largest[row] = across_quad(largest[row], [](E a, E b) { return fmax(a, b); });
            offsets[row] = largest[row] == -INFINITY ? 0 : largest[row] * scale;
            fading[row] = exp2(peaks[row] * scale - offsets[row]);
            peaks[row] = largest[row];
            totals[row] *= fading[row];
        }
        sums.for_tiles([&](int, int, auto &tile) {
            UNROLLED_FOR (int i = 0; i < 8; i++) tile[i] *= fading[i / 2 % 2];
        });
        scores.for_tiles([&](int, int, auto &tile) {
            UNROLLED_FOR (int i = 0; i < 8; i++)
                totals[i / 2 % 2] += tile[i] = exp2(tile[i] * scale - offsets[i / 2 % 2]);
        });
    }
};

template <class T, int SIZE> constexpr int FORWARD_BLOCKS = sizeof(T) == 8 ? 1 : SIZE <= 64 && sizeof(T) == 2 ? 4 : 2;

template <class T, int SIZE>
__global__ void __launch_bounds__(32 * MAX_ATTENTION_WARPS, (FORWARD_BLOCKS<T, SIZE>))
    attention_kernel(const __grid_constant__ attention_args args) {
    using E = Real<T>;
    using Tiles = HeadTiles<T, SIZE>;
    using Lane = typename Tiles::Sums;
    begin_kernel(args.run);
    const attention_form &form = args.form;
    int all_heads = quotient(blockIdx.x, args.query_tiles), sample = quotient(all_heads, form.heads),
        head = all_heads - sample * form.heads;
    int key_head = quotient(head * form.key_heads, form.heads);
    const Tiles tiles{args, sample};
    // The last queries see the most keys, so they start first.
    int first = ((all_heads + 1) * args.query_tiles - 1 - blockIdx.x) * tiles.own_count,
        query = first + tiles.warp * 16;
    E scale = scalar_of<E>(args.scalar, 0) * E(LOG2_E);
    RunningSoftmax<T, SIZE> softmax;
    wait_for_previous(args.run);
    tiles.copy_queries(tiles.own(0), args.queries, head, first, tiles.own_count);
    int length = tiles.length(), end = visible_keys(&form, length, first + tiles.own_count - 1);
    for_stages(
        tiles, (end + Tiles::TILE - 1) / Tiles::TILE,
        [&](char *stage, int index) {
            tiles.copy_keys(stage, stage + Tiles::TILE_BYTES, key_head, index * Tiles::TILE, Tiles::TILE, end);
        },
        [&](const char *stage, int index) {
            int key = index * Tiles::TILE, seen = visible_keys(&form, length, query + 15) - key;
            if (seen <= 0 || query >= form.queries) return;
            auto scores = tiles.template scores<Tiles::TILE / 16>(0, stage);
            if (key + Tiles::TILE > visible_keys(&form, length, query))
                scores.for_tiles([&](int, int n, auto &tile) {
                    UNROLLED_FOR (int i = 0; i < 8; i++)
                        if (key + n * 16 + Lane::col_of(i) >= visible_keys(&form, length, query + Lane::row_of(i)))
                            tile[i] = -INFINITY;
                });
            softmax.turn_into_terms(scores, scale);
            scores.for_tiles([&](int, int n, auto &tile) {
                if (n * 16 >= seen) return;
                if (args.rate > 0) {
                    random_bits bits = tiles.draw(head, query, key + n * 16);
                    UNROLLED_FOR (int i = 0; i < 8; i++) tile[i] = survives(bits, i, args.rate) ? tile[i] : 0;
                }
                tiles.add_weighted(softmax.sums, tile, stage + Tiles::TILE_BYTES + n * 16 * Tiles::ROW_BYTES);
            });
        });
    stamp(args.run, 3);
    E factors[2];
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        E total = length < 0 ? E(NAN) : across_quad(softmax.totals[i], [](E a, E b) { return a + b; });
        factors[i] = total == 0 ? 0 : scalar_of<E>(args.scalar, 1) / total;
        if (int own = query + Lane::row_of(2 * i); own < form.queries && lane_index() % 4 == 0)
            reinterpret_cast<E *>(args.totals.data + int64_t(tiles.query_row(own)) * args.totals.row_bytes)[head] =
                total == 0 ? E(INFINITY) : softmax.peaks[i] * scale + log2(total);
    }
    tiles.write(args.out, tiles.query_row(query), head * form.size, form.queries - query, softmax.sums, factors, 0);
    stamp(args.run, 4);
}

// One block backwards. With KEYS its own rows are keys and values, and the others queries and their gradients.
template <class T, int SIZE, bool KEYS> struct AttentionSlopes {
    using E = Real<T>;
    using Tiles = HeadTiles<T, SIZE>;
    using Lane = typename Tiles::Sums;
    static constexpr int ACROSS = Tiles::TILE > 16 && sizeof(T) == 2 ? 2 : 1, IN_PIECE = 16 / sizeof(E);

    const attention_args &args;
    const Tiles &tiles;
    int first, length;
    int own = first + tiles.warp * 16;
    E totals[2], dots[2]; // of a query's own rows
    Lane sums, value_sums;

    DEVICE const char *statistic(const place &from, int query, int col) const {
        return from.data + int64_t(tiles.query_row(min(query, args.form.queries - 1))) * from.row_bytes +
               col * sizeof(E);
    }

    // A bit for each of this lane's values in the ACROSS squares.
    DEVICE uint32_t survivors(int head, int other) const {
        uint32_t drawn = 0;
        UNROLLED_FOR (int n = 0; n < ACROSS; n++) {
            random_bits bits = KEYS ? tiles.draw(head, other + n * 16, own) : tiles.draw(head, own, other + n * 16);
            UNROLLED_FOR (int i = 0; i < 8; i++) drawn |= uint32_t(survives(bits, i, args.rate)) << (n * 8 + i);
        }
        return KEYS ? transposed_bits(drawn) : drawn;
    }

    // In a transposed square, a lane's even and odd values were drawn by two others.
    static DEVICE uint32_t transposed_bits(uint32_t drawn) {
        uint32_t halves[2];
        UNROLLED_FOR (int odd = 0; odd < 2; odd++)
            halves[odd] =
                __shfl_sync(~0u, drawn, (lane_index() % 4 * 2 + odd) * 4 + lane_index() / 8) >> lane_index() / 4 % 2 &
                0x5555;
        drawn = halves[0] | halves[1] << 1;
        return (drawn & 0xc3c3) | (drawn & 0x0c0c) << 2 | (drawn & 0x3030) >> 2;
    }

    DEVICE void add_step(const char *stage, int within, int other, int head) {
        const attention_form &form = args.form;
        int query = KEYS ? other : own, key = KEYS ? own : other;
        if (query >= form.queries || key >= visible_keys(&form, length, query + (KEYS ? ACROSS * 16 : 16) - 1)) return;
        const char *rows = stage + within * Tiles::ROW_BYTES, *second_rows = rows + Tiles::TILE_BYTES;
        const E *statistics =
            reinterpret_cast<const E *>(stage + 2 * Tiles::TILE_BYTES + within * 32) + head % IN_PIECE;
        auto weights = tiles.template scores<ACROSS>(0, rows), slopes = tiles.template scores<ACROSS>(1, second_rows);
        if (key + (KEYS ? 16 : ACROSS * 16) > visible_keys(&form, length, query))
            weights.for_tiles([&](int, int n, auto &tile) {
                UNROLLED_FOR (int i = 0; i < 8; i++) {
                    int row = own + Lane::row_of(i), col = other + n * 16 + Lane::col_of(i);
                    if ((KEYS ? row : col) >= visible_keys(&form, length, KEYS ? col : row)) tile[i] = -INFINITY;
                }
            });
        uint32_t kept = args.rate > 0 ? survivors(head, other) : ~0u;
        E scale = scalar_of<E>(args.scalar, 0) * E(LOG2_E);
        weights.for_tiles([&](int, int n, auto &tile) {
            Reals<T, 8> &slope = slopes.sums[0][n];
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                const E *theirs = statistics + (n * 16 + Lane::col_of(i)) * 2 * IN_PIECE;
                E probability = exp2(tile[i] * scale - (KEYS ? theirs[0] : totals[i / 2 % 2])),
                  factor = kept >> (n * 8 + i) & 1 ? scalar_of<E>(args.scalar, 1) : 0;
                slope[i] = score_slope(probability, slope[i], factor, KEYS ? theirs[IN_PIECE] : dots[i / 2 % 2]);
                tile[i] = probability * factor;
            }
        });
        weights.for_tiles([&](int, int n, auto &tile) {
            tiles.add_weighted(sums, slopes.sums[0][n], rows + n * 16 * Tiles::ROW_BYTES);
            if (KEYS) tiles.add_weighted(value_sums, tile, second_rows + n * 16 * Tiles::ROW_BYTES);
        });
    }

    DEVICE void add_tile(const char *stage, int other, int head) {
#pragma unroll 1
        for (int within = 0; within < Tiles::TILE; within += ACROSS * 16) add_step(stage, within, other + within, head);
    }

    DEVICE void run_queries(int head, int key_head) {
        const attention_form &form = args.form;
        tiles.copy_queries(tiles.own(0), args.queries, head, first, tiles.own_count);
        tiles.copy_queries(tiles.own(1), args.gradient, head, first, tiles.own_count);
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            totals[i] = *reinterpret_cast<const E *>(statistic(args.totals, own + Lane::row_of(2 * i), head));
            dots[i] = *reinterpret_cast<const E *>(statistic(args.dots, own + Lane::row_of(2 * i), head));
        }
        int end = visible_keys(&form, length, first + tiles.own_count - 1);
        for_stages(
            tiles, (end + Tiles::TILE - 1) / Tiles::TILE,
            [&](char *stage, int index) {
                tiles.copy_keys(stage, stage + Tiles::TILE_BYTES, key_head, index * Tiles::TILE, Tiles::TILE, end);
            },
            [&](const char *stage, int index) { add_tile(stage, index * Tiles::TILE, head); });
        E scale = length < 0 ? E(NAN) : scalar_of<E>(args.scalar, 0), factors[2] = {scale, scale};
        tiles.write(args.out, tiles.query_row(own), head * form.size, form.queries - own, sums, factors, 0);
    }

    DEVICE void run_keys(int key_head) {
        const attention_form &form = args.form;
        tiles.copy_keys(tiles.own(0), tiles.own(1), key_head, first, tiles.own_count, length);
        int group = quotient(form.heads, form.key_heads), start = form.is_causal ? first : 0;
        int count = first < length ? max(form.queries - start + Tiles::TILE - 1, 0) / Tiles::TILE : 0;
        auto at_tile = [&](int index, auto visit) {
            int member = group > 1 ? quotient(index, count) : 0;
            visit(start + (index - member * count) * Tiles::TILE, key_head * group + member);
        };
        for_stages(
            tiles, group * count,
            [&](char *stage, int index) {
                at_tile(index, [&](int query, int head) {
                    tiles.copy_queries(stage, args.queries, head, query, Tiles::TILE);
                    tiles.copy_queries(stage + Tiles::TILE_BYTES, args.gradient, head, query, Tiles::TILE);
                    for (int i = threadIdx.x; i < 2 * Tiles::TILE; i += blockDim.x)
                        copy_async(stage + 2 * Tiles::TILE_BYTES + i * 16,
                                   statistic(i % 2 ? args.dots : args.totals, query + i / 2, head & -IN_PIECE),
                                   query + i / 2 < form.queries ? 16 : 0);
                });
            },
            [&](const char *stage, int index) {
                at_tile(index, [&](int query, int head) { add_tile(stage, query, head); });
            });
        E scale = scalar_of<E>(args.scalar, 0), factors[2][2] = {{scale, scale}, {1, 1}};
        tiles.write(args.key_out, tiles.key_row(own), tiles.key_col(key_head, false), form.keys - own, sums, factors[0],
                    0);
        tiles.write(args.key_out, tiles.key_row(own), tiles.key_col(key_head, true), form.keys - own, value_sums,
                    factors[1], 1);
    }
};

template <class T, int SIZE>
constexpr int BACKWARD_BLOCKS = sizeof(T) == 2 && SIZE <= 64 ? (SIZE == 32 ? 4 : 3)
                                : sizeof(T) < 8              ? 2
                                                             : 1;

template <class T, int SIZE>
__global__ void __launch_bounds__(32 * MAX_ATTENTION_WARPS, (BACKWARD_BLOCKS<T, SIZE>))
    attention_slope_kernel(const __grid_constant__ attention_args args) {
    begin_kernel(args.run);
    const attention_form &form = args.form;
    // The blocks that read the same keys follow one another, the longest first.
    int group = quotient(form.heads, form.key_heads), together = args.key_tiles + group * args.query_tiles;
    int all_heads = quotient(blockIdx.x, together), index = blockIdx.x - all_heads * together;
    int sample = quotient(all_heads, form.key_heads), key_head = all_heads - sample * form.key_heads;
    const HeadTiles<T, SIZE> tiles{args, sample};
    wait_for_previous(args.run);
    if (index < args.key_tiles) {
        AttentionSlopes<T, SIZE, true>{args, tiles, index * tiles.own_count, tiles.length()}.run_keys(key_head);
    } else {
        int tile = quotient(together - 1 - index, group), member = together - 1 - index - tile * group;
        AttentionSlopes<T, SIZE, false>{args, tiles, tile * tiles.own_count, tiles.length()}.run_queries(
            key_head * group + member, key_head);
    }
    stamp(args.run, 3);
}

kernel_choice CHOOSER(attention)(int size, bool backwards, int warps) {
    return for_head_size(size, [&](auto type, auto padded) {
        using T = decltype(type);
        constexpr int SIZE = decltype(padded)::value;
        return choose(backwards ? attention_slope_kernel<T, SIZE> : attention_kernel<T, SIZE>,
                      HeadTiles<T, SIZE>::shared_bytes(backwards, warps));
    });
}
