#include "core/basics.h"

#include <stdlib.h>
#include <string.h>

bool list_grow(void *items, int count, int *capacity, size_t item_size) {
    if (count < *capacity) return true;
    int wanted = *capacity ? 2 * *capacity : 16;
    void *storage;
    memcpy(&storage, items, sizeof storage);
    storage = realloc(storage, (size_t)wanted * item_size);
    if (!storage) return false;
    memcpy(items, &storage, sizeof storage);
    *capacity = wanted;
    return true;
}
