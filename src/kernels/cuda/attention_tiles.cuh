// What attention's two directions share. A block keeps its own positions of one head in shared memory, 16 for each
// warp, while tiles of the other side pass through a ring of stages.
#pragma once

#include "kernels/cuda/attention_forms.cuh"
#include "kernels/cuda/sequence_arguments.h"
#include "kernels/formulas/attention.h"

constexpr double LOG2_E = 1.44269504088896340736;

// A block's head, counted over all samples, and its rank among that head's blocks, which is 0 for the longest.
struct RankedBlock {
    int head, rank;
};

DEVICE RankedBlock rank_block(const attention_args &args, int heads, int ranks) {
    int first = quotient(blockIdx.x, args.together * ranks) * args.together, index = blockIdx.x - first * ranks;
    int count = min(args.together, heads - first), rank = quotient(index, count);
    return {first + index - rank * count, rank};
}

// Which of a lane's values in up to four squares dropout keeps. Each half of the word has those of one parity.
struct Survivors {
    uint32_t bits = 0;

    // `survives` for both halves of a word at once: they carry if they are large enough. The pairs come in their order.
    DEVICE void append(uint32_t drawn, uint32_t addends) {
        uint32_t low = (drawn & 0x7fff7fff) + (addends & 0x7fff7fff);
        bits = (bits >> 1 & 0x7fff7fff) | (((drawn & addends) | (drawn & low) | (addends & low)) & 0x80008000);
    }

    // In a transposed square, a lane's even and odd values were drawn by two others.
    DEVICE void transpose() {
        int drawer = lane_index() % 4 * 8 + lane_index() / 8, shift = lane_index() / 4 % 2 * 16;
        bits = (__shfl_sync(~0u, bits, drawer) >> shift & 0xffff) | __shfl_sync(~0u, bits, drawer + 4) >> shift << 16;
    }

    template <class T, int ACROSS> DEVICE void drop_from(WarpProduct<T, 1, ACROSS> &values) const {
        UNROLLED_FOR (int odd = 0; odd < 2; odd++)
            UNROLLED_FOR (int pair = 0; pair < 4 * ACROSS; pair++) {
                auto &value = values.sums[0][pair / 4][pair % 4 * 2 + odd];
                value = bits & 1u << (odd * 16 + 16 - 4 * ACROSS + pair) ? value : 0;
            }
    }
};

template <class Form> struct HeadTiles {
    using T = typename Form::T;
    using E = Real<T>;
    using Sums = typename Form::Sums;
    static constexpr int TILE = Form::TILE, TILE_BYTES = TILE * Form::ROW_BYTES, STAGES = Form::STAGES;

    static int shared_bytes(bool backwards, int warps) {
        return STAGES * 2 * (TILE_BYTES + backwards * TILE * sizeof(E)) +
               warps * (Form::SCRATCH_BYTES + (1 + backwards + Form::OWNS_HEAD) * 16 * Form::ROW_BYTES);
    }

    const attention_args &args;
    int sample;
    const attention_form &form = args.form;
    char *shared = pinned_shared_memory(Form::ALIGNMENT);
    int warp = __shfl_sync(~0u, warp_index(), 0), own_count = Form::IN_PANELS ? TILE : blockDim.x / 2;
    int team_start = Form::IN_PANELS ? 0 : warp * 16;
    run_clock clock = clock_of(args.run);
    uint32_t least_kept = least_survivor(args.rate);

    // A stage has two tiles and, backwards, the totals and dots of its queries.
    DEVICE char *stage(int index, int tile = 0) const { return shared + (index * 2 + tile) * TILE_BYTES; }
    DEVICE char *scratch(int of_warp) const { return stage(STAGES) + of_warp * Form::SCRATCH_BYTES; }
    DEVICE char *own(int index) const { return scratch(own_count / 16) + index * own_count * Form::ROW_BYTES; }
    DEVICE char *statistics(int index) const { return own(2 + Form::OWNS_HEAD) + index * 2 * TILE * sizeof(E); }

    DEVICE int query_row(int query) const { return sample * form.queries + query; }
    DEVICE int key_row(int key) const { return sample * form.keys + key; }
    DEVICE int key_col(int key_head, bool values) const {
        return form.key_column + (key_head + values * form.key_heads) * form.size;
    }

    // -1 for a length that is out of range. The shuffle tells the compiler that all lanes have the same.
    DEVICE int length() const {
        int32_t given = args.lengths ? args.lengths[int64_t(sample) * ROW_ALIGNMENT] : form.keys;
        bool is_valid = uint32_t(given) <= uint32_t(form.keys);
        if (!is_valid && threadIdx.x == 0) report_label(args.run, args.draws.stream, given);
        return __shfl_sync(~0u, is_valid ? given : -1, 0);
    }

    DEVICE void copy(char *to, const operand_args &from, int first_row, int col, int rows, int existing) const {
        Form::copy(to, reinterpret_cast<const T *>(from.data) + int64_t(first_row) * from.stride + col, from.stride,
                   form.size, rows, existing);
    }

    DEVICE void copy_keys(char *keys, char *values, int key_head, int first, int rows, int end) const {
        copy(keys, args.keys, key_row(first), key_col(key_head, false), rows, end - first);
        copy(values, args.keys, key_row(first), key_col(key_head, true), rows, end - first);
    }

    DEVICE void copy_queries(char *to, const operand_args &from, int head, int first, int rows) const {
        copy(to, from, query_row(first), head * form.size, rows, form.queries - first);
    }

    // For this thread's copies to the next stage.
    DEVICE void await_stage() const {
        wait_for_copies<(STAGES > 2 ? STAGES - 2 : 0)>();
        if (Form::IN_PANELS) show_to_warpgroups();
    }

    // Calls fill(stage) for `count` tiles in their order, and later use(stage, refill) for each. That must call
    // refill() once, best while its products run. The block's own rows must be on their way. A block that owns a head
    // also calls await_stage() there, since it needs the fence anyway.
    template <class Fill, class Use> DEVICE void for_stages(int count, Fill fill, Use use) const {
        auto refill = [&](int stage, bool is_needed) {
            if (is_needed) fill(stage);
            commit_copies();
        };
#pragma unroll 1
        for (int stage = 0; stage < STAGES - 1; stage++) refill(stage, stage < count);
        if (Form::OWNS_HEAD) await_stage();
#pragma unroll 1
        for (int stage = 0, free = STAGES - 1;; free = stage, stage = stage + 1 < STAGES ? stage + 1 : 0) {
            if (STAGES == 1) refill(0, count > 0);
            if (!Form::OWNS_HEAD) await_stage();
            __syncthreads();
            if (count <= 0) return;
            use(stage, [&] {
                if (STAGES > 1) refill(free, count >= STAGES);
            });
            if (!--count) return;
            if (STAGES == 1) __syncthreads();
        }
    }

    // The same for the keys and values before `end`. It calls use(stage, first key, refill).
    template <class Use> DEVICE void for_keys(int key_head, int end, Use use) const {
        int filled = -TILE, used = -TILE;
        for_stages((end + TILE - 1) / TILE,
                   [&](int index) { copy_keys(stage(index), stage(index, 1), key_head, filled += TILE, TILE, end); },
                   [&](int index, auto refill) { use(index, used += TILE, refill); });
    }

    // The own rows times some of the other side's.
    template <class Scores> DEVICE void start_scores(Scores &scores, int own_index, const char *others) const {
        Form::start_scores(scores, own(own_index) + team_start * Form::ROW_BYTES, others);
    }

    template <class Weights>
    DEVICE void start_sums(Sums &sums, Weights &weights, const char *others, int used = TILE) const {
        Form::start_sums(sums, weights, others, used, scratch(warp));
    }

    // Hides the scores of a warp's 16 rows from `own` on with the others from `other` on. With KEYS, rows are keys.
    template <bool KEYS, int ACROSS>
    DEVICE void mask(WarpProduct<T, 1, ACROSS> &scores, int length, int own, int other) const {
        if ((KEYS ? own + 16 : other + ACROSS * 16) <= visible_keys(&form, length, KEYS ? other : own)) return;
        int edges[2];
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            int row = own + Sums::row_of(2 * i);
            edges[i] =
                (KEYS ? first_viewer(&form, length, row) : visible_keys(&form, length, row)) - other - Sums::col_of(0);
        }
        scores.for_tiles([&](int, int n, auto &tile) {
            UNROLLED_FOR (int i = 0; i < 8; i++)
                if ((n * 16 + i % 2 + i / 4 * 8 < edges[i / 2 % 2]) == KEYS) tile[i] = -INFINITY;
        });
    }

    // Dropout's draws for the same values, if there is any.
    template <bool KEYS, int ACROSS> DEVICE Survivors draw(int head, int own, int other) const {
        Survivors kept;
        if (!least_kept) return kept;
        uint32_t element = square_element(&form, sample * form.heads + head, KEYS ? other : own, KEYS ? own : other),
                 apart = square_element(&form, 0, KEYS ? 16 : 0, KEYS ? 0 : 16);
        UNROLLED_FOR (int n = 0; n < ACROSS; n++) {
            random_bits bits = draw_from(&clock, args.draws, element + n * apart + lane_index());
            UNROLLED_FOR (int i = 0; i < 4; i++)
                kept.append(bits.word[KEYS ? i % 2 * 2 + i / 2 : i], (0x10000 - least_kept) * 0x10001);
        }
        if (KEYS) kept.transpose();
        return kept;
    }

    // Writes the warp's rows, each times its factor, by way of those that it no longer needs in shared memory.
    DEVICE void write(const place &out, int first_row, int col, int existing, Sums &sums, const E *factors,
                      int own_index) const {
        constexpr int PIECES = Form::PIECES, SIZE = Form::SIZE;
        char *rows = own(own_index) + Form::offset(warp * 16, 0),
             *first = out.data + int64_t(first_row) * out.row_bytes;
        __syncwarp();
        sums.for_tiles([&](int, int n, auto &tile) {
            UNROLLED_FOR (int i = 0; i < 8; i += 2)
                store(rows + Form::offset(Sums::row_of(i), (n * 16 + Sums::col_of(i)) * sizeof(T)),
                      convert<T>(Reals<T, 2>{{tile[i] * factors[i / 2 % 2], tile[i + 1] * factors[i / 2 % 2]}}));
        });
        __syncwarp();
        if (form.size * sizeof(T) % 16 == 0 && (sizeof(T) > 2 || out.is_narrow)) {
            UNROLLED_FOR (int index = lane_index(), i = 0; i < PIECES / 2; i++, index += 32)
                if (int row = index / PIECES, byte = index % PIECES * 16;
                    row < existing && byte < form.size * sizeof(T))
                    store(first + (row * out.row_bytes + col * sizeof(T) + byte),
                          load<uint32_t, 4>(rows + Form::offset(row, byte)));
            return;
        }
#pragma unroll 1
        for (int index = lane_index(); index < 16 * SIZE; index += 32)
            if (int row = index / SIZE, within = index % SIZE; row < existing && within < form.size)
                write_row<T, 1>(first + row * out.row_bytes, out.is_narrow, col + within,
                                {{E(*reinterpret_cast<const T *>(rows + Form::offset(row, within * sizeof(T))))}});
    }
};
