/* HDF5 can crash or loop for ever on a damaged file that has no checksum. Between start and stop, either ends the
 * program with a message that names the file, as any other bad file does. */
#pragma once

#include <wick/wick.h>

void watchdog_start(const char *path);
void watchdog_stop(void);

/* wick_data_load_for between the two. */
wick_status load_watched(wick_data **data, const char *path, wick_split split, wick_model *model);
