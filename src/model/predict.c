/* Prediction and evaluation. Both go through any number of samples in pieces of bounded size. */
#include "model/predict.h"

#include "core/options.h"
#include "device/float_mode.h"
#include "model/data.h"

#include <stdlib.h>

static wick_status plan_piece(wick_model *model, request r, int64_t samples_left, compiled **result) {
    r.batch = smaller(samples_left, model->inference_batch);
    return model_plan(model, &r, result);
}

wick_status run_in_pieces(wick_model *model, call *c) {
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
    TRY(data_require_arrays(data));
    REQUIRE(metrics);
    call c;
    int count;
    const wick_buffer *arrays = wick_data_arrays(data, &count);
    call_begin(model, &c, RUN_EVALUATE);
    TRY(bind_inputs(model, &c, arrays, count));
    TRY(model_clear_tally(model, TALLY_EVALUATION));
    TRY(run_in_pieces(model, &c));
    tally sums;
    TRY(model_read_tally(model, TALLY_EVALUATION, &sums));
    wick_metrics whole = metrics_of(sums);
    EXPORT(metrics, size, whole);
    return model_settle(model, true);
}

wick_status visit_values(wick_model *model, const wick_data *data, const int *nodes, int count, value_visitor visit,
                         void *user) {
    enum { PIECE_VALUES = 1 << 20 };
    wick_buffer inputs[MAX_INPUTS], outputs[MAX_OUTPUTS];
    wick_shape shape;
    TRY(wick_output_shape(model, data->arrays.items, data->arrays.count, node_at(model->graph, nodes[0])->name,
                          &shape));
    int64_t samples = shape.dims[0], size = shape_size_from(&shape, 1),
            piece = smaller(samples, divide_up(PIECE_VALUES, size));
    double *values = malloc((size_t)(count * piece * size) * sizeof *values);
    wick_status status = values ? WICK_OK : NO_MEMORY();
    for (int64_t first = 0; !status && first < samples; first += piece) {
        shape.dims[0] = smaller(piece, samples - first);
        data_slice(data, first, shape.dims[0], inputs);
        for (int i = 0; i < count; i++)
            outputs[i] = (wick_buffer){node_at(model->graph, nodes[i])->name, values + i * shape.dims[0] * size, shape,
                                       WICK_FLOAT64};
        status = wick_predict(model, inputs, data->arrays.count, outputs, count, WICK_RAW);
        float_mode hosts = float_mode_enter(); /* the values may be Inf, and the host may trap on that */
        if (!status) visit(values, shape.dims[0] * size, user);
        float_mode_leave(hosts);
    }
    free(values);
    return status;
}
