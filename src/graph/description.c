#include "graph/description.h"

#include "custom/registry.h"
#include "graph/json_text.h"
#include "layers/blocks.h"
#include "optim/optimizer.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

static const field recipe_fields[] = {{FIELD(recipe, batch, FIELD_INTEGER), 0, INT32_MAX},
                                      {FIELD(recipe, epochs, FIELD_INTEGER), 0, INT32_MAX},
                                      {FIELD(recipe, steps, FIELD_INTEGER), 0, 0x1p53},
                                      {0}};

static const char *const common_keys[] = {"type", "name", "from", "share", "detach", "trail", "loss_weight", NULL};

static bool is_among(const char *name, const char *const *names) {
    while (*names && strcmp(*names, name) != 0) names++;
    return *names != NULL;
}

bool is_common_key(const char *name) { return is_among(name, common_keys); }

bool is_built_in_type(const char *name) {
    for (const block_type *block = block_types; block->name; block++)
        if (!strcmp(name, block->name)) return true;
    return is_among(name, layer_names) || is_among(name, (const char *const[]){"repeat", "residual", NULL});
}

/* One of `types`, which have these names, or one that the program has registered. */
static wick_status read_type(const json_t *name, const char *const *names, const layer_type *const *types,
                             const layer_type **type) {
    int index;
    *type = registry_find(json_string_value(name));
    if (*type) return WICK_OK;
    wick_status status = json_choice(name, names, &index);
    if (!status) *type = types[index];
    bool lacks_hint = status && json_is_string(name) && !strchr(wick_error(), '?');
    return lacks_hint ? FAIL(status, "%s; a program's own types have to be registered first", wick_error()) : status;
}

static wick_node last_node(const wick_graph *graph) { return (wick_node){graph->nodes.count}; }

static wick_status read_node_name(const wick_graph *graph, const json_t *name, wick_node *found) {
    if (!json_is_string(name)) return REFUSE("expected a layer's name in quotes");
    found->id = graph_find(graph, json_string_value(name)) + 1;
    return found->id ? WICK_OK : REFUSE("no earlier layer is named \"%.300s\"", json_string_value(name));
}

/* One name, or a list of names. */
static wick_status read_node_names(const wick_graph *graph, const json_t *names, wick_node *nodes, int *count) {
    if (json_array_size(names) > MAX_NODE_INPUTS) return REFUSE("there may be up to %d names", MAX_NODE_INPUTS);
    *count = json_is_array(names) ? (int)json_array_size(names) : 1;
    for (int i = 0; i < *count; i++)
        TRY(read_node_name(graph, json_is_array(names) ? json_array_get(names, (size_t)i) : names, &nodes[i]));
    return WICK_OK;
}

static wick_status add_layer_from(wick_graph *graph, const layer_type *type, json_t *entry, wick_node previous,
                                  void *config) {
    fields_set_fallbacks(type->fields, config);
    TRY(fields_from_json(type->fields, entry, common_keys, config));
    json_t *name = json_object_get(entry, "name"), *from = json_object_get(entry, "from"),
           *share = json_object_get(entry, "share"), *weight = json_object_get(entry, "loss_weight");
    if (name && !json_is_string(name)) return REFUSE("name: expected text in quotes");
    if (weight && !json_is_number(weight)) return REFUSE("loss_weight: expected a number");

    wick_node inputs[MAX_NODE_INPUTS] = {previous};
    json_t *detach = json_object_get(entry, "detach"), *trail = json_object_get(entry, "trail");
    if (detach && !json_is_boolean(detach)) return REFUSE("detach: expected true or false");
    if (trail && !json_is_number(trail)) return REFUSE("trail: expected a number");
    sharing shares = {.detach = json_is_true(detach), .trail = json_number_value(trail)};
    int count = type->max_inputs ? 1 : 0;
    if (count && !graph->nodes.count) return REFUSE("there is nothing for it to read; give the model an \"input\"");
    wick_status status = from ? read_node_names(graph, from, inputs, &count) : WICK_OK;
    if (status) return FAIL_WITHIN(status, "from");
    status = share ? read_node_name(graph, share, &shares.with) : WICK_OK;
    if (status) return FAIL_WITHIN(status, "share");

    wick_node added = graph_add_sharing(graph, type, config, inputs, count, json_string_value(name), shares);
    if (weight || type->role == ROLE_LOSS) wick_minimize(graph, added, weight ? json_number_value(weight) : 1);
    return graph_status(graph);
}

static wick_status read_single_layer(wick_graph *graph, json_t *entry, wick_node previous) {
    const layer_type *type;
    if (!json_is_object(entry)) return REFUSE("expected an object such as {\"type\": \"relu\"}");
    wick_status status = read_type(json_object_get(entry, "type"), layer_names, layer_types, &type);
    if (status) return FAIL_WITHIN(status, "type");
    void *config = calloc(1, type->config_size + 1);
    if (!config) return NO_MEMORY();
    status = add_layer_from(graph, type, entry, previous, config);
    fields_release(type->fields, config);
    free(config);
    return status;
}

static wick_status read_layers(wick_graph *graph, json_t *layers, const char *key, wick_node *flow, int depth);

static wick_status read_repeat(wick_graph *graph, json_t *entry, wick_node *flow, int depth) {
    static const field times_field[] = {{"times", FIELD_INTEGER, 0, 1, MAX_NODES, .required = true}, {0}};
    int64_t times = 0;
    TRY(fields_from_json(times_field, entry, (const char *const[]){"type", "layers", NULL}, &times));
    TRY(fields_check(times_field, &times));
    if (!json_array_size(json_object_get(entry, "layers"))) return REFUSE("\"layers\" must be a list of one or more");
    while (times--) TRY(read_layers(graph, json_object_get(entry, "layers"), "layers", flow, depth));
    return WICK_OK;
}

/* The shortcut comes first, so that the sum can be fused into the end of the main path. */
static wick_status read_residual(wick_graph *graph, json_t *entry, wick_node *flow, int depth) {
    TRY(fields_from_json(NULL, entry, (const char *const[]){"type", "layers", "shortcut", "name", NULL}, NULL));
    json_t *shortcut = json_object_get(entry, "shortcut"), *name = json_object_get(entry, "name");
    wick_node skipped = *flow;
    if (shortcut) TRY(read_layers(graph, shortcut, "shortcut", &skipped, depth));
    TRY(read_layers(graph, json_object_get(entry, "layers"), "layers", flow, depth));
    if (!graph_has_node(graph, *flow) || !graph_has_node(graph, skipped)) return graph_status(graph);
    wick_shape shapes[] = {node_at(graph, flow->id - 1)->shape, node_at(graph, skipped.id - 1)->shape}, sum;
    TRY(infer_same_shape(&(layer_query){.inputs = shapes, .input_count = 2}, &sum)); /* a sum would broadcast */
    *flow = wick_add(graph, *flow, skipped);
    if (name) wick_name(graph, *flow, json_string_value(name));
    return graph_status(graph);
}

static wick_status read_block(wick_graph *graph, json_t *entry, const block_type *type, wick_node *flow) {
    block_config config = {0};
    wick_node inputs[MAX_NODE_INPUTS] = {*flow};
    json_t *name = json_object_get(entry, "name"), *from = json_object_get(entry, "from");
    int count = 1;
    fields_set_fallbacks(type->fields, &config);
    TRY(fields_from_json(type->fields, entry, (const char *const[]){"type", "name", "from", NULL}, &config));
    if (name && !json_is_string(name)) return REFUSE("name: expected text in quotes");
    wick_status status = from ? read_node_names(graph, from, inputs, &count) : WICK_OK;
    if (status) return FAIL_WITHIN(status, "from");
    if (count < 1 || count > type->max_inputs)
        return REFUSE("it takes 1 to %d inputs, not %d", type->max_inputs, count);
    *flow = block_add(graph, type, &config, inputs[0], inputs[1], json_string_value(name));
    return graph_status(graph);
}

/* `flow` is what the next layer reads. */
static wick_status read_entry(wick_graph *graph, json_t *entry, wick_node *flow, int depth) {
    const char *type = json_string_value(json_object_get(entry, "type"));
    if (type && !strcmp(type, "repeat")) return read_repeat(graph, entry, flow, depth + 1);
    if (type && !strcmp(type, "residual")) return read_residual(graph, entry, flow, depth + 1);
    for (const block_type *block = block_types; type && block->name; block++)
        if (!strcmp(type, block->name)) return read_block(graph, entry, block, flow);
    TRY(read_single_layer(graph, entry, *flow));
    *flow = last_node(graph);
    return WICK_OK;
}

static wick_status read_layers(wick_graph *graph, json_t *layers, const char *key, wick_node *flow, int depth) {
    enum { MAX_DEPTH = 16 };
    if (depth > MAX_DEPTH) return REFUSE("blocks may be nested up to %d deep", MAX_DEPTH);
    if (!json_is_array(layers)) return REFUSE("\"%s\" must be a list", key);
    size_t index;
    json_t *entry;
    json_array_foreach (layers, index, entry) {
        wick_status status = read_entry(graph, entry, flow, depth);
        if (status) return FAIL_WITHIN(status, "%s[%zu]", key, index);
    }
    return WICK_OK;
}

/* "loss": NAME compares the last layer with a new input named "y". */
static wick_status read_loss(wick_graph *graph, json_t *name) {
    const char *names[MAX_LOSSES + 1] = {0};
    const layer_type *types[MAX_LOSSES], *type;
    int count = 0;
    for (int i = 0; layer_names[i]; i++) {
        if (layer_types[i]->role != ROLE_LOSS) continue;
        types[count] = layer_types[i];
        names[count++] = layer_names[i];
    }
    TRY(read_type(name, names, types, &type));
    if (type->role != ROLE_LOSS) return REFUSE("'%s' is no loss", type->name);
    if (!graph->nodes.count) return REFUSE("there are no layers");
    wick_node prediction = last_node(graph);
    const char *predicted = node_at(graph, prediction.id - 1)->name;
    if (type->label_inputs)
        wick_labels(graph, "y");
    else
        wick_input(graph, "y", node_at(graph, prediction.id - 1)->shape);
    TRY(graph_status(graph));
    json_t *entry = json_pack("{sO s[ss]}", "type", name, "from", predicted, "y");
    wick_status status = entry ? read_single_layer(graph, entry, prediction) : NO_MEMORY();
    json_decref(entry);
    return status;
}

static wick_status read_outputs(wick_graph *graph, json_t *names) {
    size_t count = json_is_array(names) ? json_array_size(names) : 1;
    for (size_t i = 0; i < count; i++) {
        wick_node output;
        TRY(read_node_name(graph, json_is_array(names) ? json_array_get(names, i) : names, &output));
        wick_output(graph, output);
    }
    return graph_status(graph);
}

static wick_status read_recipe(wick_graph *graph, json_t *train) {
    static const char *const keys[] = {"batch", "epochs", "steps", NULL};
    TRY(optimizer_from_json(train, keys, &graph->recipe.optimizer));
    json_t *lengths = json_pack("{sO* sO* sO*}", keys[0], json_object_get(train, keys[0]), keys[1],
                                json_object_get(train, keys[1]), keys[2], json_object_get(train, keys[2]));
    wick_status status = lengths ? fields_from_json(recipe_fields, lengths, NULL, &graph->recipe) : NO_MEMORY();
    json_decref(lengths);
    return status ? status : fields_check(recipe_fields, &graph->recipe);
}

static wick_status read_vocabulary(wick_graph *graph, json_t *text) {
    if (!json_is_string(text)) return REFUSE("expected text in quotes");
    graph->vocabulary = strdup(json_string_value(text));
    return graph->vocabulary ? WICK_OK : NO_MEMORY();
}

static wick_status read_description(wick_graph *graph, json_t *root) {
    typedef struct {
        wick_shape input;
        int64_t context;
    } first_input;
    static const field input_fields[] = {
        {FIELD(first_input, input, FIELD_SHAPE)}, {FIELD(first_input, context, FIELD_INTEGER)}, {0}};
    static const char *const keys[] = {"layers", "loss", "outputs", "train", "vocabulary", NULL};
    static wick_status (*const readers[])(wick_graph *, json_t *) = {NULL, read_loss, read_outputs, read_recipe,
                                                                     read_vocabulary};
    first_input first = {0};
    TRY(fields_from_json(input_fields, root, keys, &first));
    if (json_object_get(root, "input") && json_object_get(root, "context"))
        return REFUSE("give \"input\" for real numbers or \"context\" for tokens, not both");
    if (json_object_get(root, "input")) wick_input(graph, "x", first.input);
    if (json_object_get(root, "context")) wick_tokens(graph, "x", first.context);
    TRY(graph_status(graph));
    wick_node flow = last_node(graph);
    TRY(read_layers(graph, json_object_get(root, "layers"), "layers", &flow, 0));
    for (int i = 1; keys[i]; i++) {
        json_t *section = json_object_get(root, keys[i]);
        wick_status status = section ? readers[i](graph, section) : WICK_OK;
        if (status) return FAIL_WITHIN(status, "%s", keys[i]);
    }
    return WICK_OK;
}

wick_status graph_from_text(wick_graph **graph, const char *text, size_t length) {
    json_t *root;
    TRY(json_parse(text, length, &root));
    wick_graph *built = wick_graph_new();
    wick_status status = built ? read_description(built, root) : NO_MEMORY();
    json_decref(root);
    if (status)
        wick_graph_free(built);
    else
        *graph = built;
    return status;
}

wick_status wick_graph_from_json(wick_graph **graph, const char *text) {
    REQUIRE(graph);
    *graph = NULL;
    REQUIRE(text);
    return graph_from_text(graph, text, strnlen(text, MAX_JSON_BYTES + 1));
}

static bool write_names(const wick_graph *graph, const int *nodes, int count, json_t *object, const char *key) {
    json_t *names = json_array();
    if (json_object_set_new(object, key, names)) return false;
    for (int i = 0; i < count; i++)
        if (json_array_append_new(names, json_string(node_at(graph, nodes[i])->name))) return false;
    return true;
}

static bool write_layer(const wick_graph *graph, const node *n, json_t *layers) {
    const sharing *shares = &n->shares;
    json_t *entry = json_pack("{ss ss}", "type", n->type->name, "name", n->name);
    bool has_weight = n->loss_weight != 0 || n->type->role == ROLE_LOSS;
    return !json_array_append_new(layers, entry) && fields_to_json(n->type->fields, n->config, entry) &&
           (!n->input_count || write_names(graph, n->inputs, n->input_count, entry, "from")) &&
           (!shares->with.id ||
            !json_object_set_new(entry, "share", json_string(node_at(graph, shares->with.id - 1)->name))) &&
           (!shares->detach || !json_object_set_new(entry, "detach", json_true())) &&
           (shares->trail == 0 || !json_object_set_new(entry, "trail", json_real(shares->trail))) &&
           (!has_weight || !json_object_set_new(entry, "loss_weight", json_real(n->loss_weight)));
}

wick_status graph_to_text(const wick_graph *graph, char **text) {
    json_t *root = json_pack("{s[] s{}}", "layers", "train"), *train = json_object_get(root, "train");
    bool whole = write_names(graph, graph->outputs.items, graph->outputs.count, root, "outputs") &&
                 optimizer_to_json(&graph->recipe.optimizer, train) &&
                 fields_to_json(recipe_fields, &graph->recipe, train);
    if (graph->vocabulary) whole = whole && !json_object_set_new(root, "vocabulary", json_string(graph->vocabulary));
    FOR_EACH (n, graph->nodes) whole = whole && write_layer(graph, n, json_object_get(root, "layers"));
    wick_status status = json_print(whole ? root : NULL, text);
    json_decref(root);
    return status;
}
