/* Generating tokens. The prompt and all that follows it lie in one array on the device, in which each step finds its
 * input at the clock's position and leaves its result, so the host has nothing to do between two tokens. */
#include "core/options.h"
#include "layers/layers.h"
#include "model/language.h"

#include <float.h>
#include <inttypes.h>

enum { MAX_GENERATED = 1 << 30 };

wick_status find_language(const wick_model *model, language *found) {
    const wick_graph *graph = model->graph;
    FOR_EACH (n, graph->nodes) {
        if (n->type != &embedding_layer || !node_context(node_at(graph, n->inputs[0]))) continue;
        *found = (language){0, graph_context(graph), node_label_limit(graph, n)};
        found->is_bytes = found->vocabulary == 256 && !graph->vocabulary;
        return find_input(model, node_at(graph, n->inputs[0])->name, 0, &found->input);
    }
    return REFUSE("the model has no embedding of a sequence of tokens");
}

wick_status check_tokens(const int32_t *tokens, int64_t count, int64_t vocabulary) {
    for (int64_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocabulary)
            return FAIL(WICK_BAD_LABEL, "token %d is outside the vocabulary of %" PRId64 ", 0 to %" PRId64, tokens[i],
                        vocabulary, vocabulary - 1);
    return WICK_OK;
}

typedef struct {
    wick_model *model;
    language language;
    wick_generate_options options;
    int64_t prompt_length, total;
    char *tokens, *scores; /* on the device, a row for each position */
} generation;

static binding rows_from(const generation *g, char *first, int64_t size, int64_t stride, wick_type type,
                         bool is_output) {
    return (binding){first, g->total, size, stride * 4, type, g->model->device->ordinal < 0, is_output};
}

/* Runs the steps that each read `window` tokens and end before the positions from `first` to `end`. */
static wick_status run_positions(const generation *g, int64_t first, int64_t end, int64_t window, bool draws) {
    wick_model *model = g->model;
    int64_t vocabulary = g->language.vocabulary,
            top_k = g->options.top_k ? smaller(g->options.top_k, vocabulary) : vocabulary;
    if (first >= end) return WICK_OK;
    call c;
    call_begin(model, &c, RUN_GENERATE);
    request *r = &c.request;
    r->batch = 1;
    r->inputs = 1u << g->language.input;
    r->cached = first <= g->language.context;
    r->top_k = draws ? (int32_t)top_k : 0;
    r->inverse_temperature = draws ? (float)(1 / g->options.temperature) : 0;
    r->output_count = draws && g->scores ? 2 : 1;
    for (int i = 0; i < r->output_count; i++) r->outputs[i] = model->graph->outputs.items[0];
    for (int i = 0; i < MAX_VARIABLE_DIMENSIONS; i++) r->lengths[i] = (int32_t)window;
    binding *outputs = c.bindings + model->graph->inputs.count;
    c.bindings[g->language.input] = rows_from(g, g->tokens, window, 1, WICK_INT32, false);
    outputs[0] = rows_from(g, g->tokens + window * 4, 1, 1, WICK_INT32, true);
    if (g->scores)
        outputs[1] = rows_from(g, g->scores + window * vocabulary * 4, vocabulary, vocabulary, WICK_FLOAT32, true);
    c.order = (sample_order){MAX_GENERATED, 1, false};
    c.clock = &(run_clock){.seed = g->options.seed, .draws = (uint64_t)first, .position = (uint64_t)(first - window)};
    compiled *plan_for_call;
    TRY(model_plan(model, r, &plan_for_call));
    return model_run(model, plan_for_call, &c, end - first);
}

static wick_status run_generation(generation *g, const int32_t *prompt, int32_t *tokens) {
    device *d = g->model->device;
    int64_t start = g->prompt_length, count = g->total - start, context = g->language.context,
            row = g->language.vocabulary * 4;
    binding given = bytes_binding(prompt, start * 4, true);
    TRY(d->calls->allocate(d, g->total * 4, &g->tokens));
    if (g->options.scores) TRY(d->calls->allocate(d, g->total * row, &g->scores));
    TRY(d->calls->upload(d, g->tokens, &given));
    /* Even a prompt that is too long for the cache takes one such step, which refuses a model that sees the future. */
    TRY(run_positions(g, 1, start <= context ? start : 2, 1, false));
    TRY(run_positions(g, start, smaller(g->total, context + 1), 1, true));
    TRY(run_positions(g, larger(start, context + 1), g->total, context, true));
    if (g->scores) TRY(d->calls->download(d, g->options.scores, g->scores + start * row, count * row));
    TRY(d->calls->download(d, tokens, g->tokens + start * 4, count * 4));
    return wick_sync(g->model);
}

wick_status wick_generate_sized(wick_model *model, const int32_t *prompt, int64_t prompt_length, int32_t *tokens,
                                int64_t count, const wick_generate_options *options, size_t size) {
    REQUIRE(model);
    REQUIRE(prompt);
    REQUIRE(tokens);
    generation g = {model, .prompt_length = prompt_length};
    TRY(IMPORT(g.options, options, size));
    TRY(find_language(model, &g.language));
    if (g.options.temperature == 0) g.options.temperature = 1;
    if (!(g.options.temperature >= 1e-9 && g.options.temperature <= FLT_MAX) || g.options.top_k < 0)
        return REFUSE("the temperature must be 1e-9 or more, and top_k must not be negative");
    if (prompt_length < 1 || count < 1 || count > MAX_GENERATED - prompt_length)
        return REFUSE("a prompt and what follows it need a token each, and may have %d together", MAX_GENERATED);
    const node *scores = node_at(model->graph, model->graph->outputs.items[0]);
    if (scores->shape.rank != 2 || scores->shape.dims[1] != g.language.vocabulary)
        return REFUSE("the output '%s' is %s, not a score for each of %" PRId64 " tokens at each position",
                      scores->name, SHAPE_TEXT(scores->shape), g.language.vocabulary);
    TRY(check_tokens(prompt, prompt_length, g.language.vocabulary));
    g.total = prompt_length + count;
    wick_status status = run_generation(&g, prompt, tokens);
    model->device->calls->release(model->device, g.tokens);
    model->device->calls->release(model->device, g.scores);
    return status;
}
