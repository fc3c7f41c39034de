/* Assembles the program for a request from its forward, backward and update parts, and has it planned. */
#include "graph/repeats.h"
#include "model/assembly.h"
#include "model/quantized.h"

#include <stdlib.h>

static int output_binding(const lowering *l, int output) { return l->model->graph->inputs.count + output; }

static void emit_stores(lowering *l) {
    program *p = l->program;
    for (int i = 0; i < l->request->output_count; i++) {
        value_id x = l->outputs[i];
        if (l->request->form == WICK_PROBABILITIES)
            x = program_emit(p, (op){OP_SOFTMAX, {x}, .out = {program_value_like(p, x)}});
        if (l->request->form == WICK_CLASSES)
            x = program_emit(p, (op){OP_ARGMAX, {x}, .out = {program_integers(p, value_of(p, x)->rows)}});
        program_emit(p, (op){OP_STORE, {x}, .index = output_binding(l, i)});
    }
}

/* The next token goes where the next step will find it. */
static void emit_drawing(lowering *l) {
    program *p = l->program;
    const request *r = l->request;
    value_id scores = l->outputs[0];
    int64_t rows = value_of(p, scores)->rows;
    if (rows > 1) scores = program_gather(p, scores, program_positions(p, 1, 1, rows - 1, false), r->outputs[0]);
    op draw = {r->top_k > 1 ? OP_SAMPLE : OP_ARGMAX,
               {scores},
               {program_integers(p, 1)},
               .index = r->top_k,
               .scalar = {r->inverse_temperature}};
    value_id results[] = {program_emit(p, draw), scores};
    for (int i = 0; r->top_k && i < r->output_count; i++)
        program_emit(p, (op){OP_STORE, {results[i]}, .variant = true, .index = output_binding(l, i)});
    p->loads_own_stores = true;
}

static bool has_something_to_record(const op *o) {
    return o->kind == OP_BLEND || o->kind == OP_GATHER || o->kind == OP_MASK || o->kind == OP_PICK ||
           (o->kind == OP_ATTENTION && o->in[ATTENTION_LENGTHS]);
}

static void emit_finish(lowering *l, tally_slot slot) {
    program *p = l->program;
    p->summary.tally = slot;
    p->summary.samples =
        !l->loss_count ? 0 : (uint32_t)(l->request->in_team ? l->request->team_batch : l->request->batch);
    for (const loss_term *loss = l->losses; loss < l->losses + l->loss_count; loss++) {
        program_emit(
            p, (op){OP_TALLY, {loss->rows, loss->hits, loss->counted}, .scalar = {loss->weight, loss->row_count}});
    }
    bool records = l->loss_count || p->summary.is_step;
    FOR_EACH (o, p->ops) records |= has_something_to_record(o);
    if (records) program_emit(p, (op){.kind = OP_FINISH});
}

static void want_parameters(const lowering *l, backward_walk *walk) {
    for (int i = 0; i < parameter_count(l->model); i++)
        if (parameter_at(l->model, i)->trainable) backward_want(walk, l->parameters[i]);
}

static void want_inputs(const lowering *l, backward_walk *walk, uint32_t inputs) {
    for (int position = 0; position < l->model->graph->inputs.count; position++)
        if (inputs >> position & 1) backward_want_input(walk, position);
}

static void seed_losses(const lowering *l, backward_walk *walk) {
    for (int i = 0; i < l->loss_count; i++) backward_add_loss(walk, l->losses[i].rows, l->losses[i].seed);
}

static void seed_outputs(lowering *l, backward_walk *walk, uint32_t outputs) {
    for (int i = 0; i < l->request->output_count; i++) {
        if (!(outputs >> i & 1)) continue;
        value_id x = l->outputs[i];
        op load = {OP_LOAD, .out = {program_value_like(l->program, x)}, .index = output_binding(l, i)};
        backward_add(walk, x, with_loss_scale(l, program_emit(l->program, load)));
    }
}

/* Moves to the tape whatever any backward pass could read. To find that, it builds the fullest one and takes it back.
 * The forward and the backward request both come through here, and so agree on places and types. */
static wick_status lay_out_tape(lowering *l, int64_t *bytes) {
    program *p = l->program;
    const target *t = &l->model->device->target;
    backward_walk walk;
    TRY(backward_begin(&walk, p));
    want_parameters(l, &walk);
    want_inputs(l, &walk, UINT32_MAX);
    seed_losses(l, &walk);
    seed_outputs(l, &walk, UINT32_MAX);
    backward_run(&walk);
    for (int index = walk.op_count; index < p->ops.count; index++)
        for (int i = 0; i < OP_INPUTS; i++) {
            const op *o = &p->ops.items[index];
            value *v = value_of(p, o->in[i]);
            if (!o->in[i] || o->in[i] >= walk.value_count || v->space > SPACE_TAPE) continue;
            v->space = SPACE_TAPE;
            if (op_multiplies(o, i) && !v->type_is_fixed) v->type = t->narrow;
        }
    p->ops.count = walk.op_count;
    p->values.count = walk.value_count;
    backward_end(&walk);
    int64_t guard = t->guard ? GUARD_BYTES : 0;
    *bytes = guard;
    FOR_EACH (v, p->values) {
        if (v->space != SPACE_TAPE) continue;
        v->type_is_fixed = true;
        v->offset = *bytes;
        *bytes += round_up(value_bytes(v), ARENA_ALIGNMENT) + guard;
    }
    return WICK_OK;
}

static void store_input_gradient(lowering *l, backward_walk *walk, int position) {
    program *p = l->program;
    value_id sum = backward_input_gradient(walk, position);
    if (!sum) { /* it is of no consequence */
        wick_shape shape = input_shape(l->model, l->request, position);
        int64_t batch = node_batch(l->model, l->request, l->model->graph->inputs.items[position]);
        sum = program_filled_like(p, program_value(p, batch, shape_size(&shape)), 0);
    }
    program_emit(p, (op){OP_STORE, {without_loss_scale(l, sum)}, .index = position});
}

static wick_status emit_backward(lowering *l, value_id *totals) {
    const request *r = l->request;
    if (!r->seeded_outputs && !l->loss_count)
        return FAIL(WICK_WRONG_ORDER, "wick_backward needs output gradients, since wick_forward computed no loss");
    backward_walk walk;
    TRY(backward_begin(&walk, l->program));
    emit_gradient_factors(l);
    if (r->kind == RUN_STEP || r->parameter_gradients) want_parameters(l, &walk);
    want_inputs(l, &walk, r->input_gradients);
    if (r->seeded_outputs)
        seed_outputs(l, &walk, r->seeded_outputs);
    else
        seed_losses(l, &walk);
    backward_run(&walk);
    for (int position = 0; position < l->model->graph->inputs.count; position++)
        if (r->input_gradients >> position & 1) store_input_gradient(l, &walk, position);
    l->first_collect = l->program->ops.count;
    wick_status status = collect_terms(l, &walk, totals);
    for (int index = 0; r->kind == RUN_BACKWARD && index < walk.op_count; index++)
        l->program->ops.items[index].kind = OP_NONE; /* their results are on the tape */
    backward_end(&walk);
    return status;
}

/* What follows the passes: the team's sums, the update, and the record of the run. */
static wick_status emit_ending(lowering *l, value_id *totals, bool *has_gradient) {
    const request *r = l->request;
    bool updates = r->kind == RUN_UPDATE || (r->kind == RUN_STEP && !r->without_update);
    uint32_t optimizers = r->kind == RUN_STEP ? UINT32_MAX : r->optimizers;
    if (r->without_update) emit_accumulated(l);
    if (r->in_team && updates) TRY(emit_team_gradients(l, optimizers, totals, has_gradient));
    if (r->in_team) emit_team_summary(l);
    if (updates) TRY(emit_updates(l, optimizers, totals, has_gradient));
    emit_finish(l, r->kind == RUN_STEP                                 ? TALLY_TRAINING
                   : r->kind == RUN_EVALUATE || r->kind == RUN_PREDICT ? TALLY_EVALUATION
                                                                       : TALLY_LAST);
    if (updates) repack_trailing(l, totals);
    return WICK_OK;
}

static wick_status assemble(lowering *l, compiled *result, value_id *totals) {
    const request *r = l->request;
    bool has_tape = r->kind == RUN_FORWARD || r->kind == RUN_BACKWARD;
    if (has_tape || r->kind == RUN_STEP) TRY(emit_divisors(l));
    if (has_tape) TRY(lay_out_tape(l, &result->tape_bytes));
    if (r->kind == RUN_STEP || r->kind == RUN_BACKWARD)
        TRY(emit_backward(l, totals));
    else
        (r->kind == RUN_GENERATE ? emit_drawing : emit_stores)(l);
    for (int i = 0; i < parameter_count(l->model); i++)
        result->will_have_gradient[i] = l->model->has_gradient[i] || totals[i];
    if (r->kind != RUN_BACKWARD && r->kind != RUN_GENERATE) TRY(emit_ending(l, totals, result->will_have_gradient));
    result->cache_bytes = l->cache.bytes;
    result->totals_bytes = l->totals_bytes;
    for (int i = 0; i < r->output_count; i++) {
        wick_shape *shape = &result->output_shapes[i];
        *shape = l->shapes[r->outputs[i]];
        if (r->form == WICK_CLASSES && shape->rank) shape->rank--;
    }
    return WICK_OK;
}

static wick_status check_request(const wick_model *model, const request *r) {
    if ((r->kind == RUN_STEP || r->kind == RUN_EVALUATE) && !model->graph->losses.count)
        return REFUSE("the model has no loss");
    for (int i = 0; i < r->output_count; i++)
        if (node_at(model->graph, r->outputs[i])->type->role == ROLE_LABELS)
            return REFUSE("the labels '%s' cannot be an output", node_at(model->graph, r->outputs[i])->name);
    return WICK_OK;
}

static bool only_infers(const request *r) {
    return r->kind == RUN_PREDICT || r->kind == RUN_EVALUATE || r->kind == RUN_GENERATE;
}

wick_status compile_request(wick_model *model, compiled *result) {
    TRY(check_request(model, &result->request));
    program p;
    TRY(program_init(&p, model->device->real));
    lowering l;
    value_id *totals = calloc((size_t)parameter_count(model) + 1, sizeof *totals);
    wick_status status = lower_forward(&l, model, &result->request, &p);
    if (!status) status = totals ? assemble(&l, result, totals) : NO_MEMORY();
    if (!status && model->device->precision == WICK_I8 && only_infers(&result->request)) quantize_products(model, &p);
    if (!status && model->device->target.fuse) remove_repeats(&p);
    if (!status) status = plan_build(&result->plan, &p, &model->device->target);
    lowering_end(&l);
    program_free(&p);
    free(totals);
    return status;
}
