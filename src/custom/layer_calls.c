/* A user's layer as OP_CALLs, whose `index` is the batch and whose scalar0 is 1 in training. */
#include "custom/layer.h"
#include "layers/layers.h"
#include "plan/run.h"

#include <stdlib.h>
#include <string.h>

enum { USUAL_BLOCK_THREADS = 256 };

_Static_assert((int)LAYER_OUTPUT == (int)CALL_RESULT && (int)LAYER_OUTPUT_GRADIENT == (int)CALL_GRADIENT,
               "operands keep their places");
_Static_assert(sizeof(layer_argument) <= sizeof((callee_kernel *)0)->argument, "the argument is too large");

typedef struct site site;

/* One direction of a site. */
typedef struct {
    callee callee;
    site *site;
    const char *word;    /* "forward" or "backward" */
    wick_kernel *kernel; /* NULL until a GPU first runs it */
} pass;

/* A node in one form. A model's graph is its own, so all of a site's calls are on one device. */
struct site {
    layer_form form;
    const node *node;
    pass forward, backward;
    char backward_name[MAX_NAME_BYTES + sizeof " backward"];
    site *next;
};

static const wick_layer_definition *definition_of(const site *s) {
    return &((const custom_type *)s->node->type)->definition;
}

static const double *settings_of(const site *s) { return ((const custom_config *)s->node->config)->settings; }

static bool is_backward(const op *o) { return o->in[CALL_GRADIENT] != 0; }

static void find_operands(const op *o, value_id *operands) {
    memcpy(operands, o->in, sizeof o->in);
    if (!is_backward(o)) operands[LAYER_OUTPUT] = o->out[0];
    for (int i = 0, written = 0; i < CALL_OPERANDS; i++)
        operands[FIRST_GRADIENT + i] = o->variant >> i & 1 ? o->out[written++] : 0;
}

static wick_operand *operand_at(wick_layer_call *call, int place) {
    if (place < FIRST_PARAMETER) return &call->inputs[place];
    if (place < LAYER_OUTPUT) return &call->parameters[place - FIRST_PARAMETER];
    if (place < FIRST_GRADIENT) return place == LAYER_OUTPUT ? &call->output : &call->output_gradient;
    place -= FIRST_GRADIENT;
    return place < FIRST_PARAMETER ? &call->input_gradients[place]
                                   : &call->parameter_gradients[place - FIRST_PARAMETER];
}

static void describe_operands(const site *s, const program *p, const op *o, const run_context *run,
                              wick_layer_call *call) {
    value_id operands[LAYER_OPERANDS];
    find_operands(o, operands);
    *call = (wick_layer_call){
        .batch = o->index, .training = o->scalar[0] != 0, .settings = settings_of(s), .user = definition_of(s)->user};
    for (int place = 0; place < LAYER_OPERANDS; place++) {
        const value *v = value_of(p, operands[place]);
        if (operands[place])
            *operand_at(call, place) =
                (wick_operand){value_address(p, run, operands[place]), v->rows, v->cols, v->stride,
                               *operand_shape(&s->form, place),        v->type};
    }
}

static wick_status naming_the_layer(const pass *own, wick_status status) {
    return status ? FAIL_WITHIN(status, "layer '%s', %s", own->site->node->name, own->word) : WICK_OK;
}

static wick_status call_function(const program *p, const op *o, const run_context *run, void *stream) {
    const pass *own = (const pass *)o->callee;
    const wick_layer_definition *d = definition_of(own->site);
    wick_layer_function functions[2][2] = {{d->cpu_forward, d->cpu_backward}, {d->gpu_forward, d->gpu_backward}};
    wick_layer_call call;
    describe_operands(own->site, p, o, run, &call);
    call.stream = stream;
    error_set("its function failed");
    return naming_the_layer(own, functions[stream != NULL][is_backward(o)](&call));
}

static wick_status load_kernel(pass *own, int gpu) {
    const site *s = own->site;
    char *source;
    TRY(custom_source((const custom_type *)s->node->type, &s->form, settings_of(s), &source));
    wick_status status =
        wick_kernel_compile(&own->kernel, source, own == &s->forward ? "wick_forward" : "wick_backward",
                            &(wick_compile_options){gpu, .options = definition_of(s)->options});
    free(source);
    return status;
}

static int64_t largest_result(const program *p, const op *o) {
    int64_t largest = 1;
    for (int i = 0; i < OP_OUTPUTS; i++)
        largest = larger(largest, value_of(p, o->out[i])->rows * value_of(p, o->out[i])->cols);
    return largest;
}

static wick_status prepare_kernel(const program *p, const op *o, const run_context *run, int gpu,
                                  callee_kernel *ready) {
    const site *s = ((const pass *)o->callee)->site;
    pass *own = (pass *)o->callee;
    if (!own->kernel) TRY(naming_the_layer(own, load_kernel(own, gpu)));
    wick_layer_call call;
    describe_operands(s, p, o, run, &call);
    layer_argument argument = {.batch = call.batch, .training = call.training};
    for (int place = 0; place < LAYER_OPERANDS; place++) {
        argument.operands[place].data = operand_at(&call, place)->data;
        argument.operands[place].rows = operand_at(&call, place)->rows;
    }
    *ready = (callee_kernel){own->kernel, {largest_result(p, o), .block = {USUAL_BLOCK_THREADS}}};
    memcpy(ready->argument, &argument, sizeof argument);
    if (definition_of(s)->choose_launch) definition_of(s)->choose_launch(&call, &ready->launch);
    return naming_the_layer(own, wick_kernel_suggest(own->kernel, &ready->launch));
}

static bool is_same_form(const layer_form *a, const layer_form *b) {
    for (int i = 0; i < COUNT_OF(a->shapes); i++)
        if (!shapes_agree(&a->shapes[i], &b->shapes[i])) return false;
    return a->real == b->real;
}

static site *find_site(node *n, const layer_form *form) {
    site *s = n->memo;
    while (s && !is_same_form(&s->form, form)) s = s->next;
    if (s) return s;
    s = malloc(sizeof *s);
    if (!s) return NULL;
    callee both = {n->name, call_function, n->type->on_gpu == BY_KERNELS ? prepare_kernel : NULL};
    *s = (site){*form, n, {both, s, "forward"}, {both, s, "backward"}, .next = n->memo};
    stpcpy(stpcpy(s->backward_name, n->name), " backward");
    s->backward.callee.name = s->backward_name;
    s->forward.callee.backward = &s->backward.callee;
    return n->memo = s;
}

void custom_forget(void *memo) {
    for (site *s = memo, *next; s; s = next) {
        next = s->next;
        wick_kernel_free(s->forward.kernel);
        wick_kernel_free(s->backward.kernel);
        free(s);
    }
}

/* The values are marked as exact, or the tape would keep those that products read too in 16 bits. */
value_id custom_emit(const layer_call *call, const layer_form *form) {
    program *p = call->program;
    node *n = node_at(call->graph, call->node);
    const site *s = find_site(n, form);
    p->failed |= !s;
    if (!s) return 0;
    op o = {OP_CALL, .out = {program_keep_exact(p, new_output(call))}, .index = (int)call->query.batch,
            .scalar = {call->query.training}, .callee = &s->forward.callee};
    for (int i = 0; i < call->query.input_count; i++) o.in[i] = program_keep_exact(p, call->inputs[i]);
    for (int i = 0; i < n->parameter_count; i++) o.in[FIRST_PARAMETER + i] = call->parameters[i];
    return program_emit(p, o);
}
