/* wick --help. */
#include "commands.h"

#include <string.h>

static const struct {
    const char *name, *usage, *purpose, *details;
} commands[] = {
    {"train", "MODEL --data DATA", "train a model, or resume a checkpoint",
     "  --data DATA                  an HDF5 file or a folder of NPY files, with arrays named after the model's "
     "inputs\n"
     "                               and targets (x and y; test/x and test/y); a folder of IDX files; or a text file\n"
     "  --steps N, --epochs N        the length of the whole run; default: the description's\n"
     "  --batch N, --lr RATE         default: the description's\n"
     "  --accumulate N               update once for N batches\n"
     "  --save-memory                take less memory and more time, by computing cheap values twice\n"
     "  --out FILE.h5                save a checkpoint at the end, and on Ctrl-C\n"
     "  --save-every N               and every N steps\n"
     "  --validation SHARE           hold out this share of the samples, from their end, and test on it each epoch\n"
     "  --validate-every N           every N steps instead; without --validation, on the test split\n"
     "  --patience N                 stop after N validations without a lower loss, and keep the best weights\n"
     "  --standardize                scale inputs and regression targets inside the model, which stays in raw units\n"
     "  --report-every N             report every N steps as well as each epoch; default: 100 for tokens\n"
     "  --log FILE.csv               write a row for each report\n"
     "  --plot FILE.svg              draw loss and accuracy at the end\n"
     "\nexamples:\n"
     "  wick train mnist-mlp --data data/mnist --precision bf16 --out digits.h5\n"
     "  wick train digits.h5 --data data/mnist --epochs 20 --out digits.h5\n"
     "  wick train gpt-tiny --data plays.txt --validate-every 500 --plot curves.svg --out plays.h5\n"
     "  mpirun -n 4 wick train resnet20 --data data/fashion --batch 512\n"},
    {"eval", "MODEL --data DATA", "measure loss and accuracy on the test split",
     "  --data DATA                  as for wick train\n"
     "\nexample:\n"
     "  wick eval digits.h5 --data data/mnist --json\n"},
    {"predict", "MODEL IN.npy OUT.npy", "write a model's outputs; give a file for each input, then each output",
     "  --probabilities              the softmax of the scores\n"
     "  --classes                    the place of the largest score\n"
     "\nexample:\n"
     "  wick predict digits.h5 images.npy digits.npy --classes\n"},
    {"generate", "CHECKPOINT", "continue a text with a language model",
     "  --prompt TEXT                default: a line break\n"
     "  --tokens N                   how many to add; default: 500\n"
     "  --temperature T              lower is more predictable; default: 1\n"
     "  --top-k N                    draw among the N best tokens; 1 takes the best\n"
     "\nexample:\n"
     "  wick generate plays.h5 --prompt ROMEO: --tokens 200 --temperature 0.8 --seed 1\n"},
    {"convert", "IN OUT", "move weights between checkpoints and PyTorch's .safetensors",
     "  --model MODEL                takes IN's weights; needed to read safetensors\n"
     "  --map FILE.json              renames, transposes and ignores tensors\n"
     "  --only A,B, --except A,B     parameters or layers, with * for any text\n"
     "  --type f32|f64|f16|bf16      of the safetensors file that is written\n"
     "  --weights-only               leave out the state of training\n"
     "  --average                    take the moving average of the weights\n"
     "  --edited                     IN is a checkpoint that was changed with h5py\n"
     "\nexamples:\n"
     "  wick convert digits.h5 digits.safetensors --type bf16\n"
     "  wick convert model.safetensors resnet.h5 --model resnet18\n"
     "  wick convert digits.h5 small.h5 --weights-only\n"},
    {"inspect", "MODEL", "list the layers, with their shapes and parameters",
     "  --plan                       and the launches and the memory of a step\n"
     "  --batch N, --save-memory     for that step\n"
     "  --csv                        print the table as CSV\n"
     "  --dot                        print the graph for Graphviz\n"
     "\nexample:\n"
     "  wick inspect resnet20 --dot | dot -Tsvg > graph.svg\n"},
    {"bench", "MODEL", "time each launch of a step on random inputs, and say what would be faster",
     "  --batch N                    default: the description's\n"
     "  --save-memory                as for wick train\n"
     "  --predict                    time a prediction instead of a training step\n"
     "  --matmul M,N,K               in place of a model, the product of (M, K) and (K, N)\n"
     "\nexamples:\n"
     "  wick bench mnist-cnn --precision bf16\n"
     "  wick bench --matmul 4096,4096,1024\n"},
    {"gradcheck", "MODEL", "compare the gradients with finite differences",
     "  --data DATA                  take the batch from here; default: random numbers\n"
     "  --batch N                    default: the description's\n"
     "\nexample:\n"
     "  wick gradcheck mnist-mlp --batch 8\n"},
    {"devices", "", "list the CPU and the GPUs",
     "example:\n"
     "  wick devices --json\n"},
};

static const char common_options[] =
    "\nEvery command takes:\n"
    "  --device auto|cpu|cuda[:N]   default: a GPU if there is one\n"
    "  --precision NAME             f64, f32, tf32, bf16, f16 or int8; default: f32\n"
    "  --seed N                     for a description's weights, dropout, shuffling and generated text; default: 0\n"
    "  --threads N                  on the CPU\n"
    "  --json                       print the result as one JSON object\n";

void print_help(FILE *to, const char *command) {
    const size_t count = sizeof commands / sizeof *commands;
    for (size_t i = 0; i < count; i++) {
        if (strcmp(command, commands[i].name) != 0) continue;
        fprintf(to, "usage: wick %s %s\n%s\n\n%s%s", command, commands[i].usage, commands[i].purpose,
                commands[i].details, common_options);
        return;
    }
    fputs("usage: wick COMMAND ...; wick COMMAND --help has its options and examples\n\n", to);
    for (size_t i = 0; i < count; i++)
        fprintf(to, "  %-9s %-21s %s\n", commands[i].name, commands[i].usage, commands[i].purpose);
    fputs("\nMODEL is a JSON description, a checkpoint, or one of:\n ", to);
    print_bundled_models(to);
    fprintf(to, "\n%s\nexample:\n  wick train mnist-mlp --data data/mnist --out digits.h5\n", common_options);
}
