#include "device/cuda/ledger.h"

#include "core/basics.h"
#include "core/options.h"

#include <inttypes.h>
#include <pthread.h>
#include <wick/device.h>

typedef struct {
    char *memory;
    int64_t bytes;
} allocation;

typedef struct {
    wick_memory_use use;
    CUmemoryPool pool; /* NULL until a model has used it */
    LIST(allocation) live;
} ledger;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ledger ledgers[MAX_GPUS];

static ledger *hold(int ordinal) {
    pthread_mutex_lock(&lock);
    return &ledgers[ordinal];
}

static wick_status let_go(wick_status status) {
    pthread_mutex_unlock(&lock);
    return status;
}

static int64_t pooled_bytes(const ledger *l) {
    cuuint64_t bytes = 0;
    if (l->pool) cuda.cuMemPoolGetAttribute(l->pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
    return (int64_t)bytes;
}

static int64_t room_in(const ledger *l) {
    return l->use.limit_bytes ? larger(0, l->use.limit_bytes - l->use.bytes) : INT64_MAX;
}

static wick_status allocate(ledger *l, CUstream stream, int64_t bytes, char **memory) {
    if (bytes > room_in(l))
        return FAIL(WICK_OUT_OF_MEMORY,
                    "out of GPU memory, asking for %" PRId64 " bytes with %" PRId64 " in use and a limit of %" PRId64,
                    bytes, l->use.bytes, l->use.limit_bytes);
    if (!list_grow(&l->live.items, l->live.count, &l->live.capacity, sizeof *l->live.items)) return NO_MEMORY();
    CUdeviceptr address = 0;
    int64_t before = pooled_bytes(l);
    wick_status status = stream ? CUDA(cuMemAllocFromPoolAsync, &address, (size_t)bytes, l->pool, stream)
                                : CUDA(cuMemAlloc, &address, (size_t)bytes);
    if (status == WICK_OUT_OF_MEMORY) return FAIL(status, "out of GPU memory, asking for %" PRId64 " bytes", bytes);
    if (status || !address) return status;
    *memory = (char *)(uintptr_t)address;
    l->live.items[l->live.count++] = (allocation){*memory, bytes};
    l->use.bytes += bytes;
    l->use.peak_bytes = larger(l->use.peak_bytes, l->use.bytes);
    ++*(stream && pooled_bytes(l) <= before ? &l->use.hits : &l->use.misses);
    return WICK_OK;
}

wick_status ledger_allocate(int ordinal, CUmemoryPool pool, CUstream stream, int64_t bytes, char **memory) {
    ledger *l = hold(ordinal);
    l->pool = pool;
    *memory = NULL;
    return let_go(allocate(l, stream, bytes, memory));
}

void ledger_release(int ordinal, CUstream stream, char *memory) {
    if (!memory) return;
    ledger *l = hold(ordinal);
    FOR_EACH (entry, l->live)
        if (entry->memory == memory) {
            l->use.bytes -= entry->bytes;
            *entry = l->live.items[--l->live.count];
            break;
        }
    let_go(WICK_OK); /* before a free that may wait for the whole GPU */
    if (stream)
        cuda.cuMemFreeAsync(device_address(memory), stream);
    else
        cuda.cuMemFree(device_address(memory));
}

int64_t ledger_room(int ordinal) {
    int64_t room = room_in(hold(ordinal));
    let_go(WICK_OK);
    return room;
}

wick_status wick_get_memory_use_sized(int ordinal, wick_memory_use *use, size_t size) {
    REQUIRE(use);
    TRY(gpu_check(ordinal));
    ledger *l = hold(ordinal);
    l->use.pooled_bytes = pooled_bytes(l);
    EXPORT(use, size, l->use);
    return let_go(WICK_OK);
}

wick_status wick_limit_memory(int ordinal, int64_t bytes) {
    TRY(gpu_check(ordinal));
    if (bytes < 0) return REFUSE("the limit is negative");
    hold(ordinal)->use.limit_bytes = bytes;
    return let_go(WICK_OK);
}

static wick_status trim(int ordinal, CUmemoryPool pool) {
    gpu shared;
    visit v;
    TRY(gpu_acquire(ordinal, &shared));
    wick_status status = enter_context(shared.context, &v);
    return leave(&v, status ? status : CUDA(cuMemPoolTrimTo, pool, 0));
}

wick_status wick_trim_memory(int ordinal) {
    TRY(gpu_check(ordinal));
    ledger *l = hold(ordinal);
    CUmemoryPool pool = l->pool;
    l->use.peak_bytes = l->use.bytes;
    let_go(WICK_OK);
    return pool ? trim(ordinal, pool) : WICK_OK;
}
