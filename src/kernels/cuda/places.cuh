// Reading and writing values wherever they are, and the element-wise functions on vectors.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/formulas/elementwise.h"

// 2^31 products of two values below this cannot overflow.
constexpr int WATCH_EXPONENT = 48;
constexpr float WATCH_LIMIT = float(uint64_t(1) << WATCH_EXPONENT);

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

template <class T, int N> DEVICE Reals<T, N> read(const place &p, int row, int col) {
    return read_row<T, N>(p.data + int64_t(row) * p.row_bytes, p.is_narrow, col);
}

// Reads every `step`th row with all loads in flight together. Those from `end` on repeat the last.
template <class T, int N, int COUNT>
DEVICE void read_rows(const place &p, int first, int step, int end, int col, Reals<T, N> (&values)[COUNT]) {
    auto read_all = [&](bool is_narrow) {
        UNROLLED_FOR (int i = 0; i < COUNT; i++)
            values[i] = read_row<T, N>(p.data + int64_t(min(first + i * step, end - 1)) * p.row_bytes, is_narrow, col);
    };
    if (p.is_narrow)
        read_all(true);
    else
        read_all(false);
}

// Writes, with zeros beyond the row's `cols`.
template <class T, int N>
DEVICE void write(const run_args &run, const place &p, int row, int col, int cols, Reals<T, N> values) {
    if (col + N > cols) clear_from(values, cols - col);
    write_row<T, N>(p.data + int64_t(row) * p.row_bytes, p.is_narrow, col, values);
    if (p.is_watched && !all_below(values, Real<T>(WATCH_LIMIT))) raise_alarm(run, ALARM_LARGE);
}

template <class E> DEVICE E scalar_of(const scalar_pair &pair, int i) {
    return sizeof(E) == 8 ? E(pair.f64[i]) : E(pair.f32[i]);
}

template <function F, class E, int N>
DEVICE Vector<E, N> apply_each(Vector<E, N> a, const Vector<E, N> &b, E scalar0, E scalar1) {
    UNROLLED_FOR (int i = 0; i < N; i++) a[i] = apply_function(F, a[i], b[i], scalar0, scalar1);
    return a;
}

// One copy of the long formulas serves every call.
template <class E, int N>
__device__ __noinline__ Vector<E, N> apply_any(int f, Vector<E, N> a, Vector<E, N> b, E scalar0, E scalar1) {
    switch (f) {
#define FUNCTION_CASE(F) \
    case F: return apply_each<F>(a, b, scalar0, scalar1);
        ALL_FUNCTION_CASES
#undef FUNCTION_CASE
    }
    return a;
}

// The shortest formulas cost less than a call.
template <class E, int N>
DEVICE Vector<E, N> apply(int f, const Vector<E, N> &a, const Vector<E, N> &b, const scalar_pair &scalar) {
    if (f == FN_COPY) return a;
    if (f == FN_ADD) return apply_each<FN_ADD>(a, b, E(0), E(0));
    if (f == FN_RELU) return apply_each<FN_RELU>(a, b, E(0), E(0));
    if (f == FN_RELU_SLOPE) return apply_each<FN_RELU_SLOPE>(a, b, E(0), E(0));
    return apply_any(f, a, b, scalar_of<E>(scalar, 0), scalar_of<E>(scalar, 1));
}
