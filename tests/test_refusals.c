/* Bad graphs, descriptions and arguments get a message that names the cause, and change nothing. */
#include "models.h"

#include <jansson.h>

static wick_status try_description(const char *json) {
    wick_graph *graph;
    wick_model *model = NULL;
    wick_status status = wick_graph_from_json(&graph, json);
    if (!status) status = wick_model_new(&model, graph, &(wick_model_options){test_device});
    wick_graph_free(graph);
    wick_model_free(model);
    return status;
}

TEST(mistakes_in_a_description_are_named) {
    json_t *rows = json_load_file("bad_descriptions.json", JSON_REJECT_DUPLICATES, NULL), *description;
    const char *words;
    assert_true(json_object_size(rows) > 0);
    json_object_foreach (rows, words, description) {
        char *text = json_dumps(description, 0);
        REFUSED(words, try_description(text));
        free(text);
    }
    json_decref(rows);
    FAILS(WICK_BAD_FILE, "line 2", try_description("{\"input\": [1],\n\"layers\": [}"));
    FAILS(WICK_BAD_FILE, "duplicate", try_description("{\"input\": [1], \"input\": [2], \"layers\": []}"));
    OK(try_description("\xEF\xBB\xBF{\"input\": [1.0],\r\n\"layers\": []}\r\n"));
    char *deep = memset(calloc(100001, 1), '[', 100000);
    FAILS(WICK_BAD_FILE, "depth", try_description(deep));
    free(deep);
}

static wick_status try_graph(wick_graph *graph, const wick_model_options *options) {
    wick_model *model;
    wick_status status = wick_model_new(&model, graph, options);
    assert_true(!status == !!model);
    wick_graph_free(graph);
    wick_model_free(model);
    return status;
}

TEST(a_graph_reports_its_first_mistake) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_input(g, "x", WICK_SHAPE(4));
    x = wick_add(g, x, wick_dense(g, x, 3, NULL));
    wick_dense(g, wick_name(g, wick_relu(g, x), "later"), -1, NULL);
    REFUSED("layer 'add_1': the shapes [4] and [3] differ", try_graph(g, NULL));

    wick_relu(g = wick_graph_new(), (wick_node){9});
    REFUSED("not one of this graph's", try_graph(g, NULL));
    wick_input(g = wick_graph_new(), "\xff", WICK_SHAPE(1));
    REFUSED("UTF-8", try_graph(g, NULL));
    REFUSED("no layers", try_graph(wick_graph_new(), NULL));
    wick_relu(NULL, wick_input(NULL, "x", WICK_SHAPE(1)));
    FAILS(WICK_OUT_OF_MEMORY, "graph is NULL", try_graph(NULL, NULL));
}

static wick_graph *smallest_graph(void) {
    wick_graph *g = wick_graph_new();
    wick_input(g, "x", WICK_SHAPE(1));
    return g;
}

TEST(devices_that_are_not_there_are_refused) {
    REFUSED("the device 'gpu' is none of", try_graph(smallest_graph(), &(wick_model_options){"gpu"}));
    REFUSED("'cuda:-1' is none of", try_graph(smallest_graph(), &(wick_model_options){"cuda:-1"}));
    FAILS(WICK_DEVICE_ERROR, "", try_graph(smallest_graph(), &(wick_model_options){"cuda:99"}));
    OK(try_graph(smallest_graph(), NULL));
}

TEST(bad_buffers_change_nothing) {
    wick_model *model = model_of(SMALL_CLASSIFIER, WICK_F32);
    batch b = random_batch(model, 4, 2, 0);
    const wick_buffer x = b.arrays[0], y = b.arrays[1];
    const struct {
        wick_buffer x;
        const char *words;
    } rows[] = {
        {{NULL, x.data, WICK_SHAPE(4, 6)}, "the buffer for 'x': its shape is [4, 6], but the model needs [4, 5]"},
        {{NULL, x.data, WICK_SHAPE(0, 5)}, "the batch is empty"},
        {{NULL, x.data, WICK_SHAPE(3, 5)}, "'y': it has 4 samples, but the batch has 3"},
        {{NULL, x.data, WICK_SHAPE(4, -5)}, "outside 1 to"},
        {{NULL, x.data}, "the batch first"},
        {{NULL, NULL, x.shape}, "data is NULL"},
        {{NULL, (const char *)x.data + 1, x.shape}, "no multiple"},
        {{NULL, x.data, x.shape, (wick_type)99}, "no element type"},
        {{NULL, x.data, x.shape, .row_stride = -4}, "row stride"},
        {{NULL, x.data, x.shape, .row_stride = INT64_MAX}, "larger than any memory"},
        {{NULL, x.data, x.shape, .memory = WICK_DEVICE},
         on_gpu ? "does not know its address" : "the model is on the CPU"},
        {{"image", x.data, x.shape}, "no input 'image'; it has x, y"},
        {{"y", y.data, y.shape}, "given twice"}};
    numbers before = all_weights(model);
    for (int i = 0; i < COUNT_OF(rows); i++) REFUSED(rows[i].words, wick_step(model, (wick_buffer[]){rows[i].x, y}, 2));
    REFUSED("the input 'y' is missing", wick_step(model, &x, 1));
    REFUSED("more arrays", wick_step(model, (wick_buffer[]){x, y, y}, 3));
    REFUSED("NULL", wick_step(NULL, &x, 1));
    REFUSED("no node named 'tail'", wick_predict(model, &x, 1, &(wick_buffer){"tail", x.data, x.shape}, 1, WICK_RAW));
    REFUSED("needs [4, 2]", wick_predict(model, &x, 1, &x, 1, WICK_RAW));
    REFUSED("its shape is [5, 20], but the model's is [20, 5]",
            wick_write_parameter(model, &(wick_buffer){"body.weight", before.at, WICK_SHAPE(5, 20)}));
    REFUSED("it has body.weight, body.bias",
            wick_read_parameter(model, &(wick_buffer){"body.w", before.at, WICK_SHAPE(1)}));
    REFUSED("lr: -1 is below 0", wick_set_lr(model, NULL, -1));
    REFUSED("lr: nan", wick_set_lr(model, NULL, NAN));
    REFUSED("epsilon", wick_set_optimizer(model, NULL, (wick_optimizer){WICK_ADAM, .lr = 1}));
    REFUSED("no optimizer 'other'; it has default", wick_update(model, "other"));
    REFUSED("no parameter matches 'tail'",
            wick_add_optimizer(model, "other", wick_adam(1), (const char *[]){"tail"}, 1));
    assert_true(same_and_free(before, all_weights(model)) && info_of(model).steps == 0);
    OK(wick_step(model, b.arrays, 2));
    batch_free(b);
    wick_model_free(model);
}

TEST(axes_in_another_order_are_refused) {
    float image[24] = {0};
    wick_model *model = model_of(JSON({"input" : [ 2, 4, 3 ], "layers" : []}), WICK_F32);
    wick_buffer flat = {.data = image, .shape = WICK_SHAPE(1, 24)};
    OK(wick_predict(model, &flat, 1, &flat, 1, WICK_RAW));
    REFUSED("[1, 3, 2, 4]",
            wick_predict(model, &(wick_buffer){.data = image, .shape = WICK_SHAPE(1, 3, 2, 4)}, 1, &flat, 1, WICK_RAW));
    wick_model_free(model);
}

TEST(a_tensor_beyond_two_billion_values_is_refused_beforehand) {
    const char *text;
    wick_model *model = model_of(
        JSON({"input" : [1], "layers" : [ {"type" : "dense", "units" : 65536} ], "loss" : "cross_entropy"}), WICK_F32);
    batch b = random_batch(model, 32769, 2, 0);
    REFUSED("32769 by 65536 is too large", wick_step(model, b.arrays, 2));
    OK(wick_describe_plan(model, 32767, &text));
    batch_free(b);
    wick_model_free(model);
}

TEST(structs_of_another_age_work) {
    struct {
        wick_model_options known;
        int64_t newer;
    } longer = {{test_device, .threads = -1}};
    wick_graph *g = smallest_graph();
    wick_model *model;
    OK(wick_model_new_sized(&model, g, &longer.known, offsetof(wick_model_options, threads)));
    wick_model_info info = {.steps = 77};
    OK(wick_get_info_sized(model, &info, offsetof(wick_model_info, steps)));
    assert_true(info.steps == 77 && info.layers == 1);
    wick_model_free(model);
    longer.known.threads = 0;
    OK(wick_model_new_sized(&model, g, &longer.known, sizeof longer));
    wick_model_free(model);
    longer.newer = 1;
    REFUSED("does not have", wick_model_new_sized(&model, g, &longer.known, sizeof longer));
    wick_graph_free(g);
}

RUN_TESTS(T(mistakes_in_a_description_are_named), T(a_graph_reports_its_first_mistake),
          T(devices_that_are_not_there_are_refused), T(bad_buffers_change_nothing),
          T(axes_in_another_order_are_refused), T(a_tensor_beyond_two_billion_values_is_refused_beforehand),
          T(structs_of_another_age_work))
