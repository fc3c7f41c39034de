// The sums of a gradient job's columns where tensor cores cannot read them.
#pragma once

#include "kernels/cuda/places.cuh"

// A part of a job's rows.
struct RowShare {
    int first, count;
    DEVICE RowShare(const gradient_job &job, int part) {
        first = job.parts == 1 ? 0 : int(int64_t(job.rows) * part / job.parts);
        count = job.parts == 1 ? job.rows : int(int64_t(job.rows) * (part + 1) / job.parts) - first;
    }
};

template <class T> DEVICE void sum_columns(const run_args &run, const gradient_job &job, int index) {
    using E = Real<T>;
    int across = (job.b_cols + COLUMN_SUM_WIDTH - 1) / COLUMN_SUM_WIDTH, part = index / across,
        first_col = index % across * COLUMN_SUM_WIDTH;
    int shift = job.b_cols <= 8    ? 0
                : job.b_cols <= 16 ? 1
                : job.b_cols <= 32 ? 2
                                   : 3,
        group = threadIdx.x & ((1 << shift) - 1);
    int64_t row_bytes = int64_t(job.b.stride) * sizeof(E);
    RowShare rows(job, part);
    Vector<E, 8> sums = {};
    wait_for_previous(run);
    if (first_col + group * 8 < job.b_cols) {
#pragma unroll 4
        for (int row = threadIdx.x >> shift; row < rows.count; row += BLOCK_THREADS >> shift) {
            auto values = read_row<T, 8>(job.b.data + (rows.first + row) * row_bytes, false, first_col + group * 8);
            UNROLLED_FOR (int i = 0; i < 8; i++) sums[i] += values[i];
        }
    }
    for (int step = 16; step >> shift; step >>= 1)
        UNROLLED_FOR (int i = 0; i < 8; i++) sums[i] += __shfl_xor_sync(~0u, sums[i], step);
    E *partial = reinterpret_cast<E *>(shared_memory);
    if (lane_index() == group) store(partial + warp_index() * COLUMN_SUM_WIDTH + group * 8, sums);
    sync_first_threads<BLOCK_THREADS>();
    if (threadIdx.x >= min(COLUMN_SUM_WIDTH, job.b_cols - first_col)) return;
    E total = 0;
    for (int warp = 0; warp < BLOCK_THREADS / 32; warp++) total += partial[warp * COLUMN_SUM_WIDTH + threadIdx.x];
    reinterpret_cast<E *>(job.stored)[part * round_to(job.b_cols, ROW_ALIGNMENT) + first_col + threadIdx.x] = total;
    if (!isfinite(total)) raise_alarm(run, ALARM_NOT_FINITE);
}
