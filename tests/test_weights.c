/* Weights by name, from checkpoints and safetensors. python/test_safetensors.py compares the layouts with PyTorch. */
#include "models.h"

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

static const char *const files[] = {"weights.h5", "weights.safetensors"};

/* Two dense layers: "net.body", and a head. */
static wick_model *network(int inputs, int hidden, const char *head, int outputs, uint64_t seed) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_dense(g, wick_input(g, "x", WICK_SHAPE(inputs)), hidden, &(wick_dense_options){"net.body"});
    wick_dense(g, x, outputs, &(wick_dense_options){head});
    wick_model *model;
    OK(wick_model_new(&model, g, &(wick_model_options){test_device, WICK_BF16, .seed = seed}));
    wick_graph_free(g);
    return model;
}

static void save_both(wick_model *model) {
    OK(wick_save(model, scratch_path(files[0])));
    OK(wick_save_safetensors(model, scratch_path(files[1]), NULL));
}

/* Predictions read the packed form of the weights. */
static numbers scores_of(wick_model *model) {
    seed_random(0);
    batch b = random_batch(model, 1, 0, 0);
    int64_t count = size_of(item_of(model, WICK_OUTPUT, 0).shape);
    numbers scores = {calloc((size_t)count, sizeof(double)), count};
    wick_buffer output = {.data = scores.at, .shape = WICK_SHAPE(1, count), .type = WICK_FLOAT64};
    OK(wick_predict(model, b.arrays, 1, &output, 1, WICK_RAW));
    batch_free(b);
    return scores;
}

static bool same_models(wick_model *a, wick_model *b) {
    return same_weights(a, b) && same_and_free(scores_of(a), scores_of(b));
}

TEST(all_weights_come_from_either_kind_of_file) {
    wick_model *source = network(5, 9, "head", 3, 1);
    save_both(source);
    for (int i = 0; i < COUNT_OF(files); i++) {
        wick_model *model = network(5, 9, "head", 3, 2);
        assert_false(same_and_free(scores_of(model), scores_of(source)));
        OK(wick_load_weights(model, scratch_path(files[i]), NULL));
        assert_true(same_models(model, source));
        wick_model_free(model);
    }
    wick_model_free(source);
}

TEST(a_misshapen_tensor_is_named_with_both_shapes_and_nothing_changes) {
    wick_model *source = network(2, 3, "head", 2, 1), *model = network(3, 2, "head", 2, 2),
               *late = network(2, 3, "head", 4, 2),
               *twins[] = {network(3, 2, "head", 2, 2), network(2, 3, "head", 4, 2)};
    save_both(source);
    for (int i = 0; i < COUNT_OF(files); i++) {
        REFUSED("'net.body.weight' is [3, 2], but the model needs [2, 3]",
                wick_load_weights(model, scratch_path(files[i]), NULL));
        REFUSED("'head.weight' is [2, 3], but the model needs [4, 3]",
                wick_load_weights(late, scratch_path(files[i]), NULL));
    }
    assert_true(same_models(model, twins[0]) && same_models(late, twins[1]));
    wick_model_free(source), wick_model_free(model), wick_model_free(late);
    wick_model_free(twins[0]), wick_model_free(twins[1]);
}

TEST(a_body_loads_under_a_new_head) {
    enum { BODY_VALUES = 5 * 9 + 9 };
    const struct {
        const char *head;
        wick_weights_options options;
    } cases[] = {{"head", {.except = NAMES("head")}},
                 {"top", {.except = NAMES("top", "head.*")}},
                 {"top",
                  {.except = NAMES("top"),
                   .map = JSON({"ignore" : ["h*d"]})}},
                   {"top",
                    {.except = NAMES("top"),
                     .map = JSON({"rename" : {"top" : "head"}})}},
                     {"top", {.only = NAMES("net.*")}},
                     {"head", {.only = NAMES("*.weight", "*.bias"), .except = NAMES("head")}}};
    wick_model *source = network(5, 9, "head", 3, 1);
    numbers body = all_weights(source);
    save_both(source);
    for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
        wick_model *model = network(5, 9, cases[i / 2].head, 7, 2);
        numbers wanted = all_weights(model);
        memcpy(wanted.at, body.at, BODY_VALUES * sizeof *body.at);
        OK(wick_load_weights(model, scratch_path(files[i % 2]), &cases[i / 2].options));
        assert_true(same_and_free(all_weights(model), wanted));
        wick_model_free(model);
    }
    free(body.at);
    wick_model_free(source);
}

TEST(mistakes_in_names_and_maps_are_named) {
    const struct {
        const char *words;
        wick_weights_options options;
    } cases[] = {{"it lacks top.weight, top.bias; and the model has no place for head.weight, head.bias", {0}},
                 {"the model has no place for head.weight, head.bias", {.except = NAMES("top")}},
                 {"it lacks top.bias", {.only = NAMES("*.bias")}},
                 {"only: no parameter matches 'net'", {.only = NAMES("net")}},
                 {"only: the list is empty", {.only = (const char *const[]){NULL}}},
                 {"except: nothing matches 'haed'", {.except = NAMES("top", "haed")}},
                 {"the map: line 1", {.map = "{"}},
                 {"the map: expected an object", {.map = "[]"}},
                 {"renames",
                  {.map = JSON({"renames" : {}})}},
                   {"rename: expected an object",
                    {.map = JSON({"rename" : []})}},
                     {"as many '*'",
                      {.map = JSON({"rename" : {"t*" : "head"}})}},
                       {"needs a name",
                        {.map = JSON({"rename" : {"top.bias" : ""}})}},
                         {"up to 8",
                          {.map = JSON({"rename" : {"*********" : "*********"}})}},
                           {"ignore: expected a list of names",
                            {.map = JSON({"ignore" : [1]})}},
                             {"no matrix matches 'top.bias'",
                              {.map = JSON({"transpose" : ["top.bias"]})}},
                               {"no layer is named 'flat'",
                                {.map = JSON({"channels_last" : ["flat"]})}},
                                 {"'head.weight' is [3, 9], but the model needs [9, 3]",
                                  {.map = JSON({"rename" : {"top" : "head"}, "transpose" : ["top"]})}}};
    wick_model *source = network(5, 9, "head", 3, 1), *model = network(5, 9, "top", 3, 2);
    numbers before = all_weights(model);
    save_both(source);
    for (int i = 0; i < 2 * COUNT_OF(cases); i++)
        REFUSED(cases[i / 2].words, wick_load_weights(model, scratch_path(files[i % 2]), &cases[i / 2].options));
    const char *path = scratch_path("unwritten.safetensors");
    REFUSED(
        "'net.body.weight' twice",
        wick_save_safetensors(model, path, &(wick_weights_options){.map = JSON({"rename" : {"top" : "net.body"}})}));
    REFUSED("f16, bf16, f32 or f64", wick_save_safetensors(model, path, &(wick_weights_options){.type = WICK_INT8}));
    FAILS(WICK_FILE_ERROR, "No such file", wick_load_weights(model, path, NULL));
    FAILS(WICK_BAD_FILE, "neither a checkpoint nor", wick_load_weights(model, "../models/mnist-mlp.json", NULL));
    wick_model *none;
    FAILS(WICK_BAD_FILE, "has no graph", wick_load(&none, scratch_path(files[1]), NULL));
    assert_true(same_and_free(all_weights(model), before));
    wick_model_free(source), wick_model_free(model);
}

/* With the header padded to `length` bytes, and the four bytes of 1.5 as data. */
static wick_status load_handmade(wick_model *model, const char *header, uint64_t length, size_t data_bytes) {
    char *contents = calloc(8 + length + 16, 1);
    memcpy(contents, &length, 8);
    snprintf(contents + 8, length + 1, "%-*s", (int)length, header);
    memcpy(contents + 8 + length, &(float){1.5f}, 4);
    write_file(scratch_path("handmade"), contents, 8 + length + data_bytes);
    free(contents);
    return wick_load_weights(model, scratch_path("handmade"), &(wick_weights_options){.only = NAMES("*")});
}

#define ENTRY(name, type, shape, offsets) \
    "\"" name "\": {\"dtype\": \"" type "\", \"shape\": [" shape "], \"data_offsets\": [" offsets "]}"
#define WEIGHT(type, shape, offsets) ENTRY("dense_1.weight", type, shape, offsets)
#define SOUND_WEIGHT WEIGHT("F32", "1, 1", "0, 4")

TEST(safetensors_headers_are_checked) {
    const struct {
        wick_status status;
        const char *words, *header;
        size_t data_bytes;
    } cases[] = {
        {WICK_BAD_FILE, "cut off", "{" SOUND_WEIGHT "}", 3},
        {WICK_BAD_FILE, "bytes after its last tensor", "{" SOUND_WEIGHT "}", 5},
        {WICK_BAD_FILE, "duplicate", "{" SOUND_WEIGHT "," SOUND_WEIGHT "}", 4},
        {WICK_BAD_FILE, "does not start where", "{" SOUND_WEIGHT "," ENTRY("b", "F32", "", "2, 6") "}", 6},
        {WICK_BAD_FILE, "4 bytes are not [1, 1] of F16", "{" WEIGHT("F16", "1, 1", "0, 4") "}", 4},
        {WICK_BAD_FILE, "bytes are not", "{" WEIGHT("F32", "4611686018427387905, 1", "0, 4") "}", 4},
        {WICK_BAD_FILE, "its shape is damaged", "{" WEIGHT("F32", "-1, -1", "0, 4") "}", 4},
        {WICK_BAD_FILE, "its entry in the header", "{" WEIGHT("F32", "1, 1", "-4, 0") "}", 4},
        {WICK_BAD_ARGUMENT, "has the type i32", "{" WEIGHT("I32", "1, 1", "0, 4") "}", 4},
        {WICK_BAD_ARGUMENT, "has the type F8_E4M3", "{" WEIGHT("F8_E4M3", "1, 1", "0, 1") "}", 1},
        {WICK_OK, "", "{" ENTRY("b", "BOOL", "2", "4, 6") "," SOUND_WEIGHT "," ENTRY("c", "F32", "0", "0, 0") "}", 6}};
    wick_model *model = model_of(ONE_WEIGHT, WICK_F32);
    for (int i = 0; i < COUNT_OF(cases); i++)
        FAILS(cases[i].status, cases[i].words, load_handmade(model, cases[i].header, 301, cases[i].data_bytes));
    set_parameter(model, "dense_1.weight", &(double){0}, 1);
    OK(load_handmade(model, "{" SOUND_WEIGHT "}", 0x8b1f, 4)); /* it starts as gzip does */
    numbers weights = all_weights(model);
    assert_true(weights.at[0] == 1.5);
    free(weights.at);
    wick_model_free(model);
}

static rlim_t address_space_in_use(void) {
    char line[128] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    assert_non_null(fgets(line, sizeof line, file));
    fclose(file);
    return strtoull(line, NULL, 10) * (rlim_t)getpagesize();
}

/* The head is far larger than the body, so some limits stop the load between the two. */
TEST(a_load_that_runs_out_of_memory_changes_nothing) {
    if (on_gpu || SANITIZED) skip();
    mallopt(M_MMAP_THRESHOLD, 1 << 16); /* so that freed memory counts no longer */
    wick_model *source = network(2, 64, "head", 4096, 1), *model = network(2, 64, "head", 4096, 2),
               *twin = network(2, 64, "head", 4096, 2);
    save_both(source);
    struct rlimit usual;
    getrlimit(RLIMIT_AS, &usual);
    int refusals = 0;
    for (rlim_t spare = 0;; spare += 1 << 18, refusals++) {
        setrlimit(RLIMIT_AS, &(struct rlimit){address_space_in_use() + spare, usual.rlim_max});
        wick_status status = wick_load_weights(model, scratch_path(files[1]), NULL);
        setrlimit(RLIMIT_AS, &usual);
        assert_true(same_models(model, status ? twin : source));
        if (!status) break;
        FAILS(WICK_OUT_OF_MEMORY, "memory", status);
    }
    assert_true(refusals > 0);
    wick_model_free(source), wick_model_free(model), wick_model_free(twin);
}

RUN_TESTS(T(all_weights_come_from_either_kind_of_file),
          T(a_misshapen_tensor_is_named_with_both_shapes_and_nothing_changes), T(a_body_loads_under_a_new_head),
          T(mistakes_in_names_and_maps_are_named), T(safetensors_headers_are_checked),
          T(a_load_that_runs_out_of_memory_changes_nothing))
