/* Training one batch at a time: in one call, or in three. */
#include "core/options.h"
#include "model/team.h"

static wick_status plan_and_run(wick_model *model, call *c) {
    compiled *plan_for_call;
    TRY(model_plan(model, &c->request, &plan_for_call));
    TRY(model_run(model, plan_for_call, c, 1));
    return model_settle(model, call_waits(model, c));
}

wick_status check_can_accumulate(const wick_model *model) {
    if (model->is_accumulating || !has_any_gradient(model)) return WICK_OK;
    return FAIL(WICK_WRONG_ORDER, "a batch cannot be weighed against gradients that wick_accumulate did not make; "
                                  "apply or clear those first");
}

static wick_status step(wick_model *model, const wick_buffer *inputs, int count, bool without_update) {
    if (without_update) TRY(check_can_accumulate(model));
    call c;
    call_begin(model, &c, RUN_STEP);
    c.request.without_update = without_update;
    TRY(bind_inputs(model, &c, inputs, count));
    TRY(check_batch_limit(model, c.request.batch));
    TRY(team_join_batches(model, &c.request));
    return plan_and_run(model, &c);
}

wick_status wick_step(wick_model *model, const wick_buffer *inputs, int count) {
    REQUIRE(model);
    return team_conclude(model, step(model, inputs, count, false));
}

wick_status wick_accumulate(wick_model *model, const wick_buffer *inputs, int count) {
    REQUIRE(model);
    return team_conclude(model, step(model, inputs, count, true));
}

wick_status wick_last_metrics_sized(wick_model *model, wick_metrics *metrics, size_t size) {
    REQUIRE(model);
    REQUIRE(metrics);
    tally sums;
    TRY(model_read_tally(model, TALLY_LAST, &sums));
    wick_metrics whole = metrics_of(sums);
    if (!whole.samples) return FAIL(WICK_WRONG_ORDER, "no step has computed a loss yet");
    EXPORT(metrics, size, whole);
    return model_settle(model, true);
}

static wick_status forward(wick_model *model, wick_mode mode, const wick_buffer *inputs, int input_count,
                           const wick_buffer *outputs, int output_count) {
    if ((unsigned)mode > WICK_EVAL) return REFUSE("the mode is neither WICK_TRAIN nor WICK_EVAL");
    call c;
    compiled *plan_for_call;
    call_begin(model, &c, RUN_FORWARD);
    c.request.training = mode == WICK_TRAIN;
    TRY(bind_inputs(model, &c, inputs, input_count));
    TRY(check_batch_limit(model, c.request.batch));
    TRY(request_outputs(model, &c, outputs, output_count));
    TRY(team_join_batches(model, &c.request));
    TRY(model_plan(model, &c.request, &plan_for_call));
    TRY(bind_outputs(model, &c, plan_for_call, outputs));
    return plan_and_run(model, &c);
}

wick_status wick_forward(wick_model *model, wick_mode mode, const wick_buffer *inputs, int input_count,
                         const wick_buffer *outputs, int output_count) {
    REQUIRE(model);
    return team_conclude(model, forward(model, mode, inputs, input_count, outputs, output_count));
}

static wick_status bind_output_gradient(wick_model *model, call *c, const wick_shape *shapes,
                                        const wick_buffer *gradient, int position) {
    const request *r = &c->request;
    int output = gradient->name ? 0 : position, wanted = gradient->name ? graph_find(model->graph, gradient->name) : -1;
    while (gradient->name && output < r->output_count && r->outputs[output] != wanted) output++;
    if (output >= r->output_count && gradient->name)
        return REFUSE("'%.300s' was no output of wick_forward", gradient->name);
    if (output >= r->output_count) return REFUSE("there are more gradients than wick_forward had outputs");
    c->request.seeded_outputs |= 1u << output;
    return bind_shaped(model, c, model->graph->inputs.count + output, gradient, &shapes[output], r->outputs[output],
                       false);
}

static wick_status bind_input_gradient(wick_model *model, call *c, const wick_buffer *gradient, int position) {
    int input;
    TRY(find_input(model, gradient->name, position, &input));
    const node *n = node_at(model->graph, model->graph->inputs.items[input]);
    if (n->type->role == ROLE_LABELS) return REFUSE("the labels '%s' have no gradient", n->name);
    if (!(c->request.inputs >> input & 1)) return REFUSE("'%s' was no input of wick_forward", n->name);
    wick_shape shape = input_shape(model, &c->request, input);
    c->request.input_gradients |= 1u << input;
    return bind_shaped(model, c, input, gradient, &shape, model->graph->inputs.items[input], true);
}

static wick_status backward(wick_model *model, wick_backward_mode mode, const wick_buffer *output_gradients,
                            int output_count, const wick_buffer *input_gradients, int input_count) {
    if ((unsigned)mode > WICK_INPUT_GRADIENTS_ONLY) return REFUSE("%d is no wick_backward_mode", mode);
    if (!model->forward.valid)
        return FAIL(WICK_WRONG_ORDER, "wick_backward needs a wick_forward since the weights last changed");
    TRY(check_list(output_gradients, output_count));
    TRY(check_list(input_gradients, input_count));
    call c;
    compiled *earlier;
    TRY(model_plan(model, &model->forward.request, &earlier));
    call_begin(model, &c, RUN_BACKWARD);
    c.request = earlier->request;
    c.request.kind = RUN_BACKWARD;
    c.request.parameter_gradients = mode == WICK_ALL_GRADIENTS;
    for (int i = 0; i < output_count; i++)
        TRY(bind_output_gradient(model, &c, earlier->output_shapes, &output_gradients[i], i));
    for (int i = 0; i < input_count; i++) TRY(bind_input_gradient(model, &c, &input_gradients[i], i));
    return plan_and_run(model, &c);
}

wick_status wick_backward(wick_model *model, wick_backward_mode mode, const wick_buffer *output_gradients,
                          int output_count, const wick_buffer *input_gradients, int input_count) {
    REQUIRE(model);
    return team_conclude(model, backward(model, mode, output_gradients, output_count, input_gradients, input_count));
}

static wick_status update(wick_model *model, const char *optimizer) {
    call c;
    call_begin(model, &c, RUN_UPDATE);
    c.request.in_team = is_in_team(model);
    TRY(optimizer_mask(model, optimizer, &c.request.optimizers));
    bool takes_any = false, takes_all = true;
    for (int i = 0; i < parameter_count(model); i++) {
        takes_any |= model->has_gradient[i] && belongs_to(model, i, c.request.optimizers);
        takes_all &= !model->has_gradient[i] || belongs_to(model, i, c.request.optimizers);
    }
    if (!takes_any) return FAIL(WICK_WRONG_ORDER, "wick_update needs gradients from wick_backward or wick_accumulate");
    if (takes_all && !c.request.in_team && model->run_after_backward == model->clock.run) c.request.ends_backward = 1;
    return plan_and_run(model, &c);
}

wick_status wick_update(wick_model *model, const char *optimizer) {
    REQUIRE(model);
    return team_conclude(model, update(model, optimizer));
}

wick_status wick_clear_gradients(wick_model *model, const char *optimizer) {
    REQUIRE(model);
    uint32_t optimizers;
    TRY(optimizer_mask(model, optimizer, &optimizers));
    model_clear_gradients(model, optimizers);
    return WICK_OK;
}
