/* Nodes, edges and parameters, and what a layer has to provide. */
#pragma once

#include "core/error.h"
#include "core/program.h"
#include "core/shape.h"
#include "graph/fields.h"

#include <wick/general.h>
#include <wick/sequence_layers.h>

enum { MAX_NODES = 1 << 15, MAX_NODE_INPUTS = 64, MAX_NAME_BYTES = 255, MAX_LAYER_PARAMETERS = 4 };
/* The numbers in all of a graph's lists, such as standardize's; and the bits of a set of inputs. */
enum { MAX_LIST_VALUES = 1 << 22, MAX_SOURCES = 32 };

typedef struct {
    const char *role; /* the name is "NODE.role" */
    wick_shape shape;
    wick_init init;       /* never WICK_INIT_DEFAULT, unless `values` is set */
    const double *values; /* initial values, owned by the node's config */
    int64_t fan_in, fan_out;
    bool trainable;
    bool packed;  /* products read it */
    int64_t taps; /* of a convolution's weights */
    int node;
    int leader;   /* the parameter whose initial values it has: itself, unless it trails */
    double trail; /* the share of the way to the leader that it moves after each of the leader's updates */
} parameter;

typedef struct layer_type layer_type;

/* A layer's question to its shape rule. Dimensions may be WICK_VARIABLE while the graph is built; the rule is asked
 * again with the real ones. */
typedef struct {
    const layer_type *type;
    const void *config;
    const wick_shape *inputs;
    int input_count;
    int64_t batch; /* 0 while the graph is built */
    bool training;
} layer_query;

/* While tokens are generated one by one, layers keep what they need of the earlier ones in SPACE_CACHE. */
typedef struct {
    int64_t context, bytes;
    wick_type type; /* of products' operands */
} token_cache;

/* What a layer is given to turn itself into ops. Gradients follow from the ops. */
typedef struct {
    layer_query query;
    program *program;
    const value_id *inputs, *parameters;
    wick_shape shape; /* of the output */
    int node;
    token_cache *cache; /* NULL: the sample is a whole sequence */
    const wick_graph *graph;
} layer_call;

/* How a layer runs on a kind of device. All but the first are for users' layers. */
typedef enum { BY_OPS, BY_CALLBACKS, BY_KERNELS, NOT_AT_ALL } layer_means;

typedef enum { ROLE_LAYER, ROLE_INPUT, ROLE_LABELS, ROLE_LOSS } layer_role;

struct layer_type {
    const char *name;
    layer_role role;
    int min_inputs, max_inputs;
    unsigned label_inputs; /* a bit for each input that must be labels; the others must not */
    bool takes_lengths;    /* a later input without dimensions is labels too: how many positions count in each sample */
    const field *fields;
    size_t config_size;
    int variant;         /* for layers that share their functions */
    bool has_a_kink;     /* its slope jumps, so that rounding can change a gradient by much */
    bool has_derivative; /* wick_derivative may pass through it */
    layer_means on_cpu, on_gpu;
    /* Refuses a node for what lies before it in the graph. May be NULL. */
    wick_status (*check_inputs)(const wick_graph *graph, const int *inputs);
    wick_status (*infer)(const layer_query *query, wick_shape *output);
    /* Returns how many it filled in. NULL: the layer has none. */
    int (*declare)(const layer_query *query, parameter *parameters);
    value_id (*lower)(const layer_call *call);
    void (*forget)(void *memo); /* frees a node's; may be NULL */
};

/* How a node uses another's parameters. */
typedef struct {
    wick_node with; /* none: it has its own */
    bool detach;    /* no gradient reaches them from here */
    double trail;   /* above 0: it has untrained copies, which trail them */
} sharing;

typedef struct {
    const layer_type *type;
    void *config;
    char *name;
    int *inputs;
    int input_count;
    wick_shape shape;
    int owner; /* the node whose parameters it uses: itself, unless it shares */
    sharing shares;
    uint32_t sources; /* a bit for each of the graph's inputs that it depends on; 0: it has no batch */
    int first_parameter, parameter_count;
    double loss_weight;
    bool is_read;
    void *memo; /* what lowering keeps for as long as the graph lasts; a copy of the graph starts without */
} node;

/* What a description's "train" says. */
typedef struct {
    wick_optimizer optimizer;
    int64_t batch, epochs, steps;
} recipe;

typedef LIST(int) index_list;

/* Nodes are in the order of their creation, so each comes after its inputs. wick_node.id is the index plus 1. */
struct wick_graph {
    LIST(node) nodes;
    LIST(parameter) parameters;
    index_list inputs, outputs, losses;
    uint32_t branches[MAX_SOURCES]; /* for each input, those that must have the same batch */
    int64_t list_values;
    json_t *names;  /* name -> index */
    json_t *counts; /* layer type -> default names given out */
    recipe recipe;
    char *vocabulary;   /* UTF-8: token n is its nth character; NULL: there is none yet */
    wick_status status; /* of the first mistake */
    char message[MESSAGE_BYTES];
};

static inline node *node_at(const wick_graph *graph, int index) { return &graph->nodes.items[index]; }

/* Adds a node, or records the mistake and returns node 0. The config is copied. */
wick_node graph_add(wick_graph *graph, const layer_type *type, const void *config, const wick_node *inputs, int count,
                    const char *name);
/* The same, with another node's parameters. */
wick_node graph_add_sharing(wick_graph *graph, const layer_type *type, const void *config, const wick_node *inputs,
                            int count, const char *name, sharing shares);
/* Keeps the thread's message as the graph's mistake if `status` is the first failure. Returns whether all is well. */
bool graph_note(wick_graph *graph, wick_status status);
/* Whether all is well and the node is the graph's, which is a mistake otherwise. */
bool graph_has_node(wick_graph *graph, wick_node n);
/* The graph's first mistake, if any. */
wick_status graph_status(const wick_graph *graph);

/* A node's index, or -1. */
int graph_find(const wick_graph *graph, const char *name);
wick_status name_check(const char *name);

typedef struct {
    char text[64];
} default_name;

/* The next free one, like "dense_2". */
wick_status graph_default_name(wick_graph *graph, const char *type, default_name *name);
/* A copy for a model, with the default output filled in. */
wick_status graph_seal(wick_graph **copy, const wick_graph *graph);
/* The first input of a node that is labels or tokens, or -1. */
int node_labels(const wick_graph *graph, const node *n);
/* The classes, the vocabulary or the positions that a reader of labels has; WICK_VARIABLE: that depends on the call. */
int64_t node_label_limit(const wick_graph *graph, const node *n);

/* The first node that runs by these means, or NULL. */
const node *graph_find_means(const wick_graph *graph, bool on_gpu, layer_means means);
/* Refuses a graph with a layer that has no code for the device. */
wick_status graph_check_device(const wick_graph *graph, bool on_gpu);

/* Marks everything that the marked nodes depend on. */
void graph_mark_ancestors(const wick_graph *graph, bool *marked);

/* Runs a node's shape rule, naming the layer in a refusal. */
wick_status node_infer(const node *n, const layer_query *query, wick_shape *output);
/* The shape rule of a layer whose inputs and output all have one shape. */
wick_status infer_same_shape(const layer_query *query, wick_shape *output);
/* The same where shapes broadcast, as NumPy's do. */
wick_status infer_broadcast(const layer_query *query, wick_shape *output);
/* The shape rule of a loss: its first input, with a last dimension of 1. */
wick_shape loss_shape(const wick_shape *prediction);
