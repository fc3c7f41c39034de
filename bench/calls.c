#include "calls.h"

#include "timing.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* More sizes than a model keeps plans for. */
enum { BATCH_SIZES = 100, MODELS = 8 };

typedef struct {
    const workload *workload;
    const wick_model_options *options;
    wick_model *model, *others[MODELS];
    const wick_data *data;
    wick_buffer inputs[2], output; /* one batch, or one sample */
    const char *path;
} subject;

static void step(const void *given, int64_t times) {
    const subject *s = given;
    for (int64_t i = 0; i < times; i++) must(wick_step(s->model, s->inputs, 2));
    must(wick_sync(s->model));
}

static void step_with_new_sizes(const void *given, int64_t times) {
    static int64_t turn;
    subject s = *(const subject *)given;
    for (int64_t i = 0, batch = s.workload->batch; i < times; i++) {
        s.inputs[0].shape.dims[0] = s.inputs[1].shape.dims[0] = batch - turn++ % BATCH_SIZES % (batch / 2 + 1);
        must(wick_step(s.model, s.inputs, 2));
    }
    must(wick_sync(s.model));
}

static void three_calls(const void *given, int64_t times) {
    const subject *s = given;
    for (int64_t i = 0; i < times; i++) {
        must(wick_forward(s->model, WICK_TRAIN, s->inputs, 2, NULL, 0));
        must(wick_backward(s->model, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
        must(wick_update(s->model, NULL));
    }
    must(wick_sync(s->model));
}

static void predict(const void *given, int64_t times) {
    const subject *s = given;
    for (int64_t i = 0; i < times; i++) must(wick_predict(s->model, s->inputs, 1, &s->output, 1, WICK_RAW));
    if (s->output.memory == WICK_DEVICE) must(wick_sync(s->model));
}

/* From one token to the end of the context. */
static void generate(const void *given, int64_t times) {
    const subject *s = given;
    int64_t count = s->inputs->shape.dims[1];
    int32_t *tokens = allocate(count, sizeof *tokens);
    while (times--) must(wick_generate(s->model, &(int32_t){0}, 1, tokens, count, NULL));
    free(tokens);
}

static void make_model(const void *given, int64_t times) {
    const subject *s = given;
    for (wick_model *model; times--; wick_model_free(model))
        must(wick_model_new(&model, s->workload->graph, s->options));
}

static void save(const void *given, int64_t times) {
    const subject *s = given;
    while (times--) must(wick_save(s->model, s->path));
}

static void load(const void *given, int64_t times) {
    const subject *s = given;
    for (wick_model *model; times--; wick_model_free(model)) must(wick_load(&model, s->path, s->options));
}

typedef struct {
    const subject *subject;
    wick_model *model;
    int64_t steps;
} fit_job;

static void *fit_one(void *given) {
    const fit_job *job = given;
    wick_data *own;
    must(wick_data_wrap(&own, wick_data_arrays(job->subject->data, NULL), 2));
    must(wick_fit(job->model, own, &(wick_fit_options){.steps = job->steps, .batch = job->subject->workload->batch}));
    wick_data_free(own);
    return NULL;
}

static void fit_together(const void *given, int64_t times) {
    const subject *s = given;
    pthread_t threads[MODELS];
    fit_job jobs[MODELS];
    for (int i = 0; i < MODELS; i++) {
        jobs[i] = (fit_job){s, s->others[i], times};
        if (pthread_create(&threads[i], NULL, fit_one, &jobs[i])) quit(EXIT_FAILURE, "cannot start a thread");
    }
    for (int i = 0; i < MODELS; i++) pthread_join(threads[i], NULL);
}

static void take_samples(subject *s, const wick_buffer *arrays, int64_t count) {
    for (int i = 0; i < 2; i++) {
        s->inputs[i] = arrays[i];
        s->inputs[i].shape.dims[0] = count;
    }
}

/* The result goes where the inputs are. */
static double time_prediction(subject s, double limit) {
    wick_shape shape;
    wick_data *host, *uploaded;
    must(wick_output_shape(s.model, s.inputs, 1, NULL, &shape));
    int64_t size = 1;
    for (int i = 0; i < shape.rank; i++) size *= shape.dims[i];
    float *result = allocate(size, sizeof *result);
    must(wick_data_wrap(&host, &(wick_buffer){NULL, result, shape}, 1));
    must(wick_data_upload(&uploaded, host, s.model));
    s.output = *wick_data_arrays(s.inputs->memory == WICK_DEVICE ? uploaded : host, NULL);
    double time = median_microseconds(predict, &s, limit);
    wick_data_free(uploaded);
    wick_data_free(host);
    free(result);
    return time;
}

static void note(json_t *times, const char *name, double microseconds) {
    json_object_set_new(times, name, rounded(microseconds, 1000));
}

static void time_files(subject s, json_t *times, double limit) {
    char path[] = "/tmp/wick-bench-XXXXXX";
    int file = mkstemp(path);
    if (file < 0) quit(EXIT_FAILURE, "cannot make %s", path);
    close(file);
    s.path = path;
    note(times, "save", median_microseconds(save, &s, limit));
    note(times, "load", median_microseconds(load, &s, limit));
    unlink(path);
}

json_t *time_predictions(const workload *w, wick_model *model, const wick_data *data, double limit) {
    json_t *times = json_object();
    subject s = {w, .model = model};
    take_samples(&s, w->arrays, 1);
    note(times, "one_from_host", time_prediction(s, limit));
    take_samples(&s, wick_data_arrays(data, NULL), 1);
    note(times, "one", time_prediction(s, limit));
    take_samples(&s, wick_data_arrays(data, NULL), w->batch);
    note(times, "batch", time_prediction(s, limit));
    if (s.inputs->type == WICK_INT32)
        note(times, "generated_token", median_microseconds(generate, &s, limit) / (double)s.inputs->shape.dims[1]);
    return times;
}

json_t *time_calls(const workload *w, const wick_model_options *options, wick_model *model, const wick_data *data,
                   double limit) {
    json_t *times = json_object();
    subject s = {w, options, model, .data = data};
    take_samples(&s, w->arrays, w->batch);
    note(times, "step_from_host", median_microseconds(step, &s, limit));
    take_samples(&s, wick_data_arrays(data, NULL), w->batch);
    note(times, "step", median_microseconds(step, &s, limit));
    note(times, "three_calls", median_microseconds(three_calls, &s, limit));
    note(times, "step_with_new_sizes", median_microseconds(step_with_new_sizes, &s, limit));
    note(times, "new_model", median_microseconds(make_model, &s, limit));
    time_files(s, times, limit);
    for (int i = 0; i < MODELS; i++) must(wick_model_new(&s.others[i], w->graph, options));
    note(times, "steps_of_eight_models", median_microseconds(fit_together, &s, limit));
    for (int i = 0; i < MODELS; i++) wick_model_free(s.others[i]);
    return times;
}
