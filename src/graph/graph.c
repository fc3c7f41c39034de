#include "graph/graph.h"

#include "core/options.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

wick_graph *wick_graph_new(void) {
    wick_graph *graph = calloc(1, sizeof *graph);
    if (!graph) return NULL;
    graph->names = json_object();
    graph->counts = json_object();
    graph->recipe.optimizer = wick_adamw(1e-3);
    if (graph->names && graph->counts) return graph;
    wick_graph_free(graph);
    return NULL;
}

static void node_free(node *n) {
    if (n->memo) n->type->forget(n->memo);
    free(n->config);
    free(n->name);
    free(n->inputs);
}

void wick_graph_free(wick_graph *graph) {
    if (!graph) return;
    FOR_EACH (n, graph->nodes) node_free(n);
    free(graph->nodes.items);
    free(graph->parameters.items);
    free(graph->inputs.items);
    free(graph->outputs.items);
    free(graph->losses.items);
    json_decref(graph->names);
    json_decref(graph->counts);
    free(graph->vocabulary);
    free(graph);
}

bool graph_note(wick_graph *graph, wick_status status) {
    if (graph && !graph->status && status) {
        graph->status = status;
        snprintf(graph->message, sizeof graph->message, "%s", wick_error());
    }
    return graph && !graph->status;
}

wick_status graph_status(const wick_graph *graph) {
    if (!graph) return FAIL(WICK_OUT_OF_MEMORY, "the graph is NULL, as wick_graph_new returns it without memory");
    return graph->status ? FAIL(graph->status, "%s", graph->message) : WICK_OK;
}

int graph_find(const wick_graph *graph, const char *name) {
    json_t *index = json_object_get(graph->names, name);
    return index ? (int)json_integer_value(index) : -1;
}

wick_status name_check(const char *name) {
    if (!name || !*name) return REFUSE("a name is empty");
    if (strnlen(name, MAX_NAME_BYTES + 1) > MAX_NAME_BYTES)
        return REFUSE("the name '%.40s...' is longer than %d bytes", name, MAX_NAME_BYTES);
    for (const char *c = name; *c; c++)
        if (*c == '/' || (unsigned char)*c < ' ' || *c == 0x7f)
            return REFUSE("the name that starts '%.*s' has a '/' or a control character", (int)(c - name), name);
    json_error_t error;
    json_t *text = json_pack_ex(&error, 0, "s", name);
    json_decref(text);
    if (text) return WICK_OK;
    return json_error_code(&error) == json_error_invalid_utf8 ? REFUSE("a name is not valid UTF-8") : NO_MEMORY();
}

static wick_status set_name(wick_graph *graph, node *n, int index, const char *name) {
    TRY(name_check(name));
    int holder = graph_find(graph, name);
    if (holder == index) return WICK_OK;
    if (holder >= 0) return REFUSE("two layers are named '%s'", name);
    char *copy = strdup(name);
    if (!copy || json_object_set_new(graph->names, name, json_integer(index))) {
        free(copy);
        return NO_MEMORY();
    }
    if (n->name) json_object_del(graph->names, n->name);
    free(n->name);
    n->name = copy;
    return WICK_OK;
}

wick_status graph_default_name(wick_graph *graph, const char *type, default_name *name) {
    json_int_t count = json_integer_value(json_object_get(graph->counts, type));
    do snprintf(name->text, sizeof name->text, "%s_%lld", type, ++count);
    while (graph_find(graph, name->text) >= 0);
    return json_object_set_new(graph->counts, type, json_integer(count)) ? NO_MEMORY() : WICK_OK;
}

static wick_status check_node(const wick_graph *graph, wick_node n) {
    return n.id >= 1 && n.id <= graph->nodes.count ? WICK_OK : REFUSE("a node is not one of this graph's");
}

bool graph_has_node(wick_graph *graph, wick_node n) {
    return graph_note(graph, WICK_OK) && graph_note(graph, check_node(graph, n));
}

wick_status infer_same_shape(const layer_query *query, wick_shape *output) {
    *output = query->inputs[0];
    for (int i = 1; i < query->input_count; i++)
        if (!shapes_agree(output, &query->inputs[i]))
            return REFUSE("the shapes %s and %s differ", SHAPE_TEXT(*output), SHAPE_TEXT(query->inputs[i]));
    return WICK_OK;
}

wick_status infer_broadcast(const layer_query *query, wick_shape *output) {
    *output = query->inputs[0];
    for (const wick_shape *input = query->inputs + 1; input < query->inputs + query->input_count; input++) {
        wick_shape joined = shape_of_rank(output, input->rank), other = shape_of_rank(input, output->rank);
        for (int i = 0; i < joined.rank; i++) {
            int64_t own = joined.dims[i], theirs = other.dims[i];
            if (own > 1 && theirs > 1 && own != theirs)
                return REFUSE("the shapes %s and %s differ and do not broadcast", SHAPE_TEXT(*output),
                              SHAPE_TEXT(*input));
            if (own == 1 || theirs > 1) joined.dims[i] = theirs;
        }
        *output = joined;
    }
    return WICK_OK;
}

wick_shape loss_shape(const wick_shape *prediction) {
    wick_shape shape = *prediction;
    if (shape.rank) shape.dims[shape.rank - 1] = 1;
    return shape;
}

wick_status node_infer(const node *n, const layer_query *query, wick_shape *output) {
    wick_status status = n->type->infer(query, output);
    if (!status) status = shape_check(output);
    return status ? FAIL_WITHIN(status, "layer '%s'", n->name) : WICK_OK;
}

static bool reads_scores(const layer_type *type) { return type->label_inputs == 2; }

static wick_status connect_inputs(wick_graph *graph, node *n, const wick_node *inputs, int count, wick_shape *shapes) {
    const layer_type *type = n->type;
    if (count < type->min_inputs || count > type->max_inputs || (count && !inputs))
        return type->min_inputs == type->max_inputs
                   ? REFUSE("it takes %d inputs, not %d", type->min_inputs, count)
                   : REFUSE("it takes %d to %d inputs, not %d", type->min_inputs, type->max_inputs, count);
    n->inputs = calloc((size_t)count + 1, sizeof *n->inputs);
    if (!n->inputs) return NO_MEMORY();
    n->input_count = count;
    for (int i = 0; i < count; i++) {
        TRY(check_node(graph, inputs[i]));
        node *input = node_at(graph, n->inputs[i] = inputs[i].id - 1);
        bool wants_labels = (i < 32 && type->label_inputs >> i & 1) || (type->takes_lengths && i && !input->shape.rank);
        if (wants_labels != (input->type->role == ROLE_LABELS))
            return REFUSE("its input '%s' must %sbe labels or tokens", input->name, wants_labels ? "" : "not ");
        /* Labels take their shape from their first reader: one for each vector of scores. */
        if (wants_labels && reads_scores(type) && !input->is_read && !input->shape.rank && shapes[0].rank) {
            input->shape = shapes[0];
            input->shape.dims[--input->shape.rank] = 0;
        }
        input->is_read = true;
        shapes[i] = input->shape;
        n->sources |= input->sources;
    }
    return type->check_inputs ? type->check_inputs(graph, n->inputs) : WICK_OK;
}

static wick_status check_sharing(const wick_graph *graph, const node *n, const parameter *declared) {
    const sharing *shares = &n->shares;
    if (!(shares->trail >= 0 && shares->trail <= 1)) return REFUSE("trail: %g is outside 0 to 1", shares->trail);
    if (!shares->with.id)
        return shares->detach || shares->trail > 0 ? REFUSE("detach and trail need \"share\"") : WICK_OK;
    const node *other = node_at(graph, shares->with.id - 1);
    for (int i = 0; i < larger(n->parameter_count, other->parameter_count); i++) {
        const parameter *shared =
            other->parameter_count == n->parameter_count ? &graph->parameters.items[other->first_parameter + i] : NULL;
        if (!shared || strcmp(shared->role, declared[i].role) != 0 || shared->taps != declared[i].taps)
            return REFUSE("it cannot share with '%s', which has other parameters", other->name);
        if (!shapes_agree(&shared->shape, &declared[i].shape))
            return REFUSE("it needs a %s of %s, but that of '%s' is %s", shared->role, SHAPE_TEXT(declared[i].shape),
                          other->name, SHAPE_TEXT(shared->shape));
        if (shares->trail > 0 && !shared->trainable)
            return REFUSE("it cannot trail the %s of '%s', which is not trained", shared->role, other->name);
    }
    return WICK_OK;
}

static wick_status attach_parameters(wick_graph *graph, node *n, const wick_shape *shapes) {
    parameter declared[MAX_LAYER_PARAMETERS] = {0};
    layer_query query = {n->type, n->config, shapes, n->input_count};
    n->parameter_count = n->type->declare ? n->type->declare(&query, declared) : 0;
    for (int i = 0; i < n->parameter_count; i++) TRY(shape_check(&declared[i].shape));
    TRY(check_sharing(graph, n, declared));
    const node *other = n->shares.with.id ? node_at(graph, n->shares.with.id - 1) : NULL;
    bool borrows = other && n->shares.trail == 0;
    n->owner = borrows ? other->owner : graph->nodes.count;
    n->first_parameter = borrows ? other->first_parameter : graph->parameters.count;
    for (int i = 0; i < n->parameter_count; i++) {
        if (borrows) {
            graph->parameters.items[n->first_parameter + i].packed |= declared[i].packed;
            continue;
        }
        parameter own = other ? graph->parameters.items[other->first_parameter + i] : declared[i];
        own.node = n->owner;
        own.packed = declared[i].packed;
        own.trainable &= !other;
        own.trail = n->shares.trail;
        if (!other) own.leader = graph->parameters.count;
        if (!LIST_PUSH(graph->parameters, own)) return NO_MEMORY();
    }
    return WICK_OK;
}

/* Each node keeps a copy of its lists, so a short description that repeats one could ask for any amount. */
static wick_status count_list_values(wick_graph *graph, const field *fields, const void *config) {
    for (const field *f = fields; f && f->key; f++)
        if (f->kind == FIELD_NUMBERS)
            graph->list_values += ((const number_list *)((const char *)config + f->offset))->count;
    if (graph->list_values <= MAX_LIST_VALUES) return WICK_OK;
    return REFUSE("a graph's lists may hold up to %d numbers in all", MAX_LIST_VALUES);
}

static void join_branches(wick_graph *graph, uint32_t sources) {
    uint32_t joined = sources;
    for (int i = 0; i < MAX_SOURCES; i++)
        if (sources >> i & 1) joined |= graph->branches[i];
    for (int i = 0; i < MAX_SOURCES; i++)
        if (joined >> i & 1) graph->branches[i] = joined;
}

static wick_status build_node(wick_graph *graph, node *n, const void *config, const wick_node *inputs, int count,
                              const char *name) {
    if (graph->nodes.count == MAX_NODES) return REFUSE("a graph may have up to %d layers", MAX_NODES);
    default_name usual;
    if (!name) TRY(graph_default_name(graph, n->type->name, &usual));
    TRY(set_name(graph, n, graph->nodes.count, name ? name : usual.text));
    wick_shape shapes[MAX_NODE_INPUTS] = {{0}};
    wick_status status = fields_check(n->type->fields, config);
    if (!status) status = count_list_values(graph, n->type->fields, config);
    if (!status) status = connect_inputs(graph, n, inputs, count, shapes);
    if (status) return FAIL_WITHIN(status, "layer '%s'", n->name);
    n->config = fields_clone(n->type->fields, config, n->type->config_size);
    if (!n->config) return NO_MEMORY();
    TRY(node_infer(n, &(layer_query){n->type, n->config, shapes, count}, &n->shape));
    status = attach_parameters(graph, n, shapes);
    if (status) return FAIL_WITHIN(status, "layer '%s'", n->name);
    bool is_input = n->type->role == ROLE_INPUT || n->type->role == ROLE_LABELS;
    if (is_input) n->sources = 1u << graph->inputs.count % MAX_SOURCES; /* a model refuses more */
    join_branches(graph, n->sources);
    if (is_input && !LIST_PUSH(graph->inputs, graph->nodes.count)) return NO_MEMORY();
    return LIST_PUSH(graph->nodes, *n) ? WICK_OK : NO_MEMORY();
}

wick_node graph_add_sharing(wick_graph *graph, const layer_type *type, const void *config, const wick_node *inputs,
                            int count, const char *name, sharing shares) {
    node n = {.type = type, .shares = shares};
    if (graph_note(graph, WICK_OK) && graph_note(graph, build_node(graph, &n, config, inputs, count, name)))
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the graph has taken over the memory
        return (wick_node){graph->nodes.count};
    node_free(&n);
    return (wick_node){0};
}

wick_node graph_add(wick_graph *graph, const layer_type *type, const void *config, const wick_node *inputs, int count,
                    const char *name) {
    wick_node added = graph_add_sharing(graph, type, config, inputs, count, name, (sharing){0});
    return type->role == ROLE_LOSS ? wick_minimize(graph, added, 1) : added;
}

wick_node wick_name(wick_graph *graph, wick_node node, const char *name) {
    if (graph_has_node(graph, node)) graph_note(graph, set_name(graph, node_at(graph, node.id - 1), node.id - 1, name));
    return node;
}

wick_node wick_output(wick_graph *graph, wick_node node) {
    if (graph_has_node(graph, node) && !LIST_PUSH(graph->outputs, node.id - 1)) graph_note(graph, NO_MEMORY());
    return node;
}

static wick_status set_loss_weight(wick_graph *graph, int index, double weight) {
    node *n = node_at(graph, index);
    if (!(fabs(weight) <= FLT_MAX)) return REFUSE("layer '%s': the loss weight is not finite", n->name);
    if (n->type->role == ROLE_LABELS) return REFUSE("the labels '%s' cannot be a loss", n->name);
    int kept = 0;
    FOR_EACH (loss, graph->losses)
        if (*loss != index) graph->losses.items[kept++] = *loss;
    graph->losses.count = kept;
    n->loss_weight = weight;
    if (weight == 0) return WICK_OK;
    if (!LIST_PUSH(graph->losses, index)) return NO_MEMORY();
    /* In the order of the nodes, as a copy of the graph will have them. */
    for (int *at = &graph->losses.items[kept]; at > graph->losses.items && at[-1] > index; at--) {
        at[0] = at[-1];
        at[-1] = index;
    }
    return WICK_OK;
}

wick_node wick_minimize(wick_graph *graph, wick_node node, double weight) {
    if (graph_has_node(graph, node)) graph_note(graph, set_loss_weight(graph, node.id - 1, weight));
    return node;
}

int node_labels(const wick_graph *graph, const node *n) {
    for (int i = 0; i < n->input_count; i++)
        if (node_at(graph, n->inputs[i])->type->role == ROLE_LABELS) return n->inputs[i];
    return -1;
}

int64_t node_label_limit(const wick_graph *graph, const node *n) {
    if (reads_scores(n->type)) return shape_last(&node_at(graph, n->inputs[0])->shape);
    if (n->type->takes_lengths) return node_at(graph, n->inputs[n->input_count - 2])->shape.dims[0];
    return graph->parameters.items[n->first_parameter].shape.dims[0];
}

const node *graph_find_means(const wick_graph *graph, bool on_gpu, layer_means means) {
    FOR_EACH (n, graph->nodes)
        if ((on_gpu ? n->type->on_gpu : n->type->on_cpu) == means) return n;
    return NULL;
}

wick_status graph_check_device(const wick_graph *graph, bool on_gpu) {
    const node *n = graph_find_means(graph, on_gpu, NOT_AT_ALL);
    if (!n) return WICK_OK;
    return REFUSE("layer '%s' cannot run on %s, since its type '%s' was registered without code for that", n->name,
                  on_gpu ? "a GPU" : "the CPU", n->type->name);
}

void graph_mark_ancestors(const wick_graph *graph, bool *marked) {
    for (int index = graph->nodes.count - 1; index >= 0; index--)
        for (int i = 0; marked[index] && i < node_at(graph, index)->input_count; i++)
            marked[node_at(graph, index)->inputs[i]] = true;
}

/* `twins` maps each node to its counterpart, where it has one. */
static wick_node reapply(wick_graph *graph, int from, int to, wick_reuse_options how, wick_node *twins,
                         bool *leads_on) {
    leads_on[to] = true;
    graph_mark_ancestors(graph, leads_on);
    for (int index = from + 1; index <= to; index++) {
        node n = *node_at(graph, index);
        wick_node inputs[MAX_NODE_INPUTS];
        bool depends = false;
        for (int i = 0; i < n.input_count; i++) {
            depends |= twins[n.inputs[i]].id != 0;
            inputs[i] = twins[n.inputs[i]].id ? twins[n.inputs[i]] : (wick_node){n.inputs[i] + 1};
        }
        if (!depends || !leads_on[index]) continue;
        sharing shares = {{index + 1}, how.detach || n.shares.detach, how.trail};
        twins[index] = graph_add_sharing(graph, n.type, n.config, inputs, n.input_count, NULL, shares);
        wick_minimize(graph, twins[index], n.loss_weight);
    }
    if (!twins[to].id)
        graph_note(graph, REFUSE("wick_reapply: '%s' does not depend on '%s'", node_at(graph, to)->name,
                                 node_at(graph, from)->name));
    return twins[to];
}

wick_node wick_reuse_sized(wick_graph *graph, wick_node from, wick_node to, wick_node input,
                           const wick_reuse_options *options, size_t size) {
    wick_node result = {0};
    wick_reuse_options how;
    graph_note(graph, IMPORT(how, options, size));
    if (!graph_has_node(graph, from) || !graph_has_node(graph, to) || !graph_has_node(graph, input)) return result;
    wick_node *twins = calloc((size_t)graph->nodes.count, sizeof *twins);
    bool *leads_on = calloc((size_t)graph->nodes.count, sizeof *leads_on);
    if (twins && leads_on) {
        twins[from.id - 1] = input;
        result = reapply(graph, from.id - 1, to.id - 1, how, twins, leads_on);
    } else {
        graph_note(graph, NO_MEMORY());
    }
    free(twins);
    free(leads_on);
    return result;
}

wick_node wick_reapply(wick_graph *graph, wick_node from, wick_node to, wick_node input) {
    return wick_reuse(graph, from, to, input, NULL);
}

static int default_output(const wick_graph *graph) {
    FOR_EACH (loss, graph->losses)
        if (node_at(graph, *loss)->type->role == ROLE_LOSS) return node_at(graph, *loss)->inputs[0];
    return graph->nodes.count - 1;
}

wick_status graph_seal(wick_graph **copy, const wick_graph *graph) {
    TRY(graph_status(graph));
    if (!graph->nodes.count) return REFUSE("the graph has no layers");
    if (graph->losses.count > MAX_LOSSES) return REFUSE("a graph may have up to %d losses", MAX_LOSSES);
    wick_graph *sealed = *copy = wick_graph_new();
    if (!sealed) return NO_MEMORY();
    sealed->recipe = graph->recipe;
    if (graph->vocabulary) sealed->vocabulary = strdup(graph->vocabulary);
    if (graph->vocabulary && !sealed->vocabulary) return NO_MEMORY();
    FOR_EACH (n, graph->nodes) {
        wick_node inputs[MAX_NODE_INPUTS];
        for (int i = 0; i < n->input_count; i++) inputs[i].id = n->inputs[i] + 1;
        wick_node added = graph_add_sharing(sealed, n->type, n->config, inputs, n->input_count, n->name, n->shares);
        if (n->loss_weight != 0) wick_minimize(sealed, added, n->loss_weight);
    }
    FOR_EACH (output, graph->outputs) wick_output(sealed, (wick_node){*output + 1});
    if (!graph->outputs.count) wick_output(sealed, (wick_node){default_output(graph) + 1});
    return graph_status(sealed);
}
