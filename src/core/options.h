/* Public structs that cross between a program and a library of another age. */
#pragma once

#include <wick/base.h>

/* Fills `ours` from the caller's struct, which may be NULL or shorter. A longer one must be zero beyond ours. */
wick_status struct_import(void *ours, size_t our_size, const void *theirs, size_t their_size);
/* Fills as much as the caller's struct has. */
void struct_export(void *theirs, size_t their_size, const void *ours, size_t our_size);

#define IMPORT(ours, theirs, size) struct_import(&(ours), sizeof(ours), theirs, size)
#define EXPORT(theirs, size, ours) struct_export(theirs, size, &(ours), sizeof(ours))
