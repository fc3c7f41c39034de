/* JSON as text. Jansson's number conversions follow the locale, so both calls run under the C locale. */
#pragma once

#include <jansson.h>
#include <wick/base.h>

enum { MAX_JSON_BYTES = 64 << 20 };

/* A syntax error is WICK_BAD_FILE and names the line. */
wick_status json_parse(const char *text, size_t length, json_t **json);
/* The caller frees *text. NULL JSON counts as a failed allocation. */
wick_status json_print(const json_t *json, char **text);
