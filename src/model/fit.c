/* Training on a data set. Between two reports the device runs step after step with no word from the host. */
#include "core/options.h"
#include "model/data.h"
#include "model/feed.h"
#include "model/kept_weights.h"
#include "model/team.h"

#include <inttypes.h>
#include <math.h>

/* How far training may run ahead of a fault's report. */
enum { STEPS_BETWEEN_CHECKS = 4096 };

typedef struct {
    int64_t step; /* -1: none yet */
    double loss;
    int64_t age;          /* validations since */
    kept_weights weights; /* holds nothing without patience */
} best_so_far;

typedef struct {
    wick_model *model;
    wick_fit_options options;
    feeds feeds;
    int64_t samples, last_step;
    int64_t batch, piece;            /* of a step, and the most that goes through the model at once */
    bool calls_back, can_be_stopped; /* on any rank */
    int64_t check_every, reported_step, validated_step;
    double checked_at;
    best_so_far best;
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

static bool is_multiple(int64_t step, int64_t period) { return period && step % period == 0; }

/* Runs `count` samples of each step's batch, from `first` on; a rank runs its part of them. */
static wick_status run_piece(fit_run *run, int64_t first, int64_t count, bool is_last, int64_t steps) {
    call *c = &run->feeds.call;
    compiled *plan_for_call;
    c->request.batch = count;
    c->request.without_update = !is_last;
    team_split_batch(run->model, &c->request);
    c->skipped = first + c->request.first_sample;
    TRY(check_batch_limit(run->model, c->request.batch));
    TRY(model_plan(run->model, &c->request, &plan_for_call));
    return model_run(run->model, plan_for_call, c, steps);
}

static wick_status run_steps(fit_run *run, int64_t batch, int64_t steps) {
    int64_t pieces = divide_up(batch, run->piece);
    if (pieces == 1) return run_piece(run, 0, batch, true, steps);
    wick_status status = WICK_OK;
    for (int64_t i = 0, first = 0, end; !status && i < pieces; i++, first = end) {
        end = batch * (i + 1) / pieces;
        status = run_piece(run, first, end - first, i == pieces - 1, 1);
        if (status && i) model_clear_gradients(run->model, UINT32_MAX); /* the position has not moved past them */
    }
    return status;
}

/* Queues as many steps of one batch size as need no attention in between. */
static wick_status run_stretch(fit_run *run) {
    wick_model *model = run->model;
    const wick_fit_options *options = &run->options;
    if (model->position >= run->samples) model->position = 0; /* it was in a larger data set */
    int64_t left = run->samples - model->position, batch = smaller(run->batch, left), step = current_step(model);
    bool spans_epochs = !run->calls_back && !options->validation && !run->feeds.training.is_streamed &&
                        run->samples % run->batch == 0 && left % run->batch == 0;
    int64_t steps = smaller(spans_epochs ? INT64_MAX : left / batch, run->last_step - step);
    const int64_t periods[] = {run->check_every, options->report_every, options->validate_every};
    for (int i = 0; i < COUNT_OF(periods); i++) steps = smaller(steps, steps_until_multiple(step, periods[i]));
    if (has_any_gradient(model)) steps = 1; /* only the first step adds to those */
    if (batch > run->piece) steps = 1;
    if (graph_find_means(model->graph, model->device->ordinal >= 0, BY_CALLBACKS))
        steps = 1; /* the steps before one that fails have to be counted */

    bool ends;
    TRY(feed_steps(&run->feeds, batch, !options->no_shuffle && run->batch < run->samples, &steps, &ends));
    if (ends) run->last_step = step + steps;
    if (!steps) return WICK_OK;
    TRY(run_steps(run, batch, steps));
    model->position += steps * batch;
    model->epoch += model->position / run->samples;
    model->position %= run->samples;
    return WICK_OK;
}

/* In a team, what holds on one rank holds on all. */
static wick_status agree_on_any(fit_run *run, bool *holds) {
    uint64_t any = *holds;
    TRY(team_agree(run->model, run->model->clock.step, "how far wick_fit has come", &any));
    *holds = any;
    return WICK_OK;
}

static wick_status stop_if_any(fit_run *run, bool stops) {
    TRY(agree_on_any(run, &stops));
    if (stops) run->last_step = current_step(run->model);
    return WICK_OK;
}

/* Queued steps cannot be taken back, so with a flag to watch, checks start close together and spread out while they
 * come sooner than a person would notice. */
static wick_status check_in(fit_run *run) {
    if (is_multiple(current_step(run->model), run->check_every)) {
        TRY(wick_sync(run->model));
        double now = host_seconds();
        bool is_slow = now - run->checked_at >= 0.05;
        TRY(agree_on_any(run, &is_slow));
        if (run->check_every < STEPS_BETWEEN_CHECKS && !is_slow) run->check_every *= 2;
        run->checked_at = now;
    }
    return run->can_be_stopped ? stop_if_any(run, run->options.stop && *run->options.stop) : WICK_OK;
}

static wick_status validate(fit_run *run, wick_metrics *metrics) {
    int64_t step = run->validated_step = current_step(run->model);
    TRY(wick_sync(run->model));
    wick_status status = feed_validation(&run->feeds, metrics);
    if (status) return FAIL_WITHIN(status, "the validation set");
    if (isless(metrics->loss, run->best.loss)) {
        TRY(kept_weights_take(run->model, &run->best.weights));
        run->best = (best_so_far){step, metrics->loss, .weights = run->best.weights};
    } else if (++run->best.age == run->options.patience) {
        run->last_step = step;
    }
    return WICK_OK;
}

/* Validates and calls back, if either is due. */
static wick_status report(fit_run *run) {
    wick_model *model = run->model;
    const wick_fit_options *options = &run->options;
    int64_t step = current_step(model);
    bool ends_epoch = !model->position, is_last = step == run->last_step;
    bool validates = options->validation && step != run->validated_step &&
                     (is_last || (options->validate_every ? is_multiple(step, options->validate_every) : ends_epoch));
    bool is_due = step != run->reported_step && (is_last || ends_epoch || is_multiple(step, options->report_every));
    wick_metrics validation;
    tally sums;
    if (validates) TRY(validate(run, &validation));
    if (!run->calls_back || !(is_due || validates)) return WICK_OK;
    TRY(wick_sync(model));
    TRY(model_read_tally(model, TALLY_TRAINING, &sums));
    TRY(model_clear_tally(model, TALLY_TRAINING));
    run->reported_step = step;
    wick_metrics metrics = metrics_of(sums);
    wick_progress progress = {
        step, model->epoch, run->last_step, ends_epoch, &metrics, validates ? &validation : NULL, run->best.step};
    return stop_if_any(run, options->on_progress && options->on_progress(&progress, options->user));
}

static wick_status train(fit_run *run) {
    wick_model *model = run->model;
    int64_t start = run->reported_step = run->validated_step = current_step(model);
    wick_metrics before;
    run->check_every = run->can_be_stopped ? 1 : STEPS_BETWEEN_CHECKS;
    run->checked_at = host_seconds();
    TRY(model_clear_tally(model, TALLY_TRAINING));
    /* A run that goes on from earlier training has to beat that. */
    if (run->options.patience && start && start < run->last_step) TRY(validate(run, &before));
    while (current_step(model) < run->last_step) {
        TRY(run_stretch(run));
        TRY(check_in(run));
        TRY(report(run));
    }
    return WICK_OK;
}

static wick_status train_keeping_the_best(fit_run *run) {
    wick_model *model = run->model;
    run->best = (best_so_far){.step = -1, .loss = INFINITY};
    if (run->options.patience) TRY(kept_weights_open(model, &run->best.weights));
    wick_status status = train(run);
    bool is_worse = run->options.patience && run->best.step >= 0 && run->best.step < current_step(model);
    wick_status restored = is_worse ? kept_weights_restore(model, &run->best.weights) : WICK_OK;
    kept_weights_close(model, &run->best.weights);
    return restored ? restored : status ? status : wick_sync(model);
}

/* A rank alone may have the callback or the flag. */
static wick_status agree_on_plan(fit_run *run) {
    const wick_fit_options *o = &run->options;
    const int64_t sizes[] = {run->samples, o->validation ? data_samples(o->validation) : 0};
    const int64_t options[] = {run->batch, run->piece, run->last_step, o->no_shuffle, o->validate_every, o->patience};
    TRY(team_agree(run->model, signature_add(0, sizes, sizeof sizes), "the sizes of their data sets", NULL));
    uint64_t report_every = (uint64_t)o->report_every;
    TRY(team_agree(run->model, signature_add(0, options, sizeof options), "their options for wick_fit", &report_every));
    run->options.report_every = (int64_t)report_every;
    run->calls_back = o->on_progress;
    run->can_be_stopped = o->stop;
    TRY(agree_on_any(run, &run->calls_back));
    return agree_on_any(run, &run->can_be_stopped);
}

static wick_status fit(fit_run *run, const wick_data *data) {
    wick_model *model = run->model;
    run->samples = data_samples(data);
    run->piece = smaller(run->options.batch ? run->options.batch : default_batch(model), run->samples);
    run->batch = smaller(run->piece * larger(1, run->options.accumulate), run->samples);
    if (run->batch > run->piece) TRY(check_can_accumulate(model));
    request own = {.batch = run->piece};
    team_split_batch(model, &own);
    TRY(check_batch_limit(model, own.batch));
    TRY(find_last_step(run));
    TRY(agree_on_plan(run));
    wick_status status = feeds_open(&run->feeds, model, data, run->options.validation, run->batch, own.batch,
                                    run->options.memory_budget);
    if (!status) status = train_keeping_the_best(run);
    feeds_close(&run->feeds);
    return status;
}

static wick_status check_options(const wick_fit_options *options) {
    bool holds_out = options->validation_share != 0;
    if (options->batch < 0) return REFUSE("the batch is %" PRId64, options->batch);
    if (options->accumulate < 0 || options->accumulate > INT32_MAX)
        return REFUSE("accumulate must be from 0 to %d", INT32_MAX);
    if (options->validate_every < 0 || options->patience < 0 || options->memory_budget < 0)
        return REFUSE("validate_every, patience or memory_budget is negative");
    if (options->validation && holds_out) return REFUSE("give validation or validation_share, not both");
    if ((options->patience || options->validate_every) && !options->validation && !holds_out)
        return REFUSE("patience and validate_every need validation or validation_share");
    return WICK_OK;
}

static wick_status split_and_fit(wick_model *model, const wick_data *data, const wick_fit_options *options,
                                 size_t size) {
    REQUIRE(data);
    fit_run run = {.model = model};
    TRY(IMPORT(run.options, options, size));
    TRY(check_options(&run.options));
    if (run.options.validation_share == 0) return fit(&run, data);
    wick_data *rest, *held_out;
    TRY(wick_data_split(&rest, &held_out, data, run.options.validation_share));
    run.options.validation = held_out;
    wick_status status = fit(&run, rest);
    wick_data_free(rest);
    wick_data_free(held_out);
    return status;
}

wick_status wick_fit_sized(wick_model *model, const wick_data *data, const wick_fit_options *options, size_t size) {
    REQUIRE(model);
    return team_conclude(model, split_and_fit(model, data, options, size));
}
