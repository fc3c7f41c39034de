/* What the compiler has made, in memory and on disk. A cache only saves time, so nothing here fails. */
#pragma once

#include "io/file.h"

#include <wick/kernel.h>

/* The key is a text with everything that the image depends on. The caller frees the data, which is NULL if the image is
 * not there. */
bytes image_cache_find(const char *key);
void image_cache_keep(const char *key, bytes image);

/* Fills in the hits. */
void image_cache_count(wick_compiler_use *use);
