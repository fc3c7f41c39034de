/* Files that hold one array. A parser turns the file's contents, in place, into the array's elements. */
#pragma once

#include "io/file.h"

bool is_idx(bytes contents);
bool is_npy(bytes contents);
wick_status parse_idx(bytes *contents, wick_buffer *array);
wick_status parse_npy(bytes *contents, wick_buffer *array);

/* Checks that the contents from `start` on are exactly the array's elements, and moves those to the front. */
wick_status take_elements(bytes *contents, size_t start, bool big_endian, wick_buffer *array);
