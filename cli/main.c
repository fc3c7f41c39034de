#include "commands.h"
#include "convert.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char help[] =
    "usage: wick train MODEL --data DATA [--steps N | --epochs N] [--batch N] [--out FILE.h5] [--save-every N]\n"
    "                  [--lr RATE] [--validation SHARE [--patience N]] [--standardize]\n"
    "       wick eval MODEL --data DATA\n"
    "       wick predict MODEL IN.npy OUT.npy [--probabilities | --classes]\n"
    "       wick generate CHECKPOINT [--prompt TEXT] [--tokens N] [--temperature T] [--top-k N]\n"
    "       wick gradcheck MODEL [--data DATA] [--batch N]\n"
    "       wick inspect MODEL [--plan] [--batch N]\n"
    "       wick devices\n"
    "\n"
    "MODEL is a JSON description or a checkpoint. Training from a checkpoint resumes it, and --steps and --epochs\n"
    "count from the start of the whole run. Ctrl-C ends it early, and still saves to --out.\n"
    "\n"
    "DATA is an HDF5 file or a folder of NPY files, with arrays named after the model's inputs and targets (x and y,\n"
    "and test/x and test/y), or a folder of IDX files, named as MNIST's are.\n"
    "\n"
    "  --validation SHARE           hold out this share of the samples, from their end, and test on it each epoch\n"
    "  --patience N                 stop after N epochs without a lower validation loss, and keep the best weights\n"
    "  --standardize                scale inputs and regression targets inside the model, which stays in raw units\n"
    "\n"
    "Every command takes:\n"
    "  --device auto|cpu|cuda[:N]   default: a GPU if there is one\n"
    "  --precision f32|bf16|f64     default: f32\n"
    "  --seed N                     for a description's weights, dropout and shuffling; default: 0\n"
    "  --threads N                  on the CPU\n"
    "  --json                       print the result as one JSON object\n"
    "\n"
    "example: wick train models/mnist-mlp.json --data data/mnist --precision bf16 --out digits.h5\n";

enum { MAX_OWN_OPTIONS = 12 };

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
    given->model.threads = given->threads > INT32_MAX ? INT32_MAX : (int32_t)given->threads;
    wick_model *model = NULL;
    if (count) must(wick_load(&model, argv[0], &given->model));
    chosen->run(given, model);
    wick_model_free(model);
}

int main(int argc, char **argv) {
    invocation given = {.lr = NAN, .validation = NAN};
    const option data = {"data", .text = &given.data}, batch = {"batch", .count = &given.batch};
    const command commands[] = {
        {"train",
         "MODEL --data DATA",
         1,
         1,
         command_train,
         {data,
          batch,
          {"steps", .count = &given.steps},
          {"epochs", .count = &given.epochs},
          {"out", .text = &given.out},
          {"save-every", .count = &given.save_every},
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
        {"inspect", "MODEL", 1, 1, command_inspect, {batch, {"plan", .flag = &given.plan}}},
        {"devices", "[--json]", 0, 0, command_devices},
    };
    for (int i = 1; i < argc; i++) {
        if (!strcmp(argv[i], "--help") || !strcmp(argv[i], "-h")) return fputs(help, stdout) == EOF;
        if (!strcmp(argv[i], "--version")) return printf("wick %s\n", wick_version()) < 0;
    }
    if (argc < 2) {
        fputs(help, stderr);
        return EXIT_USAGE;
    }
    if (!strcmp(argv[1], "convert")) return command_convert(argc - 2, argv + 2);
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        if (strcmp(argv[1], commands[i].name) != 0) continue;
        run_command(&commands[i], &given, argc - 2, argv + 2);
        return EXIT_SUCCESS;
    }
    quit(EXIT_USAGE, "there is no command '%s'; see --help", argv[1]);
}
