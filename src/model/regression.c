/* RMSE and MAE, summed on the host from predictions. */
#include "model/regression.h"

#include "core/options.h"
#include "layers/layers.h"
#include "model/data.h"
#include "model/predict.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

bool is_regression_loss(const node *n) {
    static const char *const names[] = {"mse", "l1", "huber"};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (!strcmp(n->type->name, names[i])) return true;
    return false;
}

typedef struct {
    double squares, sizes, count;
    const double *units; /* of each place along the last axis */
    int64_t width;
} error_sums;

static void add_errors(const double *values, int64_t size, void *user) {
    error_sums *sums = user;
    for (int64_t row = 0; row < size; row += sums->width)
        for (int64_t col = 0; col < sums->width; col++) {
            double error = (values[row + col] - values[size + row + col]) * sums->units[col];
            sums->squares += error * error;
            sums->sizes += fabs(error);
        }
    sums->count += (double)size;
}

static wick_status add_loss(wick_model *model, const wick_data *data, const node *loss, error_sums *sums) {
    const node *target = node_at(model->graph, loss->inputs[1]);
    bool is_scaled = target->type == &standardize_layer;
    sums->width = is_scaled ? shape_last(&target->shape) : 1;
    double *units = malloc((size_t)sums->width * sizeof *units);
    if (!units) return NO_MEMORY();
    units[0] = 1;
    sums->units = units;
    int deviations = target->first_parameter + 1;
    wick_status status = is_scaled ? parameter_read(model, deviations, SPACE_WEIGHTS, WICK_FLOAT64, units) : WICK_OK;
    if (!status) status = visit_values(model, data, loss->inputs, 2, add_errors, sums);
    free(units);
    return status;
}

wick_status wick_evaluate_errors_sized(wick_model *model, const wick_data *data, wick_errors *errors, size_t size) {
    REQUIRE(model);
    TRY(data_require_arrays(data));
    REQUIRE(errors);
    error_sums sums = {0};
    FOR_EACH (loss, model->graph->losses)
        if (is_regression_loss(node_at(model->graph, *loss)))
            TRY(add_loss(model, data, node_at(model->graph, *loss), &sums));
    wick_errors whole = {NAN, NAN};
    if (sums.count > 0) whole = (wick_errors){sqrt(sums.squares / sums.count), sums.sizes / sums.count};
    EXPORT(errors, size, whole);
    return WICK_OK;
}
