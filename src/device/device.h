/* A device as one model uses it: memory, a queue of work in order, and a back end that runs plans. */
#pragma once

#include "core/error.h"
#include "plan/run.h"

#include <wick/model.h>
#include <wick/team.h>

typedef struct device device;

/* One slot is filled while the one before is copied and the one before that is used. */
enum { CONVEYOR_SLOTS = 3 };

/* Carries data from the host to a device, slot after slot, beside the queue of work. On the CPU both ends are one. */
typedef struct {
    char *host, *device; /* the slot that was claimed last */
    int64_t slot_bytes;
} conveyor;

/* Bytes of a slot. */
typedef struct {
    int64_t offset, bytes;
} parcel;

typedef struct {
    wick_status (*open)(device *d, int64_t slot_bytes, conveyor **c);
    void (*close)(device *d, conveyor *c);
    /* Moves on to the next slot and waits until its host end may be written. All work that reads the slot before must
     * have been queued. */
    wick_status (*claim)(device *d, conveyor *c);
    /* Work that is queued from now on finds these parts at the device's end. */
    wick_status (*send)(device *d, conveyor *c, const parcel *parts, int count);
} conveyor_calls;

typedef struct {
    void (*close)(device *d);
    /* The memory is not cleared. */
    wick_status (*allocate)(device *d, int64_t bytes, char **memory);
    /* After the work queued so far. */
    void (*release)(device *d, char *memory);
    wick_status (*fill)(device *d, char *memory, int byte, int64_t bytes);
    /* Packs the buffer's samples into device memory. A host buffer may be reused on return. */
    wick_status (*upload)(device *d, char *to, const binding *from);
    /* Waits. */
    wick_status (*download)(device *d, void *to, const char *from, int64_t bytes);
    /* Refuses a buffer that is not where it says it is. */
    wick_status (*check_buffer)(device *d, const binding *buffer);
    /* Queues `steps` runs of a plan, the clock advancing between them. Waits if an output is on the host. */
    wick_status (*run)(device *d, const plan *pl, const run_context *context, int64_t steps);
    /* Drops what it has kept for a plan that is about to be freed. */
    void (*forget)(device *d, const plan *pl);
    wick_status (*wait)(device *d);
    /* After a wait: whether a run since the last call of this may have recorded a fault. */
    bool (*may_have_fault)(device *d);
    /* Work that is queued from now on comes after what is queued so far on another opening of the same device. */
    wick_status (*follow)(device *d, device *leader);
    /* Within the caller's limit; INT64_MAX on the CPU. */
    wick_status (*free_memory)(device *d, int64_t *bytes);
    conveyor_calls conveyor;
} device_calls;

struct device {
    const device_calls *calls;
    target target;
    wick_type real;
    wick_precision precision;
    int ordinal; /* of a GPU; -1: the CPU */
    char label[16], name[256];
    double *launch_seconds; /* while it is set, a run waits, and adds each launch's time to its entry */
};

/* Opens the device that the options ask for. */
wick_status device_open(device **d, const wick_model_options *options);

/* The host threads that a model may use, the caller's included. */
int host_threads(const wick_model_options *options);
/* A clock that never goes back. */
double host_seconds(void);

wick_status cpu_open(device **d, const wick_model_options *options);
/* An ordinal of -1 chooses one. */
wick_status cuda_open(device **d, int ordinal, const wick_model_options *options);

/* Device memory that outlives any model, for data sets. */
wick_status cuda_allocate_shared(int ordinal, int64_t bytes, char **memory);
void cuda_release_shared(int ordinal, char *memory);

/* Combines device memory across a team: beside the model's stream if the transport can, else by way of the host. */
typedef struct gpu_exchange gpu_exchange;
/* The transport must outlive it. Close it also on failure, if it is not NULL; that closes the transport too. */
wick_status gpu_exchange_open(device *d, const wick_team *transport, gpu_exchange **e);
/* All ranks call this at once. */
wick_status gpu_exchange_connect(gpu_exchange *e);
wick_status gpu_exchange_combine(gpu_exchange *e, char *values, int64_t count, wick_type type, wick_combination how,
                                 bool waits);
void gpu_exchange_close(gpu_exchange *e);

static inline wick_status transport_status(const char *failure) {
    return failure ? FAIL(WICK_TEAM_ERROR, "the ranks could not exchange data: %s", failure) : WICK_OK;
}

/* On the host. Sizes and strides are in bytes. */
void copy_rows(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t rows, int64_t bytes);
/* Copies `count` bytes, from byte `first` on, of a host buffer's samples without their gaps. */
void binding_gather(const binding *from, int64_t first, int64_t count, char *to);
/* The reverse, for all of it. */
void binding_scatter(const binding *to, const char *from);

/* Host or device bytes as a binding of one sample. */
static inline binding bytes_binding(const void *data, int64_t bytes, bool on_host) {
    return (binding){(char *)data, 1, bytes, bytes, WICK_UINT8, on_host, false};
}
