#include "../src/core/spelling.h"
#include "commands.h"
#include "convert.h"
#include "ranks.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_OWN_OPTIONS = 16 };

typedef struct {
    const char *name, *words;
    int least_words, most_words;
    void (*run)(const invocation *given, wick_model *model);
    option options[MAX_OWN_OPTIONS];
} command;

static void run_command(const command *chosen, invocation *given, int argc, char **argv) {
    option options[2 * MAX_OWN_OPTIONS] = {{"device", .text = &given->model.device},
                                           {"precision", .precision = &given->model.precision},
                                           {"seed", .number = &given->model.seed},
                                           {"threads", .count = &given->threads},
                                           {"json", .flag = &given->json}};
    option *end = options;
    while (end->name) end++;
    memcpy(end, chosen->options, sizeof chosen->options);
    int count = parse_options(argc, argv, options);
    if (count < chosen->least_words || count > chosen->most_words)
        quit(EXIT_USAGE, "expected: wick %s %s; see --help", chosen->name, chosen->words);
    argv[count] = NULL;
    given->words = argv;
    given->model.threads = thread_count(given->threads);
    if (chosen->run == command_train) ranks_place(&given->model);
    wick_model *model = NULL;
    if (count) must(wick_load(&model, find_model(argv[0]), &given->model));
    chosen->run(given, model);
    wick_model_free(model);
}

int main(int argc, char **argv) {
    invocation given = {.lr = NAN, .validation = NAN};
    const option data = {"data", .text = &given.data}, batch = {"batch", .count = &given.batch},
                 save_memory = {"save-memory", .flag = &given.model.saves_memory};
    const command commands[] = {
        {"train",
         "MODEL --data DATA",
         1,
         1,
         command_train,
         {data,
          batch,
          save_memory,
          {"steps", .count = &given.steps},
          {"epochs", .count = &given.epochs},
          {"accumulate", .count = &given.accumulate},
          {"out", .text = &given.out},
          {"save-every", .count = &given.save_every},
          {"report-every", .count = &given.report_every},
          {"validate-every", .count = &given.validate_every},
          {"log", .text = &given.log},
          {"plot", .text = &given.plot},
          {"lr", .real = &given.lr},
          {"validation", .real = &given.validation},
          {"patience", .count = &given.patience},
          {"standardize", .flag = &given.standardize}}},
        {"eval", "MODEL --data DATA", 1, 1, command_eval, {data}},
        {"predict",
         "MODEL IN.npy OUT.npy",
         3,
         65,
         command_predict,
         {{"probabilities", .flag = &given.probabilities}, {"classes", .flag = &given.classes}}},
        {"generate",
         "CHECKPOINT",
         1,
         1,
         command_generate,
         {{"prompt", .text = &given.prompt},
          {"tokens", .count = &given.tokens},
          {"temperature", .real = &given.temperature},
          {"top-k", .count = &given.top_k}}},
        {"gradcheck", "MODEL", 1, 1, command_gradcheck, {data, batch}},
        {"inspect",
         "MODEL",
         1,
         1,
         command_inspect,
         {batch, save_memory, {"plan", .flag = &given.plan}, {"dot", .flag = &given.dot}, {"csv", .flag = &given.csv}}},
        {"bench",
         "MODEL",
         0,
         1,
         command_bench,
         {batch, save_memory, {"predict", .flag = &given.predict}, {"matmul", .text = &given.matmul}}},
        {"devices", "[--json]", 0, 0, command_devices},
    };
    for (int i = 1; i < argc; i++) {
        if (!strcmp(argv[i], "--help") || !strcmp(argv[i], "-h")) {
            print_help(stdout, argv[1]);
            return fflush(stdout) != 0;
        }
        if (!strcmp(argv[i], "--version")) return printf("wick %s\n", wick_version()) < 0;
    }
    if (argc < 2) {
        print_help(stderr, "");
        return EXIT_USAGE;
    }
    if (!strcmp(argv[1], "convert")) return command_convert(argc - 2, argv + 2);
    spelling typed = {argv[1]};
    spelling_consider(&typed, "", "convert");
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        spelling_consider(&typed, "", commands[i].name);
        if (strcmp(argv[1], commands[i].name) != 0) continue;
        bool trains = commands[i].run == command_train;
        if (trains) ranks_start(argv);
        run_command(&commands[i], &given, argc - 2, argv + 2);
        if (trains) ranks_end();
        return EXIT_SUCCESS;
    }
    quit(EXIT_USAGE, "there is no command '%s'%s", argv[1], *typed.hint ? typed.hint : "; see --help");
}
