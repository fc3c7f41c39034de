#include "support.h"

#include <ftw.h>
#include <limits.h>
#include <unistd.h>

enum { EXIT_SKIPPED = 77 };

const char *test_device = "cpu";
bool on_gpu, on_emulator;

void choose_device(int argc, char **argv) {
    if (argc > 1) test_device = argv[1];
    if (argc > 2) cmocka_set_test_filter(argv[2]);
    on_gpu = strcmp(test_device, "cpu") != 0;
    if (!on_gpu) return;
    wick_graph *graph = wick_graph_new();
    wick_model *model;
    wick_input(graph, "x", WICK_SHAPE(1));
    wick_status status = wick_model_new(&model, graph, &(wick_model_options){test_device});
    wick_graph_free(graph);
    if (status) {
        bool absent = strstr(wick_error(), "no usable GPU") || strstr(wick_error(), "has no CUDA");
        printf("%s: %s\n", absent ? "skipped" : "failed", wick_error());
        exit(absent ? EXIT_SKIPPED : EXIT_FAILURE);
    }
    on_emulator = !strcmp(info_of(model).device_name, "emulator");
    wick_model_free(model);
}

void expect_status(wick_status got, wick_status wanted, const char *words, const char *file, int line) {
    if (got == wanted && strstr(wick_error(), words)) return;
    print_error("status %d, \"%s\"; expected %d, \"%s\"\n", got, got ? wick_error() : "", wanted, words);
    _fail(file, line);
}

void expect_near(double got, double wanted, double tolerance, const char *file, int line) {
    if (fabs(got - wanted) <= tolerance) return;
    print_error("%.10g is not within %g of %.10g\n", got, tolerance, wanted);
    _fail(file, line);
}

bool has_precision(wick_precision precision) {
    return (on_gpu && precision != WICK_I8) || precision == WICK_F32 || precision == WICK_F64;
}

wick_model *model_with(const char *json, wick_model_options options) {
    wick_graph *graph;
    wick_model *model;
    if (!options.device) options.device = test_device;
    OK(wick_graph_from_json(&graph, json));
    OK(wick_model_new(&model, graph, &options));
    wick_graph_free(graph);
    return model;
}

wick_model *model_of(const char *json, wick_precision precision) {
    return model_with(json, (wick_model_options){.precision = precision});
}

int64_t size_of(wick_shape shape) {
    int64_t size = 1;
    for (int i = 0; i < shape.rank; i++) size *= shape.dims[i];
    return size;
}

wick_model_info info_of(const wick_model *model) {
    wick_model_info info;
    OK(wick_get_info(model, &info));
    return info;
}

wick_item item_of(const wick_model *model, wick_item_kind kind, int index) {
    wick_item item;
    OK(wick_get_item(model, kind, index, &item));
    return item;
}

double last_loss(wick_model *model) {
    wick_metrics metrics;
    OK(wick_last_metrics(model, &metrics));
    return metrics.loss;
}

static numbers room_for_all(wick_model *model) {
    numbers all = {0};
    for (int i = 0; i < info_of(model).parameters; i++) all.count += item_of(model, WICK_PARAMETER, i).weights;
    all.at = calloc((size_t)all.count + 1, sizeof *all.at);
    return all;
}

static numbers move_all(wick_model *model, wick_status (*move)(wick_model *, const wick_buffer *), numbers all) {
    double *next = all.at;
    for (int i = 0; i < info_of(model).parameters; i++) {
        wick_item item = item_of(model, WICK_PARAMETER, i);
        OK(move(model, &(wick_buffer){item.name, next, item.shape, .type = WICK_FLOAT64}));
        next += item.weights;
    }
    return all;
}

numbers all_weights(wick_model *model) { return move_all(model, wick_read_parameter, room_for_all(model)); }
numbers all_gradients(wick_model *model) { return move_all(model, wick_read_gradient, room_for_all(model)); }
void set_all_weights(wick_model *model, numbers weights) { move_all(model, wick_write_parameter, weights); }

numbers change_since(wick_model *model, numbers before) {
    numbers change = all_weights(model);
    for (int64_t i = 0; i < change.count; i++) change.at[i] -= before.at[i];
    free(before.at);
    return change;
}

void set_parameter(wick_model *model, const char *name, const double *values, int64_t count) {
    OK(wick_write_parameter(model, &(wick_buffer){name, values, WICK_SHAPE(count), .type = WICK_FLOAT64}));
}

bool same_and_free(numbers a, numbers b) {
    bool same = a.count == b.count && !memcmp(a.at, b.at, (size_t)a.count * sizeof *a.at);
    free(a.at);
    free(b.at);
    return same;
}

double relative_error(const double *got, const double *wanted, int64_t count, double floor) {
    double difference = 0, norm = 0;
    for (int64_t i = 0; i < count; i++) {
        difference += (got[i] - wanted[i]) * (got[i] - wanted[i]);
        norm += wanted[i] * wanted[i];
    }
    return difference == 0 ? 0 : sqrt(difference / fmax(norm, floor * floor * (double)count));
}

static unsigned short random_state[3];

void seed_random(uint64_t seed) {
    seed = (seed + 1) * 0x9E3779B97F4A7C15u >> 16;
    memcpy(random_state, &seed, sizeof random_state);
}

int64_t random_below(int64_t limit) { return (int64_t)(erand48(random_state) * (double)limit); }
double random_number(void) { return (double)(random_below(511) - 255) / 128; }

batch random_batch(const wick_model *model, int64_t samples, int64_t classes, int64_t length) {
    batch b = {.count = info_of(model).inputs};
    for (int i = 0; i < b.count; i++) {
        wick_item item = item_of(model, WICK_INPUT, i);
        wick_shape shape = {item.shape.rank + 1, {samples}};
        for (int d = 0; d < item.shape.rank; d++)
            shape.dims[d + 1] = item.shape.dims[d] == WICK_VARIABLE ? length : item.shape.dims[d];
        float *values = malloc((size_t)size_of(shape) * sizeof *values);
        bool is_labels = strcmp(item.type, "input") != 0;
        int64_t limit = strcmp(item.name, "lengths") ? classes : b.arrays[0].shape.dims[1] + 1;
        for (int64_t j = 0, size = size_of(shape); j < size; j++)
            values[j] = is_labels ? (float)random_below(limit) : (float)random_number();
        b.arrays[i] = (wick_buffer){.data = values, .shape = shape};
    }
    return b;
}

void batch_free(batch b) {
    for (int i = 0; i < b.count; i++) free((void *)b.arrays[i].data);
}

wick_data *data_of(const batch *b) {
    wick_data *data;
    OK(wick_data_wrap(&data, b->arrays, b->count));
    return data;
}

static char folder[] = "/tmp/wick test é.XXXXXX";
static pid_t folder_owner;

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts, (void)kind, (void)walk;
    return remove(path);
}

static void remove_folder(void) {
    if (getpid() == folder_owner) nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_path(const char *name) {
    static char paths[8][PATH_MAX];
    static unsigned calls;
    if (!folder_owner) {
        assert_non_null(mkdtemp(folder));
        folder_owner = getpid();
        atexit(remove_folder);
    }
    char *path = paths[calls++ % 8];
    snprintf(path, PATH_MAX, "%s/%s", folder, name);
    return path;
}

void write_file(const char *path, const void *data, size_t size) {
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
}

char *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    fseek(file, 0, SEEK_END);
    *size = (size_t)ftell(file);
    fseek(file, 0, SEEK_SET);
    char *data = calloc(*size + 1, 1);
    assert_int_equal(fread(data, 1, *size, file), *size);
    fclose(file);
    return data;
}

static wick_status copy_operand(const wick_operand *to, const wick_operand *from) {
    for (int64_t i = 0; i < to->rows * to->cols; i++)
        wick_operand_set(to, i / to->cols, i % to->cols, wick_operand_get(from, i / to->cols, i % to->cols));
    return WICK_OK;
}

static wick_status fragile_forward(const wick_layer_call *c) { return copy_operand(&c->output, c->inputs); }

static wick_status fragile_backward(const wick_layer_call *c) {
    return *(const bool *)c->user ? wick_fail(WICK_FILE_ERROR, "it broke")
                                  : copy_operand(c->input_gradients, &c->output_gradient);
}

void register_fragile_layer(const bool *breaks) {
    OK(wick_register_layer("fragile", &(wick_layer_definition){.cpu_forward = fragile_forward,
                                                               .cpu_backward = fragile_backward,
                                                               .user = (void *)breaks}));
}
