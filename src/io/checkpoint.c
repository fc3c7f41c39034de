#include "io/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

static const char seal_start[] = "wick checkpoint, format ";

void seal_write(char *seal, bytes image) {
    memset(seal, 0, SEAL_BYTES);
    snprintf(seal, SEAL_BYTES, "%s%d, %zu bytes of HDF5 with CRC-32 %08lx\n", seal_start, FORMAT_VERSION, image.size,
             crc32_z(0, (const unsigned char *)image.data, image.size));
}

bool has_seal(bytes contents) { return !strncmp(contents.data, seal_start, strlen(seal_start)); }

wick_status seal_check(bytes contents, bytes *image) {
    if (contents.size <= SEAL_BYTES) return BAD_FILE("the checkpoint is cut off");
    *image = (bytes){contents.data + SEAL_BYTES, contents.size - SEAL_BYTES};
    char expected[SEAL_BYTES], *rest;
    seal_write(expected, *image);
    if (!memcmp(expected, contents.data, SEAL_BYTES)) return WICK_OK;
    long version = strtol(contents.data + strlen(seal_start), &rest, 10);
    if (version > FORMAT_VERSION)
        return BAD_FILE("the checkpoint has format %ld, but this wick reads up to %d", version, FORMAT_VERSION);
    unsigned long long size = *rest ? strtoull(rest + 1, NULL, 10) : 0;
    if (size > image->size)
        return BAD_FILE("the checkpoint is cut off: it has %zu of %llu bytes", contents.size, size + SEAL_BYTES);
    return BAD_FILE("the checkpoint was damaged or edited: its checksum does not match");
}

const array_group array_groups[4] = {{SPACE_WEIGHTS, "weights"},
                                     {SPACE_GRADIENTS, "training/gradients"},
                                     {SPACE_MOMENT1, "training/moment1"},
                                     {SPACE_MOMENT2, "training/moment2"}};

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
