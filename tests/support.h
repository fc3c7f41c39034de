/* What the C tests share. Each takes the device as its first argument, and optionally a pattern of tests to run. */
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wick/wick.h>

#ifdef __cplusplus
extern "C" {
#endif

#include <cmocka.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))
/* JSON without escaped quotes. */
#define JSON(...) #__VA_ARGS__

/* Sanitizers are slow, reserve terabytes of address space, and keep freed memory. */
#ifdef WICK_SANITIZED
enum { SANITIZED = 1 };
#else
enum { SANITIZED = 0 };
#endif

extern const char *test_device;
extern bool on_gpu, on_emulator;

/* Exits with CTest's code for a skipped test if the device is absent. */
void choose_device(int argc, char **argv);

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define RUN_TESTS(...)                                         \
    int main(int argc, char **argv) {                          \
        const struct CMUnitTest tests[] = {__VA_ARGS__};       \
        choose_device(argc, argv);                             \
        return cmocka_run_group_tests(tests, NULL, NULL) != 0; \
    }
#define T(name) cmocka_unit_test(name)

void expect_status(wick_status got, wick_status wanted, const char *words, const char *file, int line);
#define OK(call) expect_status(call, WICK_OK, "", __FILE__, __LINE__)
/* The message must contain the words. */
#define FAILS(status, words, call) expect_status(call, status, words, __FILE__, __LINE__)
/* Under f16, a number that is not finite lowers the loss scale in place of a report. */
#define SKIPS_UPDATE(precision, words, call) \
    FAILS((precision) == WICK_F16 ? WICK_OK : WICK_NOT_FINITE, (precision) == WICK_F16 ? "" : (words), call)
#define REFUSED(words, call) FAILS(WICK_BAD_ARGUMENT, words, call)

void expect_near(double got, double wanted, double tolerance, const char *file, int line);
#define NEAR(got, wanted, tolerance) expect_near(got, wanted, tolerance, __FILE__, __LINE__)

/* Loops over the precisions that the device trains in. */
bool has_precision(wick_precision precision);
/* Whether products round their operands to fewer bits than float32 has. */
static inline bool is_rounded(wick_precision p) { return p != WICK_F32 && p != WICK_F64; }
#define FOR_PRECISIONS(p)                                                                  \
    for (wick_precision p = WICK_F32; wick_precision_name(p); p = (wick_precision)(p + 1)) \
        if (has_precision(p))

/* On the test's device, unless the options name one. */
wick_model *model_with(const char *json, wick_model_options options);
wick_model *model_of(const char *json, wick_precision precision);

/* Registers the layer type "fragile", whose backward pass fails while *breaks is set. */
void register_fragile_layer(const bool *breaks);

int64_t size_of(wick_shape shape);
wick_model_info info_of(const wick_model *model);
wick_item item_of(const wick_model *model, wick_item_kind kind, int index);
double last_loss(wick_model *model);

/* Numbers that the caller frees. */
typedef struct {
    double *at;
    int64_t count;
} numbers;

/* Every parameter, or its gradient, one after another. */
numbers all_weights(wick_model *model);
numbers all_gradients(wick_model *model);
void set_all_weights(wick_model *model, numbers weights);
/* The weights less `before`, which it frees. */
numbers change_since(wick_model *model, numbers before);
void set_parameter(wick_model *model, const char *name, const double *values, int64_t count);
/* Whether two lists hold the same bits. Frees both. */
bool same_and_free(numbers a, numbers b);
/* |got - wanted| / |wanted| in the L2 norm; the divisor is at least `floor` for each number. */
double relative_error(const double *got, const double *wanted, int64_t count, double floor);

/* Seeded, and the same everywhere. */
void seed_random(uint64_t seed);
int64_t random_below(int64_t limit);
/* From -2 to 2, and exact in every precision. */
double random_number(void);

/* Random host arrays for all of a model's inputs. Labels are below `classes`; variable dimensions get `length`.
 * An input named "lengths" goes up to the first input's. */
typedef struct {
    wick_buffer arrays[8];
    int count;
} batch;
batch random_batch(const wick_model *model, int64_t samples, int64_t classes, int64_t length);
void batch_free(batch b);
wick_data *data_of(const batch *b);

/* A path in a folder that is removed at exit. The text lasts for the next few calls. */
const char *scratch_path(const char *name);
void write_file(const char *path, const void *data, size_t size);
/* The caller frees it. */
char *read_file(const char *path, size_t *size);

#ifdef __cplusplus
}
#endif
