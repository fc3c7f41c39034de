/* Scaling inside a model, and errors in raw units. */
#include "models.h"

enum { SAMPLES = 256 };

#define LINEAR JSON({"input" : [3], "layers" : [ {"type" : "dense", "units" : 2, "name" : "head"} ], "loss" : "mse"})

static float x[SAMPLES][3], y[SAMPLES][2], predicted[SAMPLES][2];

/* Features and targets far from 0 and of very different sizes, and a feature that never changes. */
static batch awkward_batch(void) {
    for (int i = 0; i < SAMPLES; i++) {
        float a = (float)random_number(), b = (float)random_number();
        memcpy(x[i], (float[]){30000 + 2 * a, b / 1024, 7}, sizeof *x);
        memcpy(y[i], (float[]){5000 + 100 * (a + b), (a - b) / 128}, sizeof *y);
    }
    return (batch){{{"x", x, WICK_SHAPE(SAMPLES, 3)}, {"y", y, WICK_SHAPE(SAMPLES, 2)}}, 2};
}

static void check_errors(wick_model *model, const batch *b, const wick_data *data) {
    double squares = 0, sizes = 0;
    wick_errors errors;
    OK(wick_predict(model, b->arrays, 1, &(wick_buffer){.data = predicted, .shape = b->arrays[1].shape}, 1, WICK_RAW));
    for (int i = 0; i < SAMPLES; i++)
        for (int j = 0; j < 2; j++) {
            squares += pow(predicted[i][j] - y[i][j], 2);
            sizes += fabsf(predicted[i][j] - y[i][j]);
        }
    OK(wick_evaluate_errors(model, data, &errors));
    NEAR(errors.rmse / sqrt(squares / (2 * SAMPLES)), 1, 1e-5);
    NEAR(errors.mae / (sizes / (2 * SAMPLES)), 1, 1e-5);
}

TEST(a_standardized_model_takes_and_gives_raw_values) {
    batch b = awkward_batch();
    wick_data *data = data_of(&b), *resident;
    FOR_PRECISIONS (precision) {
        wick_model *plain = model_of(LINEAR, precision), *scaled, *loaded;
        OK(wick_data_upload(&resident, data, plain));
        OK(wick_model_standardized(&scaled, plain, resident));
        assert_true(item_of(scaled, WICK_INPUT, 1).is_target &&
                    !strcmp(item_of(scaled, WICK_OUTPUT, 0).name, "head_raw"));
        check_errors(plain, &b, data);
        check_errors(scaled, &b, resident);
        OK(wick_set_optimizer(scaled, NULL, wick_sgd(0.5, 0)));
        OK(fit_steps(scaled, data, 30, SAMPLES));
        OK(wick_save(scaled, scratch_path("scaled.h5")));
        OK(wick_load(&loaded, scratch_path("scaled.h5"), &(wick_model_options){"cpu"}));
        OK(wick_predict(loaded, b.arrays, 1, &(wick_buffer){.data = predicted, .shape = b.arrays[1].shape}, 1,
                        WICK_RAW));
        double share = is_rounded(precision) ? 0.03 : 1e-4; /* of each target's unit */
        for (int i = 0; i < SAMPLES; i++) {
            NEAR(predicted[i][0], y[i][0], 100 * share);
            NEAR(predicted[i][1], y[i][1], share / 128);
        }
        wick_model_free(loaded);
        REFUSED("has been trained", wick_model_standardized(&loaded, scaled, data));
        wick_data_free(resident);
        wick_model_free(plain), wick_model_free(scaled);
    }
    wick_data_free(data);
}

TEST(statistics_cover_every_piece) {
    enum { COUNT = 400001 };
    float(*many)[3] = malloc(COUNT * sizeof *many);
    double mean[3], std[3];
    for (int i = 0; i < COUNT; i++) memcpy(many[i], (float[]){(float)i, 30000 + (float)(i > 0), 7}, sizeof *many);
    batch b = {{{"x", many, WICK_SHAPE(COUNT, 3)}}, 1};
    wick_data *data = data_of(&b);
    const char *json = JSON({"input" : [3], "layers" : [ {"type" : "relu"} ]});
    wick_model *plain = model_with(json, (wick_model_options){on_emulator ? "cpu" : NULL, WICK_F64}), *scaled;
    OK(wick_model_standardized(&scaled, plain, data));
    OK(wick_read_parameter(scaled, &(wick_buffer){"x_scaled.mean", mean, WICK_SHAPE(3), WICK_FLOAT64}));
    OK(wick_read_parameter(scaled, &(wick_buffer){"x_scaled.std", std, WICK_SHAPE(3), WICK_FLOAT64}));
    NEAR(mean[0], (COUNT - 1) / 2.0, 1e-6);
    NEAR(std[0], sqrt(((double)COUNT * COUNT - 1) / 12), 1e-4);
    NEAR(std[1], sqrt(COUNT - 1) / COUNT, 1e-9);
    assert_true(mean[2] == 7 && std[2] == 1);
    wick_model_free(scaled);
    many[COUNT - 1][1] = NAN;
    REFUSED("'x' cannot be standardized: the data holds Inf or NaN", wick_model_standardized(&scaled, plain, data));
    wick_data_free(data);
    free(many);
    wick_model_free(plain);
}

TEST(scaling_goes_only_where_it_belongs) {
    const struct {
        const char *json, *layers;
    } rows[] = {
        {LINEAR, "x x_scaled head head_raw y y_scaled mse_1 "},
        {JSON({"input" : [3], "layers" : [ {"type" : "dense", "units" : 2}, {"type" : "sigmoid"} ], "loss" : "mse"}),
                          "x x_scaled dense_1 sigmoid_1 y mse_1 "},
              {JSON({"input" : [3], "layers" : [ {"type" : "scale", "scale" : 9}, {"type" : "dense", "units" : 2} ], "loss" : "cross_entropy"}),
                                "x scale_1 scale_1_scaled dense_1 y cross_entropy_1 "},
                    {JSON({"input" : [3], "layers" : [ {"type" : "dense", "units" : 3}, {"type" : "mse", "from" : [ "dense_1", "x" ]} ]}),
                                                       "x x_scaled dense_1 dense_1_raw mse_1 "}};
    for (int i = 0; i < COUNT_OF(rows); i++) {
        wick_model *plain = model_of(rows[i].json, WICK_F32), *once, *twice;
        batch b = random_batch(plain, 20, 2, 0);
        wick_data *data = data_of(&b);
        wick_errors errors;
        OK(wick_model_standardized(&once, plain, data));
        OK(wick_model_standardized(&twice, once, data));
        char layers[200] = "";
        for (int layer = 0; layer < info_of(twice).layers; layer++)
            sprintf(layers + strlen(layers), "%s ", item_of(twice, WICK_LAYER, layer).name);
        assert_string_equal(layers, rows[i].layers);
        OK(wick_evaluate_errors(twice, data, &errors));
        assert_true(strstr(layers, "mse") ? errors.rmse > errors.mae : isnan(errors.rmse) && isnan(errors.mae));
        wick_data_free(data);
        batch_free(b);
        wick_model_free(plain), wick_model_free(once), wick_model_free(twice);
    }
}

RUN_TESTS(T(a_standardized_model_takes_and_gives_raw_values), T(statistics_cover_every_piece),
          T(scaling_goes_only_where_it_belongs))
