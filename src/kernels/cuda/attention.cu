// Flash attention in both directions. Scores exist only in registers, and every result has one owner, which backwards
// means that a block has either queries or keys and computes their scores for itself, or has a whole head.
#include "kernels/cuda/attention_tiles.cuh"

template <class E, class Combine> DEVICE E across_quad(E value, Combine combine) {
    value = combine(value, __shfl_xor_sync(~0u, value, 1));
    return combine(value, __shfl_xor_sync(~0u, value, 2));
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

template <class Form> DEVICE void attend(const attention_args &args) {
    using T = typename Form::T;
    using E = Real<T>;
    constexpr int ACROSS = Form::TILE / 16;
    begin_kernel(args.run);
    const attention_form &form = args.form;
    RankedBlock block = rank_block(args, form.samples * form.heads, args.tiles);
    int sample = quotient(block.head, form.heads), head = block.head - sample * form.heads;
    int key_head = quotient(head * form.key_heads, form.heads);
    const HeadTiles<Form> tiles{args, sample};
    int first = (args.tiles - 1 - block.rank) * tiles.own_count, query = first + tiles.warp * 16;
    E scale = scalar_of<E>(args.scalar, 0) * E(LOG2_E);
    RunningSoftmax<T, Form::SIZE> softmax;
    wait_for_previous(args.run);
    tiles.copy_queries(tiles.own(0), args.queries, head, first, tiles.own_count);
    int length = tiles.length();
    tiles.for_keys(key_head, visible_keys(&form, length, first + tiles.own_count - 1),
                   [&](int stage, int key, auto refill) {
                       int seen = visible_keys(&form, length, query + 15) - key;
                       if (!Form::IN_PANELS) {
                           refill();
                           if (seen <= 0 || query >= form.queries) return;
                       }
                       WarpProduct<T, 1, ACROSS> scores;
                       tiles.start_scores(scores, 0, tiles.stage(stage));
                       if (Form::IN_PANELS) refill();
                       Survivors kept = tiles.template draw<false, ACROSS>(head, query, key);
                       Form::template finish<0>(scores);
                       tiles.template mask<false>(scores, length, query, key);
                       softmax.turn_into_terms(scores, scale);
                       if (tiles.least_kept) kept.drop_from(scores);
                       tiles.start_sums(softmax.sums, scores, tiles.stage(stage, 1), seen);
                       Form::template finish<0>(softmax.sums);
                   });
    stamp(args.run, 3);
    E factors[2];
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        E total = length < 0 ? E(NAN) : across_quad(softmax.totals[i], [](E a, E b) { return a + b; });
        factors[i] = total == 0 ? 0 : scalar_of<E>(args.scalar, 1) / total;
        if (int own = query + Form::Sums::row_of(2 * i); own < form.queries && lane_index() % 4 == 0)
            reinterpret_cast<E *>(args.totals.data + int64_t(tiles.query_row(own)) * args.totals.row_bytes)[head] =
                total == 0 ? E(INFINITY) : softmax.peaks[i] * scale + log2(total);
    }
    tiles.write(args.out, tiles.query_row(query), head * form.size, form.queries - query, softmax.sums, factors, 0);
    stamp(args.run, 4);
}

// One block backwards. With KEYS its own rows are keys and values, and the others queries and their gradients.
template <class Form, bool KEYS> struct AttentionSlopes {
    using T = typename Form::T;
    using E = Real<T>;
    using Sums = typename Form::Sums;
    static constexpr int TILE = Form::TILE, STEP = Form::STEP, ACROSS = STEP / 16;

    const attention_args &args;
    const HeadTiles<Form> &tiles;
    int first, length;
    int own = first + tiles.warp * 16;
    E totals[2], dots[2]; // of a query's own rows
    Sums sums, value_sums;

    DEVICE const char *statistic(const place &from, int query, int head) const {
        return from.data + int64_t(tiles.query_row(min(query, args.form.queries - 1))) * from.row_bytes +
               head * sizeof(E);
    }

    template <class Work> DEVICE void add_step(int stage, int within, int other, int head, Work meanwhile) {
        const char *rows = tiles.stage(stage) + within * Form::ROW_BYTES,
                   *second_rows = tiles.stage(stage, 1) + within * Form::ROW_BYTES;
        const char *statistics = tiles.statistics(stage) + (within + Sums::col_of(0)) * 2 * sizeof(E);
        // Calls visit(square, value, the total or dot of its query).
        auto for_values = [&](bool takes_dots, auto visit) {
            UNROLLED_FOR (int pair = 0; pair < ACROSS * 2; pair++) {
                Vector<E, 2> theirs = {};
                if (KEYS) theirs = load<E, 2>(statistics + (pair * 16 + takes_dots * 2) * sizeof(E));
                UNROLLED_FOR (int i = 0; i < 4; i++)
                    visit(pair / 2, pair % 2 * 4 + i, KEYS ? theirs[i % 2] : takes_dots ? dots[i / 2] : totals[i / 2]);
            }
        };
        WarpProduct<T, 1, ACROSS> weights, slopes;
        tiles.start_scores(weights, 0, rows);
        tiles.start_scores(slopes, 1, second_rows);
        meanwhile();
        Survivors kept = tiles.template draw<KEYS, ACROSS>(head, own, other);
        Form::template finish<1>(weights);
        tiles.template mask<KEYS>(weights, length, own, other);
        E scale = scalar_of<E>(args.scalar, 0) * E(LOG2_E);
        for_values(false,
                   [&](int n, int i, E total) { weights.sums[0][n][i] = exp2(weights.sums[0][n][i] * scale - total); });
        Form::template finish<0>(slopes);
        if (tiles.least_kept) kept.drop_from(slopes);
        for_values(true, [&](int n, int i, E dot) {
            E &slope = slopes.sums[0][n][i];
            slope = score_slope(weights.sums[0][n][i], slope, scalar_of<E>(args.scalar, 1), dot);
        });
        if constexpr (Form::OWNS_HEAD) Form::store_scores(tiles.own(2), slopes);
        tiles.start_sums(sums, slopes, rows);
        if (KEYS) {
            if (tiles.least_kept) kept.drop_from(weights);
            tiles.start_sums(value_sums, weights, second_rows);
            if constexpr (Form::OWNS_HEAD) return add_to_queries(head);
            Form::template finish<0>(value_sums);
        }
        Form::template finish<0>(sums);
    }

    // Where a head is one tile, the own keys are all that its queries see.
    DEVICE void add_to_queries(int head) {
        tiles.await_stage();
        Form::template finish<0>(value_sums);
        Form::template finish<0>(sums);
        __syncthreads();
        Sums query_sums;
        Form::start_transposed_product(query_sums, tiles.own(2), tiles.own(0));
        Form::template finish<0>(query_sums);
        E factors[2] = {scalar_of<E>(args.scalar, 0), scalar_of<E>(args.scalar, 0)};
        __syncthreads();
        tiles.write(args.out, tiles.query_row(own), head * args.form.size, args.form.queries - own, query_sums, factors,
                    2);
    }

    template <class Work> DEVICE void add_tile(int stage, int start, int head, Work refill) {
        if constexpr (Form::IN_PANELS) {
            add_step(stage, 0, start, head, refill);
        } else {
            refill();
#pragma unroll 1
            for (int other = start; other < start + TILE; other += STEP)
                if (int query = KEYS ? other : own, key = KEYS ? own : other;
                    query < args.form.queries && key < visible_keys(&args.form, length, query + (KEYS ? STEP : 16) - 1))
                    add_step(stage, other - start, other, head, [] {});
        }
    }

    DEVICE void run_queries(int head, int key_head) {
        const attention_form &form = args.form;
        tiles.copy_queries(tiles.own(0), args.queries, head, first, tiles.own_count);
        tiles.copy_queries(tiles.own(1), args.gradient, head, first, tiles.own_count);
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            totals[i] = *reinterpret_cast<const E *>(statistic(args.totals, own + Sums::row_of(2 * i), head));
            dots[i] = *reinterpret_cast<const E *>(statistic(args.dots, own + Sums::row_of(2 * i), head));
        }
        tiles.for_keys(key_head, visible_keys(&form, length, first + tiles.own_count - 1),
                       [&](int stage, int key, auto refill) { add_tile(stage, key, head, refill); });
        E scale = length < 0 ? E(NAN) : scalar_of<E>(args.scalar, 0), factors[2] = {scale, scale};
        tiles.write(args.out, tiles.query_row(own), head * form.size, form.queries - own, sums, factors, 0);
    }

    // Each pair of queries has its totals, and then its dots.
    DEVICE void copy_statistics(char *to, int first_query, int head) const {
        for (int i = threadIdx.x; i < 2 * TILE; i += tiles.own_count * 2) {
            int query = first_query + i / 4 * 2 + i % 2;
            copy_or_clear<sizeof(E)>(to + i * sizeof(E), statistic(i & 2 ? args.dots : args.totals, query, head),
                                     query < args.form.queries);
            if (Form::IN_PANELS) break;
        }
    }

    DEVICE void run_keys(int key_head, int group) {
        const attention_form &form = args.form;
        tiles.copy_keys(tiles.own(0), tiles.own(1), key_head, first, tiles.own_count, length);
        int start = form.is_causal ? first : 0;
        int count = first < length ? max(form.queries - start + TILE - 1, 0) / TILE : 0;
        struct {
            int query, head;
        } filled{start, key_head * group}, used = filled;
        auto advance = [&](auto &at) {
            if ((at.query += TILE) >= form.queries) at.query = start, at.head++;
        };
        tiles.for_stages(
            group * count,
            [&](int stage) {
                tiles.copy_queries(tiles.stage(stage), args.queries, filled.head, filled.query, TILE);
                tiles.copy_queries(tiles.stage(stage, 1), args.gradient, filled.head, filled.query, TILE);
                copy_statistics(tiles.statistics(stage), filled.query, filled.head);
                advance(filled);
            },
            [&](int stage, auto refill) {
                add_tile(stage, used.query, used.head, refill);
                advance(used);
            });
        if (Form::OWNS_HEAD) __syncthreads();
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            E factors[2] = {scalar_of<E>(args.scalar, i), scalar_of<E>(args.scalar, i)};
            tiles.write(args.key_out, tiles.key_row(own), tiles.key_col(key_head, i), form.keys - own,
                        i ? value_sums : sums, factors, i);
        }
    }
};

// For each length there is a block of keys, and one of queries for each head that shares them.
template <class Form> DEVICE void attend_backwards(const attention_args &args) {
    begin_kernel(args.run);
    const attention_form &form = args.form;
    int group = quotient(form.heads, form.key_heads);
    RankedBlock block = rank_block(args, form.samples * form.key_heads, args.tiles * (1 + group));
    int sample = quotient(block.head, form.key_heads), key_head = block.head - sample * form.key_heads;
    int tile = quotient(block.rank, 1 + group), member = block.rank - tile * (1 + group) - 1;
    const HeadTiles<Form> tiles{args, sample};
    int first = (member < 0 ? tile : args.tiles - 1 - tile) * tiles.own_count;
    wait_for_previous(args.run);
    if (first >= (member < 0 ? form.keys : form.queries)) return;
    if (member < 0)
        AttentionSlopes<Form, true>{args, tiles, first, tiles.length()}.run_keys(key_head, group);
    else
        AttentionSlopes<Form, false>{args, tiles, first, tiles.length()}.run_queries(key_head * group + member,
                                                                                     key_head);
    stamp(args.run, 3);
}

template <class Form> DEVICE void attend_head_backwards(const attention_args &args) {
    begin_kernel(args.run);
    const attention_form &form = args.form;
    int sample = quotient(blockIdx.x, form.heads), head = blockIdx.x - sample * form.heads;
    const HeadTiles<Form> tiles{args, sample};
    wait_for_previous(args.run);
    AttentionSlopes<Form, true>{args, tiles, 0, form.keys}.run_keys(head, 1);
    stamp(args.run, 3);
}

template <class Form, bool BACKWARDS>
__global__ void __launch_bounds__(32 * MAX_ATTENTION_WARPS, BACKWARDS ? Form::BACKWARD_BLOCKS : Form::FORWARD_BLOCKS)
    attention_kernel(const __grid_constant__ attention_args args) {
    if constexpr (HAS_WARPGROUPS || !Form::IN_PANELS) {
        if constexpr (Form::OWNS_HEAD)
            attend_head_backwards<Form>(args);
        else if constexpr (BACKWARDS)
            attend_backwards<Form>(args);
        else
            attend<Form>(args);
    }
}

kernel_choice CHOOSER(attention)(const attention_shape *shape) {
    return with_form<Narrow>(*shape, [&](auto form) {
        using Form = decltype(form);
        return choose(shape->backwards ? attention_kernel<Form, true> : attention_kernel<Form, Form::OWNS_HEAD>,
                      HeadTiles<Form>::shared_bytes(shape->backwards, shape->warps));
    });
}
