#include "model/feed.h"

#include "model/data.h"
#include "model/gather.h"
#include "model/predict.h"
#include "model/team.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A slot is large enough to hide the calls around it. A callback's is small, since the GPU idles while the first one
 * after each report is filled. */
enum { SLOT_BYTES = 32 << 20, CALLBACK_SLOT_BYTES = 1 << 20, CALLBACK_SLOT_BATCHES = 16, ARRAY_ALIGNMENT = 256 };
/* Replayed graphs hold multiples of this many steps. */
enum { ROUND_STEPS = 8 };

/* The model keeps it between calls, since pinning memory is slow. */
typedef struct streamer {
    device *device;
    conveyor *conveyor;
    thread_pool *pool;
} streamer;

static void streamer_close(void *state) {
    streamer *s = state;
    if (!s) return;
    if (s->conveyor) s->device->calls->conveyor.close(s->device, s->conveyor);
    pool_free(s->pool);
    free(s);
}

static wick_status take_streamer(feeds *f, int64_t slot_bytes) {
    wick_model *model = f->model;
    streamer *s = f->streamer = model->streaming.state;
    model->streaming.state = NULL;
    if (s && s->conveyor && s->conveyor->slot_bytes == slot_bytes) return WICK_OK;
    streamer_close(s);
    s = f->streamer = calloc(1, sizeof *s);
    if (s) *s = (streamer){model->device, .pool = pool_new(host_threads(&model->options))};
    if (!s || !s->pool) return NO_MEMORY();
    return s->device->calls->conveyor.open(s->device, slot_bytes, &s->conveyor);
}

void feeds_close(feeds *f) {
    wick_data_free(f->training.copy);
    wick_data_free(f->validation.copy);
    if (!f->streamer) return;
    streamer_close(f->model->streaming.state);
    f->model->streaming = (struct attachment){f->streamer, streamer_close};
}

static const wick_data *layout_of(const wick_data *data) { return data->fill ? data->layout : data; }

static int64_t slot_bytes_for(const wick_data *data, int64_t samples) {
    const wick_data *layout = layout_of(data);
    return round_up(samples * data_sample_bytes(layout), ARRAY_ALIGNMENT) + layout->arrays.count * ARRAY_ALIGNMENT;
}

static int64_t slot_samples(const feeds *f, const wick_data *data) {
    int64_t room = f->streamer->conveyor->slot_bytes - slot_bytes_for(data, 0);
    return room / data_sample_bytes(layout_of(data));
}

static int count_host_arrays(const wick_data *data) {
    int count = 0;
    FOR_EACH (array, data->arrays) count += array->memory == WICK_HOST;
    return count;
}

static int64_t bytes_to_copy(const feed *one) {
    return one->data && count_host_arrays(one->data) ? data_upload_bytes(one->data) : 0;
}

static wick_status bind_arrays(wick_model *model, call *c, run_kind kind, const wick_buffer *arrays, int count) {
    call_begin(model, c, kind);
    return bind_inputs(model, c, arrays, count);
}

/* Plans the first run too, so that its refusals come before any work and its memory before the data's. */
static wick_status check_data(wick_model *model, call *c, run_kind kind, const wick_data *data, int64_t batch) {
    compiled *first;
    TRY(bind_arrays(model, c, kind, layout_of(data)->arrays.items, layout_of(data)->arrays.count));
    c->request.batch = batch;
    TRY(model_plan(model, &c->request, &first));
    return spaces_reserve_for(model, &first->plan, first->tape_bytes);
}

/* A copy of a data set would not come from the caller's allocator, as the slots do. */
static bool may_copy(const feeds *f) { return !f->model->options.allocator.allocate || f->model->device->ordinal < 0; }

static wick_status open_conveyor(feeds *f, int64_t *budget) {
    const wick_data *training = f->training.data;
    int64_t least = slot_bytes_for(training, f->batch), most = *budget / CONVEYOR_SLOTS, wanted = SLOT_BYTES;
    if (f->validation.data) least = larger(least, slot_bytes_for(f->validation.data, 1));
    if (least > most)
        return FAIL(WICK_OUT_OF_MEMORY,
                    "streaming batches of %" PRId64 " takes %" PRId64 " bytes, but the memory budget is %" PRId64,
                    f->batch, CONVEYOR_SLOTS * least, *budget);
    if (!may_copy(f)) wanted = smaller(wanted, slot_bytes_for(training, data_samples(training)));
    if (training->fill)
        wanted = smaller(CALLBACK_SLOT_BYTES, slot_bytes_for(training, CALLBACK_SLOT_BATCHES * f->batch));
    int64_t slot_bytes = larger(least, smaller(wanted, most) / ARRAY_ALIGNMENT * ARRAY_ALIGNMENT);
    *budget -= CONVEYOR_SLOTS * slot_bytes;
    return take_streamer(f, slot_bytes);
}

static wick_status place(feeds *f, feed *one, int64_t *budget) {
    int64_t bytes = bytes_to_copy(one);
    if (!one->data) return WICK_OK;
    one->is_streamed = one->data->fill || bytes > (may_copy(f) ? *budget : 0);
    if (one->is_streamed)
        return count_host_arrays(one->data) == one->data->arrays.count
                   ? WICK_OK
                   : REFUSE("a data set that is not copied to the GPU must be all in host or all in device memory");
    *budget -= bytes;
    if (!bytes || f->model->device->ordinal < 0) return WICK_OK;
    TRY(wick_data_upload(&one->copy, one->data, f->model));
    one->data = one->copy;
    return WICK_OK;
}

/* The order of streamed samples depends on the budget, so a team goes by its smallest. */
static wick_status choose_budget(const feeds *f, bool is_needed, int64_t *budget) {
    device *d = f->model->device;
    if (is_needed && !*budget) {
        TRY(d->calls->free_memory(d, budget));
        *budget -= *budget / 4;
    }
    uint64_t opposite = ~(uint64_t)*budget;
    TRY(team_agree(f->model, (uint64_t)is_needed + 2 * (uint64_t)may_copy(f), "where their data sets are", &opposite));
    *budget = (int64_t)~opposite;
    return WICK_OK;
}

wick_status feeds_open(feeds *f, wick_model *model, const wick_data *training, const wick_data *validation,
                       int64_t batch, int64_t piece, int64_t budget) {
    *f = (feeds){model, {training}, {validation}, batch};
    wick_status status = validation ? data_require_arrays(validation) : WICK_OK;
    if (validation && !status)
        status = check_data(model, &f->call, RUN_EVALUATE, validation,
                            smaller(data_samples(validation), model->inference_batch));
    if (status) return FAIL_WITHIN(status, "the validation set");
    TRY(check_data(model, &f->call, RUN_STEP, training, piece));
    int64_t bytes = bytes_to_copy(&f->training) + bytes_to_copy(&f->validation);
    bool needs_room = bytes || training->fill;
    TRY(choose_budget(f, needs_room, &budget));
    if (!needs_room) return WICK_OK;
    if (training->fill || bytes > budget || !may_copy(f)) TRY(open_conveyor(f, &budget));
    TRY(place(f, &f->training, &budget));
    TRY(place(f, &f->validation, &budget));
    const wick_data *copy = f->training.copy;
    return copy ? bind_arrays(model, &f->call, RUN_STEP, copy->arrays.items, copy->arrays.count) : WICK_OK;
}

/* A data set's arrays in the conveyor's current slot. Their places do not depend on how full it is, so that replayed
 * steps find the same addresses again. */
typedef struct {
    wick_buffer arrays[MAX_INPUTS]; /* at the host's end */
    int count;
} slot_view;

static wick_status claim_slot(const feeds *f, const wick_data *data, slot_view *view) {
    const streamer *s = f->streamer;
    TRY(s->device->calls->conveyor.claim(s->device, s->conveyor));
    int64_t samples = slot_samples(f, data), offset = 0;
    view->count = 0;
    FOR_EACH (array, layout_of(data)->arrays) {
        binding whole = buffer_binding(array, true);
        view->arrays[view->count++] = (wick_buffer){array->name, s->conveyor->host + offset, array->shape, array->type};
        offset += round_up(samples * binding_sample_bytes(&whole), ARRAY_ALIGNMENT);
    }
    return WICK_OK;
}

/* Sends the first samples and binds them. */
static wick_status send_slot(const feeds *f, slot_view *view, int64_t samples, call *c, run_kind kind) {
    const streamer *s = f->streamer;
    parcel parts[MAX_INPUTS];
    for (int i = 0; i < view->count; i++) {
        wick_buffer *array = &view->arrays[i];
        array->shape.dims[0] = samples;
        binding packed = buffer_binding(array, true);
        parts[i] = (parcel){packed.data - s->conveyor->host, samples * packed.stride};
        array->data = s->conveyor->device + parts[i].offset;
        array->memory = s->device->ordinal < 0 ? WICK_HOST : WICK_DEVICE;
    }
    TRY(s->device->calls->conveyor.send(s->device, s->conveyor, parts, view->count));
    return bind_arrays(f->model, c, kind, view->arrays, view->count);
}

/* Returns how many batches it got. */
static int64_t call_back(const feeds *f, const slot_view *view, int64_t batch, int64_t steps) {
    const wick_data *data = f->training.data, slot = {.arrays = {(wick_buffer *)view->arrays, view->count}};
    for (int64_t step = 0; step < steps; step++) {
        wick_buffer arrays[MAX_INPUTS];
        data_slice(&slot, step * batch, batch, arrays);
        if (data->fill(arrays, f->model->epoch, f->model->position + step * batch, data->user)) return step;
    }
    return steps;
}

static int64_t slot_steps(const feeds *f) {
    int64_t room = slot_samples(f, f->training.data) / f->batch;
    return room < ROUND_STEPS ? room : room / ROUND_STEPS * ROUND_STEPS;
}

static wick_status load_from_callback(feeds *f, int64_t batch, int64_t *steps, bool *ends) {
    int64_t wanted = smaller(*steps, slot_steps(f));
    slot_view view;
    TRY(claim_slot(f, f->training.data, &view));
    *steps = call_back(f, &view, batch, wanted);
    *ends = *steps < wanted;
    f->window = (epoch_part){f->model->epoch, f->model->position, *steps * batch};
    return *steps ? send_slot(f, &view, f->window.count, &f->call, RUN_STEP) : WICK_OK;
}

static wick_status load_window(feeds *f, epoch_part window, int64_t group) {
    if (!memcmp(&window, &f->window, sizeof window)) return WICK_OK;
    slot_view view;
    TRY(claim_slot(f, f->training.data, &view));
    gather_samples(f->streamer->pool, &(gathering){f->training.data, view.arrays, group, f->model->clock.seed,
                                                   window.epoch, window.first, window.count});
    f->window = window;
    return send_slot(f, &view, window.count, &f->call, RUN_STEP);
}

/* The host picks small samples one by one at a fraction of the copy's rate. So for large batches it picks groups of
 * neighbours, and the device shuffles the slot once more. */
static int64_t choose_group(const feeds *f) {
    enum { GROUP_BYTES = 4096, LEAST_GROUPS_IN_A_BATCH = 128 };
    return larger(1, smaller(GROUP_BYTES / data_sample_bytes(f->training.data), f->batch / LEAST_GROUPS_IN_A_BATCH));
}

/* A window that the device shuffles has a fixed place in the epoch, wherever calls and reports cut it. */
static wick_status load_from_arrays(feeds *f, int64_t batch, int64_t group, int64_t *steps) {
    int64_t position = f->model->position, size = slot_steps(f) * f->batch;
    int64_t first = group > 1 ? position - position / f->batch * f->batch % size : position;
    int64_t end = smaller(first + size, data_samples(f->training.data));
    *steps = smaller(*steps, (end - position) / batch);
    return load_window(f, (epoch_part){f->model->epoch, first, group > 1 ? end - first : *steps * batch}, group);
}

wick_status feed_steps(feeds *f, int64_t batch, bool shuffles, int64_t *steps, bool *ends) {
    wick_model *model = f->model;
    const wick_data *data = f->training.data;
    int64_t samples = data_samples(data), first = 0;
    *ends = false;
    if (f->training.is_streamed) {
        int64_t group = shuffles && !data->fill ? choose_group(f) : 0;
        TRY(data->fill ? load_from_callback(f, batch, steps, ends) : load_from_arrays(f, batch, group, steps));
        shuffles = group > 1;
        samples = shuffles ? f->window.count : slot_samples(f, data);
        first = f->window.first;
    }
    f->call.order = (sample_order){(uint32_t)samples, (uint32_t)batch, shuffles};
    model->clock.epoch = (uint64_t)model->epoch;
    model->clock.position = (uint64_t)(model->position - first);
    return WICK_OK;
}

static wick_status evaluate_part(feeds *f, int64_t first, int64_t end) {
    const wick_data *data = f->validation.data;
    bool is_streamed = f->validation.is_streamed;
    if (is_streamed) f->window.count = 0; /* its slot is about to be reused */
    for (int64_t count; first < end; first += count) {
        slot_view view;
        call c;
        count = smaller(is_streamed ? slot_samples(f, data) : INT64_MAX, end - first);
        if (is_streamed) {
            TRY(claim_slot(f, data, &view));
            gather_samples(f->streamer->pool, &(gathering){data, view.arrays, .first = first, .count = count});
            TRY(send_slot(f, &view, count, &c, RUN_EVALUATE));
        } else {
            data_slice(data, first, count, view.arrays);
            TRY(bind_arrays(f->model, &c, RUN_EVALUATE, view.arrays, data->arrays.count));
        }
        TRY(run_in_pieces(f->model, &c));
    }
    return WICK_OK;
}

wick_status feed_validation(feeds *f, wick_metrics *metrics) {
    wick_model *model = f->model;
    int64_t rank = model->team.transport.rank, ranks = larger(1, model->team.transport.size);
    int64_t samples = data_samples(f->validation.data);
    union {
        tally sums;
        double numbers[sizeof(tally) / sizeof(double)];
    } all;
    TRY(model_clear_tally(model, TALLY_EVALUATION));
    TRY(evaluate_part(f, samples * rank / ranks, samples * (rank + 1) / ranks));
    TRY(model_read_tally(model, TALLY_EVALUATION, &all.sums));
    TRY(wick_sync(model));
    TRY(team_sum(model, all.numbers, COUNT_OF(all.numbers)));
    *metrics = metrics_of(all.sums);
    return WICK_OK;
}

static wick_status time_copies(const feeds *f, double *rate) {
    enum { ROUNDS = 4, COPIES = 8 };
    const streamer *s = f->streamer;
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        double start = host_seconds();
        for (int copy = 0; copy < COPIES; copy++) {
            TRY(s->device->calls->conveyor.claim(s->device, s->conveyor));
            TRY(s->device->calls->conveyor.send(s->device, s->conveyor, &(parcel){0, SLOT_BYTES}, 1));
        }
        TRY(wick_sync(f->model));
        best = fmax(best, (double)COPIES * SLOT_BYTES / (host_seconds() - start));
    }
    *rate = best;
    return WICK_OK;
}

wick_status wick_measure_copy_rate(wick_model *model, double *rate) {
    REQUIRE(model);
    REQUIRE(rate);
    *rate = INFINITY;
    if (model->device->ordinal < 0) return WICK_OK;
    feeds f = {model};
    wick_status status = take_streamer(&f, SLOT_BYTES);
    if (!status) status = time_copies(&f, rate);
    streamer_close(f.streamer);
    return status;
}
