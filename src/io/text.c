/* Text as tokens: bytes, or the characters of the model's vocabulary. */
#include "io/text.h"
#include "model/language.h"

#include <iconv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { CODE_POINTS = 0x110000, TEST_SHARE = 10 };

/* Between UTF-8 and code points. `to` has room for 4 bytes for each byte or code point; *written counts bytes. */
static wick_status recode(bool to_utf8, const void *from, size_t size, void *to, size_t *written) {
    iconv_t converter = to_utf8 ? iconv_open("UTF-8", "WCHAR_T") : iconv_open("WCHAR_T", "UTF-8");
    if ((intptr_t)converter == -1) return NO_MEMORY();
    char *in = (char *)from, *out = to;
    size_t left = size, room = to_utf8 ? size : 4 * size;
    iconv(converter, &in, &left, &out, &room);
    iconv_close(converter);
    *written = (size_t)(out - (char *)to);
    return left ? BAD_FILE("byte %zu is not valid UTF-8", size - left) : WICK_OK;
}

typedef struct {
    int32_t *items;
    int64_t count;
} code_points;

/* The caller frees the items, also on failure. */
static wick_status decode_utf8(const char *text, size_t size, code_points *result) {
    size_t written = 0;
    *result = (code_points){malloc(4 * size + 1)};
    if (!result->items) return NO_MEMORY();
    TRY(recode(false, text, size, result->items, &written));
    result->count = (int64_t)written / 4;
    for (int64_t i = 0; i < result->count; i++)
        if (result->items[i] < 1 || result->items[i] >= CODE_POINTS)
            return BAD_FILE("character %" PRId64 " is zero or beyond Unicode, so it is no UTF-8 text", i + 1);
    return WICK_OK;
}

static wick_status read_vocabulary(const char *vocabulary, code_points *known) {
    *known = (code_points){0};
    return vocabulary ? decode_utf8(vocabulary, strlen(vocabulary), known)
                      : REFUSE("the model has no vocabulary yet; training on a text gives it one");
}

/* Replaces each character by its token. */
static wick_status look_up(const char *vocabulary, code_points text) {
    code_points known;
    int32_t *tokens = calloc(CODE_POINTS, sizeof *tokens); /* each plus 1 */
    wick_status status = read_vocabulary(vocabulary, &known);
    if (!status && !tokens) status = NO_MEMORY();
    for (int64_t i = 0; !status && i < known.count; i++) tokens[known.items[i]] = (int32_t)i + 1;
    for (int32_t *c = text.items; !status && c < text.items + text.count; c++) {
        if (!tokens[*c])
            status =
                FAIL(WICK_BAD_LABEL, "character %td, U+%04X, is not in the model's vocabulary", c - text.items + 1, *c);
        *c = tokens[*c] - 1;
    }
    free(known.items);
    free(tokens);
    return status;
}

/* The caller frees it. */
static wick_status make_vocabulary(code_points text, int64_t limit, char **vocabulary) {
    int32_t *found = calloc(CODE_POINTS, sizeof *found);
    size_t count = 0, written;
    for (int64_t i = 0; found && i < text.count; i++) found[text.items[i]] = 1;
    for (int32_t c = 0; found && c < CODE_POINTS; c++)
        if (found[c]) found[count++] = c;
    *vocabulary = found ? calloc(count + 1, 4) : NULL;
    wick_status status = *vocabulary ? recode(true, found, 4 * count, *vocabulary, &written) : NO_MEMORY();
    free(found);
    if (status || (int64_t)count <= limit) return status;
    return REFUSE("it has %zu different characters, but the model's vocabulary has room for %" PRId64, count, limit);
}

static wick_status widen_bytes(const char *text, size_t size, code_points *tokens) {
    *tokens = (code_points){malloc(4 * size + 1), (int64_t)size};
    for (size_t i = 0; tokens->items && i < size; i++) tokens->items[i] = (unsigned char)text[i];
    return tokens->items ? WICK_OK : NO_MEMORY();
}

/* Drops a byte-order mark and the carriage returns of Windows' line ends. */
static bytes plain_lines(bytes file) {
    size_t kept = 0;
    for (size_t i = strncmp(file.data, "\xEF\xBB\xBF", 3) ? 0 : 3; i < file.size; i++)
        if (file.data[i] != '\r' || file.data[i + 1] != '\n') file.data[kept++] = file.data[i];
    return (bytes){file.data, kept};
}

static wick_status append_windows(wick_data *data, code_points text, wick_split split, const language *l,
                                  const wick_model *model) {
    bool is_test = split == WICK_TEST_SPLIT;
    int64_t cut = text.count - text.count / TEST_SHARE, count = is_test ? text.count - cut : cut,
            step = is_test ? l->context : 1;
    if (count <= l->context)
        return FAIL(is_test ? WICK_NO_SPLIT : WICK_BAD_FILE,
                    "its %s has %" PRId64 " tokens, but the model's context needs %" PRId64,
                    is_test ? "last tenth" : "training part", count, l->context + 1);
    if (model->graph->inputs.count != 2) return REFUSE("text is for a model with two inputs: tokens and their labels");
    for (int input = 0; input < 2; input++) {
        size_t size = (size_t)(count - 1) * 4;
        char *copy = malloc(size);
        if (!copy) return NO_MEMORY();
        memcpy(copy, text.items + (is_test ? cut : 0) + (input != l->input), size);
        TRY(data_append(data, (wick_buffer){NULL, copy, WICK_SHAPE((count - 1 - l->context) / step + 1, l->context),
                                            WICK_INT32, .row_stride = step}));
    }
    return WICK_OK;
}

wick_status append_text(wick_data *data, bytes contents, wick_split split, wick_model *model) {
    language l;
    TRY(find_language(model, &l));
    bytes text = plain_lines(contents);
    char **vocabulary = &model->graph->vocabulary, *made = NULL;
    bool as_bytes = l.is_bytes;
    code_points tokens;
    wick_status status = (as_bytes ? widen_bytes : decode_utf8)(text.data, text.size, &tokens);
    if (!status && !as_bytes && !*vocabulary) status = make_vocabulary(tokens, l.vocabulary, &made);
    if (!status && !as_bytes) status = look_up(made ? made : *vocabulary, tokens);
    if (!status) status = append_windows(data, tokens, split, &l, model);
    free(tokens.items);
    if (status)
        free(made);
    else if (made)
        *vocabulary = made;
    return status;
}

wick_status wick_encode(const wick_model *model, const char *text, int32_t *tokens, int64_t *count) {
    language l;
    REQUIRE(model);
    TRY(find_language(model, &l));
    bool as_bytes = l.is_bytes;
    REQUIRE(text);
    REQUIRE(tokens);
    REQUIRE(count);
    code_points found;
    wick_status status = (as_bytes ? widen_bytes : decode_utf8)(text, strlen(text), &found);
    if (!status && !as_bytes) status = look_up(model->graph->vocabulary, found);
    if (!status) memcpy(tokens, found.items, (size_t)(*count = found.count) * sizeof *tokens);
    free(found.items);
    return status == WICK_BAD_FILE ? WICK_BAD_ARGUMENT : status;
}

static wick_status spell(const char *vocabulary, const int32_t *tokens, int64_t count, char *text, size_t *length) {
    enum { REPLACEMENT = 0xfffd }; /* for a token that the model has room for, but that stands for nothing */
    code_points known;
    int32_t *characters = malloc((size_t)count * 4 + 1);
    wick_status status = read_vocabulary(vocabulary, &known);
    if (!status && !characters) status = NO_MEMORY();
    for (int64_t i = 0; !status && i < count; i++)
        characters[i] = tokens[i] < known.count ? known.items[tokens[i]] : REPLACEMENT;
    if (!status) status = recode(true, characters, (size_t)count * 4, text, length);
    free(known.items);
    free(characters);
    return status;
}

wick_status wick_decode(const wick_model *model, const int32_t *tokens, int64_t count, char *text, int64_t *length) {
    language l;
    REQUIRE(model);
    REQUIRE(tokens);
    REQUIRE(text);
    if (count < 0 || count > INT32_MAX) return REFUSE("the count must be from 0 to %d", INT32_MAX);
    TRY(find_language(model, &l));
    TRY(check_tokens(tokens, count, l.vocabulary));
    size_t written = (size_t)count;
    if (l.is_bytes)
        for (int64_t i = 0; i < count; i++) text[i] = (char)tokens[i];
    else
        TRY(spell(model->graph->vocabulary, tokens, count, text, &written));
    text[written] = 0;
    if (length) *length = (int64_t)written;
    return WICK_OK;
}
