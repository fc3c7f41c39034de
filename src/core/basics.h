/* Arithmetic on sizes, and a growing array. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

#define LIST(type)           \
    struct {                 \
        type *items;         \
        int count, capacity; \
    }

/* Makes room for one more item; false without memory. */
bool list_grow(void *items, int count, int *capacity, size_t item_size);

/* Appends an item; false without memory. Pointers into the list do not survive it. */
#define LIST_PUSH(list, ...)                                                           \
    (list_grow(&(list).items, (list).count, &(list).capacity, sizeof *(list).items) && \
     ((list).items[(list).count] = (__VA_ARGS__), ++(list).count))

#define FOR_EACH(item, list) \
    for (__typeof__(&*(list).items) item = (list).items; (list).count && (item) < (list).items + (list).count; (item)++)
