/* Compiles CUDA source by NVRTC, which is opened on first use. */
#include "core/basics.h"
#include "core/options.h"
#include "core/text.h"
#include "device/cuda/driver.h"
#include "device/cuda/image_cache.h"

#include <dlfcn.h>
#include <nvrtc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* clang-format off */
#define COMPILER_FUNCTIONS(X) \
    X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram) X(nvrtcCompileProgram) \
    X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) \
    X(nvrtcGetPTX)
/* clang-format on */

enum { MAX_OPTIONS = 64, OWN_OPTIONS = 6, FIRST_WITH_OWN_CACHE = 12090 };

static struct { COMPILER_FUNCTIONS(FUNCTION_MEMBER) } nvrtc;
static int version; /* as CUDA_VERSION counts; 0: it is not there */
static atomic_llong compilations;

#define FILE_NAME "libnvrtc.so." WICK_CUDA_MAJOR

static const char TOOLKIT_HEADERS[] = "-I" WICK_CUDA_INCLUDE_DIR;

static void load_once(void) {
#define NAME(name) #name,
    static const char *const names[] = {COMPILER_FUNCTIONS(NAME)};
#undef NAME
    int major, minor;
    void *library = dlopen(FILE_NAME, RTLD_NOW | RTLD_LOCAL);
    if (!library) library = dlopen(WICK_CUDA_LIBRARY_DIR "/" FILE_NAME, RTLD_NOW | RTLD_LOCAL);
    if (library && !load_functions(library, names, COUNT_OF(names), &nvrtc) && !nvrtc.nvrtcVersion(&major, &minor))
        version = 1000 * major + 10 * minor;
}

static wick_status compiler_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return version ? WICK_OK : FAIL(WICK_DEVICE_ERROR, "CUDA source needs NVRTC, but %s cannot be opened", FILE_NAME);
}

static wick_status compiler_status(nvrtcResult result, const char *call) {
    if (result == NVRTC_SUCCESS) return WICK_OK;
    if (result == NVRTC_ERROR_OUT_OF_MEMORY) return NO_MEMORY();
    return FAIL(WICK_DEVICE_ERROR, "%s failed: %s", call, nvrtc.nvrtcGetErrorString(result));
}

#define NVRTC(function, ...) compiler_status(nvrtc.function(__VA_ARGS__), #function)

typedef struct {
    const char *source, *options[OWN_OPTIONS + MAX_OPTIONS];
    int option_count;
    char architecture[48]; /* as an option */
    bool makes_ptx, reads_users_files;
} job;

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static wick_status choose_architecture(job *j, const wick_compile_options *chosen) {
    if (chosen->architecture) {
        j->makes_ptx = starts_with(chosen->architecture, "compute_");
        if (!j->makes_ptx && !starts_with(chosen->architecture, "sm_"))
            return REFUSE("the architecture '%.32s' is not like sm_90 or compute_80", chosen->architecture);
        snprintf(j->architecture, sizeof j->architecture, "-arch=%.32s", chosen->architecture);
        return WICK_OK;
    }
    CUdevice handle;
    int major, minor;
    TRY(gpu_check(chosen->gpu));
    TRY(CUDA(cuDeviceGet, &handle, chosen->gpu));
    TRY(CUDA(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle));
    TRY(CUDA(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle));
    snprintf(j->architecture, sizeof j->architecture, "-arch=sm_%d%d", major, minor);
    return WICK_OK;
}

/* Without a path among the options, all that can be found is the toolkit's, or has a path of its own. */
static bool includes_by_path(const char *source) {
    for (const char *at = source; (at = strstr(at, "include")); at++) {
        const char *name = at + strlen("include") + strspn(at + strlen("include"), " \t");
        if ((*name == '"' || *name == '<') && (name[1] == '/' || name[1] == '.')) return true;
    }
    return false;
}

static wick_status gather_options(job *j, const char *const *users) {
    /* Warnings could crowd the errors out of a message, and the stack's limit is the host's business. */
    const char *own[OWN_OPTIONS] = {j->architecture,       "--disable-warnings", "--modify-stack-limit=false",
                                    "--no-source-include", TOOLKIT_HEADERS,      "--no-cache"};
    j->option_count = OWN_OPTIONS - (version < FIRST_WITH_OWN_CACHE);
    memcpy(j->options, own, sizeof own);
    j->reads_users_files = includes_by_path(j->source);
    for (int i = 0; users && users[i]; i++) {
        if (i == MAX_OPTIONS) return REFUSE("there may be up to %d options", MAX_OPTIONS);
        if (starts_with(users[i], "-arch") || starts_with(users[i], "--gpu-architecture"))
            return REFUSE("the architecture cannot be among the options");
        j->reads_users_files |= starts_with(users[i], "-I") || strstr(users[i], "-include");
        j->options[j->option_count++] = users[i];
    }
    return WICK_OK;
}

static wick_status refuse_with_log(nvrtcProgram program) {
    size_t size = 0;
    TRY(NVRTC(nvrtcGetProgramLogSize, program, &size));
    char *log = calloc(size + 1, 1);
    wick_status status = log ? NVRTC(nvrtcGetProgramLog, program, log) : NO_MEMORY();
    for (size = status ? 0 : strlen(log); size && log[size - 1] == '\n';) log[--size] = 0;
    if (!status) status = REFUSE("the source does not compile: %s", log);
    free(log);
    return status;
}

static wick_status compile_program(nvrtcProgram program, const job *j, bytes *image) {
    nvrtcResult result = nvrtc.nvrtcCompileProgram(program, j->option_count, j->options);
    if (result == NVRTC_ERROR_COMPILATION || result == NVRTC_ERROR_INVALID_OPTION) return refuse_with_log(program);
    TRY(compiler_status(result, "nvrtcCompileProgram"));
    TRY(j->makes_ptx ? NVRTC(nvrtcGetPTXSize, program, &image->size) : NVRTC(nvrtcGetCUBINSize, program, &image->size));
    if (!image->size) return REFUSE("with these options the compiler makes no code that can be loaded");
    image->data = malloc(image->size);
    if (!image->data) return NO_MEMORY();
    return j->makes_ptx ? NVRTC(nvrtcGetPTX, program, image->data) : NVRTC(nvrtcGetCUBIN, program, image->data);
}

static wick_status compile(const job *j, bytes *image) {
    nvrtcProgram program;
    TRY(NVRTC(nvrtcCreateProgram, &program, j->source, "source", 0, NULL, NULL));
    wick_status status = compile_program(program, j, image);
    nvrtc.nvrtcDestroyProgram(&program);
    compilations += !status;
    return status;
}

static wick_status compile_once(const job *j, bytes *image) {
    text_builder key = {0};
    text_append(&key, "NVRTC %d, %d options\n", version, j->option_count);
    for (int i = 0; i < j->option_count; i++) text_append(&key, "%zu %s\n", strlen(j->options[i]), j->options[i]);
    text_append(&key, "%s", j->source);
    wick_status status = key.failed ? NO_MEMORY() : WICK_OK;
    if (!status) *image = image_cache_find(key.text);
    if (!status && !image->data) {
        status = compile(j, image);
        if (!status) image_cache_keep(key.text, *image);
    }
    free(key.text);
    return status;
}

wick_status wick_compile_sized(void **image, size_t *image_bytes, const char *source,
                               const wick_compile_options *options, size_t size) {
    REQUIRE(image);
    *image = NULL;
    REQUIRE(image_bytes);
    REQUIRE(source);
    wick_compile_options chosen;
    job j = {source};
    bytes made = {0};
    TRY(IMPORT(chosen, options, size));
    TRY(choose_architecture(&j, &chosen));
    TRY(compiler_load());
    TRY(gather_options(&j, chosen.options));
    /* No key would notice a change in such a file. */
    wick_status status = j.reads_users_files ? compile(&j, &made) : compile_once(&j, &made);
    if (status) free(made.data);
    *image = status ? NULL : made.data;
    *image_bytes = status ? 0 : made.size;
    return status;
}

wick_status wick_get_compiler_use_sized(wick_compiler_use *use, size_t size) {
    REQUIRE(use);
    wick_compiler_use whole = {compilations};
    image_cache_count(&whole);
    EXPORT(use, size, whole);
    return WICK_OK;
}
