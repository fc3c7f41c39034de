#include "convert.h"

#include "commands.h"
#include "watchdog.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PATTERNS = 64, MAX_MAP_BYTES = 1 << 24 };

typedef struct {
    const char *in, *out, *model, *map, *type, *only, *except;
    wick_model_options options;
    bool weights_only, average, edited, json;
} conversion;

static bool is_safetensors(const char *path) {
    const char *dot = strrchr(path, '.');
    return dot && !strcmp(dot, ".safetensors");
}

static conversion parse_conversion(int argc, char **argv) {
    conversion c = {.options.device = "cpu"};
    int64_t threads = 0;
    const option options[] = {{"model", .text = &c.model},
                              {"map", .text = &c.map},
                              {"only", .text = &c.only},
                              {"except", .text = &c.except},
                              {"type", .text = &c.type},
                              {"weights-only", .flag = &c.weights_only},
                              {"average", .flag = &c.average},
                              {"edited", .flag = &c.edited},
                              {"device", .text = &c.options.device},
                              {"precision", .precision = &c.options.precision},
                              {"seed", .number = &c.options.seed},
                              {"threads", .count = &threads},
                              {"json", .flag = &c.json},
                              {0}};
    if (parse_options(argc, argv, options) != 2) quit(EXIT_USAGE, "expected: wick convert IN OUT; see --help");
    c.options.threads = thread_count(threads);
    c.in = argv[0];
    c.out = argv[1];
    if (is_safetensors(c.in) && !c.model)
        quit(EXIT_USAGE, "%s has no graph; name a description or a checkpoint with --model", c.in);
    if (c.edited && c.model) quit(EXIT_USAGE, "give --edited or --model, not both");
    if (c.average && c.model) quit(EXIT_USAGE, "give --average or --model, not both");
    if (c.type && !is_safetensors(c.out)) quit(EXIT_USAGE, "--type is for an OUT that ends in .safetensors");
    if (c.weights_only && is_safetensors(c.out)) quit(EXIT_USAGE, "--weights-only is for an OUT that is a checkpoint");
    if ((c.map || c.only || c.except) && !c.model && !is_safetensors(c.out))
        quit(EXIT_USAGE, "--map, --only and --except need --model, or an OUT that ends in .safetensors");
    return c;
}

static wick_type parse_type(const char *text) {
    static const char *const names[] = {
        [WICK_FLOAT32] = "f32", [WICK_FLOAT64] = "f64", [WICK_FLOAT16] = "f16", [WICK_BFLOAT16] = "bf16"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (!strcmp(text, names[i])) return (wick_type)i;
    quit(EXIT_USAGE, "the type '%s' is none of f32, f64, f16, bf16", text);
}

/* Cuts an argument at its commas, in place. */
static const char *const *split(const char *text, const char **list) {
    if (!text) return NULL;
    int count = 0;
    for (char *rest = (char *)text; rest; list[count++] = strsep(&rest, ","))
        if (count == MAX_PATTERNS) quit(EXIT_USAGE, "a list may have up to %d names", MAX_PATTERNS);
    list[count] = NULL;
    return list;
}

static char *read_map(const char *path) {
    char *text = allocate(MAX_MAP_BYTES + 1, 1);
    FILE *file = fopen(path, "rb");
    size_t size = file ? fread(text, 1, MAX_MAP_BYTES + 1, file) : 0;
    if (!file || ferror(file)) quit(EXIT_FAILURE, "cannot read %s: %s", path, strerror(errno));
    if (size > MAX_MAP_BYTES) quit(EXIT_FAILURE, "%s: a map may have up to %d MiB", path, MAX_MAP_BYTES >> 20);
    if (strlen(text) != size) quit(EXIT_FAILURE, "%s is not text in UTF-8", path);
    fclose(file);
    return text;
}

int command_convert(int argc, char **argv) {
    conversion c = parse_conversion(argc, argv);
    wick_type type = c.type ? parse_type(c.type) : c.options.precision == WICK_F64 ? WICK_FLOAT64 : WICK_FLOAT32;
    if (type == WICK_FLOAT64) c.options.precision = WICK_F64;
    const char *only[MAX_PATTERNS + 1], *except[MAX_PATTERNS + 1];
    char *map = c.map ? read_map(c.map) : NULL;
    const wick_weights_options chosen = {split(c.only, only), split(c.except, except), map, type}, all = {.type = type};

    wick_model *model;
    if (c.edited) watchdog_start(c.in);
    must(c.edited ? wick_load_edited(&model, c.in, &c.options)
                  : wick_load(&model, find_model(c.model ? c.model : c.in), &c.options));
    if (c.edited) watchdog_stop();
    if (c.average) must(wick_copy_average(model, model));
    if (c.model) must(wick_load_weights(model, c.in, &chosen));
    if (is_safetensors(c.out))
        must(wick_save_safetensors(model, c.out, c.model ? &all : &chosen));
    else
        must(c.weights_only ? wick_save_weights(model, c.out) : wick_save(model, c.out));
    if (c.json)
        print_json(begin_result(model));
    else
        printf("wrote %s\n", c.out);
    wick_model_free(model);
    free(map);
    return EXIT_SUCCESS;
}
