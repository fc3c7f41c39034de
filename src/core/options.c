#include "core/options.h"

#include "core/error.h"

#include <string.h>

wick_status struct_import(void *ours, size_t our_size, const void *theirs, size_t their_size) {
    memset(ours, 0, our_size);
    if (!theirs) return WICK_OK;
    for (size_t i = our_size; i < their_size; i++)
        if (((const char *)theirs)[i]) return REFUSE("an option is set that wick %s does not have", wick_version());
    struct_export(ours, our_size, theirs, their_size);
    return WICK_OK;
}

void struct_export(void *theirs, size_t their_size, const void *ours, size_t our_size) {
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, our_size < their_size ? our_size : their_size);
}
