/* Text for people: the names that a message offers, and text that grows. */
#pragma once

#include "core/error.h"

/* "a, b, c", ending in "..." when there are too many. Starts zeroed. */
typedef struct {
    char text[800];
} name_list;

void name_list_add(name_list *list, const char *name);

/* Starts zeroed; the owner frees `text`. */
typedef struct {
    char *text;
    size_t length, capacity;
    bool failed;
} text_builder;

void text_append(text_builder *builder, const char *format, ...) PRINTF_LIKE(2);
