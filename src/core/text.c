#include "core/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void name_list_add(name_list *list, const char *name) {
    size_t used = strlen(list->text), room = sizeof list->text - used;
    if (used >= 3 && !strcmp(list->text + used - 3, "...")) return;
    bool fits = strlen(name) + sizeof ", , ..." <= room;
    snprintf(list->text + used, room, "%s%s", used ? ", " : "", fits ? name : "...");
}

void text_append(text_builder *builder, const char *format, ...) {
    char *piece = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = builder->failed ? -1 : vasprintf(&piece, format, arguments);
    va_end(arguments);
    builder->failed = length < 0;
    if (builder->failed) return;
    size_t needed = builder->length + (size_t)length + 1;
    char *text = needed > builder->capacity ? realloc(builder->text, 2 * needed) : builder->text;
    builder->failed = !text;
    if (text) {
        if (needed > builder->capacity) builder->capacity = 2 * needed;
        memcpy(text + builder->length, piece, (size_t)length + 1);
        builder->text = text;
        builder->length += (size_t)length;
    }
    free(piece);
}
