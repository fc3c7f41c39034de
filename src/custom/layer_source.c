/* Surrounds a layer's CUDA source with its shapes and settings as constants, and with two kernels that call it. */
#include "core/text.h"
#include "custom/layer.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static const char prologue[] =
    "struct wick_absent { real *data; long long rows; };\n"
    "template <int STRIDE, int COLS, int... DIMS> struct wick_matrix {\n"
    "    real *data;\n"
    "    long long rows;\n"
    "    static constexpr int stride = STRIDE, cols = COLS, rank = sizeof...(DIMS);\n"
    "    __device__ static constexpr int dim(int axis) { const int dims[] = {DIMS..., 0}; return dims[axis]; }\n"
    "    __device__ real &operator()(long long row, int col) const { return data[row * STRIDE + col]; }\n"
    "};\n"
    "#define WICK_FOR_EACH(row, col, matrix) \\\n"
    "    for (long long wick_at = (long long)blockIdx.x * blockDim.x + threadIdx.x; \\\n"
    "         wick_at < (matrix).rows * (matrix).cols; wick_at += (long long)gridDim.x * blockDim.x) \\\n"
    "        for (int row = (int)wick_at / (matrix).cols, col = (int)wick_at % (matrix).cols, wick_once = 1; \\\n"
    "             wick_once; wick_once = 0)\n";

/* wick's next kernel waits before it reads these ones' results, so it may get ready meanwhile. */
static const char epilogue[] =
    "\n#line 1 \"wick's kernels\"\n"
    "__device__ inline void wick_release_next() {\n"
    "#if __CUDA_ARCH__ >= 900\n"
    "    asm volatile(\"griddepcontrol.launch_dependents;\");\n"
    "#endif\n"
    "}\n"
    "extern \"C\" __global__ void wick_forward(const wick_operands t) { wick_release_next(); forward(t); }\n"
    "extern \"C\" __global__ void wick_backward(const wick_operands t) { wick_release_next(); backward(t); }\n";

static bool has_operand(const custom_type *type, int place) {
    place = place >= FIRST_GRADIENT ? place - FIRST_GRADIENT : place;
    if (place < FIRST_PARAMETER) return place < type->entry.type.max_inputs;
    return place >= LAYER_OUTPUT || place - FIRST_PARAMETER < type->parameter_count;
}

static void append_matrix(text_builder *text, const wick_shape *shape) {
    text_append(text, "wick_matrix<%" PRId64 ", %" PRId64, round_up(shape_last(shape), ROW_ALIGNMENT),
                shape_last(shape));
    for (int i = 0; i < shape->rank; i++) text_append(text, ", %" PRId64, shape->dims[i]);
    text_append(text, ">");
}

/* Laid out as a layer_argument. */
static void append_operands(text_builder *text, const custom_type *type, const layer_form *form) {
    static const char *const names[LAYER_OPERANDS] = {"x0", "x1",  "x2",  "w0",  "w1",  "w2",  "w3",  "y",
                                                      "dy", "dx0", "dx1", "dx2", "dw0", "dw1", "dw2", "dw3"};
    text_append(text, "struct wick_operands {\n");
    for (int place = 0; place < LAYER_OPERANDS; place++) {
        if (has_operand(type, place))
            append_matrix(text, operand_shape(form, place));
        else
            text_append(text, "wick_absent");
        text_append(text, " %s;\n", names[place]);
    }
    text_append(text, "long long batch, training;\n};\nstatic_assert(sizeof(wick_operands) == %zu, \"\");\n",
                sizeof(layer_argument));
}

/* In whole numbers, which are exact and do not depend on the locale. */
static void append_settings(text_builder *text, const custom_type *type, const double *settings) {
    enum { DIGITS = 53 };
    text_append(text, "struct wick_settings {\n");
    for (int i = 0; i < type->entry.setting_count; i++) {
        int exponent;
        uint64_t digits = (uint64_t)ldexp(frexp(fabs(settings[i]), &exponent), DIGITS);
        text_append(text, "static constexpr double %s = %s0x%" PRIx64 "p%d;\n", type->setting_names[i].text,
                    settings[i] < 0 ? "-" : "", digits, exponent - DIGITS);
    }
    text_append(text, "};\n");
}

wick_status custom_source(const custom_type *type, const layer_form *form, const double *settings, char **source) {
    text_builder text = {0};
    text_append(&text, "typedef %s real;\n%s", form->real == WICK_FLOAT64 ? "double" : "float", prologue);
    append_operands(&text, type, form);
    append_settings(&text, type, settings);
    text_append(&text, "#line 1 \"%s\"\n%s%s", type->entry.name.text, type->definition.source, epilogue);
    if (text.failed) free(text.text);
    *source = text.failed ? NULL : text.text;
    return text.failed ? NO_MEMORY() : WICK_OK;
}
