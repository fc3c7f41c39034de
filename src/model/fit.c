/* Training on a data set. Between two reports the device runs step after step with no word from the host. */
#include "core/options.h"
#include "model/model.h"

#include <inttypes.h>
#include <string.h>

/* How far training may run ahead of a fault's report. */
enum { STEPS_BETWEEN_CHECKS = 4096 };

typedef struct {
    wick_model *model;
    wick_fit_options options;
    call call;
    int64_t samples, batch, last_step;
} fit_run;

static int64_t current_step(const wick_model *model) { return (int64_t)model->clock.step; }

static wick_status find_last_step(fit_run *run) {
    const wick_model *model = run->model;
    int64_t epochs = run->options.epochs, steps = run->options.steps;
    if (epochs < 0 || epochs > INT32_MAX || steps < 0 || steps > (int64_t)1 << 53 || run->options.report_every < 0)
        return REFUSE("epochs, steps or report_every is negative or too large");
    if (!epochs && !steps) {
        steps = model->graph->recipe.steps;
        epochs = model->graph->recipe.epochs || steps ? model->graph->recipe.epochs : 1;
    }
    run->last_step = !steps ? INT64_MAX : run->options.resume ? steps : current_step(model) + steps;
    if (!epochs) return WICK_OK;
    int64_t left = run->options.resume ? epochs - model->epoch : epochs;
    int64_t position = model->position < run->samples ? model->position : 0;
    int64_t needed = divide_up(run->samples - position, run->batch) + (left - 1) * divide_up(run->samples, run->batch);
    run->last_step = smaller(run->last_step, current_step(model) + (left > 0 ? needed : 0));
    return WICK_OK;
}

static int64_t steps_until_multiple(int64_t step, int64_t period) {
    return period ? period - step % period : INT64_MAX;
}

/* Queues as many steps of one batch size as need no attention in between. */
static wick_status run_stretch(fit_run *run) {
    wick_model *model = run->model;
    if (model->position >= run->samples) model->position = 0; /* it was in a larger data set */
    int64_t left = run->samples - model->position, batch = smaller(run->batch, left), step = current_step(model);
    bool spans_epochs = !run->options.on_progress && run->samples % run->batch == 0 && left % run->batch == 0;
    int64_t steps = smaller(spans_epochs ? INT64_MAX : left / batch, run->last_step - step);
    steps = smaller(steps, smaller(steps_until_multiple(step, STEPS_BETWEEN_CHECKS),
                                   steps_until_multiple(step, run->options.report_every)));
    if (memchr(model->has_gradient, true, (size_t)parameter_count(model)))
        steps = 1; /* only the first step adds to those */

    compiled *plan_for_call;
    run->call.request.batch = batch;
    run->call.order =
        (sample_order){(uint32_t)run->samples, (uint32_t)batch, !run->options.no_shuffle && run->batch < run->samples};
    model->clock.epoch = (uint64_t)model->epoch;
    model->clock.position = (uint64_t)model->position;
    TRY(model_plan(model, &run->call.request, &plan_for_call));
    TRY(model_run(model, plan_for_call, &run->call, steps));
    model->position += steps * batch;
    model->epoch += model->position / run->samples;
    model->position %= run->samples;
    return WICK_OK;
}

static wick_status train(fit_run *run) {
    wick_model *model = run->model;
    const wick_fit_options *options = &run->options;
    TRY(model_clear_tally(model, TALLY_TRAINING));
    while (current_step(model) < run->last_step) {
        TRY(run_stretch(run));
        int64_t step = current_step(model);
        bool is_due =
            !model->position || step == run->last_step || (options->report_every && step % options->report_every == 0);
        if (step % STEPS_BETWEEN_CHECKS == 0 || (options->on_progress && is_due)) TRY(wick_sync(model));
        if (!options->on_progress || !is_due) continue;
        wick_metrics metrics;
        TRY(model_read_tally(model, TALLY_TRAINING, &metrics));
        TRY(model_clear_tally(model, TALLY_TRAINING));
        if (options->on_progress(&(wick_progress){step, model->epoch, run->last_step, !model->position, &metrics},
                                 options->user))
            break;
    }
    return wick_sync(model);
}

static wick_status bind_data(fit_run *run, const wick_data *data) {
    int count;
    const wick_buffer *arrays = wick_data_arrays(data, &count);
    call_begin(run->model, &run->call, RUN_STEP);
    TRY(bind_inputs(run->model, &run->call, arrays, count));
    run->samples = arrays[0].shape.dims[0];
    return WICK_OK;
}

static bool has_host_array(const wick_data *data) {
    int count;
    const wick_buffer *arrays = wick_data_arrays(data, &count);
    while (count && arrays[count - 1].memory != WICK_HOST) count--;
    return count > 0;
}

wick_status wick_fit_sized(wick_model *model, const wick_data *data, const wick_fit_options *options, size_t size) {
    REQUIRE(model);
    REQUIRE(data);
    fit_run run = {.model = model};
    TRY(IMPORT(run.options, options, size));
    if (run.options.batch < 0) return REFUSE("the batch is %" PRId64, run.options.batch);
    TRY(bind_data(&run, data));
    run.batch = smaller(run.options.batch ? run.options.batch : default_batch(model), run.samples);
    TRY(check_batch_limit(model, run.batch));
    TRY(find_last_step(&run));
    wick_data *resident = NULL;
    if (model->device->ordinal >= 0 && has_host_array(data)) TRY(wick_data_upload(&resident, data, model));
    wick_status status = resident ? bind_data(&run, resident) : WICK_OK;
    if (!status) status = train(&run);
    wick_data_free(resident);
    return status;
}
