// Stands in for src/kernels/cuda/warpgroups.cuh. A product is done as soon as it is started.
#pragma once

#include "kernels/cuda/ptx.cuh"

constexpr bool HAS_WARPGROUPS = true;

inline void show_to_warpgroups() {}
inline void begin_products() {}
inline void commit_products() {}
template <int LATER> void wait_for_products() {}
template <int COUNT, class Register> void pin(Register *) {}
template <int COUNT> void discard(float *sums) { std::fill_n(sums, COUNT, NAN); }
template <int COUNT> void keep_registers() {}
template <int COUNT> void take_registers() {}

inline uint16_t bits_in_panels(const char *panels, int row, int col, int apart = 8192) {
    return *reinterpret_cast<const uint16_t *>(panels + col / 64 * apart + row * 128 + (col / 8 ^ row) % 8 * 16 +
                                               col % 8 * 2);
}

template <class T> auto in_panels(const char *panels, bool transposed, int apart = 8192) {
    return [=](int own, int k) {
        return part_of<T>(bits_in_panels(panels, transposed ? k : own, transposed ? own : k, apart), 0);
    };
}

template <class Visit> void for_terms(int count, Visit visit) {
    int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
    for (int i = 0; i < count; i++)
        for (int k = 0; k < 64; k++) visit(i, row + i / 2 % 2 * 8, col + i % 2 + i / 4 * 8, k);
}

template <class Work> void add_int8_product(float *sums, const char *a, const char *b, Work meanwhile) {
    for_terms(64, [&](int i, int row, int col, int k) {
        add_whole(sums[i], dot_bytes(bits_in_panels(a, row, k), bits_in_panels(b, col, k)));
    });
    meanwhile();
}

template <int WIDTH, class A, class B> void add_step(float *sums, A a, B b, int first_k, bool adds) {
    int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, col = threadIdx.x % 4 * 2;
    float left[2][16];
    for (int i = 0; i < 32; i++) left[i / 16][i % 16] = a(row + i / 16 * 8, first_k + i % 16);
    if (!adds) std::fill_n(sums, WIDTH / 2, 0.0f);
    for (int i = 0; i < WIDTH / 4; i++)
        for (int k = 0; k < 16; k++) {
            float right = b(col + i % 2 + i / 2 * 8, first_k + k);
            for (int half = 0; half < 2; half++) sums[i / 2 * 4 + half * 2 + i % 2] += left[half][k] * right;
        }
}

template <class T, int WIDTH, bool A_TRANSPOSED, bool B_TRANSPOSED>
void multiply_panels(float *sums, const char *a, const char *b, int k, bool adds = true, int b_apart = 8192) {
    add_step<WIDTH>(sums, in_panels<T>(a, A_TRANSPOSED), in_panels<T>(b, B_TRANSPOSED, b_apart), k, adds);
    __syncwarp();
}

inline int swizzled(int offset, int row_bytes) { return offset ^ (offset >> 3 & (row_bytes - 16)); }

template <class T, int WIDTH, bool B_TRANSPOSED, int ROW_BYTES = 128>
void multiply_fragment(float *sums, const Fragment &a, const char *b, int k, bool adds = true) {
    const lane_words *quad = emulate_exchange(&a, sizeof a) + (threadIdx.x & 28);
    auto left = [&](int row, int at) {
        return part_of<T>(quad[at / 2 % 4][row / 8 % 2 + at / 8 % 2 * 2], at % 2 * 16);
    };
    auto in_short_rows = [&](int own, int at) {
        return part_of<T>(*reinterpret_cast<const uint16_t *>(b + swizzled(at * ROW_BYTES + own * 2, ROW_BYTES)), 0);
    };
    if (ROW_BYTES < 128) return add_step<WIDTH>(sums, left, in_short_rows, k, adds);
    add_step<WIDTH>(sums, left, in_panels<T>(b, B_TRANSPOSED), k, adds);
}

inline void expect_boxes(uint64_t *gate, int bytes) { emulate_arrival(gate, 1, bytes); }
inline void send_row(char *to, const char *from, int bytes) { memcpy(to, from, bytes); }
inline void wait_for_rows() {}
inline void prefetch_map(const void *) {}

inline void copy_box(char *to, const void *map, int4 first, uint64_t *gate) {
    const auto &from = *static_cast<const emulated_map *>(map);
    emulate_check((to - shared_memory) % (8 * from.swizzle) == 0, "a box is misaligned");
    auto has = [&](int axis, int place) { return place >= 0 && place < from.sizes[axis]; };
    int offset = 0;
    for (int w = first.w; w < first.w + from.box[3]; w++)
        for (int z = first.z; z < first.z + from.box[2]; z++)
            for (int y = first.y; y < first.y + from.box[1]; y++)
                for (int byte = 0, x = first.x * from.element; byte < from.box[0]; byte++, x++)
                    to[swizzled(offset++, from.swizzle)] =
                        has(0, x) && has(1, y) && has(2, z) && has(3, w)
                            ? from.data[x + y * from.strides[0] + z * from.strides[1] + w * from.strides[2]]
                            : 0;
    emulate_arrival(gate, 0, -offset);
}

inline void copy_box(char *to, const void *map, int row, int byte, uint64_t *gate) {
    copy_box(to, map, int4{byte, row, 0, 0}, gate);
}

inline void store_matrices(char *row, const Fragment &f) {
    const lane_words *lanes = emulate_exchange(&f, sizeof f);
    for (int i = 0; i < 4; i++)
        reinterpret_cast<uint32_t *>(row)[i] = lanes[threadIdx.x % 8 * 4 + i][threadIdx.x % 32 / 8];
}

inline void store_transposed_matrices(char *row, const Fragment &f) {
    const lane_words *lanes = emulate_exchange(&f, sizeof f);
    for (int i = 0; i < 8; i++)
        reinterpret_cast<uint16_t *>(row)[i] =
            lanes[i * 4 + threadIdx.x % 8 / 2][threadIdx.x % 32 / 8] >> threadIdx.x % 2 * 16;
}

template <class T> uint32_t pack_with_relu(float first, float second) {
    return same_bits<uint16_t>(T(first < 0 ? 0 : first)) | uint32_t(same_bits<uint16_t>(T(second < 0 ? 0 : second)))
                                                               << 16;
}

template <class T> uint32_t relu_passes(uint32_t results) {
    return (part_of<T>(results, 0) <= 0 ? 0 : 0xffff) | (part_of<T>(results, 16) <= 0 ? 0 : 0xffff0000);
}
