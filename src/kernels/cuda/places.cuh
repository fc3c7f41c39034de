// Reading and writing values wherever they are, and the element-wise functions on vectors.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/formulas/elementwise.h"

// 2^31 products of two values below this cannot overflow.
constexpr float WATCH_LIMIT = 0x1p48f;

template <class T, int N> using Reals = Vector<Real<T>, N>;

template <class T, int N> DEVICE Reals<T, N> read_row(const char *row, bool is_narrow, int col) {
    if (sizeof(T) == 2 && is_narrow) return convert<Real<T>>(load<T, N>(row + col * sizeof(T)));
    return load<Real<T>, N>(row + col * sizeof(Real<T>));
}

template <class T, int N> DEVICE void write_row(char *row, bool is_narrow, int col, const Reals<T, N> &values) {
    if (sizeof(T) == 2 && is_narrow)
        store(row + col * sizeof(T), convert<T>(values));
    else
        store(row + col * sizeof(Real<T>), values);
}

DEVICE char *slot_row(const place &p, int row) { return shared_memory + p.slot + row * p.slot_row_bytes; }

DEVICE char *memory_row(const place &p, int row) {
    __builtin_assume(__isGlobal(p.memory));
    return p.memory + int64_t(row) * p.memory_row_bytes;
}

template <class T, int N> DEVICE Reals<T, N> read(const place &p, int row, int col) {
    if (p.slot < 0) return read_row<T, N>(memory_row(p, row), p.is_narrow, col);
    return read_row<T, N>(slot_row(p, p.whole_rows ? 0 : row), p.is_narrow, col);
}

template <class T, int N>
DEVICE void write_memory(const run_args &run, const place &p, int row, int col, const Reals<T, N> &values) {
    write_row<T, N>(memory_row(p, row), p.is_narrow, col, values);
    if (p.is_watched && !all_below(values, Real<T>(WATCH_LIMIT))) raise_alarm(run, ALARM_LARGE);
}

// Writes to the slot and to memory, with zeros beyond the row's `cols`. A slot is padded to 16 columns, memory to 8.
template <class T, int N>
DEVICE void write(const run_args &run, const place &p, int row, int col, int cols, Reals<T, N> values,
                  bool row_exists = true) {
    clear_from(values, cols - col);
    if (p.slot >= 0) write_row<T, N>(slot_row(p, row), p.is_narrow, col, values);
    if (p.memory && p.move != MOVE_SPILL && row_exists && col < round_to(cols, ROW_ALIGNMENT))
        write_memory<T, N>(run, p, row, col, values);
}

DEVICE int32_t read_integer(const place &p, int row) {
    return *reinterpret_cast<const int32_t *>(p.slot < 0 ? memory_row(p, row) : slot_row(p, row));
}

DEVICE void write_integer(const place &p, int row, int32_t value) {
    if (p.slot >= 0) *reinterpret_cast<int32_t *>(slot_row(p, row)) = value;
    if (p.memory && p.move != MOVE_SPILL) *reinterpret_cast<int32_t *>(memory_row(p, row)) = value;
}

template <class E> DEVICE E scalar_of(const scalar_pair &pair, int i) {
    return sizeof(E) == 8 ? E(pair.f64[i]) : E(pair.f32[i]);
}

template <function F, class E>
DEVICE Vector<E, 8> apply_each(Vector<E, 8> a, const Vector<E, 8> &b, E scalar0, E scalar1) {
    UNROLLED for (int i = 0; i < 8; i++) a[i] = apply_function(F, a[i], b[i], scalar0, scalar1);
    return a;
}

// One copy of the long formulas serves every call.
template <class E>
__device__ __noinline__ Vector<E, 8> apply_any(int f, Vector<E, 8> a, Vector<E, 8> b, E scalar0, E scalar1) {
    switch (f) {
#define FUNCTION_CASE(F) \
    case F: return apply_each<F>(a, b, scalar0, scalar1);
        ALL_FUNCTION_CASES
#undef FUNCTION_CASE
    }
    return a;
}

// The shortest formulas cost less than a call.
template <class E>
DEVICE Vector<E, 8> apply(int f, const Vector<E, 8> &a, const Vector<E, 8> &b, const scalar_pair &scalar) {
    if (f == FN_COPY) return a;
    if (f == FN_RELU) return apply_each<FN_RELU>(a, b, E(0), E(0));
    if (f == FN_RELU_SLOPE) return apply_each<FN_RELU_SLOPE>(a, b, E(0), E(0));
    return apply_any(f, a, b, scalar_of<E>(scalar, 0), scalar_of<E>(scalar, 1));
}
