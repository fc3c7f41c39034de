/* Convolution, pooling and normalisation on inputs whose right results are known. */
#include "models.h"

/* The output of one forward pass in training, and the input's gradient when the output's is all ones. */
static void there_and_back(wick_model *model, wick_buffer x, float *y, float *slope) {
    wick_buffer out = {.data = y}, back = x;
    OK(wick_output_shape(model, &x, 1, NULL, &out.shape));
    OK(wick_forward(model, WICK_TRAIN, &x, 1, &out, 1));
    float *ones = malloc((size_t)size_of(out.shape) * sizeof *ones);
    for (int64_t i = 0; i < size_of(out.shape); i++) ones[i] = 1;
    out.data = ones, back.data = slope;
    OK(wick_backward(model, WICK_INPUT_GRADIENTS_ONLY, &out, 1, &back, 1));
    free(ones);
}

TEST(a_window_of_minus_infinity_has_one_winner_inside_the_image) {
    FOR_PRECISIONS (precision) {
        wick_model *model = model_of(
            JSON({"input" : [ 2, 2, 1 ], "layers" : [ {"type" : "maxpool", "size" : 3, "padding" : 1} ]}), precision);
        float x[] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, y[1], slope[4];
        there_and_back(model, (wick_buffer){.data = x, .shape = WICK_SHAPE(1, 2, 2, 1)}, y, slope);
        assert_true(y[0] == -INFINITY);
        assert_memory_equal(slope, ((float[]){1, 0, 0, 0}), sizeof slope);
        x[2] = NAN, x[3] = 5;
        there_and_back(model, (wick_buffer){.data = x, .shape = WICK_SHAPE(1, 2, 2, 1)}, y, slope);
        assert_true(isnan(y[0]));
        wick_model_free(model);
    }
}

TEST(a_row_that_no_window_reads_gets_no_gradient) {
    FOR_PRECISIONS (precision) {
        wick_model *model =
            model_with(JSON({"input" : [ 6, 9, 1 ], "layers" : [ {"type" : "conv2d", "filters" : 1, "kernel" : 3, "stride" : 2, "init" : {"type" : "constant", "value" : 1}} ]}),
                                         (wick_model_options){.precision = precision, .debug = WICK_GUARD_MEMORY});
        float x[6][9] = {{0}}, y[8], slope[6][9];
        there_and_back(model, (wick_buffer){.data = x, .shape = WICK_SHAPE(1, 6, 9, 1)}, y, *slope);
        for (int i = 0; i < 54; i++) {
            int windows = ((int[]){1, 1, 2, 1, 1, 0})[i / 9] * ((int[]){1, 1, 2, 1, 2, 1, 2, 1, 1})[i % 9];
            NEAR(slope[i / 9][i % 9], windows, 0);
        }
        wick_model_free(model);
    }
}

TEST(norms_keep_a_small_spread_around_a_large_mean) {
    const char *const descriptions[] = {
        JSON({"input" : [ 4, 1 ], "layers" : [ {"type" : "batchnorm"} ]}),
              JSON({"input" : [ 2, 2 ], "layers" : [ {"type" : "groupnorm", "groups" : 1} ]})};
    FOR_PRECISIONS (precision) {
        for (int i = 0; i < COUNT_OF(descriptions); i++) {
            wick_model *model = model_of(descriptions[i], precision);
            float x[] = {30000, 30002, 30004, 30006}, y[4], slope[4];
            there_and_back(model, (wick_buffer){.data = x, .shape = WICK_SHAPE(1, 4)}, y, slope);
            for (int j = 0; j < 4; j++) NEAR(y[j], (2 * j - 3) / sqrt(5), 1e-5);
            wick_model_free(model);
        }
    }
}

TEST(batch_norm_refuses_one_value_a_channel_but_predicts_from_it) {
    wick_model *model =
        model_of(JSON({"input" : [3], "layers" : [ {"type" : "batchnorm"} ], "loss" : "mse"}), WICK_F32);
    batch b = random_batch(model, 1, 0, 0);
    numbers before = all_weights(model);
    float y[3];
    REFUSED("layer 'batchnorm_1': batch norm cannot train on one value for each channel",
            wick_step(model, b.arrays, 2));
    OK(wick_predict(model, b.arrays, 1, &(wick_buffer){.data = y, .shape = WICK_SHAPE(1, 3)}, 1, WICK_RAW));
    assert_true(same_and_free(before, all_weights(model)));
    batch_free(b);
    wick_model_free(model);
}

/* Through the C calls, with every option of theirs. */
static wick_model *small_cnn(wick_model_options options) {
    wick_graph *g = wick_graph_new();
    wick_node x = wick_random_flip(g, wick_random_crop(g, wick_input(g, "x", WICK_SHAPE(9, 8, 2)), 1));
    x = wick_conv2d(
        g, x, 6, 3,
        &(wick_conv_options){.no_bias = true, .padding = WICK_SAME, .groups = 2, .width = &(wick_axis){.kernel = 2}});
    x = wick_maxpool(g, wick_relu(g, wick_batchnorm(g, x, NULL)), 2, NULL);
    x = wick_groupnorm(g, wick_conv_transpose2d(g, wick_upsample(g, x, 1, 2), 8, 2, &(wick_conv_options){.stride = 2}),
                       2, NULL);
    x = wick_name(g, wick_avgpool(g, x, 3, &(wick_pool_options){.stride = 2, .padding = 1}), "map");
    wick_cross_entropy(g, wick_dense(g, wick_flatten(g, x), 2, NULL), wick_labels(g, "y"), NULL);
    wick_model *model;
    options.device = test_device;
    OK(wick_model_new(&model, g, &options));
    wick_graph_free(g);
    return model;
}

TEST(a_step_changes_every_tensor_and_a_faulty_one_none) {
    FOR_PRECISIONS (precision) {
        wick_model *model = small_cnn((wick_model_options){.precision = precision});
        batch b = random_batch(model, 6, 2, 0);
        wick_shape shape;
        OK(wick_output_shape(model, b.arrays, 1, "map", &shape));
        assert_memory_equal(shape.dims, ((int64_t[]){6, 4, 6, 8}), 4 * sizeof(int64_t));
        OK(wick_gradcheck(model, NULL, &(wick_gradcheck_options){.batch = 8}));
        OK(wick_set_optimizer(model, NULL, wick_sgd(0.1, 0)));
        numbers before = all_weights(model);
        OK(wick_step(model, b.arrays, 2));
        numbers after = all_weights(model);
        for (int64_t i = 0, first = 0; i < info_of(model).parameters;
             first += item_of(model, WICK_PARAMETER, (int)i++).weights)
            assert_memory_not_equal(before.at + first, after.at + first,
                                    (size_t)item_of(model, WICK_PARAMETER, (int)i).weights * sizeof(double));
        *(float *)b.arrays[1].data = 2;
        wick_status status = wick_step(model, b.arrays, 2);
        FAILS(WICK_BAD_LABEL, "step 2", status ? status : wick_sync(model));
        assert_true(same_and_free(after, all_weights(model))); /* the running statistics too */
        free(before.at);
        batch_free(b);
        wick_model_free(model);
    }
}

static wick_model *loaded(const char *path, wick_model_options options) {
    wick_model *model;
    options.device = test_device;
    OK(wick_load(&model, path, &options));
    return model;
}

TEST(the_bundled_cnns_resume_with_the_same_bits_however_they_are_run) {
    if (on_emulator) skip();
    const char *const paths[] = {"../models/mnist-cnn.json", "../models/resnet20.json"};
    int64_t samples = on_gpu ? 128 : 2, steps = on_gpu ? 40 : 4;
    for (int i = 0; i < 4; i++) {
        wick_model_options usual = {.precision = i / 2 ? WICK_BF16 : WICK_F32}, plain = usual;
        plain.threads = 1, plain.debug = WICK_NO_EARLY_LAUNCH | WICK_NO_REPLAY;
        wick_model *whole = loaded(paths[i % 2], usual), *parts = loaded(paths[i % 2], plain);
        batch b = random_batch(whole, samples * 30, 10, 0);
        wick_data *data = data_of(&b);
        OK(fit_steps(whole, data, steps, samples));
        OK(fit_steps(parts, data, 1, samples));
        OK(wick_save(parts, scratch_path("cnn.h5")));
        wick_model_free(parts);
        parts = loaded(scratch_path("cnn.h5"), plain);
        OK(fit_steps(parts, data, steps - 1, samples));
        assert_true(same_weights(whole, parts));
        wick_data_free(data);
        batch_free(b);
        wick_model_free(whole), wick_model_free(parts);
    }
}

TEST(the_last_of_70000_samples_is_right) {
    if (on_emulator) skip();
    enum { SAMPLES = 70000 };
    static float all[SAMPLES][2];
    FOR_PRECISIONS (precision) {
        wick_model *model = small_cnn((wick_model_options){.precision = precision});
        batch b = random_batch(model, SAMPLES, 2, 0);
        wick_buffer last = rows_of(b.arrays[0], SAMPLES - 1, 1);
        float alone[2];
        OK(wick_forward(model, WICK_EVAL, b.arrays, 1, &(wick_buffer){.data = all, .shape = WICK_SHAPE(SAMPLES, 2)},
                        1));
        OK(wick_predict(model, &last, 1, &(wick_buffer){.data = alone, .shape = WICK_SHAPE(1, 2)}, 1, WICK_RAW));
        for (int i = 0; i < 2; i++) NEAR(all[SAMPLES - 1][i], alone[i], is_rounded(precision) ? 1e-2 : 1e-5);
        if (on_gpu) OK(wick_step(model, b.arrays, 2));
        OK(wick_sync(model));
        batch_free(b);
        wick_model_free(model);
        if (!on_gpu) break;
    }
}

/* On a GPU, float64 goes through a chain, and the other types through a kernel of their own. */
TEST(shuffled_images_of_every_type_train_alike) {
    enum { SAMPLES = 6, VALUES = SAMPLES * 35 * 33 * 3 };
    static uint8_t bytes[VALUES];
    static uint16_t halves[VALUES];
    static float floats[VALUES];
    static double doubles[VALUES];
    const int32_t labels[SAMPLES] = {0, 1, 2, 2, 0, 1};
    for (int i = 0; i < VALUES; i++) {
        uint32_t bits;
        doubles[i] = floats[i] = bytes[i] = (uint8_t)random_below(256);
        memcpy(&bits, &floats[i], sizeof bits);
        halves[i] = (uint16_t)(bits >> 16);
    }
    const wick_shape shape = WICK_SHAPE(SAMPLES, 35, 33, 3);
    const wick_buffer images[] = {{NULL, doubles, shape, WICK_FLOAT64},
                                  {NULL, floats, shape, WICK_FLOAT32},
                                  {NULL, halves, shape, WICK_BFLOAT16},
                                  {NULL, bytes, shape, WICK_UINT8}};
    FOR_PRECISIONS (precision) {
        numbers wanted = {0};
        for (int i = 0; i < COUNT_OF(images); i++) {
            wick_model *model = model_of(
                JSON({"input": [35, 33, 3], "layers": [{"type": "scale", "scale": 0.00390625, "shift": -0.5},
                {"type": "conv2d", "filters": 8, "kernel": 4, "stride": 4}, {"type": "relu"}, {"type": "flatten"}, {"type": "dense", "units": 3}], "loss": "cross_entropy"}),
                                             precision);
            wick_data *data;
            OK(wick_data_wrap(&data, (wick_buffer[]){images[i], {NULL, labels, WICK_SHAPE(SAMPLES), WICK_INT32}}, 2));
            OK(fit_steps(model, data, 3, 4));
            numbers got = all_weights(model);
            if (!i) wanted = got;
            assert_memory_equal(got.at, wanted.at, (size_t)wanted.count * sizeof *got.at);
            if (i) free(got.at);
            wick_data_free(data);
            wick_model_free(model);
        }
        free(wanted.at);
    }
}

RUN_TESTS(T(a_window_of_minus_infinity_has_one_winner_inside_the_image), T(a_row_that_no_window_reads_gets_no_gradient),
          T(norms_keep_a_small_spread_around_a_large_mean),
          T(batch_norm_refuses_one_value_a_channel_but_predicts_from_it),
          T(a_step_changes_every_tensor_and_a_faulty_one_none),
          T(the_bundled_cnns_resume_with_the_same_bits_however_they_are_run), T(the_last_of_70000_samples_is_right),
          T(shuffled_images_of_every_type_train_alike))
