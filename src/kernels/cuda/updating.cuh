// Applying an optimizer and ending a run, for the kernel that does only that and for the weight gradients' epilogue.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/formulas/updates.h"

template <class E> struct Rule {
    wick_optimizer_kind kind;
    E coefficients[RULE_COEFFICIENTS];

    DEVICE void prepare(const run_args &run, int optimizer, uint64_t step) {
        kind = run.state->optimizers[optimizer].settings.kind;
        prepare_rule(run.state, optimizer, step, coefficients);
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
        UNROLLED for (int i = 0; i < N; i++)
            apply_rule(rule.kind, rule.coefficients, gradient[i], &weights[i], &first[i], &second[i]);
        int64_t offset = target.offset + index * sizeof(E);
        pack(spaces, target, index);
        store(spaces.weights + offset, weights);
        store(spaces.first + offset, first);
        store(spaces.second + offset, second);
    }
};

// A whole block adds up the losses in a fixed order. Thread 0 gets the result.
template <class E> DEVICE tally add_tallies(const finish_args &finish) {
    __shared__ double partial[2][BLOCK_THREADS / 32];
    tally batch = {};
    for (const tally_job *job = finish.tallies; job < finish.tallies + finish.count; job++) {
        double loss = 0, hits = 0;
#pragma unroll 4
        for (int row = threadIdx.x; row < job->rows; row += BLOCK_THREADS) {
            loss += reinterpret_cast<const E *>(job->losses)[row * ROW_ALIGNMENT];
            if (job->hits) hits += reinterpret_cast<const E *>(job->hits)[row * ROW_ALIGNMENT];
        }
        batch.loss += job->weight * loss;
        batch.hits += hits;
        batch.labels += job->labels;
    }
    double loss = sum_across_lanes(batch.loss, 5), hits = sum_across_lanes(batch.hits, 5);
    if (lane_index() == 0) {
        partial[0][warp_index()] = loss;
        partial[1][warp_index()] = hits;
    }
    __syncthreads();
    batch.loss = batch.hits = 0;
    UNROLLED for (int warp = 0; warp < BLOCK_THREADS / 32; warp++) {
        batch.loss += partial[0][warp];
        batch.hits += partial[1][warp];
    }
    return batch;
}

DEVICE void finish_run(const run_args &run, const finish_args &finish, uint64_t step, alarm_level level,
                       const tally &batch) {
    if (threadIdx.x == 0 && record_run(run.state, finish.summary, step, level, batch)) *run.doorbell = 1;
}
