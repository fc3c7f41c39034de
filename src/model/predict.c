/* Prediction and evaluation. Both go through any number of samples in pieces of bounded size. */
#include "core/options.h"
#include "model/model.h"

static wick_status plan_piece(wick_model *model, request r, int64_t samples_left, compiled **result) {
    r.batch = smaller(samples_left, model->inference_batch);
    return model_plan(model, &r, result);
}

static wick_status run_in_pieces(wick_model *model, call *c) {
    for (int64_t left = c->request.batch; left > 0;) {
        compiled *piece;
        TRY(plan_piece(model, c->request, left, &piece));
        int64_t batch = piece->request.batch;
        binding *end = c->bindings + model->graph->inputs.count + c->request.output_count;
        for (binding *b = c->bindings; b < end; b++) b->samples = batch;
        TRY(model_run(model, piece, c, 1));
        left -= batch;
        for (binding *b = c->bindings; left && b < end; b++)
            if (b->data) b->data += batch * b->stride;
    }
    return WICK_OK;
}

wick_status wick_predict(wick_model *model, const wick_buffer *inputs, int input_count, const wick_buffer *outputs,
                         int output_count, wick_prediction form) {
    REQUIRE(model);
    if ((unsigned)form > WICK_CLASSES) return REFUSE("%d is no wick_prediction", form);
    if (output_count < 1) return REFUSE("no output is given");
    call c;
    compiled *first;
    call_begin(model, &c, RUN_PREDICT);
    c.request.form = (int32_t)form;
    TRY(bind_inputs(model, &c, inputs, input_count));
    TRY(request_outputs(model, &c, outputs, output_count));
    TRY(plan_piece(model, c.request, c.request.batch, &first));
    TRY(bind_outputs(model, &c, first, outputs));
    TRY(run_in_pieces(model, &c));
    return model_settle(model, call_waits(model, &c));
}

wick_status wick_output_shape(wick_model *model, const wick_buffer *inputs, int input_count, const char *name,
                              wick_shape *shape) {
    REQUIRE(model);
    REQUIRE(shape);
    call c;
    compiled *first;
    call_begin(model, &c, RUN_PREDICT);
    TRY(bind_inputs(model, &c, inputs, input_count));
    TRY(request_outputs(model, &c, &(wick_buffer){.name = name}, 1));
    TRY(plan_piece(model, c.request, c.request.batch, &first));
    *shape = shape_with_batch(&first->output_shapes[0], c.request.batch);
    return WICK_OK;
}

wick_status wick_evaluate_sized(wick_model *model, const wick_data *data, wick_metrics *metrics, size_t size) {
    REQUIRE(model);
    REQUIRE(data);
    REQUIRE(metrics);
    call c;
    int count;
    const wick_buffer *arrays = wick_data_arrays(data, &count);
    call_begin(model, &c, RUN_EVALUATE);
    TRY(bind_inputs(model, &c, arrays, count));
    TRY(model_clear_tally(model, TALLY_EVALUATION));
    TRY(run_in_pieces(model, &c));
    wick_metrics whole;
    TRY(model_read_tally(model, TALLY_EVALUATION, &whole));
    EXPORT(metrics, size, whole);
    return wick_sync(model);
}
