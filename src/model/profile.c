/* Reports: each launch's time beside its work and the device's peaks, and what would be faster. */
#include "core/options.h"
#include "model/launch_work.h"
#include "model/needs.h"
#include "model/trial.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define DEFAULT_SECONDS 0.2
#define MAX_SECONDS 3600
#define WORTH_ADVICE 1.5
/* A longer step has no time to save between launches. */
#define SHORT_STEP_SECONDS 1e-3
enum { BATCH_FACTOR = 4 };

/* The report comes first, so that its address is the whole's. */
typedef struct {
    wick_profile_report report;
    wick_timing step, *timings;
    const wick_timing **launches;
    text_builder advice;
} profile;

void wick_profile_free(wick_profile_report *report) {
    profile *p = (profile *)report;
    if (!p) return;
    for (int64_t i = 0; i < report->launch_count; i++) free((void *)p->timings[i].name);
    free(p->timings);
    free(p->launches);
    free(p->advice.text);
    free(p);
}

/* In float32, wick's own kernels make a product of three in TF32, and cuBLASLt takes plain arithmetic. */
static bool uses_tensor_cores(const device *d, const wick_gpu_info *gpu, const launch *l) {
    return gpu->has_tensor_cores && d->precision != WICK_F64 && (d->precision != WICK_F32 || l->kind != LAUNCH_LIBRARY);
}

static double peak_flops(const device *d, const wick_gpu_info *gpu, bool on_tensor_cores) {
    if (!on_tensor_cores) return d->real == WICK_FLOAT64 ? gpu->float64_flops : gpu->float32_flops;
    return gpu->tensor_flops * 2 / (double)wick_type_size(d->target.narrow) / (d->precision == WICK_F32 ? 3 : 1);
}

static wick_status describe_launches(profile *p, const trial *t, const double *seconds) {
    const device *d = t->model->device;
    const plan *pl = &t->plan->plan;
    wick_gpu_info gpu = {0};
    if (d->ordinal >= 0) TRY(wick_get_gpu(d->ordinal, &gpu));
    FOR_EACH (l, pl->launches) {
        int64_t index = p->report.launch_count++;
        launch_work work = work_of(pl, l, &d->target);
        text_builder name = {0};
        name_launch(pl, l, &name);
        bool on_tensor_cores = work.multiplies && uses_tensor_cores(d, &gpu, l);
        double at_peak =
            d->ordinal < 0 ? NAN
                           : fmax(work.flops / peak_flops(d, &gpu, on_tensor_cores), work.bytes / gpu.bytes_per_second);
        p->timings[index] =
            (wick_timing){name.text, seconds[index], work.flops, work.bytes, at_peak / seconds[index], on_tensor_cores};
        p->launches[index] = &p->timings[index];
        if (name.failed) return NO_MEMORY();
        p->step.flops += work.flops;
        p->step.bytes += work.bytes;
        p->step.share_of_peak += at_peak / p->step.seconds;
        p->step.on_tensor_cores |= on_tensor_cores;
    }
    return WICK_OK;
}

static wick_status measure(profile *p, trial *t, double duration) {
    size_t count = (size_t)t->plan->plan.launches.count + 1;
    p->timings = calloc(count, sizeof *p->timings);
    p->report.launches = p->launches = calloc(count, sizeof(const wick_timing *));
    double *seconds = calloc(count, sizeof *seconds);
    wick_status status = p->timings && p->launches && seconds ? WICK_OK : NO_MEMORY();
    if (!status) status = trial_time_step(t, duration, &p->step.seconds);
    if (!status) status = trial_time_launches(t, duration, p->step.seconds, seconds);
    if (!status) status = describe_launches(p, t, seconds);
    free(seconds);
    return status;
}

/* How many times the samples a second another setting takes; 0 if it does not fit or does not stay finite. */
static wick_status try_setting(const profile *p, wick_model *model, wick_precision precision, int64_t batch,
                               double duration, double *gain) {
    trial t;
    double seconds;
    wick_status status = trial_open(&t, model, precision, batch, !p->report.is_training);
    if (!status) status = trial_time_step(&t, duration, &seconds);
    trial_close(&t);
    *gain = status ? 0 : p->step.seconds / seconds * (double)batch / (double)p->report.batch;
    return status == WICK_DEVICE_ERROR ? status : WICK_OK;
}

/* Percentages, since a decimal point would follow the host's locale. */
static wick_status advise(profile *p, wick_model *model, double duration) {
    const device *d = model->device;
    wick_precision fastest = d->ordinal < 0 ? WICK_F32 : WICK_BF16;
    int64_t batch = p->report.batch, larger_batch = BATCH_FACTOR * batch;
    double gain = 0;
    if (wick_type_size(d->target.narrow) > 2 && d->precision != fastest)
        TRY(try_setting(p, model, fastest, batch, duration, &gain));
    if (gain >= WORTH_ADVICE)
        text_append(&p->advice, "In %s it takes %.0f%% more samples a second.\n", wick_precision_name(fastest),
                    100 * (gain - 1));
    if (p->step.seconds > SHORT_STEP_SECONDS || larger_batch > INT32_MAX) return WICK_OK;
    TRY(try_setting(p, model, d->precision, larger_batch, duration, &gain));
    if (gain >= WORTH_ADVICE)
        text_append(&p->advice, "With a batch of %" PRId64 " it takes %.0f%% more samples a second.\n", larger_batch,
                    100 * (gain - 1));
    return WICK_OK;
}

static wick_status fill_in(profile *p, wick_model *model, const wick_profile_options *options) {
    bool trains = model->graph->losses.count && !options->predict;
    double duration = options->seconds > 0 ? options->seconds : DEFAULT_SECONDS;
    p->step.name = trains ? "training step" : "prediction";
    p->report = (wick_profile_report){options->batch, trains, &p->step};
    trial t;
    wick_status status = trial_open(&t, model, model->device->precision, options->batch, !trains);
    if (!status) status = measure(p, &t, duration);
    trial_close(&t);
    if (!status && !options->no_advice) status = advise(p, model, duration);
    p->report.advice = p->advice.text ? p->advice.text : "";
    return status || !p->advice.failed ? status : NO_MEMORY();
}

wick_status wick_profile_sized(wick_profile_report **report, wick_model *model, const wick_profile_options *options,
                               size_t size) {
    REQUIRE(report);
    *report = NULL;
    REQUIRE(model);
    wick_profile_options chosen;
    TRY(IMPORT(chosen, options, size));
    TRY(choose_batch(model, &chosen.batch));
    if (!(chosen.seconds >= 0 && chosen.seconds <= MAX_SECONDS))
        return REFUSE("seconds must be from 0 to %d", MAX_SECONDS);
    profile *p = calloc(1, sizeof *p);
    if (!p) return NO_MEMORY();
    wick_status status = fill_in(p, model, &chosen);
    if (status)
        wick_profile_free(&p->report);
    else
        *report = &p->report;
    return status;
}
