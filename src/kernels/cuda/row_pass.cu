// One row op from memory to memory. A thread first starts all its loads, of 16 bytes each, and keeps them in registers.
#include "kernels/cuda/places.cuh"
#include "kernels/formulas/axes.h"
#include "kernels/formulas/losses.h"
#include "kernels/formulas/row_norm.h"

template <class T> constexpr int IN_PIECE = 16 / sizeof(T);
template <class T> using Piece = Vector<T, IN_PIECE<T>>;

template <class T> DEVICE char *address_in(const place &p, int row, int col) {
    return p.data + int64_t(row) * p.row_bytes + col * sizeof(T);
}

template <class T> DEVICE Piece<T> fetch(const place &p, int row, int col) {
    return load<T, IN_PIECE<T>>(address_in<T>(p, row, col));
}

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS, sizeof(T) == 8 ? 2 : 3)
    map_pass(const __grid_constant__ row_pass_args args) {
    begin_kernel(args.run);
    uint32_t in_row = args.cols / IN_PIECE<T>, first = blockIdx.x * BLOCK_THREADS * PASS_PIECES + threadIdx.x;
    auto for_pieces = [&](auto visit) {
        UNROLLED_FOR (int i = 0; i < PASS_PIECES; i++)
            if (uint32_t piece = first + i * BLOCK_THREADS, row = piece / in_row; row < uint32_t(args.rows))
                visit(i, int(row), int(piece - row * in_row) * IN_PIECE<T>);
    };
    Piece<T> a[PASS_PIECES] = {}, b[PASS_PIECES] = {};
    wait_for_previous(args.run);
    for_pieces([&](int i, int row, int col) {
        a[i] = fetch<T>(args.in, row, col);
        if (args.other.data) b[i] = fetch<T>(args.other, row, col);
    });
    for_pieces([&](int i, int row, int col) {
        store(address_in<T>(args.out, row, col),
              convert<T>(apply(args.variant, convert<Real<T>>(a[i]), convert<Real<T>>(b[i]), args.scalar)));
    });
    stamp(args.run, 3);
}

// A sum or maximum along rows. A thread takes one piece of the result.
template <class T, along_kind KIND>
__global__ void __launch_bounds__(BLOCK_THREADS, 4) fold_pass(const __grid_constant__ row_pass_args args) {
    constexpr int N = IN_PIECE<T>, AT_ONCE = 2 * PASS_PIECES;
    begin_kernel(args.run);
    uint32_t in_row = args.cols / N, piece = blockIdx.x * BLOCK_THREADS + threadIdx.x, row = piece / in_row;
    int col = (piece - row * in_row) * N, first_row = source_row_along(KIND, args.axis, row), places = args.axis.from;
    wait_for_previous(args.run);
    if (row >= uint32_t(args.rows)) return;
    Reals<T, N> total;
    UNROLLED_FOR (int i = 0; i < N; i++) total[i] = KIND == ALONG_MAX ? -INFINITY : 0;
#pragma unroll 1
    for (int first = 0; first < places; first += AT_ONCE) {
        Piece<T> pieces[AT_ONCE];
        UNROLLED_FOR (int at = 0; at < AT_ONCE; at++)
            pieces[at] = fetch<T>(args.in, first_row + min(first + at, places - 1) * args.axis.inner, col);
        UNROLLED_FOR (int at = 0; at < AT_ONCE; at++) {
            Reals<T, N> x = convert<Real<T>>(pieces[at]);
            UNROLLED_FOR (int i = 0; i < N; i++)
                total[i] = first + at < places ? combine_along(KIND, total[i], x[i]) : total[i];
        }
    }
    write<T>(args.run, args.out, row, col, args.cols, total);
    stamp(args.run, 3);
}

// A thread has the same piece of several heads, which are counted over all rows.
template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS, 4) head_dots_pass(const __grid_constant__ row_pass_args args) {
    begin_kernel(args.run);
    int size = args.variant, within = (threadIdx.x & ((1 << args.shift) - 1)) * IN_PIECE<T>;
    uint32_t heads = args.cols, apart = BLOCK_THREADS >> args.shift;
    uint32_t first = blockIdx.x * PASS_PIECES * apart + (threadIdx.x >> args.shift);
    int rows[PASS_PIECES], cols[PASS_PIECES];
    UNROLLED_FOR (int i = 0; i < PASS_PIECES; i++)
        rows[i] = quotient(first + i * apart, heads), cols[i] = first + i * apart - rows[i] * heads;
    Piece<T> a[PASS_PIECES] = {}, b[PASS_PIECES] = {};
    wait_for_previous(args.run);
    UNROLLED_FOR (int i = 0; i < PASS_PIECES; i++)
        if (rows[i] < args.rows && within < size) {
            a[i] = fetch<T>(args.in, rows[i], cols[i] * size + within);
            b[i] = fetch<T>(args.other, rows[i], cols[i] * size + within);
        }
    UNROLLED_FOR (int i = 0; i < PASS_PIECES; i++) {
        Reals<T, IN_PIECE<T>> left = convert<Real<T>>(a[i]), right = convert<Real<T>>(b[i]);
        Real<T> sum = 0;
        UNROLLED_FOR (int at = 0; at < IN_PIECE<T>; at++) sum += left[at] * right[at];
        sum = sum_across_lanes(sum, args.shift);
        if (rows[i] < args.rows && !within)
            *reinterpret_cast<Real<T> *>(address_in<Real<T>>(args.out, rows[i], cols[i])) = sum;
    }
    stamp(args.run, 3);
}

// A row that some of a block's threads hold. Those beyond the last row repeat it, for the sake of the reductions.
template <class T> struct HeldRow {
    using E = Real<T>;
    static constexpr int N = IN_PIECE<T>;
    const row_pass_args &args;
    int lane = threadIdx.x & ((1 << args.shift) - 1),
        wanted = blockIdx.x * (BLOCK_THREADS >> args.shift) + (threadIdx.x >> args.shift),
        row = min(wanted, args.rows - 1);
    Reals<T, N> values[PASS_PIECES] = {};

    template <class Visit> DEVICE void for_pieces(Visit visit) {
        UNROLLED_FOR (int i = 0; i < PASS_PIECES; i++)
            if (int col = ((i << args.shift) + lane) * N; col < args.cols) visit(values[i], col);
    }

    template <class Visit> DEVICE void for_values(Visit visit) {
        for_pieces([&](auto &piece, int) {
            UNROLLED_FOR (int i = 0; i < N; i++) visit(piece[i]);
        });
    }

    DEVICE void load_all() {
        Piece<T> pieces[PASS_PIECES];
        UNROLLED_FOR (int i = 0; i < PASS_PIECES; i++)
            pieces[i] = fetch<T>(args.in, row, min(((i << args.shift) + lane) * N, args.cols - N));
        UNROLLED_FOR (int i = 0; i < PASS_PIECES; i++) values[i] = convert<E>(pieces[i]);
    }

    // Each of a kernel's reductions has its own `turn`, so that one barrier is enough.
    template <class Combine> DEVICE E across_row(E own, int turn, Combine combine) const {
        __shared__ E partial[2][BLOCK_THREADS / 32];
        UNROLLED_FOR (int step = 0; step < 5; step++)
            if (step < args.shift) own = combine(own, __shfl_xor_sync(~0u, own, 1 << step));
        if (args.shift <= 5) return own;
        if (lane_index() == 0) partial[turn][warp_index()] = own;
        __syncthreads();
        const E *warps = partial[turn] + (threadIdx.x - lane) / 32;
        own = warps[0];
        for (int warp = 1; warp < 1 << (args.shift - 5); warp++) own = combine(own, warps[warp]);
        return own;
    }

    DEVICE E sum_across_row(E own, int turn) const {
        return across_row(own, turn, [](E a, E b) { return a + b; });
    }

    DEVICE void reduce() {
        auto combine = [&](E a, E b) { return combine_along(along_kind(args.variant), a, b); };
        Reals<T, 8> result = {{args.variant == ALONG_MAX ? E(-INFINITY) : E(0)}};
        for_values([&](E x) { result[0] = combine(result[0], x); });
        result[0] = across_row(result[0], 0, combine);
        if (row == wanted && !lane) write<T>(args.run, args.out, row, 0, 1, result);
    }

    DEVICE void softmax() {
        E peak = -INFINITY, total = 0;
        for_values([&](E x) { peak = fmax(peak, x); });
        peak = across_row(peak, 0, [](E a, E b) { return fmax(a, b); });
        for_values([&](E &x) { total += x = softmax_term(x, peak); });
        E share = 1 / sum_across_row(total, 1);
        for_values([&](E &x) { x *= share; });
    }

    DEVICE void normalize() {
        E pivot = args.variant ? E(*reinterpret_cast<const T *>(address_in<T>(args.in, row, 0))) : 0, sum = 0,
          squares = 0, mean, inverse;
        for_values([&](E x) { sum += x - pivot, squares += (x - pivot) * (x - pivot); });
        row_statistics(args.variant, E(args.cols), pivot, sum_across_row(sum, 0), sum_across_row(squares, 1),
                       scalar_of<E>(args.scalar, 0), &mean, &inverse);
        for_pieces([&](auto &x, int col) {
            UNROLLED_FOR (int i = 0; i < N; i++) x[i] = standardized(x[i], mean, inverse);
            if (args.weight.data) x = apply_each<FN_MULTIPLY>(x, read<T, N>(args.weight, 0, col), E(0), E(0));
            if (args.bias.data) x = apply_each<FN_ADD>(x, read<T, N>(args.bias, 0, col), E(0), E(0));
        });
        if (args.statistics.data && row == wanted && !lane)
            write<T>(args.run, args.statistics, row, 0, 2, Reals<T, 8>{{mean, inverse}});
    }
};

template <class T, op_kind KIND>
__global__ void __launch_bounds__(BLOCK_THREADS, 4) row_pass(const __grid_constant__ row_pass_args args) {
    begin_kernel(args.run);
    HeldRow<T> held{args};
    wait_for_previous(args.run);
    held.load_all();
    if (KIND == OP_ALONG_COLUMNS) return held.reduce();
    if (KIND == OP_SOFTMAX) held.softmax();
    if (KIND == OP_ROW_NORM) held.normalize();
    if (held.row == held.wanted)
        held.for_pieces([&](const auto &x, int col) { store(address_in<T>(args.out, held.row, col), convert<T>(x)); });
    stamp(args.run, 3);
}

kernel_choice CHOOSER(row_pass)(op_kind kind, int variant) {
    switch (kind) {
    case OP_MAP: return choose(map_pass<Narrow>);
    case OP_HEAD_DOTS: return choose(head_dots_pass<Narrow>);
    case OP_ALONG_ROWS:
        return choose(variant == ALONG_MAX ? fold_pass<Narrow, ALONG_MAX> : fold_pass<Narrow, ALONG_SUM>);
    case OP_ALONG_COLUMNS: return choose(row_pass<Narrow, OP_ALONG_COLUMNS>);
    case OP_SOFTMAX: return choose(row_pass<Narrow, OP_SOFTMAX>);
    default: return choose(row_pass<Narrow, OP_ROW_NORM>);
    }
}
