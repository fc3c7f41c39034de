#include "core/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[MESSAGE_BYTES];

const char *wick_error(void) { return message; }

const char *wick_version(void) { return WICK_VERSION; }

/* Goes through a copy, since the arguments may point into the message. */
__attribute__((format(printf, 1, 0))) static void compose(const char *format, va_list arguments, const char *cause) {
    char text[MESSAGE_BYTES];
    int length = vsnprintf(text, sizeof text, format, arguments);
    if (cause && length >= 0 && length < MESSAGE_BYTES)
        snprintf(text + length, sizeof text - (size_t)length, ": %.*s", MESSAGE_BYTES - 3, cause);
    memcpy(message, text, strlen(text) + 1);
}

void error_set(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, NULL);
    va_end(arguments);
}

void error_add_context(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, message);
    va_end(arguments);
}

wick_status fail_errno(const char *format, ...) {
    int number = errno;
    char storage[128];
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, strerror_r(number, storage, sizeof storage));
    va_end(arguments);
    return number == ENOMEM ? WICK_OUT_OF_MEMORY : WICK_FILE_ERROR;
}
