/* Language models: text as a data set, and generating tokens.
 *
 * Such a model has one wick_tokens input, an embedding that reads it, and as its first output scores for the next token
 * at each position. With a vocabulary of 256, tokens are bytes. Otherwise they are characters: the first text that the
 * model is given fixes them, in the order of their code points, and a checkpoint keeps them.
 *
 * wick_data_load_for reads a text file as every window of the model's context, each with the window one token later as
 * its target. The last tenth is the test split, whose windows do not overlap. */
#ifndef WICK_TEXT_H
#define WICK_TEXT_H

#include <wick/data.h>

/* Turns text into tokens, for which `tokens` needs room for as many as the text has bytes. */
WICK_API wick_status wick_encode(const wick_model *model, const char *text, int32_t *tokens, int64_t *count);
/* The reverse. `text` needs 4 bytes for each token and one for a final zero. `length` may be NULL. */
WICK_API wick_status wick_decode(const wick_model *model, const int32_t *tokens, int64_t count, char *text,
                                 int64_t *length);

typedef struct wick_generate_options {
    double temperature; /* default 1 */
    int64_t top_k;      /* draws among this many best tokens and their equals; 1 takes the best; default: all */
    uint64_t seed;
    float *scores; /* host memory, (count, vocabulary), for the scores from which each token is drawn */
} wick_generate_options;

/* Continues a prompt of one token or more with `count` others, and waits. Within the context, keys and values are
 * cached; beyond it, each token takes a pass over the latest window. It disturbs nothing in training. */
WICK_API wick_status wick_generate_sized(wick_model *model, const int32_t *prompt, int64_t prompt_length,
                                         int32_t *tokens, int64_t count, const wick_generate_options *options,
                                         size_t size);
static inline wick_status wick_generate(wick_model *model, const int32_t *prompt, int64_t prompt_length,
                                        int32_t *tokens, int64_t count, const wick_generate_options *options) {
    return wick_generate_sized(model, prompt, prompt_length, tokens, count, options, sizeof *options);
}

#endif
