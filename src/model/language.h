/* What text and generation need to know of a language model. */
#pragma once

#include "model/model.h"

#include <wick/text.h>

typedef struct {
    int input; /* the tokens' position among the model's inputs */
    int64_t context, vocabulary;
    bool is_bytes;
} language;

wick_status find_language(const wick_model *model, language *found);
wick_status check_tokens(const int32_t *tokens, int64_t count, int64_t vocabulary);
