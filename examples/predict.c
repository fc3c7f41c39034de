/* Loads a checkpoint and prints the class that it predicts for each sample of an NPY or IDX file. */
#include <stdio.h>
#include <stdlib.h>
#include <wick/wick.h>

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: predict CHECKPOINT SAMPLES\n");
        return 2;
    }
    wick_model *model = NULL;
    wick_data *data = NULL;
    int failed = wick_load(&model, argv[1], NULL) || wick_data_load_array(&data, argv[2]);
    if (!failed) {
        const wick_buffer *samples = wick_data_arrays(data, NULL);
        int64_t count = samples->shape.dims[0];
        int32_t *classes = calloc((size_t)count, sizeof *classes);
        wick_buffer output = {.data = classes, .shape = WICK_SHAPE(count), .type = WICK_INT32};
        failed = wick_predict(model, samples, 1, &output, 1, WICK_CLASSES) != WICK_OK;
        for (int64_t i = 0; !failed && i < count; i++) printf("%d\n", classes[i]);
        free(classes);
    }
    if (failed) fprintf(stderr, "predict: %s\n", wick_error());
    wick_data_free(data);
    wick_model_free(model);
    return failed;
}
