/* wick predict: a file for each input, then one for each output that is wanted. */
#include "commands.h"

#include <inttypes.h>
#include <stdlib.h>

enum { MAX_BUFFERS = 32 };

static wick_buffer make_output(const invocation *given, wick_model *model, const wick_buffer *inputs, int input_count,
                               int index) {
    wick_item item;
    must(wick_get_item(model, WICK_OUTPUT, index, &item));
    wick_buffer output = {item.name, .type = info_of(model).precision == WICK_F64 ? WICK_FLOAT64 : WICK_FLOAT32};
    must(wick_output_shape(model, inputs, input_count, item.name, &output.shape));
    if (given->classes) output.type = WICK_INT64;
    if (given->classes && output.shape.rank > 1) output.shape.rank--;
    int64_t count = 1;
    for (int i = 0; i < output.shape.rank; i++) count *= output.shape.dims[i];
    output.data = allocate(count, wick_type_size(output.type));
    return output;
}

void command_predict(const invocation *given, wick_model *model) {
    if (given->probabilities && given->classes) quit(EXIT_USAGE, "give --probabilities or --classes, not both");
    wick_model_info info = info_of(model);
    wick_data *files[MAX_BUFFERS];
    wick_buffer inputs[MAX_BUFFERS], outputs[MAX_BUFFERS];
    char **paths = given->words + 1;
    int input_count = 0, output_count = 0;
    for (int i = 0; i < info.inputs; i++) {
        wick_item item;
        must(wick_get_item(model, WICK_INPUT, i, &item));
        if (item.is_target) continue;
        if (!paths[0] || !paths[1])
            quit(EXIT_USAGE, "the model needs a file for its input '%s' too, before the output's", item.name);
        must(wick_data_load_array(&files[input_count], *paths++));
        inputs[input_count] = *wick_data_arrays(files[input_count], NULL);
        inputs[input_count++].name = item.name;
    }
    for (; paths[output_count]; output_count++) {
        if (output_count == info.outputs)
            quit(EXIT_USAGE, "there are more files than the model has inputs and outputs");
        outputs[output_count] = make_output(given, model, inputs, input_count, output_count);
    }
    must(wick_predict(model, inputs, input_count, outputs, output_count,
                      given->classes         ? WICK_CLASSES
                      : given->probabilities ? WICK_PROBABILITIES
                                             : WICK_RAW));
    for (int i = 0; i < output_count; i++) {
        must(wick_save_npy(&outputs[i], paths[i]));
        say(given, "wrote '%s' for %" PRId64 " samples to %s\n", outputs[i].name, outputs[i].shape.dims[0], paths[i]);
        free((void *)outputs[i].data);
    }
    for (int i = 0; i < input_count; i++) wick_data_free(files[i]);
    end_result(given, begin_result(model));
}
