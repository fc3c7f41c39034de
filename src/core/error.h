/* Failures: a status, and a message for the calling thread. */
#pragma once

#include <wick/base.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

enum { MESSAGE_BYTES = 1024 };

void error_set(const char *format, ...) PRINTF_LIKE(1);
/* Puts "context: " before the current message. */
void error_add_context(const char *format, ...) PRINTF_LIKE(1);
/* Sets "context: " and the text of errno, and returns the status that errno calls for. */
wick_status fail_errno(const char *format, ...) PRINTF_LIKE(1);

#define FAIL(status, ...) (error_set(__VA_ARGS__), (status))
#define FAIL_WITHIN(status, ...) (error_add_context(__VA_ARGS__), (status))
#define REFUSE(...) FAIL(WICK_BAD_ARGUMENT, __VA_ARGS__)
#define NO_MEMORY() FAIL(WICK_OUT_OF_MEMORY, "out of host memory")

#define TRY(call)                    \
    do {                             \
        wick_status tried_ = (call); \
        if (tried_) return tried_;   \
    } while (0)

#define REQUIRE(pointer) TRY((pointer) ? WICK_OK : REFUSE("the argument '%s' is NULL", #pointer))
