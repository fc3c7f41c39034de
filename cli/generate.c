/* wick generate. */
#include "commands.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_TOKENS = 500 };

void command_generate(const invocation *given, wick_model *model) {
    const char *prompt = given->prompt ? given->prompt : "\n";
    int64_t count = given->tokens ? given->tokens : DEFAULT_TOKENS, prompt_length, length;
    if (count > INT32_MAX) quit(EXIT_USAGE, "--tokens takes up to %d", INT32_MAX);
    int32_t *tokens = allocate((int64_t)strlen(prompt) + count, sizeof *tokens);
    must(wick_encode(model, prompt, tokens, &prompt_length));
    double start = seconds();
    must(wick_generate(model, tokens, prompt_length, tokens + prompt_length, count,
                       &(wick_generate_options){given->temperature, given->top_k, given->model.seed}));
    double elapsed = seconds() - start;
    char *text = allocate(prompt_length + count + 1, 4);
    must(wick_decode(model, tokens, prompt_length + count, text, &length));
    if (!given->json) fwrite(text, 1, (size_t)length, stdout);
    say(given, "\n");
    /* Bytes need not be UTF-8, and JSON then has the tokens alone. */
    json_t *result = begin_result(model), *list = json_array();
    for (int64_t i = 0; i < count; i++) json_array_append_new(list, json_integer(tokens[prompt_length + i]));
    json_object_set_new(result, "text", json_stringn(text, (size_t)length));
    json_object_set_new(result, "tokens", list);
    json_object_set_new(result, "tokens_per_second", json_measure((double)count / elapsed));
    end_result(given, result);
    free(tokens);
    free(text);
}
