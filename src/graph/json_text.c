#include "graph/json_text.h"

#include "core/error.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

static locale_t enter_c_locale(void) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return plain ? uselocale(plain) : plain;
}

static void leave_c_locale(locale_t previous) { freelocale(uselocale(previous)); }

wick_status json_parse(const char *text, size_t length, json_t **json) {
    if (length > MAX_JSON_BYTES) return FAIL(WICK_BAD_FILE, "JSON may have up to %d MiB", MAX_JSON_BYTES >> 20);
    size_t mark = length >= 3 && !memcmp(text, "\xEF\xBB\xBF", 3) ? 3 : 0;
    locale_t previous = enter_c_locale();
    if (!previous) return NO_MEMORY();
    json_error_t error;
    *json = json_loadb(text + mark, length - mark, JSON_REJECT_DUPLICATES, &error);
    leave_c_locale(previous);
    if (*json) return WICK_OK;
    if (!*error.text || json_error_code(&error) == json_error_out_of_memory) return NO_MEMORY();
    return FAIL(WICK_BAD_FILE, "line %d, column %d is not valid JSON in UTF-8: %s", error.line, error.column,
                error.text);
}

wick_status json_print(const json_t *json, char **text) {
    locale_t previous = enter_c_locale();
    if (!previous) return NO_MEMORY();
    /* Into memory of our own, since the host may have given Jansson another allocator. */
    size_t length = json_dumpb(json, NULL, 0, JSON_COMPACT);
    *text = length ? calloc(length + 1, 1) : NULL;
    bool whole = *text && json_dumpb(json, *text, length, JSON_COMPACT) == length;
    leave_c_locale(previous);
    if (whole) return WICK_OK;
    free(*text);
    *text = NULL;
    return NO_MEMORY();
}
