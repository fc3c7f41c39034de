#include "model/trial.h"

#include "model/needs.h"
#include "model/random_batch.h"

#include <math.h>

/* More than the host takes to queue a launch with its event. */
#define QUEUEING_SECONDS 20e-6

static wick_status bind_new_memory(trial *t, int slot, const wick_shape *sample, bool is_output) {
    device *d = t->model->device;
    int64_t size = shape_size(sample), bytes = size * (int64_t)sizeof(float), batch = t->call.request.batch;
    if (bytes > INT64_MAX / 2 / batch) return FAIL(WICK_OUT_OF_MEMORY, "the batch is too large for any memory");
    binding *b = &t->call.bindings[slot];
    *b = (binding){NULL, batch, size, bytes, WICK_FLOAT32, d->ordinal < 0, is_output};
    return d->calls->allocate(d, batch * bytes, &b->data);
}

static wick_status bind_all(trial *t, wick_data *batch) {
    const request *r = &t->call.request;
    device *d = t->model->device;
    uint64_t random = 1;
    TRY(draw_batch(t->model, r, WICK_FLOAT32, &random, batch));
    for (int i = 0; i < batch->arrays.count; i++) {
        wick_shape sample = input_shape(t->model, r, i);
        binding drawn = buffer_binding(&batch->arrays.items[i], true);
        TRY(bind_new_memory(t, i, &sample, false));
        TRY(d->calls->upload(d, t->call.bindings[i].data, &drawn));
    }
    for (int i = 0; i < r->output_count; i++)
        TRY(bind_new_memory(t, batch->arrays.count + i, &t->plan->output_shapes[i], true));
    return WICK_OK;
}

wick_status trial_open(trial *t, wick_model *original, wick_precision precision, int64_t batch, bool predicts) {
    *t = (trial){0};
    wick_model_options options = original->options;
    options.device = original->device->label;
    options.precision = precision;
    options.max_batch = 0;
    TRY(model_create(&t->model, original->graph, &options));
    TRY(wick_copy_weights(t->model, original));
    /* Thousands of steps on one batch would take the weights anywhere. */
    wick_optimizer settings = original->optimizers[0].settings;
    settings.lr = settings.final_lr = 0;
    TRY(wick_set_optimizer(t->model, NULL, settings));
    call_begin(t->model, &t->call, predicts ? RUN_PREDICT : RUN_STEP);
    t->call.request =
        predicts ? usual_prediction(t->model, batch) : usual_request(t->model, batch, typical_length(t->model));
    TRY(model_plan(t->model, &t->call.request, &t->plan));
    TRY(spaces_reserve_for(t->model, &t->plan->plan, 0));
    wick_data *drawn = data_new();
    wick_status status = drawn ? bind_all(t, drawn) : NO_MEMORY();
    wick_data_free(drawn);
    return status;
}

void trial_close(trial *t) {
    device *d = t->model ? t->model->device : NULL;
    for (int i = 0; d && i < MAX_BINDINGS; i++) d->calls->release(d, t->call.bindings[i].data);
    wick_model_free(t->model);
}

static wick_status run_steps(trial *t, int64_t steps) { return model_run(t->model, t->plan, &t->call, steps); }

static wick_status time_steps(trial *t, int64_t steps, double *elapsed) {
    double start = host_seconds();
    TRY(run_steps(t, steps));
    wick_status status = wick_sync(t->model);
    *elapsed = host_seconds() - start;
    return status ? FAIL_WITHIN(status, "on random inputs") : WICK_OK;
}

/* The shorter rounds load the kernels and build the graphs. */
wick_status trial_time_step(trial *t, double seconds, double *step_seconds) {
    double elapsed;
    TRY(time_steps(t, 1, &elapsed));
    for (int64_t steps = 1;; steps *= 2) {
        TRY(time_steps(t, steps, &elapsed));
        if (elapsed < seconds / 4) continue;
        *step_seconds = elapsed / (double)steps;
        TRY(time_steps(t, steps, &elapsed));
        *step_seconds = fmin(*step_seconds, elapsed / (double)steps);
        return WICK_OK;
    }
}

wick_status trial_time_launches(trial *t, double seconds, double step_seconds, double *launch_seconds) {
    device *d = t->model->device;
    int count = t->plan->plan.launches.count, rounds = 0;
    /* A GPU first gets steps enough to keep it busy until all is queued, so that no time is spent waiting for the host.
     */
    int64_t lead = d->ordinal < 0 ? 0 : (int64_t)ceil((count + 10) * QUEUEING_SECONDS / step_seconds);
    for (double start = host_seconds(); rounds < 2 || host_seconds() - start < seconds; rounds++) {
        if (lead) TRY(run_steps(t, lead));
        d->launch_seconds = launch_seconds;
        wick_status status = run_steps(t, 1);
        d->launch_seconds = NULL;
        TRY(status);
    }
    for (int i = 0; i < count; i++) launch_seconds[i] /= rounds;
    return WICK_OK;
}
