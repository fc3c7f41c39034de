/* Sound files, changed at random, through each reader that wick wrote. A reader has to give a result that can be used,
 * or a status and a message; the sanitizers see the rest. WICK_TEST_SEED and WICK_FUZZ_ROUNDS make other runs. */
#include "models.h"

#include <hdf5.h>
#include <jansson.h>
#include <sys/resource.h>
#include <zlib.h>

enum { SEAL_BYTES = 512, MAX_GROWTH = 256, MEMORY_BYTES = 8 << 20, MAX_SAMPLE_VALUES = 1 << 14 };
static const wick_model_options options = {"cpu", .threads = 1};
static const char checkpoint[] = "checkpoints/format-1.h5";

#define PICK(array) (array)[random_below(COUNT_OF(array))]

static int64_t setting(const char *name, int64_t usual) {
    const char *text = getenv(name);
    return text ? strtoll(text, NULL, 10) : usual;
}

/* A run in which all files load, or none, has not reached much of the reader. */
static void fuzz(wick_status (*try_one)(void)) {
    if (on_gpu) skip(); /* the readers are the same */
    struct rlimit limit;
    getrlimit(RLIMIT_RSS, &limit);
    setrlimit(RLIMIT_RSS, &(struct rlimit){MEMORY_BYTES, limit.rlim_max}); /* large models would only take time */
    int64_t rounds = setting("WICK_FUZZ_ROUNDS", 1000), accepted = 0;
    seed_random((uint64_t)setting("WICK_TEST_SEED", 0));
    for (int64_t round = 0; round < rounds; round++) {
        REFUSED("'model' is NULL", wick_sync(NULL));
        wick_status status = try_one();
        accepted += !status;
        bool is_refusal = status == WICK_BAD_FILE || status == WICK_BAD_ARGUMENT || status == WICK_OUT_OF_MEMORY;
        if (status && (!is_refusal || strstr(wick_error(), "'model' is NULL")))
            fail_msg("round %d: status %d, \"%s\"", (int)round, status, wick_error());
    }
    print_message("%d of %d files loaded\n", (int)accepted, (int)rounds);
    assert_in_range(accepted, 1, rounds - 1);
}

/* Changes bytes that have MAX_GROWTH of room after them, mostly near the start. Returns their new number. */
static size_t mutate_bytes(char *data, size_t size) {
    static const char *const words[] = {"\xff\xff\xff\xff",
                                        "\x7f\xff\xff\xff",
                                        "9999999999999999999",
                                        "-1",
                                        "0",
                                        ",",
                                        "[",
                                        "(",
                                        ")",
                                        "\"",
                                        "'",
                                        "1, 1, 1, 1, 1, ",
                                        "True",
                                        ">"};
    for (int64_t left = 1 + random_below(3); left-- && size;) {
        size_t at = (size_t)random_below((int64_t)(size > 32 && !random_below(3) ? 32 : size));
        const char *word = PICK(words);
        size_t length = strlen(word);
        switch (random_below(6)) {
        case 0: data[at] = (char)(data[at] ^ 1 << random_below(8)); break;
        case 1: data[at] = (char)random_below(random_below(2) ? 16 : 256); break;
        case 2: size = at; break;
        case 3: memmove(data + at, data + at + 1, --size - at); break;
        case 4: memcpy(data + at, word, length < size - at ? length : size - at); break;
        default:
            memmove(data + at + length, data + at, size - at);
            memcpy(data + at, word, length); // NOLINT(bugprone-not-null-terminated-result): these are bytes
            size += length;
        }
    }
    return size;
}

typedef struct {
    json_t *parent, *value;
    const char *key; /* NULL: the parent is a list */
    size_t index;
} json_place;

static json_place random_place(json_t *root) {
    json_place place = {.value = root};
    do {
        size_t count = json_array_size(place.value) + json_object_size(place.value);
        if (!count) break;
        place = (json_place){place.value, .index = (size_t)random_below((int64_t)count)};
        void *member = json_object_iter(place.parent);
        for (size_t i = 0; member && i < place.index; i++) member = json_object_iter_next(place.parent, member);
        place.key = json_object_iter_key(member);
        place.value = member ? json_object_iter_value(member) : json_array_get(place.parent, place.index);
    } while (random_below(8));
    return place;
}

static json_t *replacement(json_t *root, const json_t *old) {
    static const char *const values[] = {"0",
                                         "-1",
                                         "1",
                                         "2",
                                         "3",
                                         "7",
                                         "16384",
                                         "16385",
                                         "134217728",
                                         "2147483647",
                                         "2147483648",
                                         "9223372036854775807",
                                         "-9223372036854775808",
                                         "0.5",
                                         "1e-300",
                                         "1e300",
                                         "true",
                                         "null",
                                         "\"\"",
                                         "\"same\"",
                                         "\"x\"",
                                         "\"y\"",
                                         "\"F64\"",
                                         "[]",
                                         "{}",
                                         "[-1]",
                                         "[0, 0]",
                                         "[-1, -1, -1]",
                                         "[1, 1, 1, 1, 1, 1, 1]",
                                         "[134217728, 134217728, 134217728]",
                                         "[16384, 16384]",
                                         "[\"x\", \"x\"]"};
    if (json_is_integer(old) && random_below(2)) return json_integer(random_below(12) - 1);
    json_t *other = random_place(root).value;
    for (int tries = 0; tries < 8 && json_typeof(other) != json_typeof(old); tries++) other = random_place(root).value;
    return random_below(2) ? json_deep_copy(other) : json_loads(PICK(values), JSON_DECODE_ANY, NULL);
}

/* Text with MAX_GROWTH of room after it, which the caller frees. Mostly it is still JSON, with other values. */
static char *mutated_json(const json_t *sound, size_t *size) {
    json_t *root = json_deep_copy(sound);
    bool as_bytes = !random_below(6);
    for (int64_t left = as_bytes ? 0 : 1 + random_below(2); left--;) {
        json_place place = random_place(root);
        if (!place.parent) break;
        if (!random_below(5))
            place.key ? json_object_del(place.parent, place.key) : json_array_remove(place.parent, place.index);
        else if (place.key)
            json_object_set_new(place.parent, place.key, replacement(root, place.value));
        else
            (random_below(3) ? json_array_set_new : json_array_insert_new)(place.parent, place.index,
                                                                           replacement(root, place.value));
    }
    *size = json_dumpb(root, NULL, 0, JSON_COMPACT);
    char *text = calloc(*size + MAX_GROWTH, 1);
    json_dumpb(root, text, *size, JSON_COMPACT);
    json_decref(root);
    if (as_bytes) *size = mutate_bytes(text, *size);
    text[*size] = 0;
    return text;
}

static bool is_small(const wick_model *model) {
    double values = 0;
    for (int i = 0; i < info_of(model).layers; i++) {
        wick_shape shape = item_of(model, WICK_LAYER, i).shape;
        double size = 1;
        for (int d = 0; d < shape.rank; d++) size *= shape.dims[d] == WICK_VARIABLE ? 3 : (double)shape.dims[d];
        values += size;
    }
    return values < MAX_SAMPLE_VALUES && info_of(model).inputs <= COUNT_OF((batch){0}.arrays);
}

/* What has loaded has to train or refuse to, and to save a file that loads. */
static wick_status load_and_use(const char *contents, size_t size) {
    char *exact = memcpy(malloc(size + !size), contents, size); /* so that a read past the end is seen */
    wick_model *model, *again;
    wick_status status = wick_load_from_memory(&model, exact, size, &options);
    free(exact);
    if (status) return status;
    if (is_small(model)) {
        batch b = random_batch(model, 3, 2, 3);
        wick_data *data = data_of(&b);
        wick_status trained = fit_steps(model, data, 2, 2);
        assert_true(trained != WICK_DEVICE_ERROR && trained != WICK_CHECK_FAILED);
        wick_data_free(data);
        batch_free(b);
    }
    if (is_small(model) && !random_below(4)) {
        OK(wick_save_weights(model, scratch_path("used.h5")));
        OK(wick_load(&again, scratch_path("used.h5"), &options));
        if (!wick_save_safetensors(model, scratch_path("used"), NULL))
            OK(wick_load_weights(again, scratch_path("used"), NULL));
        assert_true(same_weights(model, again));
        wick_model_free(again);
    }
    wick_model_free(model);
    return WICK_OK;
}

/* The sizes that a case leaves open, as "$A", become small numbers. */
static json_t *random_layer_case(void) {
    size_t size;
    char *text = read_file("layer_cases.json", &size);
    char sizes[128];
    for (int i = 0; i < COUNT_OF(sizes); i++) sizes[i] = (char)('4' + random_below(6));
    for (char *open = text; (open = strstr(open, "\"$"));)
        memcpy(open, (char[]){' ', ' ', sizes[open[2] & 127], ' '}, 4);
    json_t *cases = json_loads(text, 0, NULL), *description = NULL;
    assert_non_null(cases);
    while (!description) description = json_incref(json_object_get(random_place(cases).value, "model"));
    json_decref(cases);
    free(text);
    return description;
}

static wick_status try_description(void) {
    size_t size;
    json_t *sound = random_layer_case();
    char *text = mutated_json(sound, &size);
    wick_status status = load_and_use(text, size);
    free(text);
    json_decref(sound);
    return status;
}

TEST(descriptions) { fuzz(try_description); }

static wick_status try_array(const char *sound, size_t size) {
    char contents[1024];
    memcpy(contents, sound, size);
    write_file(scratch_path("array"), contents, mutate_bytes(contents, size));
    wick_data *data;
    wick_status status = wick_data_load_array(&data, scratch_path("array"));
    if (status) return status;
    const wick_buffer *array = wick_data_arrays(data, NULL);
    size_t bytes = (size_t)size_of(array->shape) * wick_type_size(array->type);
    assert_in_range(bytes, 1, size + MAX_GROWTH);
    memcpy(contents, array->data, bytes);
    wick_data_free(data);
    return WICK_OK;
}

static wick_status try_idx(void) {
    static const char sound[4 + 3 * 4 + 24] = {0, 0, 0x0b, 3, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0, 2};
    return try_array(sound, sizeof sound);
}

TEST(idx_files) { fuzz(try_idx); }

static wick_status try_npy(void) {
    static const char sound[][10 + 64 + 24] = {
        "\x93NUMPY\1\0\x40\0{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }    \n",
        "\x93NUMPY\2\0\x3e\0\0\0{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3, 2), }\n"};
    return try_array(PICK(sound), sizeof *sound);
}

TEST(npy_files) { fuzz(try_npy); }

static wick_model *target;
static char *sound_safetensors;
static size_t sound_size;

/* Either the file or the map is changed. A refusal leaves the weights as they were. */
static wick_status try_safetensors(void) {
    static const char sound_map[] = JSON({"rename" : {"h*d.*" : "h*d.*", "norm" : "norm"}, "ignore" : ["*.mask"],
                                          "transpose" : [], "channels_last" : ["flatten_1"]});
    uint64_t length;
    memcpy(&length, sound_safetensors, 8);
    bool in_map = !random_below(4);
    json_t *sound = in_map ? json_loads(sound_map, 0, NULL) : json_loadb(sound_safetensors + 8, length, 0, NULL);
    size_t text_size, size = sound_size;
    char *text = mutated_json(sound, &text_size), *contents = malloc(sound_size + text_size + MAX_GROWTH);
    memcpy(contents, sound_safetensors, sound_size);
    if (!in_map && random_below(4)) {
        size = sound_size - length + text_size;
        memcpy(contents, &text_size, 8);
        memcpy(mempcpy(contents + 8, text, text_size), sound_safetensors + 8 + length, sound_size - 8 - length);
    } else if (!in_map) {
        size = mutate_bytes(contents, size);
    }
    write_file(scratch_path("tensors"), contents, size);
    numbers before = all_weights(target);
    wick_status status =
        wick_load_weights(target, scratch_path("tensors"), &(wick_weights_options){.map = in_map ? text : NULL});
    assert_true(same_and_free(before, all_weights(target)) || !status);
    free(contents), free(text);
    json_decref(sound);
    return status;
}

TEST(safetensors_files_and_maps) {
    if (on_gpu) skip();
    OK(wick_load(&target, checkpoint, &options));
    OK(wick_save_safetensors(target, scratch_path("tensors"), NULL));
    sound_safetensors = read_file(scratch_path("tensors"), &sound_size);
    fuzz(try_safetensors);
    free(sound_safetensors);
    wick_model_free(target);
}

static void put_dataset(hid_t file, const char *path, hid_t type, hid_t extent, hid_t layout, const void *data) {
    hid_t dataset = H5Dcreate2(file, path, type, extent, H5P_DEFAULT, layout, H5P_DEFAULT);
    assert_true(dataset >= 0 && (!data || H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, data) >= 0));
    H5Dclose(dataset);
    H5Sclose(extent);
}

static void mutate_text_dataset(hid_t file, const char *path) {
    char stored[4096] = "";
    hid_t dataset = H5Dopen2(file, path, H5P_DEFAULT), type = H5Tcopy(dataset);
    assert_true(H5Tget_size(type) < sizeof stored &&
                H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, stored) >= 0);
    H5Dclose(dataset);
    H5Ldelete(file, path, H5P_DEFAULT);
    size_t size;
    json_t *sound = json_loads(stored, 0, NULL);
    char *text = mutated_json(sound, &size);
    bool is_variable = random_below(2);
    H5Tset_size(type, is_variable ? H5T_VARIABLE : size + !size);
    put_dataset(file, path, type, H5Screate(H5S_SCALAR), H5P_DEFAULT, is_variable ? (void *)&text : text);
    H5Tclose(type);
    json_decref(sound);
    free(text);
}

/* In chunks, so that a huge shape takes no room. */
static void put_random_dataset(hid_t file, const char *path) {
    static const hsize_t sizes[] = {0, 1, 2, 3, 3, 3, 18, (hsize_t)1 << 31, (hsize_t)1 << 62},
                         ones[] = {1, 1, 1, 1, 1, 1, 1, 1};
    static const uint64_t counts[] = {0, 9, 10, INT32_MAX, UINT32_MAX, ((uint64_t)1 << 53) - 1, INT64_MAX, UINT64_MAX};
    const hid_t types[] = {H5T_NATIVE_UINT64, H5T_NATIVE_UINT64, H5T_IEEE_F64BE, H5T_STD_I8LE, H5T_C_S1, H5T_STD_B8LE};
    hsize_t dims[COUNT_OF(ones)];
    int rank = (int)random_below(random_below(4) ? 2 : COUNT_OF(dims));
    for (int i = 0; i < rank; i++) dims[i] = sizes[random_below(COUNT_OF(sizes) - (i ? 2 : 0))];
    hid_t layout = H5Pcreate(H5P_DATASET_CREATE);
    if (rank) H5Pset_chunk(layout, rank, ones);
    if (rank && !random_below(4)) H5Pset_deflate(layout, 1);
    hid_t extent = random_below(16) || rank ? H5Screate_simple(rank, dims, NULL) : H5Screate(H5S_NULL);
    put_dataset(file, path, PICK(types), extent, layout, rank ? NULL : &PICK(counts));
    H5Pclose(layout);
}

static void mutate_checkpoint(hid_t file) {
    static const char *const paths[] = {"graph",
                                        "training/optimizers",
                                        "training",
                                        "weights",
                                        "training/step",
                                        "training/epoch",
                                        "training/position",
                                        "training/draws",
                                        "training/seed",
                                        "training/moment1",
                                        "weights/head.bias",
                                        "weights/conv.weight",
                                        "weights/norm.running_var",
                                        "training/moment2/norm.bias"};
    if (random_below(2)) {
        mutate_text_dataset(file, paths[random_below(2)]);
        return;
    }
    const char *path = PICK(paths);
    assert_true(H5Ldelete(file, path, H5P_DEFAULT) >= 0);
    switch (random_below(8)) {
    case 0: break;
    case 1: H5Lcreate_soft(path, file, path, H5P_DEFAULT, H5P_DEFAULT); break;
    case 2: H5Lcreate_hard(file, "/", file, path, H5P_DEFAULT, H5P_DEFAULT); break;
    default: put_random_dataset(file, path);
    }
}

/* HDF5 makes the changes, so its own structures stay sound, and then the file gets a new seal. */
static wick_status try_checkpoint(void) {
    const char *path = scratch_path("body.h5");
    size_t size;
    char *contents = read_file(checkpoint, &size);
    write_file(path, contents + SEAL_BYTES, size - SEAL_BYTES);
    free(contents);
    hid_t file = H5Fopen(path, H5F_ACC_RDWR, H5P_DEFAULT);
    mutate_checkpoint(file);
    assert_true(H5Fclose(file) >= 0);
    char *body = read_file(path, &size);
    contents = calloc(SEAL_BYTES + size, 1);
    snprintf(contents, SEAL_BYTES, "wick checkpoint, format 1, %zu bytes of HDF5 with CRC-32 %08lx\n", size,
             crc32_z(0, (unsigned char *)body, size));
    memcpy(contents + SEAL_BYTES, body, size);
    wick_status status = load_and_use(contents, SEAL_BYTES + size);
    assert_true(!status || !strstr(wick_error(), "checksum"));
    assert_int_equal(H5Fget_obj_count(H5F_OBJ_ALL, H5F_OBJ_FILE | H5F_OBJ_DATASET | H5F_OBJ_GROUP), 0);
    free(contents), free(body);
    return status;
}

TEST(checkpoints_behind_a_valid_seal) { fuzz(try_checkpoint); }

RUN_TESTS(T(descriptions), T(idx_files), T(npy_files), T(safetensors_files_and_maps),
          T(checkpoints_behind_a_valid_seal))
