/* The gradient check. It works on two copies of the model: a reference in float64 on the CPU, and a twin on the
 * model's own device. */
#include "core/options.h"
#include "layers/layers.h"
#include "model/random_batch.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_PROBES = 8, RANDOM_LENGTH = 5, ATTEMPTS = 3 };
#define DIFFERENCE_LIMIT 1e-5

typedef struct {
    wick_model *model, *reference, *twin;
    wick_data *batch; /* on the host */
    wick_gradcheck_options options;
    double **weights, **gradients; /* for each parameter; the gradients are the reference's */
    double *scratch;               /* as large as the largest parameter */
    wick_gradcheck_result *results;
    bool *is_detached; /* for each node */
    double largest_gradient;
    uint64_t random;
} check;

static int64_t size_of(const check *c, int index) { return shape_size(&parameter_at(c->model, index)->shape); }

static wick_status copy_batch(check *c, const wick_data *data, int64_t batch) {
    device *d = c->model->device;
    FOR_EACH (array, data->arrays) {
        wick_buffer first = *array;
        first.shape.dims[0] = smaller(batch, first.shape.dims[0]);
        binding source = buffer_binding(&first, true);
        TRY(d->calls->check_buffer(d, &source));
        int64_t bytes = (source.samples - 1) * source.stride + binding_sample_bytes(&source);
        char *copy = malloc((size_t)bytes);
        if (!copy) return NO_MEMORY();
        first.data = copy;
        first.memory = WICK_HOST;
        TRY(data_append(c->batch, first));
        if (source.on_host)
            memcpy(copy, source.data, (size_t)bytes);
        else
            TRY(d->calls->download(d, copy, source.data, bytes));
    }
    return WICK_OK;
}

static wick_status set_up(check *c, const wick_data *data) {
    wick_model *model = c->model;
    size_t count = (size_t)parameter_count(model);
    int64_t largest = 1, batch = c->options.batch ? c->options.batch : default_batch(model);
    c->batch = data_new();
    c->weights = calloc(2 * count + 1, sizeof *c->weights);
    c->results = calloc(count + 1, sizeof *c->results);
    c->is_detached = calloc((size_t)model->graph->nodes.count, sizeof *c->is_detached);
    if (!c->batch || !c->is_detached || !c->weights || !c->results) return NO_MEMORY();
    c->gradients = c->weights + count;
    for (int i = 0; i < parameter_count(model); i++) {
        c->weights[i] = malloc(2 * (size_t)size_of(c, i) * sizeof(double));
        if (!c->weights[i]) return NO_MEMORY();
        c->gradients[i] = c->weights[i] + size_of(c, i);
        TRY(parameter_read(model, i, SPACE_WEIGHTS, WICK_FLOAT64, c->weights[i]));
        largest = larger(largest, size_of(c, i));
    }
    c->scratch = malloc((size_t)largest * sizeof *c->scratch);
    if (!c->scratch) return NO_MEMORY();
    request drawn = usual_request(model, batch, RANDOM_LENGTH);
    TRY(data ? copy_batch(c, data, batch) : draw_batch(model, &drawn, WICK_FLOAT64, &c->random, c->batch));
    wick_model_options options = {
        .device = "cpu", .precision = WICK_F64, .threads = model->options.threads, .seed = model->clock.seed};
    if (graph_find_means(model->graph, false, NOT_AT_ALL)) options.device = model->device->label;
    TRY(model_create(&c->reference, model->graph, &options));
    options = model->options;
    options.device = model->device->label;
    options.seed = model->clock.seed;
    options.max_batch = 0;
    TRY(model_create(&c->twin, model->graph, &options));
    /* With no rate and no momentum, a step leaves the weights alone and its gradient in the first moment. */
    return wick_set_optimizer(c->twin, NULL, wick_sgd(0, 0));
}

static wick_status reference_loss(check *c, double *loss) {
    wick_metrics metrics;
    c->reference->clock.draws = 0; /* the same dropout every time */
    TRY(wick_forward(c->reference, WICK_TRAIN, c->batch->arrays.items, c->batch->arrays.count, NULL, 0));
    TRY(wick_last_metrics(c->reference, &metrics));
    *loss = metrics.loss;
    return WICK_OK;
}

/* Under f16, it tries again until the loss scale is low enough for an update. */
static wick_status step_twin(check *c) {
    int64_t before, after;
    TRY(optimizer_updates(c->twin, 0, &before));
    do {
        c->twin->clock.draws = 0;
        TRY(wick_step(c->twin, c->batch->arrays.items, c->batch->arrays.count));
        TRY(wick_sync(c->twin));
        TRY(optimizer_updates(c->twin, 0, &after));
    } while (after == before && c->twin->device->precision == WICK_F16 && c->twin->spaces[SPACE_MOMENT1].memory);
    return WICK_OK;
}

/* Gives both copies the weights, and reads the reference's gradients. */
static wick_status compute_gradients(check *c, double *loss) {
    for (int i = 0; i < parameter_count(c->model); i++) {
        TRY(parameter_write(c->twin, i, SPACE_WEIGHTS, WICK_FLOAT64, c->weights[i]));
        TRY(parameter_write(c->reference, i, SPACE_WEIGHTS, WICK_FLOAT64, c->weights[i]));
    }
    TRY(step_twin(c));
    TRY(wick_clear_gradients(c->reference, NULL));
    TRY(reference_loss(c, loss));
    TRY(wick_backward(c->reference, WICK_ALL_GRADIENTS, NULL, 0, NULL, 0));
    for (int i = 0; i < parameter_count(c->model); i++) {
        TRY(parameter_read(c->reference, i, SPACE_GRADIENTS, WICK_FLOAT64, c->gradients[i]));
        for (int64_t j = 0; j < size_of(c, i); j++)
            c->largest_gradient = fmax(c->largest_gradient, fabs(c->gradients[i][j]));
    }
    return WICK_OK;
}

static wick_status difference_quotient(check *c, int index, int64_t place, double step, double *slope) {
    double *weight = &c->weights[index][place], original = *weight, losses[2];
    for (int side = 0; side < 2; side++) {
        *weight = side ? original - step : original + step;
        TRY(parameter_write(c->reference, index, SPACE_WEIGHTS, WICK_FLOAT64, c->weights[index]));
        TRY(reference_loss(c, &losses[side]));
    }
    *weight = original;
    *slope = (losses[0] - losses[1]) / (2 * step);
    return WICK_OK;
}

static wick_status check_differences(check *c, int index, double loss) {
    const double *gradient = c->gradients[index];
    int64_t size = size_of(c, index), peak = 0, probes = c->options.probes ? c->options.probes : DEFAULT_PROBES;
    for (int64_t i = 0; i < size; i++)
        if (fabs(gradient[i]) > fabs(gradient[peak])) peak = i;
    for (int64_t probe = 0; probe < smaller(probes, size); probe++) {
        int64_t place = size <= probes ? probe : probe ? (int64_t)(next_random(&c->random) * (double)size) : peak;
        double error = INFINITY, step = 1e-5;
        /* A step across a ReLU's kink spoils the quotient; a shorter one then stays on one side. */
        for (int attempt = 0; attempt < ATTEMPTS && !(error <= DIFFERENCE_LIMIT); attempt++, step /= 20) {
            double slope, rounding = 8 * DBL_EPSILON * fabs(loss) / step + DBL_MIN;
            TRY(difference_quotient(c, index, place, step, &slope));
            error =
                fmin(error, fabs(slope - gradient[place]) / fmax(fabs(gradient[peak]), rounding / DIFFERENCE_LIMIT));
        }
        c->results[index].difference_error = fmax(c->results[index].difference_error, error);
    }
    return parameter_write(c->reference, index, SPACE_WEIGHTS, WICK_FLOAT64, c->weights[index]);
}

static wick_status device_error(check *c, int index, double *error) {
    double difference = 0, norm = 0, count = (double)size_of(c, index);
    TRY(parameter_read(c->twin, index, SPACE_MOMENT1, WICK_FLOAT64, c->scratch));
    for (int64_t i = 0; i < size_of(c, index); i++) {
        double expected = c->gradients[index][i];
        difference += (c->scratch[i] - expected) * (c->scratch[i] - expected);
        norm += expected * expected;
    }
    /* A gradient that is zero but for rounding has no size of its own to measure against. */
    double largest = c->largest_gradient * c->largest_gradient;
    *error = sqrt(difference / (norm > 1e-24 * largest ? norm : largest * count + DBL_MIN));
    return WICK_OK;
}

/* Where a slope jumps, a value that rounds to the other side changes its term entirely. The share of such values is
 * about the rounding error, so the gradient moves by its square root. */
static double device_limit(const check *c) {
    bool has_a_kink = false;
    FOR_EACH (n, c->model->graph->nodes) has_a_kink |= n->type->has_a_kink;
    switch (c->model->device->precision) {
    case WICK_F64: return 1e-9;
    case WICK_F32: return has_a_kink ? 2e-3 : 1e-4;
    case WICK_TF32:
    case WICK_F16: return has_a_kink ? 0.1 : 0.01;
    default: return has_a_kink ? 0.2 : 0.04;
    }
}

static bool passes(const wick_gradcheck_result *r) {
    return r->difference_error <= r->difference_limit && r->device_error <= r->device_limit;
}

static wick_status compare_device(check *c, bool *all_pass) {
    *all_pass = true;
    for (int i = 0; i < parameter_count(c->model); i++) {
        wick_gradcheck_result *result = &c->results[i];
        double error;
        if (!result->name) continue;
        TRY(device_error(c, i, &error));
        result->device_error = fmin(result->device_error, error);
        *all_pass &= result->device_error <= result->device_limit;
    }
    return WICK_OK;
}

/* Marks the nodes from which the loss can be reached without a gradient coming back. */
static void mark_detached(const wick_graph *graph, bool *marked) {
    FOR_EACH (n, graph->nodes) marked[n - graph->nodes.items] = n->type == &stop_gradient_layer;
    graph_mark_ancestors(graph, marked);
    FOR_EACH (n, graph->nodes) marked[n->owner] |= n->shares.detach || marked[n - graph->nodes.items];
}

static wick_status run_check(check *c) {
    double loss;
    bool all_pass;
    mark_detached(c->model->graph, c->is_detached);
    TRY(compute_gradients(c, &loss));
    for (int i = 0; i < parameter_count(c->model); i++) {
        if (!parameter_at(c->model, i)->trainable) continue;
        c->results[i] =
            (wick_gradcheck_result){c->model->parameter_names[i], 0, DIFFERENCE_LIMIT, INFINITY, device_limit(c)};
        if (c->is_detached[parameter_at(c->model, i)->node])
            c->results[i].difference_limit = INFINITY;
        else
            TRY(check_differences(c, i, loss));
    }
    TRY(compare_device(c, &all_pass));
    /* In a small model one value on a kink can exceed the limit. A nudge moves it off; a wrong gradient stays wrong. */
    for (int attempt = 1; attempt < ATTEMPTS && !all_pass; attempt++) {
        for (int i = 0; i < parameter_count(c->model); i++)
            for (int64_t j = 0; c->results[i].name && j < size_of(c, i); j++)
                c->weights[i][j] *= 1 + (next_random(&c->random) - 0.5) / 16;
        TRY(compute_gradients(c, &loss));
        TRY(compare_device(c, &all_pass));
    }
    return WICK_OK;
}

static wick_status report(const check *c) {
    const wick_gradcheck_result *failed = NULL;
    for (const wick_gradcheck_result *r = c->results; r < c->results + parameter_count(c->model); r++) {
        if (r->name && c->options.on_result) c->options.on_result(r, c->options.user);
        if (r->name && !passes(r)) failed = r; /* the last is nearest to the cause */
    }
    if (!failed) return WICK_OK;
    if (failed->difference_error > failed->difference_limit)
        return FAIL(WICK_CHECK_FAILED, "the gradient of '%s' is %.2g from finite differences; the limit is %.2g",
                    failed->name, failed->difference_error, failed->difference_limit);
    return FAIL(WICK_CHECK_FAILED, "the gradient of '%s' on %s is %.2g from float64's; the limit is %.2g", failed->name,
                c->model->device->label, failed->device_error, failed->device_limit);
}

wick_status wick_gradcheck_sized(wick_model *model, const wick_data *data, const wick_gradcheck_options *options,
                                 size_t size) {
    REQUIRE(model);
    check c = {.model = model, .random = model->clock.seed};
    TRY(IMPORT(c.options, options, size));
    if (c.options.batch < 0 || c.options.batch > INT32_MAX || c.options.probes < 0)
        return REFUSE("the batch or the probes are out of range");
    wick_status status = set_up(&c, data);
    if (!status) status = run_check(&c);
    if (!status) status = report(&c);
    for (int i = 0; c.weights && i < parameter_count(model); i++) free(c.weights[i]);
    free(c.weights);
    free(c.results);
    free(c.is_detached);
    free(c.scratch);
    wick_data_free(c.batch);
    wick_model_free(c.reference);
    wick_model_free(c.twin);
    return status;
}
