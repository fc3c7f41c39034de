#include "io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

size_t memory_limit(void) {
    size_t memory = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    struct rlimit limit;
    return (!getrlimit(RLIMIT_RSS, &limit) && limit.rlim_cur < memory ? limit.rlim_cur : memory) / 2;
}

wick_status check_room_for_json(size_t text_bytes) {
    enum { GROWTH = 128 }; /* Jansson takes the most for a list of empty objects: about 75 times their text */
    size_t most = memory_limit() / GROWTH;
    if (text_bytes <= most) return WICK_OK;
    return FAIL(WICK_OUT_OF_MEMORY, "it has %zu bytes of JSON, but the memory allows %zu", text_bytes, most);
}

/* Exactly one of the two is open. */
typedef struct {
    gzFile unzipping;
    FILE *plain;
} source;

static wick_status read_all(source from, const char *path, size_t capacity, bytes *contents) {
    size_t limit = memory_limit();
    for (;; capacity = capacity < limit / 2 ? 2 * capacity : limit) {
        if (capacity > limit || contents->size == limit)
            return FAIL(WICK_OUT_OF_MEMORY, "%s is larger than half of this machine's memory", path);
        char *grown = realloc(contents->data, capacity + 1);
        if (!grown) return NO_MEMORY();
        contents->data = grown;
        char *end = grown + contents->size;
        size_t room = capacity - contents->size;
        contents->size += from.plain ? fread(end, 1, room, from.plain) : gzfread(end, 1, room, from.unzipping);
        if (contents->size < capacity) break;
    }
    int code = from.plain && ferror(from.plain) ? Z_ERRNO : Z_OK;
    contents->data[contents->size] = 0;
    if (from.unzipping) gzerror(from.unzipping, &code);
    if (code == Z_ERRNO) return fail_errno("cannot read %s", path);
    if (code == Z_MEM_ERROR) return NO_MEMORY();
    return code ? BAD_FILE("%s: the gzip data is %s", path, code == Z_BUF_ERROR ? "cut off" : "damaged") : WICK_OK;
}

/* zlib goes by two bytes, which the length that starts a safetensors file can have too. A pipe allows no look ahead. */
static bool may_be_gzip(int descriptor) {
    char start[3];
    return pread(descriptor, start, sizeof start, 0) != sizeof start || !memcmp(start, "\x1f\x8b\x08", sizeof start);
}

wick_status file_read(const char *path, bytes *contents) {
    *contents = (bytes){0};
    struct stat facts;
    int descriptor = stat(path, &facts) ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return fail_errno("cannot open %s", path);
    source from = may_be_gzip(descriptor) ? (source){.unzipping = gzdopen(descriptor, "rb")}
                                          : (source){.plain = fdopen(descriptor, "rb")};
    if (!from.unzipping && !from.plain) {
        close(descriptor);
        return NO_MEMORY();
    }
    wick_status status = read_all(from, path, (size_t)facts.st_size + 4096, contents);
    if (from.plain)
        fclose(from.plain);
    else
        gzclose(from.unzipping);
    if (status) {
        free(contents->data);
        *contents = (bytes){0};
    }
    return status;
}

static bool write_all(int descriptor, const bytes *pieces, int count) {
    for (const bytes *piece = pieces; piece < pieces + count; piece++)
        for (size_t done = 0; done < piece->size;) {
            ssize_t written = write(descriptor, piece->data + done, piece->size - done);
            if (written < 0 && errno != EINTR) return false;
            if (written > 0) done += (size_t)written;
        }
    return true;
}

/* Writing past the limit would end the process with SIGXFSZ. */
static bool within_size_limit(const bytes *pieces, int count) {
    struct rlimit limit;
    size_t total = 0;
    for (int i = 0; i < count; i++) total += pieces[i].size;
    errno = EFBIG;
    return getrlimit(RLIMIT_FSIZE, &limit) || total <= limit.rlim_cur;
}

static int create_temporary(int folder, char *name, size_t size) {
    static atomic_uint serial;
    int descriptor;
    do {
        snprintf(name, size, ".wick-%d-%u.tmp", (int)getpid(), serial++);
        descriptor = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    } while (descriptor < 0 && errno == EEXIST);
    return descriptor;
}

static bool replace_in(int folder, const char *name, const struct stat *old, const bytes *pieces, int count) {
    char temporary[64];
    int descriptor = create_temporary(folder, temporary, sizeof temporary);
    if (descriptor < 0) return false;
    if (old) fchmod(descriptor, old->st_mode & 0777); /* not every file system can */
    bool done =
        write_all(descriptor, pieces, count) && !fsync(descriptor) && !renameat(folder, temporary, folder, name);
    int cause = errno;
    close(descriptor);
    if (done)
        fsync(folder);
    else
        unlinkat(folder, temporary, 0);
    errno = cause;
    return done;
}

wick_status file_replace(const char *path, const bytes *pieces, int count) {
    char target[PATH_MAX], copy[PATH_MAX];
    struct stat old;
    bool exists = !stat(path, &old);
    if (exists && !S_ISREG(old.st_mode))
        return FAIL(WICK_FILE_ERROR, "cannot write %s: it is not a regular file", path);
    /* Replace what a link points to, not the link. */
    if ((!exists || !realpath(path, target)) && snprintf(target, sizeof target, "%s", path) >= PATH_MAX)
        return FAIL(WICK_FILE_ERROR, "cannot write %.100s...: the path is too long", path);
    int folder = open(dirname(memcpy(copy, target, strlen(target) + 1)), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool done = folder >= 0 && within_size_limit(pieces, count) &&
                replace_in(folder, basename(target), exists ? &old : NULL, pieces, count);
    wick_status status = done ? WICK_OK : fail_errno("cannot write %s", path);
    if (folder >= 0) close(folder);
    return status;
}

void swap_bytes(char *data, size_t count, size_t element) {
    for (size_t i = 0; element > 1 && i < count; i++)
        for (char *low = data + i * element, *high = low + element - 1; low < high; low++, high--) {
            char kept = *low;
            *low = *high;
            *high = kept;
        }
}
