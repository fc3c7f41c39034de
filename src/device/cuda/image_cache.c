#include "device/cuda/image_cache.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

enum { REMEMBERED_ENTRIES = 64 };

/* An entry is the whole key with its closing zero, the image, and a checksum of both. Keys whose file names collide
 * therefore only evict each other. */
typedef uint32_t checksum;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bytes remembered[REMEMBERED_ENTRIES];
static unsigned remembered_so_far;
static atomic_llong memory_hits, disk_hits;

static checksum checksum_of(const char *data, size_t size) { return (checksum)crc32_z(0, (const Bytef *)data, size); }

static bool has_key(bytes entry, const char *key) {
    return entry.size > strlen(key) + 1 + sizeof(checksum) && !memcmp(entry.data, key, strlen(key) + 1);
}

static bool is_intact(bytes entry) {
    size_t covered = entry.size - sizeof(checksum);
    checksum sum = checksum_of(entry.data, covered);
    return !memcmp(entry.data + covered, &sum, sizeof sum);
}

static bytes copy_image(bytes entry) {
    size_t start = strlen(entry.data) + 1, size = entry.size - start - sizeof(checksum);
    char *copy = malloc(size);
    return (bytes){copy ? memcpy(copy, entry.data + start, size) : NULL, size};
}

/* Takes the entry over, in place of the oldest. */
static void remember(bytes entry) {
    pthread_mutex_lock(&lock);
    bytes *place = &remembered[remembered_so_far++ % REMEMBERED_ENTRIES];
    free(place->data);
    *place = entry;
    pthread_mutex_unlock(&lock);
}

static bytes recall(const char *key) {
    bytes image = {0};
    pthread_mutex_lock(&lock);
    for (int i = 0; i < REMEMBERED_ENTRIES && !image.data; i++)
        if (has_key(remembered[i], key)) image = copy_image(remembered[i]);
    pthread_mutex_unlock(&lock);
    return image;
}

static bool find_path(const char *key, char path[PATH_MAX]) {
    static const struct {
        const char *variable, *below;
    } folders[] = {{"WICK_KERNEL_CACHE", ""}, {"XDG_CACHE_HOME", "/wick/kernels"}, {"HOME", "/.cache/wick/kernels"}};
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++) {
        const char *folder = secure_getenv(folders[i].variable);
        if (!folder || (!*folder && i > 0)) continue;
        return *folder &&
               snprintf(path, PATH_MAX, "%s%s/%08x%08lx.kernel", folder, folders[i].below,
                        checksum_of(key, strlen(key)), adler32_z(1, (const Bytef *)key, strlen(key))) < PATH_MAX;
    }
    return false;
}

/* For the user alone, since whoever can write there chooses the code that runs. */
static void make_folders(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0700);
        *slash = '/';
    }
}

bytes image_cache_find(const char *key) {
    char path[PATH_MAX];
    bytes entry, image = recall(key);
    memory_hits += image.data != NULL;
    if (image.data || !find_path(key, path) || file_read(path, &entry)) return image;
    if (has_key(entry, key) && is_intact(entry)) image = copy_image(entry);
    disk_hits += image.data != NULL;
    if (image.data)
        remember(entry);
    else
        free(entry.data);
    return image;
}

void image_cache_keep(const char *key, bytes image) {
    char path[PATH_MAX];
    size_t covered = strlen(key) + 1 + image.size;
    bytes entry = {malloc(covered + sizeof(checksum)), covered + sizeof(checksum)};
    if (!entry.data) return;
    memcpy(stpcpy(entry.data, key) + 1, image.data, image.size);
    checksum sum = checksum_of(entry.data, covered);
    memcpy(entry.data + covered, &sum, sizeof sum);
    if (find_path(key, path)) {
        make_folders(path);
        file_replace(path, &entry, 1);
    }
    remember(entry);
}

void image_cache_count(wick_compiler_use *use) {
    use->memory_hits = memory_hits;
    use->disk_hits = disk_hits;
}
