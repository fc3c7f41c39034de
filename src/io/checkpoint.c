#include "io/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

static const char seal_start[] = "wick checkpoint, format ";

static void seal_for_version(char *seal, long version, bytes image) {
    memset(seal, 0, SEAL_BYTES);
    snprintf(seal, SEAL_BYTES, "%s%ld, %zu bytes of HDF5 with CRC-32 %08lx\n", seal_start, version, image.size,
             crc32_z(0, (const unsigned char *)image.data, image.size));
}

void seal_write(char *seal, bytes image) { seal_for_version(seal, FORMAT_VERSION, image); }

bool has_seal(bytes contents) {
    return contents.size >= strlen(seal_start) && !memcmp(contents.data, seal_start, strlen(seal_start));
}

static wick_status seal_parse(bytes contents, long *version, unsigned long long *size) {
    if (contents.size <= SEAL_BYTES) return BAD_FILE("the checkpoint is cut off");
    char line[SEAL_BYTES + 1] = {0}, *rest;
    memcpy(line, contents.data, SEAL_BYTES);
    *version = strtol(line + strlen(seal_start), &rest, 10);
    *size = *rest ? strtoull(rest + 1, NULL, 10) : 0;
    if (*version >= 1 && *version <= FORMAT_VERSION) return WICK_OK;
    return BAD_FILE("the checkpoint has format %ld, but this wick reads 1 to %d", *version, FORMAT_VERSION);
}

wick_status seal_check_format(bytes contents) { return seal_parse(contents, &(long){0}, &(unsigned long long){0}); }

wick_status seal_check(bytes contents, bytes *image) {
    long version;
    unsigned long long size;
    TRY(seal_parse(contents, &version, &size));
    *image = (bytes){contents.data + SEAL_BYTES, contents.size - SEAL_BYTES};
    char expected[SEAL_BYTES];
    seal_for_version(expected, version, *image);
    if (!memcmp(expected, contents.data, SEAL_BYTES)) return WICK_OK;
    if (size > image->size)
        return BAD_FILE("the checkpoint is cut off: it has %zu of %llu bytes", contents.size, size + SEAL_BYTES);
    return BAD_FILE("the checkpoint's checksum does not match: it is damaged, or was edited and needs "
                    "`wick convert --edited`");
}

const array_group array_groups[5] = {{SPACE_WEIGHTS, "weights"},
                                     {SPACE_GRADIENTS, "training/gradients"},
                                     {SPACE_MOMENT1, "training/moment1"},
                                     {SPACE_MOMENT2, "training/moment2"},
                                     {SPACE_AVERAGE, "training/average"}};

array_path path_of(const wick_model *model, const array_group *group, int index) {
    array_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", group->group, model->parameter_names[index]);
    return path;
}

void list_counters(wick_model *model, counter *counters) {
    const counter all[COUNTERS] = {{"training/seed", &model->clock.seed},
                                   {"training/step", &model->clock.step},
                                   {"training/draws", &model->clock.draws},
                                   {"training/epoch", (uint64_t *)&model->epoch},
                                   {"training/position", (uint64_t *)&model->position}};
    memcpy(counters, all, sizeof all);
}

void *parameter_scratch(const wick_model *model) {
    int64_t largest = 1;
    FOR_EACH (p, model->graph->parameters) largest = larger(largest, shape_size(&p->shape));
    return malloc((size_t)largest * wick_type_size(model->device->real));
}

wick_status space_download(wick_model *model, space s, char **copy) {
    if (!*copy) *copy = malloc((size_t)model->spaces[s].bytes);
    if (!*copy) return NO_MEMORY();
    return model->device->calls->download(model->device, *copy, model->spaces[s].memory, model->spaces[s].bytes);
}

wick_status report_earlier(wick_status earlier, const char *path, const char *outcome) {
    return earlier ? FAIL_WITHIN(earlier, "%s is %s, but before that", path, outcome) : WICK_OK;
}
