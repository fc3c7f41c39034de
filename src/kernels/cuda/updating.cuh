// Applying an optimizer and ending a run, for the kernel that does only that and for the weight gradients' epilogue.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/formulas/updates.h"

template <class E> struct Rule {
    wick_optimizer_kind kind;
    E coefficients[RULE_COEFFICIENTS];

    DEVICE void prepare(const run_args &run, const update_target &target, uint64_t step) {
        kind = rule_kind(run.state, target.optimizer, target.flags);
        prepare_rule(run.state, target.optimizer, target.flags, step, coefficients);
    }
};

// N neighbouring weights and their moments. Only an update writes these, so they can be loaded before the wait.
template <class T, int N> struct Weights {
    using E = Real<T>;
    Vector<E, N> weights, first, second;

    DEVICE void fetch(const update_spaces &spaces, const update_target &target, int64_t index) {
        int64_t offset = target.offset + index * sizeof(E);
        weights = load<E, N>(spaces.weights + offset);
        first = load<E, N>(spaces.first + offset);
        second = load<E, N>(spaces.second + offset);
    }

    DEVICE void pack(const update_spaces &spaces, const update_target &target, int64_t index) const {
        if (target.packed_offset >= 0)
            store(spaces.packed + target.packed_offset + index * sizeof(T), convert<T>(weights));
    }

    DEVICE void update(const update_spaces &spaces, const update_target &target, int64_t index, const Rule<E> &rule,
                       const Vector<E, N> &gradient) {
        auto apply_all = [&](wick_optimizer_kind kind) {
            UNROLLED_FOR (int i = 0; i < N; i++)
                apply_rule(kind, rule.coefficients, gradient[i], &weights[i], &first[i], &second[i]);
        };
        if (rule.kind == WICK_SGD)
            apply_all(WICK_SGD);
        else if (rule.kind == WICK_RMSPROP)
            apply_all(WICK_RMSPROP);
        else
            apply_all(WICK_ADAM);
        int64_t offset = target.offset + index * sizeof(E);
        pack(spaces, target, index);
        store(spaces.weights + offset, weights);
        store(spaces.first + offset, first);
        store(spaces.second + offset, second);
    }
};

// The work of the one block that ends a run. `judge` turns the alarm's level into the verdict on the run.
template <class E, class Judge> DEVICE void finish_run(const run_args &run, const finish_args &finish, Judge judge) {
    __shared__ double partial[2][BLOCK_THREADS / 32];
    run_clock clock = clock_of(run);
    tally before = run.state->tallies[finish.summary.tally], batch = {};
    wait_for_previous(run);
    uint64_t alarm = read_alarm(run);
#pragma unroll 1
    for (const tally_job *job = finish.tallies; job < finish.tallies + finish.count; job++) {
        E loss = 0, hits = 0;
        double counted = job->counted ? double(*reinterpret_cast<const E *>(job->counted)) : job->all_rows;
#pragma unroll 1
        for (int row = threadIdx.x; row < job->rows; row += BLOCK_THREADS) {
            E hit = job->hits ? reinterpret_cast<const E *>(job->hits)[row * ROW_ALIGNMENT] : 0;
            loss += reinterpret_cast<const E *>(job->losses)[row * ROW_ALIGNMENT] * E(job->weight);
            hits += hit;
        }
        batch.loss += loss * count_rows(&batch, job == finish.tallies, job->hits, job->all_rows, counted);
        batch.hits += hits;
    }
    for_lane_distances(5, [&](int apart) {
        batch.loss += __shfl_xor_sync(~0u, batch.loss, apart);
        batch.hits += __shfl_xor_sync(~0u, batch.hits, apart);
    });
    if (lane_index() == 0) {
        partial[0][warp_index()] = batch.loss;
        partial[1][warp_index()] = batch.hits;
    }
    __syncthreads();
    alarm_level level = judge(alarm_in(alarm, clock.run));
    if (threadIdx.x) return;
    UNROLLED_FOR (int warp = 1; warp < BLOCK_THREADS / 32; warp++) {
        batch.loss += partial[0][warp];
        batch.hits += partial[1][warp];
    }
    if (record_run(run.state, finish.summary, clock.step, level, batch, before)) *run.doorbell = 1;
    stamp(run, 5);
}
