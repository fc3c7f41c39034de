#include "escape.h"

#include <jansson.h>
#include <stdbool.h>
#include <string.h>

void write_csv_cell(FILE *to, const char *text) {
    char first = text[strspn(text, " ")];
    fputs(first && strchr("=+-@", first) ? "\"'" : "\"", to);
    for (; *text; text++) {
        if (*text == '"') fputc('"', to);
        fputc(*text, to);
    }
    fputc('"', to);
}

void write_xml_text(FILE *to, const char *text) {
    json_t *checked = json_string(text);
    bool is_unicode = checked && !strstr(text, "\xEF\xBF\xBE") && !strstr(text, "\xEF\xBF\xBF");
    json_decref(checked);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        if (strchr("<>&", *c))
            fprintf(to, "&#%d;", *c);
        else
            fputc(*c < ' ' || (*c > '~' && !is_unicode) ? '?' : *c, to);
}

/* Graphviz reads HTML's entities in every label. */
void write_dot_text(FILE *to, const char *text) {
    for (; *text; text++) {
        if (*text == '"' || *text == '\\') fputc('\\', to);
        fputc(*text, to);
        if (*text == '&') fputs("amp;", to);
    }
}
