/* Sums on GPUs by NCCL, which is opened on first use. */
#include "mpi/transport.h"

#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>

#define NCCL_FUNCTIONS(X) \
    X(ncclGetUniqueId)    \
    X(ncclCommInitRank)   \
    X(ncclCommAbort)      \
    X(ncclAllReduce)      \
    X(ncclGetErrorString)

static struct {
#define X(name) __typeof__(name) *(name);
    NCCL_FUNCTIONS(X)
#undef X
} nccl;
static bool is_loaded;

static void load_once(void) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (!library) library = dlopen(WICK_NCCL_DIR "/libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    is_loaded = library != NULL;
#define X(name) is_loaded = is_loaded && (*(void **)&nccl.name = dlsym(library, #name));
    NCCL_FUNCTIONS(X)
#undef X
}

static const char *nccl_failure(ncclResult_t result) {
    return result == ncclSuccess ? NULL : nccl.ncclGetErrorString(result);
}

/* Whether no other rank on this machine has the same GPU, which NCCL would refuse. The ranks with one address end up in
 * one communicator. */
static int has_own_gpu(MPI_Comm all, const char *address, int *is_own) {
    MPI_Comm machine, sharing;
    unsigned colour = 0;
    int count = 0;
    for (const char *c = address; *c; c++) colour = colour * 31 + (unsigned char)*c;
    int code = MPI_Comm_split_type(all, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    if (code != MPI_SUCCESS) return code;
    code = MPI_Comm_split(machine, (int)(colour % INT32_MAX), 0, &sharing);
    MPI_Comm_free(&machine);
    if (code != MPI_SUCCESS) return code;
    MPI_Comm_size(sharing, &count);
    *is_own = count == 1;
    return MPI_Comm_free(&sharing);
}

const char *nccl_open(const char *address, bool *combines_on_gpu, void *user) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    transport *t = user;
    ncclUniqueId id = {0};
    int usable = 0, rank, ranks;
    MPI_Comm_rank(t->communicator, &rank);
    MPI_Comm_size(t->communicator, &ranks);
    int code = has_own_gpu(t->communicator, address, &usable);
    if (usable) pthread_once(&once, load_once);
    usable = usable && is_loaded && (rank || nccl.ncclGetUniqueId(&id) == ncclSuccess);
    if (code == MPI_SUCCESS) code = MPI_Allreduce(MPI_IN_PLACE, &usable, 1, MPI_INT, MPI_MIN, t->communicator);
    if (code == MPI_SUCCESS && usable) code = MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, t->communicator);
    if (code != MPI_SUCCESS || !usable) return mpi_failure(t, code);
    ncclComm_t made = NULL;
    const char *failure = nccl_failure(nccl.ncclCommInitRank(&made, ranks, id, rank));
    t->nccl = made;
    *combines_on_gpu = !failure;
    return failure;
}

const char *nccl_combine(void *values, int64_t count, wick_type type, wick_combination how, void *stream, void *user) {
    ncclDataType_t element = type == WICK_FLOAT32 ? ncclFloat32 : type == WICK_FLOAT64 ? ncclFloat64 : ncclUint64;
    return nccl_failure(nccl.ncclAllReduce(values, values, (size_t)count, element,
                                           how == WICK_COMBINE_SUM ? ncclSum : ncclMax, ((transport *)user)->nccl,
                                           stream));
}

/* All of its work is done by now. Unlike destroying, aborting does not wait for the other ranks. */
void nccl_close(transport *t) {
    if (t->nccl) nccl.ncclCommAbort(t->nccl);
}
