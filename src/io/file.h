/* Whole files in and out. Messages name the path. */
#pragma once

#include "core/error.h"

typedef struct {
    char *data;
    size_t size;
} bytes;

/* The most that a file may fill, or make wick allocate: half of the machine's memory, or of `ulimit -m`. */
size_t memory_limit(void);
/* Refuses JSON text that could pass that limit once it is parsed. */
wick_status check_room_for_json(size_t text_bytes);

/* Reads a file, through gzip if it is compressed. The caller frees the data, which is followed by a zero byte. */
wick_status file_read(const char *path, bytes *contents);

/* Writes the pieces under a temporary name, flushes them to the disk and renames the file. */
wick_status file_replace(const char *path, const bytes *pieces, int count);

/* Reverses the bytes of each element. */
void swap_bytes(char *data, size_t count, size_t element);

#define BAD_FILE(...) FAIL(WICK_BAD_FILE, __VA_ARGS__)
