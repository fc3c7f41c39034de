// Reading and writing callers' buffers, whatever their type and alignment.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/formulas/convert.h"
#include "kernels/formulas/random.h"

template <class E> __device__ __noinline__ E read_element(const char *row, int type, int col) {
    switch (type) {
    case WICK_FLOAT32: return E(reinterpret_cast<const float *>(row)[col]);
    case WICK_FLOAT64: return E(reinterpret_cast<const double *>(row)[col]);
    case WICK_FLOAT16: return E(__half2float(reinterpret_cast<const __half *>(row)[col]));
    case WICK_BFLOAT16: return E(__bfloat162float(reinterpret_cast<const bf16 *>(row)[col]));
#define READ_INTEGER(name, Integer, least, most) \
    case name: return E(reinterpret_cast<const Integer *>(row)[col]);
        INTEGER_TYPES(READ_INTEGER)
#undef READ_INTEGER
    }
    return 0;
}

static __device__ __noinline__ void write_element(char *row, int type, int col, double value) {
    switch (type) {
    case WICK_FLOAT32: reinterpret_cast<float *>(row)[col] = float(value); break;
    case WICK_FLOAT64: reinterpret_cast<double *>(row)[col] = value; break;
    case WICK_FLOAT16: reinterpret_cast<__half *>(row)[col] = __float2half(float(value)); break;
    case WICK_BFLOAT16: reinterpret_cast<bf16 *>(row)[col] = __float2bfloat16(float(value)); break;
#define WRITE_INTEGER(name, Integer, least, most) \
    case name: reinterpret_cast<Integer *>(row)[col] = TO_INTEGER(Integer, least, most, value); break;
        INTEGER_TYPES(WRITE_INTEGER)
#undef WRITE_INTEGER
    }
}

template <class E, class From> DEVICE Vector<E, 8> read_typed(const char *row, int col, int count, bool is_aligned) {
    const From *from = reinterpret_cast<const From *>(row) + col;
    if (is_aligned && count >= 8) return convert<E>(load<From, 8>(from));
    Vector<E, 8> values = {};
    UNROLLED_FOR (int i = 0; i < 8; i++)
        if (i < count) values[i] = E(from[i]);
    return values;
}

// The usual types have their loads in flight together.
template <class E> DEVICE Vector<E, 8> read_group(const buffer_args &buffer, const char *row, int col, int count) {
    if (buffer.type == WICK_FLOAT32) return read_typed<E, float>(row, col, count, buffer.is_aligned);
    if (buffer.type == WICK_UINT8) return read_typed<E, uint8_t>(row, col, count, buffer.is_aligned);
    if (buffer.type == WICK_BFLOAT16) return convert<E>(read_typed<float, bf16>(row, col, count, buffer.is_aligned));
    Vector<E, 8> values = {};
    UNROLLED_FOR (int i = 0; i < 8; i++)
        if (i < count) values[i] = read_element<E>(row, buffer.type, col + i);
    return values;
}

template <class E, int N>
DEVICE void write_group(const buffer_args &buffer, char *row, int col, int count, const Vector<E, N> &values) {
    float *floats = reinterpret_cast<float *>(row) + col;
    if (buffer.type != WICK_FLOAT32) {
        UNROLLED_FOR (int i = 0; i < N; i++)
            if (i < count) write_element(row, buffer.type, col + i, values[i]);
    } else if (buffer.is_aligned && count % 4 == 0) {
        UNROLLED_FOR (int i = 0; i < N; i += 4)
            if (i < count) store(floats + i, convert<float>(load<E, 4>(&values[i])));
    } else {
        UNROLLED_FOR (int i = 0; i < N; i++)
            if (i < count) floats[i] = float(values[i]);
    }
}

// `index` is the row's among all of the value's.
DEVICE char *buffer_row(const buffer_args &buffer, uint32_t sample, int index, int cols) {
    int within = buffer.rows_per_sample == 1 ? 0 : index % buffer.rows_per_sample;
    return buffer.data + sample * buffer.stride + int64_t(within) * cols * buffer.element_bytes;
}

DEVICE uint32_t sample_of_row(sample_order order, const run_clock &clock, uint32_t row, int rows_per_sample) {
    return sample_place(order, &clock, rows_per_sample == 1 ? row : row / rows_per_sample);
}
