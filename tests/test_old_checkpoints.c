/* Each file in checkpoints/ was written by the version that brought in its format, which also gave the scores here.
 * Never write one anew: users have files like it. */
#include "models.h"

static void expect_scores(wick_model *model, wick_buffer images, const double *wanted) {
    double scores[6];
    wick_buffer output = {.data = scores, .shape = WICK_SHAPE(2, 3), .type = WICK_FLOAT64};
    images = rows_of(images, 0, 2);
    OK(wick_predict(model, &images, 1, &output, 1, WICK_RAW));
    for (int i = 0; i < COUNT_OF(scores); i++) NEAR(scores[i], wanted[i], 1e-5);
}

/* Convolution, batch norm, dropout and dense, under Adam and a second optimizer, in the middle of the third epoch. */
TEST(format_1_predicts_and_resumes) {
    static const double as_saved[] = {0.2543236, 0.0458315, -0.3940401, 0.2008766, 0.5863042, 0.0521260},
                        five_steps_on[] = {0.6999798, -0.4001298, -0.4914802, 0.1856873, 0.7987322, -0.2464258};
    float images[10 * 4 * 4 * 2], labels[10];
    for (int i = 0; i < COUNT_OF(images); i++) images[i] = (float)(i * 37 % 29 - 14) / 8;
    for (int i = 0; i < COUNT_OF(labels); i++) labels[i] = (float)(i % 3);
    const batch b = {{{.data = images, .shape = WICK_SHAPE(10, 4, 4, 2)}, {.data = labels, .shape = WICK_SHAPE(10)}},
                     2};
    wick_data *data = data_of(&b);
    const wick_precision precisions[] = {WICK_F32, WICK_F64};
    for (int i = 0; i < COUNT_OF(precisions); i++) {
        wick_model *model;
        OK(wick_load(&model, "checkpoints/format-1.h5", &(wick_model_options){test_device, precisions[i]}));
        assert_true(info_of(model).steps == 7 && info_of(model).epochs == 2);
        expect_scores(model, b.arrays[0], as_saved);
        OK(fit_steps(model, data, 5, 0));
        assert_true(info_of(model).steps == 12 && info_of(model).epochs == 4);
        expect_scores(model, b.arrays[0], five_steps_on);
        wick_model_free(model);
    }
    wick_data_free(data);
}

RUN_TESTS(T(format_1_predicts_and_resumes))
