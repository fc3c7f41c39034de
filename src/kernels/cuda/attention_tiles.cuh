// What attention's two directions share. A block keeps its own positions of one head in shared memory, 16 for each
// warp, while tiles of the other side pass through two stages. Heads are padded with zeros to SIZE.
#pragma once

#include "kernels/cuda/places.cuh"
#include "kernels/cuda/sequence_arguments.h"
#include "kernels/cuda/warp_product.cuh"
#include "kernels/formulas/attention.h"

constexpr double LOG2_E = 1.44269504088896340736;

// A product's sums are laid out as its left operand is.
struct RegisterOperand {
    Fragment fragment;
};

template <int ROW_BIT> DEVICE Fragment load_fragment(const RegisterOperand &from, int, int) { return from.fragment; }

// For heads that are not aligned to 16 bytes.
template <class T>
__device__ __noinline__ void stage_by_elements(char *to, int padded, const T *from, int stride, int size, int rows,
                                               int existing) {
    for (int index = threadIdx.x; index < rows * padded; index += blockDim.x) {
        int row = index / padded, col = index % padded;
        reinterpret_cast<T *>(to + row * 16)[index] =
            row < existing && col < size ? from[int64_t(row) * stride + col] : T(0.0f);
    }
}

template <class T, int SIZE> struct HeadTiles {
    using E = Real<T>;
    using Sums = WarpProduct<T, 1, SIZE / 16>;
    static constexpr int PIECES = SIZE * sizeof(T) / 16, ROW_BYTES = (PIECES + 1) * 16;
    static constexpr int TILE = PIECES <= 8 ? 64 : PIECES <= 16 ? 32 : 16, TILE_BYTES = TILE * ROW_BYTES;
    // A stage has two tiles and, backwards, 16 bytes of each query's totals and dots.
    static constexpr int STAGE_BYTES = 2 * TILE_BYTES + 2 * TILE * 16;
    static constexpr int SCRATCH_ROW_BYTES = 16 * sizeof(T) + 16,
                         SCRATCH_BYTES = sizeof(T) == 2 ? 0 : 16 * SCRATCH_ROW_BYTES;

    static int shared_bytes(bool backwards, int warps) {
        return 2 * STAGE_BYTES + warps * (SCRATCH_BYTES + (backwards ? 32 : 16) * ROW_BYTES);
    }

    const attention_args &args;
    int sample;
    const attention_form &form = args.form;
    char *shared = pinned_shared_memory();
    int warp = __shfl_sync(~0u, warp_index(), 0), own_count = blockDim.x / 2;
    run_clock clock = clock_of(args.run);

    DEVICE char *stage(int index) const { return shared + index * STAGE_BYTES; }
    DEVICE char *own(int index) const {
        return stage(2) + own_count / 16 * SCRATCH_BYTES + index * own_count * ROW_BYTES;
    }
    DEVICE char *warp_rows(int index) const { return own(index) + warp * 16 * ROW_BYTES; }

    DEVICE int query_row(int query) const { return sample * form.queries + query; }
    DEVICE int key_row(int key) const { return sample * form.keys + key; }
    DEVICE int key_col(int key_head, bool values) const {
        return form.key_column + (key_head + values * form.key_heads) * form.size;
    }

    // -1 for a length that is out of range.
    DEVICE int length() const {
        int32_t given = args.lengths ? args.lengths[int64_t(sample) * ROW_ALIGNMENT] : form.keys;
        if (uint32_t(given) <= uint32_t(form.keys)) return given;
        if (threadIdx.x == 0) report_label(args.run, args.draws.stream, given);
        return -1;
    }

    // Rows from `existing` on become zeros.
    DEVICE void copy(char *to, const operand_args &from, int first_row, int col, int rows, int existing) const {
        const T *first = reinterpret_cast<const T *>(from.data) + int64_t(first_row) * from.stride + col;
        if (form.size * sizeof(T) % 16)
            return stage_by_elements(to, SIZE, first, from.stride, form.size, rows, existing);
        if constexpr (PIECES <= 32) {
            int row = threadIdx.x / PIECES, step = blockDim.x / PIECES, byte = threadIdx.x % PIECES * 16;
            const char *source = reinterpret_cast<const char *>(first + row * from.stride) + byte;
            if (byte >= form.size * sizeof(T)) existing = 0;
#pragma unroll 2
            for (to += byte; row < rows; row += step, source += step * from.stride * sizeof(T))
                copy_async(to + row * ROW_BYTES, source, row < existing ? 16 : 0);
        } else {
            stage_by_elements(to, SIZE, first, from.stride, form.size, rows, existing);
        }
    }

    DEVICE void copy_keys(char *keys, char *values, int key_head, int first, int rows, int end) const {
        copy(keys, args.keys, key_row(first), key_col(key_head, false), rows, end - first);
        copy(values, args.keys, key_row(first), key_col(key_head, true), rows, end - first);
    }

    DEVICE void copy_queries(char *to, const operand_args &from, int head, int first, int rows) const {
        copy(to, from, query_row(first), head * form.size, rows, form.queries - first);
    }

    // The warp's own rows times some of the other side's.
    template <int ACROSS> DEVICE WarpProduct<T, 1, ACROSS> scores(int own_index, const char *others) const {
        WarpProduct<T, 1, ACROSS> product;
#pragma unroll(sizeof(T) == 2 ? SIZE / 16 : 1)
        for (int k = 0; k < SIZE; k += 16)
            product.add(SharedOperand<T, false>{warp_rows(own_index), ROW_BYTES},
                        SharedOperand<T, false>{others, ROW_BYTES}, k);
        return product;
    }

    // Adds a square of weights times 16 of the other side's rows.
    DEVICE void add_weighted(Sums &sums, const Reals<T, 8> &weights, const char *others) const {
        SharedOperand<T, true> right{others, ROW_BYTES};
        if constexpr (sizeof(T) == 2) {
            Vector<T, 8> narrow = convert<T>(weights);
            RegisterOperand left;
            memcpy(&left, &narrow, sizeof left);
            if constexpr (HAS_TENSOR_CORES) sums.add(left, right, 0);
        } else {
            char *scratch = stage(2) + warp * SCRATCH_BYTES;
            __syncwarp();
            UNROLLED_FOR (int i = 0; i < 8; i += 2)
                store(scratch + Sums::row_of(i) * SCRATCH_ROW_BYTES + Sums::col_of(i) * sizeof(T),
                      Reals<T, 2>{{weights[i], weights[i + 1]}});
            __syncwarp();
            sums.add(SharedOperand<T, false>{scratch, SCRATCH_ROW_BYTES}, right, 0);
        }
    }

    // This lane's draw for a square.
    DEVICE random_bits draw(int head, int query, int key) const {
        return draw_from(&clock, args.draws,
                         square_element(&form, sample * form.heads + head, query, key) + lane_index());
    }

    // Writes the warp's rows, each times its factor, by way of those that it no longer needs in shared memory.
    DEVICE void write(const place &out, int first_row, int col, int existing, Sums &sums, const E *factors,
                      int own_index) const {
        char *rows = warp_rows(own_index), *first = out.data + int64_t(first_row) * out.row_bytes;
        __syncwarp();
        sums.for_tiles([&](int, int n, auto &tile) {
            UNROLLED_FOR (int i = 0; i < 8; i += 2)
                store(rows + Sums::row_of(i) * ROW_BYTES + (n * 16 + Sums::col_of(i)) * sizeof(T),
                      convert<T>(Reals<T, 2>{{tile[i] * factors[i / 2 % 2], tile[i + 1] * factors[i / 2 % 2]}}));
        });
        __syncwarp();
        if (form.size * sizeof(T) % 16 == 0 && (sizeof(T) > 2 || out.is_narrow)) {
            UNROLLED_FOR (int index = lane_index(), i = 0; i < PIECES / 2; i++, index += 32)
                if (int row = index / PIECES, byte = index % PIECES * 16;
                    row < existing && byte < form.size * sizeof(T))
                    store(first + (row * out.row_bytes + col * sizeof(T) + byte),
                          load<uint32_t, 4>(rows + row * ROW_BYTES + byte));
            return;
        }
#pragma unroll 1
        for (int index = lane_index(); index < 16 * SIZE; index += 32)
            if (int row = index / SIZE, within = index % SIZE; row < existing && within < form.size)
                write_row<T, 1>(first + row * out.row_bytes, out.is_narrow, col + within,
                                {{E(reinterpret_cast<const T *>(rows + row * ROW_BYTES)[within])}});
    }
};

// Calls pick with a T, and with the padded size as an integral_constant.
template <class Pick> kernel_choice for_head_size(int size, Pick pick) {
    return with_narrow([&](auto type) {
        if constexpr (sizeof(type) < 8)
            if (size > 32 && size <= 64) return pick(type, std::integral_constant<int, 64>{});
        return size <= 32 ? pick(type, std::integral_constant<int, 32>{})
                          : pick(type, std::integral_constant<int, MAX_HEAD_SIZE>{});
    });
}
