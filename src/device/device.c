#include "device/device.h"

#include <stdlib.h>
#include <string.h>

static wick_status open_named(device **d, const char *name, const wick_model_options *options) {
    if (!strcmp(name, "cpu")) return cpu_open(d, options);
    if (!strcmp(name, "cuda")) return cuda_open(d, -1, options);
    if (!strcmp(name, "auto")) {
        wick_status status = cuda_open(d, -1, options);
        return status == WICK_DEVICE_ERROR && !options->stream ? cpu_open(d, options) : status;
    }
    size_t digits = strncmp(name, "cuda:", 5) ? 0 : strspn(name + 5, "0123456789");
    if (digits >= 1 && digits <= 4 && !name[5 + digits]) return cuda_open(d, (int)strtol(name + 5, NULL, 10), options);
    return REFUSE("the device '%.100s' is none of auto, cpu, cuda and cuda:N", name);
}

wick_status device_open(device **d, const wick_model_options *options) {
    enum { MAX_THREADS = 1024, ALL_DEBUG_SWITCHES = 15 };
    if (options->threads < 0 || options->threads > MAX_THREADS)
        return REFUSE("threads must be from 0 to %d", MAX_THREADS);
    if (options->debug > ALL_DEBUG_SWITCHES) return REFUSE("debug has an unknown switch");
    if (!options->allocator.allocate != !options->allocator.release)
        return REFUSE("an allocator needs both of its functions");
    TRY(open_named(d, options->device ? options->device : "auto", options));
    (*d)->target.fuse = !(options->debug & WICK_NO_FUSION);
    (*d)->target.guard = options->debug & WICK_GUARD_MEMORY;
    (*d)->target.saves_memory = options->saves_memory;
    return WICK_OK;
}

void binding_gather(const binding *from, int64_t first, int64_t count, char *to) {
    int64_t run = from->stride == binding_sample_bytes(from) ? first + count : binding_sample_bytes(from);
    for (int64_t done = 0, piece; done < count; done += piece) {
        int64_t sample = (first + done) / run, within = (first + done) % run;
        piece = smaller(count - done, run - within);
        memcpy(to + done, from->data + sample * from->stride + within, (size_t)piece);
    }
}

void copy_rows(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t rows, int64_t bytes) {
    if (to_stride == bytes && from_stride == bytes)
        memcpy(to, from, (size_t)(rows * bytes));
    else
        for (int64_t i = 0; i < rows; i++) memcpy(to + i * to_stride, from + i * from_stride, (size_t)bytes);
}

void binding_scatter(const binding *to, const char *from) {
    int64_t bytes = binding_sample_bytes(to);
    copy_rows(to->data, to->stride, from, bytes, to->samples, bytes);
}
